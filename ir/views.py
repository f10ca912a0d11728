"""networkx views of a graph. The graph stays the truth; a view is derived, then thrown away."""

from collections.abc import Iterable, Iterator

import networkx as nx

from ir.graph import Graph, Op, Value


def operand_targets(op: Op, position: int) -> list[Value]:
    """The values that an operand flows straight into: results, or the inputs of regions."""
    if op.name == "stop_gradient":
        return []
    if op.name == "optimization_barrier":
        return [op.outputs[position]]
    if not op.regions:
        return list(op.outputs)
    from_end = position - len(op.inputs)
    targets = [r.inputs[from_end] for r in op.regions if -from_end <= len(r.inputs)]
    if op.name == "while" or op.params.get("length") == 0:  # the loop may make no trip
        targets += [op.outputs[result] for operand, result in op.carried if operand == position]
    return targets


def _flows(op: Op) -> Iterator[tuple[Value, Value]]:
    for position, operand in enumerate(op.inputs):
        for target in operand_targets(op, position):
            yield operand, target
    for region in op.regions[:1] if op.name == "while" else op.regions:
        yield from zip(region.outputs, op.outputs, strict=True)
        for position, result in op.carried:
            yield region.outputs[result], region.inputs[position]


def gradient_view(graph: Graph) -> "nx.DiGraph[Value]":
    """Values, with an edge wherever a derivative might flow.

    Regions are laid flat and a loop's carries close a cycle, so plain reachability finds the
    loop's fixed point.
    """
    view: nx.DiGraph[Value] = nx.DiGraph()
    view.add_nodes_from((*graph.inputs, *graph.outputs))
    view.add_edges_from(
        (source, target)
        for op in graph.walk()
        for source, target in _flows(op)
        if source.is_inexact and target.is_inexact
    )
    return view


def reachable(view: "nx.DiGraph[Value]", starts: Iterable[Value]) -> set[Value]:
    """`starts` and everything after them."""
    return {value for layer in nx.bfs_layers(view, list(starts)) for value in layer}


def layer_view(graph: Graph) -> "nx.DiGraph[str]":
    """Layers in the order that they start, each after those it reads, with an edge from them."""
    view: nx.DiGraph[str] = nx.DiGraph()
    layer_of: dict[Value, str] = {}
    for op in graph.ops:
        layer = op.origin.layer
        view.add_node(layer)
        view.add_edges_from(
            (layer_of[value], layer) for value in op.inputs if layer_of.get(value, layer) != layer
        )
        layer_of.update(dict.fromkeys(op.outputs, layer))
    # A layer may prepare its random key long before it starts on the batch.
    starts = {layer: k for k, layer in enumerate(view)}
    ordered: nx.DiGraph[str] = nx.DiGraph()
    ordered.add_nodes_from(nx.lexicographical_topological_sort(view, key=starts.__getitem__))
    ordered.add_edges_from(view.edges)
    return ordered
