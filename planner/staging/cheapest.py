"""Chooses what to store of the values that belong to one example each."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import networkx as nx
import numpy as np

from ir import primitives
from ir.dead_code import remove_dead_code
from ir.graph import Graph, Op, Value
from planner.cost import count_flops
from planner.staging.rows import Rows

# A cache that saves less of the forward pass than this does not pay for its own copying.
_LEAST_SHARE_SAVED = 0.05
# Adding this share to the forward work that remains is as bad as storing twice as much.
_SHARE_WORTH_THE_STORE = 0.25
# A stored byte weighs as much as this many cheap operations in every step.
_BYTE = 64


def work(ops: Iterable[Op]) -> int:
    """Operations, with an element that is only moved counted as one."""
    return sum(
        max(count_flops(op), sum(value.size for value in op.outputs))
        for op in ops
        if op.name not in primitives.VIEWS
    )


def after(graph: Graph, stored: Sequence[Value]) -> Graph:
    """What is left of a graph when `stored` are given, as its last inputs."""
    given = set(stored)
    ops = (
        op
        if given.isdisjoint(op.outputs)
        else replace(op, outputs=tuple(Value(v.aval) if v in given else v for v in op.outputs))
        for op in graph.ops
    )
    return remove_dead_code(Graph((*graph.inputs, *stored), tuple(ops), graph.outputs))


def cheapest_cut(rows: Rows) -> list[Value]:
    """The values to store, or none if that would save too little."""
    graph = rows.graph

    def work_left(stored: Sequence[Value]) -> int:
        return work(after(graph, stored).ops)

    strict = _minimum_cut(rows, lambda _: None)
    most_left = (1 - _LEAST_SHARE_SAVED) * work(graph.ops)
    if not strict or (least_left := work_left(strict)) > most_left:
        return []
    # A few products, such as the frozen halves of an adapter's layer, may cost less than they fill.
    price = _BYTE * sum(v.nbytes for v in strict) / (_SHARE_WORTH_THE_STORE * max(least_left, 1))
    lenient = _minimum_cut(rows, lambda op: 1 + int(price * work([op])))
    return lenient if work_left(lenient) <= most_left else strict


def _minimum_cut(rows: Rows, price_of_costly: Callable[[Op], int | None]) -> list[Value]:
    """What lies on the side of "step" is there in every step. An edge with no capacity is whole.

    The data costs nothing to keep, so masks and labels stay as the caller's own arrays.
    """
    graph, producer = rows.graph, rows.linker.producer
    made = [value for value in rows.axes if value in producer]
    ops = dict.fromkeys(producer[value] for value in made)
    # Numbers for nodes, so that ties do not fall by the addresses of objects.
    node = {each: k for k, each in enumerate((*made, *ops), 2)}
    once, step = 0, 1
    network: nx.DiGraph[int] = nx.DiGraph()
    network.add_nodes_from((once, step))

    def connect(source: int, target: int, capacity: int | None) -> None:
        network.add_edge(source, target, **({} if capacity is None else {"capacity": capacity}))

    for value in made:
        can_store = isinstance(value.dtype, np.dtype)
        connect(node[producer[value]], node[value], _BYTE * value.nbytes if can_store else None)
    for op in ops:
        is_cheap = op.name in primitives.CHEAP
        connect(once, node[op], 1 + work([op]) if is_cheap else price_of_costly(op))
        for value in filter(node.__contains__, op.inputs):
            connect(node[value], node[op], None)
    read = (*graph.outputs, *(value for op in rows.ends for value in op.inputs))
    for value in filter(node.__contains__, read):
        connect(node[value], step, None)
    try:
        _, (_, each_step) = nx.minimum_cut(network, once, step)
    except nx.NetworkXUnbounded:  # A loop gives keys, which NumPy cannot hold.
        return []
    return [v for v in made if node[v] in each_step and node[producer[v]] not in each_step]
