"""Runs a batch a few examples at a time, where that pays."""

from collections.abc import Iterator, Sequence

from ir.cuts import Axis, Cut, Linker
from ir.graph import Graph, Value
from planner import cost
from planner.passes.loop_writer import write_loops
from planner.passes.loops import Loop, form_loops, may_cut, tile_sizes
from planner.passes.tile_regions import tile_regions
from planner.target import Target

_MOST_AXES_TRIED = 6
_MOST_SIZES_REFINED = 2
_FEWEST_SORTED_TILES = 4


def tile_batch(graph: Graph, data: Sequence[Value], target: Target, indexed: bool) -> Graph:
    """`data` are the inputs that may have a batch axis; `indexed` is for `write_loops`."""
    if not target.can_tile or cost.estimate(graph, target).peak_bytes <= target.free_bytes:
        return graph
    linker = Linker(graph, may_cut)
    loops = _best_loops(graph, data, linker)
    sizes = tile_sizes(loops[0].cut.extent) if loops else []
    # Several loops that store results for each other leave no rows for `compact` to drop.
    indexed = indexed and len(loops) == 1
    if indexed:  # A tile is as long as its longest example, so a few large ones skip little.
        sizes = [
            size
            for size in sizes
            if size == 1 or size * _FEWEST_SORTED_TILES <= loops[0].cut.extent
        ]

    def score(each: Graph) -> float:
        return cost.score(cost.estimate(each, target), target)

    # Scores fall and then rise with the size, so the search stops at the first rise.
    graphs = [graph]
    for size in reversed(sizes):
        graphs.append(write_loops(graph, linker, dict.fromkeys(loops, size), indexed))
        if len(graphs) > 2 and score(graphs[-1]) > 1.02 * min(map(score, graphs[1:])):
            break
    # The best size may be another once the large values inside a tile are tiled too.
    finalists = sorted(graphs, key=score)[:_MOST_SIZES_REFINED]
    if len(loops) > 1 and graph not in finalists:  # Tiling those alone may store less.
        finalists.append(graph)
    return min(finalists, key=lambda each: score(tile_regions(each, target)))


def _best_loops(graph: Graph, data: Sequence[Value], linker: Linker) -> list[Loop]:
    total_bytes = sum(value.nbytes for value in linker.producer)
    best: list[Loop] = []
    most_saved = 0
    for cut in _batch_cuts(graph, data, linker):
        loops = form_loops(graph, [cut])
        # Of two axes that do about as well, the first is the likelier batch.
        if (saved := sum(loop.saved_bytes for loop in loops)) > 1.1 * most_saved:
            best, most_saved = loops, saved
        if 2 * most_saved > total_bytes:
            break
    return best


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
