"""Rewrites convolutions and pooling into the forms that XLA's CPU back end runs fast.

XLA has fast kernels only for channels-last forward convolutions. It transposes the others into that
form outside loops, and runs them element by element inside one.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ir.builder import Builder, rewrite
from ir.dead_code import remove_dead_code
from ir.graph import Graph, Op, Phase, Value
from planner.passes.lower import convolution_forms as forms
from planner.passes.lower import sliding
from planner.passes.lower.convolution_forms import Convolution
from planner.passes.lower.pooling import lower_pooling
from planner.passes.lower.sliding import Slide
from planner.passes.lower.transposes import Order, Transposes, inverse, reorder
from planner.passes.lower.upsampling import convolve_like, fold_upsampling, is_kernel_gradient
from planner.target import Target


def lower_convolutions(graph: Graph, target: Target) -> Graph:
    if not any("window_strides" in op.params for op in graph.walk()):
        return graph
    transposes = Transposes()
    graph = lower_pooling(fold_upsampling(graph), transposes)
    graph = rewrite(remove_dead_code(graph), functools.partial(_lower, transposes=transposes))
    return remove_dead_code(transposes.sink(graph))


def runs_well_in_loop(op: Op) -> bool:
    if op.name != "conv_general_dilated":
        return True
    fast_layout = forms.channels_last(len(op.inputs[0].shape))
    return bool(
        op.params["dimension_numbers"] == fast_layout and op.params["batch_group_count"] == 1
    )


def _lower(builder: Builder, op: Op, transposes: Transposes) -> Sequence[Value] | None:
    if op.name != "conv_general_dilated" or not 3 <= len(op.outputs[0].shape) <= 5:
        return None
    values = (*op.inputs, *op.outputs)
    if not all(value.size and jnp.issubdtype(value.dtype, jnp.floating) for value in values):
        return None
    # Below float32, a forward product keeps XLA's own order of summation.
    keeps_sums = op.origin.phase is not Phase.BACKWARD and any(v.is_low_precision for v in values)
    if is_kernel_gradient(op):
        gradient = None if keeps_sums else _kernel_gradient(builder, op)
        return None if gradient is None else [builder.convert(gradient, op.outputs[0].dtype)]
    image_spec, _, result_spec = op.params["dimension_numbers"]
    image = reorder(builder, op.inputs[0], _channels_last(image_spec))
    result = (_reordered if keeps_sums else _respelled)(builder, op, image)
    result = builder.convert(result, op.outputs[0].dtype)
    return [transposes.restore(builder, result, _channels_last(result_spec))]


def _channels_last(spec: Sequence[int]) -> Order:
    return (spec[0], *spec[2:], spec[1])


def _outputs_last(spec: Sequence[int]) -> Order:
    return (*spec[2:], spec[1], spec[0])


def _widened(builder: Builder, op: Op, value: Value) -> Value:
    dtypes = (np.float32, value.dtype, op.outputs[0].dtype)
    return builder.convert(value, np.dtype(max(dtypes, key=lambda dtype: np.dtype(dtype).itemsize)))


def _reordered(builder: Builder, op: Op, image: Value) -> Value:
    kernel = reorder(builder, op.inputs[1], _outputs_last(op.params["dimension_numbers"][1]))
    return convolve_like(
        builder, op, image, kernel, dimension_numbers=forms.channels_last(len(image.shape))
    )


def _respelled(builder: Builder, op: Op, image: Value) -> Value:
    """A convolution with the batch on both sides: a forward one, or an image's gradient."""
    _, kernel_spec, result_spec = op.params["dimension_numbers"]
    kernel, groups = op.inputs[1], op.params["feature_group_count"]
    image = _widened(builder, op, image)
    steps = [op.outputs[0].shape[axis] for axis in result_spec[2:]]
    taps = [kernel.shape[axis] for axis in kernel_spec[2:]]
    slides = _slides(op, image, steps, taps, op.params["window_strides"], op.params["rhs_dilation"])
    conv = Convolution(slides, groups, op.params["precision"])

    kernel, is_flipped = _unflipped(builder, kernel, kernel_spec[2:])
    kernel = _widened(builder, op, reorder(builder, kernel, _outputs_last(kernel_spec)))
    options = {"gaps": op.params["lhs_dilation"], "is_flipped": is_flipped}
    return builder.call(_convolve, image, kernel, conv=conv, **options)


