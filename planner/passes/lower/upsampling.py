"""Folds nearest-neighbour upsampling into the convolution that follows it, and into its gradients.

Repeating each position `n` times is putting zeros between positions, then summing windows of `n`.
Those sums can be taken over the kernel instead, so the upsampled image never exists.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from ir.axes import other_axes
from ir.builder import Builder, rewrite
from ir.graph import Graph, Op, Shape, Value
from planner.passes.lower import sliding
from planner.passes.lower.sliding import Slide

_Factors = dict[int, int]  # by axis


def fold_upsampling(graph: Graph) -> Graph:
    return rewrite(graph, functools.partial(_fold, shared=_shared_values(graph)))


def is_kernel_gradient(op: Op) -> bool:
    """Whether a convolution sums over its image's major axis, which is the model's batch."""
    return bool(op.params["batch_group_count"] > 1 or op.params["dimension_numbers"][0][1] == 0)


def _shared_values(graph: Graph) -> set[Value]:
    """The values that would still be needed if one of their readers were rewritten."""
    shared = {value for value, readers in graph.consumers().items() if len(readers) > 1}
    inner = (_shared_values(region) for op in graph.ops for region in op.regions)
    return shared.union(graph.outputs, *inner)


def _fold(builder: Builder, op: Op, shared: set[Value]) -> Sequence[Value] | None:
    result = None
    if op.name == "conv_general_dilated":
        result = _fold_repeats(builder, op)
    elif op.name == "reduce_sum":
        result = _fold_sums(builder, op, shared)
    if result is not None and op.outputs[0] in shared:
        shared.add(result)
    return None if result is None else [result]


def _fold_repeats(builder: Builder, op: Op) -> Value | None:
    image, kernel = op.inputs
    factors: _Factors = {}
    while (repeat := _as_repeat(builder, image)) and _can_fold(op, repeat[1], side=0):
        image = repeat[0]
        factors |= {axis: count * factors.get(axis, 1) for axis, count in repeat[1].items()}
    if not factors:
        return None
    image_axes, kernel_axes, result_axes = (spec[2:] for spec in op.params["dimension_numbers"])
    counts = tuple(factors.get(axis, 1) for axis in image_axes)
    pairs = zip(op.params["padding"], counts, strict=True)
    padding = tuple((low + count - 1, high + count - 1) for (low, high), count in pairs)
    if not is_kernel_gradient(op):
        kernel = builder.call(_widen, kernel, axes=kernel_axes, counts=counts)
        return convolve_like(builder, op, image, kernel, lhs_dilation=counts, padding=padding)
    wide = convolve_like(builder, op, image, kernel, lhs_dilation=counts, padding=padding)
    return builder.call(_sum_windows, wide, axes=result_axes, counts=counts)


def _fold_sums(builder: Builder, op: Op, shared: set[Value]) -> Value | None:
    """Upsampling's gradient sums blocks of positions: a stride on the convolution before it."""
    reshape = builder.producer.get(op.inputs[0])
    if reshape is None or reshape.name != "reshape" or reshape.params["dimensions"] is not None:
        return None
    conv = builder.producer.get(reshape.inputs[0])
    if conv is None or conv.name != "conv_general_dilated" or is_kernel_gradient(conv):
        return None
    factors = _merged_factors(op.inputs[0].shape, op.params["axes"], conv.outputs[0].shape)
    if not factors or not _can_fold(conv, factors, side=2):
        return None
    if not shared.isdisjoint((*op.inputs, *conv.outputs)):
        return None
    _, kernel_axes, result_axes = (spec[2:] for spec in conv.params["dimension_numbers"])
    counts = tuple(factors.get(axis, 1) for axis in result_axes)
    builder.origin = conv.origin
    kernel = builder.call(_widen, conv.inputs[1], axes=kernel_axes, counts=counts)
    strides = tuple(a * b for a, b in zip(conv.params["window_strides"], counts, strict=True))
    return convolve_like(builder, conv, conv.inputs[0], kernel, window_strides=strides)


def _can_fold(conv: Op, factors: _Factors, side: int) -> bool:
    """`side` is the place in the dimension numbers of the value whose axes are repeated."""
    params, space = conv.params, conv.params["dimension_numbers"][side][2:]
    values = (*conv.inputs, *conv.outputs)
    if not all(v.is_inexact and not v.is_low_precision and v.size for v in values):
        return False
    steps = ("window_strides", "rhs_dilation", "lhs_dilation")
    is_plain = [all(params[key][k] == 1 for key in steps) for k in range(len(space))]
    has_other_steps = side == 0 and not all(is_plain)
    return not has_other_steps and all(a in space and is_plain[space.index(a)] for a in factors)


def _as_repeat(builder: Builder, value: Value) -> tuple[Value, _Factors] | None:
    """The source of a value that was broadcast along new axes, each merged into the one before."""
    reshape = builder.producer.get(value)
    if reshape is None or reshape.name != "reshape" or reshape.params["dimensions"] is not None:
        return None
    source = split = reshape.inputs[0]
    kept: Sequence[int] = range(len(split.shape))
    while (op := builder.producer.get(source)) is not None and op.name == "broadcast_in_dim":
        source, kept = op.inputs[0], [kept[axis] for axis in op.params["broadcast_dimensions"]]
        if len(kept) == len(value.shape):
            break
    if list(kept) != sorted(kept) or source.shape != tuple(split.shape[axis] for axis in kept):
        return None
    factors = _merged_factors(split.shape, other_axes(len(split.shape), kept), value.shape)
    return (source, factors) if factors else None


def _merged_factors(split: Shape, minor_axes: Sequence[int], merged: Shape) -> _Factors | None:
    """The sizes of the minor axes, if merging each into the axis before it gives `merged`."""
    sizes: list[int] = []
    factors: _Factors = {}
    for axis, size in enumerate(split):
        if axis not in minor_axes:
            sizes.append(size)
        elif not sizes:
            return None
        elif size > 1:
            sizes[-1] *= size
            factors[len(sizes) - 1] = size * factors.get(len(sizes) - 1, 1)
    return factors if tuple(sizes) == merged else None


def convolve_like(builder: Builder, op: Op, image: Value, kernel: Value, **changed: Any) -> Value:
    """Adds a convolution like `op`, on other operands and with some parameters changed."""
    options = {key: value for key, value in op.params.items() if key != "out_sharding"} | changed
    return builder.call(lax.conv_general_dilated, image, kernel, **options)


def _widen(kernel: jax.Array, *, axes: Sequence[int], counts: Sequence[int]) -> jax.Array:
    widths = {axis: (count - 1, count - 1, 0) for axis, count in zip(axes, counts, strict=True)}
    return _sum_windows(sliding.pad_axes(kernel, widths), axes=axes, counts=counts)


def _sum_windows(array: jax.Array, *, axes: Sequence[int], counts: Sequence[int]) -> jax.Array:
    for axis, count in zip(axes, counts, strict=True):
        length = array.shape[axis]
        slide = Slide(axis, length, steps=length - count + 1, taps=count, stride=1, low=0)
        array = sliding.total(sliding.read_taps(array, (slide,)))
    return array
