"""Finds what keeps `compact` from skipping a batch's padding and ignored labels."""

from collections.abc import Sequence
from dataclasses import replace

from ir.graph import Graph, Value
from planner.passes.compact import Compaction, weighs_rows
from planner.passes.compact.softmaxes import find_softmaxes
from planner.passes.compact.sources import Sources, input_sources
from planner.passes.tile import BatchLoops
from planner.report.obstacles.obstacle import Finding
from planner.target import Target


def compact_findings(
    graph: Graph, data: Sequence[Value], target: Target, stops_tile: Sequence[Finding]
) -> list[Finding]:
    if not _may_have_dead_rows(graph, data):
        return []
    if stops_tile:
        return [(stops_tile[0][0], "padding is skipped only where one loop runs the whole step")]
    at_any_size = replace(target, free_bytes=0, is_one_device=True)
    obstacle = Compaction(BatchLoops(graph, data, at_any_size), data, at_any_size).obstacle
    if obstacle is None or obstacle.op is None:
        return []
    return [(obstacle.op, "it may read padded rows, so they are computed")]


def _may_have_dead_rows(graph: Graph, data: Sequence[Value]) -> bool:
    """Whether the model works on sequences, and the data weighs their rows or masks a softmax."""
    ops = list(graph.walk())
    if not any(op.name == "dot_general" and len(op.outputs[0].shape) > 2 for op in ops):
        return False
    sources = Sources(graph, input_sources(graph, data))
    softmaxes = find_softmaxes(graph, {v: op for op in ops for v in op.outputs}, sources)
    masks = (mask.value for softmax in softmaxes for mask in softmax.masks)
    return any(map(sources.of, masks)) or weighs_rows(graph, data)
