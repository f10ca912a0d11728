"""Reads and writes sliding windows with slices and pads, which XLA fuses and vectorises."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Each tap becomes a few ops, so a larger window would take long to compile.
MOST_TAPS = 49


class Slide(NamedTuple):
    """A window's travel along an axis. At step `i`, tap `t` is at `i*stride + t*dilation - low`."""

    axis: int
    length: int  # of the axis
    steps: int
    taps: int
    stride: int
    low: int
    dilation: int = 1

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation

    @property
    def high(self) -> int:
        """The padding after the axis; negative if the last step stops short of its end."""
        return (self.steps - 1) * self.stride + self.reach + 1 - self.low - self.length

    @property
    def blocks(self) -> int:
        """How many strides cover the axis."""
        return -(-self.length // self.stride)

    def transposed(self, stride: int) -> "Slide":
        """The same work seen from the other side, with the taps in reverse.

        This slide must have a stride of one, over positions that lie `stride` apart.
        """
        low = self.reach - self.low
        return self._replace(length=self.steps, steps=self.length, stride=int(stride), low=low)


Slides = tuple[Slide, ...]


def count_taps(slides: Slides) -> int:
    return math.prod(slide.taps for slide in slides)


def is_strided(slides: Slides) -> bool:
    return any(slide.stride > 1 for slide in slides)


def total(terms: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(lax.add, terms)


def pad_axes(
    array: jax.Array, widths: dict[int, tuple[int, int, int]], fill: float = 0
) -> jax.Array:
    config = [widths.get(axis, (0, 0, 0)) for axis in range(array.ndim)]
    return lax.pad(array, np.array(fill, array.dtype), config) if np.any(config) else array


def with_gaps(array: jax.Array, slides: Slides, gaps: Sequence[int]) -> tuple[jax.Array, Slides]:
    """Moves the positions of each axis `gaps` apart, with zeros between."""
    array = pad_axes(array, {s.axis: (0, 0, gap - 1) for s, gap in zip(slides, gaps, strict=True)})
    return array, tuple(slide._replace(length=array.shape[slide.axis]) for slide in slides)


def read_taps(array: jax.Array, slides: Slides, fill: float = 0) -> list[jax.Array]:
    """What each tap sees at every step, in row-major order of the taps."""
    return _taps_of(padded(array, slides, fill), slides)


def patches(image: jax.Array, slides: Slides) -> jax.Array:
    """Each step's window of a channels-last image, flattened as (taps..., channels)."""
    image = padded(image, slides)
    for slide in reversed(slides):
        if slide.stride == slide.taps and slide.dilation == 1:  # The windows lie side by side.
            before, after = image.shape[: slide.axis], image.shape[slide.axis + 1 : -1]
            image = image.reshape(*before, slide.steps, slide.taps, *after, -1)
            image = jnp.moveaxis(image, slide.axis + 1, -2)
            image = image.reshape(*image.shape[:-2], -1)
        else:
            image = lax.concatenate(_taps_of(image, (slide,)), image.ndim - 1)
    return image


def padded(array: jax.Array, slides: Slides, fill: float = 0) -> jax.Array:
    return pad_axes(array, {slide.axis: (slide.low, slide.high, 0) for slide in slides}, fill)


def _taps_of(array: jax.Array, slides: Slides) -> list[jax.Array]:
    runs = [[(0, size, 1)] for size in array.shape]
    for slide in slides:
        span = (slide.steps - 1) * slide.stride + 1
        starts = range(0, slide.reach + 1, slide.dilation)
        runs[slide.axis] = [(start, start + span, slide.stride) for start in starts]
    return [lax.slice(array, *zip(*tap, strict=True)) for tap in itertools.product(*runs)]


def overlap_add(written: Callable[[Sequence[range]], jax.Array], slides: Slides) -> jax.Array:
    """The transpose of reading windows: adds up, at each position, what the taps write there.

    `written` gives what a range of taps on each axis writes, with each tap axis after its axis of
    steps. The result is built as blocks of one stride, so no term is spread out over zeros.
    """
    terms = []
    for landings in itertools.product(*map(_landings, slides)):
        widths = {}
        for count, (slide, (taps, shift)) in enumerate(zip(slides, landings, strict=True)):
            first, last = (taps[k] * slide.dilation - slide.low for k in (0, -1))
            axis = slide.axis + count
            widths[axis] = shift, slide.blocks - slide.steps - shift, 0
            widths[axis + 1] = first % slide.stride, (-1 - last) % slide.stride, slide.dilation - 1
        terms.append(pad_axes(written([taps for taps, _ in landings]), widths))
    return join_blocks(total(terms), slides)


def join_blocks(array: jax.Array, slides: Slides) -> jax.Array:
    """Merges each axis of blocks with the axis of positions in a block, which follows it."""
    shape = list(array.shape)
    for slide in slides:
        shape[slide.axis] *= shape.pop(slide.axis + 1)
    crops = {slide.axis: (0, slide.length - shape[slide.axis], 0) for slide in slides}
    return pad_axes(array.reshape(shape), crops)


def can_overlap_add(slides: Slides) -> bool:
    """Whether there are few terms, each of which has a step that lands inside the result."""
    landings = [list(_landings(slide)) for slide in slides]
    return math.prod(map(len, landings)) <= MOST_TAPS and all(
        -slide.steps <= shift <= slide.blocks
        for slide, along in zip(slides, landings, strict=True)
        for _, shift in along
    )


def _landings(slide: Slide) -> Iterator[tuple[range, int]]:
    """The runs of taps that land in one block, and how many blocks that is from their step."""

    def shift_of(tap: int) -> int:
        return (tap * slide.dilation - slide.low) // slide.stride

    for shift, run in itertools.groupby(range(slide.taps), shift_of):
        taps = list(run)
        yield range(taps[0], taps[-1] + 1), shift


def with_tap_axes(array: jax.Array, slides: Slides, taps: Sequence[Sized]) -> jax.Array:
    """Repeats each step's value for its taps, in the order of axes that `overlap_add` takes."""
    shape = list(array.shape)
    added = tap_axes(slides)
    for axis, run in zip(added, taps, strict=True):
        shape.insert(axis, len(run))
    return lax.broadcast_in_dim(array, shape, [k for k in range(len(shape)) if k not in added])


def tap_axes(slides: Slides) -> list[int]:
    return [slide.axis + count + 1 for count, slide in enumerate(slides)]
