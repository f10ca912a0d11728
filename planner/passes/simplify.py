"""Respells ops so that the other passes see few forms. No rule changes a result's bits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry_prng_impl

from ir import primitives
from ir.builder import Builder, rewrite
from ir.constants import known_array
from ir.dead_code import remove_dead_code
from ir.graph import Graph, Op, Shape, Value
from ir.jaxpr import from_function

_Results = Sequence[Value] | None
_Rules = dict[str, Callable[[Builder, Op], _Results]]


def simplify_indexing(graph: Graph) -> Graph:
    """Runs before differentiation, so that a known index gives a pad and not a scatter."""
    return _apply(graph, _INDEXING_RULES)


def simplify(graph: Graph) -> Graph:
    return _apply(graph, _JOINT_RULES)


def _apply(graph: Graph, rules: _Rules) -> Graph:
    def rule(builder: Builder, op: Op) -> _Results:
        return rules[op.name](builder, op) if op.name in rules else None

    return remove_dead_code(rewrite(graph, rule))


def _static_slice(builder: Builder, value: Value, starts: Sequence[int], sizes: Shape) -> Value:
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        value = builder.slice(value, axis, start, start + size)
    return value


def _dynamic_slice(builder: Builder, op: Op) -> _Results:
    operand, sizes = op.inputs[0], op.outputs[0].shape
    starts = []
    for index, size, full in zip(op.inputs[1:], sizes, operand.shape, strict=True):
        known = known_array(index, builder.producer)
        if known is None:
            return None
        starts.append(min(max(int(known), 0), full - size))
    return [_static_slice(builder, operand, starts, sizes)]


def _gather(builder: Builder, op: Op) -> _Results:
    """One known index in range is a slice."""
    operand, indices = op.inputs
    dims, sizes = op.params["dimension_numbers"], op.params["slice_sizes"]
    if math.prod(indices.shape[:-1]) != 1 or dims.operand_batching_dims:
        return None
    known = known_array(indices, builder.producer)
    if known is None:
        return None
    by_axis = dict(zip(dims.start_index_map, known.ravel().tolist(), strict=True))
    starts = [by_axis.get(axis, 0) for axis in range(len(sizes))]
    if any(
        not 0 <= at <= full - n for at, n, full in zip(starts, sizes, operand.shape, strict=True)
    ):
        return None
    return [builder.reshape(_static_slice(builder, operand, starts, sizes), op.outputs[0].shape)]


def _split(builder: Builder, op: Op) -> _Results:
    bounds = [0, *accumulate(map(int, op.params["sizes"]))]
    return [builder.slice(op.inputs[0], op.params["axis"], *pair) for pair in pairwise(bounds)]


def _unstack(builder: Builder, op: Op) -> _Results:
    return [
        builder.reshape(builder.slice(op.inputs[0], op.params["axis"], k, k + 1), value.shape)
        for k, value in enumerate(op.outputs)
    ]


def _stack(builder: Builder, op: Op) -> _Results:
    axis, shape = op.params["axis"], op.inputs[0].shape
    slabs = [builder.reshape(value, (*shape[:axis], 1, *shape[axis:])) for value in op.inputs]
    return [builder.concatenate(slabs, axis)]


def _device_put(_: Builder, op: Op) -> _Results:
    return op.inputs if all(device is None for device in op.params["devices"]) else None


def _count_along(*, dtype: Any, shape: Shape, axis: int) -> Any:
    return lax.broadcast_in_dim(lax.iota(dtype, shape[axis]), shape, (axis,))


def _iota(builder: Builder, op: Op) -> _Results:
    """A one-dimensional count can be made whole and sliced, so no piece needs an offset."""
    (value,) = op.outputs
    if len(value.shape) == 1:
        return None
    axis = op.params["dimension"]
    return [builder.call(_count_along, dtype=value.dtype, shape=value.shape, axis=axis)]


def _positions(*, shape: Shape) -> tuple[Any, Any]:
    """Each element's position in row-major order, as a high and a low word."""
    low = jnp.zeros(shape, np.uint32)
    for axis, size in enumerate(shape):
        steps = lax.iota(np.uint32, size) * np.uint32(math.prod(shape[axis + 1 :]))
        low += lax.broadcast_in_dim(steps, shape, (axis,))
    return jnp.zeros(shape, np.uint32), low


def _counter(builder: Builder, op: Op) -> _Results:
    return builder.call_many(_positions, shape=op.outputs[0].shape)


def _random_bits(builder: Builder, op: Op) -> _Results:
    """Opens Threefry, which hashes each element's position, so that a piece draws its own bits."""
    (key,), bits = op.inputs, op.outputs[0]
    is_plain = len(op.outputs) == 1 and not op.params.get("order") and not key.shape
    if not is_plain or str(key.dtype) != "key<fry>" or not 1 < bits.size < 1 << 32:
        return None

    def draw(key: Any) -> Any:
        with op.origin.context.manager:
            words = jax.random.key_data(key)
            return threefry_prng_impl.random_bits(words, op.params["bit_width"], bits.shape)

    opened = from_function(draw, [key.aval])
    if not any(inner.name == "iota_2x32_shape" for inner in opened.ops):
        return None  # `jax_threefry_partitionable` is off
    return builder.inline(_apply(opened, {"iota_2x32_shape": _counter}), [key], op.origin)


def _scan(builder: Builder, op: Op) -> _Results:
    """Moves counts out of a scan's body, where a tile could not slice them."""
    if not op.regions:
        return None
    (body,) = op.regions
    counts = [inner for inner in body.ops if inner.name == "iota"]
    if not counts:
        return None
    outside = [builder.copy(inner, (), op.origin)[0] for inner in counts]
    inputs = (*(inner.outputs[0] for inner in counts), *body.inputs)
    body = Graph(inputs, tuple(inner for inner in body.ops if inner.name != "iota"), body.outputs)
    params = {**op.params, "consts": op.params["consts"] + len(counts)}
    return builder.copy(
        replace(op, params=params, regions=(body,)), [*outside, *op.inputs], op.origin
    )


_INDEXING_RULES: _Rules = {"dynamic_slice": _dynamic_slice, "gather": _gather}

_JOINT_RULES: _Rules = {
    **dict.fromkeys(primitives.IDENTITIES, lambda _, op: op.inputs),
    **_INDEXING_RULES,
    "device_put": _device_put,
    "iota": _iota,
    "random_bits": _random_bits,
    "scan": _scan,
    "split": _split,
    "stack": _stack,
    "unstack": _unstack,
}
