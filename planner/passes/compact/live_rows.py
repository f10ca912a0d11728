"""Works out, ahead of a loop, which rows of each example its results depend on."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax

from ir.builder import Builder
from ir.graph import Value
from planner.passes.compact.isolated import Isolated
from planner.passes.compact.positions import Positions
from planner.passes.compact.softmaxes import Softmax
from planner.passes.compact.zeros import Gate, Picks, Span, Weight, Zeros
from planner.passes.masks import AS_GOOD_AS_INFINITE

_Item = TypeVar("_Item", Weight, Picks)


class _Attention(NamedTuple):
    """Where a mask's axes are. A window is a first position and a size."""

    senses: tuple[bool | None, ...]
    batch_axis: int
    query_axis: int | None
    queries: tuple[int, int]
    keys: tuple[int, int]


def _in_order(items: Iterable[_Item], body: Isolated) -> list[_Item]:
    """In the order of the graph, so that planning is deterministic."""
    order = {v: k for k, v in enumerate(v for op in body.graph.walk() for v in op.inputs)}
    return sorted(items, key=lambda each: (order.get(each.value, -1), each[1:]))


def write_gates(
    builder: Builder,
    body: Isolated,
    zeros: Zeros,
    nonzero: Callable[[Value, Weight], Value],
    live: Value,
) -> Value:
    """Adds to `live` the rows that pass a gate. `nonzero` makes flags from a weight's array."""
    known: dict[Value, Value] = {}
    weights = _in_order(zeros.weights, body)
    flags = [nonzero(body.early(builder, each.value, known), each) for each in weights]
    gates = (each for each in zeros.assumed if isinstance(each, Gate))
    for members in sorted({tuple(sorted(map(weights.index, gate.weights))) for gate in gates}):
        live = builder.call(_with_all, live, *(flags[k] for k in members))
    return live


def _with_all(live: Any, *flags: Any) -> Any:
    return live | functools.reduce(jnp.logical_and, flags)


def write_live_rows(
    builder: Builder,
    positions: Positions,
    zeros: Zeros,
    softmaxes: Sequence[Softmax],
) -> Value:
    """A flag for each example and position."""
    body, first = positions.body, positions.first
    known: dict[Value, Value] = {}
    sizes = {"count": body.extent, "length": positions.length}
    spans = sorted((s.start - first, s.stop - first) for s in zeros.assumed if isinstance(s, Span))
    live = builder.call(_in_spans, spans=tuple(spans), **sizes)

    def where(each: Weight | Picks) -> dict[str, Any]:
        return {"batch_axis": body.batch_axis.get(each.value), "start": each.place.offset - first}

    def nonzero(array: Value, weight: Weight) -> Value:
        return builder.call(_nonzero, array, axis=weight.place.axis, **where(weight), **sizes)

    live = write_gates(builder, body, zeros, nonzero, live)
    for picks in _in_order((each for each in zeros.assumed if isinstance(each, Picks)), body):
        indices = body.early(builder, picks.value, known)
        live = builder.call(_with_picked, live, indices, size=picks.size, **where(picks))
    attentions: dict[Hashable, tuple[_Attention, list[Value]]] = {}
    for softmax in softmaxes:
        attention = _attention(softmax, positions)
        masks = [body.sources.first_copy(mask.value) for mask in softmax.masks]
        if (key := (attention, *masks)) not in attentions:
            early = [body.early(builder, mask, known) for mask in masks]
            attentions[key] = attention, [_unbroadcast(builder, mask) for mask in early]
    seen = [
        builder.call(_seen, *masks, attention=attention, count=body.extent)
        for attention, masks in attentions.values()
    ]
    if not spans:  # An example with no rows would have no place for its own results.
        live = builder.call(_with_a_row, live)
    kinds = tuple(attention for attention, _ in attentions.values())
    return builder.call(_with_their_keys, live, *seen, attentions=kinds)


def _attention(softmax: Softmax, positions: Positions) -> _Attention:
    scores = softmax.scores
    layout = positions.layout(scores)
    windows = [(offset - positions.first, scores.shape[axis]) for axis, offset in layout]
    senses = tuple(mask.shown_if for mask in softmax.masks)
    query_axis = layout[0].axis if len(layout) == 2 else None
    batch_axis = positions.body.batch_axis[scores]
    return _Attention(senses, batch_axis, query_axis, windows[0], windows[-1])


