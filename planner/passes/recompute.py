"""Chooses what the backward pass keeps and what it computes again, by a minimum cut."""

import bisect
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import jax
import networkx as nx
import numpy as np
from jax.extend.core.primitives import remat_p

from ir import axes, primitives
from ir.builder import Builder, rewrite
from ir.dead_code import remove_dead_code
from ir.graph import Graph, Op, Phase, Value
from planner import cost
from planner.passes.ties import tied_ops
from planner.target import Target

_SOURCE, _SINK = "forward", "backward"
_WIDEST_SHARE = 6  # a checkpoint is at most one part in this many of the stretch before it
_NEGLIGIBLE_SHARE = 0.01  # of all that the backward pass reads
_REPEATABLE = primitives.CHEAP | primitives.PRODUCTS | primitives.CUMULATIVE


def recompute(graph: Graph, target: Target) -> Graph:
    forward = [op for op in graph.ops if op.origin.phase is Phase.FORWARD]
    made = {value for op in forward for value in op.outputs}
    readers = (op for op in graph.ops if op.origin.phase is not Phase.FORWARD)
    needed = list(dict.fromkeys(v for op in readers for v in op.inputs if v in made))
    if not target.trades_time or sum(value.nbytes for value in needed) <= target.free_bytes:
        return graph
    ambient = _ambient_values(forward)
    kept_anyway = _checkpoints(forward, ambient) | _negligible(needed)
    fused = cost.fused_values(graph, target)
    prices = {}
    for op in forward:
        if op.name in _REPEATABLE and not op.has_effects and kept_anyway.isdisjoint(op.outputs):
            price = int(cost.repeat_seconds(op, fused, target) * target.bytes_worth_a_second)
            # Keeping the results is the better way out otherwise.
            if price < sum(value.nbytes for value in op.outputs) or op.name in primitives.CHEAP:
                prices[op] = price
    repeated = _minimum_cut(forward, needed, prices, tied_ops(graph))
    result = remove_dead_code(_repeat(graph, repeated, ambient))
    if not any(op.name in primitives.PRODUCTS for op in repeated):
        return result
    # The cut counts what is kept, which in a shallow model may not be what sets the peak.
    before, after = (cost.estimate(each, target).peak_bytes for each in (graph, result))
    return result if after < before else graph


def _negligible(needed: Sequence[Value]) -> set[Value]:
    """The smallest values. Making them again saves next to nothing, and takes time to compile."""
    sizes = sorted(value.nbytes for value in needed)
    least = sizes[bisect.bisect(list(accumulate(sizes)), _NEGLIGIBLE_SHARE * sum(sizes))]
    return {value for value in needed if value.nbytes < least}


def _ambient_values(forward: Iterable[Op]) -> set[Value]:
    """Cheap results of the inputs alone, such as masks and dequantised weights."""
    computed: set[Value] = set()
    ambient: set[Value] = set()
    for op in forward:
        is_ambient = op.name in primitives.CHEAP and computed.isdisjoint(op.inputs)
        (ambient if is_ambient else computed).update(op.outputs)
    return ambient


def _checkpoints(forward: Sequence[Op], ambient: set[Value]) -> set[Value]:
    """The values that cross the graph's narrow points. Recomputation never reaches past them.

    Without them the cut would recompute the whole model at once, and keep it all alive after all.
    """
    born = {v: k for k, op in enumerate(forward) for v in op.outputs if v not in ambient}
    dies = {v: k for k, op in enumerate(forward) for v in op.inputs if v in born}
    if not dies:
        return set()
    changes, made = [0] * len(forward), [0] * len(forward)
    for value, last in dies.items():
        changes[born[value]] += value.nbytes
        changes[last] -= value.nbytes
        if forward[born[value]].name not in primitives.VIEWS:
            made[born[value]] += value.nbytes
    alive, totals = np.cumsum(changes), np.cumsum(made)
    # Stretches of this size balance one stretch against all the checkpoints.
    stretch = math.sqrt(float(totals[-1]) * float(np.percentile(alive, 10)))
    is_boundary = np.zeros(len(forward), int)
    position = 0
    while position + 1 < len(forward):
        made_since = totals[position + 1 :] - totals[position]
        is_narrow = (made_since >= stretch / 2) & (
            alive[position + 1 :] * _WIDEST_SHARE <= made_since
        )
        if not is_narrow.any():
            break
        first = position + 1 + int(np.argmax(is_narrow))
        last = max(int(np.searchsorted(totals, totals[first] + stretch)), first + 1)
        position = first + int(np.argmin(alive[first:last]))
        is_boundary[position] = 1
    before = [0, *accumulate(is_boundary.tolist())]
    return {value for value, last in dies.items() if before[born[value]] != before[last]}


