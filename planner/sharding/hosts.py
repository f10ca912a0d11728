"""Moves arrays between a host and a mesh whose devices may belong to several processes."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from numpy.typing import NDArray


def spans_processes(array: Any) -> bool:
    return isinstance(array, jax.Array) and not array.is_fully_addressable


def to_host(array: Any) -> NDArray[Any]:
    """The whole array. If it is split over processes, all of them must ask together."""
    if spans_processes(array) and not array.is_fully_replicated:
        array = jax.device_put(array, NamedSharding(array.sharding.mesh, jax.P()))
    return np.asarray(array)


def to_devices(array: Any, sharding: Any) -> Any:
    """Each process takes its own pieces from its own copy, so nothing is sent."""
    if sharding is None or sharding.is_fully_addressable or spans_processes(array):
        return jax.device_put(array, sharding)
    if not isinstance(array, jax.Array) or not isinstance(array.dtype, np.dtype):
        return jax.make_array_from_callback(np.shape(array), sharding, array.__getitem__)
    pieces = sharding.addressable_devices_indices_map(array.shape).items()
    local = [jax.device_put(array[index], device) for device, index in pieces]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, local)


def copied(array: Any) -> Any:
    """The same values in the same places, in memory of their own."""
    return array.copy() if spans_processes(array) else jax.device_put(array, may_alias=False)


def from_each_device(mesh: Any, number: int) -> NDArray[np.uint32]:
    """The number that each device's process gives. It waits for all of them."""
    numbers = np.full(mesh.size, number, np.uint32)
    return to_host(to_devices(numbers, NamedSharding(mesh, jax.P(mesh.axis_names))))
