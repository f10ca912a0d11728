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
    """Values of one type are tested together, as each kernel takes time to compile."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._bounds: dict[tuple[Any, ...], list[Value]] = {}
        self._sums: list[Value] = []
        self._verdicts: list[Value] = []

    def add(self, verdict: Value) -> None:
        self._verdicts.append(verdict)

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
            self._sums.append(self._builder.call(total, row))

    def verdict(self) -> Value:
        verdicts = [self._builder.call(_are_finite, *self._sums), *self._verdicts]
        for (least, flags, batch_axis, axes, *_), bounds in self._bounds.items():
            where = {"least": least, "batch_axis": batch_axis, "axes": axes}
            verdicts.append(self._builder.call(_are_above, flags, *bounds, **where))
        return self._builder.call(_all, *verdicts)


def total(array: Any) -> Any:
    """A number that is finite only if all the entries are."""
    real = jnp.abs(array) if jnp.iscomplexobj(array) else array
    return real.sum(dtype=np.float32)


def _are_finite(*sums: Any) -> Any:
    return lax.is_finite(sum(sums, jnp.zeros((), np.float32)))


def _are_above(
    flags: Any, *bounds: Any, least: float, batch_axis: int | None, axes: Sequence[int]
) -> Any:
    lowest = functools.reduce(lax.min, bounds)
    wide = lowest.astype(np.float32) if lowest.dtype.itemsize < 4 else lowest
    matters = flags.any() if batch_axis is None else slots.placed(flags, wide, batch_axis, axes)
    return ((wide > max(least, -1e29)) | ~matters).all()


def _all(*tests: Any) -> Any:
    return functools.reduce(lax.bitwise_and, tests)
