"""Removes the ops, and the operands and results of control flow, that nothing needs."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from ir.graph import Graph, Op, Value


def remove_dead_code(graph: Graph) -> Graph:
    return _sweep(graph, [True] * len(graph.outputs))[0]


def _sweep(graph: Graph, wanted: Sequence[bool]) -> tuple[Graph, list[bool]]:
    """The graph of the wanted outputs, and which inputs it reads."""
    outputs = tuple(compress(graph.outputs, wanted))
    needed: set[Value] = set(outputs)
    kept = []
    for op in reversed(graph.ops):
        if op.has_effects or not needed.isdisjoint(op.outputs):
            if op.regions and op.name != "while":
                op = _trim(op, [value in needed for value in op.outputs])
            kept.append(op)
            needed.update(op.inputs)
    read = [value in needed for value in graph.inputs]
    return Graph(graph.inputs, tuple(reversed(kept)), outputs), read


def _trim(op: Op, wanted: list[bool]) -> Op:
    while True:
        regions, reads = zip(*(_sweep(region, wanted) for region in op.regions), strict=True)
        read = [any(column) for column in zip(*reads, strict=True)]
        # A carry that the body reads must be produced for the next trip.
        missing = [result for operand, result in op.carried if read[operand] and not wanted[result]]
        if not missing:
            break
        for result in missing:
            wanted[result] = True
    for operand, result in op.carried:
        read[operand] = wanted[result]
    params = dict(op.params)
    if op.name == "scan":
        params["consts"] = sum(read[: op.params["consts"]])
        params["carries"] = sum(wanted[: op.params["carries"]])
    selector = [True] * (len(op.inputs) - len(read))
    return replace(
        op,
        inputs=tuple(compress(op.inputs, selector + read)),
        outputs=tuple(compress(op.outputs, wanted)),
        params=params,
        regions=tuple(replace(r, inputs=tuple(compress(r.inputs, read))) for r in regions),
    )
