"""The ops by which shards talk. They have no links, so no pass puts one in a loop."""

from typing import Any

import numpy as np
from jax import lax

from ir.builder import Builder
from ir.calls import Call
from ir.graph import Value
from planner.sharding.placement import Axes


def _psum(array: Any, *, axes: Axes) -> Any:
    """Shards add up in at least float32, as tiles do."""
    if not Value(array).is_low_precision:
        return lax.psum(array, axes)
    return lax.psum(array.astype(np.float32), axes).astype(array.dtype)


def _all_gather(array: Any, *, axes: Axes, axis: int) -> Any:
    """Under `vmap`, JAX gathers over only one name at a time."""
    for name in reversed(axes):
        array = lax.all_gather(array, name, axis=axis, tiled=True)
    return array


PSUM = Call("psum", _psum)
ALL_GATHER = Call("all_gather", _all_gather)
AXIS_INDEX = Call("axis_index", lambda axes: lax.axis_index(axes))
COLLECTIVES = frozenset({PSUM, ALL_GATHER, AXIS_INDEX})


def shard_number(builder: Builder, axes: Axes) -> Value:
    return AXIS_INDEX.add(builder, [], Value(builder.zeros((), np.int32).aval), axes=axes)
