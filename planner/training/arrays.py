"""The types and places in which the trainer holds arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from planner.errors import PlanError
from planner.sharding.hosts import to_devices
from planner.sharding.placement import Axes
from planner.training.homes import home_beside
from planner.trees import leaf_paths


def master_dtype(dtype: Any) -> Any:
    """The type in which small updates to a weight of `dtype` add up."""
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype


def on_device(tree: Any, name: str) -> Any:
    """`tree` with JAX arrays for leaves. NumPy's are copied, as their owner may write to them."""
    leaves, structure = jax.tree.flatten(tree)
    for position, leaf in enumerate(leaves):
        try:
            if isinstance(leaf, jax.core.Tracer) or (
                isinstance(leaf, jax.Array) and leaf.is_deleted()
            ):
                raise TypeError("it has no values")
            if not isinstance(leaf, jax.Array):
                leaves[position] = jax.device_put(leaf.copy() if hasattr(leaf, "copy") else leaf)
        except (TypeError, ValueError, OverflowError) as error:
            place = f"{name}/{leaf_paths(tree)[position]}".removesuffix("/")
            raise PlanError(
                f"{place} is a {type(leaf).__name__} that cannot be held as an array ({error}). "
                "Give arrays or numbers, from outside any jax.jit, and close over anything else."
            ) from None
    return structure.unflatten(leaves)


def without_weak_type(array: Any) -> Any:
    """A weak type would turn strong at the first update, and need a second plan."""
    return jnp.asarray(array, array.dtype) if jax.typeof(array).weak_type else array


def placed_like(values: Any, leaf: jax.Array, split_over: Axes = ()) -> Any:
    """Host values on the devices of the leaf that they belong to."""
    return to_devices(values, home_beside(leaf, values.shape, split_over))


def bare_shape(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)
