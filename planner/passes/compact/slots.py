"""Runs inside the step: puts the live rows of several examples in each slot, and moves values.

A slot is as long as an example. A tile has a few slots, each with places for a few examples. A
value in *packed* form has a batch of slots; in *spread* form, it has a batch of places.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ir.axes import other_axes

Layout = Sequence[tuple[int, int]]  # each axis of positions, with its first position


class Maps(NamedTuple):
    """What one tile holds. An unused row or place repeats the first, so that it stays finite."""

    examples: Any  # by place
    is_taken: Any  # by place
    has_dead_rows: Any  # by place
    rows: Any  # by place and position: the tile's row, or -1 for a dead one
    place: Any  # by slot and row, as are the rest
    example: Any
    position: Any
    is_real: Any


def fill_slots(live: Any, *, places: int) -> tuple[Any, Any]:
    """The examples in each slot, or -1, and how many slots are used. First fit, longest first."""
    count, length = live.shape
    numbers, order = lax.iota(np.int32, count), lax.iota(np.int32, places)

    def place_one(state: Any, _: None) -> Any:
        waiting, room, members = state
        example, size = lax.argmax(waiting, 0, np.int32), waiting.max()
        is_chosen = numbers == lax.argmax((room >= size) & (members[:, -1] < 0), 0, np.int32)
        free = (members >= 0).sum(axis=1, dtype=np.int32)
        members = jnp.where(is_chosen[:, None] & (order[None] == free[:, None]), example, members)
        room = jnp.where(is_chosen, room - size, room)
        return (jnp.where(numbers == example, np.int32(-1), waiting), room, members), None

    room, members = jnp.full(count, length, np.int32), jnp.full((count, places), -1, np.int32)
    start = live.sum(axis=1, dtype=np.int32), room, members
    (_, _, members), _ = lax.scan(place_one, start, length=count)
    return members, (members[:, 0] >= 0).sum(dtype=np.int32)


def tile_maps(members: Any, live: Any, first_slot: Any, *, slots: int) -> Maps:
    """It sorts, since XLA takes several kernels for a cumulative sum, each slow to compile."""
    places, length = members.shape[1], live.shape[1]
    members = lax.dynamic_slice_in_dim(members, first_slot, slots, allow_negative_indices=False)
    is_taken = members.ravel() >= 0
    examples = jnp.where(is_taken, members.ravel(), members[0, 0])
    in_slot = (jnp.take(live, examples, axis=0, mode="clip") & is_taken[:, None]).reshape(slots, -1)
    numbers = lax.iota(np.int32, in_slot.size).reshape(in_slot.shape)
    is_dead, sources = lax.sort_key_val(~in_slot, numbers)
    slot, row = (lax.broadcasted_iota(np.int32, in_slot.shape, axis) for axis in (0, 1))
    rows = lax.sort_key_val(sources, jnp.where(is_dead, np.int32(-1), slot * length + row))[1]
    rows = jnp.where(is_taken[:, None], rows.reshape(-1, length), rows[:1, :length])
    is_real = ~is_dead[:, :length]
    source = jnp.where(is_real, sources[:, :length], sources[0, 0])
    place, position = lax.div(source, np.int32(length)), lax.rem(source, np.int32(length))
    # An example with no dead rows has a slot to itself, whose last row is then the first place's.
    is_whole = is_real[:, -1] & (place[:, -1] == slot[:, 0] * places)
    has_dead_rows = is_taken & ~jnp.repeat(is_whole, places)
    example = jnp.take(examples, place, mode="clip")
    maps = Maps(examples, is_taken, has_dead_rows, rows, place, example, position, is_real)
    stored: Maps = lax.optimization_barrier(maps)  # or XLA works them out again in every reader
    return stored


def move_axes(array: Any, sources: Sequence[int], targets: Sequence[int]) -> Any:
    """Like `jnp.moveaxis`, but a reshape where only axes of size 1 move, which costs nothing."""
    order = other_axes(array.ndim, sources)
    for target, source in sorted(zip(targets, sources, strict=True)):
        order.insert(target, source)
    moved = [axis for axis in order if array.shape[axis] > 1]
    if moved == sorted(moved):
        return lax.reshape(array, [array.shape[axis] for axis in order])
    return lax.transpose(array, order)


def _leading(array: Any, batch_axis: int, count: int, axes: Sequence[int]) -> Any:
    """As (example, positions..., the example's share of the batch axis, the other axes...)."""
    array = move_axes(array, (batch_axis, *axes), range(1 + len(axes)))
    return move_axes(array.reshape(count, -1, *array.shape[1:]), [1], [1 + len(axes)])


def _restored(array: Any, batch_axis: int, axes: Sequence[int]) -> Any:
    array = move_axes(array, [1 + len(axes)], [1])
    array = array.reshape(-1, *array.shape[2:])
    return move_axes(array, range(1 + len(axes)), (batch_axis, *axes))


def _along(rows: Any, which: int, count: int) -> Any:
    """A (slot, row) array for one of `count` axes of rows."""
    return jnp.expand_dims(rows, [1 + k for k in range(count) if k != which])


def pack(
    array: Any,
    owner: Any,
    position: Any,
    *,
    batch_axis: int,
    count: int,
    share: int,
    layout: Layout,
) -> Any:
    """`array` has `count` examples or places, each with `share` entries of the batch axis.

    A batch or position axis of size 1 is broadcast.
    """
    axes = [axis for axis, _ in layout]
    count = min(count, array.shape[batch_axis])
    index = [_along(position - start, k, len(axes)) for k, (_, start) in enumerate(layout)]
    table = _leading(array, batch_axis, count, axes)
    rows = table.at[(_along(owner, 0, len(axes)), *index)].get(
        mode="clip", wrap_negative_indices=False
    )
    sizes = (*rows.shape[: 1 + len(axes)], share, *rows.shape[2 + len(axes) :])
    return _restored(jnp.broadcast_to(rows, sizes), batch_axis, axes)


def spread(
    array: Any,
    rows: Any,
    *,
    batch_axis: int,
    slots: int,
    layout: Layout,
    sizes: Sequence[int],
    fill: float,
) -> Any:
    """From packed form to spread form, with `fill` at dead rows."""
    axes, length = [axis for axis, _ in layout], np.int32(rows.shape[1])
    windows = [
        _along(rows[:, start : start + size], k, len(axes))
        for k, ((_, start), size) in enumerate(zip(layout, sizes, strict=True))
    ]
    table = _leading(array, batch_axis, slots, axes)
    table = table.reshape(-1, *table.shape[2:])
    index = (windows[0], *(lax.rem(window, length) for window in windows[1:]))
    taken = table.at[index].get(mode="clip", wrap_negative_indices=False)
    is_live = (windows[0] >= 0) & (windows[-1] >= 0)
    is_live = is_live.reshape(is_live.shape + (1,) * (taken.ndim - is_live.ndim))
    return _restored(jnp.where(is_live, taken, np.array(fill, array.dtype)), batch_axis, axes)


def placed(flags: Any, like: Any, batch_axis: int, axes: Sequence[int]) -> Any:
    """`flags`, by slot or place and then by rows, broadcast against `like`."""
    flags = jnp.repeat(flags, like.shape[batch_axis] // len(flags), axis=0)
    flags = flags.reshape(flags.shape + (1,) * (like.ndim - flags.ndim))
    return move_axes(flags, range(1 + len(axes)), (batch_axis, *axes))


def keep_where(array: Any, flags: Any, *, batch_axis: int, axes: Sequence[int]) -> Any:
    return jnp.where(placed(flags, array, batch_axis, axes), array, jnp.zeros_like(array))


def within(flags: Any, position: Any, *, start: int, size: int) -> Any:
    return flags & (position >= start) & (position < start + size)


def hide_foreign_keys(
    scores: Any, place: Any, is_key: Any, *is_query: Any, batch_axis: int, axes: Sequence[int]
) -> Any:
    """An unused query gets even scores, since one with no key would give NaN."""
    lowest, zero = np.array(-np.inf, scores.dtype), np.zeros((), scores.dtype)
    if not is_query:
        return jnp.where(placed(is_key, scores, batch_axis, axes), scores, lowest)
    keys = placed(jnp.where(is_key, place, np.int32(-1)), scores, batch_axis, axes[1:])
    queries = placed(jnp.where(is_query[0], place, np.int32(-2)), scores, batch_axis, axes[:1])
    return jnp.where(queries == keys, scores, jnp.where(queries < 0, zero, lowest))