def _minimum_cut(
    forward: Sequence[Op],
    needed: Sequence[Value],
    prices: dict[Op, int],
    ties: Iterable[tuple[Op, Op]],
) -> set[Op]:
    """The ops to repeat, such that their prices plus the bytes of what is kept are least."""
    producer = {value: op for op in forward for value in op.outputs}
    network: nx.DiGraph[Any] = nx.DiGraph()
    pending = list(needed)
    while pending:
        value = pending.pop()
        op = producer[value]
        if op in prices and op not in network:
            operands = [operand for operand in op.inputs if operand in producer]
            network.add_edges_from((operand, op) for operand in operands)
            pending += operands
        network.add_edge(op if op in prices else (value,), value, capacity=value.nbytes)
    network.add_edges_from([(tied, leader) for leader, tied in ties if leader in network])
    repeated = set()
    sinks = set(needed)
    for nodes in nx.weakly_connected_components(network):
        if not prices.keys().isdisjoint(nodes):
            repeated |= _cut_component(network.subgraph(nodes).copy(), sinks, prices)
    return repeated


def _cut_component(network: Any, sinks: set[Value], prices: dict[Op, int]) -> set[Op]:
    for node in list(network):
        if node in sinks:
            network.add_edge(node, _SINK)
        elif node in prices:
            network.add_edge(_SOURCE, node, capacity=prices[node] + 1)
        elif not isinstance(node, Value):
            network.add_edge(_SOURCE, node)
    # The side nearest the sink is the same for every maximum flow, so planning is deterministic.
    flow = nx.algorithms.flow.boykov_kolmogorov
    _, (_, behind) = nx.minimum_cut(network, _SOURCE, _SINK, flow_func=flow)
    return {node for node in behind if node in prices}


def _repeat(graph: Graph, repeated: set[Op], ambient: set[Value]) -> Graph:
    """Each repeated op runs just before the first backward op that needs it."""
    producer = {value: op for op in repeated for value in op.outputs}
    builder = Builder()
    copies: dict[Hashable, Value] = {}

    def again(wanted: Value, layer: str) -> Value:
        def key(value: Value) -> Hashable:  # An ambient value is not held from layer to layer.
            return (value, layer) if value in ambient else value

        pending = [wanted]
        while pending:
            if pending[-1] not in producer or key(pending[-1]) in copies:
                pending.pop()
                continue
            op = producer[pending[-1]]
            if missing := [v for v in op.inputs if v in producer and key(v) not in copies]:
                pending += missing
                continue
            origin = op.origin._replace(layer=layer, phase=Phase.RECOMPUTE)
            results = builder.copy(op, [copies.get(key(v), v) for v in op.inputs], origin)
            copies.update(zip(map(key, op.outputs), results, strict=True))
        return copies.get(key(wanted), wanted)

    for op in graph.ops:
        if op.origin.phase is not Phase.FORWARD:
            op = op.rewired([again(v, op.origin.layer) for v in op.inputs], op.outputs, op.origin)
        builder.keep(op)
    return builder.finish(graph.inputs, graph.outputs)


def checkpoint_scans(graph: Graph, target: Target) -> Graph:
    """Runs before differentiation: JAX stacks a scan's residuals where the cut cannot reach."""

    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        if op.name != "scan" or not op.regions or op.has_effects:
            return None
        (body,) = op.regions
        products = [inner for inner in body.ops if inner.name in primitives.PRODUCTS]
        stacked = cost.trips(op) * sum(inner.outputs[0].nbytes for inner in products)
        is_known = all(_may_run_twice(inner) for inner in body.ops)
        if stacked <= target.free_bytes or not is_known:
            return None
        price = sum(cost.repeat_seconds(inner, set(), target) for inner in products)
        keeps_products = cost.trips(op) * price * target.bytes_worth_a_second > stacked
        policy = jax.checkpoint_policies.dots_saveable if keeps_products else None
        inputs, outputs = (
            [Value(v.aval) for v in values] for values in (body.inputs, body.outputs)
        )
        params = {"policy": policy, "differentiated": False}
        call = Op(remat_p, tuple(inputs), tuple(outputs), params, op.origin, (body,))
        wrapped = replace(op, regions=(Graph(call.inputs, (call,), call.outputs),))
        return builder.copy(wrapped, op.inputs, op.origin)

    return rewrite(graph, rule) if target.trades_time else graph


def _may_run_twice(op: Op) -> bool:
    is_random = op.name.startswith("random_")
    return (
        op.name in _REPEATABLE or op.name == "custom_jvp_call" or is_random or bool(axes.links(op))
    )
