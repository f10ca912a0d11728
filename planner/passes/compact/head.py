"""Runs a loss head only on the rows that have a label, a tile of them at a time."""

import functools
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ir import primitives
from ir.axes import SUM
from ir.builder import Builder
from ir.cuts import Cut, Linker
from ir.graph import Graph, Op, Value
from ir.regions import write_while
from planner import cost
from planner.passes.compact.isolated import Isolated
from planner.passes.compact.live_rows import any_by, write_gates
from planner.passes.compact.positions import Layout, Place, Track
from planner.passes.compact.sources import Source, Sources
from planner.passes.compact.zeros import ReadsDeadRowsError, Weight, Zeros
from planner.passes.loop_bodies import Body, find_bodies
from planner.passes.loop_writer import drive_loops, write_loops, write_tile
from planner.passes.loops import Loop, cut_rule, form_loops, tile_sizes
from planner.passes.tile_regions import regions
from planner.target import Target

_MOST_HEADS_TRIED = 2


def compact_heads(graph: Graph, inputs: Sequence[Source], target: Target) -> Graph:
    """The head is in the planner's loop over the batch, if there is one."""
    sources = Sources(graph, inputs)
    loops = [op for op in graph.ops if op.regions and not op.origin.layer and _has_products(op)]
    if not loops:
        return _compact_head(graph, sources, target)

    def inside(op: Op) -> Op:
        body, *test = op.regions
        return op.with_regions(
            [compact_heads(body, list(map(sources.of, body.inputs)), target), *test]
        )

    return Graph(
        graph.inputs, tuple(inside(op) if op in loops else op for op in graph.ops), graph.outputs
    )


def _has_products(loop: Op) -> bool:
    return any(op.name in primitives.PRODUCTS for op in loop.regions[0].walk())


def _compact_head(graph: Graph, sources: Sources, target: Target) -> Graph:
    weights = {value for op in graph.ops for value in op.inputs if sources.is_weight(value)}
    if not weights:
        return graph
    linker = Linker(graph, cut_rule(target))
    most_seconds = target.most_head_slowdown * cost.estimate(graph, target).seconds
    for seed, loop, is_rows in _head_loops(graph, linker, target):
        one_a_row = {value for value in weights if value.size * seed.shape[-1] <= seed.size}
        (body,) = find_bodies(graph, linker, [loop], one_a_row)
        if _is_partial(body, seed):
            continue
        if not is_rows:  # Examples in one tile share an order of rows, so one at a time skips more.
            looped = write_loops(graph, linker, {loop: 1})
            if cost.estimate(looped, target).seconds <= most_seconds:
                result = compact_heads(looped, list(map(sources.of, graph.inputs)), target)
                if result.ops != looped.ops:
                    return result
        elif zeros := _proved(isolated := Isolated(body, sources)):
            # Small tiles skip more, so a larger one is tried only while they are too slow.
            tried = []
            for blocks in tile_sizes(loop.cut.extent):
                driver = functools.partial(_drive, body, isolated, zeros, blocks)
                tried.append(drive_loops(graph, {loop: driver}))
                if cost.estimate(tried[-1], target).seconds <= most_seconds:
                    break
            return min(tried, key=lambda each: cost.score(cost.estimate(each, target), target))
    return graph


def _is_partial(body: Body, seed: Value) -> bool:
    """A loop over half a head keeps the logits whole, where plain tiles of it all would not."""
    inside = {op for op, _ in body.steps}
    read = (
        value
        for op, link in body.steps
        for value, axis in zip(op.inputs, link.inputs, strict=True)
        if axis is not None and body.linker.producer.get(value, op) not in inside
    )
    stored = (value for value, axis in body.loop.results.items() if axis != SUM)
    return any(value.size >= seed.size for value in (*read, *stored))


