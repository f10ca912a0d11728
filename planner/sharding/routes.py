"""Takes a joint graph on a mesh through the passes: as one shard's piece, or whole for XLA."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from ir import compat, primitives
from ir.graph import Graph, Value
from planner import cost
from planner.parts import Index
from planner.passes.lower.threefry import unroll_threefry
from planner.sharding.collectives import ALL_GATHER, COLLECTIVES
from planner.sharding.counts import with_counts_as_data
from planner.sharding.erase import (
    CONSTRAINT,
    can_erase,
    erase,
    no_mesh,
    on_any_mesh,
    without_constraints,
)
from planner.sharding.launch import Launch, Split
from planner.sharding.layout import Layout
from planner.sharding.partition import Shard, partition
from planner.sharding.placement import Placement, Spec, count_shards, spec_of
from planner.sharding.sums import delay_sums
from planner.sharding.varying import NOWHERE, TypesDoNotFitError, with_casts
from planner.target import Target
from planner.trace import Model


class Passes(Protocol):
    """The passes of one device, on a joint graph, in the order that they run."""

    def improve(self, graph: Graph, target: Target) -> Graph: ...
    def loop(self, graph: Graph, data: Sequence[Value], target: Target) -> Graph: ...
    def finish(self, graph: Graph, target: Target) -> Graph: ...
    def record(self, name: str, graph: Graph) -> Graph: ...
    def without(self, name: str) -> "Passes": ...


class Route(NamedTuple):
    graph: Graph
    untiled: Graph  # the same work on the whole batch
    launch: Launch | None = None


def route_on_mesh(
    graph: Graph,
    model: Model,
    trained: Mapping[Value, Index | None],
    target: Target,
    passes: Passes,
) -> Route | None:
    """None where the graph has to stay as it was traced, or its layout cannot be known."""
    placement = target.placement
    if placement is None or not can_erase(graph):
        return None
    mesh = placement.mesh.abstract_mesh
    target = replace(target, placement=None)
    with no_mesh():
        if placement.is_manual:
            is_all_manual = count_shards(mesh, mesh.manual_axes) == mesh.size
            route = _inside_shard_map(graph, model, target, passes) if is_all_manual else None
        elif placement.specs is None and not mesh.explicit_axes:
            route = None
        else:
            route = _WholeMesh(graph, model, trained, placement, target, passes).route()
    return route and route._replace(graph=on_any_mesh(route.graph))


def _inside_shard_map(typed: Graph, model: Model, target: Target, passes: Passes) -> Route | None:
    """The graph is one shard's already, with the collectives that the user and JAX put in it."""
    inputs, outputs = (
        [compat.varying_axes(value.aval) for value in values]
        for values in (typed.inputs, typed.outputs)
    )
    target = replace(target, is_one_device=True)
    graph = passes.record("shard", delay_sums(erase(typed), inputs))
    untiled = passes.improve(graph, target)
    graph = _looped(untiled, len(model.data), target, passes)
    try:
        return Route(with_casts(passes.finish(graph, target), inputs, outputs), untiled)
    except TypesDoNotFitError:
        return None


def _looped(graph: Graph, data_count: int, target: Target, passes: Passes) -> Graph:
    data = graph.inputs[len(graph.inputs) - data_count :]
    looped = with_counts_as_data(graph, data, functools.partial(passes.loop, target=target))
    # Shards take different numbers of trips, so one would wait in a loop for ever.
    return looped if _nested_collectives(looped) <= _nested_collectives(graph) else graph


def _nested_collectives(graph: Graph) -> int:
    inner = (each for op in graph.ops for region in op.regions for each in region.walk())
    return sum(op.primitive in COLLECTIVES or op.has_effects for op in inner)


