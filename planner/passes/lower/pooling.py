"""Pooling as elementwise work on the taps of its window.

XLA's CPU back end does not vectorise `reduce_window`, and turns max-pool's gradient into a scatter.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from ir.axes import other_axes
from ir.builder import Builder, rewrite
from ir.constants import uniform_value
from ir.graph import Graph, Op, Value
from planner.passes.lower import sliding
from planner.passes.lower.sliding import Slide, Slides
from planner.passes.lower.transposes import Order, Transposes, reorder

# For each reduction: how it combines two taps, and what it pads with.
_REDUCTIONS = {
    "reduce_window_max": (lax.max, -math.inf),
    "reduce_window_min": (lax.min, math.inf),
    "reduce_window_sum": (lax.add, 0.0),
}
_NO_TAP = -1


def lower_pooling(graph: Graph, transposes: Transposes) -> Graph:
    return rewrite(graph, _Pooling(transposes).lower)


class _Pool(NamedTuple):
    order: Order  # puts the channels last
    slides: Slides  # on the axes in that order


class _Choice(NamedTuple):
    """The tap that each window's gradient goes to, in the pool's order of axes."""

    tap: Value
    is_positive: Value  # whether what that tap holds is
    positive_tap: Value  # no tap where it is not


class _Routed(NamedTuple):
    """What a max-pool's gradient was made from."""

    pool: _Pool
    cotangent: Value
    choice: _Choice
    image: Value


class _Pooling:
    def __init__(self, transposes: Transposes) -> None:
        self._transposes = transposes
        self._choices: dict[tuple[Value, _Pool, bool], _Choice] = {}
        self._routed: dict[Value, _Routed] = {}
        self._rectified: dict[Value, _Routed] = {}

    def lower(self, builder: Builder, op: Op) -> Sequence[Value] | None:
        if op.name in _REDUCTIONS:
            result = self._reduce(builder, op)
        elif op.name == "select_and_scatter_add":
            result = self._route(builder, op)
        elif op.name == "select_n" and op.inputs[-1] in self._routed:
            result = self._route_through_relu(builder, op)
        elif op.name == "reduce_sum" and op.inputs[0] in self._rectified:
            result = self._sum_routed(builder, op)
        else:
            return None
        return None if result is None else [result]

    def _reduce(self, builder: Builder, op: Op) -> Value | None:
        (image,) = op.inputs
        pool = _pool_of(op, image, op.outputs[0])
        is_sum = op.name == "reduce_window_sum"
        if pool is None or (is_sum and image.is_low_precision):
            return None
        if is_sum and (spread := _as_spread(builder, image, pool)):
            image, slides = spread
            result = builder.call(_spread, reorder(builder, image, pool.order), slides=slides)
            return self._transposes.restore(builder, result, pool.order)
        if not is_sum:
            # Chosen here, a byte for each window is all that the backward pass needs.
            self._choose(builder, image, pool, op.name == "reduce_window_max")
        ordered = reorder(builder, image, pool.order)
        result = builder.call(_combine, ordered, slides=pool.slides, reduction=op.name)
        return self._transposes.restore(builder, result, pool.order)

    def _choose(self, builder: Builder, image: Value, pool: _Pool, largest: bool) -> _Choice:
        key = image, pool, largest
        if key not in self._choices:
            ordered = reorder(builder, image, pool.order)
            chosen = builder.call_many(_choose, ordered, slides=pool.slides, largest=largest)
            self._choices[key] = _Choice(*chosen)
        return self._choices[key]

    def _route(self, builder: Builder, op: Op) -> Value | None:
        cotangent, image = op.inputs
        pool, test = _pool_of(op, image, cotangent), op.params["select_prim"].name
        if pool is None or test not in ("ge", "le"):
            return None
        choice = self._choose(builder, image, pool, test == "ge")
        routed = _Routed(pool, reorder(builder, cotangent, pool.order), choice, image)
        result = self._unpool(builder, routed, choice.tap)
        if test == "ge":  # A min-pool's padding is positive, and would pass for a live tap.
            self._routed[result] = routed
        return result

    def _route_through_relu(self, builder: Builder, op: Op) -> Value | None:
        """A ReLU before the pool needs no mask: it passes a gradient to a positive tap."""
        routed = self._routed[op.inputs[-1]]
        rectified = _against_zero(builder, routed.image, "max")
        if rectified is None or rectified is not _against_zero(builder, op.inputs[0], "gt"):
            return None
        if uniform_value(op.inputs[1], builder.producer) != 0:
            return None
        result = self._unpool(builder, routed, routed.choice.positive_tap)
        self._rectified[result] = routed
        return result

    def _sum_routed(self, builder: Builder, op: Op) -> Value | None:
        """A sum over all positions, such as a bias's gradient, need not know which tap won."""
        pool, cotangent, choice, _ = self._rectified[op.inputs[0]]
        if any(pool.order[slide.axis] not in op.params["axes"] for slide in pool.slides):
            return None
        passed = builder.call(_where, choice.is_positive, cotangent)
        return builder.copy(op, [self._transposes.restore(builder, passed, pool.order)], op.origin)[
            0
        ]

    def _unpool(self, builder: Builder, routed: _Routed, tap: Value) -> Value:
        result = builder.call(_unpool, routed.cotangent, tap, slides=routed.pool.slides)
        return self._transposes.restore(builder, result, routed.pool.order)


