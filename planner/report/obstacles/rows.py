"""Finds what keeps `compact` from skipping a batch's padding and ignored labels."""

from collections.abc import Sequence
from dataclasses import replace

from ir.graph import Graph, Value
from planner.passes.compact import Compaction
from planner.passes.compact.softmaxes import find_softmaxes
from planner.passes.compact.sources import Source, Sources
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
    """Whether the data masks a softmax, or weighs the rows that the model's products work on."""
    sources = Sources(graph, [Source.DATA if v in data else Source.MODEL for v in graph.inputs])
    ops = list(graph.walk())
    products = (op.outputs[0].shape for op in ops if op.name == "dot_general")
    rows = {shape[:2] for shape in products if len(shape) > 2}
    weighs_rows = any(
        sources.is_weight(value) and value.shape[:2] in rows
        for op in ops
        if op.name in ("mul", "select_n") and not sources.is_early(op.outputs[0])
        for value in op.inputs
    )
    softmaxes = find_softmaxes(graph, {v: op for op in ops for v in op.outputs}, sources)
    return weighs_rows or any(sources.of(m.value) for each in softmaxes for m in each.masks)
