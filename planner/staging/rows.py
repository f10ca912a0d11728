"""Proves which values depend only on frozen weights and on one example each."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ir import windows
from ir.axes import SUM, Link
from ir.constants import constant_array
from ir.cuts import Axis, Linker
from ir.graph import Graph, Op, Value
from ir.jaxpr import nested_jaxprs
from ir.windows import Box, Window


def changing_values(
    graph: Graph, inputs: Mapping[Value, str], parts: Mapping[Value, Box]
) -> dict[Value, str]:
    """What may differ from step to step on the same batch, each with its cause.

    `inputs` are those that change, and `parts` has the box of each that changes only in part.
    """
    causes = dict(inputs)
    for op in graph.ops:
        cause = next((causes[value] for value in op.inputs if value in causes), None)
        if op.name == "slice" and op.inputs[0] in parts:
            box = tuple(map(Window.span, op.params["start_indices"], op.params["limit_indices"]))
            cause = cause if windows.overlap(box, parts[op.inputs[0]]) else None
        if cause := cause or _impurity(op):
            causes.update(dict.fromkeys(op.outputs, cause))
    return causes


def _impurity(op: Op) -> str | None:
    """A callback counts even if it is declared pure, since it can read anything on the host."""
    pending: list[Any] = list(Graph((), (op,), ()).walk())  # ops, and equations of closed ones
    while pending:
        each = pending.pop()
        name = each.primitive.name
        if op.has_effects or "callback" in name or name == "rng_uniform":
            return f"a {name} that must run every step"
        pending += [equation for body in nested_jaxprs(each) for equation in body.eqns]
    return None


def first_block(value: Value, axis: int, count: int) -> NDArray[Any] | None:
    """What a constant repeats `count` times along an axis, if it does."""
    array = constant_array(value)
    if array is None:
        return None
    first, *others = np.split(array, count, axis)
    return first if all(other.tobytes() == first.tobytes() for other in others) else None


class Rows:
    """`axes` has, for each such value, the axis that is one block for each of `count` examples."""

    def __init__(
        self, graph: Graph, data: Sequence[Value], changing: Mapping[Value, str], count: int
    ) -> None:
        self.graph, self.count = graph, count
        self.linker = Linker(graph, lambda _, link: link.extent % count == 0)
        self.axes: dict[Value, int] = dict.fromkeys(data, 0)
        self.ends: dict[Op, str] = {}  # the ops that read such a value and give none, with why
        self._changing = changing
        self._causes: dict[Value, str] = {}  # of the results that cannot be stored
        self._alike: set[Axis] = set()
        for op in graph.ops:
            self._follow(op)

    def _follow(self, op: Op) -> None:
        causes = (*map(self._changing.get, op.outputs), *map(self._causes.get, op.inputs))
        cause = next(filter(None, causes), None)
        if (start := next((v for v in op.inputs if v in self.axes), None)) is not None:
            link = None if cause else self.link_at(op, start, self.axes[start])
            cause = cause or self._obstacle(op, link)
            if cause:
                self.ends[op] = cause
            elif link:
                for value, axis in zip(op.outputs, link.outputs, strict=True):
                    if axis is None:
                        self._causes[value] = f"a {op.name} result that belongs to no example"
                    else:
                        self.axes[value] = axis
        if cause:
            self._causes.update(dict.fromkeys(op.outputs, cause))

    def link_at(self, op: Op, value: Value, axis: int) -> Link | None:
        link = self.linker.link_at(op, value, axis)
        return link if link and link.extent % self.count == 0 else None

    def _obstacle(self, op: Op, link: Link | None) -> str | None:
        mixes = f"a {op.name} that may mix the examples of a batch"
        if link is None or SUM in link.outputs:
            return mixes
        for value, axis in zip(op.inputs, link.inputs, strict=True):
            if value in self.axes:
                if self.axes[value] != axis:
                    return mixes
            elif axis is not None and not self._is_alike(value, axis):
                return f"a {op.name} that depends on an example's place in its batch"
        return None

    def _is_alike(self, value: Value, axis: int) -> bool:
        """Whether a value that reads no data has the same block for every example."""
        pending, seen = [(value, axis)], {(value, axis)}
        while pending:
            value, axis = pending.pop()
            if (op := self.linker.producer.get(value)) is None:
                if first_block(value, axis, self.count) is None:
                    return False
                continue
            link = self.link_at(op, value, axis)
            if link is None:
                return False
            pairs = zip(op.inputs, link.inputs, strict=True)
            found = {(v, k) for v, k in pairs if k is not None} - seen - self._alike
            pending += found
            seen |= found
        self._alike |= seen
        return True
