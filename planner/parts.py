"""Parts of leaves: the index that names one, and the `Slice` that holds its values."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ir.graph import Shape
from ir.windows import Box, Window
from planner.errors import PlanError


class Index(tuple[Any, ...]):
    """A hashable NumPy index: for each leading axis a slice, an int or a tuple of ints."""

    @functools.cached_property
    def _hash(self) -> int:
        # Slices are not hashable before Python 3.12.
        return hash(tuple((k.start, k.stop, k.step) if isinstance(k, slice) else k for k in self))

    def __hash__(self) -> int:
        return self._hash

    def box(self, shape: Shape) -> Box:
        """The positions that it selects on each axis."""
        keys = (*self, *[slice(None)] * (len(shape) - len(self)))
        return tuple(map(_window, keys, shape))


@jax.tree_util.register_pytree_node_class
class Slice:
    """The values of `whole[index]`. It is no array, so that it cannot broadcast over the whole."""

    def __init__(self, value: Any, index: Any) -> None:
        self.value = value
        self.index = index if isinstance(index, Index) else _hashable(index)

    def tree_flatten(self) -> tuple[tuple[Any], Index]:
        return (self.value,), self.index

    @classmethod
    def tree_unflatten(cls, index: Index, children: tuple[Any]) -> "Slice":
        return cls(children[0], index)

    def __repr__(self) -> str:
        return f"Slice({self.value!r}, index={format_index(self.index)})"


def part_of(array: Any, index: Index | None) -> Any:
    return array if index is None else array[tuple(index)]


def with_part(array: Any, index: Index | None, part: Any) -> Any:
    return part if index is None else jnp.asarray(array).at[tuple(index)].set(part)


def as_part(value: Any, index: Index | None) -> Any:
    """An entry of `grads`, from a leaf's or a part's values."""
    return value if index is None or value is None else Slice(value, index)


def format_index(index: Index) -> str:
    def text(key: Any) -> str:
        if isinstance(key, slice):
            bounds = ["" if end is None else str(end) for end in (key.start, key.stop, key.step)]
            return ":".join(bounds).removesuffix(":")
        if isinstance(key, tuple):
            return f"[{', '.join(map(str, key[:6]))}{', ...' * (len(key) > 6)}]"
        return str(key)

    return f"[{', '.join(map(text, index))}]"


def parse_index(index: Any, shape: Shape, path: str) -> Index:
    """Checks an index against a leaf, and counts negative positions from the start."""
    try:
        keys = list(_hashable(index))
        if Ellipsis in keys:
            at = keys.index(Ellipsis)
            keys[at : at + 1] = [slice(None)] * (len(shape) - len(keys) + 1)
        if len(keys) > len(shape) or not keys:
            raise IndexError(f"it names {len(keys)} axes")
        lists = sum(isinstance(key, tuple) for key in keys)
        if lists and sum(not isinstance(key, slice) for key in keys) > 1:
            raise IndexError("a list of positions goes with slices only, and on one axis")
        return Index(map(_checked, keys, shape))
    except (IndexError, TypeError, ValueError) as error:
        raise PlanError(
            f"The part {index!r} does not fit {path!r}, of shape {shape}: {error}. A part is "
            "slices, such as np.s_[4:], or an array of distinct rows."
        ) from None


def _hashable(index: Any) -> Index:
    def key(entry: Any) -> Any:
        if entry is Ellipsis:
            return entry
        if isinstance(entry, slice):
            ends = entry.start, entry.stop, entry.step
            return slice(*(end if end is None else operator.index(end) for end in ends))
        array = np.asarray(entry)
        if array.size and (array.ndim > 1 or array.dtype.kind not in "iub"):
            raise TypeError(f"{entry!r} is no position, slice or list of positions")
        return tuple(array.tolist()) if array.ndim else array.item()

    return Index(map(key, index if isinstance(index, tuple) else (index,)))


def _checked(key: Any, size: int) -> Any:
    if isinstance(key, slice):
        reach = size + ((key.step or 1) < 0)
        if any(end is not None and not -reach <= end <= size for end in (key.start, key.stop)):
            raise IndexError(f"a slice is out of range for an axis of {size}")
        if not range(size)[key]:
            raise IndexError("it is empty")
        return key
    if isinstance(key, bool) or key is Ellipsis:
        raise IndexError(f"{key} is no position")
    if isinstance(key, int):
        if not -size <= key < size:
            raise IndexError(f"{key} is out of range for an axis of {size}")
        return key % size
    if key and isinstance(key[0], bool):
        if len(key) != size:
            raise IndexError(f"a mask of {len(key)} does not match an axis of {size}")
        key = np.flatnonzero(key).tolist()
    positions = tuple(_checked(position, size) for position in key)
    if not positions:
        raise IndexError("it is empty")
    values, counts = np.unique(positions, return_counts=True)
    if counts.max() > 1:
        raise IndexError(f"it repeats position {values[counts.argmax()]}")
    return positions


def _window(key: Any, size: int) -> Window:
    if not isinstance(key, slice):
        return Window.of(key if isinstance(key, tuple) else [key])
    positions = range(size)[key]
    return (
        Window.span(positions.start, positions.stop)
        if positions.step == 1
        else Window.of(positions)
    )
