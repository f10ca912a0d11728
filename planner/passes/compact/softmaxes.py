"""Finds each softmax whose scores pass through masks that are known before the step runs."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp

from ir.constants import uniform_value
from ir.graph import Graph, Op, Value
from planner.passes.compact.sources import Sources
from planner.passes.masks import AS_GOOD_AS_INFINITE

_LEAST_FILL = -1e4  # a larger number in place of a score is not meant to hide it


class Mask(NamedTuple):
    value: Value
    shown_if: bool | None  # None for a bias, which shows a score unless it is as good as -inf


class Softmax(NamedTuple):
    """`exp(scores - shift)`, where masks put `fill` or less in place of hidden scores.

    The derivative of a row's maximum has `scores == shift`, which hides the same keys. The
    maximum itself may mask the scores anew, and then counts as one with no result or shift.
    """

    result: Value | None
    shift: Value | None
    scores: Value
    masks: tuple[Mask, ...]
    fill: float


def find_softmaxes(graph: Graph, producer: Mapping[Value, Op], sources: Sources) -> list[Softmax]:
    found = []
    for op in graph.walk():
        if op.name in ("exp", "eq", "reduce_max") and (parts := _parts(op, producer)):
            masks, fill = _masks(parts[-1], producer, sources)
            found += [Softmax(*parts, masks, fill)] if masks else []
    return found


def _parts(op: Op, producer: Mapping[Value, Op]) -> tuple[Value | None, Value | None, Value] | None:
    if not op.inputs[0].shape or not op.inputs[0].size:
        return None
    if not jnp.issubdtype(op.inputs[0].dtype, jnp.floating):
        return None
    if op.name == "reduce_max":
        is_along_keys = tuple(op.params["axes"]) == (len(op.inputs[0].shape) - 1,)
        return (None, None, op.inputs[0]) if is_along_keys else None
    shifting = producer.get(op.inputs[0]) if op.name == "exp" else op
    if shifting is None or (shifting is not op and shifting.name != "sub"):
        return None
    scores, shift = shifting.inputs
    is_by_row = bool(scores.shape) and shift.shape == (*scores.shape[:-1], 1)
    return (op.outputs[0], shift, scores) if is_by_row else None


def _masks(
    scores: Value, producer: Mapping[Value, Op], sources: Sources
) -> tuple[tuple[Mask, ...], float]:
    masks: list[Mask] = []
    highest_fill = AS_GOOD_AS_INFINITE
    while op := producer.get(scores):
        if op.name == "convert_element_type" and op.inputs[0].is_inexact:
            if op.outputs[0].is_low_precision:
                break
            scores = op.inputs[0]
            continue
        if (found := _mask(op, producer, sources)) is None:
            break
        mask, scores, fill = found
        # A bias added later could lift a moderate fill.
        if fill > AS_GOOD_AS_INFINITE and any(outer.shown_if is None for outer in masks):
            break
        masks.append(mask)
        highest_fill = max(highest_fill, fill)
    return tuple(masks), highest_fill


def _mask(
    op: Op, producer: Mapping[Value, Op], sources: Sources
) -> tuple[Mask, Value, float] | None:
    """The mask that an op applies, the scores before it, and what it leaves in their place."""

    def is_early(value: Value) -> bool:
        return bool(value.shape) and sources.is_early(value)

    if op.name == "select_n" and len(op.inputs) == 3 and op.inputs[0].dtype == bool:
        for shown_if in (True, False):
            fill = uniform_value(op.inputs[2 - shown_if], producer)
            if isinstance(fill, float) and fill <= _LEAST_FILL and is_early(op.inputs[0]):
                return Mask(op.inputs[0], shown_if), op.inputs[1 + shown_if], fill
    if op.name == "add":
        for scores, bias in (op.inputs, op.inputs[::-1]):
            if is_early(bias) and scores.shape == op.outputs[0].shape and not is_early(scores):
                return Mask(bias, None), scores, AS_GOOD_AS_INFINITE
    return None
