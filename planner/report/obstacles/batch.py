"""Finds what keeps `tile` from running a whole step a few examples at a time."""

import statistics
from collections.abc import Collection, Sequence

from ir import axes, primitives
from ir.axes import SUM, Link
from ir.cuts import Axis, Cut, Linker, cut_axes
from ir.graph import Graph, Op, Value
from planner.passes.loops import cut_rule
from planner.report.obstacles.obstacle import Finding, why_whole
from planner.target import Target


def batched(data: Sequence[Value], axis: int = 0) -> list[Value]:
    """The arguments that have the batch's size along `axis`; none for a batch of one.

    It is the size that most have. Vectors count last, as a model's state may hold many.
    """
    arrays = sorted((v for v in data if len(v.shape) > axis), key=lambda value: -value.size)
    voters = [value for value in arrays if len(value.shape) > 1] or arrays
    size = statistics.mode(value.shape[axis] for value in voters) if voters else 1
    return [value for value in arrays if value.shape[axis] == size > 1]


def tile_findings(graph: Graph, data: Sequence[Value], target: Target) -> list[Finding]:
    """Along the first axis of the data, unless the second serves as well, as in time-major data."""
    weights = set(graph.inputs) - set(data)
    first = _Sweep(graph, target, [(value, 0) for value in batched(data)], weights)
    if not (findings := first.findings()):
        return []
    second = _Sweep(graph, target, [(value, 1) for value in batched(data, 1)], weights)
    is_as_good = not second.findings() and second.cut_bytes >= 0.9 * first.cut_bytes > 0
    return [] if is_as_good else findings


class _Sweep:
    """Follows the batch axis from `starts`, and picks it up again after an op that has none."""

    def __init__(
        self, graph: Graph, target: Target, starts: Sequence[Axis], weights: Collection[Value]
    ) -> None:
        self._graph, self._cut, self._axes = graph, Cut(), dict(starts)
        self._target, self._from_model = target, set(weights)
        linker = Linker(graph, cut_rule(target))
        for start in starts:
            linker.spread(self._cut, start)
        for op in graph.ops:
            if op.name not in primitives.CHEAP or not self._from_model.isdisjoint(op.inputs):
                self._from_model.update(op.outputs)
            if link := self._cut.links.get(op):
                self._axes.update(each for each in cut_axes(op, link) if each[0] in op.outputs)
            elif given := next((value for value in op.inputs if value in self._axes), None):
                axis, size = self._axes[given], given.shape[self._axes[given]]
                for value in op.outputs:
                    for guess in (k for k in (axis, 0) if value.shape[k : k + 1] == (size,)):
                        linker.spread(self._cut, (value, self._axes.setdefault(value, guess)))
        self.cut_bytes = sum(value.nbytes for op in self._cut.links for value in op.outputs)

    def findings(self, carried: Collection[Value] = ()) -> list[Finding]:
        """What leads only to a result, as the loss does, stops nothing, unless it is `carried`."""
        read_again = set(carried)
        for op in reversed(self._graph.ops):
            if op in self._cut.links or not read_again.isdisjoint(op.outputs):
                read_again.update(op.inputs)
        found = []
        for op in self._graph.ops:
            # Cheap work on the data alone, such as counting the labels, runs ahead of the tiles.
            needed = [v for v in op.outputs if v in read_again and v in self._from_model]
            if not needed or self._axes.keys().isdisjoint(op.inputs):
                continue
            if (link := self._cut.links.get(op)) is None:
                found += self._inside(op) or [(op, self._why_uncut(op))]
            elif self._reads_across(op, link):
                found.append((op, "it pairs each example with all the others"))
            elif any(link.outputs[op.outputs.index(value)] == SUM for value in needed):
                found.append((op, "it sums over the batch, and each example then needs that sum"))
        return found

    def _reads_across(self, op: Op, link: Link) -> bool:
        return any(
            value in self._from_model and self._axes.get(value, axis) != axis
            for value, axis in zip(op.inputs, link.inputs, strict=True)
        )

    def _why_uncut(self, op: Op) -> str:
        given = tuple(map(self._axes.get, op.inputs))
        may_cut = cut_rule(self._target)
        if any(link.inputs == given and not may_cut(op, link) for link in axes.links(op)):
            return "in a loop it would be slow, or round differently"
        return why_whole(op, "it mixes the examples of a batch")

    def _inside(self, op: Op) -> list[Finding]:
        if op.name != "scan" or not op.regions:
            return []
        (body,), first_stacked = op.regions, op.params["consts"] + op.params["carries"]
        starts = [
            (inner, self._axes[outer] - (position >= first_stacked))
            for position, (inner, outer) in enumerate(zip(body.inputs, op.inputs, strict=True))
            if outer in self._axes
        ]
        if any(axis < 0 for _, axis in starts):
            return [(op, "it loops over the examples, one after another")]
        sweep = _Sweep(body, self._target, starts, body.inputs)
        return sweep.findings(body.outputs[: op.params["carries"]])
