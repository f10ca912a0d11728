"""Rewrites the gradient of picking one entry from each row, as a cross-entropy does.

JAX scatters it into an array of zeros. As a select it fuses, and its row sums need no array.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ir.axes import other_axes
from ir.builder import Builder, rewrite
from ir.constants import uniform_value
from ir.graph import Graph, Op, Shape, Value


def lower_scatters(graph: Graph) -> Graph:
    return rewrite(rewrite(graph, _row_sums), _as_select)


def _picked_axis(builder: Builder, op: Op | None) -> int | None:
    """The axis along which a scatter into zeros sets one entry of each row, rows in order."""
    if op is None or op.name != "scatter-add" or uniform_value(op.inputs[0], builder.producer) != 0:
        return None
    (table, indices, updates), dims = op.inputs, op.params["dimension_numbers"]
    if len(dims.scatter_dims_to_operand_dims) != 1 or not table.size:
        return None
    (axis,) = dims.scatter_dims_to_operand_dims
    rows = [k for k in other_axes(len(table.shape), [axis]) if table.shape[k] > 1]
    batching = zip(dims.scatter_indices_batching_dims, dims.operand_batching_dims, strict=True)
    is_in_order = [k for _, k in sorted(batching) if table.shape[k] > 1] == rows
    is_one_each = indices.size == updates.size == table.size // table.shape[axis]
    is_countable = table.shape[axis] <= jnp.iinfo(indices.dtype).max
    drops = op.params["mode"] != lax.GatherScatterMode.CLIP
    return int(axis) if is_in_order and is_one_each and is_countable and drops else None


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
