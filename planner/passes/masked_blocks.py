"""Writes masked scores as stripes of rows, each a visible block beside uniform fill."""

from itertools import pairwise

import numpy as np

from ir import primitives
from ir.axes import Link
from ir.cuts import resized
from ir.graph import Op, Shape, Value
from planner.passes.masks import Masking
from planner.passes.pieces import exact_links
from planner.passes.piecewise import Piecewise
from planner.target import Target

_MOST_ROW_BLOCKS = 4  # more would skip little more, and each is compiled apart
_KERNELS_A_BLOCK = 30
_FLOPS_A_SCORE = 1000  # two products forward and four backward, and the softmax
_MAKES_BLOCKS = primitives.ELEMENTWISE | primitives.VIEWS - {"iota"} | {"dot_general", "transpose"}

_Span = tuple[int, int]


class MaskedBlocks:
    def __init__(self, piecewise: Piecewise, target: Target, packs_rows: bool) -> None:
        self._piecewise, self._pieces = piecewise, piecewise.pieces
        self._producer = piecewise.builder.producer
        self._target, self._packs_rows = target, packs_rows
        self.read_once: set[Value] = set()  # the new graph's values that have one reader

    def rewrite(self, op: Op, masking: Masking) -> list[Value] | None:
        (result,), row_axis = op.outputs, masking.row_axis
        key_axis, keys = len(result.shape) - 1, result.shape[-1]
        blocks = self._choose_blocks(op, masking)
        if not blocks:
            return None
        stripes = []
        for rows, shown in blocks:
            parts: list[Value] = []
            for span in pairwise(sorted({0, *shown, keys})):
                cuts = {row_axis: rows, key_axis: span}
                shape = _cut_shape(result.shape, cuts)
                if span == shown:
                    inputs = [
                        self._block(v, cuts, k == masking.scores) for k, v in enumerate(op.inputs)
                    ]
                    parts += self._piecewise.apply(
                        op.rewired(inputs, [result.resized(shape)], op.origin)
                    )
                elif masking.softmax_shift:
                    parts.append(self._pieces.filled(result.resized(shape), -np.inf))
                else:
                    parts.append(self._block(op.inputs[3 - masking.scores], cuts, False))
            stripes.append(self._pieces.join(parts, key_axis))
        return [self._pieces.join(stripes, row_axis)]

    def _choose_blocks(self, op: Op, masking: Masking) -> list[tuple[_Span, _Span]]:
        """Stripes of rows, each with the keys that it may see; none if that does not pay."""
        target, visible, size = self._target, masking.visible, op.outputs[0].size
        examples = op.outputs[0].shape[0] if masking.row_axis else 1
        shared_edges = self._shared_rows(op.inputs[masking.scores], masking.row_axis)
        is_short = not masking.softmax_shift and len(visible) < target.long_sequence
        if (examples > 1 and is_short) or (self._packs_rows and not shared_edges):
            return []  # Blocks would hide the padding from `compact`, which saves more.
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
        op = self._producer.get(value)
        if op is None or value not in self.read_once or self._pieces.is_special(value):
            return None
        if op.name not in _MAKES_BLOCKS:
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
        self, value: Value, cuts: dict[int, _Span], is_scores: bool, depth: int = 8
    ) -> Value:
        cuts = {axis: span for axis, span in cuts.items() if value.shape and value.shape[axis] > 1}
        makers = [self._own_maker(value, axis) for axis in cuts if is_scores and depth]
        if not makers or None in makers:
            for axis, span in cuts.items():
                value = self._pieces.cut(value, axis, *span)
            return value
        op = self._producer[value]
        links = [maker[1] for maker in makers if maker]
        inputs = []
        for position, operand in enumerate(op.inputs):
            moved = {
                link.inputs[position]: span for link, span in zip(links, cuts.values(), strict=True)
            }
            spans = {axis: span for axis, span in moved.items() if axis is not None}
            inputs.append(self._block(operand, spans, op.name != "dot_general", depth - 1))
        return self._piecewise.apply(resized(op, inputs, [_cut_shape(value.shape, cuts)]))[0]


def _cut_shape(shape: Shape, cuts: dict[int, _Span]) -> Shape:
    return tuple(
        cuts[axis][1] - cuts[axis][0] if axis in cuts else n for axis, n in enumerate(shape)
    )
