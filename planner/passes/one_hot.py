"""Turns `sum(one_hot(labels) * x)`, as Keras writes a cross-entropy, into a pick from each row.

The sum is the same, unless an entry that is not picked is infinite and would have made it a NaN.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ir import primitives
from ir.builder import Builder
from ir.constants import compact, known_array
from ir.graph import Op, Value

_KEEPS_ONES_AND_ZEROS = primitives.IDENTITIES | {"convert_element_type"}


def sum_as_pick(builder: Builder, op: Op) -> Sequence[Value] | None:
    product = builder.producer.get(op.inputs[0])
    if product is None or product.name != "mul" or not op.inputs[0].is_inexact:
        return None
    axes = tuple(map(int, op.params["axes"]))
    for weights, table in (product.inputs, product.inputs[::-1]):
        found = _labels(weights, builder.producer) if table.aval == op.inputs[0].aval else None
        if found and found[1] in axes and table.size:
            return [builder.call(_summed_picks, table, found[0], axis=found[1], axes=axes)]
    return None


def _labels(one_hot: Value, producer: Mapping[Value, Op]) -> tuple[Value, int] | None:
    """For `labels == arange(classes)`: the labels, and the axis of classes."""
    while (op := producer.get(one_hot)) and op.name in _KEEPS_ONES_AND_ZEROS:
        one_hot = op.inputs[0]
    if op is None or op.name != "eq" or not jnp.issubdtype(op.inputs[0].dtype, jnp.integer):
        return None
    for labels, classes in (op.inputs, op.inputs[::-1]):
        if (known := known_array(classes, producer)) is None:
            continue
        counts = compact(known)
        axes = [axis for axis, size in enumerate(counts.shape) if size > 1]
        is_count = len(axes) == 1 and np.array_equal(counts.ravel(), np.arange(counts.size))
        if is_count and (not labels.shape or labels.shape[axes[0]] == 1):
            return labels, axes[0]
    return None


def _summed_picks(table: Any, labels: Any, *, axis: int, axes: tuple[int, ...]) -> Any:
    column = (*table.shape[:axis], 1, *table.shape[axis + 1 :])
    labels = jnp.broadcast_to(labels, column)
    indices = labels.astype(np.int32) if labels.dtype.itemsize < 4 else labels
    # With a select in place of the fill, `compact` would take its test for the rows' weight.
    picked = jnp.take_along_axis(
        table, indices, axis, mode="fill", fill_value=0, wrap_negative_indices=False
    )
    return lax.reduce_sum(picked, axes)
