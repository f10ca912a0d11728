"""Runs a batch a few examples at a time, and large values in pieces, where that pays."""

from collections.abc import Iterator, Sequence

from ir.cuts import Axis, Cut, Linker
from ir.graph import Graph, Value
from planner import cost
from planner.passes.loop_writer import write_loops
from planner.passes.loops import form_loops, may_cut, tile_sizes
from planner.passes.tile_regions import tile_regions
from planner.target import Target

_MOST_AXES_TRIED = 6


def tile(graph: Graph, data: Sequence[Value], target: Target) -> Graph:
    """`data` are the inputs that may have a batch axis."""
    if not target.can_tile or cost.estimate(graph, target).peak_bytes <= target.free_bytes:
        return graph
    linker = Linker(graph, may_cut)
    candidates = (form_loops(graph, [cut]) for cut in _batch_cuts(graph, data, linker))
    loops = max(candidates, key=lambda loops: sum(loop.saved_bytes for loop in loops), default=[])
    sizes = tile_sizes(loops[0].cut.extent) if loops else []
    graphs = [graph, *(write_loops(graph, linker, dict.fromkeys(loops, size)) for size in sizes)]
    graphs += [tile_regions(each, target) for each in graphs]
    return min(graphs, key=lambda each: cost.score(cost.estimate(each, target), target))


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