class _WholeMesh:
    """Plans for a graph on the whole arrays, under automatic or explicit axes."""

    def __init__(
        self,
        typed: Graph,
        model: Model,
        trained: Mapping[Value, Index | None],
        placement: Placement,
        target: Target,
        passes: Passes,
    ) -> None:
        self._target, self._passes, self._data_count = target, passes, len(model.data)
        self._graph = graph = erase(typed)
        self._data = graph.inputs[len(model.paths) :]
        self._is_known = placement.specs is not None
        specs = placement.specs or [()] * len(graph.inputs)
        self._layout = Layout(graph, self._data, placement.mesh, specs)
        # A gradient lies as its weight does.
        after: list[Spec | None] = [None] * len(graph.outputs)
        weights = dict(zip(model.graph.inputs, specs, strict=True))
        for k, (value, index) in enumerate(trained.items(), len(model.graph.outputs)):
            if self._is_known and (index is None or not any(weights[value])):
                after[k] = weights[value] if index is None else ()
        types = tuple(spec_of(value.aval.sharding) for value in typed.outputs)
        self._launch = Launch(placement.mesh, (None,) * len(graph.inputs), tuple(after), types)

    def route(self) -> Route:
        graph, passes, target = self._graph, self._passes, self._target
        # A callback must run once, not once on each shard.
        calls_host = any(op.has_effects or "callback" in op.name for op in graph.walk())
        whole = None
        if self._is_known and self._layout.can_partition and not calls_host:
            whole = passes.improve(without_constraints(graph), target)
            if route := self._in_shards(whole):
                return route
        if whole is None or any(op.primitive is CONSTRAINT for op in graph.walk()):
            whole = passes.improve(graph, target)
        idle, batch = self._layout.uneven_batch() if self._is_known else ((), [])
        before = tuple((idle,) if value in batch else None for value in graph.inputs)
        graph = passes.finish(
            passes.loop(passes.record("shard", whole), self._data, target), target
        )
        return Route(graph, whole, replace(self._launch, before=before))

    def _in_shards(self, whole: Graph) -> Route | None:
        layout, passes, target = self._layout, self._passes, self._target
        is_alone = not layout.has_other_axes
        shard = self._partition(whole)
        if shard is None or not (is_alone or target.platform == "cpu" or target.has_budget):
            return None
        one_device = replace(target, is_one_device=True)
        # XLA puts collectives in the tiles of split weights, so their count must be fixed.
        looping = passes if is_alone else passes.without("compact")
        graph = _looped(passes.record("shard", shard.graph), self._data_count, one_device, looping)
        if not self._beats_xla(whole, shard, graph):
            return None
        launch = self._launch
        if layout.batch_axes:
            split = Split(layout.batch_axes, shard.input_axes, shard.output_axes, is_alone)
            gathered = () if is_alone else layout.gathered_weights()
            before = (layout.spec_in_shard(v) if v in gathered else None for v in whole.inputs)
            launch = replace(launch, split=split, before=tuple(before))
        if is_alone:
            return Route(passes.finish(graph, one_device), whole, launch)
        # JAX's loop over Threefry's rounds fails where `vmap` batches only one of the two words.
        every_size = replace(target, smallest_pinned_bytes=0)
        return Route(unroll_threefry(passes.finish(graph, target), every_size), whole, launch)

    def _partition(self, whole: Graph) -> Shard | None:
        layout, axes = self._layout, self._layout.input_axes()
        if not layout.batch_axes:
            return Shard(whole, tuple(axes), (None,) * len(whole.outputs), {}, 0)
        shard = partition(whole, axes, layout.batch_axes, layout.shards)
        # Data that is left whole, but read by example, may as well arrive in pieces.
        if late := {v: axis for v, axis in shard.cut_inputs.items() if v in self._data}:
            axes = list(map(late.get, whole.inputs, axes))
            shard = partition(whole, axes, layout.batch_axes, layout.shards)
        if sum(value.nbytes for value in _gathered(shard.graph)) > _small_bytes(shard.graph):
            return None
        varying = [NOWHERE if axis is None else frozenset(layout.batch_axes) for axis in axes]
        return replace(shard, graph=delay_sums(shard.graph, varying))

    def _beats_xla(self, whole: Graph, shard: Shard, looped: Graph) -> bool:
        """Plain data parallelism does. Otherwise the loops must repay what is gathered."""
        layout, target = self._layout, self._target
        weights, (idle, _) = layout.gathered_weights(), layout.uneven_batch()
        untiled = cost.estimate(shard.graph, target)
        is_repeated = shard.repeated_bytes > max(target.free_bytes, _small_bytes(shard.graph))
        is_repeated = is_repeated or bool(_gathered(shard.graph))
        is_repeated = is_repeated or (bool(idle) and untiled.peak_bytes > target.free_bytes)
        if not (weights or is_repeated or layout.has_other_axes):
            return True
        # At best, XLA gives each device an even share of the work.
        flops = [sum(map(cost.count_flops, graph.ops)) for graph in (whole, shard.graph)]
        devices = count_shards(layout.mesh, (*layout.batch_axes, *idle))
        share = min(flops[0] / devices / max(flops[1], 1), 1)
        # On the CPU it starts all its gathers at once, but for those inside a scan.
        scanned = {value for op in whole.ops if op.regions for value in op.inputs}
        early = [v for v in weights if target.platform == "cpu" and v not in scanned]
        peak_bytes = int(share * untiled.peak_bytes) + sum(value.nbytes for value in early)
        theirs = cost.Estimate(share * untiled.seconds, peak_bytes)
        seconds, peak_bytes = cost.estimate(looped, target)
        ours = cost.Estimate(seconds, peak_bytes + sum(value.nbytes for value in weights))
        return cost.score(ours, target) < cost.score(theirs, target)


def _gathered(graph: Graph) -> list[Value]:
    return [op.outputs[0] for op in graph.ops if op.primitive is ALL_GATHER]


def _small_bytes(graph: Graph) -> int:
    """A tenth of all its results. To gather more is no slight coupling of the examples."""
    stored = (op for op in graph.ops if op.name not in primitives.VIEWS)
    return sum(value.nbytes for op in stored for value in op.outputs) // 10
