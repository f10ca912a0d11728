"""Rewrites the picking of one entry from each row, as a cross-entropy does, and its gradient.

Picked straight from the logits, they can be overwritten by their exponentials. JAX scatters the
gradient into an array of zeros; as a select it fuses, and its row sums need no array.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ir.axes import other_axes
from ir.builder import Builder, rewrite
from ir.constants import uniform_value
from ir.graph import Graph, Op, Shape, Value


def lower_picks(graph: Graph) -> Graph:
    for rule in (_pick_before_shifting, _row_sums, _as_select):
        graph = rewrite(graph, rule)
    return graph


def _one_from_each_row(
    table: Value, indices: Value, picked: Value, indexed: Sequence[int], *batching: Sequence[int]
) -> int | None:
    """The axis along which each row of `table` has one entry picked, rows in order."""
    if len(indexed) != 1 or not table.size:
        return None
    rows = [k for k in other_axes(len(table.shape), indexed) if table.shape[k] > 1]
    is_in_order = [k for _, k in sorted(zip(*batching, strict=True)) if table.shape[k] > 1] == rows
    is_one_each = indices.size == picked.size == table.size // table.shape[indexed[0]]
    return int(indexed[0]) if is_in_order and is_one_each else None


def _pick_before_shifting(builder: Builder, op: Op) -> Sequence[Value] | None:
    if op.name != "gather" or not op.outputs[0].is_inexact:
        return None
    (table, indices), dims, fill = (
        op.inputs,
        op.params["dimension_numbers"],
        op.params["fill_value"],
    )
    batching = dims.start_indices_batching_dims, dims.operand_batching_dims
    axis = _one_from_each_row(table, indices, op.outputs[0], dims.start_index_map, *batching)
    if axis is None or not (fill is None or np.isnan(fill)):  # Only a NaN survives the shifts.
        return None
    column, shifts = (*table.shape[:axis], 1, *table.shape[axis + 1 :]), []
    while (maker := builder.producer.get(table)) is not None and maker.name == "sub":
        if (maker.inputs[0].shape, maker.inputs[1].shape) != (table.shape, column):
            break
        table = maker.inputs[0]
        shifts.append(maker.inputs[1])
    (picked,) = builder.copy(op, [table, indices], op.origin)
    for shift in reversed(shifts):
        picked = builder.call(lax.sub, picked, builder.reshape(shift, picked.shape))
    return [picked]


def _picked_axis(builder: Builder, op: Op | None) -> int | None:
    """The axis along which a scatter into zeros sets one entry of each row."""
    if op is None or op.name != "scatter-add" or uniform_value(op.inputs[0], builder.producer) != 0:
        return None
    (table, indices, updates), dims = op.inputs, op.params["dimension_numbers"]
    is_countable = max(table.shape, default=0) <= np.iinfo(indices.dtype).max
    if not is_countable or op.params["mode"] == lax.GatherScatterMode.CLIP:
        return None
    batching = dims.scatter_indices_batching_dims, dims.operand_batching_dims
    return _one_from_each_row(table, indices, updates, dims.scatter_dims_to_operand_dims, *batching)


def _row_sums(builder: Builder, op: Op) -> Sequence[Value] | None:
    maker = builder.producer.get(op.inputs[0]) if op.name == "reduce_sum" else None
    is_negated = maker is not None and maker.name == "neg"
    scatter = builder.producer.get(maker.inputs[0]) if maker and is_negated else maker
    axis = _picked_axis(builder, scatter)
    if scatter is None or axis is None or tuple(op.params["axes"]) != (axis,):
        return None
    sums = builder.call(_in_range, *scatter.inputs[1:], size=scatter.outputs[0].shape[axis])
    sums = builder.reshape(sums, op.outputs[0].shape)
    return [builder.call(lax.neg, sums) if is_negated else sums]


def _in_range(indices: Any, updates: Any, *, size: int) -> Any:
    indices = indices.reshape(updates.shape)
    return lax.select((indices >= 0) & (indices < size), updates, jnp.zeros_like(updates))


def _as_select(builder: Builder, op: Op) -> Sequence[Value] | None:
    if (axis := _picked_axis(builder, op)) is None:
        return None
    return [builder.call(_select, *op.inputs[1:], shape=op.outputs[0].shape, axis=axis)]


def _select(indices: Any, updates: Any, *, shape: Shape, axis: int) -> Any:
    column = (*shape[:axis], 1, *shape[axis + 1 :])
    positions = lax.broadcast_in_dim(lax.iota(indices.dtype, shape[axis]), shape, (axis,))
    updates = jnp.broadcast_to(updates.reshape(column), shape)
    return lax.select(positions == indices.reshape(column), updates, jnp.zeros_like(updates))
