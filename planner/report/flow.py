"""Which way gradients go between layers, and where they end."""

from typing import NamedTuple

import networkx as nx

from ir.graph import Graph, Value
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
    from_data = set(model.data)
    read_data: set[str] = set()
    passing: set[str] = set()  # a gradient towards the data; one towards weights alone ends there
    edges = set()
    for op in model.graph.ops:
        layer = op.origin.layer
        if is_pruned:
            mask = layers.activity.operands.get(op, ())
        else:
            mask = tuple(v.is_inexact and op in program.joint.differentiated for v in op.inputs)
        for value, is_active in zip(op.inputs, mask, strict=False):
            if is_active and layer_of.get(value) in working and layer_of[value] != layer:
                edges.add((layer_of[value], layer))
                passing.update([layer] * (value in from_data))
        if not from_data.isdisjoint(op.inputs):
            from_data.update(op.outputs)
            read_data.add(layer)
        layer_of.update(dict.fromkeys(op.outputs, layer))
    stops = (working & read_data) - passing or working - {reader for _, reader in edges}
    return Flow(_order(model.graph, layers, read_data), edges, stops)


def _order(graph: Graph, layers: Layers, read_data: set[str]) -> list[str]:
    """By each layer's last op. Work on weights alone may run early, but stands by its reader."""
    view = layers.to_networkx()
    places = {op.origin.layer: position for position, op in enumerate(graph.ops)}
    for name in reversed(list(nx.topological_sort(view))):
        if name not in read_data:
            places[name] = min(map(places.__getitem__, view[name]), default=places[name])
    return list(nx.lexicographical_topological_sort(view, key=places.__getitem__))
