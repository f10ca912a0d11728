"""Values known as broadcasts or as concatenations, and cut without losing that knowledge."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import jax.numpy as jnp
from jax import lax

from ir import axes, primitives
from ir.axes import SUM, Link
from ir.builder import Builder
from ir.cuts import cut_axes, resized
from ir.graph import Op, Shape, Value

_RELAYS = primitives.IDENTITIES | {"broadcast_in_dim", "max"}


def exact_links(op: Op) -> list[Link]:
    """The links whose blocks are single positions in every value."""
    return [
        link
        for link in axes.links(op)
        if all(value.shape[axis] == link.extent for value, axis in cut_axes(op, link))
    ]


def with_size(op: Op, link: Link, inputs: Sequence[Value], size: int) -> Op:
    axis = None if link.outputs[0] == SUM else link.outputs[0]
    shape = tuple(size if k == axis else n for k, n in enumerate(op.outputs[0].shape))
    return resized(op, inputs, [shape])


class Pieces:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self.joins: dict[Value, tuple[int, Sequence[Value]]] = {}
        self.fills: dict[Value, float] = {}  # only those that `filled` made
        self._special_joins: set[Value] = set()

    def is_special(self, value: Value) -> bool:
        """Whether some of the value repeats along an axis."""
        return value in self._special_joins or value in self.fills or bool(self.uniform_axes(value))

    def uniform_axes(self, value: Value) -> set[int]:
        return {
            axis for axis, size in enumerate(value.shape) if size > 1 and self._repeats(value, axis)
        }

    def _repeats(self, value: Value, axis: int) -> bool:
        while (op := self._builder.producer.get(value)) and op.name == "broadcast_in_dim":
            value, sources = op.inputs[0], list(op.params["broadcast_dimensions"])
            if axis not in sources or value.shape[sources.index(axis)] == 1:
                return True
            axis = sources.index(axis)
        return False

    def edges(self, joined: Value) -> list[int]:
        axis, parts = self.joins[joined]
        return [0, *accumulate(part.shape[axis] for part in parts)]

    def filled(self, like: Value, number: float) -> Value:
        value = self._builder.call(jnp.full, shape=like.shape, fill_value=number, dtype=like.dtype)
        self.fills[value] = number
        return value

    def broadcast(self, value: Value, shape: Shape) -> Value:
        order = tuple(range(len(shape)))
        return self._builder.call(
            lax.broadcast_in_dim, value, shape=shape, broadcast_dimensions=order
        )

    def join(self, parts: Sequence[Value], axis: int) -> Value:
        if len(parts) == 1:
            return parts[0]
        value = self._builder.concatenate(parts, axis)
        self.joins[value] = axis, parts
        if any(map(self.is_special, parts)):
            self._special_joins.add(value)
        return value

    def cut(self, value: Value, axis: int, start: int, stop: int) -> Value:
        if (start, stop) == (0, value.shape[axis]):
            return value
        if start == stop:
            return self._builder.slice(value, axis, start, stop)
        if value in self.fills:
            shape = (*value.shape[:axis], stop - start, *value.shape[axis + 1 :])
            return self.filled(value.resized(shape), self.fills[value])
        if value in self.joins:
            along, parts = self.joins[value]
            if along != axis:
                return self.join([self.cut(part, axis, start, stop) for part in parts], along)
            overlaps = [
                self.cut(part, axis, max(start, low) - low, min(stop, high) - low)
                for part, (low, high) in zip(parts, pairwise(self.edges(value)), strict=True)
                if max(start, low) < min(stop, high)
            ]
            return self.join(overlaps, axis)
        op = self._builder.producer.get(value)
        if op and value.size and (op.name == "broadcast_in_dim" or self._relays_join(value)):
            link = next(link for link in axes.links(op) if link.outputs == (axis,))
            piece = self.part(op, link, start, stop)
            return self._builder.copy(piece, piece.inputs, self._builder.origin)[0]
        return self._builder.slice(value, axis, start, stop)

    def part(self, op: Op, link: Link, start: int, stop: int) -> Op:
        """`op` for a stretch of a link. It is not yet added."""
        inputs = [
            value if axis is None else self.cut(value, axis, start, stop)
            for value, axis in zip(op.inputs, link.inputs, strict=True)
        ]
        return with_size(op, link, inputs, stop - start)

    def _relays_join(self, value: Value) -> bool:
        """As a softmax passes on its row maxima. Slices of those would tie all stripes together."""
        while value not in self.joins:
            op = self._builder.producer.get(value)
            if op is None or op.name not in _RELAYS:
                return False
            value = max(op.inputs, key=lambda operand: operand.size)
        return True
