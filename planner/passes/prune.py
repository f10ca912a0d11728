"""Finds the backward work that has a gradient source and reaches the loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import networkx as nx

from ir.graph import Graph, Op, Value
from ir.views import gradient_view, operand_targets, reachable
from planner.derivatives import Derivatives, Mask


@dataclass(frozen=True)
class Activity:
    """What `differentiate` emits, and the facts behind it."""

    operands: dict[Op, Mask]  # the operands that need a cotangent, for each op that has any
    has_source: set[Value]
    reaches_loss: set[Value]

    def needs_cotangent(self, value: Value) -> bool:
        return value in self.has_source and value in self.reaches_loss


def prune(graph: Graph, sources: Sequence[Value], derivatives: Derivatives) -> Activity:
    """`graph`'s first output is the loss."""
    view = gradient_view(graph)
    # The view's edges are only possible ones. Ask JAX about those that would matter.
    possible = _activity(graph, view, sources)
    for op, active in possible.operands.items():
        if not op.regions:
            seeded = tuple(map(possible.needs_cotangent, op.outputs))
            view.remove_edges_from(_zero_edges(op, active, seeded, derivatives))
    return _activity(graph, view, sources)


def _activity(graph: Graph, view: "nx.DiGraph[Value]", sources: Sequence[Value]) -> Activity:
    has_source = reachable(view, sources)
    reaches_loss = reachable(view.reverse(copy=False), graph.outputs[:1])

    def is_active(op: Op, position: int) -> bool:
        operand = op.inputs[position]
        return operand in has_source and any(
            target in reaches_loss and view.has_edge(operand, target)
            for target in operand_targets(op, position)
        )

    masks = {op: tuple(is_active(op, k) for k in range(len(op.inputs))) for op in graph.walk()}
    return Activity({op: mask for op, mask in masks.items() if any(mask)}, has_source, reaches_loss)


def _zero_edges(
    op: Op, active: Mask, seeded: Mask, derivatives: Derivatives
) -> set[tuple[Value, Value]]:
    """The edges along which the op's own rule gives no derivative, as `floor`'s does."""
    try:
        derivative = derivatives.of(op, active, seeded)
    except Exception:  # Another cut may yet make the op dead. If not, `differentiate` raises.
        return set()
    if any(inner.has_effects for inner in derivative.backward.ops):
        return set()
    results = list(compress(op.outputs, seeded))
    flows = zip(derivative.receivers, derivative.sources(len(results)), strict=True)
    real = {(op.inputs[position], results[k]) for position, seeds in flows for k in seeds}
    return {(x, y) for x in compress(op.inputs, active) for y in results} - real
