"""Gives a packed tile's ops their operands, in packed or in spread form."""

from collections.abc import Mapping

import jax.numpy as jnp

from ir.builder import Builder
from ir.constants import uniform_value
from ir.graph import Shape, Value
from planner.passes.compact import slots
from planner.passes.compact.positions import Layout, Place, Positions
from planner.passes.compact.zeros import Weight, Zeros
from planner.passes.loop_writer import take_blocks


class Forms:
    """Holds each value by layout, where the empty layout is the spread form."""

    def __init__(
        self, builder: Builder, positions: Positions, zeros: Zeros, maps: slots.Maps
    ) -> None:
        self._builder, self._zeros, self._maps = builder, zeros, maps
        self._positions, self._body = positions, positions.body
        self._slots, self._places = maps.place.shape[0], maps.examples.size
        self.weights = zeros.weights
        self._arrays: dict[tuple[Value, Layout], Value] = {}
        self._whole = {value: self._body.outer[value] for value in self._body.graph.inputs}

    def put(self, value: Value, layout: Layout, array: Value) -> None:
        self._arrays[value, layout] = array

    def read(self, value: Value, layout: Layout, batch: tuple[int, int] | None = None) -> Value:
        """`batch` is the axis and share for a value that has no batch axis, and gains one."""
        if (value, layout) in self._arrays:
            return self._arrays[value, layout]
        if not layout and value not in self._body.batch_axis:
            return self._whole.get(value, value)
        result = self._packed(value, layout, batch) if layout else self.spread(value, 0)
        return result if batch else self._arrays.setdefault((value, layout), result)

    def batch(self, value: Value) -> tuple[int, int]:
        axis = self._body.batch_axis[value]
        return axis, value.shape[axis] // self._body.extent

    def shape(self, value: Value, layout: Layout) -> Shape:
        shape = list(value.shape)
        if value in self._body.batch_axis:
            axis, share = self.batch(value)
            shape[axis] = share * (self._slots if layout else self._places)
        for place in layout:
            shape[place.axis] = self._positions.length
        return tuple(shape)

    def _starts(self, layout: Layout) -> slots.Layout:
        return tuple((axis, offset - self._positions.first) for axis, offset in layout)

    def spread(
        self, value: Value, fill: float, windows: Mapping[int, tuple[int, int]] | None = None
    ) -> Value:
        """`windows` gives where the wanted entries of each axis of rows start and stop."""
        axis, examples = self._body.batch_axis[value], self._maps.examples
        if value in self._whole:
            sizes = {"extent": self._body.extent, "blocks": self._places}
            return self._builder.call(take_blocks, self._whole[value], examples, axis=axis, **sizes)
        layout = self._positions.layout(value)
        windows = windows or {axis: (0, value.shape[axis]) for axis, _ in layout}
        return self._builder.call(
            slots.spread,
            self.read(value, layout),
            self._maps.rows,
            batch_axis=axis,
            slots=self._slots,
            layout=tuple((k, start + windows[k][0]) for k, start in self._starts(layout)),
            sizes=tuple(stop - start for start, stop in windows.values()),
            fill=fill,
        )

    def _packed(self, value: Value, layout: Layout, batch: tuple[int, int] | None) -> Value:
        fill = uniform_value(value, self._body.producer)
        if fill is not None and not batch:
            shape = self.shape(value, layout)
            return self._builder.call(jnp.full, shape=shape, fill_value=fill, dtype=value.dtype)
        batch = batch or self.batch(value)
        if value in self._whole:
            rows = self.pack(self._whole[value], layout, batch, is_whole=True)
        else:
            rows = self.pack(self.read(value, ()), layout, batch, is_whole=False)
        # What is known to be zero at dead rows must be so at unused ones.
        is_weight = Weight(value, layout[0]) in self.weights
        for place in layout if is_weight or self._zeros.facts.get(value) else ():
            rows = self.keep_where(rows, self._maps.is_real, batch[0], place.axis)
        return rows

    def pack(self, array: Value, layout: Layout, batch: tuple[int, int], is_whole: bool) -> Value:
        return self._builder.call(
            slots.pack,
            array,
            self._maps.example if is_whole else self._maps.place,
            self._maps.position,
            batch_axis=batch[0],
            count=self._body.extent if is_whole else self._places,
            share=batch[1],
            layout=self._starts(layout),
        )

    def keep_where(self, array: Value, flags: Value, batch_axis: int, *axes: int) -> Value:
        return self._builder.call(slots.keep_where, array, flags, batch_axis=batch_axis, axes=axes)

    def within(self, flags: Value, place: Place, size: int) -> Value:
        if size == self._positions.length:
            return flags
        start = place.offset - self._positions.first
        return self._builder.call(slots.within, flags, self._maps.position, start=start, size=size)
