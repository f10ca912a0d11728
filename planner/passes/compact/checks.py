"""What a packed tile tests when it runs, since its proof took these for granted."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ir.builder import Builder
from ir.graph import Value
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

    def uncontaminated(self, product: Value, row_axis: int | None) -> None:
        """That no example's NaN was multiplied by another's zero. It would be in every row."""
        if product.is_inexact:
            row = product if row_axis is None else self._builder.slice(product, row_axis, 0, 1)
            self.add(self._builder.call(total, row))

    def verdict(self) -> Value:
        for (least, flags, batch_axis, axes, *_), bounds in self._bounds.items():
            where = {"least": least, "batch_axis": batch_axis, "axes": axes}
            self.add(self._builder.call(_nan_unless_above, flags, *bounds, **where))
        return functools.reduce(functools.partial(self._builder.call, lax.add), self._sums)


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
