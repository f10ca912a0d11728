"""Finds, at planning, the scores that a mask rules out whatever the inputs are."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax import lax
from numpy.typing import NDArray

from ir import compat, primitives
from ir.builder import Builder, rewrite
from ir.constants import compact, known_array, spread_axes, uniform_value
from ir.graph import Graph, Op, Value
from ir.jaxpr import from_jaxpr

# No score that a model can work with survives being added to this, or makes up for it.
AS_GOOD_AS_INFINITE = -1e30
_DEEPEST_MASK = 16
_LARGEST_MODERATE = 1e12  # even a product of two is far from making up for a hidden score's fill

# Their results are moderate whatever they read; and those that are when their operands are.
_MAKES_MODERATE = primitives.PRODUCTS | {"cos", "logistic", "sin", "tanh"}
_KEEPS_MODERATE = primitives.MOVES - {"bitcast_convert_type"} | {
    *("abs", "add", "convert_element_type", "div", "max", "min", "mul", "neg", "select_n", "sub")
}


class _Bounds(NamedTuple):
    """Where a value is surely nonzero, and where it may be. Axes that it ignores have size 1."""

    surely: NDArray[np.bool_]
    maybe: NDArray[np.bool_]

    def inverted(self) -> "_Bounds":
        return _Bounds(~self.maybe, ~self.surely)


class Masking(NamedTuple):
    """An op that hides scores. Keys run along the last axis."""

    scores: int  # the operand that holds them
    row_axis: int
    visible: NDArray[np.bool_]  # by row and key: whether the score may show
    softmax_shift: Op | None  # set if only a softmax reads the result, and gives hidden keys 0


def opened_softmax(op: Op) -> Graph | None:
    """The body of `jax.nn.softmax` over the last axis, whose rule is that body's derivative."""
    if op.name != "custom_jvp_call" or not compat.is_jax_softmax(op.params["call_jaxpr"]):
        return None
    body = from_jaxpr(op.params["call_jaxpr"])
    last_axis = (len(op.outputs[0].shape) - 1,)
    if any(v.shape for v in op.inputs[1:]) or [
        inner.params["axes"] for inner in body.ops if inner.name == "reduce_max"
    ] != [last_axis]:
        return None

    def freeze_maximum(builder: Builder, inner: Op) -> list[Value] | None:
        if inner.name != "max":
            return None
        return [builder.call(lax.stop_gradient, *builder.copy(inner, inner.inputs, inner.origin))]

    return rewrite(body, freeze_maximum)


