"""Computes only the slices that are read, and that are not known to be zero.

A forward sweep finds each value's support, the box outside which it is zero. A backward sweep
finds the box that its readers need. Each op is then rebuilt for the overlap of the two.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from ir import axes, fused_attention, windows
from ir.axes import SUM, Link
from ir.builder import Builder
from ir.constants import uniform_value
from ir.cuts import resized
from ir.dead_code import remove_dead_code
from ir.graph import Graph, Op, Phase, Value
from ir.windows import Box, Window
from planner.passes.narrow_rows import needed_rows, on_rows, row_axis
from planner.passes.placements import Placement, placement_of


class _Share(NamedTuple):
    """The boxes that a rebuilt op reads and writes."""

    inputs: list[Box]
    outputs: list[Box]
    rows: tuple[int, Window] | None = None  # of an indexed table: how many it had, and those kept


def narrow(graph: Graph) -> Graph:
    ops = [op.with_regions(map(narrow, op.regions)) for op in graph.ops]
    graph = Graph(graph.inputs, tuple(ops), graph.outputs)
    supports = _Supports(graph)
    return remove_dead_code(_Rebuild(supports).run(graph, _find_shares(graph, supports)[0]))


def needed_boxes(graph: Graph) -> Mapping[Value, Box | None]:
    """What `narrow` would read of each value."""
    return _find_shares(graph, _Supports(graph))[1]


class _Supports:
    """Supports have no gaps, so whatever is missing from a read is padding at its ends."""

    def __init__(self, graph: Graph) -> None:
        self._boxes: dict[Value, Box | None] = {}
        self.producer = graph.producers()
        self.placements: dict[Op, Placement] = {}
        self.nonzero: dict[Op, dict[Link, Window]] = {}  # where an op's links have zero blocks
        self.leading: dict[Op, _Share] = {}  # attention kernels whose cotangent ends early
        for op in graph.ops:
            if placement := placement_of(op, self.producer):
                self.placements[op] = placement
                self._place(op.outputs[0], placement)
            elif op.name == fused_attention.BACKWARD:
                if share := _leading_share(op, [self.of(op.inputs[-1])]):
                    self.leading[op] = share
                    self._boxes.update(zip(op.outputs, share.outputs, strict=True))
            else:
                self._follow_links(op)

    def of(self, value: Value) -> Box | None:
        return self._boxes[value] if value in self._boxes else windows.whole(value.shape)

    def _place(self, result: Value, placement: Placement) -> None:
        box = None
        for value, offsets in placement.pieces:
            if (support := self.of(value)) is not None:
                box = windows.cover(box, windows.shifted(support, offsets))
        box = windows.overlap(box, windows.whole(result.shape))
        box = box and tuple(window.hull() for window in box)
        if box != windows.whole(result.shape):
            self._boxes[result] = box

    def _is_zero(self, value: Value) -> bool:
        return self.of(value) is None or uniform_value(value, self.producer) == 0

    def _follow_links(self, op: Op) -> None:
        # Forward arithmetic keeps its NaNs and signed zeros; `x * 0` may be a test of `x`.
        if op.origin.phase is not Phase.BACKWARD:
            return
        if not op.outputs or (op.name == "div" and not op.outputs[0].is_inexact):
            return
        if not any(value in self._boxes or self._is_zero(value) for value in op.inputs):
            return
        blocks = _all_blocks(op)
        result = op.outputs[0]
        for group in axes.zero_groups(op) if result.size else ():
            nonzero = [position for position in group if not self._is_zero(op.inputs[position])]
            for link in blocks:
                spans = (self._blocks(op, link, position) for position in nonzero)
                blocks[link] &= functools.reduce(operator.or_, spans, Window()).hull()
            if not nonzero or not all(window.runs for window in blocks.values()):
                self._boxes[result] = None
                return
        if any(len(window) < link.extent for link, window in blocks.items()):
            self.nonzero[op] = blocks
            self._boxes[result] = _box(result, [(k.outputs[0], k, w) for k, w in blocks.items()])

    def _blocks(self, op: Op, link: Link, position: int) -> Window:
        value, axis = op.inputs[position], link.inputs[position]
        support = self.of(value)
        if axis is None or support is None:
            return Window.span(0, link.extent)
        return support[axis].scaled(value.shape[axis], link.extent)


def _all_blocks(op: Op) -> dict[Link, Window]:
    return {link: Window.span(0, link.extent) for link in axes.links(op)}


def _box(value: Value, cuts: Sequence[tuple[int | None, Link, Window]]) -> Box:
    box = list(windows.whole(value.shape))
    for axis, link, blocks in cuts:
        if axis is not None and axis != SUM:
            box[axis] = blocks.scaled(link.extent, value.shape[axis])
    return tuple(box)


def _find_shares(
    graph: Graph, supports: _Supports
) -> tuple[dict[Op, _Share], dict[Value, Box | None]]:
    needs: dict[Value, Box | None] = {}

    def need(value: Value, box: Box | None) -> None:
        if value.size:
            box = windows.overlap(box, supports.of(value))
        needs[value] = windows.cover(needs.get(value), box)

    for value in graph.outputs:
        need(value, windows.whole(value.shape))
    shares = {}
    for op in reversed(graph.ops):
        wanted = [needs.get(value) for value in op.outputs]
        if all(box is None for box in wanted) and not op.has_effects:
            continue
        if op in supports.placements and wanted[0] is not None:
            shares[op] = _Share([], [wanted[0]])
            for value, offsets in supports.placements[op].pieces:
                need(value, windows.shifted(wanted[0], map(operator.neg, offsets)))
        else:
            is_attention = op.name == fused_attention.FORWARD
            leading = _leading_share(op, wanted) if is_attention else supports.leading.get(op)
            shares[op] = leading or _share(op, supports.nonzero.get(op), wanted)
            if (axis := row_axis(op)) is not None and wanted[0] is not None:
                rows = needed_rows(op, axis, wanted[0], supports.producer)
                shares[op] = _only_rows(op, shares[op], axis, rows) if rows else shares[op]
            for value, box in zip(op.inputs, shares[op].inputs, strict=True):
                need(value, box)
    return shares, needs


def _share(op: Op, nonzero: Mapping[Link, Window] | None, wanted: Sequence[Box | None]) -> _Share:
    outputs = [windows.whole(value.shape) for value in op.outputs]
    if nonzero is None and wanted == outputs:
        return _Share([windows.whole(value.shape) for value in op.inputs], outputs)
    cuts = {}
    for link, blocks in (nonzero or _all_blocks(op)).items():
        if link.outputs[0] != SUM:
            spans = [
                box[axis].scaled(value.shape[axis], link.extent)
                for value, box, axis in zip(op.outputs, wanted, link.outputs, strict=True)
                if box is not None and axis is not None
            ]
            blocks = functools.reduce(operator.or_, spans)
            if 2 * len(blocks) > len(blocks.hull()):  # Gathering most of a span saves nothing.
                blocks = blocks.hull()
        if len(blocks) < link.extent:
            cuts[link] = blocks
    return _Share(
        [_box(v, [(k.inputs[n], k, w) for k, w in cuts.items()]) for n, v in enumerate(op.inputs)],
        [
            _box(v, [(k.outputs[n], k, w) for k, w in cuts.items()])
            for n, v in enumerate(op.outputs)
        ],
    )


def _leading_share(op: Op, boxes: Sequence[Box | None]) -> _Share | None:
    """Causal fused attention on just the positions up to the end of these boxes of its results."""
    position_axes = fused_attention.position_axis(op), 2  # of the result, and of its statistics
    ends = [box[axis].stop for box, axis in zip(boxes, position_axes, strict=False) if box]
    shapes = fused_attention.leading_shapes(op, max(ends, default=0))
    if shapes is None:
        return None
    inputs, outputs = (list(map(windows.whole, each)) for each in shapes)
    return _Share(inputs, outputs)


def _only_rows(op: Op, share: _Share, axis: int, rows: Window) -> _Share:
    table = (*share.inputs[0][:axis], rows, *share.inputs[0][axis + 1 :])
    outputs = share.outputs if op.name == "gather" else [table]
    return _Share([table, *share.inputs[1:]], outputs, (op.inputs[0].shape[axis], rows))


class _Rebuild:
    def __init__(self, supports: _Supports) -> None:
        self._supports = supports
        self._builder = Builder()
        self._held: dict[Value, tuple[Value, Box]] = {}
        self._reads: dict[tuple[Value, Box], Value] = {}

    def run(self, graph: Graph, shares: Mapping[Op, _Share]) -> Graph:
        self._held = {value: (value, windows.whole(value.shape)) for value in graph.inputs}
        for op in filter(shares.__contains__, graph.ops):
            share = shares[op]
            self._builder.origin = op.origin
            if op in self._supports.placements:
                results: Sequence[Value] = [self._place(op, share.outputs[0])]
            else:
                inputs = list(map(self._read, op.inputs, share.inputs))
                shapes = list(map(windows.box_shape, share.outputs))
                smaller = resized(op, inputs, shapes)
                if share.rows:
                    results = on_rows(self._builder, smaller, *share.rows)
                else:
                    results = self._builder.keep(smaller)
            self._held.update(
                zip(op.outputs, zip(results, share.outputs, strict=True), strict=True)
            )
        outputs = [self._read(value, windows.whole(value.shape)) for value in graph.outputs]
        return self._builder.finish(graph.inputs, outputs)

    def _place(self, op: Op, box: Box) -> Value:
        placement = self._supports.placements[op]
        parts = []
        for value, offsets in placement.pieces:
            local: Box | None = windows.shifted(box, map(operator.neg, offsets))
            if len(placement.pieces) > 1:
                local = windows.overlap(local, windows.whole(value.shape))
            if local is not None:
                parts.append(self._read(value, local))
        return parts[0] if len(parts) == 1 else self._builder.concatenate(parts, placement.axis)

    def _read(self, value: Value, box: Box) -> Value:
        if value in self._held and self._held[value][1] is box:
            return self._held[value][0]
        if (value, box) not in self._reads:
            self._reads[value, box] = self._cut_and_pad(value, box)
        return self._reads[value, box]

    def _cut_and_pad(self, value: Value, box: Box) -> Value:
        array, held = self._held.get(value) or (value, windows.whole(value.shape))
        if not value.size:
            return array
        common = windows.overlap(windows.overlap(box, self._supports.of(value)), held)
        if common is None:
            return self._builder.zeros(windows.box_shape(box), value.dtype)
        if box == held:
            return array
        for axis, (part, outer) in enumerate(zip(common, held, strict=True)):
            array = self._builder.take(array, axis, part.within(outer).positions())
        places = [part.within(outer) for part, outer in zip(common, box, strict=True)]
        edges = tuple((p.start, len(w) - p.stop, 0) for p, w in zip(places, box, strict=True))
        return array if common == box else self._builder.call(_pad_with_zeros, array, edges=edges)


def _pad_with_zeros(array: Any, *, edges: Sequence[tuple[int, int, int]]) -> Any:
    return lax.pad(array, np.zeros((), array.dtype), edges)
