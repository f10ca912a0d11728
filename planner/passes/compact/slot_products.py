"""Products between packed rows and values of whole examples, such as one query and its keys.

Copying the rows for each place would cost more than the product. So the smallest array gets an
axis of places instead, and is zero where a row belongs to another.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ir.axes import Link
from ir.graph import Op
from planner.passes.compact.positions import Track
from planner.passes.compact.slots import move_axes
from planner.passes.contraction import factors

_SLOT, _PLACE = 0, 1  # labels, before those of the product's own axes


class SlotProduct(NamedTuple):
    labels: tuple[tuple[int, ...], ...]  # of the two operands and the result
    batch: int
    rows: int
    precision: Any
    dtype: Any


def slot_product(op: Op, batch: Link, tracks: list[Track]) -> SlotProduct | None:
    if op.name != "dot_general" or len(tracks) != 1 or None in batch.inputs:
        return None
    left, right, result = factors(op)
    number = {k: 2 + n for n, k in enumerate(dict.fromkeys((*left.labels, *right.labels)))}
    labels = tuple(
        tuple(map(number.__getitem__, each)) for each in (left.labels, right.labels, result)
    )
    rows = next(side[p.axis] for side, p in zip(labels, tracks[0].inputs, strict=False) if p)
    example = labels[0][batch.inputs[0] or 0]
    if example not in labels[2] or sum(rows in side for side in labels) != 2:
        return None
    return SlotProduct(labels, example, rows, op.params["precision"], op.outputs[0].dtype)


def multiply(
    left: Any, right: Any, place: Any, is_row: Any, is_taken: Any, *, product: SlotProduct
) -> Any:
    """An operand or result with rows is in packed form, and one without in spread form."""
    slots, places = len(place), len(is_taken) // len(place)
    numbers = lax.iota(np.int32, slots * places).reshape(slots, places, 1)
    belongs = (place[:, None] == numbers) & is_row[:, None], [_SLOT, _PLACE, product.rows]

    def unfolded(labels: tuple[int, ...]) -> list[int]:
        own = [_SLOT] if product.rows in labels else [_SLOT, _PLACE]
        at = labels.index(product.batch)
        return [*labels[:at], *own, *labels[at:]]

    operands = []
    for array, labels in zip((left, right), product.labels, strict=False):
        at, has_rows = labels.index(product.batch), product.rows in labels
        sizes = (slots, -1) if has_rows else (slots, places, -1)
        operand = array.reshape(*array.shape[:at], *sizes, *array.shape[at + 1 :]), unfolded(labels)
        taken = is_taken.reshape(slots, places), [_SLOT, _PLACE]
        operands.append(operand if has_rows else _where(taken, operand))
    size_of = {k: n for array, labels in operands for k, n in zip(labels, array.shape, strict=True)}
    sides = [*(labels for _, labels in operands), unfolded(product.labels[2])]
    with_rows = (k for k, labels in enumerate(sides) if product.rows in labels)
    smallest = min(with_rows, key=lambda k: np.prod([size_of[label] for label in sides[k]]))
    at = sides[smallest].index(_SLOT) + 1
    widened = [*sides[smallest][:at], _PLACE, *sides[smallest][at:]]
    if smallest < 2:
        operands[smallest] = _where(belongs, (jnp.expand_dims(operands[smallest][0], at), widened))
    options = {"precision": product.precision, "preferred_element_type": product.dtype}
    result = jnp.einsum(
        *operands[0], *operands[1], widened if smallest == 2 else sides[2], **options
    )
    if smallest == 2:
        result = _where(belongs, (result, widened))[0].sum(axis=at, dtype=product.dtype)
    start, stop = sides[2].index(_SLOT), sides[2].index(product.batch) + 1
    return result.reshape(*result.shape[:start], -1, *result.shape[stop:])


_Labelled = tuple[Any, list[int]]


def _where(flags: _Labelled, operand: _Labelled) -> _Labelled:
    array, labels = operand
    shaped = flags[0].reshape(flags[0].shape + (1,) * (array.ndim - flags[0].ndim))
    shaped = move_axes(shaped, range(len(flags[1])), list(map(labels.index, flags[1])))
    return jnp.where(shaped, array, np.zeros((), array.dtype)), labels
