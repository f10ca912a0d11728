"""Rewrites an op whose operands are broadcasts, or concatenations with a broadcast in them."""

import functools
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ir import axes
from ir.axes import SUM, Link
from ir.builder import Builder
from ir.graph import Graph, Op, Value
from planner.passes.masks import opened_softmax
from planner.passes.pieces import Pieces, exact_links, with_size


class Piecewise:
    """The two flags say what was proved of the graph's op that is being rewritten."""

    def __init__(self) -> None:
        self.builder = Builder()
        self.pieces = Pieces(self.builder)
        self.is_shift = False  # it takes a row's maximum from scores that are not all hidden
        self.splits_max = False  # no gradient flows through its maximum

    def apply(self, op: Op) -> Sequence[Value]:
        pieces = self.pieces
        if not any(map(pieces.is_special, op.inputs)):
            return self.builder.keep(op)
        if op.name == "split" and any(value in pieces.joins for value in op.inputs):
            bounds = pairwise([0, *accumulate(map(int, op.params["sizes"]))])
            return [pieces.cut(op.inputs[0], op.params["axis"], *span) for span in bounds]
        if len(op.outputs) != 1:
            return self.builder.keep(op)
        if body := opened_softmax(op):
            return self._through(body, op)
        result = self._moved(op) or self._vanished(op) or self._by_pieces(op) or self._once(op)
        return [result] if result else self.builder.keep(op)

    def _through(self, softmax: Graph, op: Op) -> list[Value]:
        env = dict(zip(softmax.inputs, op.inputs, strict=True))
        self.splits_max = True
        for inner in softmax.ops:
            inputs = [env.get(value, value) for value in inner.inputs]
            results = self.apply(inner.rewired(inputs, [Value(inner.outputs[0].aval)], op.origin))
            env[inner.outputs[0]] = results[0]
        return [env[value] for value in softmax.outputs]

    def _moved(self, op: Op) -> Value | None:
        (result,), value = op.outputs, op.inputs[0]
        if op.name == "slice" and result.size and set(op.params["strides"] or ()) <= {1}:
            bounds = zip(op.params["start_indices"], op.params["limit_indices"], strict=True)
            for axis, (start, stop) in enumerate(bounds):
                value = self.pieces.cut(value, axis, start, stop)
            return value
        if op.name == "concatenate" and all(value.size for value in op.inputs):
            special = sum(value.size for value in op.inputs if self.pieces.is_special(value))
            if result.is_inexact and 8 * special >= result.size:
                return self.pieces.join(op.inputs, op.params["dimension"])
        return None

    def _vanished(self, op: Op) -> Value | None:
        """Follows hidden scores through the softmax that was proved to give them no weight."""
        fills = [self.pieces.fills.get(value) for value in op.inputs]
        is_shift = op.name == "sub" and self.is_shift
        if fills[0] == -np.inf and (is_shift or op.name in ("reduce_max", "convert_element_type")):
            return self.pieces.filled(op.outputs[0], -np.inf)
        is_zero = any(all(fills[k] == 0 for k in group) for group in axes.zero_groups(op))
        if (fills[0] == -np.inf and op.name == "exp") or (is_zero and op.outputs[0].is_inexact):
            return self.pieces.filled(op.outputs[0], 0)
        return None

    def _by_pieces(self, op: Op) -> Value | None:
        for position, value in enumerate(op.inputs):
            if value not in self.pieces.joins or not self.pieces.is_special(value):
                continue
            axis = self.pieces.joins[value][0]
            link = next((k for k in self._links(op) if k.inputs[position] == axis), None)
            if link is None or link.seeds:
                continue
            parts = [
                self.pieces.part(op, link, *span) for span in pairwise(self.pieces.edges(value))
            ]
            if link.outputs[0] != SUM:
                if any(map(self._gains, parts)):
                    results = [self.apply(part)[0] for part in parts]
                    return self.pieces.join(results, link.outputs[0] or 0)
            elif any(axis in self.pieces.uniform_axes(part.inputs[position]) for part in parts):
                fills = [self.pieces.fills.get(part.inputs[position]) for part in parts]
                counted = sum(fill != _neutral(op) for fill in fills)
                if counted == 1 or (counted and self._may_reassociate(op)):
                    return self._combined(op, [self.apply(part)[0] for part in parts])
        return None

    def _may_reassociate(self, op: Op) -> bool:
        if op.name == "reduce_max":
            return self.splits_max
        # A sum taken in an operand's type could overflow or round where the op's own does not.
        (result,) = op.outputs
        is_one_type = all(value.dtype == result.dtype for value in op.inputs)
        return is_one_type and result.is_inexact and not result.is_low_precision

    def _combined(self, op: Op, results: Sequence[Value]) -> Value:
        combine = lax.max if op.name == "reduce_max" else lax.add
        terms = [value for value in results if self.pieces.fills.get(value) != _neutral(op)]
        return functools.reduce(functools.partial(self.builder.call, combine), terms or results[:1])

    def _links(self, op: Op) -> list[Link]:
        links = exact_links(op)
        if op.name == "reduce_max":
            links += [Link((k,), (SUM,), op.inputs[0].shape[k]) for k in op.params["axes"]]
        return links

    def _gains(self, part: Op) -> bool:
        pieces = self.pieces
        is_divided = any(
            v in pieces.fills or (v in pieces.joins and pieces.is_special(v)) for v in part.inputs
        )
        if part.name == "broadcast_in_dim":
            return pieces.is_special(part.inputs[0])
        return is_divided or self._uniform_link(part) is not None

    def _uniform_link(self, op: Op) -> Link | None:
        for link in self._links(op) if op.name != "broadcast_in_dim" else ():
            is_uniform = [
                axis in self.pieces.uniform_axes(value)
                for value, axis in zip(op.inputs, link.inputs, strict=True)
                if axis is not None
            ]
            if link.outputs[0] != SUM and all(is_uniform):
                return link
            is_linear = op.name in ("dot_general", "reduce_sum", "reduce_max")
            if (
                link.outputs[0] == SUM
                and any(is_uniform)
                and is_linear
                and self._may_reassociate(op)
            ):
                return link
        return None

    def _once(self, op: Op) -> Value | None:
        if (link := self._uniform_link(op)) is None:
            return None
        inputs, is_summed = [], False
        for value, axis in zip(op.inputs, link.inputs, strict=True):
            if axis is None or axis in self.pieces.uniform_axes(value):
                inputs.append(value if axis is None else self.pieces.cut(value, axis, 0, 1))
            else:
                inputs.append(self.builder.call(jnp.sum, value, axis=axis, keepdims=True))
                is_summed = True
        (result,) = self.apply(with_size(op, link, inputs, 1))
        if link.outputs[0] != SUM:
            return self.pieces.broadcast(result, op.outputs[0].shape)
        if is_summed or op.name == "reduce_max":
            return result
        return self.builder.call(_times, result, count=link.extent)


def _neutral(op: Op) -> float:
    """The fill that adds nothing to a reduction or a product."""
    return -np.inf if op.name == "reduce_max" else 0


def _times(array: Any, *, count: int) -> Any:
    return array * count
