"""Where the arrays of a call lie on a mesh."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding

Axes = tuple[str, ...]  # of a mesh
Spec = tuple[Axes, ...]  # for each axis of an array, the mesh axes that it is split over


@dataclass(frozen=True)
class Placement:
    """`specs` has an entry for each leaf of the call, unless a caller's `jit` hides them."""

    mesh: Any  # abstract, if the arrays are tracers
    specs: tuple[Spec, ...] | None

    @property
    def is_manual(self) -> bool:
        """Whether the call is inside a `shard_map`, so that its arrays are one shard's."""
        return bool(self.mesh.abstract_mesh.manual_axes)


def placement_of(leaves: Sequence[Any], planned: Placement | None = None) -> Placement | None:
    """None unless the leaves share one mesh that matters.

    Tracers do not show automatic shardings, so they are taken to lie as they were `planned` to.
    """
    context = jax.sharding.get_abstract_mesh()
    if context.manual_axes:
        return Placement(context, None)
    shardings = list(map(_sharding_of, leaves))
    meshes = {each.mesh for each in shardings if each is not None}
    if len({mesh.abstract_mesh for mesh in meshes}) != 1:
        return None
    mesh = max(meshes, key=lambda each: isinstance(each, jax.sharding.Mesh))
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
    types = mesh.abstract_mesh
    if mesh.size == 1 and not types.explicit_axes:
        return None
    if is_traced and count_shards(mesh, types.auto_axes) > 1:
        is_same = planned is not None and planned.mesh.abstract_mesh == types
        return planned if is_same else Placement(mesh, None)
    return Placement(mesh, tuple(() if each is None else spec_of(each) for each in shardings))


def _sharding_of(leaf: Any) -> NamedSharding | None:
    sharding = getattr(leaf.aval if isinstance(leaf, jax.core.Tracer) else leaf, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


def on_explicit_mesh(avals: list[Any]) -> list[Any]:
    """The types of a call, with an array that is on no mesh taken as whole on the others' mesh.

    Under explicit axes, JAX cannot lay out the gradient of a weight that is on none.
    """
    meshes = [aval.sharding.mesh if type(aval) is jax.core.ShapedArray else None for aval in avals]
    explicit = next((mesh for mesh in meshes if mesh and mesh.explicit_axes), None)
    if explicit is None or explicit.manual_axes:
        return avals
    return [
        aval.update(sharding=named(explicit, ())) if mesh and mesh.empty else aval
        for aval, mesh in zip(avals, meshes, strict=True)
    ]


def spec_of(sharding: Any) -> Spec:
    """Mesh axes of size one split nothing, and are left out."""
    if not isinstance(sharding, NamedSharding):
        return ()
    sizes = sharding.mesh.shape
    entries = (each if isinstance(each, tuple) else (each,) for each in sharding.spec.partitions)
    return tuple(tuple(name for name in entry if sizes.get(name, 1) > 1) for entry in entries)


def axes_in(specs: Iterable[Spec]) -> set[str]:
    return {name for spec in specs for entry in spec for name in entry}


def count_shards(mesh: Any, axes: Iterable[str]) -> int:
    return math.prod(mesh.shape[name] for name in axes)


def split_along(axis: int | None, axes: Axes) -> Spec:
    return () if axis is None else (*[()] * axis, axes)


def named(mesh: Any, spec: Spec) -> NamedSharding:
    return NamedSharding(mesh, jax.P(*(entry or None for entry in spec)))


def automatic(mesh: Any) -> Any:
    """The same devices and names, with XLA choosing the layouts."""
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
