"""Makes a version of a loop's body for tiles whose rows past some length are all dead.

Zeros are written in for the dead rows and `narrow` removes their work. Nothing is taken on trust:
the version tests each assumption on the tile's own values, and adds nothing if one fails.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ir import windows
from ir.builder import Builder
from ir.graph import Graph, Op, Value
from ir.windows import Box
from planner.passes.gates import Gates, Mask, row_axis
from planner.passes.masks import AS_GOOD_AS_INFINITE
from planner.passes.narrow import narrow, needed_boxes

_UNDERFLOW = 800.0  # `exp` of anything lower than minus this is 0, in float64 too


def shown(builder: Builder, gates: Gates, masks: Sequence[Mask]) -> Value:
    """Whether all the masks show each score, with size 1 on the axes that they ignore."""
    values = []
    for value, _ in masks:
        op = gates.producer.get(value)
        spread = list(op.params["broadcast_dimensions"]) if op and op.name == _BROADCAST else None
        if op and spread is not None and spread == sorted(spread):
            sizes = dict(zip(spread, op.inputs[0].shape, strict=True))
            value = builder.reshape(
                op.inputs[0], [sizes.get(k, 1) for k in range(len(value.shape))]
            )
        values.append(value)
    return builder.call(_all_show, *values, senses=tuple(mask.shown_if for mask in masks))


_BROADCAST = "broadcast_in_dim"


def _all_show(*masks: Any, senses: Sequence[bool | None]) -> Any:
    shows = [
        ~(mask.astype(np.float32) <= AS_GOOD_AS_INFINITE) if sense is None else mask == sense
        for mask, sense in zip(masks, senses, strict=True)
    ]
    return functools.reduce(jnp.logical_and, shows)


class Variant:
    """The body with the rows from `length` on taken for dead, in `weights` and in all keys."""

    def __init__(self, body: Graph, gates: Gates, weights: Sequence[Value], length: int) -> None:
        self._body, self._gates, self._length = body, gates, length
        self._weights = [w for w in weights if w.shape[row_axis(w)] > length]
        self._softmaxes = [each for each in gates.softmaxes if each.scores.shape[-1] > length]
        self._builder = Builder()
        self._zeroed: set[Value] = set()
        self._maxima: dict[Value, Value] = {}  # by scores: the row maxima that leave the tail out
        self._write_zeros()

    def unchecked(self) -> Graph:
        return narrow(self._builder.finish(self._body.inputs, self._body.outputs), self._zeroed)

    def checked(self, carries: Sequence[Value]) -> Graph:
        """The body, with one more output: whether the assumptions held."""
        assumed = self._builder.finish(self._body.inputs, self._body.outputs)
        builder = Builder()
        sums = [op for op in assumed.ops if _adds_onto(op, carries)]
        for op in assumed.ops:
            if op not in sums:
                builder.keep(op)
        builder.origin = assumed.ops[-1].origin
        holds = builder.call(_all, *self._tests(builder, assumed))
        for op in sums:
            share = builder.call(_if_holds, op.inputs[-1], holds)
            builder.keep(op.rewired((*op.inputs[:-1], share), op.outputs, op.origin))
        return narrow(builder.finish(assumed.inputs, [*assumed.outputs, holds]), self._zeroed)

    def _write_zeros(self) -> None:
        builder, first = self._builder, self._gates.first
        cuts = {weight: (row_axis(weight), self._length) for weight in self._weights}
        for softmax in self._softmaxes:
            cuts[first[softmax.exp]] = len(softmax.scores.shape) - 1, self._length
        scores = {first[softmax.scores] for softmax in self._softmaxes}

        def zero_tails(values: Sequence[Value]) -> None:
            for value in values:
                if (cut := cuts.get(first.get(value, value))) is not None:
                    head = builder.call(_zero_tail, value, axis=cut[0], length=cut[1])
                    builder.replace([value], [head])
                    self._zeroed.add(head)

        builder.origin = self._body.ops[0].origin
        zero_tails(self._body.inputs)
        for op in self._body.ops:
            builder.origin, last = op.origin, len(op.inputs[0].shape) - 1 if op.inputs else 0
            is_row_max = op.name == "reduce_max" and tuple(op.params["axes"]) == (last,)
            if is_row_max and first.get(op.inputs[0]) in scores:
                head = builder.slice(builder.resolve(op.inputs[0]), last, 0, self._length)
                self._maxima.setdefault(first[op.inputs[0]], op.outputs[0])
                op = op.rewired([head], op.outputs, op.origin)
            builder.keep(op)
            zero_tails(op.outputs)

    def _tests(self, builder: Builder, assumed: Graph) -> list[Value]:
        """Only the rows that are still computed need their hidden keys to be so."""
        first, length = self._gates.first, self._length
        tests = [
            builder.call(_is_zero_from, weight, axis=row_axis(weight), length=length)
            for weight in self._weights
        ]
        rows_read: dict[Value, Box | None] = {}
        readers = {first[softmax.exp]: softmax for softmax in self._softmaxes}
        by_scores = {first[softmax.scores]: softmax for softmax in self._softmaxes}
        needed = needed_boxes(assumed, self._zeroed)
        for op in self._body.ops:
            if op.name == "exp" and (softmax := readers.get(first[op.outputs[0]])):
                box = needed.get(self._builder.resolve(op.outputs[0]))
                box = box and box[:-1]
            elif op.name == "reduce_max" and (
                softmax := by_scores.get(first.get(op.inputs[0], op.outputs[0]))
            ):
                is_row_max = op.outputs[0].shape == softmax.scores.shape[:-1]
                box = needed.get(op.outputs[0]) if is_row_max else None
            else:
                continue
            rows_read[softmax.exp] = windows.cover(rows_read.get(softmax.exp), box)
        tested: set[Hashable] = set()
        for softmax in self._softmaxes:
            if (rows := rows_read.get(softmax.exp)) is None:
                continue
            # A shift may hide a maximum that is too low, as `logsumexp` puts 0 in place of -inf.
            for bound in filter(None, (softmax.shift, self._maxima.get(first[softmax.scores]))):
                live = _rows_of(builder, self._builder.resolve(bound), rows)
                tests.append(builder.call(_is_above, live, least=softmax.fill + _UNDERFLOW))
            key = (
                rows,
                tuple((first.get(mask.value, mask.value), mask.shown_if) for mask in softmax.masks),
            )
            if key not in tested:
                tested.add(key)
                visible = _rows_of(builder, shown(builder, self._gates, softmax.masks), rows)
                start = length if visible.shape[-1] > 1 else 0
                tests.append(builder.call(_is_zero_from, visible, axis=-1, length=start))
        return tests


def _rows_of(builder: Builder, value: Value, rows: Box) -> Value:
    for axis, window in enumerate(rows):
        if value.shape[axis] > 1:
            value = builder.take(value, axis, window.positions())
    return value


def _adds_onto(op: Op, carries: Sequence[Value]) -> bool:
    """Other carries are overwritten when the tile is run again."""
    return op.name in ("add", "scatter-add") and op.inputs[0] in carries


def _zero_tail(array: Any, *, axis: int, length: int) -> Any:
    edges = [(0, (size - length) * (k == axis), 0) for k, size in enumerate(array.shape)]
    return lax.pad(lax.slice_in_dim(array, 0, length, axis=axis), np.zeros((), array.dtype), edges)


def _is_zero_from(array: Any, *, axis: int, length: int) -> Any:
    return ~lax.slice_in_dim(array, length, None, axis=axis % array.ndim).astype(bool).any()


def _is_above(array: Any, *, least: float) -> Any:
    wide = array.astype(np.float32) if array.dtype.itemsize < 4 else array
    return (wide > max(least, -1e29)).all()


def _all(*tests: Any) -> Any:
    return jnp.stack([jnp.array(True), *tests]).all()


def _if_holds(share: Any, holds: Any) -> Any:
    return lax.select(holds, share, jnp.zeros_like(share))
