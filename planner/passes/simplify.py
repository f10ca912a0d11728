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
from ir.constants import known_array, uniform_value
from ir.dead_code import remove_dead_code
from ir.graph import Const, Graph, Op, Shape, Value
from ir.jaxpr import from_function
from planner.passes.one_hot import sum_as_pick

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
    return _gather_as_slice(builder, op) or _gather_by_row(builder, op)


def _gather_by_row(builder: Builder, op: Op) -> _Results:
    """In `logits[arange(n), labels]` the count is a batch axis, which a tile can cut."""
    operand, indices = op.inputs
    dims, joined = op.params["dimension_numbers"], builder.producer.get(indices)
    if joined is None or joined.name != "concatenate" or dims.operand_batching_dims:
        return None
    if any(column.shape != (*indices.shape[:-1], 1) for column in joined.inputs):
        return None
    columns = dict(zip(dims.start_index_map, joined.inputs, strict=True))
    counts = np.indices(joined.inputs[0].shape, sparse=True)[:-1]
    batching: dict[int, int] = {}
    for axis in dims.collapsed_slice_dims:
        known = known_array(columns[axis], builder.producer) if axis in columns else None
        for k, count in enumerate(counts if known is not None and len(columns) > 1 else ()):
            if k not in batching and count.size == operand.shape[axis] and np.all(known == count):
                batching[k] = axis
                del columns[axis]
                break
    if not batching:
        return None
    numbers = lax.GatherDimensionNumbers(
        dims.offset_dims,
        tuple(axis for axis in dims.collapsed_slice_dims if axis not in batching.values()),
        tuple(columns),
        tuple(batching.values()),
        tuple(batching),
    )
    rest = builder.concatenate(list(columns.values()), len(indices.shape) - 1)
    params = {"dimension_numbers": numbers, "indices_are_sorted": False, "unique_indices": False}
    return builder.copy(replace(op, params={**op.params, **params}), [operand, rest], op.origin)


def _gather_as_slice(builder: Builder, op: Op) -> _Results:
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


def as_slices(builder: Builder, op: Op) -> list[Value]:
    """The results of a `split` or an `unstack`."""
    sizes = op.params.get("sizes", [1] * len(op.outputs))
    bounds = pairwise([0, *accumulate(map(int, sizes))])
    return [
        builder.reshape(builder.slice(op.inputs[0], op.params["axis"], *pair), value.shape)
        for pair, value in zip(bounds, op.outputs, strict=True)
    ]


def _stack(builder: Builder, op: Op) -> _Results:
    axis, shape = op.params["axis"], op.inputs[0].shape
    slabs = [builder.reshape(value, (*shape[:axis], 1, *shape[axis:])) for value in op.inputs]
    return [builder.concatenate(slabs, axis)]


def _select(builder: Builder, op: Op) -> _Results:
    """Zeros go in the false case, so that the result is zero wherever the test is."""
    if len(op.inputs) != 3 or op.inputs[0].dtype != bool or not op.outputs[0].is_inexact:
        return None
    test, if_false, if_true = op.inputs
    if uniform_value(if_true, builder.producer) != 0:
        return None
    return builder.copy(op, [builder.call(lax.bitwise_not, test), if_true, if_false], op.origin)


def _times_one(builder: Builder, op: Op) -> _Results:
    """Translations from PyTorch spell out each `alpha=1`, which would hide masks and products."""
    for kept, factor in (op.inputs, op.inputs[::-1]):
        is_alike = kept.aval == op.outputs[0].aval and kept.dtype.kind != "c"
        if is_alike and uniform_value(factor, builder.producer) == 1:
            return [kept]
    return None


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


def _broadcast(builder: Builder, op: Op) -> _Results:
    """`vmap` adds axes one by one, which would make a uniform fill look like a table."""
    inner = builder.producer.get(op.inputs[0])
    if inner is None or inner.name != "broadcast_in_dim":
        return None
    axes = [op.params["broadcast_dimensions"][k] for k in inner.params["broadcast_dimensions"]]
    direct = replace(op, params={**op.params, "broadcast_dimensions": tuple(axes)})
    return builder.copy(direct, inner.inputs, op.origin)


def _positions(*, shape: Shape, key_axes: int) -> tuple[Any, Any]:
    """Each element's row-major position among those of its key, as a high and a low word."""
    low = jnp.zeros(shape, np.uint32)
    for axis, size in list(enumerate(shape))[key_axes:]:
        steps = lax.iota(np.uint32, size) * np.uint32(math.prod(shape[axis + 1 :]))
        low += lax.broadcast_in_dim(steps, shape, (axis,))
    return jnp.zeros(shape, np.uint32), low


def _hash_of_positions(builder: Builder, op: Op) -> _Results:
    """The positions get every axis of the result, so that each piece counts its own."""
    counter = builder.producer[op.inputs[2]]
    while counter.name != "iota_2x32_shape":
        counter = builder.producer[counter.inputs[0]]
    shape = op.outputs[0].shape
    key_axes = len(shape) - len(counter.outputs[0].shape)
    positions = builder.call_many(_positions, shape=shape, key_axes=key_axes)
    return builder.copy(op, [*op.inputs[:2], *positions], op.origin)