def _unbroadcast(builder: Builder, mask: Value) -> Value:
    op = builder.producer.get(mask)
    if op is None or op.name != "broadcast_in_dim":
        return mask
    dimensions = list(op.params["broadcast_dimensions"])
    if dimensions != sorted(dimensions):
        return mask
    sizes = dict(zip(dimensions, op.inputs[0].shape, strict=True))
    return builder.reshape(op.inputs[0], [sizes.get(k, 1) for k in range(len(mask.shape))])


def _in_spans(*, spans: Sequence[tuple[int, int]], count: int, length: int) -> Any:
    flags = np.zeros((1, length), bool)
    for start, stop in spans:
        flags[:, start:stop] = True
    return jnp.broadcast_to(flags, (count, length))


def any_by(flags: Any, batch_axis: int | None, count: int, axes: Sequence[int | None]) -> Any:
    """Whether any is true, by example and along `axes`. An axis that is None gets size 1."""
    order = []
    for axis in (batch_axis, *axes):
        order.append(flags.ndim if axis is None else axis)
        flags = flags[..., None] if axis is None else flags
    flags = jnp.moveaxis(flags, order, range(len(order)))
    flags = flags.reshape(min(count, len(flags)), -1, *flags.shape[1:])
    return flags.any(axis=(1, *range(1 + len(order), flags.ndim)))


def _with(live: Any, flags: Any, start: int, size: int) -> Any:
    flags = jnp.broadcast_to(flags, (len(live), size))
    return live | jnp.pad(flags, ((0, 0), (start, live.shape[1] - start - size)))


def _nonzero(
    weight: Any, *, batch_axis: int | None, axis: int, start: int, count: int, length: int
) -> Any:
    flags = any_by(weight.astype(bool), batch_axis, count, [axis])
    return jnp.pad(flags, ((0, 0), (start, length - start - weight.shape[axis])))


def _with_picked(live: Any, indices: Any, *, batch_axis: int | None, size: int, start: int) -> Any:
    """The last axis of `indices` has size 1. One that is out of range may be clipped."""
    rows = lax.broadcasted_iota(np.int32, (*indices.shape[:-1], size), indices.ndim - 1)
    highest = min(size - 1, np.iinfo(indices.dtype).max)
    is_picked = rows == jnp.clip(indices, 0, highest).astype(np.int32)
    return _with(live, any_by(is_picked, batch_axis, len(live), [indices.ndim - 1]), start, size)


def _seen(*masks: Any, attention: _Attention, count: int) -> Any:
    """By example, query and key. A query that sees no key attends evenly to all of them."""
    shows = (
        ~(mask.astype(np.float32) <= AS_GOOD_AS_INFINITE) if sense is None else mask == sense
        for mask, sense in zip(masks, attention.senses, strict=True)
    )
    shown = functools.reduce(jnp.logical_and, shows)
    seen = shown | ~shown.any(axis=-1, keepdims=True)
    return any_by(seen, attention.batch_axis, count, [attention.query_axis, seen.ndim - 1])


def _with_a_row(live: Any) -> Any:
    return _with(live, ~live.any(axis=1, keepdims=True), 0, 1)


def _with_their_keys(live: Any, *seen: Any, attentions: Sequence[_Attention]) -> Any:
    """Where a second round finds more keys, all of an example's rows are live."""
    pairs = list(zip(seen, attentions, strict=True))
    for sees, attention in pairs:
        if sees.shape[1] == 1:
            live = _with(live, sees[:, 0], *attention.keys)
    by_query = [(sees, attention) for sees, attention in pairs if sees.shape[1] > 1]

    def one_round(rows: Any) -> Any:
        for sees, attention in by_query:
            start, size = attention.queries
            asked = sees & rows[:, start : start + size, None]
            rows = _with(rows, asked.any(axis=1), *attention.keys)
        return rows

    live = one_round(live)
    return live | (one_round(live) != live).any(axis=1, keepdims=True) if by_query else live
