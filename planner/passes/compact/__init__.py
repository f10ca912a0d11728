"""Skips the rows that a batch's own padding and ignored labels make dead.

Short examples share a slot of full length, so the loop over tiles keeps its one body and makes
fewer trips. A loss head then runs only on a tile's labelled rows.
"""

import functools
from collections.abc import Sequence

from ir.graph import Graph, Value
from planner import cost
from planner.passes.compact.head import compact_heads
from planner.passes.compact.isolated import Isolated
from planner.passes.compact.packed_tile import Proof
from planner.passes.compact.packing import drive_packed, prove
from planner.passes.compact.sources import Sources, input_sources
from planner.passes.compact.zeros import ReadsDeadRowsError
from planner.passes.loop_bodies import Body, find_bodies
from planner.passes.loop_writer import drive_loops
from planner.passes.tile import BatchLoops
from planner.target import Target

_PLACES = (4, 2)  # examples in a slot, at most; work on single examples is done for each place
_MOST_DENSE_SLOWDOWN = 1.15  # by an estimate that charges too much for small kernels
_MOST_GROWTH = 2  # of the estimated memory, which counts the results of both attempts


def weighs_rows(graph: Graph, data: Sequence[Value]) -> bool:
    """Whether the data gives a weight for each example and position, as ignored labels do."""
    examples = min((value.shape[0] for value in data if len(value.shape) > 1), default=0)
    if examples < 2:
        return False
    sources = Sources(graph, input_sources(graph, data))
    gates = (op for op in graph.ops if op.name in ("mul", "select_n"))
    return any(
        sources.is_weight(value) and value.size > examples
        for op in gates
        if not sources.is_early(op.outputs[0])
        for value in op.inputs
    )


class Compaction:
    """`obstacle` is why the batch's rows cannot be packed, if an op is."""

    def __init__(self, batch: BatchLoops, data: Sequence[Value], target: Target) -> None:
        self._batch, self._target = batch, target
        graph = batch.graph
        self._inputs = input_sources(graph, data)
        self._proved: tuple[Body, Proof] | None = None
        self.obstacle: ReadsDeadRowsError | None = None
        # Several loops that store results for each other leave no rows to drop.
        if len(batch.loops) == 1:
            sources = Sources(graph, self._inputs)
            weights = {value for value in batch.linker.producer if sources.is_weight(value)}
            (body,) = find_bodies(graph, batch.linker, batch.loops, weights)
            try:
                proof = prove(Isolated(body, sources))
                self._proved = proof and (body, proof)
            except ReadsDeadRowsError as error:
                self.obstacle = error

    @property
    def packs_rows(self) -> bool:
        return self._proved is not None

    def write(self, tiled: Graph, blocks: int | None) -> Graph:
        """`tiled` is the graph in tiles of `blocks` examples, or as it was if that is None."""
        if not self._target.can_tile:
            return tiled
        return compact_heads(self._packed(tiled, blocks), self._inputs, self._target)

    def _packed(self, tiled: Graph, blocks: int | None) -> Graph:
        if self._proved is None or blocks is None:
            return tiled
        (body, proof), target = self._proved, self._target
        plain = cost.estimate(tiled, target)
        most_score = target.score(_MOST_DENSE_SLOWDOWN * plain.seconds, 0)
        most_bytes = _MOST_GROWTH * plain.peak_bytes + target.cache_bytes
        for places in _PLACES:
            driver = functools.partial(drive_packed, body, proof, blocks, places)
            packed = drive_loops(self._batch.graph, {body.loop: driver})
            seconds, peak_bytes = cost.estimate(packed, target)
            if target.score(seconds, 0) <= most_score and peak_bytes <= most_bytes:
                return packed
        return tiled
