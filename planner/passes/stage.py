"""Brings a forward graph into the form in which its frozen prefix is longest and ends thinnest."""

from collections.abc import Mapping, Sequence

from jax import lax

from ir import primitives
from ir.builder import Builder, rewrite
from ir.dead_code import remove_dead_code
from ir.graph import Graph, Op, Value
from planner.derivatives import Derivatives
from planner.passes.inline import inline_calls
from planner.passes.narrow import narrow
from planner.passes.prune import prune
from planner.passes.simplify import simplify_indexing
from planner.passes.split import split
from planner.passes.unflatten import unflatten
from planner.pipeline import Selection
from planner.staging.cheapest import work
from planner.staging.rows import Rows, changing_values
from planner.switches import Switches


def stage(
    graph: Graph,
    selected: Selection,
    changing: Mapping[Value, str],
    data: Sequence[Value],
    switches: Switches,
) -> Rows:
    """`changing` names the inputs that differ from step to step, the selected ones among them.

    The result's graph has the same values and, for `selected`, the same derivatives.
    """
    parts = {v: index.box(v.shape) for v, index in selected.items() if index is not None}
    graph = _open_first_checkpoints(remove_dead_code(graph), changing, data)
    graph = simplify_indexing(rewrite(graph, _tile_as_broadcast))
    if "split" not in switches.disabled:
        graph = split(graph, parts)
    graph = simplify_indexing(_open_frozen_calls(graph, changing_values(graph, changing, parts)))
    if "narrow" not in switches.disabled:
        graph = _narrowed(graph, list(selected))
    return Rows(graph, data, changing_values(graph, changing, parts), data[0].shape[0])


def _open_first_checkpoints(
    graph: Graph, changing: Mapping[Value, str], data: Sequence[Value]
) -> Graph:
    """A checkpoint that reads no trained activation may hold the end of the prefix."""
    while any(op.name == "remat2" for op in graph.ops):
        from_data = changing_values(graph, dict.fromkeys(data, "data"), {})
        late = from_data.keys() & changing_values(graph, changing, {}).keys()
        builder, is_done = Builder(), True
        for op in graph.ops:
            if op.name == "remat2" and not op.has_effects and late.isdisjoint(op.inputs):
                inputs, is_done = builder.resolved(op).inputs, False
                builder.replace(op.outputs, builder.inline(op.regions[0], inputs, op.origin))
            else:
                builder.keep(op)
        if is_done:
            break
        graph = builder.finish(graph.inputs, graph.outputs)
    return graph


def _tile_as_broadcast(builder: Builder, op: Op) -> Sequence[Value] | None:
    """A class token tiled over the batch is the same for each example, as a broadcast shows."""
    if op.name != "tile" or len(op.inputs[0].shape) != len(shape := op.outputs[0].shape):
        return None
    if any(old not in (1, new) for old, new in zip(op.inputs[0].shape, shape, strict=True)):
        return None
    axes = tuple(range(len(shape)))
    return [builder.call(lax.broadcast_in_dim, *op.inputs, shape=shape, broadcast_dimensions=axes)]


def _open_frozen_calls(graph: Graph, changing: Mapping[Value, str]) -> Graph:
    """No derivative passes through these, so their custom rules are of no use."""
    frozen = {value for op in graph.ops for value in op.outputs if value not in changing}

    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        if frozen.isdisjoint(op.outputs) or not (op.regions or op.name in primitives.CUSTOM_RULES):
            return None
        return builder.inline(inline_calls(Graph(op.inputs, (op,), op.outputs)), op.inputs)

    return rewrite(graph, rule)


def _narrowed(graph: Graph, selected: Sequence[Value]) -> Graph:
    """A gradient that is zero must not become none at all: weight decay tells them apart."""
    narrowed, derivatives = narrow(unflatten(graph)), Derivatives()

    def trained(each: Graph) -> list[Value]:
        return list(filter(prune(each, selected, derivatives).needs_cotangent, selected))

    is_smaller = work(narrowed.ops) < work(graph.ops)
    return narrowed if is_smaller and trained(narrowed) == trained(graph) else graph