def _unflipped(builder: Builder, kernel: Value, space: Sequence[int]) -> tuple[Value, bool]:
    maker = builder.producer.get(kernel)
    if maker is None or maker.name != "rev" or set(maker.params["dimensions"]) != set(space):
        return kernel, False
    return maker.inputs[0], True


def _convolve(
    image: jax.Array,
    kernel: jax.Array,
    *,
    conv: Convolution,
    gaps: Sequence[int],
    is_flipped: bool,
) -> Any:
    space = range(len(gaps))
    if not sliding.is_strided(conv.slides) and (is_flipped or max(gaps) > 1):
        kernel = forms.swap_channels(kernel if is_flipped else lax.rev(kernel, space), conv.groups)
        slides = tuple(slide.transposed(gap) for slide, gap in zip(conv.slides, gaps, strict=True))
        return forms.spread(image, kernel, conv._replace(slides=slides))
    image, slides = sliding.with_gaps(image, conv.slides, gaps)
    kernel = lax.rev(kernel, space) if is_flipped else kernel
    return forms.correlate(image, kernel, conv._replace(slides=slides))


def _kernel_gradient(builder: Builder, op: Op) -> Value | None:
    """JAX slides the cotangent over the image, so strides and dilations have changed places."""
    image_spec, cotangent_spec, result_spec = op.params["dimension_numbers"]
    taps = [op.outputs[0].shape[axis] for axis in result_spec[2:]]
    steps = [op.inputs[1].shape[axis] for axis in cotangent_spec[2:]]
    groups = op.params["batch_group_count"]
    if op.params["feature_group_count"] > 1 or (groups > 1 and np.prod(taps) > sliding.MOST_TAPS):
        return None
    image, cotangent = (
        _widened(builder, op, reorder(builder, value, (spec[1], *spec[2:], spec[0])))
        for value, spec in zip(op.inputs, (image_spec, cotangent_spec), strict=True)
    )
    slides = _slides(op, image, steps, taps, op.params["rhs_dilation"], op.params["window_strides"])
    conv = Convolution(slides, groups, op.params["precision"])
    result = builder.call(_gradient, image, cotangent, conv=conv, gaps=op.params["lhs_dilation"])
    return reorder(builder, result, inverse((*result_spec[2:], *result_spec[:2])))


def _gradient(
    image: jax.Array, cotangent: jax.Array, *, conv: Convolution, gaps: Sequence[int]
) -> Any:
    if max(gaps) > 1 and not sliding.is_strided(conv.slides):
        # The image of a transposed convolution is the cotangent of a strided one. The zeros
        # fall on the other operand, so an image that is not finite at its edge spoils more taps.
        slides = tuple(slide.transposed(gap) for slide, gap in zip(conv.slides, gaps, strict=True))
        gradient = forms.kernel_gradient(cotangent, image, conv._replace(slides=slides))
        return forms.turned(gradient, conv.groups)
    image, slides = sliding.with_gaps(image, conv.slides, gaps)
    return forms.kernel_gradient(image, cotangent, conv._replace(slides=slides))


def _slides(
    op: Op,
    image: Value,
    steps: Sequence[int],
    taps: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> sliding.Slides:
    lows = (low for low, _ in op.params["padding"])
    along = zip(image.shape[1:-1], steps, taps, strides, lows, dilations, strict=True)
    return tuple(Slide(axis, *map(int, sizes)) for axis, sizes in enumerate(along, start=1))
