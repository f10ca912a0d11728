"""Turns `fit`'s data into batches, and keeps the place in it."""

import itertools
import numbers
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from planner.errors import PlanError
from planner.files.tensors import is_key
from planner.sharding.hosts import to_host
from planner.trees import leaf_paths

Batch = tuple[Any, ...]

_EXAMPLES_IN_IDENTITY = 16


@dataclass(frozen=True)
class Position:
    """The next batch to train on. `source` tells which data and batch size it counts in."""

    source: str = ""
    seed: int = 0
    epoch: int = 0
    batch: int = 0
    end_epoch: int = 0
    epochs: int = 0  # as `fit` was asked, so that the same call can be known again

    def resumed(self, source: str, seed: int, epochs: int, resume: bool) -> "Position":
        """Where a call of `fit` starts. Epochs count on, so that each has its own order."""
        if not resume or seed != self.seed:
            return Position(source, seed, 0, 0, epochs, epochs)
        if not source or source != self.source or self.epoch >= self.end_epoch:
            return Position(source, seed, self.epoch, 0, self.epoch + epochs, epochs)
        end = self.end_epoch if epochs == self.epochs else self.epoch + epochs
        return Position(source, seed, self.epoch, self.batch, end, epochs)


class Examples:
    """Arrays with examples along the first axis."""

    def __init__(self, data: Batch, batch_size: int, seed: int) -> None:
        leaves, self._structure = jax.tree.flatten(data)
        counts = [np.shape(leaf)[:1] for leaf in leaves]
        if len(set(counts)) != 1 or counts[0] in ((), (0,)):
            shapes = zip(leaf_paths(data), map(np.shape, leaves), strict=True)
            found = ", ".join(f"data/{path} has shape {shape}" for path, shape in [*shapes][:8])
            raise PlanError(
                "The arrays of data must have the same number of examples along the first axis, "
                f"and at least one, but {found or 'there are none'}. Close over what is not "
                "for each example, or give a list of batches."
            )
        self.arrays = [leaf if is_key(leaf) else to_host(leaf) for leaf in leaves]
        self.count, self.batch_size, self._seed = counts[0][0], batch_size, seed
        self.length: int | None = -(-self.count // batch_size)
        stride, checksum = -(-self.count // _EXAMPLES_IN_IDENTITY), 0
        for array in itertools.filterfalse(is_key, self.arrays):
            checksum = zlib.crc32(array[::stride].tobytes(), checksum)
        self.identity = f"{self.count} examples ({checksum:08x}) in batches of {batch_size}"

    def shuffled(self, epoch: int, first: int) -> Iterator[NDArray[Any]]:
        """The rows of each batch, from the `first` on."""
        order = np.random.default_rng([self._seed, epoch]).permutation(self.count)
        for start in range(first * self.batch_size, self.count, self.batch_size):
            yield order[start : start + self.batch_size]

    def take(self, rows: NDArray[Any] | slice) -> Batch:
        return tuple(self._structure.unflatten(array[rows] for array in self.arrays))


class Batches:
    """An iterable of ready batches. An iterator keeps its own place, so it has no identity."""

    def __init__(self, data: Iterable[Any], epochs: int) -> None:
        is_used_up = isinstance(data, Iterator)
        if is_used_up and epochs > 1:
            raise PlanError(
                f"data is a {type(data).__name__}, which is used up after one pass, but "
                f"epochs={epochs}. Give a list, or an object whose __iter__ starts afresh."
            )
        self._data = data
        try:
            self.length = len(data) if isinstance(data, Sized) else None
        except TypeError:  # A data loader over a stream has the method but no answer.
            self.length = None
        self.identity = "" if is_used_up else f"{self.length or 'a stream of'} batches"

    def batches(self, epoch: int, first: int) -> Iterator[Batch]:
        count = 0
        for count, batch in enumerate(self._data, 1):
            if count > first:
                yield tuple(batch) if isinstance(batch, tuple | list) else (batch,)
        if not count:
            raise PlanError(
                "data gave no batches. If it is a generator that has been used, make a new one."
            )


def source_of(data: Any, batch_size: int, epochs: int, seed: int) -> Examples | Batches:
    for name, value, least in (
        ("batch_size", batch_size, 1),
        ("epochs", epochs, 0),
        ("seed", seed, 0),
    ):
        if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < least:
            raise PlanError(f"{name} must be a whole number, at least {least}, not {value!r}.")
    if isinstance(data, Mapping | np.ndarray | jax.Array):
        data = (data,)
    if isinstance(data, tuple) and not all(type(entry) is tuple for entry in data):
        return Examples(tuple(data), int(batch_size), int(seed))
    if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        raise PlanError(
            f"data is a {type(data).__name__}. Give a tuple of arrays, or an iterable of batches."
        )
    return Batches(data, epochs)