def _random_bits(builder: Builder, op: Op) -> _Results:
    """Opens Threefry, which hashes each element's position, so that a piece draws its own bits."""
    (key,), bits = op.inputs, op.outputs[0]
    is_plain = len(op.outputs) == 1 and not op.params.get("order")
    shape = bits.shape[len(key.shape) :]  # Under `vmap` there is a key for each example.
    if not is_plain or str(key.dtype) != "key<fry>" or not 1 < math.prod(shape) < 1 << 32:
        return None

    def draw_one(words: Any) -> Any:
        return threefry_prng_impl.random_bits(words, op.params["bit_width"], shape)

    def draw(key: Any) -> Any:
        draw_all = draw_one
        for _ in key.shape:
            draw_all = jax.vmap(draw_all)
        with op.origin.context.manager:
            return draw_all(jax.random.key_data(key))

    opened = from_function(draw, [key.aval])
    if not any(inner.name == "iota_2x32_shape" for inner in opened.ops):
        return None  # `jax_threefry_partitionable` is off
    return builder.inline(_apply(opened, {"threefry2x32": _hash_of_positions}), [key], op.origin)


def _scan(builder: Builder, op: Op) -> _Results:
    if not op.regions:
        return None
    op = _with_broadcasts_inside(builder, _indexing_whole_stacks(builder, op))
    op = _with_counts_outside(builder, op)
    return builder.copy(op, op.inputs, op.origin)


def _with_broadcasts_inside(builder: Builder, op: Op) -> Op:
    """JAX moves a mask and its fill out of a scan at full size, where the body cannot see them."""
    (body,), count = op.regions, op.params["consts"]
    inner = Builder()
    consts: dict[Value, Value] = {}

    def inside(value: Value) -> Value:
        if isinstance(value, Const) and not value.shape:
            return value
        maker = builder.producer.get(value)
        is_scalar_cast = maker and maker.name == "convert_element_type" and not value.shape
        if maker and (maker.name == "broadcast_in_dim" or is_scalar_cast):
            return inner.copy(maker, [inside(maker.inputs[0])], op.origin)[0]
        return consts.setdefault(value, Value(value.aval))

    inner.replace(body.inputs[:count], list(map(inside, op.inputs[:count])))
    if not inner.ops:
        return op
    for each in body.ops:
        inner.keep(each)
    return replace(
        op,
        inputs=(*consts, *op.inputs[count:]),
        params={**op.params, "consts": len(consts)},
        regions=(inner.finish((*consts.values(), *body.inputs[count:]), body.outputs),),
    )


def _with_counts_outside(builder: Builder, op: Op) -> Op:
    """A tile could not slice a count that the scan's body makes."""
    (body,) = op.regions
    counts = [inner for inner in body.ops if inner.name == "iota"]
    outside = [builder.copy(inner, (), op.origin)[0] for inner in counts]
    inputs = (*(inner.outputs[0] for inner in counts), *body.inputs)
    body = Graph(inputs, tuple(inner for inner in body.ops if inner.name != "iota"), body.outputs)
    params = {**op.params, "consts": op.params["consts"] + len(counts)}
    return replace(op, inputs=(*outside, *op.inputs), params=params, regions=(body,))


def _indexing_whole_stacks(builder: Builder, op: Op) -> Op:
    """XLA would copy a stretch of stacked weights to scan over it, so the body indexes them."""
    (body,), first_x = op.regions, op.params["consts"] + op.params["carries"]
    stretches = {
        position: maker
        for position, value in enumerate(op.inputs[first_x:], first_x)
        if (maker := builder.producer.get(value)) is not None
        and maker.name == "slice"
        and maker.inputs[0].shape[1:] == value.shape[1:]
        and set(maker.params["strides"] or ()) <= {1}
    }
    if not stretches:
        return op
    trips = builder.call(lax.iota, dtype=np.int32, size=op.params["length"])
    inner, trip = Builder(), Value(builder.zeros((), np.int32).aval)
    inner.origin = op.origin
    stacks = [Value(maker.inputs[0].aval) for maker in stretches.values()]
    for stack, (position, maker) in zip(stacks, stretches.items(), strict=True):
        row = inner.call(_row, stack, trip, first=int(maker.params["start_indices"][0]))
        inner.replace([body.inputs[position]], [row])
    for each in body.ops:
        inner.keep(each)
    kept = [position for position in range(len(op.inputs)) if position not in stretches]
    return replace(
        op,
        inputs=(*(m.inputs[0] for m in stretches.values()), *(op.inputs[k] for k in kept), trips),
        params={**op.params, "consts": op.params["consts"] + len(stacks)},
        regions=(inner.finish((*stacks, *(body.inputs[k] for k in kept), trip), body.outputs),),
    )


def _row(stack: Any, trip: Any, *, first: int) -> Any:
    index = trip + np.int32(first)
    return lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)


_INDEXING_RULES: _Rules = {
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "mul": _times_one,
    "reduce_sum": sum_as_pick,
}

_JOINT_RULES: _Rules = {
    **dict.fromkeys(primitives.IDENTITIES, lambda _, op: op.inputs),
    **_INDEXING_RULES,
    "broadcast_in_dim": _broadcast,
    "device_put": _device_put,
    "iota": _iota,
    "random_bits": _random_bits,
    "scan": _scan,
    "select_n": _select,
    "split": as_slices,
    "stack": _stack,
    "unstack": as_slices,
}
