"""Measures and sorts a batch's rows inside the program, so that `compact` fills its tiles well."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax


def _by_example(lengths: Any, blocks: int) -> Any:
    """The lengths only order the tiles, so a wrong guess at the batch axis is harmless."""
    rows = blocks if lengths.size % blocks == 0 else 1
    return lengths.reshape(rows, -1).max(axis=1)


def last_nonzero(weight: Any, *, axis: int, blocks: int) -> Any:
    counts = 1 + lax.broadcasted_iota(np.int32, weight.shape, axis)
    return _by_example(jnp.where(weight.astype(bool), counts, 0).max(axis), blocks)


def last_shown(visible: Any, *, blocks: int) -> Any:
    """A row that sees no key attends evenly to all of them, so it needs them all."""
    is_blind = ~visible.any(axis=-1, keepdims=True)
    return last_nonzero(visible | is_blind, axis=visible.ndim - 1, blocks=blocks)


def is_labelled(weight: Any, *, axis: int, blocks: int) -> Any:
    return _by_example(jnp.moveaxis(weight.astype(bool), axis, 0).astype(np.int32), blocks)


def largest(*needs: Any, blocks: int) -> Any:
    return jnp.stack(jnp.broadcast_arrays(jnp.zeros(blocks, np.int32), *needs)).max(axis=0)


def shortest_first(tiles: Any, lengths: Any) -> tuple[Any, Any]:
    lengths, order = lax.sort_key_val(lengths.ravel(), tiles.ravel())
    return order.reshape(tiles.shape), lengths.reshape(tiles.shape)[:, -1]


def labelled_first(tiles: Any, flags: Any) -> tuple[Any, Any]:
    return lax.sort_key_val(-flags, tiles)[1], flags.sum(axis=1, dtype=np.int32)
