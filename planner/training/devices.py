"""Keeps a trainer's arrays on one mesh, and splits its batches over it."""

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from planner.errors import PlanError
from planner.files.tensors import bytes_of, on_host
from planner.sharding.hosts import from_each_device, spans_processes, to_devices
from planner.sharding.placement import Axes, automatic, axes_in, count_shards, named, spec_of
from planner.training.homes import mesh_of
from planner.training.snapshot import Snapshot

_USUAL_BATCH_AXES = ("data", "batch", "dp", "fsdp")


class Devices:
    """Without a `mesh`, it only brings arrays to the mesh that the user has put others on."""

    def __init__(self, mesh: Any, leaves: Sequence[Any]) -> None:
        if mesh is not None and (not isinstance(mesh, Mesh) or mesh.empty):
            raise PlanError(
                "mesh must be a jax.sharding.Mesh with devices, such as "
                f"jax.make_mesh((jax.device_count(),), ('data',)), not {str(mesh)[:80]!r}."
            )
        self.mesh: Any = mesh
        self.batch_axes = () if mesh is None else _batch_axes(mesh, leaves)
        self._automatic: Any = None if mesh is None else automatic(mesh)

    def split(self, args: Any) -> Any:
        """`args` on the mesh. Arrays that the user has split stay as they are."""
        if self.mesh is None:
            return args
        mesh, (leaves, structure) = self._current_mesh(), jax.tree.flatten(args)
        arrays = {k: leaf for k, leaf in enumerate(leaves) if _is_array(leaf)}
        _require_same_everywhere(mesh, list(arrays.values()), "batch")
        rows = Counter(array.shape[:1] for array in arrays.values() if array.shape).most_common(1)
        is_even = bool(rows) and rows[0][0][0] % count_shards(mesh, self.batch_axes) == 0
        by_example = named(mesh, (self.batch_axes,))
        for k, array in arrays.items():
            is_cut = is_even and array.shape[:1] == rows[0][0] and not any(_spec_on(mesh, array))
            leaves[k] = to_devices(array, by_example) if is_cut else _onto(mesh, array)
        return structure.unflatten(leaves)

    def gather(self, now: Snapshot, args: Any, lent: set[int]) -> Snapshot:
        """`now` with all its arrays on the mesh, or else they would be sent there at every step.

        A moved array may share memory with one that others hold, so it is added to `lent`.
        """
        mesh = self._current_mesh() if self.mesh else _mesh_among((now.leaves, args))
        if mesh is None:
            return now
        moved: list[Any] = []

        def move(array: Any) -> Any:
            # Without `mesh=`, an array that the user has put elsewhere is an error for JAX to name.
            if mesh_of(array) == mesh or (self.mesh is None and array.committed):
                return array
            moved.append(array)
            array = _onto(mesh, array)
            lent.add(id(array))
            return array

        leaves, state, key = jax.tree.map(move, (list(now.leaves), now.state, now.key))
        gradients = {k: each._replace(mean=move(each.mean)) for k, each in now.gradients.items()}
        optimizer = now.optimizer.mapped(move)
        _require_same_everywhere(mesh, moved, "params, state and key")
        changes = {"leaves": leaves, "state": state, "key": key, "gradients": gradients}
        return replace(now, optimizer=optimizer, **changes) if moved else now

    def shown(self, tree: Any) -> Any:
        """`tree` on the user's own mesh, so that it mixes with the user's arrays."""
        if self.mesh == self._automatic:
            return tree
        return jax.tree.map(lambda x: _onto(self.mesh, x) if mesh_of(x) else x, tree)

    def _current_mesh(self) -> Any:
        """Explicit axes hold only under `jax.set_mesh`, so that a model needs no annotations."""
        context = jax.sharding.get_abstract_mesh()
        if context.empty or context == self._automatic.abstract_mesh:
            return self._automatic
        if context != self.mesh.abstract_mesh:
            raise PlanError(
                f"The trainer was made with {self.mesh}, but is called under jax.set_mesh of "
                f"{context}. Set the trainer's own mesh, or none."
            )
        return self.mesh


def _batch_axes(mesh: Mesh, leaves: Sequence[Any]) -> Axes:
    """Those that split no weight, and those whose names say that they are for the batch."""
    taken = axes_in(_spec_on(mesh, leaf) for leaf in leaves).difference(_USUAL_BATCH_AXES)
    return tuple(name for name in mesh.axis_names if name not in taken) or mesh.axis_names[:1]


def _is_array(leaf: Any) -> bool:
    """Numbers keep their weak types, and what is no array is refused when the step is planned."""
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind in "biufc" or jax.numpy.issubdtype(leaf.dtype, np.floating)
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def _mesh_among(tree: Any) -> Any:
    arrays = filter(_is_array, jax.tree.leaves(tree))
    return next((mesh for mesh in map(mesh_of, arrays) if mesh is not None), None)


def _spec_on(mesh: Mesh, array: Any) -> Any:
    """How the array is split, if that is over axes of this mesh."""
    own = mesh_of(array)
    return spec_of(array.sharding) if own is not None and own.shape == mesh.shape else ()


def _onto(mesh: Mesh, array: Any) -> Any:
    if mesh_of(array) == mesh:
        return array
    spec = array.sharding.spec if _spec_on(mesh, array) else jax.P()
    return to_devices(array, NamedSharding(mesh, spec))


def _require_same_everywhere(mesh: Mesh, arrays: Sequence[Any], what: str) -> None:
    """Each process takes its pieces from its own copy, so the copies must agree."""
    own = [array for array in arrays if not spans_processes(array)]
    if not mesh.is_multi_process or not own:
        return
    checksum = 0
    for array in own:
        checksum = zlib.crc32(bytes_of(on_host(array)), checksum)
    if (from_each_device(mesh, checksum) != checksum).any():
        raise PlanError(
            f"The processes differ in their {what}. Give each the same whole arrays, or arrays "
            "that span the mesh, as jax.make_array_from_process_local_data makes."
        )
