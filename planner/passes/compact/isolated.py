"""A loop's body as a graph of its own, at the size of the whole batch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ir.axes import SUM, Link
from ir.builder import Builder
from ir.cuts import Linker
from ir.graph import Const, Graph, Op, Value
from planner.passes.compact.sources import Sources
from planner.passes.loop_bodies import Body, Form


class Isolated:
    """Each value has one batch axis or none, and no region shares a value with another."""

    def __init__(self, body: Body, around: Sources) -> None:
        self.extent = body.loop.cut.extent
        self._around = around
        self.links: dict[Op, Link] = {}
        self.batch_axis: dict[Value, int] = {}
        self.outer: dict[Value, Value] = {}  # what each input, and each scan's constant, stands for
        forms: dict[Form, Value] = {}
        ops = self._copy(body.steps, body.linker, forms)
        inputs = {inner: form[0] for form, inner in forms.items() if inner in self.outer}
        self.graph = Graph(tuple(inputs), ops, tuple(forms[f] for f in body.loop.results.items()))
        self.sources = Sources(self.graph, list(map(around.of, inputs.values())))
        self.producer = {value: op for op in self.graph.walk() for value in op.outputs}

    def _value(self, value: Value, axis: int | None) -> Value:
        fresh = Value(value.aval)
        if axis is not None and axis != SUM:
            self.batch_axis[fresh] = axis
        return fresh

    def _copy(
        self, steps: Iterable[tuple[Op, Link]], linker: Linker, forms: dict[Form, Value]
    ) -> tuple[Op, ...]:
        ops = []
        for op, link in steps:
            inputs = [self._read(form, forms) for form in zip(op.inputs, link.inputs, strict=True)]
            outputs = list(map(self._value, op.outputs, link.outputs))
            forms.update(zip(zip(op.outputs, link.outputs, strict=True), outputs, strict=True))
            ops.append(op.rewired(inputs, outputs, op.origin))
            if op.regions and link.extent:
                ops[-1] = replace(ops[-1], regions=(self._copy_scan(op, link, linker, inputs),))
            self.links[ops[-1]] = link
        return tuple(ops)

    def _read(self, form: Form, forms: dict[Form, Value]) -> Value:
        if isinstance(form[0], Const) and form[1] is None:
            return form[0]
        if form not in forms:  # Each layer may spell the same mask again.
            form = self._around.first_copy(form[0]), form[1]
        if form not in forms:
            forms[form] = self._value(*form)
            self.outer[forms[form]] = form[0]
        return forms[form]

    def _copy_scan(self, op: Op, link: Link, linker: Linker, operands: Sequence[Value]) -> Graph:
        (body,) = op.regions
        inside, cut, states = linker.inside(op, link)
        forms = {(v, states.get(v)): self._value(v, states.get(v)) for v in body.inputs}
        inputs = tuple(forms.values())
        self.outer.update(zip(inputs[: op.params["consts"]], operands, strict=False))
        steps = ((inner, cut.links.get(inner) or _link_of(inner, states)) for inner in body.ops)
        ops = self._copy(steps, inside, forms)
        return Graph(
            inputs, ops, tuple(self._read((v, states.get(v)), forms) for v in body.outputs)
        )

    def early(self, builder: Builder, wanted: Value, known: dict[Value, Value]) -> Value:
        """Adds the ops for a value that follows from the data, ahead of the loop."""
        inputs = set(self.graph.inputs)
        pending = [wanted]
        while pending:
            value = pending[-1]
            op = self.producer.get(value)
            if value in known or isinstance(value, Const) or value in inputs:
                known.setdefault(pending.pop(), self.outer.get(value, value))
                continue
            operands = op.inputs if op else (self.outer[value],)
            if missing := [operand for operand in operands if operand not in known]:
                pending += missing
            elif op:
                results = builder.copy(op, [known[v] for v in operands], builder.origin)
                known.update(zip(op.outputs, results, strict=True))
            else:
                known[value] = known[operands[0]]
        return known[wanted]


def _link_of(op: Op, states: Mapping[Value, int | None]) -> Link:
    inputs, outputs = (tuple(map(states.get, values)) for values in (op.inputs, op.outputs))
    return Link(inputs, outputs, 0)
