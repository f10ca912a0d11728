"""Skips the rows that a batch's own padding and ignored labels make dead.

A loop over tiles becomes a chain of loops over the same tiles, sorted by length. Each runs a
version of the body cut to one length, for as long as the tiles fit it. The last runs the body as
it was, so any mask gives the right result. The rows of a loss head are sorted likewise, labelled
ones first, as a single tile.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives as jax_primitives

from ir import primitives
from ir.builder import Builder
from ir.cuts import Cut, Linker
from ir.dead_code import remove_dead_code
from ir.graph import Graph, Op, Value
from planner import cost
from planner.passes import row_order
from planner.passes.gates import Gates, Source, find_sources, row_axis
from planner.passes.loop_writer import is_indexed_loop, write_loops
from planner.passes.loops import form_loops, may_cut
from planner.passes.tile_regions import regions
from planner.passes.variants import Variant, shown
from planner.target import Target

# Closer together at the long end, where a tile costs most. Each is compiled apart.
_LENGTH_SHARES = (3 / 8, 5 / 8, 13 / 16)
_LABELLED_SHARES = (1 / 4, 1 / 2)
_MOST_WEIGHTS_TRIED = 4
_MOST_HEADS_TRIED = 2
_MOST_DENSE_SLOWDOWN = 1.04


def input_sources(graph: Graph, data: Sequence[Value]) -> list[Source]:
    return [Source.DATA if value in data else Source.MODEL for value in graph.inputs]


def may_have_dead_rows(graph: Graph, data: Sequence[Value], target: Target) -> bool:
    # On an accelerator, a loop whose length depends on the data waits for the host on every trip.
    if target.platform != "cpu" or not target.can_tile:
        return False
    return Gates(graph, find_sources(graph, input_sources(graph, data))).depend_on_data


def compact(graph: Graph, data: Sequence[Value], target: Target) -> Graph:
    inputs = input_sources(graph, data)
    return _compact_head(_each_loop(graph, inputs, target, _Chain.write), inputs, target)


def _each_loop(
    graph: Graph,
    inputs: Sequence[Source],
    target: Target,
    write: Callable[["_Chain"], Sequence[Value]],
) -> Graph:
    sources = find_sources(graph, inputs)
    builder = Builder()
    for op in graph.ops:
        if is_indexed_loop(op):
            consts = [sources.get(value, Source(0)) for value in op.inputs[: op.params["consts"]]]
            inner = [*consts, *[Source.MODEL] * op.params["carries"], Source(0)]
            builder.origin = op.origin
            builder.replace(op.outputs, write(_Chain(builder, builder.resolved(op), inner, target)))
        else:
            builder.keep(op)
    return remove_dead_code(builder.finish(graph.inputs, graph.outputs))


def _compact_head(graph: Graph, inputs: Sequence[Source], target: Target) -> Graph:
    """Makes the ops around a very large value one tile of its rows, if a weight gates those."""
    gates = Gates(graph, find_sources(graph, inputs))
    if not gates.weights or any(map(is_indexed_loop, graph.ops)):
        return graph
    rows = {weight.shape[row_axis(weight)] for weight in gates.weights}
    merged = _with_data_computed_once(graph, gates)
    linker = Linker(merged, may_cut)
    most_seconds = _MOST_DENSE_SLOWDOWN * cost.estimate(graph, target).seconds
    for seed, region in islice(regions(merged, linker, target.free_bytes / 2), _MOST_HEADS_TRIED):
        # The weights themselves are applied by cheap ops between the head's two halves.
        window = merged.ops[merged.ops.index(region.ops[0]) : merged.ops.index(region.ops[-1])]
        among = {*region.ops, *(op for op in window if op.name in primitives.CHEAP)}
        for axis in range(len(seed.shape) - 1):
            cut = linker.spread(Cut(), (seed, axis), among)
            loops = form_loops(merged, [cut])
            # Examples in one tile share an order of rows, so one at a time can skip more.
            is_rows = axis == len(seed.shape) - 2
            if len(loops) != 1 or (is_rows and cut.extent not in rows):
                continue
            blocks = cut.extent if is_rows else 1
            looped = write_loops(merged, linker, {loops[0]: blocks}, indexed=True)
            result = _each_loop(looped, inputs, target, _Chain.write if is_rows else _Chain.keep)
            is_chained = _count_chained(result) > _count_chained(graph)
            if is_chained and (is_rows or cost.estimate(looped, target).seconds <= most_seconds):
                return result
    return graph


def _count_chained(graph: Graph) -> int:
    return sum(op.name == "while" for op in graph.walk())


def _with_data_computed_once(graph: Graph, gates: Gates) -> Graph:
    """A recomputed weight would enter the loop as a second value, not known to be the same."""
    builder = Builder()
    for op in graph.ops:
        builder.keep(op)
        if op.name not in primitives.VIEWS and all(
            gates.source(v) == Source.DATA for v in op.outputs
        ):
            builder.replace(op.outputs, [gates.first[value] for value in op.outputs])
    return remove_dead_code(builder.finish(graph.inputs, graph.outputs))


class _Chain:
    def __init__(
        self, builder: Builder, loop: Op, sources: Sequence[Source], target: Target
    ) -> None:
        self._builder, self._loop, self._sources, self._target = builder, loop, sources, target
        (self._body,) = loop.regions
        self._gates = Gates(self._body, find_sources(self._body, sources))
        self._consts, self._trips = loop.params["consts"], loop.params["length"]
        self._is_head = self._trips == 1

    def keep(self) -> Sequence[Value]:
        """The loop as it is, but for the head inside it."""
        return self._builder.keep(self._loop.with_regions([self._with_head(self._body)]))

    def write(self) -> Sequence[Value]:
        loop, builder = self._loop, self._builder
        lengths = self._lengths()
        weights = self._useful_weights(lengths[0]) if lengths else None
        if weights is None:
            return self.keep()
        sort = row_order.labelled_first if self._is_head else row_order.shortest_first
        order, longest = builder.call_many(sort, loop.inputs[-1], self._needs(weights))
        carries: Sequence[Value] = (*loop.inputs[self._consts : -1], builder.zeros((), np.int32))
        for length in lengths:
            variant = Variant(self._body, self._gates, weights, length)
            body = variant.checked(self._body.inputs[self._consts : -1])
            carries = self._run(
                body, carries, order, builder.call(_count_up_to, longest, most=length)
            )
        every_tile = builder.call(jnp.full, shape=(), fill_value=self._trips, dtype=np.int32)
        return self._run(self._body, carries, order, every_tile)[:-1]

    def _with_head(self, body: Graph) -> Graph:
        return body if self._is_head else _compact_head(body, self._sources, self._target)

    def _lengths(self) -> list[int]:
        sizes = [softmax.scores.shape[-1] for softmax in self._gates.softmaxes]
        sizes = sizes or [weight.shape[row_axis(weight)] for weight in self._gates.weights]
        full = max(sizes) if self._gates.depend_on_data else 0
        shares = _LABELLED_SHARES if self._is_head else _LENGTH_SHARES
        return sorted({_whole_vectors(full * share) for share in shares} & {*range(1, full)})

    def _useful_weights(self, length: int) -> list[Value] | None:
        """The fewest weights whose zeros save the work, or None if too little would be saved."""

        def seconds(weights: Sequence[Value]) -> float:
            variant = Variant(self._body, self._gates, weights, length).unchecked()
            return cost.estimate(variant, self._target).seconds

        weights = self._gates.weights[-_MOST_WEIGHTS_TRIED:]
        dense, least = cost.estimate(self._body, self._target).seconds, seconds(weights)
        # The chain takes a few dozen small kernels, and each loop in it takes time to compile.
        overhead = 0.4 * dense + 50 * self._target.kernel_seconds
        if self._target.score(least + overhead, 0) >= self._target.score(dense, 0):
            return None
        # One that is not needed might never be zero, which would send every tile the dense way.
        for weight in weights if len(weights) > 1 else ():
            others = [other for other in weights if other is not weight]
            if seconds(others) < least + (dense - least) / 10:
                weights = others
        return weights

    def _needs(self, weights: Sequence[Value]) -> Value:
        """A guess at each example's length, or for a head whether each row is labelled."""
        body, gates, inner = self._body, self._gates, Builder()
        for op in body.ops:
            inner.keep(op)
        inner.origin = origin = body.ops[0].origin
        blocks = body.inputs[-1].size
        measure = row_order.is_labelled if self._is_head else row_order.last_nonzero
        needs = [inner.call(measure, w, axis=row_axis(w), blocks=blocks) for w in weights]
        softmax = gates.softmaxes[-1] if gates.softmaxes else None
        if (
            softmax
            and not self._is_head
            and any(gates.source(mask.value) for mask in softmax.masks)
        ):
            needs.append(
                inner.call(row_order.last_shown, shown(inner, gates, softmax.masks), blocks=blocks)
            )
        need = inner.call(row_order.largest, *needs, blocks=blocks)
        region = inner.finish((*body.inputs[: self._consts], body.inputs[-1]), [need])
        result = Value(self._loop.inputs[-1].aval)
        scan = replace(
            self._loop,
            inputs=(*self._loop.inputs[: self._consts], self._loop.inputs[-1]),
            outputs=(result,),
            params={**self._loop.params, "carries": 0},
            origin=origin,
            regions=(remove_dead_code(region),),
        )
        return self._builder.keep(scan)[0]

    def _run(
        self, body: Graph, carries: Sequence[Value], order: Value, stop: Value
    ) -> Sequence[Value]:
        """Runs tiles up to `stop`, or until one fails its tests. The last carry counts them."""
        is_dense = body is self._body
        body = self._with_head(body)
        going = self._builder.call(jnp.ones, shape=(), dtype=bool)
        consts = (order, stop, *self._loop.inputs[: self._consts])
        operands = (*consts, *carries, going)
        regions = []
        for is_test in (False, True):
            inner, inputs = Builder(), [Value(value.aval) for value in operands]
            inner.origin = self._loop.origin
            tiles, limit, *rest, done, holds = inputs
            if is_test:
                results = [inner.call(_goes_on, done, limit, holds)]
            else:
                results = inner.inline(body, [*rest, inner.call(_tile_at, tiles, done)])
                holds = holds if is_dense else results.pop()
                results += [inner.call(_advance, done, holds), holds]
            regions.append(inner.finish(inputs, results))
        # At most, every tile goes the dense way.
        params = {
            "consts": len(consts),
            "carries": len(carries) + 1,
            "length": is_dense * self._trips,
        }
        outputs = tuple(Value(value.aval) for value in (*carries, going))
        loop = Op(
            jax_primitives.while_p, operands, outputs, params, self._loop.origin, tuple(regions)
        )
        return self._builder.keep(loop)[:-1]


def _whole_vectors(length: float) -> int:
    """Kernels are fastest on a multiple of 8 floats."""
    return 8 * round(length / 8) if length > 16 else round(length)


def _count_up_to(lengths: Any, *, most: int) -> Any:
    return (lengths <= most).sum(dtype=np.int32)


def _goes_on(done: Any, stop: Any, holds: Any) -> Any:
    return holds & (done < stop)


def _tile_at(tiles: Any, position: Any) -> Any:
    return lax.dynamic_index_in_dim(tiles, position, keepdims=False, allow_negative_indices=False)


def _advance(done: Any, holds: Any) -> Any:
    return done + holds.astype(np.int32)
