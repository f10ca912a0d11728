"""Undoes the merging of batch and position into one axis of rows, as in `x.reshape(-1, width)`.

A merged axis can be cut by examples but not by positions. So the reshape is moved past each op
that treats rows alike, until it meets the reshape that splits the rows again.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax

from ir import primitives
from ir.axes import SUM, Link
from ir.builder import Builder, rewrite
from ir.dead_code import remove_dead_code
from ir.graph import Graph, Op, Value
from ir.jaxpr import from_function
from planner.emit import run_op
from planner.passes.pieces import exact_links, with_size


def unflatten(graph: Graph) -> Graph:
    return remove_dead_code(rewrite(graph, _rule))


def _unmerged(builder: Builder, value: Value) -> Value | None:
    """The value before its first two axes were merged, if they were."""
    op = builder.producer.get(value)
    if op is None or op.name != "reshape" or op.params["dimensions"] is not None:
        return None
    old = op.inputs[0].shape
    is_merge = len(old) > 1 and min(old[:2]) > 1 and value.shape == (old[0] * old[1], *old[2:])
    return op.inputs[0] if is_merge else None


def _rule(builder: Builder, op: Op) -> Sequence[Value] | None:
    merged = {k: source for k, v in enumerate(op.inputs) if (source := _unmerged(builder, v))}
    if not merged or len(op.outputs) != 1:
        return None
    (position, source), (result,) = next(iter(merged.items())), op.outputs
    if (
        op.name == "reshape"
        and op.params["dimensions"] is None
        and result.shape[:1] != op.inputs[0].shape[:1]
    ):
        return [builder.reshape(source, result.shape)]
    if op.name == "reduce_sum" and 0 in op.params["axes"] and result.is_inexact:
        return [builder.call(_sum, source, axes=(0, *(axis + 1 for axis in op.params["axes"])))]
    link = next((k for k in exact_links(op) if k.inputs[position] == 0), None)
    if link is None or not {*link.inputs} <= {0, None}:
        return None
    if op.name == "dot_general" and link.outputs == (SUM,):
        return _summed_over_both(builder, op, *source.shape[:2])
    is_light = op.name in primitives.CHEAP or op.name in ("dot_general", "scatter-add")
    if not is_light or link.outputs != (0,):
        return None
    return [builder.reshape(_for_each_example(builder, op, link, *source.shape[:2]), result.shape)]


def _split_rows(builder: Builder, value: Value, examples: int, rows: int) -> Value:
    return builder.reshape(_unmerged(builder, value) or value, (examples, rows, *value.shape[1:]))


def _summed_over_both(builder: Builder, op: Op, examples: int, rows: int) -> Sequence[Value]:
    summed, batch = (
        tuple(tuple(axis + 1 for axis in side) for side in group)
        for group in op.params["dimension_numbers"]
    )
    params = {**op.params, "dimension_numbers": (tuple((0, *side) for side in summed), batch)}
    inputs = [_split_rows(builder, value, examples, rows) for value in op.inputs]
    return builder.copy(replace(op, params=params), inputs, op.origin)


def _for_each_example(builder: Builder, op: Op, link: Link, examples: int, rows: int) -> Value:
    inputs, one_example = list(op.inputs), list(op.inputs)
    for position, value in enumerate(op.inputs):
        if link.inputs[position] == 0:
            inputs[position] = _split_rows(builder, value, examples, rows)
            one_example[position] = value.resized((rows, *value.shape[1:]))
    piece = with_size(op, link, one_example, rows)
    mapped = jax.vmap(lambda *arrays: run_op(piece, {}, arrays)[0], link.inputs)
    return builder.inline(from_function(mapped, [v.aval for v in inputs]), inputs, op.origin)[0]


def _sum(array: Any, *, axes: Sequence[int]) -> Any:
    return jax.lax.reduce_sum(array, axes)