class MaskFinder:
    def __init__(self, producer: Mapping[Value, Op], consumers: Mapping[Value, list[Op]]) -> None:
        self._producer, self._consumers = producer, consumers
        self._bounds: dict[Value, _Bounds] = {}
        self._moderate: dict[Value, bool] = {}

    def masking(self, op: Op) -> Masking | None:
        shape = op.outputs[0].shape if op.name in ("select_n", "add") else ()
        if len(shape) < 2 or not op.outputs[0].is_inexact or not op.outputs[0].size:
            return None
        shift = self._softmax_shift(op.outputs[0])
        found = self._selected(op) if op.name == "select_n" else shift and self._biased(op)
        if not found or op.inputs[found[0]].shape != shape:
            return None
        scores, bounds, fill = found
        axes = [axis for axis, size in enumerate(bounds.maybe.shape) if size > 1]
        if len(axes) != 2 or axes[1] != len(shape) - 1:
            return None
        # A row with nothing visible attends evenly to every key, the hidden ones too.
        vanishes = shift is not None and bool(bounds.surely.any(axis=-1).all())
        if vanishes and fill != -np.inf:
            # So does a row whose visible scores an earlier mask has made as low as the fill.
            is_low = fill <= AS_GOOD_AS_INFINITE
            vanishes = is_low and self._is_moderate(op.inputs[scores], _DEEPEST_MASK)
        if op.name == "add" and not vanishes:
            return None
        return Masking(scores, axes[0], bounds.maybe.squeeze(), shift if vanishes else None)

    def _selected(self, op: Op) -> tuple[int, _Bounds, float] | None:
        """For `select(mask, scores, fill)` either way round: scores, where they show, and fill."""
        if len(op.inputs) != 3 or op.inputs[0].shape != op.outputs[0].shape:
            return None
        for scores, fill in ((2, 1), (1, 2)):
            number = uniform_value(op.inputs[fill], self._producer)
            if isinstance(number, float):
                bounds = self._nonzero(op.inputs[0], _DEEPEST_MASK)
                shown = bounds if scores == 2 else bounds.inverted()
                return scores, shown, number
        return None

    def _biased(self, op: Op) -> tuple[int, _Bounds, float] | None:
        for scores, bias in ((0, 1), (1, 0)):
            known = known_array(op.inputs[bias], self._producer)
            if known is not None and known.ndim and not np.iscomplexobj(known):
                values = compact(known).astype(np.float64)
                hidden = values <= AS_GOOD_AS_INFINITE
                fill = float(values.max(where=hidden, initial=-np.inf))
                return scores, _Bounds(values > -1e9, ~hidden), fill
        return None

    def _is_moderate(self, value: Value, depth: int) -> bool:
        """Whether it is made of products and small constants, with no room for another mask."""
        if value not in self._moderate:
            self._moderate[value] = self._find_moderate(value, depth)
        return self._moderate[value]

    def _find_moderate(self, value: Value, depth: int) -> bool:
        op = self._producer.get(value)
        if not value.is_inexact or (op is not None and op.name in _MAKES_MODERATE):
            return True
        if (known := known_array(value, self._producer)) is not None:
            return bool((np.abs(compact(known).astype(np.complex128)) <= _LARGEST_MODERATE).all())
        if op is None or not depth:
            return False
        operands: Sequence[Value] = op.inputs
        if op.name == "div":
            operands = operands[:1]
        elif op.name == "mul":
            operands = [v for v in operands if not self._is_temperature(v)] or operands
        return op.name in _KEEPS_MODERATE and all(self._is_moderate(v, depth - 1) for v in operands)

    def _is_temperature(self, factor: Value) -> bool:
        """A factor that is computed at run time, and is the same for a whole matrix of scores."""
        return math.prod(factor.shape[-2:]) == 1 and known_array(factor, self._producer) is None

    def _nonzero(self, value: Value, depth: int) -> _Bounds:
        if value not in self._bounds:
            self._bounds[value] = self._find_nonzero(value, depth)
        return self._bounds[value]

    def _find_nonzero(self, value: Value, depth: int) -> _Bounds:
        op = self._producer.get(value)
        if op is not None and depth and op.inputs:
            is_truth = bool in (op.inputs[0].dtype, value.dtype)
            is_test = op.name == "ne" and uniform_value(op.inputs[1], self._producer) == 0
            if op.name == "broadcast_in_dim":
                return _Bounds(
                    *(spread_axes(op, x) for x in self._nonzero(op.inputs[0], depth - 1))
                )
            if op.name == "and" and is_truth and all(v.shape for v in op.inputs):
                first, second = (self._nonzero(operand, depth - 1) for operand in op.inputs)
                return _Bounds(first.surely & second.surely, first.maybe & second.maybe)
            if op.name == "not" and is_truth:
                return self._nonzero(op.inputs[0], depth - 1).inverted()
            is_copy = op.name in primitives.IDENTITIES or op.name == "convert_element_type"
            if (is_test or (is_copy and is_truth)) and op.inputs[0].shape == value.shape:
                return self._nonzero(op.inputs[0], depth - 1)
        known = known_array(value, self._producer)
        if known is None:
            ones = np.ones((1,) * len(value.shape), bool)
            return _Bounds(~ones, ones)
        return _Bounds(compact(known) != 0, compact(known) != 0)

    def _softmax_shift(self, value: Value) -> Op | None:
        """The one reader: `jax.nn.softmax`, or the subtraction in `exp(value - max(value))`."""
        while len(only := self._consumers.get(value, [])) == 1:
            if opened_softmax(only[0]):
                return only[0]
            if only[0].name != "convert_element_type" or only[0].outputs[0].dtype != np.float32:
                return None
            value = only[0].outputs[0]
        readers = {reader.name: reader for reader in self._consumers.get(value, ())}
        if len(self._consumers.get(value, ())) != 2 or readers.keys() != {"reduce_max", "sub"}:
            return None
        shift, rows = readers["sub"], value.shape[:-1]
        after = self._consumers.get(shift.outputs[0], ())
        if shift.inputs[0] is not value or [reader.name for reader in after] != ["exp"]:
            return None
        if shift.inputs[1].shape != (*rows, 1) or readers["reduce_max"].params["axes"] != (
            len(rows),
        ):
            return None
        op = self._producer.get(shift.inputs[1])
        while op is not None and op is not readers["reduce_max"]:
            operands = [v for v in op.inputs if uniform_value(v, self._producer) != -np.inf]
            is_relay = op.name in primitives.VIEWS or op.name == "max"
            if not is_relay or len(operands) != 1 or operands[0].size != op.outputs[0].size:
                return None
            op = self._producer.get(operands[0])
        return shift if op else None
