"""Does once the work that is the same along an axis, and skips blocks that a mask rules out.

An op on a broadcast becomes a broadcast of the op. An op on a concatenation with such a piece in
it is done piece by piece. A causal mask turns its scores into a concatenation of visible blocks
and uniform fill, so both rules then shorten attention, and a soft prompt is encoded only once.
"""

import functools
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ir import axes, primitives
from ir.axes import SUM, Link
from ir.builder import Builder
from ir.cuts import resized
from ir.dead_code import remove_dead_code
from ir.graph import Graph, Op, Shape, Value
from ir.views import gradient_view, reachable
from planner.passes.masks import MaskFinder, Masking, opened_softmax
from planner.passes.pieces import Pieces, exact_links, with_size
from planner.target import Target

_MOST_ROW_BLOCKS = 4  # more would skip little more, and each is compiled apart
_KERNELS_A_BLOCK = 30
_FLOPS_A_SCORE = 1000  # two products forward and four backward, and the softmax


def share(graph: Graph, target: Target) -> Graph:
    @functools.cache
    def differentiated() -> set[Value]:
        return reachable(gradient_view(graph).reverse(copy=False), graph.outputs[:1])

    def sweep(graph: Graph) -> Graph:
        rewriter = _Rewriter(graph, target)
        for op in graph.ops:
            # Tied maxima share a gradient evenly, which a maximum of maxima would not do.
            splits_max = op.name == "reduce_max" and op.outputs[0] not in differentiated()
            rewriter.add(op.with_regions(map(sweep, op.regions)), splits_max)
        return rewriter.builder.finish(graph.inputs, graph.outputs)

    return remove_dead_code(sweep(graph))


