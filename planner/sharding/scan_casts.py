"""Inside a user's `shard_map`, makes a scan's weights vary ahead of the scan, not in each trip.

The derivative of that cast is a `psum`. In the body it would run in every trip, for frozen slices
of a stack too, and keep the scan from being tiled.
"""

from collections.abc import Mapping, Sequence

from ir import compat, primitives
from ir.builder import Builder, rewrite
from ir.graph import Graph, Op, Value
from planner.sharding.varying import NOWHERE, Varying, vary


def cast_outside_scans(graph: Graph) -> Graph:
    """`graph` is a forward graph with the types that it was traced with."""
    return rewrite(graph, _cast_outside)


def _cast_outside(builder: Builder, op: Op) -> Sequence[Value] | None:
    if op.name not in ("scan", "remat2") or not op.regions:  # A body is often a checkpoint.
        return None
    (body,), carried = op.regions, {operand for operand, _ in op.carried}
    readers, inner = body.consumers(), Builder()
    operands, inputs = list(op.inputs), list(body.inputs)
    for k, value in enumerate(body.inputs):
        if k not in carried and value.is_inexact and (axes := _cast_axes(value, body, readers)):
            operands[k] = _cast(builder, operands[k], axes)
            inputs[k] = Value(compat.varying_like(value.aval, operands[k].aval))
            inner.replace([value], [inputs[k]])
    if tuple(inputs) == body.inputs:
        return None
    for each in body.ops:
        _retype(inner, each)
    return builder.copy(op.with_regions([inner.finish(inputs, body.outputs)]), operands, op.origin)


def _cast_axes(weight: Value, body: Graph, readers: Mapping[Value, list[Op]]) -> Varying:
    """The axes that every use of `weight` is cast to, after cheap ops on weights alone."""
    found, pending, seen = [], [weight], {weight}
    while pending:
        if (value := pending.pop()) in body.outputs:
            return NOWHERE
        for op in readers.get(value, ()):
            if op.name == "pvary":
                found.append(frozenset(op.params["axes"]))
            elif op.name in primitives.CHEAP | primitives.PRODUCTS:
                pending += [result for result in op.outputs if result not in seen]
                seen.update(op.outputs)
            else:
                return NOWHERE
    return frozenset.intersection(*found) if found else NOWHERE


def _retype(builder: Builder, op: Op) -> None:
    """Adds `op`, with all its operands varying as much as any now does."""
    builder.origin, operands = op.origin, builder.resolved(op).inputs
    before, now = (
        NOWHERE.union(*(compat.varying_axes(value.aval) for value in values))
        for values in (op.inputs, operands)
    )
    if op.name == "pvary" and now != before:
        builder.replace(op.outputs, [_cast(builder, operands[0], frozenset(op.params["axes"]))])
    elif now != before:
        cast = [_cast(builder, value, now) for value in operands]
        results = [Value(compat.varying_like(value.aval, cast[0].aval)) for value in op.outputs]
        builder.replace(op.outputs, builder.keep(op.rewired(cast, results, op.origin)))
    else:
        builder.keep(op)


def _cast(builder: Builder, value: Value, axes: Varying) -> Value:
    return builder.call(vary, value, axes=tuple(sorted(axes)))
