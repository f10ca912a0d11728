"""Runs the examples of a batch a few at a time, where the cost model says that it pays."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from ir import primitives
from ir.axes import SUM, Link
from ir.cuts import Axis, Cut, Linker
from ir.graph import Graph, Op, Phase, Value
from planner import cost
from planner.passes.loop_writer import write_loops
from planner.passes.loops import Loop, form_loops
from planner.passes.lower.convolutions import runs_well_in_loop
from planner.target import Target

_MOST_AXES_TRIED = 6


def tile(graph: Graph, data: Sequence[Value], target: Target) -> Graph:
    """`data` are the inputs that may have a batch axis."""
    if not target.can_tile or cost.estimate(graph, target).peak_bytes <= target.free_bytes:
        return graph
    linker = Linker(graph, may_cut)
    candidates = [form_loops(graph, [cut]) for cut in _batch_cuts(graph, data, linker)]
    loops = max(candidates, key=_private_bytes, default=[])
    # A loop that stores more than it keeps to itself gains nothing.
    loops = [loop for loop in loops if loop.private_bytes > _stored_bytes(loop)]
    if not loops:
        return graph
    tiled = (
        write_loops(graph, linker, dict.fromkeys(loops, blocks))
        for blocks in tile_sizes(loops[0].cut.extent)
    )
    return min((graph, *tiled), key=functools.partial(cost.score, target=target))


def may_cut(op: Op, link: Link) -> bool:
    if not runs_well_in_loop(op):
        return False
    if not all(isinstance(value.dtype, np.dtype) for value in op.outputs):
        return False  # A loop has no zero to start an array of keys from.
    if link.outputs[0] != SUM:
        return True
    is_forward_product = op.name in primitives.PRODUCTS and op.origin.phase is not Phase.BACKWARD
    rounds = any(value.is_low_precision for value in (*op.inputs, *op.outputs))
    return op.outputs[0].dtype != bool and not (is_forward_product and rounds)


def tile_sizes(extent: int) -> list[int]:
    """One size for each doubling; a divisor if there is one, as a remainder is compiled apart."""
    sizes = []
    size = 1
    while 2 * size <= extent:
        nearby = range(size, min(2 * size, extent // 2 + 1))
        sizes.append(next((blocks for blocks in nearby if extent % blocks == 0), size))
        size *= 2
    return sizes[-7:]


def _private_bytes(loops: Sequence[Loop]) -> int:
    return sum(loop.private_bytes - _stored_bytes(loop) for loop in loops)


def _stored_bytes(loop: Loop) -> int:
    return sum(value.nbytes for value, axis in loop.results.items() if axis != SUM)


def _batch_cuts(graph: Graph, data: Sequence[Value], linker: Linker) -> Iterator[Cut]:
    largest = max(linker.producer, key=lambda value: value.nbytes)
    starts = [(value, 0) for value in data if value.shape]
    starts += [(value, axis) for value in (largest, *data) for axis in range(len(value.shape))]
    seen: set[Axis] = set()
    tried = 0
    for start in starts:
        if start in seen or tried == _MOST_AXES_TRIED:
            continue
        cut = linker.spread(Cut(), start)
        if cut.links:
            _resume(graph, data, linker, cut, start[0].shape[start[1]])
            tried += 1
            yield cut
        seen |= cut.seen


def _resume(graph: Graph, data: Sequence[Value], linker: Linker, cut: Cut, size: int) -> None:
    """Picks the axis up again in other inputs, and after ops that could not be cut."""
    opaque = (op for op in graph.ops if op not in cut.links and not linker.links(op))
    for value in (*data, *(value for op in opaque for value in op.outputs)):
        if value.shape[:1] == (size,):
            linker.spread(cut, (value, 0))
