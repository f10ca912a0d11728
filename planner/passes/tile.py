"""Runs a batch a few examples at a time, where that pays."""

import math
from collections.abc import Iterator, Mapping, Sequence

from ir.cuts import Axis, Cut, Linker
from ir.graph import Graph, Value
from planner import cost
from planner.passes.loop_bodies import find_bodies
from planner.passes.loop_writer import write_bodies
from planner.passes.loops import Loop, cut_rule, form_loops, tile_sizes
from planner.passes.tile_regions import tile_regions
from planner.target import Target

_MOST_AXES_TRIED = 6
_MOST_SIZES_REFINED = 2
_FEWEST_PACKED_TILES = 4
# Of a packed loop's last tile. It is half empty on average, but full in a batch with no padding.
_UNUSED_SHARE = 0.4


class BatchLoops:
    """The loops along a graph's batch axis, if it is large enough to gain by them."""

    def __init__(self, graph: Graph, data: Sequence[Value], target: Target) -> None:
        """`data` are the inputs that may have a batch axis."""
        self.graph, self._target = graph, target
        self.linker = Linker(graph, cut_rule(target))
        is_large = target.can_tile and target.trades_time
        is_large = is_large and cost.estimate(graph, target).peak_bytes > target.free_bytes
        self.loops = _best_loops(graph, data, self.linker) if is_large else []

    def tile(self, packs_rows: bool = False) -> tuple[Graph, int | None]:
        """The best graph, and the examples in each of its tiles; None if it has no tiles."""
        graph, loops, target = self.graph, self.loops, self._target
        sizes = tile_sizes(loops[0].cut.extent) if loops else []
        if packs_rows:
            sizes = [n for n in sizes if n == 1 or n * _FEWEST_PACKED_TILES <= loops[0].cut.extent]
        if not sizes:
            return graph, None
        extent = loops[0].cut.extent
        bodies = find_bodies(graph, self.linker, loops)

        def score(step: cost.Estimate, size: int) -> float:
            waste = packs_rows * _UNUSED_SHARE * (size - 1) / extent
            return cost.score(step._replace(seconds=step.seconds * (1 + waste)), target)

        written: dict[int, Graph] = {}

        def estimate(size: int) -> cost.Estimate:
            if size not in written:
                written[size] = write_bodies(graph, [(body, size) for body in bodies])
            return cost.estimate(written[size], target)

        # Writing a size out is slow, so two likely ones predict the rest.
        ample_bytes = max(2 * target.reused_workspace_bytes, 8 * target.free_bytes)
        ample = ample_bytes * extent / cost.estimate(graph, target).peak_bytes
        for size in sorted(sizes, key=lambda size: (size > ample, abs(size - ample)))[:2]:
            estimate(size)
        while True:
            known = {size: estimate(size) for size in written}
            best = min(sizes, key=lambda size: score(_predicted(known, size), size))
            if best in written:
                break
            estimate(best)
        # The best size may be another once the large values inside a tile are tiled too.
        written[extent] = graph
        finalists = sorted(written, key=lambda size: score(estimate(size), size))
        finalists = finalists[:_MOST_SIZES_REFINED]
        if len(loops) > 1 and extent not in finalists:  # Tiling those alone may store less.
            finalists.append(extent)
        best = min(
            finalists,
            key=lambda n: score(cost.estimate(tile_regions(written[n], target), target), n),
        )
        return written[best], best if best < extent else None


def _predicted(known: Mapping[int, cost.Estimate], size: int) -> cost.Estimate:
    """By the two nearest sizes: time is linear in the count of tiles, memory in their size."""
    if size in known:
        return known[size]
    near, far = sorted(known, key=lambda other: abs(math.log(other / size)))[:2]
    a, b = known[near], known[far]
    seconds = a.seconds + (b.seconds - a.seconds) * (1 / size - 1 / near) / (1 / far - 1 / near)
    peak_bytes = a.peak_bytes + (b.peak_bytes - a.peak_bytes) * (size - near) / (far - near)
    return cost.Estimate(max(seconds, 0), max(int(peak_bytes), 0))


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
