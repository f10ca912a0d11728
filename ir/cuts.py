"""Follows one axis through many ops, and rebuilds them for a piece of that axis."""

import heapq
import itertools
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ir import axes, primitives
from ir.axes import SUM, Link
from ir.constants import uniform_value
from ir.graph import Graph, Op, Shape, Value

Axis = tuple[Value, int]

_ADDS = frozenset({"add", "add_any", "sub"})
_LINEAR = (primitives.VIEWS | {"neg", "reduce_sum", "slice", "transpose"}) - {"iota"}


@dataclass
class Cut:
    """A link for each op that one axis runs through. The axis is `extent` blocks in all of them."""

    links: dict[Op, Link] = field(default_factory=dict)
    extent: int = 0
    seen: set[Axis] = field(default_factory=set)


def partial_sum_link(op: Op, states: Sequence[int | None]) -> Link | None:
    """The link of an op that turns partial sums into a partial sum, if it is one."""
    is_linear = op.name in _ADDS or op.name in _LINEAR
    if is_linear and set(states) == {SUM} and not op.outputs[0].is_low_precision:
        return Link(tuple(states), (SUM,), 0)
    return None


class Linker:
    """Finds links in one graph: from the axis table, and for a `scan` from its body."""

    def __init__(self, graph: Graph, allows: Callable[[Op, Link], bool]) -> None:
        self.producer = graph.producers()
        self.consumers = graph.consumers()
        self._allows = allows
        self._links: dict[Op, list[Link]] = {}
        self._bodies: dict[Op, Linker] = {}
        self._tried: set[Axis] = set()
        self._body_cuts: dict[tuple[Op, Link], Cut] = {}

    def links(self, op: Op) -> list[Link]:
        if op not in self._links:
            self._links[op] = [link for link in axes.links(op) if self._allows(op, link)]
        return self._links[op]

    def link_at(self, op: Op, value: Value, axis: int) -> Link | None:
        """The link that cuts an operand or a result of `op` along `axis`."""
        values = (*op.inputs, *op.outputs)
        for link in self.links(op):
            if (value, axis) in zip(values, (*link.inputs, *link.outputs), strict=True):
                return link
        if op.name == "scan" and op.regions and not op.has_effects:
            return self._scan_link(op, values.index(value), axis)
        return None

    def spread(self, cut: Cut, start: Axis, among: Container[Op] | None = None) -> Cut:
        """Extends `cut` from one axis. Where an op could be cut two ways, the larger value wins."""
        order = itertools.count()
        heap = [(0, next(order), start)]
        while heap:
            value, axis = heapq.heappop(heap)[2]
            if (value, axis) in cut.seen:
                continue
            cut.seen.add((value, axis))
            for op in (self.producer.get(value), *self.consumers.get(value, ())):
                if op is None or op in cut.links or (among is not None and op not in among):
                    continue
                link = self.link_at(op, value, axis)
                if link is None or math.gcd(cut.extent, link.extent) == 1:
                    continue
                cut.links[op], cut.extent = link, math.gcd(cut.extent, link.extent)
                for found in cut_axes(op, link):
                    heapq.heappush(heap, (-found[0].nbytes, next(order), found))
        return cut

    def piece(self, op: Op, link: Link, inputs: Sequence[Value], blocks: int, extent: int) -> Op:
        """`op` for `blocks` of the `extent` blocks, reading `inputs`, which are cut already."""
        shapes = [
            _cut_shape(value.shape, axis, blocks, extent)
            for value, axis in zip(op.outputs, link.outputs, strict=True)
        ]
        result = resized(op, inputs, shapes)
        if not op.regions:
            return result
        (body,) = op.regions
        linker, body_cut = self._bodies[op], self._body_cuts[op, link]
        first_x = op.params["consts"] + op.params["carries"]
        env = {
            inner: inner.resized(outer.shape[1:] if position >= first_x else outer.shape)
            for position, (inner, outer) in enumerate(zip(body.inputs, inputs, strict=True))
        }
        ops = []
        for inner in body.ops:
            operands = [env.get(value, value) for value in inner.inputs]
            if inner in body_cut.links:
                ops.append(linker.piece(inner, body_cut.links[inner], operands, blocks, extent))
            else:
                ops.append(inner.rewired(operands, inner.outputs, inner.origin))
            env.update(zip(inner.outputs, ops[-1].outputs, strict=True))
        outputs = tuple(env.get(value, value) for value in body.outputs)
        return result.with_regions([Graph(tuple(env[v] for v in body.inputs), tuple(ops), outputs)])

    def inside(self, op: Op, link: Link) -> tuple["Linker", Cut, Mapping[Value, int | None]]:
        """For a link of a scan: how it cuts the body, and each value's axis there, or `SUM`."""
        cut = self._body_cuts[op, link]
        return self._bodies[op], cut, _body_states(op, cut) or {}

    def _scan_link(self, op: Op, position: int, axis: int) -> Link | None:
        """A scan is cut when its whole body is, with no piece reading another."""
        (body,) = op.regions
        consts, carries = op.params["consts"], op.params["carries"]
        stacked = [k >= consts + carries for k in range(len(op.inputs))]
        stacked += [k >= carries for k in range(len(op.outputs))]
        boundary = (*body.inputs, *body.outputs)
        if op not in self._bodies:
            self._bodies[op] = Linker(body, self._allows)
        linker = self._bodies[op]
        start = boundary[position], axis - stacked[position]
        if start[1] < 0 or start in linker._tried:
            return None
        cut = _spread_over_trips(linker, op, start)
        linker._tried |= cut.seen
        states = _body_states(op, cut) if cut.links else None
        if states is None:
            return None
        for operand, _ in op.carried:  # A sum may start from zero only, or each piece adds it.
            is_sum = states.get(body.inputs[operand]) == SUM
            if is_sum and uniform_value(op.inputs[operand], self.producer) != 0:
                return None
        found = [
            state if (state := states.get(value)) in (None, SUM) else state + lifted
            for value, lifted in zip(boundary, stacked, strict=True)
        ]
        inputs = tuple(None if state == SUM else state for state in found[: len(op.inputs)])
        link = Link(inputs, tuple(found[len(op.inputs) :]), cut.extent)
        self._body_cuts[op, link] = cut
        self.links(op).append(link)
        return link if found[position] == axis else None


