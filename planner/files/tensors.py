"""Arrays as safetensors holds them, each described so that damage and mix-ups are seen."""

import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from planner.sharding.hosts import to_host

Description = dict[str, Any]

# Any other type is stored as its bytes.
_NATIVE = {"bool", "bfloat16", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def is_key(array: Any) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def key_kind(array: Any) -> str | None:
    """The name of the generator, for an array of random keys or its type."""
    if not is_key(array):
        return None
    kinds = []
    jax.eval_shape(lambda key: kinds.append(str(jax.random.key_impl(key))), array)
    return kinds[0]


def key_to_bits(array: Any) -> Any:
    return jax.random.key_data(array) if is_key(array) else array


def bits_to_key(array: Any, kind: str | None) -> Any:
    return array if kind is None else jax.random.wrap_key_data(array, impl=kind)


def on_host(array: Any) -> NDArray[Any]:
    host = to_host(key_to_bits(array))
    return np.asarray(
        host, host.dtype.newbyteorder("=") if host.dtype.byteorder == ">" else None, "C"
    )


def bytes_of(host: NDArray[Any]) -> Any:
    return host.reshape(-1).view(np.uint8)


def encode(array: Any) -> tuple[NDArray[Any], Description]:
    host = on_host(array)
    description = {
        "dtype": host.dtype.name,
        "shape": list(host.shape),
        "key": key_kind(array),
        "crc32": zlib.crc32(bytes_of(host)),
    }
    return host if host.dtype.name in _NATIVE else bytes_of(host), description


def decode(stored: NDArray[Any], description: Mapping[str, Any]) -> Any:
    """A NumPy array, or keys. Raises ValueError unless it is what was described."""
    data = bytes_of(stored)
    if zlib.crc32(data) != description["crc32"]:
        raise ValueError("its checksum differs")
    host = data.view(jnp.dtype(str(description["dtype"]))).reshape(description["shape"])
    return bits_to_key(host, description["key"])
