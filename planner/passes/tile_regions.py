"""Tiles the few ops around a very large value, such as logits or attention scores."""

from collections.abc import Hashable, Iterator, Sequence

from ir import primitives
from ir.cuts import Cut, Linker
from ir.graph import Graph, Op, Value
from planner import cost
from planner.passes.loop_writer import write_loops
from planner.passes.loops import form_loops, may_cut, tile_sizes
from planner.target import Target

# A value is very large if it is at least this share of the working memory.
_SHARE_OF_PEAK = 1 / 40


def tile_regions(graph: Graph, target: Target) -> Graph:
    total = cost.estimate(graph, target)
    if not (target.can_tile and target.trades_time) or total.peak_bytes <= target.free_bytes:
        return graph
    tiled = _Search(target, total).tile(graph, trips=1)
    return min(graph, tiled, key=lambda each: cost.score(cost.estimate(each, target), target))


class _Search:
    def __init__(self, target: Target, total: cost.Estimate) -> None:
        self._target, self._total = target, total
        self._least_bytes = max(total.peak_bytes * _SHARE_OF_PEAK, target.free_bytes)
        self._choices: dict[Hashable, tuple[int, int] | None] = {}

    def tile(self, graph: Graph, trips: int) -> Graph:
        ops = tuple(
            op.with_regions(self.tile(body, trips * max(cost.trips(op), 1)) for body in op.regions)
            for op in graph.ops
        )
        if ops != graph.ops:
            graph = Graph(graph.inputs, ops, graph.outputs)
        linker = Linker(graph, may_cut)
        found = list(regions(graph, linker, self._least_bytes))
        chosen: list[tuple[Cut, int]] = []
        for seed, region in found:
            key = seed.shape, tuple((op.name, *(v.shape for v in op.inputs)) for op in region.ops)
            if key not in self._choices:
                self._choices[key] = self._choose(seed, region, trips * len(found))
            if choice := self._choices[key]:
                cut = linker.spread(Cut(), (seed, choice[0]), set(region.ops))
                chosen += [(cut, choice[1])] if choice[1] < cut.extent else []
        if not chosen:
            return graph
        blocks = {id(cut): size for cut, size in chosen}
        loops = form_loops(graph, [cut for cut, _ in chosen])
        return write_loops(graph, linker, {loop: blocks[id(loop.cut)] for loop in loops})

    def _choose(self, seed: Value, region: Graph, runs: int) -> tuple[int, int] | None:
        """The axis and the tile size, judged by what they would do to the whole program."""
        before = cost.estimate(region, self._target)

        def score(tiled: Graph) -> float:
            after = cost.estimate(tiled, self._target)
            seconds = self._total.seconds + runs * (after.seconds - before.seconds)
            peak_bytes = max(self._total.peak_bytes - before.peak_bytes, 0) + after.peak_bytes
            return cost.score(cost.Estimate(seconds, peak_bytes), self._target)

        linker = Linker(region, may_cut)
        scores: dict[tuple[int, int] | None, float] = {None: score(region)}
        for axis in range(len(seed.shape)):
            cut = linker.spread(Cut(), (seed, axis))
            # Slicing a still larger weight, as along a vocabulary, costs more than it saves.
            if any(value.nbytes > seed.nbytes and value in region.inputs for value, _ in cut.seen):
                continue
            if loops := form_loops(region, [cut]):
                for size in tile_sizes(cut.extent):
                    scores[axis, size] = score(
                        write_loops(region, linker, dict.fromkeys(loops, size))
                    )
        return min(scores, key=scores.__getitem__)


def regions(graph: Graph, linker: Linker, least_bytes: float) -> Iterator[tuple[Value, Graph]]:
    """Each very large value, with the ops that touch it or values of about its size."""
    position = {op: k for k, op in enumerate(graph.ops)}
    outputs = set(graph.outputs)
    large = [
        v
        for v, op in linker.producer.items()
        if v.nbytes >= least_bytes and op.name not in primitives.VIEWS
    ]
    claimed: set[Op] = set()
    for seed in sorted(large, key=lambda value: -value.nbytes):
        if linker.producer[seed] in claimed or seed in outputs:
            continue
        ops: set[Op] = set()
        pending = [seed]
        while pending:
            value = pending.pop()
            for op in {linker.producer[value], *linker.consumers.get(value, ())} - ops - claimed:
                ops.add(op)
                touched = (v for v in (*op.inputs, *op.outputs) if v in linker.producer)
                pending += [v for v in touched if seed.size / 2 < v.size < 2 * seed.size]
        first, last = min(map(position.__getitem__, ops)), max(map(position.__getitem__, ops))
        ops |= _between(ops, graph.ops[first : last + 1]) - claimed
        claimed |= ops
        yield seed, _subgraph(sorted(ops, key=position.__getitem__), linker, outputs)


def _between(ops: set[Op], window: Sequence[Op]) -> set[Op]:
    """The cheap ops on a path that leaves `ops` and comes back, such as a softmax's row sums."""
    after: set[Value] = set()
    for op in window:
        if op in ops or (op.name in primitives.CHEAP and not after.isdisjoint(op.inputs)):
            after.update(op.outputs)
    between: set[Op] = set()
    before: set[Value] = set()
    for op in reversed(window):
        if op in ops or any(value in after and value in before for value in op.outputs):
            between.add(op)
            before.update(op.inputs)
    return between


def _subgraph(ops: Sequence[Op], linker: Linker, outputs: set[Value]) -> Graph:
    members = set(ops)
    read = dict.fromkeys(value for op in ops for value in op.inputs)
    return Graph(
        tuple(value for value in read if linker.producer.get(value) not in members),
        tuple(ops),
        tuple(
            value
            for op in ops
            for value in op.outputs
            if value in outputs or not members.issuperset(linker.consumers.get(value, ()))
        ),
    )