def cut_axes(op: Op, link: Link) -> list[Axis]:
    pairs = zip((*op.inputs, *op.outputs), (*link.inputs, *link.outputs), strict=True)
    return [(value, axis) for value, axis in pairs if axis is not None and axis != SUM]


def resized(op: Op, inputs: Sequence[Value], shapes: Sequence[Shape]) -> Op:
    """`op` on operands whose linked axes were cut, with new results of the given shapes."""
    outputs = tuple(value.resized(shape) for value, shape in zip(op.outputs, shapes, strict=True))
    params = axes.resized_params(op, [value.shape for value in inputs], shapes)
    return Op(op.primitive, tuple(inputs), outputs, params, op.origin, op.regions, op.has_effects)


def _cut_shape(shape: Shape, axis: int | None, blocks: int, extent: int) -> Shape:
    if axis is None or axis == SUM:
        return shape
    return (*shape[:axis], shape[axis] // extent * blocks, *shape[axis + 1 :])


def _carry_pairs(op: Op) -> list[tuple[Value, Value]]:
    body = op.regions[0]
    return [(body.inputs[operand], body.outputs[result]) for operand, result in op.carried]


def _spread_over_trips(linker: Linker, op: Op, start: Axis) -> Cut:
    cut, pending = Cut(), [start]
    while pending:
        linker.spread(cut, pending.pop())
        pending += [
            (other, axis)
            for pair in _carry_pairs(op)
            for value, other in (pair, pair[::-1])
            for axis in range(len(value.shape))
            if (value, axis) in cut.seen and (other, axis) not in cut.seen
        ]
    return cut


def _body_states(op: Op, cut: Cut) -> Mapping[Value, int | None] | None:
    """The cut axis, or `SUM`, of each value in a scan's body; None if some op needs it whole."""
    (body,) = op.regions
    inputs: dict[Value, int | None] = {
        value: axis
        for value in body.inputs
        for axis in range(len(value.shape))
        if (value, axis) in cut.seen and value.shape[axis] % cut.extent == 0
    }
    sums = _fed_by_sums(body.ops, cut)
    inputs.update({before: SUM for before, after in _carry_pairs(op) if after in sums})
    states = dict(inputs)
    for inner in body.ops:
        given = tuple(states.get(value) for value in inner.inputs)
        link = cut.links.get(inner) or partial_sum_link(inner, given)
        if link is None and all(state is None for state in given):
            continue
        if link is None or link.inputs != given or link.seeds:
            return None
        states.update(zip(inner.outputs, link.outputs, strict=True))
    is_stable = all(states.get(before) == states.get(after) for before, after in _carry_pairs(op))
    rounds_sums = any(state == SUM and value.is_low_precision for value, state in states.items())
    return states if is_stable and not rounds_sums else None


def _fed_by_sums(ops: Iterable[Op], cut: Cut) -> set[Value]:
    sums: set[Value] = set()
    for op in ops:
        if op in cut.links:
            pairs = zip(op.outputs, cut.links[op].outputs, strict=True)
            sums.update(value for value, axis in pairs if axis == SUM)
        elif not sums.isdisjoint(op.inputs):
            sums.update(op.outputs)
    return sums
