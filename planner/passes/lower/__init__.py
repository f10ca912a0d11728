"""Writes ops in the forms that the back end runs fast."""

from ir.graph import Graph
from planner.passes.lower.convolutions import lower_convolutions
from planner.passes.lower.operand_order import order_operands
from planner.passes.lower.picks import lower_picks
from planner.passes.lower.products import lower_products
from planner.target import Target


def lower(graph: Graph, target: Target) -> Graph:
    if target.platform == "gpu":  # cuBLAS and cuDNN choose their own layouts.
        return order_operands(lower_picks(graph))
    if target.platform != "cpu":
        return graph
    return lower_convolutions(lower_products(lower_picks(graph)), target)