def _pool_of(op: Op, image: Value, pooled: Value) -> _Pool | None:
    rank, params = len(image.shape), op.params
    is_float = jnp.issubdtype(image.dtype, jnp.floating) and image.dtype.itemsize > 1
    is_dilated = any(step != 1 for step in params.get("base_dilation", ()))
    if not is_float or is_dilated or not image.size or not pooled.size:
        return None
    dilations = params.get("window_dilation", (1,) * rank)
    along = zip(
        image.shape,
        pooled.shape,
        params["window_dimensions"],
        params["window_strides"],
        (low for low, _ in params["padding"]),
        dilations,
        strict=True,
    )
    slides = [Slide(axis, *map(int, sizes)) for axis, sizes in enumerate(along)]
    slides = [s for s in slides if (s.taps, s.stride, s.low, s.high) != (1, 1, 0, 0)]
    if not slides or sliding.count_taps(tuple(slides)) > sliding.MOST_TAPS:
        return None
    channels = other_axes(rank, [0], (slide.axis for slide in slides))[-1:]
    order = (*other_axes(rank, channels), *channels)
    return _Pool(order, tuple(slide._replace(axis=order.index(slide.axis)) for slide in slides))


def _as_spread(builder: Builder, image: Value, pool: _Pool) -> tuple[Value, Slides] | None:
    """JAX writes a strided sum's gradient as a sum over the cotangent with zeros put between."""
    pad = builder.producer.get(image)
    if pad is None or pad.name != "pad" or uniform_value(pad.inputs[1], builder.producer) != 0:
        return None
    source, slides = pad.inputs[0], []
    widths = {pool.order.index(k): w for k, w in enumerate(pad.params["padding_config"]) if any(w)}
    for slide in pool.slides:
        low, high, gap = map(int, widths.pop(slide.axis, (0, 0, 0)))
        if slide.stride != 1 or min(low, high) < 0:
            return None
        length = source.shape[pool.order[slide.axis]]
        slides.append(slide._replace(length=length, low=slide.low + low).transposed(gap + 1))
    writes = tuple(slides)
    if widths or not source.size or not sliding.is_strided(writes):
        return None
    return (source, writes) if sliding.can_overlap_add(writes) else None


def _against_zero(builder: Builder, value: Value, name: str) -> Value | None:
    """The `x` of a value that is `name(x, 0)`."""
    op = builder.producer.get(value)
    if op is None or op.name != name or uniform_value(op.inputs[1], builder.producer) != 0:
        return None
    return op.inputs[0]


def _combine(image: jax.Array, *, slides: Slides, reduction: str) -> Any:
    combine, fill = _REDUCTIONS[reduction]
    return functools.reduce(combine, sliding.read_taps(image, slides, fill))


def _choose(image: jax.Array, *, slides: Slides, largest: bool) -> tuple[jax.Array, ...]:
    """As in XLA, padding competes, the first of equals stays, and a NaN on either side moves on."""
    holds, fill = (lax.ge, -math.inf) if largest else (lax.le, math.inf)
    best, *others = sliding.read_taps(image, slides, fill)
    tap = lax.full_like(best, 0, np.int8)
    for number, other in enumerate(others, start=1):
        stays = holds(best, other)
        best = lax.select(stays, best, other)
        tap = lax.select(stays, tap, lax.full_like(tap, number))
    is_positive = best > 0
    return tap, is_positive, lax.select(is_positive, tap, lax.full_like(tap, _NO_TAP))


def _where(passes: jax.Array, cotangent: jax.Array) -> jax.Array:
    return lax.select(passes, cotangent, lax.full_like(cotangent, 0))


def _unpool(cotangent: jax.Array, tap: jax.Array, *, slides: Slides) -> jax.Array:
    """Each block of one stride looks at the windows that cover it.

    `overlap_add` would pad each term. XLA then fuses the choice of taps into all of them, behind
    branches that it cannot vectorise.
    """
    covers, offsets = zip(*map(_covering, slides), strict=True)
    wide = cotangent.astype(np.float32) if cotangent.dtype.itemsize < 4 else cotangent
    windows = sliding.read_taps(tap, covers, _NO_TAP), sliding.read_taps(wide, covers)
    terms = []
    for chosen, passed, taps in zip(*windows, itertools.product(*offsets), strict=True):
        chosen, passed = (sliding.with_tap_axes(each, slides, taps) for each in (chosen, passed))
        own = lax.broadcast_in_dim(_numbers(slides, taps), chosen.shape, sliding.tap_axes(slides))
        terms.append(_where(chosen == own, passed))
    return sliding.join_blocks(sliding.total(terms), slides).astype(cotangent.dtype)


def _covering(slide: Slide) -> tuple[Slide, list[range]]:
    """The slide of blocks over windows, and the taps of each window that would lie on a block."""
    before, after = (slide.reach - slide.low) // slide.stride, -(-slide.low // slide.stride)
    starts = [slide.low + shift * slide.stride for shift in range(before, -after - 1, -1)]
    cover = Slide(slide.axis, slide.steps, slide.blocks, len(starts), stride=1, low=before)
    return cover, [range(start, start + slide.stride) for start in starts]


def _numbers(slides: Slides, taps: Sequence[range]) -> NDArray[np.int8]:
    """The row-major numbers of taps. Those outside the window get one that is never chosen."""
    sizes, grid = [slide.taps for slide in slides], np.meshgrid(*taps, indexing="ij")
    exists = np.all([(at >= 0) & (at < size) for at, size in zip(grid, sizes, strict=True)], axis=0)
    numbers = np.ravel_multi_index(grid, sizes, mode="clip")
    return np.where(exists, numbers, _NO_TAP - 1).astype(np.int8)


def _spread(cotangent: jax.Array, *, slides: Slides) -> jax.Array:
    return sliding.overlap_add(functools.partial(sliding.with_tap_axes, cotangent, slides), slides)
