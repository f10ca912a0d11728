"""Lets `narrow` through the indexed axis of a gather or a scatter, which has no link."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ir.builder import Builder
from ir.constants import known_array
from ir.graph import Op, Value
from ir.windows import Box, Window


def row_axis(op: Op) -> int | None:
    """The one axis of the table that the op indexes, a row at a time."""
    if op.name not in ("gather", "scatter-add") or not all(value.size for value in op.inputs):
        return None
    dims = op.params["dimension_numbers"]
    if op.name == "gather":
        indexed, dropped = dims.start_index_map, dims.collapsed_slice_dims
    else:
        indexed, dropped = dims.scatter_dims_to_operand_dims, dims.inserted_window_dims
    return int(indexed[0]) if len(indexed) == 1 and indexed[0] in dropped else None


def needed_rows(op: Op, axis: int, wanted: Box, producer: Mapping[Value, Op]) -> Window | None:
    """The rows of the table that matter, if they are at most half of it."""
    size = op.inputs[0].shape[axis]
    if op.name == "scatter-add":
        rows = wanted[axis]
    else:
        known = known_array(op.inputs[1], producer)
        if known is None or known.min() < 0 or known.max() >= size:
            return None
        rows = Window.of(np.unique(known).tolist())
    return rows if 2 * len(rows) <= size else None


def on_rows(builder: Builder, op: Op, size: int, rows: Window) -> Sequence[Value]:
    """Adds `op`, whose table of `size` rows was cut down to `rows`, with its indices renumbered."""
    is_clipped = op.params["mode"] == lax.GatherScatterMode.CLIP
    indices = builder.call(_renumber, op.inputs[1], size=size, rows=rows, is_clipped=is_clipped)
    params = {**op.params, "indices_are_sorted": False, "unique_indices": False}
    if op.name == "scatter-add":
        params["mode"] = lax.GatherScatterMode.FILL_OR_DROP
    inputs = (op.inputs[0], indices, *op.inputs[2:])
    return builder.keep(Op(op.primitive, inputs, op.outputs, params, op.origin))


def _renumber(indices: Any, *, size: int, rows: Window, is_clipped: bool) -> Any:
    """An index of a row that was cut away becomes -1, which a scatter drops."""
    table = np.full(size + 2, -1, np.int32)
    table[1:-1][rows.positions()] = np.arange(len(rows))
    if is_clipped:
        table[0], table[-1] = table[1], table[-2]
    signed = jnp.minimum(indices, min(size, np.iinfo(indices.dtype).max)).astype(int)
    return jnp.take(table, jnp.maximum(signed, -1) + 1, mode="clip")