class _Rewriter:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.builder = Builder()
        self._pieces = Pieces(self.builder)
        self._target = target
        self._consumers = graph.consumers()
        for value in graph.outputs:  # The caller reads it too.
            self._consumers.setdefault(value, []).append(Op(lax.copy_p, (value,), (value,)))
        self._masks = MaskFinder(graph.producers(), self._consumers)
        self._read_once: set[Value] = set()
        self._softmax_shifts: set[Op] = set()
        self._is_shift = self._splits_max = False

    def add(self, op: Op, splits_max: bool) -> None:
        self.builder.origin = op.origin
        self._is_shift, self._splits_max = op in self._softmax_shifts, splits_max
        masking = self._masks.masking(op)
        resolved = self.builder.resolved(op)
        results = (masking and self._by_blocks(resolved, masking)) or self._apply(resolved)
        self.builder.replace(op.outputs, results)
        for old, new in zip(op.outputs, results, strict=True):
            if len(self._consumers.get(old, ())) == 1:
                self._read_once.add(new)

    def _apply(self, op: Op) -> Sequence[Value]:
        pieces = self._pieces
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
        self._splits_max = True
        for inner in softmax.ops:
            inputs = [env.get(value, value) for value in inner.inputs]
            results = self._apply(inner.rewired(inputs, [Value(inner.outputs[0].aval)], op.origin))
            env[inner.outputs[0]] = results[0]
        return [env[value] for value in softmax.outputs]

    def _moved(self, op: Op) -> Value | None:
        (result,), value = op.outputs, op.inputs[0]
        if op.name == "slice" and result.size and set(op.params["strides"] or ()) <= {1}:
            bounds = zip(op.params["start_indices"], op.params["limit_indices"], strict=True)
            for axis, (start, stop) in enumerate(bounds):
                value = self._pieces.cut(value, axis, start, stop)
            return value
        if op.name == "concatenate" and all(value.size for value in op.inputs):
            special = sum(value.size for value in op.inputs if self._pieces.is_special(value))
            if result.is_inexact and 8 * special >= result.size:
                return self._pieces.join(op.inputs, op.params["dimension"])
        return None

    def _vanished(self, op: Op) -> Value | None:
        """Follows hidden scores through the softmax that was proved to give them no weight."""
        fills = [self._pieces.fills.get(value) for value in op.inputs]
        is_shift = op.name == "sub" and self._is_shift
        if fills[0] == -np.inf and (is_shift or op.name in ("reduce_max", "convert_element_type")):
            return self._pieces.filled(op.outputs[0], -np.inf)
        is_zero = any(all(fills[k] == 0 for k in group) for group in axes.zero_groups(op))
        if (fills[0] == -np.inf and op.name == "exp") or (is_zero and op.outputs[0].is_inexact):
            return self._pieces.filled(op.outputs[0], 0)
        return None

    def _by_pieces(self, op: Op) -> Value | None:
        for position, value in enumerate(op.inputs):
            if value not in self._pieces.joins or not self._pieces.is_special(value):
                continue
            axis = self._pieces.joins[value][0]
            link = next((k for k in self._links(op) if k.inputs[position] == axis), None)
            if link is None or link.seeds:
                continue
            parts = [self._part(op, link, *span) for span in pairwise(self._pieces.edges(value))]
            if link.outputs[0] != SUM:
                if any(map(self._gains, parts)):
                    results = [self._apply(part)[0] for part in parts]
                    return self._pieces.join(results, link.outputs[0] or 0)
            elif any(axis in self._pieces.uniform_axes(part.inputs[position]) for part in parts):
                counted = [p for p in parts if p.inputs[position] not in self._pieces.fills]
                if counted and (len(counted) == 1 or self._may_reassociate(op)):
                    return self._combined(op, [self._apply(part)[0] for part in parts])
        return None

    def _may_reassociate(self, op: Op) -> bool:
        if op.name == "reduce_max":
            return self._splits_max
        return op.outputs[0].is_inexact and not any(v.is_low_precision for v in op.inputs)

    def _combined(self, op: Op, results: Sequence[Value]) -> Value:
        combine, neutral = (lax.max, -np.inf) if op.name == "reduce_max" else (lax.add, 0)
        terms = [value for value in results if self._pieces.fills.get(value) != neutral]
        return functools.reduce(functools.partial(self.builder.call, combine), terms or results[:1])

    def _links(self, op: Op) -> list[Link]:
        links = exact_links(op)
        if op.name == "reduce_max":
            links += [Link((k,), (SUM,), op.inputs[0].shape[k]) for k in op.params["axes"]]
        return links

    def _gains(self, part: Op) -> bool:
        pieces = self._pieces
        is_divided = any(
            v in pieces.fills or (v in pieces.joins and pieces.is_special(v)) for v in part.inputs
        )
        if part.name == "broadcast_in_dim":
            return pieces.is_special(part.inputs[0])
        return is_divided or self._uniform_link(part) is not None

    def _part(self, op: Op, link: Link, start: int, stop: int) -> Op:
        inputs = [
            value if axis is None else self._pieces.cut(value, axis, start, stop)
            for value, axis in zip(op.inputs, link.inputs, strict=True)
        ]
        return with_size(op, link, inputs, stop - start)

    def _uniform_link(self, op: Op) -> Link | None:
        for link in self._links(op) if op.name != "broadcast_in_dim" else ():
            is_uniform = [
                axis in self._pieces.uniform_axes(value)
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
            if axis is None or axis in self._pieces.uniform_axes(value):
                inputs.append(value if axis is None else self._pieces.cut(value, axis, 0, 1))
            else:
                inputs.append(self.builder.call(jnp.sum, value, axis=axis, keepdims=True))
                is_summed = True
        (result,) = self._apply(with_size(op, link, inputs, 1))
        if link.outputs[0] != SUM:
            return self._pieces.broadcast(result, op.outputs[0].shape)
        if is_summed or op.name == "reduce_max":
            return result
        return self.builder.call(_times, result, count=link.extent)

    def _by_blocks(self, op: Op, masking: Masking) -> list[Value] | None:
        (result,), row_axis = op.outputs, masking.row_axis
        key_axis, keys = len(result.shape) - 1, result.shape[-1]
        blocks = self._choose_blocks(op, masking)
        if not blocks:
            return None
        if masking.softmax_shift:
            self._softmax_shifts.add(masking.softmax_shift)
        stripes = []
        for rows, shown in blocks:
            parts = []
            for span in pairwise(sorted({0, *shown, keys})):
                cuts = {row_axis: rows, key_axis: span}
                shape = _cut_shape(result.shape, cuts)
                if span == shown:
                    inputs = [
                        self._block(v, cuts, k == masking.scores) for k, v in enumerate(op.inputs)
                    ]
                    parts += self._apply(op.rewired(inputs, [result.resized(shape)], op.origin))
                elif masking.softmax_shift:
                    parts.append(self._pieces.filled(result.resized(shape), -np.inf))
                else:
                    parts.append(self._block(op.inputs[3 - masking.scores], cuts, False))
            stripes.append(self._pieces.join(parts, key_axis))
        return [self._pieces.join(stripes, row_axis)]

    def _choose_blocks(
        self, op: Op, masking: Masking
    ) -> list[tuple[tuple[int, int], tuple[int, int]]]:
        """Stripes of rows, each with the keys that it may see; none if that does not pay."""
        target, visible, size = self._target, masking.visible, op.outputs[0].size
        examples = op.outputs[0].shape[0] if masking.row_axis else 1
        if not masking.softmax_shift and examples > 1 and len(visible) < target.long_sequence:
            return []  # Blocks would hide the padding from `compact`, which saves more.
        shared_edges = self._shared_rows(op.inputs[masking.scores], masking.row_axis)
        choices = []
        for count in range(1, _MOST_ROW_BLOCKS + bool(masking.softmax_shift)):
            even = (len(visible) * k // count for k in range(count + 1))
            edges = sorted({*even, *(shared_edges if masking.softmax_shift else ())})
            seen = [
                np.flatnonzero(visible[start:stop].any(axis=0)) for start, stop in pairwise(edges)
            ]
            if not all(map(len, seen)):
                continue
            blocks = [
                (rows, (int(k[0]), int(k[-1]) + 1))
                for rows, k in zip(pairwise(edges), seen, strict=True)
            ]
            area = sum((b - a) * (d - c) for (a, b), (c, d) in blocks) / visible.size
            seconds = area * size * _FLOPS_A_SCORE / target.flops_per_second
            # The batch is usually tiled later, so each example pays for the kernels.
            kernels = len(blocks) * _KERNELS_A_BLOCK * (1 if masking.softmax_shift else 2)
            seconds += examples * kernels * target.kernel_seconds
            choices.append((target.score(seconds, 0), blocks if area < 1 else []))
        return min(choices, key=lambda choice: choice[0])[1] if choices else []

    def _own_maker(self, value: Value, axis: int) -> tuple[Op, Link] | None:
        """The op that makes scores for one reader alone, so it can make a block instead."""
        op = self.builder.producer.get(value)
        if op is None or value not in self._read_once or self._pieces.is_special(value):
            return None
        if op.name not in primitives.ELEMENTWISE | {"dot_general", "transpose", "reshape"}:
            return None
        link = next((k for k in exact_links(op) if k.outputs == (axis,)), None)
        return (op, link) if link else None

    def _shared_rows(self, scores: Value, axis: int) -> list[int]:
        """The edges of the queries' own pieces, such as the end of a soft prompt."""
        while maker := self._own_maker(scores, axis):
            pairs = zip(maker[0].inputs, maker[1].inputs, strict=True)
            scores, axis = next((value, k) for value, k in pairs if k is not None)
        is_joined = scores in self._pieces.joins and self._pieces.joins[scores][0] == axis
        return self._pieces.edges(scores) if is_joined else []

    def _block(
        self, value: Value, cuts: dict[int, tuple[int, int]], is_scores: bool, depth: int = 8
    ) -> Value:
        cuts = {axis: span for axis, span in cuts.items() if value.shape and value.shape[axis] > 1}
        makers = [self._own_maker(value, axis) for axis in cuts if is_scores and depth]
        if not makers or None in makers:
            for axis, span in cuts.items():
                value = self._pieces.cut(value, axis, *span)
            return value
        op = self.builder.producer[value]
        links = [maker[1] for maker in makers if maker]
        inputs = []
        for position, operand in enumerate(op.inputs):
            moved = {
                link.inputs[position]: span for link, span in zip(links, cuts.values(), strict=True)
            }
            spans = {axis: span for axis, span in moved.items() if axis is not None}
            inputs.append(self._block(operand, spans, op.name != "dot_general", depth - 1))
        return self._apply(resized(op, inputs, [_cut_shape(value.shape, cuts)]))[0]


def _cut_shape(shape: Shape, cuts: dict[int, tuple[int, int]]) -> Shape:
    return tuple(
        cuts[axis][1] - cuts[axis][0] if axis in cuts else n for axis, n in enumerate(shape)
    )


def _times(array: Any, *, count: int) -> Any:
    return array * count
