"""Runs a program's graph on its mesh."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax

from planner.sharding.placement import Axes, Spec, automatic, count_shards, named, split_along

Function = Callable[..., list[Any]]  # from the captured constants, then the inputs, to the outputs


@dataclass(frozen=True)
class Split:
    """The graph is one shard's, with each input and output cut along its axis, if it has one."""

    axes: Axes
    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    is_alone: bool  # on its device, or else spread by XLA over the other axes of the mesh


@dataclass(frozen=True)
class Launch:
    """`before` and `after` ask XLA for layouts of the inputs and outputs; None leaves it free."""

    mesh: Any
    before: tuple[Spec | None, ...]
    after: tuple[Spec | None, ...]
    output_types: tuple[Spec, ...]  # the layouts that explicit axes put in the outputs' types
    split: Split | None = None

    @property
    def shards(self) -> int:
        """How many times the graph runs, side by side, in one step."""
        return count_shards(self.mesh, self.split.axes if self.split else ())

    @property
    def devices_in_shard(self) -> int:
        """The most devices that XLA can spread one run of the graph over."""
        return 1 if self.split and self.split.is_alone else self.mesh.size // self.shards

    def run(self, function: Function, captured: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
        def on_automatic_axes(captured: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
            arrays = self._laid_out(arrays, self.before)
            run = function if self.split is None else self._mapped(function, self.split)
            return self._laid_out(run(captured, *arrays), self.after)

        if not self.mesh.abstract_mesh.explicit_axes:
            return on_automatic_axes(captured, arrays)
        types = [named(self.mesh, spec) for spec in self.output_types]
        run: Function = jax.sharding.auto_axes(on_automatic_axes, out_sharding=types)
        return run(captured, arrays)

    def _laid_out(self, arrays: Sequence[Any], specs: Sequence[Spec | None]) -> list[Any]:
        mesh = automatic(self.mesh)
        return [
            array if spec is None else lax.with_sharding_constraint(array, named(mesh, spec))
            for array, spec in zip(arrays, specs, strict=True)
        ]

    def _mapped(self, function: Function, split: Split) -> Function:
        if not split.is_alone:
            return functools.partial(self._stacked, function, split)
        mesh = automatic(self.mesh)

        def specs(axes: Sequence[int | None]) -> list[Any]:
            return [named(mesh, split_along(axis, split.axes)).spec for axis in axes]

        # `partition` has proved what is the same on every shard, so JAX need not check it.
        return jax.shard_map(
            function,
            mesh=mesh,
            in_specs=(jax.P(), *specs(split.inputs)),
            out_specs=specs(split.outputs),
            check_vma=False,
        )

    def _stacked(self, function: Function, split: Split, captured: Any, *arrays: Any) -> list[Any]:
        """Shards as a `vmap` axis: on a `shard_map` over only some mesh axes, XLA can abort."""
        mesh, sizes = automatic(self.mesh), [self.mesh.shape[name] for name in split.axes]

        def stack(array: Any, axis: int | None) -> Any:
            if axis is None:
                return array
            array = array.reshape(*array.shape[:axis], *sizes, -1, *array.shape[axis + 1 :])
            spec = (*[()] * axis, *((name,) for name in split.axes))
            return lax.with_sharding_constraint(array, named(mesh, spec))

        for name in reversed(split.axes):
            in_axes, out_axes = (None, *split.inputs), list(split.outputs)
            function = jax.vmap(function, in_axes, out_axes, axis_name=name)
        results = function(captured, *map(stack, arrays, split.inputs))
        return [
            result if axis is None else lax.collapse(result, axis, axis + len(sizes) + 1)
            for result, axis in zip(results, split.outputs, strict=True)
        ]
