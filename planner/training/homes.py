"""Where an update's arrays lie on a mesh. The moments of a large weight are split over it."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding

from ir.graph import Shape
from planner.sharding.placement import Axes, axes_in, count_shards, named, spec_of

# For fewer elements, gathering the new weights takes longer than updating all of them.
SMALLEST_SPLIT = 1 << 14


def mesh_of(array: Any) -> Any:
    """None for an array that lies on one device, with no mesh."""
    sharding = getattr(array, "sharding", None)
    return sharding.mesh if isinstance(sharding, NamedSharding) else None


def home_beside(leaf: Any, shape: Shape, split_over: Axes = ()) -> Any:
    """The sharding for an array of `shape` that belongs to `leaf`; None for any one device.

    It is split as the leaf is, and a large one also over those of `split_over` that are left.
    """
    if (mesh := mesh_of(leaf)) is None:
        return (
            leaf.sharding if leaf.committed and (shape == leaf.shape or _is_alone(leaf)) else None
        )
    spec = list(spec_of(leaf.sharding)) if shape == leaf.shape else []
    spec += [()] * (len(shape) - len(spec))
    free = tuple(name for name in split_over if name not in axes_in([tuple(spec)]))
    fitting = (k for k, size in enumerate(shape) if size % count_shards(mesh, spec[k] + free) == 0)
    axis = min(fitting, key=lambda k: len(spec[k]), default=None)
    if axis is None or not free or math.prod(shape) < SMALLEST_SPLIT:
        return leaf.sharding if shape == leaf.shape else named(mesh, ())
    spec[axis] += free
    return named(mesh, tuple(spec))


def _is_alone(leaf: Any) -> bool:
    return bool(leaf.sharding.num_devices == 1)


def with_homes(function: Callable[..., Any], homes: Any) -> Callable[..., Any]:
    """`function` with XLA choosing the layouts inside it, and its results lying at `homes`."""
    if homes is None:
        return function
    if any(home.mesh.explicit_axes for home in jax.tree.leaves(homes)):
        return jax.sharding.auto_axes(function, out_sharding=homes)  # type: ignore[no-any-return]
    return lambda *arrays: jax.lax.with_sharding_constraint(function(*arrays), homes)
