"""What a packed tile tests when it runs, since its proof took these for granted."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ir.builder import Builder
from ir.graph import Graph, Phase, Value
from planner.passes.compact import slots

_UNDERFLOW = 800.0  # `exp` of anything lower than minus this is 0, in float64 too


class Checks:
    """The verdict is a sum that is finite if all tests pass, which takes few kernels to compile."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._bounds: dict[tuple[Any, ...], list[Value]] = {}
        self._sums: list[Value] = []

    def add(self, verdict: Value) -> None:
        self._sums.append(verdict)

    def far_above(
        self, bound: Value, fill: float, flags: Value, batch_axis: int | None, axes: tuple[int, ...]
    ) -> None:
        """That keys hidden by `fill` count for nothing beside `bound`, where `flags` hold."""
        key = fill + _UNDERFLOW, flags, batch_axis, axes, bound.shape, bound.dtype
        self._bounds.setdefault(key, []).append(bound)

    def uncontaminated(self, summed: Value) -> None:
        """That a zero for an unused row, or for another example's, met no NaN in this sum."""
        if summed.is_inexact:
            self.add(self._builder.call(total, summed))

    def verdict(self) -> Value:
        for (least, flags, batch_axis, axes, *_), bounds in self._bounds.items():
            where = {"least": least, "batch_axis": batch_axis, "axes": axes}
            self.add(self._builder.call(_nan_unless_above, flags, *bounds, **where))
        return functools.reduce(functools.partial(self._builder.call, lax.add), self._sums)


def phases_that_hide_nans(graph: Graph) -> set[Phase]:
    """A NaN cotangent shows in the results, unless a custom rule compares or rounds it away."""
    backward = [op for op in graph.walk() if op.origin.phase is Phase.BACKWARD]
    cotangents = {value for op in backward for value in op.outputs if value.is_inexact}
    is_hidden = any(
        not value.is_inexact
        for op in backward
        if not cotangents.isdisjoint(op.inputs)
        for value in op.outputs
    )
    return {Phase.FORWARD, Phase.BACKWARD} if is_hidden else {Phase.FORWARD}


def total(array: Any) -> Any:
    """A number that is finite only if all the entries are."""
    real = jnp.abs(array) if jnp.iscomplexobj(array) else array
    return real.sum(dtype=np.float32)


def _nan_unless_above(
    flags: Any, *bounds: Any, least: float, batch_axis: int | None, axes: Sequence[int]
) -> Any:
    lowest = functools.reduce(lax.min, bounds)
    wide = lowest.astype(np.float32) if lowest.dtype.itemsize < 4 else lowest
    matters = flags.any() if batch_axis is None else slots.placed(flags, wide, batch_axis, axes)
    passes = (wide > max(least, -1e29)) | ~matters
    return jnp.where(passes, np.float32(0), np.float32("nan")).sum()
