"""Writes a loop's body for a tile of packed slots."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ir import primitives
from ir.axes import SUM
from ir.builder import Builder
from ir.cuts import resized
from ir.graph import Graph, Op, Phase, Value
from ir.regions import write_scan
from planner.passes.compact import slots
from planner.passes.compact.checks import Checks
from planner.passes.compact.forms import Forms
from planner.passes.compact.positions import Layout, Positions
from planner.passes.compact.slot_products import SlotProduct, multiply, slot_product
from planner.passes.compact.softmaxes import Softmax
from planner.passes.compact.zeros import Weight, Zeros
from planner.passes.loop_writer import keep_piece


class Proof(NamedTuple):
    """That a loop's results need only its live rows."""

    positions: Positions
    zeros: Zeros
    softmaxes: Sequence[Softmax]
    checked_phases: set[Phase]


class PackedTile:
    """One graph's ops; a scan's body gets a writer of its own."""

    def __init__(self, builder: Builder, proof: Proof, maps: slots.Maps) -> None:
        self._builder, self._proof, self._maps = builder, proof, maps
        self._positions, self._body = proof.positions, proof.positions.body
        self._fills = {softmax.scores: softmax.fill for softmax in proof.softmaxes}
        self._by_result = {softmax.result: softmax for softmax in proof.softmaxes}
        self.forms = Forms(builder, proof.positions, proof.zeros, maps)
        self.checks = Checks(builder)
        self._checked: set[tuple[Value, float]] = set()
        self._at_risk: dict[tuple[int, int], Value] = {}

    def write(self, graph: Graph, totals: Mapping[Value, Value]) -> None:
        """`totals` has the sum so far of each result that an op adds onto."""
        for op in graph.ops:
            self._builder.origin = op.origin
            if self._positions.is_cut_scan(op):
                self._write_scan(op)
            elif product := slot_product(
                op, self._body.links[op], self._positions.tracks.get(op, [])
            ):
                self._write_product(op, product)
            else:
                self._write_op(op, totals)

    def _write_op(self, op: Op, totals: Mapping[Value, Value]) -> None:
        link, is_packed = self._body.links[op], self._positions.runs_packed(op)
        if op.name == "slice" and self._positions.layout(op.inputs[0]) and not is_packed:
            self._write_slice(op)
            return
        seeded = {operand: totals[op.outputs[result]] for result, operand in link.seeds}
        operand = self._packed_operand if is_packed else self._spread_operand
        inputs = [seeded.get(k) or operand(op, k) for k in range(len(op.inputs))]
        layouts = [self._positions.layout(value) if is_packed else () for value in op.outputs]
        piece = resized(op, inputs, list(map(self.forms.shape, op.outputs, layouts)))
        if is_packed and op.name == "broadcast_in_dim" and self._is_widened(op):
            dimensions = tuple(range(len(inputs[0].shape)))
            piece = replace(piece, params={**piece.params, "broadcast_dimensions": dimensions})
        if link.extent and "unique_indices" in op.params:  # Rows are reordered, and repeated.
            claims = {"unique_indices": False, "indices_are_sorted": False}
            piece = replace(piece, params={**piece.params, **claims})
        results = keep_piece(self._builder, piece, link)
        for value, layout, result in zip(op.outputs, layouts, results, strict=True):
            self._set(value, layout, result)
        self._check(op, results[0])

    def _check(self, op: Op, result: Value) -> None:
        if (softmax := self._by_result.get(op.outputs[0])) and softmax.shift:
            self._check_bound(softmax.shift, softmax.scores)
        elif self._is_row_maximum(op):
            # A shift may hide a maximum that is too low, as `logsumexp` puts 0 in place of -inf.
            self._check_bound(op.outputs[0], op.inputs[0])
        elif op.origin.phase in self._proof.checked_phases and self._sums_pairs(op):
            self.checks.uncontaminated(result)

    def _is_row_maximum(self, op: Op) -> bool:
        if op.name != "reduce_max" or op.inputs[0] not in self._fills:
            return False
        return tuple(op.params["axes"]) == (len(op.inputs[0].shape) - 1,)

    def _sums_pairs(self, op: Op) -> bool:
        """A softmax's own sum is left out, as its zeros are selected and not multiplied."""
        is_of_pairs = len(self._positions.tracks.get(op, ())) == 2
        is_sum = is_of_pairs and len(self._positions.layout(op.outputs[0])) == 1
        is_own = op.name == "reduce_sum" and op.inputs[0] in self._by_result
        return is_sum and not is_own and self._positions.runs_packed(op)

    def _check_bound(self, value: Value, scores: Value) -> None:
        fill, rank = self._fills[scores], len(scores.shape) - 1
        if (value, fill) in self._checked:
            return
        self._checked.add((value, fill))
        layout, maps = self._positions.layout(value), self._maps
        flags = maps.has_dead_rows
        if layout:
            window = layout[0].offset, value.shape[layout[0].axis]
            if window not in self._at_risk:
                rows = self._builder.call(_by_row, flags, maps.place, maps.is_real)
                self._at_risk[window] = self.forms.within(rows, layout[0], window[1])
            flags = self._at_risk[window]
        where = self._body.batch_axis.get(value), tuple(place.axis for place in layout)
        bound = self.forms.read(value, layout)
        bound = self._builder.reshape(bound, bound.shape[:rank])
        self.checks.far_above(bound, fill, flags, *where)

    def _write_slice(self, op: Op) -> None:
        """Spreads only the rows that the slice takes, such as one token."""
        (value,), (result,) = op.inputs, op.outputs
        starts, limits = list(op.params["start_indices"]), list(op.params["limit_indices"])
        windows = {axis: (starts[axis], limits[axis]) for axis, _ in self._positions.layout(value)}
        array = self.forms.spread(value, 0, windows)
        for axis in (*windows, self._body.batch_axis[value]):
            starts[axis], limits[axis] = 0, array.shape[axis]
        bounds = {"start_indices": tuple(starts), "limit_indices": tuple(limits)}
        self._set(
            result, (), self._builder.call(lax.slice, array, strides=op.params["strides"], **bounds)
        )

    def _write_product(self, op: Op, product: SlotProduct) -> None:
        maps, (track,) = self._maps, self._positions.tracks[op]
        inputs, is_row = [], maps.is_real
        for operand, (value, place) in enumerate(zip(op.inputs, track.inputs, strict=True)):
            inputs.append(self._packed_rows(op, operand) if place else self.forms.read(value, ()))
            is_row = (
                self.forms.within(maps.is_real, place, value.shape[place.axis]) if place else is_row
            )
        rows = maps.place, is_row, maps.is_taken
        result = self._builder.call(multiply, *inputs, *rows, product=product)
        self._set(op.outputs[0], self._positions.layout(op.outputs[0]), result)
        if op.origin.phase in self._proof.checked_phases:
            self.checks.uncontaminated(result)

    def _set(self, value: Value, layout: Layout, array: Value) -> None:
        self.forms.put(value, layout, self._hidden(value, array))

    def _spread_operand(self, op: Op, operand: int) -> Value:
        value = op.inputs[operand]
        if self._is_row_maximum(op):
            return self.forms.spread(value, -np.inf)
        array = self.forms.read(value, ())
        if self._body.links[op].outputs[0] == SUM and value in self._body.batch_axis:
            return self.forms.keep_where(array, self._maps.is_taken, self._body.batch_axis[value])
        return array

    def _is_widened(self, op: Op) -> bool:
        """Whether a broadcast's operand has only one of a batch axis and positions."""
        return (op.inputs[0] in self._body.batch_axis) != bool(self._positions.wanted(op, 0))

    def _packed_operand(self, op: Op, operand: int) -> Value:
        value, layout = op.inputs[operand], self._positions.wanted(op, operand)
        if (value in self._body.batch_axis) != bool(layout):
            return self._widened(op, value, layout)
        return self._packed_rows(op, operand)

    def _packed_rows(self, op: Op, operand: int) -> Value:
        value = op.inputs[operand]
        array = self.forms.read(value, self._positions.wanted(op, operand))
        for track in self._positions.tracks[op]:
            place = track.inputs[operand]
            # Rows outside an axis's own positions hold anything, so a sum must leave them out.
            is_partial = place and value.shape[place.axis] < self._positions.length
            if place and is_partial and not track.outputs[0] and op.name != "reduce_max":
                flags = self.forms.within(self._maps.is_real, place, value.shape[place.axis])
                array = self.forms.keep_where(
                    array, flags, self._body.batch_axis[value], place.axis
                )
        return array

    def _widened(self, op: Op, value: Value, layout: Layout) -> Value:
        """An operand that is the same for all examples, or for all of an example's positions."""
        result = op.outputs[0]
        batch, rows = self.forms.batch(result), self._positions.layout(result)
        if op.name in primitives.ELEMENTWISE:
            return self.forms.read(value, layout or rows[:1], batch)
        array, dimensions = self.forms.read(value, ()), op.params["broadcast_dimensions"]
        sizes = dict(zip(dimensions, array.shape, strict=True))
        shape = tuple(sizes.get(axis, 1) for axis in range(len(result.shape)))
        (thin,) = self._builder.keep(resized(op, [array], [shape]))
        layout = tuple(place for place in rows if shape[place.axis] > 1)
        packed = self.forms.pack(thin, layout or rows[:1], batch, is_whole=False)
        if layout and Weight(value, self._positions.wanted(op, 0)[0]) in self.forms.weights:
            return self.forms.keep_where(packed, self._maps.is_real, batch[0], layout[0].axis)
        return packed

    def _hidden(self, value: Value, scores: Value) -> Value:
        if value not in self._fills:
            return scores
        layout = self._positions.layout(value)
        flags = [
            self.forms.within(self._maps.is_real, p, value.shape[p.axis]) for p in reversed(layout)
        ]
        where = {"batch_axis": self._body.batch_axis[value], "axes": tuple(p.axis for p in layout)}
        return self._builder.call(
            slots.hide_foreign_keys, scores, self._maps.place, *flags, **where
        )

    def _write_scan(self, op: Op) -> None:
        (body,), positions = op.regions, self._positions
        consts, carries = op.params["consts"], op.params["carries"]
        operands = [self.forms.read(v, positions.wanted(op, k)) for k, v in enumerate(op.inputs)]
        ends = [*body.inputs[consts : consts + carries], *body.outputs[carries:]]

        def trip(builder: Builder, inputs: list[Value]) -> Sequence[Value]:
            inner = PackedTile(builder, self._proof, self._maps)
            so_far, *inputs = inputs
            for value, array in zip(body.inputs, (*operands[:consts], *inputs), strict=True):
                inner.forms.put(value, positions.layout(value), array)
            inner.checks.add(so_far)
            inner.write(body, {})
            results = list(map(inner.forms.read, body.outputs, map(positions.layout, ends)))
            return [inner.checks.verdict(), *results]

        starts = [self._builder.zeros((), np.float32), *operands[consts : consts + carries]]
        options = {key: op.params[key] for key in ("length", "reverse", "unroll")}
        stacks = operands[consts + carries :]
        verdict, *results = write_scan(self._builder, trip, starts, stacks, **options)
        self.checks.add(verdict)
        for value, result in zip(op.outputs, results, strict=True):
            self.forms.put(value, positions.layout(value), result)


def _by_row(flags: Any, place: Any, is_real: Any) -> Any:
    return jnp.take(flags, place, mode="clip") & is_real
