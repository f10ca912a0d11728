"""Arithmetic on the parts of one leaf, on the host, for when the trained part changes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ir.graph import Shape
from planner.parts import Index, part_of
from planner.sharding.hosts import to_host

# A part of a leaf, or None for all of it.
Region = Index | None
# The regions that train, each after its leaf's position in `params`.
Parts = tuple[tuple[int, Region], ...]


def region_shape(region: Region, shape: Shape) -> Shape:
    return tuple(part_of(np.broadcast_to(False, shape), region).shape)


def overlay(whole: NDArray[Any], layers: Sequence[tuple[Region, Any]]) -> NDArray[Any]:
    """Writes each region's values into `whole`, later ones on top."""
    for region, values in layers:
        whole[... if region is None else tuple(region)] = to_host(values)
    return whole


def gather(layers: Sequence[tuple[Region, Any]], region: Region, shape: Shape) -> NDArray[Any]:
    """What `region` shows of the layers, later ones on top, with zeros where there is none."""
    whole = overlay(np.zeros(shape, layers[0][1].dtype), layers)
    return np.array(part_of(whole, region))


def compact(array: NDArray[Any]) -> NDArray[Any]:
    """The smallest array that broadcasts to `array`."""
    for axis in reversed(range(array.ndim)):
        first = array.take([0], axis)
        if (array == first).all():
            array = first
    return array.reshape(()) if array.size == 1 else array


def common_region(first: Region, second: Region, shape: Shape) -> tuple[Region, ...]:
    """The one region that both cover, or none if they do not meet in what an index can name."""
    these, those = _positions(first, shape), _positions(second, shape)
    common = [this & that for this, that in zip(these, those, strict=True)]
    if common in (these, those):
        return (second if common == those else first,)
    if not all(common):
        return ()
    keys = [
        slice(min(axis), max(axis) + 1) if max(axis) - min(axis) < len(axis) else (*sorted(axis),)
        for axis in common[: max(len(first or ()), len(second or ()))]
    ]
    return (Index(keys),) if sum(isinstance(key, tuple) for key in keys) <= 1 else ()


def _positions(region: Region, shape: Shape) -> list[set[int]]:
    keys = (*(region or ()), *[slice(None)] * len(shape))
    return [
        set(range(size)[key] if isinstance(key, slice) else np.ravel(key).tolist())
        for key, size in zip(keys, shape, strict=False)
    ]
