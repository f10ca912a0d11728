"""Recognises slices, pads and concatenations, which move elements by fixed offsets."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ir.constants import uniform_value
from ir.graph import Op, Value


class Placement(NamedTuple):
    """An op that only puts operands at offsets in its result, with zeros around them."""

    pieces: list[tuple[Value, Sequence[int]]]
    axis: int = 0  # along which several pieces follow each other


def placement_of(op: Op, producer: Mapping[Value, Op]) -> Placement | None:
    if not all(value.size and isinstance(value.dtype, np.dtype) for value in op.inputs):
        return None
    if op.name == "slice" and set(op.params["strides"] or ()) <= {1}:
        return Placement([(op.inputs[0], [-start for start in op.params["start_indices"]])])
    if op.name == "pad" and _is_plain_zero(uniform_value(op.inputs[1], producer)):
        config = op.params["padding_config"]
        if not any(interior for _, _, interior in config):
            return Placement([(op.inputs[0], [low for low, _, _ in config])])
    if op.name == "concatenate":
        axis, start = op.params["dimension"], 0
        pieces: list[tuple[Value, Sequence[int]]] = []
        for value in op.inputs:
            pieces.append((value, [start * (k == axis) for k in range(len(value.shape))]))
            start += value.shape[axis]
        return Placement(pieces, axis)
    return None


def _is_plain_zero(number: Any) -> bool:
    return bool(number == 0 and not np.signbit([number.real, number.imag]).any())
