"""Turns a loop over a batch's tiles into one over as many packed slots as its live rows fill."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ir.builder import Builder
from ir.graph import Value
from ir.regions import write_while
from planner.passes.compact import slots
from planner.passes.compact.checks import phases_that_hide_nans, total
from planner.passes.compact.isolated import Isolated
from planner.passes.compact.live_rows import write_live_rows
from planner.passes.compact.packed_tile import PackedTile, Proof
from planner.passes.compact.positions import Positions
from planner.passes.compact.softmaxes import Softmax, find_softmaxes
from planner.passes.compact.zeros import Span, Zeros
from planner.passes.loop_bodies import Body
from planner.passes.loop_writer import merge_share, starting_values, write_remainder

_SMALLEST_SUMMED = 4096  # XLA compiles a kernel for each smaller sum, and calls a library otherwise


def prove(body: Isolated) -> Proof | None:
    """None if no row depends on the data to be live. Raises `ReadsDeadRowsError`."""
    softmaxes = find_softmaxes(body.graph, body.producer, body.sources)
    positions = Positions(body, softmaxes)
    softmaxes = [softmax for softmax in softmaxes if _hides_rows(softmax, positions)]
    masks = (mask.value for softmax in softmaxes for mask in softmax.masks)
    is_masked = any(map(body.sources.of, masks))
    if not is_masked and not any(map(body.sources.is_weight, body.graph.inputs)):
        return None
    zeros = Zeros(positions, softmaxes)
    is_weighted = not all(isinstance(each, Span) for each in zeros.assumed)
    if not is_masked and not is_weighted:
        return None
    return Proof(positions, zeros, softmaxes, phases_that_hide_nans(body.graph))


def _hides_rows(softmax: Softmax, positions: Positions) -> bool:
    layout = positions.layout(softmax.scores)
    has_keys = bool(layout) and layout[-1].axis == len(softmax.scores.shape) - 1
    return has_keys and positions.layout(softmax.result or softmax.scores) == layout


def drive_packed(
    body: Body, proof: Proof, blocks: int, places: int, builder: Builder, _: Sequence[Value]
) -> Sequence[Value]:
    """If a run's checks fail, the same loop runs again with every row live, which needs none."""
    extent, graph = body.loop.cut.extent, proof.positions.body.graph
    trips = extent // blocks
    live = write_live_rows(builder, proof.positions, proof.zeros, proof.softmaxes)
    live = builder.slice(live, 0, 0, trips * blocks)

    def attempt(outer: Builder, carries: list[Value]) -> Sequence[Value]:
        origin = outer.origin
        rows = outer.call(_live_unless_retrying, live, carries[-2])
        members, used = outer.call_many(slots.fill_slots, rows, places=places)

        def trip(inner: Builder, carries: list[Value]) -> Sequence[Value]:
            *totals, verdict, first, _ = carries
            maps = slots.Maps(*inner.call_many(slots.tile_maps, members, rows, first, slots=blocks))
            tile = PackedTile(inner, proof, maps)
            tile.checks.add(verdict)
            tile.write(graph, dict(zip(graph.outputs, totals, strict=True)))
            numbers = inner.call(_numbers, maps.examples, maps.is_taken, beyond=extent)
            results = []
            for value, so_far, axis in zip(
                graph.outputs, totals, body.loop.results.values(), strict=True
            ):
                maker = proof.positions.body.producer[value]
                inner.origin = maker.origin
                place = None if proof.positions.body.links[maker].seeds else axis
                results.append(
                    merge_share(inner, so_far, tile.forms.read(value, ()), place, numbers, extent)
                )
            inner.origin = origin
            counters = inner.call_many(_advance, first, used, by=blocks)
            return [*results, tile.checks.verdict(), *counters]

        start = [*starting_values(outer, body.loop), *outer.call_many(_counters)]
        *results, verdict, _, _ = write_while(outer, trip, start, most_trips=trips)
        retries = outer.call(_must_retry, carries[-2], verdict, *results)
        return [*results, retries, retries]

    start = [*starting_values(builder, body.loop), *builder.call_many(_first_attempt)]
    return write_remainder(builder, body, blocks, write_while(builder, attempt, start, 1)[:-2])


def _first_attempt() -> tuple[Any, Any]:
    return jnp.array(False), jnp.array(True)


def _live_unless_retrying(live: Any, is_retry: Any) -> Any:
    return live | is_retry


def _counters() -> tuple[Any, Any, Any]:
    return jnp.zeros((), np.float32), jnp.zeros((), np.int32), jnp.array(True)


def _numbers(examples: Any, is_taken: Any, *, beyond: int) -> Any:
    return jnp.where(is_taken, examples, np.int32(beyond))


def _advance(first: Any, used: Any, *, by: int) -> tuple[Any, Any]:
    return first + by, first + by < used


def _must_retry(is_retry: Any, verdict: Any, *results: Any) -> Any:
    """A NaN may have come from an unused row, or from another example in the slot."""
    floats = [r for r in results if jnp.issubdtype(r.dtype, jnp.inexact)]
    is_small = [r.size < _SMALLEST_SUMMED and r.dtype == np.float32 for r in floats]
    parts = (
        r.ravel() if small else total(r)[None] for r, small in zip(floats, is_small, strict=True)
    )
    joined = lax.optimization_barrier(jnp.concatenate([verdict[None], *parts]))
    return ~(is_retry | lax.is_finite(joined.sum()))
