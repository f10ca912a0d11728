"""Lets the passes see a sum of the data over all shards, such as a count of labels, as data."""

from collections.abc import Callable, Sequence

from ir import primitives
from ir.builder import Builder
from ir.dead_code import remove_dead_code
from ir.graph import Const, Graph, Value
from planner.sharding.collectives import COLLECTIVES


def with_counts_as_data(
    graph: Graph, data: Sequence[Value], transform: Callable[[Graph, Sequence[Value]], Graph]
) -> Graph:
    """`transform(graph, data)`, run on the graph with each such collective's result as an input.

    Behind a collective, a mean's weights would seem to come from the model, and gate no rows.
    """
    early = set(data)
    early_ops, hoisted = [], {}
    for op in graph.ops:
        is_collective = op.primitive in COLLECTIVES and bool(op.inputs)
        is_light = is_collective or (op.name in primitives.CHEAP and not op.has_effects)
        if is_light and all(value in early or isinstance(value, Const) for value in op.inputs):
            early.update(op.outputs)
            early_ops.append(op)
            if is_collective:
                hoisted[op] = op.outputs[0]
    counts = tuple(hoisted.values())
    if not counts:
        return transform(graph, data)
    rest = tuple(op for op in graph.ops if op not in hoisted)
    body = remove_dead_code(Graph((*graph.inputs, *counts), rest, graph.outputs))
    builder = Builder()
    results = builder.inline(Graph(graph.inputs, tuple(early_ops), counts), graph.inputs)
    outputs = builder.inline(transform(body, (*data, *counts)), (*graph.inputs, *results))
    return remove_dead_code(builder.finish(graph.inputs, outputs))
