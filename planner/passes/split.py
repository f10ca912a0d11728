"""Separates the frozen iterations and slices of a partly trained leaf, so `prune` can skip them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from jax import lax

from ir import windows
from ir.builder import Builder, rewrite
from ir.dead_code import remove_dead_code
from ir.graph import Graph, Op, Value
from ir.windows import Box, Window
from planner.passes.simplify import as_slices
from planner.passes.stacks import by_layer

# A trained stretch this short is written out, where `narrow` and `recompute` can see into it.
_MOST_UNROLLED_TRIPS = 2


def split(graph: Graph, parts: Mapping[Value, Box]) -> Graph:
    """`parts` has the trained box of each input that is trained in part."""

    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        if parts.keys().isdisjoint(op.inputs):
            return None
        if op.name == "scan" and op.regions:
            return _split_scan(builder, op, parts)
        if op.name == "slice":
            return [_frozen_if_outside(builder, builder.copy(op, op.inputs, op.origin)[0], parts)]
        if op.name in ("split", "unstack"):
            return [_frozen_if_outside(builder, piece, parts) for piece in as_slices(builder, op)]
        return None

    graph = by_layer(graph)
    return remove_dead_code(rewrite(graph, rule)) if parts else graph


def _frozen_if_outside(builder: Builder, piece: Value, parts: Mapping[Value, Box]) -> Value:
    op = builder.producer.get(piece)
    if op is not None and op.name == "reshape":
        op = builder.producer.get(op.inputs[0])
    if op is None or op.name != "slice" or op.inputs[0] not in parts:
        return piece
    box = tuple(map(Window.span, op.params["start_indices"], op.params["limit_indices"]))
    is_trained = windows.overlap(box, parts[op.inputs[0]]) is not None
    return piece if is_trained else builder.call(lax.stop_gradient, piece)


def _split_scan(builder: Builder, op: Op, parts: Mapping[Value, Box]) -> list[Value] | None:
    consts, carries, length = (op.params[key] for key in ("consts", "carries", "length"))
    stacks = op.inputs[consts + carries :]
    trained = [parts[value][0] for value in stacks if value in parts]
    edges = {0, length, *(edge for window in trained for edge in (window.start, window.stop))}
    if len(edges) <= 2:
        return None
    stretches: list[tuple[int, int]] = []
    for start, stop in pairwise(sorted(edges)):
        is_trained = any((window & Window.span(start, stop)).runs for window in trained)
        is_unrolled = is_trained and stop - start <= _MOST_UNROLLED_TRIPS
        stretches += pairwise(range(start, stop + 1) if is_unrolled else (start, stop))
    order = slice(None, None, -1 if op.params["reverse"] else 1)
    carry: Sequence[Value] = op.inputs[consts : consts + carries]
    stacked = []
    for start, stop in stretches[order]:
        pieces = (builder.slice(value, 0, start, stop) for value in stacks)
        xs = [_frozen_if_outside(builder, piece, parts) for piece in pieces]
        results = _run_trips(builder, op, [*op.inputs[:consts], *carry], xs, stop - start)
        carry = results[:carries]
        stacked.append(results[carries:])
    return [*carry, *(builder.concatenate(ys, 0) for ys in zip(*stacked[order], strict=True))]


def _run_trips(
    builder: Builder, op: Op, shared: list[Value], xs: list[Value], trips: int
) -> Sequence[Value]:
    (body,), carries = op.regions, op.params["carries"]
    if trips == 1:
        slices = [builder.reshape(value, value.shape[1:]) for value in xs]
        results = builder.inline(body, [*shared, *slices], op.origin)
        ys = [builder.reshape(value, (1, *value.shape)) for value in results[carries:]]
        return [*results[:carries], *ys]
    ys = [value.resized((trips, *value.shape[1:])) for value in op.outputs[carries:]]
    shorter = replace(
        op,
        outputs=(*op.outputs[:carries], *ys),
        params={**op.params, "length": trips},
    )
    return builder.copy(shorter, [*shared, *xs], op.origin)
