"""Keeps a channels-first model's activations channels-last from one convolution to the next."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jax import lax

from ir import primitives
from ir.axes import other_axes
from ir.builder import Builder, rewrite
from ir.graph import Graph, Op, Value

Order = tuple[int, ...]


def inverse(order: Sequence[int]) -> Order:
    return tuple(np.argsort(order).tolist())


def reorder(builder: Builder, value: Value, order: Sequence[int]) -> Value:
    """`value` transposed; merged with the transpose or broadcast that made it, if one did."""
    if list(order) == sorted(order):
        return value
    maker = builder.producer.get(value)
    if maker is not None and maker.name == "transpose":
        return reorder(builder, maker.inputs[0], [maker.params["permutation"][k] for k in order])
    if maker is not None and maker.name == "broadcast_in_dim":
        axes = [order.index(axis) for axis in maker.params["broadcast_dimensions"]]
        return builder.call(
            lax.broadcast_in_dim,
            reorder(builder, maker.inputs[0], inverse(axes)),
            shape=tuple(value.shape[axis] for axis in order),
            broadcast_dimensions=tuple(sorted(axes)),
        )
    return builder.transpose(value, order)


class Transposes:
    """Puts results back in the model's order of axes, then delays that for as long as it can."""

    def __init__(self) -> None:
        self._restored: set[Value] = set()

    def restore(self, builder: Builder, value: Value, order: Sequence[int]) -> Value:
        """Undoes `reorder` with the same `order`."""
        if list(order) == sorted(order):
            return value
        restored = builder.transpose(value, inverse(order))
        self._restored.add(restored)
        return restored

    def sink(self, graph: Graph) -> Graph:
        return rewrite(graph, self._sink) if self._restored else graph

    def _sink(self, builder: Builder, op: Op) -> Sequence[Value] | None:
        restored = [value for value in op.inputs if value in self._restored]
        if not restored or len(op.outputs) != 1:
            return None
        widest = builder.producer[max(restored, key=lambda value: value.size)]
        order = inverse(widest.params["permutation"])
        if op.name == "transpose":
            return [reorder(builder, op.inputs[0], op.params["permutation"])]
        params, result_order = dict(op.params), order
        if op.name in ("reduce_sum", "reduce_max", "reduce_min"):
            kept = other_axes(len(order), params["axes"])
            params["axes"] = tuple(sorted(map(order.index, params["axes"])))
            result_order = tuple(kept.index(axis) for axis in order if axis in kept)
        elif op.name == "concatenate":
            params["dimension"] = order.index(params["dimension"])
        elif op.name in _PARAMS_BY_AXIS:
            for key in _PARAMS_BY_AXIS[op.name]:
                params[key] = params[key] and tuple(params[key][axis] for axis in order)
        elif op.name not in primitives.ELEMENTWISE:
            return None
        inputs = [reorder(builder, value, order) if value.shape else value for value in op.inputs]
        result = op.outputs[0].resized([op.outputs[0].shape[axis] for axis in result_order])
        moved = replace(op, params=params, outputs=(result,))
        return [self.restore(builder, builder.copy(moved, inputs, op.origin)[0], result_order)]


_PARAMS_BY_AXIS = {
    "pad": ("padding_config",),
    "slice": ("start_indices", "limit_indices", "strides"),
}
