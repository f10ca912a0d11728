"""Spellings of a convolution and its two gradients, and the sizes at which each is fastest.

Images are (batch, *space, channels) and kernels (*taps, inputs, outputs). The batch stays the major
axis throughout, so that `tile` can follow it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from planner.passes.lower import sliding
from planner.passes.lower.sliding import Slides

_THIN_CHANNELS = 8  # Fewer fill less than half a vector register.
_MOST_SLOW_CHANNELS = 16  # XLA keeps its fastest kernels for convolutions with more.
_DEEP_CHANNELS = 256  # From here a product outweighs copying each position once for every tap.
_FEW_TAPS = 9  # XLA does not vectorise a sum of many more shifted terms.
_FEW_COPIES = 4  # of each position, in the patches of a strided window
_SHORT_ROW = 10  # XLA multiplies a row of positions at a time, and reads the whole kernel for each.


class Convolution(NamedTuple):
    slides: Slides
    groups: int
    precision: Any


def channels_last(rank: int) -> lax.ConvDimensionNumbers:
    image = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(image, (rank - 1, rank - 2, *range(rank - 2)), image)


def correlate(image: jax.Array, kernel: jax.Array, conv: Convolution) -> jax.Array:
    """Each step reads its window."""
    inputs, outputs = kernel.shape[-2:]
    has_few_taps = sliding.count_taps(conv.slides) <= sliding.MOST_TAPS
    if conv.groups > 1 and inputs == 1 and has_few_taps:
        return _correlate_depthwise(image, kernel, conv)
    if conv.groups == 1 and _is_thin(outputs, inputs) and not sliding.is_strided(conv.slides):
        writes = tuple(slide.transposed(1) for slide in conv.slides)
        if _overlap_add_pays(writes):
            return _spread_products(image, turned(kernel, 1), conv._replace(slides=writes))
    is_short = conv.slides[-1].steps < _SHORT_ROW and inputs >= _DEEP_CHANNELS
    # Given a kernel larger than the image, XLA swaps the two and loses its fast path.
    is_tiny = math.prod(image.shape[1:-1]) < sliding.count_taps(conv.slides)
    if conv.groups == 1 and has_few_taps and (is_short or is_tiny or _is_thin(inputs, outputs)):
        rows = sliding.patches(image, conv.slides)
        return _multiply(rows, rows.ndim - 1, _as_matrix(kernel), 0, conv)
    return _native(image, kernel, conv)


def spread(image: jax.Array, kernel: jax.Array, conv: Convolution) -> jax.Array:
    """Each step writes its window: the transpose of `correlate` with the same kernel."""
    slides = conv.slides
    inputs, outputs = kernel.shape[-2:]
    if _overlap_add_pays(slides):
        if conv.groups > 1 and inputs == 1 and outputs == conv.groups:
            return _spread_depthwise(image, kernel, conv)
        is_deep, is_thin = outputs >= _DEEP_CHANNELS, _is_thin(inputs, outputs)
        if conv.groups == 1 and (sliding.is_strided(slides) or is_deep or is_thin):
            return _spread_products(image, kernel, conv)
    reads = tuple(slide.transposed(1) for slide in slides)
    image, slides = sliding.with_gaps(image, reads, [slide.stride for slide in slides])
    return correlate(image, turned(kernel, conv.groups), conv._replace(slides=slides))


def turned(kernel: jax.Array, groups: int) -> jax.Array:
    """The kernel of the transposed convolution."""
    return lax.rev(swap_channels(kernel, groups), range(kernel.ndim - 2))


def swap_channels(kernel: jax.Array, groups: int) -> jax.Array:
    if groups == 1:
        return kernel.swapaxes(-1, -2)
    *taps, inputs, outputs = kernel.shape
    by_group = kernel.reshape(*taps, inputs, groups, -1)
    return by_group.swapaxes(-1, -3).reshape(*taps, outputs // groups, -1)


def kernel_gradient(image: jax.Array, cotangent: jax.Array, conv: Convolution) -> jax.Array:
    """The transpose of `correlate` on the same image."""
    inputs = image.shape[-1] // conv.groups
    shape = (*(slide.taps for slide in conv.slides), inputs, cotangent.shape[-1])
    if conv.groups == 1:
        if not _patches_pay(conv.slides, inputs, shape[-1]):
            return _kernel_gradient_native(image, cotangent, conv)
        rows = sliding.patches(image, conv.slides)
        return _multiply(_as_matrix(rows), 0, _as_matrix(cotangent), 0, conv).reshape(shape)
    if inputs == 1:
        return _kernel_gradient_depthwise(image, cotangent, conv).reshape(shape)
    positions = tuple(range(image.ndim - 1))
    rows = sliding.patches(image, conv.slides)
    rows = rows.reshape(*rows.shape[:-1], -1, conv.groups, inputs)
    cotangent = cotangent.reshape(*cotangent.shape[:-1], conv.groups, -1)
    axes = (positions, positions), ((rows.ndim - 2,), (cotangent.ndim - 2,))
    by_group = lax.dot_general(rows, cotangent, axes, conv.precision)
    return by_group.transpose(1, 2, 0, 3).reshape(shape)


def _is_thin(few_channels: int, more_channels: int) -> bool:
    return few_channels < _THIN_CHANNELS and few_channels <= more_channels <= _MOST_SLOW_CHANNELS


def _overlap_add_pays(slides: Slides) -> bool:
    is_worthwhile = sliding.is_strided(slides) or sliding.count_taps(slides) <= _FEW_TAPS
    return is_worthwhile and sliding.can_overlap_add(slides)


def _patches_pay(slides: Slides, inputs: int, outputs: int) -> bool:
    copies = math.prod(slide.taps / slide.stride for slide in slides)
    is_worth_copies = outputs >= _DEEP_CHANNELS or inputs < _THIN_CHANNELS
    is_small = sliding.count_taps(slides) <= sliding.MOST_TAPS
    return copies <= 1 or (is_small and (copies <= _FEW_COPIES or is_worth_copies))


def _kernel_gradient_native(image: jax.Array, cotangent: jax.Array, conv: Convolution) -> jax.Array:
    """The cotangent slides over the image, with the examples as channels."""
    slides = tuple(
        slide._replace(
            steps=slide.taps, taps=slide.steps, stride=slide.dilation, dilation=slide.stride
        )
        for slide in conv.slides
    )
    image, cotangent = image.swapaxes(0, -1), jnp.moveaxis(cotangent, 0, -2)
    return jnp.moveaxis(_native(image, cotangent, conv._replace(slides=slides)), 0, -2)


def _as_matrix(array: jax.Array) -> jax.Array:
    """XLA folds the transpose of a matrix into a product, but copies an array with more axes."""
    return array.reshape(-1, array.shape[-1])


def _multiply(
    left: jax.Array, left_axis: int, right: jax.Array, right_axis: int, conv: Convolution
) -> jax.Array:
    return lax.dot_general(left, right, (((left_axis,), (right_axis,)), ((), ())), conv.precision)


def _native(image: jax.Array, kernel: jax.Array, conv: Convolution) -> jax.Array:
    slides = conv.slides
    if len(slides) == 1:  # Only two dimensions have the fastest kernels.
        flat = sliding.Slide(axis=1, length=1, steps=1, taps=1, stride=1, low=0)
        conv = conv._replace(slides=(flat, slides[0]._replace(axis=2)))
        return _native(image[:, None], kernel[None], conv).squeeze(1)
    padding = [(slide.low, max(slide.high, 0)) for slide in slides]
    if any(slide.low < 0 or slide.high <= -slide.stride for slide in slides):
        # Under JAX 0.10 a convolution with negative padding can return garbage.
        image, padding = sliding.padded(image, slides), [(0, 0)] * len(slides)
    return lax.conv_general_dilated(
        image,
        kernel,
        [slide.stride for slide in slides],
        padding,
        rhs_dilation=[slide.dilation for slide in slides],
        dimension_numbers=channels_last(image.ndim),
        feature_group_count=conv.groups,
        precision=conv.precision,
    )


def _repeat_channels(image: jax.Array, channels: int) -> jax.Array:
    count = channels // image.shape[-1]
    return image if count == 1 else jnp.repeat(image, count, axis=-1)


def _correlate_depthwise(image: jax.Array, kernel: jax.Array, conv: Convolution) -> jax.Array:
    channels = kernel.shape[-1]
    taps = sliding.read_taps(_repeat_channels(image, channels), conv.slides)
    weights = kernel.reshape(-1, *[1] * (image.ndim - 2), channels)
    return sliding.total([tap * lax.slice_in_dim(weights, k, k + 1) for k, tap in enumerate(taps)])


def _kernel_gradient_depthwise(
    image: jax.Array, cotangent: jax.Array, conv: Convolution
) -> jax.Array:
    """XLA fuses the taps into one reduction of many operands; separate sums would store each."""
    taps = sliding.read_taps(_repeat_channels(image, cotangent.shape[-1]), conv.slides)
    zeros = [np.zeros((), image.dtype)] * len(taps)
    sums = lax.reduce([tap * cotangent for tap in taps], zeros, _add_each, dimensions=[1])
    return jnp.stack(sums, axis=-2).sum(axis=range(image.ndim - 2))


def _add_each(left: list[jax.Array], right: list[jax.Array]) -> list[jax.Array]:
    return list(map(lax.add, left, right))


def _cut_taps(array: jax.Array, first_axis: int, taps: Sequence[range]) -> jax.Array:
    starts, stops = np.zeros(array.ndim, int), np.array(array.shape)
    for axis, run in enumerate(taps, start=first_axis):
        starts[axis], stops[axis] = run.start, run.stop
    return lax.slice(array, starts.tolist(), stops.tolist())


def _spread_depthwise(image: jax.Array, kernel: jax.Array, conv: Convolution) -> jax.Array:
    def written(taps: Sequence[range]) -> jax.Array:
        repeated = sliding.with_tap_axes(image, conv.slides, taps)
        axes = [*sliding.tap_axes(conv.slides), repeated.ndim - 1]
        weights = _cut_taps(kernel, 0, taps).squeeze(-2)
        return repeated * lax.broadcast_in_dim(weights, repeated.shape, axes)

    return sliding.overlap_add(written, conv.slides)


def _spread_products(image: jax.Array, kernel: jax.Array, conv: Convolution) -> jax.Array:
    """One matmul for all taps, which multiplies no zeros and reads the kernel as it is stored."""
    products = _multiply(image, image.ndim - 1, _as_matrix(kernel), 1, conv)
    products = products.reshape(*image.shape[:-1], *kernel.shape[:-1])
    rank = len(conv.slides)
    order = [0, *(k for axis in range(1, rank + 1) for k in (axis, axis + rank)), 2 * rank + 1]
    return sliding.overlap_add(
        lambda taps: _cut_taps(products, rank + 1, taps).transpose(order), conv.slides
    )
