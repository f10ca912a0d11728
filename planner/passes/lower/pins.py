"""Tells XLA's CPU back end which results to store, where its own fusion does harm.

It copies a cheap op into each of its readers, so a residual stream becomes a sum over all earlier
layers, worked out anew in each, and a one-byte mask keeps its float input alive. It also fuses
ops into a matrix product, which then runs at half speed. A GPU needs only `separate_products`.
"""

from collections.abc import Mapping

from jax import lax

from ir import primitives
from ir.builder import Builder
from ir.graph import Graph, Op, Phase, Value
from planner.passes.lower.separate_products import separate_products
from planner.target import Target


def pin(graph: Graph, target: Target) -> Graph:
    if target.platform == "gpu":
        return separate_products(graph, target)
    if target.platform != "cpu" or not target.is_one_device:
        return graph
    consumers = graph.consumers()
    builder = Builder()
    # For each result that would be fused, the stored arrays that it is computed from.
    roots: dict[Value, frozenset[Value]] = {}
    for op in graph.ops:
        builder.keep(op.with_regions(pin(region, target) for region in op.regions))
        if len(op.outputs) != 1:
            continue
        (value,) = op.outputs
        if op.name in primitives.ELEMENTWISE | primitives.VIEWS:
            roots[value] = frozenset().union(*(roots.get(v, {v}) for v in op.inputs))
        if op.name in primitives.VIEWS or value.nbytes < target.smallest_pinned_bytes:
            continue
        if value in roots:
            is_pinned = _is_worth_storing(op, _readers(value, consumers), roots[value])
        else:
            is_pinned = op.name == "dot_general" and value.nbytes > target.cache_bytes
        if is_pinned:
            builder.origin = op.origin
            builder.replace([value], [builder.call(lax.optimization_barrier, value)])
            roots.pop(value, None)
    return builder.finish(graph.inputs, graph.outputs)


def _readers(value: Value, consumers: Mapping[Value, list[Op]]) -> list[Op]:
    found, pending = [], list(consumers.get(value, ()))
    while pending:
        op = pending.pop()
        if op.name in ("reshape", "squeeze"):
            pending += consumers.get(op.outputs[0], ())
        else:
            found.append(op)
    return found


def _is_worth_storing(op: Op, readers: list[Op], roots: frozenset[Value]) -> bool:
    is_forward = op.origin.phase is Phase.FORWARD
    is_kept = is_forward and any(reader.origin.phase is not Phase.FORWARD for reader in readers)
    feeds_product = any(reader.name == "dot_general" for reader in readers)
    reads_more = sum(root.nbytes for root in roots) >= 2 * op.outputs[0].nbytes
    return is_kept or feeds_product or (len(readers) > 1 and reads_more)
