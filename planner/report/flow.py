"""Which way gradients go between layers, and where they end."""

from typing import NamedTuple

import networkx as nx

from ir.graph import Value
from planner.pipeline import Program
from planner.report.layers import Layers, Role


class Flow(NamedTuple):
    order: list[str]  # of all layers, each after those that it reads
    edges: set[tuple[str, str]]  # of the layer graph, along which a gradient goes back
    stops: set[str]  # the layers where the backward pass ends


def gradient_flow(program: Program, layers: Layers) -> Flow:
    model = program.model
    working = {name for name, layer in layers.items() if layer.role is not Role.SKIPPED}
    is_pruned = "prune" not in program.switches.disabled
    layer_of: dict[Value, str] = {}
    from_data, read_data, edges = set(model.data), set(), set()
    for op in model.graph.ops:
        layer = op.origin.layer
        if is_pruned:
            mask = layers.activity.operands.get(op, ())
        else:
            mask = tuple(v.is_inexact and op in program.joint.differentiated for v in op.inputs)
        for value, is_active in zip(op.inputs, mask, strict=False):
            if is_active and layer_of.get(value) in working and layer_of[value] != layer:
                edges.add((layer_of[value], layer))
        if not from_data.isdisjoint(op.inputs):
            from_data.update(op.outputs)
            read_data.add(layer)
        layer_of.update(dict.fromkeys(op.outputs, layer))
    # A layer may start early, by preparing a weight or a mask, so its last op gives its place.
    places = {op.origin.layer: position for position, op in enumerate(model.graph.ops)}
    order = nx.lexicographical_topological_sort(layers.to_networkx(), key=places.__getitem__)
    ends = working - {reader for _, reader in edges}
    # A gradient also ends in each layer that only prepares weights, as `A @ B` does.
    return Flow(list(order), edges, ends & read_data or ends)
