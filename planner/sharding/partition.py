"""Cuts a graph to one shard's piece, by following the split axis through the axis table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import lax

from ir.axes import SUM, Link
from ir.builder import Builder
from ir.constants import uniform_value
from ir.cuts import Linker
from ir.dead_code import remove_dead_code
from ir.graph import Graph, Op, Value
from planner.sharding.collectives import ALL_GATHER, PSUM, shard_number
from planner.sharding.placement import Axes

_Form = tuple[Value, int | None]  # a value, whole or this shard's piece along an axis


@dataclass(frozen=True)
class Shard:
    """`graph` has the inputs and outputs of the whole, each cut along its axis if it has one."""

    graph: Graph
    input_axes: tuple[int | None, ...]
    output_axes: tuple[int | None, ...]
    cut_inputs: Mapping[Value, int]  # those that came whole, with the axis that they were cut on
    repeated_bytes: int  # computed whole on every shard, only for a piece to be cut from them


def partition(graph: Graph, input_axes: Sequence[int | None], axes: Axes, shards: int) -> Shard:
    """A sum over the split axis becomes a `psum`. An op that cannot be cut gathers its operands."""
    writer = _Writer(graph, axes, shards)
    inputs = list(map(writer.take_input, graph.inputs, input_axes))
    for op in graph.ops:
        writer.write(op)
    output_axes = tuple(map(writer.split_axis.get, graph.outputs))
    outputs = [writer.fetch(form) for form in zip(graph.outputs, output_axes, strict=True)]
    shard = remove_dead_code(writer.builder.finish(inputs, outputs))
    alive = shard.producers()
    repeated = sum(size for piece, size in writer.cut_from_whole.items() if piece in alive)
    return Shard(shard, tuple(input_axes), output_axes, writer.cut_inputs, repeated)


def _may_cut(op: Op, link: Link) -> bool:
    return link.outputs[0] != SUM or op.outputs[0].dtype != bool


class _Writer:
    def __init__(self, graph: Graph, axes: Axes, shards: int) -> None:
        self.builder = Builder()
        self.split_axis: dict[Value, int] = {}  # of the values that are made in pieces
        self.cut_from_whole: dict[Value, int] = {}  # pieces, with the bytes of their whole
        self.cut_inputs: dict[Value, int] = {}
        self._linker, self._axes, self._shards = Linker(graph, _may_cut), axes, shards
        self._forms: dict[_Form, Value] = {}
        self._whole_ops: set[Op] = set()
        self.builder.origin = graph.ops[0].origin if graph.ops else self.builder.origin
        self._number = shard_number(self.builder, axes)

    def take_input(self, value: Value, axis: int | None) -> Value:
        if axis is None:
            return value
        self.split_axis[value] = axis
        shape = [size // self._shards if k == axis else size for k, size in enumerate(value.shape)]
        return self._forms.setdefault((value, axis), value.resized(shape))

    def write(self, op: Op) -> None:
        link = self._link(op)
        wanted = link.inputs if link else [None] * len(op.inputs)
        self.builder.origin = op.origin
        operands = [self.fetch(form) for form in zip(op.inputs, wanted, strict=True)]
        self.builder.origin = op.origin
        if link is None:
            self._whole_ops.add(op)
            self.builder.keep(op.rewired(operands, op.outputs, op.origin))
            return
        # What a scatter adds onto must be counted once, so it is added after the `psum`.
        seeds = {result: operands[operand] for result, operand in link.seeds}
        for _, operand in link.seeds:
            operands[operand] = self.builder.zeros(operands[operand].shape, operands[operand].dtype)
        results = self.builder.keep(self._linker.piece(op, link, operands, 1, self._shards))
        for k, (value, axis) in enumerate(zip(op.outputs, link.outputs, strict=True)):
            result = results[k]
            if axis == SUM:
                axis, result = (
                    None,
                    PSUM.add(self.builder, [result], Value(value.aval), axes=self._axes),
                )
            elif axis is not None:
                self.split_axis[value] = axis
            if k in seeds and uniform_value(seeds[k], self.builder.producer) != 0:
                result = self.builder.call(lax.add, seeds[k], result)
            self._forms[value, axis] = result

    def _link(self, op: Op) -> Link | None:
        """The link that leaves the fewest bytes to gather or to sum, if any operand is split."""
        given = {v: self.split_axis[v] for v in op.inputs if v in self.split_axis}
        links = [link for pair in given.items() if (link := self._link_at(op, *pair))]
        return min(links, key=lambda link: _bytes_moved(op, link, given), default=None)

    def _link_at(self, op: Op, value: Value, axis: int) -> Link | None:
        link = self._linker.link_at(op, value, axis)
        return link if link and link.extent % self._shards == 0 else None

    def fetch(self, wanted: _Form) -> Value:
        """A piece of a value that every shard could compute is computed as a piece."""
        pending = [wanted]
        while pending:
            value, axis = form = pending[-1]
            op = self._linker.producer.get(value)
            link = None
            if axis is not None and op is not None and op in self._whole_ops:
                link = self._link_at(op, value, axis)
            if form in self._forms:
                pending.pop()
            elif op is None or link is None or SUM in link.outputs:
                self._forms[form] = self._whole(value) if axis is None else self._cut(value, axis)
            else:
                pending += self._write_piece(op, link)
        return self._forms[wanted]

    def _write_piece(self, op: Op, link: Link) -> list[_Form]:
        """Writes nothing, and returns the operands that are missing, if any are."""
        forms = list(zip(op.inputs, link.inputs, strict=True))
        missing = [form for form in forms if form not in self._forms]
        if not missing:
            operands = [self._forms[form] for form in forms]
            results = self.builder.keep(self._linker.piece(op, link, operands, 1, self._shards))
            self._forms.update(
                zip(zip(op.outputs, link.outputs, strict=True), results, strict=True)
            )
        return missing

    def _whole(self, value: Value) -> Value:
        if (axis := self.split_axis.get(value)) is None:
            return value
        piece = self._forms[value, axis]
        return ALL_GATHER.add(self.builder, [piece], Value(value.aval), axes=self._axes, axis=axis)

    def _cut(self, value: Value, axis: int) -> Value:
        whole = self.fetch((value, None))
        piece = self.builder.call(_own_piece, whole, self._number, axis=axis, shards=self._shards)
        if value in self._linker.producer:
            self.cut_from_whole[piece] = value.nbytes
        elif value not in self.split_axis:
            self.cut_inputs[value] = axis
        return piece


def _bytes_moved(op: Op, link: Link, given: Mapping[Value, int]) -> int:
    inputs = zip(op.inputs, link.inputs, strict=True)
    outputs = zip(op.outputs, link.outputs, strict=True)
    gathered = sum(value.nbytes for value, axis in inputs if given.get(value, axis) != axis)
    return gathered + 2 * sum(value.nbytes for value, axis in outputs if axis == SUM)


def _own_piece(whole: Any, number: Any, *, axis: int, shards: int) -> Any:
    size = whole.shape[axis] // shards
    start = number * np.int32(size)
    return lax.dynamic_slice_in_dim(whole, start, size, axis, allow_negative_indices=False)