def _head_loops(graph: Graph, linker: Linker, target: Target) -> Iterator[tuple[Value, Loop, bool]]:
    """A very large value, a loop around it, and whether that runs along its rows."""
    for seed, region in islice(regions(graph, linker, target.free_bytes / 2), _MOST_HEADS_TRIED):
        # The weights themselves are applied by cheap ops between the head's two halves.
        window = graph.ops[graph.ops.index(region.ops[0]) : graph.ops.index(region.ops[-1])]
        among = {*region.ops, *(op for op in window if op.name in primitives.CHEAP)}
        for axis in range(len(seed.shape) - 1):
            loops = form_loops(graph, [linker.spread(Cut(), (seed, axis), among)])
            if len(loops) == 1:
                yield seed, loops[0], axis == len(seed.shape) - 2


class _Blocks:
    """Takes the loop's own axis for the rows."""

    def __init__(self, body: Isolated) -> None:
        self.body = body
        self.tracks = {
            op: [Track(_places(link.inputs), _places(link.outputs))]
            for op, link in body.links.items()
            if link.extent
        }

    def layout(self, value: Value) -> Layout:
        is_inner = value in self.body.producer and value in self.body.batch_axis
        return (Place(self.body.batch_axis[value], 0),) if is_inner else ()

    def wanted(self, op: Op, operand: int) -> Layout:
        return tuple(filter(None, _places([self.body.links[op].inputs[operand]])))

    def is_long(self, value: Value, axis: int) -> bool:
        return True

    def is_cut_scan(self, op: Op) -> bool:
        return False

    def runs_packed(self, op: Op) -> bool:
        return False


def _places(axes: Sequence[int | None]) -> tuple[Place | None, ...]:
    return tuple(None if axis is None or axis == SUM else Place(axis, 0) for axis in axes)


def _proved(body: Isolated) -> Zeros | None:
    """That a block of rows adds nothing unless it passes a gate."""
    try:
        zeros = Zeros(_Blocks(body), ())
    except ReadsDeadRowsError:
        return None
    return zeros if zeros.weights else None


def _drive(
    body: Body,
    isolated: Isolated,
    zeros: Zeros,
    blocks: int,
    builder: Builder,
    results: Sequence[Value],
) -> Sequence[Value]:
    extent = body.loop.cut.extent

    def nonzero(array: Value, weight: Weight) -> Value:
        return builder.call(_nonzero_blocks, array, axis=weight.place.axis, extent=extent)

    live = write_gates(builder, isolated, zeros, nonzero, builder.zeros([extent], bool))
    order, count = builder.call_many(_labelled_first, live)
    origin = builder.origin
    if remainder := extent % blocks:  # It always runs, so it gets the first labelled rows.
        numbers = builder.slice(order, 0, 0, remainder)
        results = write_tile(builder, body, numbers, remainder, results)
        builder.origin = origin

    def trip(inner: Builder, carries: list[Value]) -> Sequence[Value]:
        numbers, *counters = inner.call_many(_next_tile, order, count, carries[-2], blocks=blocks)
        return [*write_tile(inner, body, numbers, blocks, carries[:-2]), *counters]

    counters = builder.call_many(_first_tile, count, start=remainder)
    return write_while(builder, trip, [*results, *counters], extent // blocks)[:-2]


def _nonzero_blocks(weight: Any, *, axis: int, extent: int) -> Any:
    return any_by(weight.astype(bool), axis, extent, [])


def _labelled_first(live: Any) -> tuple[Any, Any]:
    return lax.sort_key_val(~live, lax.iota(np.int32, len(live)))[1], live.sum(dtype=np.int32)


def _first_tile(count: Any, *, start: int) -> tuple[Any, Any]:
    return jnp.full((), start, np.int32), count > start


def _next_tile(order: Any, count: Any, start: Any, *, blocks: int) -> tuple[Any, Any, Any]:
    numbers = lax.dynamic_slice_in_dim(order, start, blocks, allow_negative_indices=False)
    return numbers, start + blocks, count > start + blocks
