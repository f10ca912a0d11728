"""Runs a batch a few examples at a time, where that pays."""

from collections.abc import Iterator, Sequence

from ir.cuts import Axis, Cut, Linker
from ir.graph import Graph, Value
from planner import cost
from planner.passes.loop_writer import write_loops
from planner.passes.loops import Loop, cut_rule, form_loops, tile_sizes
from planner.passes.tile_regions import tile_regions
from planner.target import Target

_MOST_AXES_TRIED = 6
_MOST_SIZES_REFINED = 2
_FEWEST_PACKED_TILES = 4
_USUAL_LIVE_SHARE = 0.65  # of a padded batch's rows


class BatchLoops:
    """The loops along a graph's batch axis, if it is large enough to gain by them."""

    def __init__(self, graph: Graph, data: Sequence[Value], target: Target) -> None:
        """`data` are the inputs that may have a batch axis."""
        self.graph, self._target = graph, target
        self.linker = Linker(graph, cut_rule(target))
        is_large = target.can_tile and cost.estimate(graph, target).peak_bytes > target.free_bytes
        self.loops = _best_loops(graph, data, self.linker) if is_large else []

    def tile(self, packs_rows: bool = False) -> tuple[Graph, int | None]:
        """The best graph, and the examples in each of its tiles; None if it has no tiles."""
        graph, loops, target = self.graph, self.loops, self._target
        sizes = tile_sizes(loops[0].cut.extent) if loops else []
        if packs_rows:
            sizes = [n for n in sizes if n == 1 or n * _FEWEST_PACKED_TILES <= loops[0].cut.extent]
        if not sizes:
            return graph, None
        size_of: dict[Graph, int] = {}

        def score(each: Graph, size: int | None) -> float:
            seconds, peak_bytes = cost.estimate(each, target)
            if packs_rows:  # Only whole tiles are skipped, and the last is half empty on average.
                extent = loops[0].cut.extent
                seconds *= 1 + ((size or extent) - 1) / (2 * _USUAL_LIVE_SHARE * extent)
            return cost.score(cost.Estimate(seconds, peak_bytes), target)

        def own_score(each: Graph) -> float:
            return score(each, size_of.get(each))

        # Scores fall and then rise with the size, so the search stops at the first rise.
        for size in reversed(sizes):
            latest = write_loops(graph, self.linker, dict.fromkeys(loops, size))
            size_of[latest] = size
            if own_score(latest) > 1.02 * min(map(own_score, size_of)):
                break
        # The best size may be another once the large values inside a tile are tiled too.
        finalists = sorted([graph, *size_of], key=own_score)[:_MOST_SIZES_REFINED]
        if len(loops) > 1 and graph not in finalists:  # Tiling those alone may store less.
            finalists.append(graph)
        best = min(finalists, key=lambda each: score(tile_regions(each, target), size_of.get(each)))
        return best, size_of.get(best)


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
