"""Has Graphviz place boxes and route edges. It is given numbers, never a layer's name."""

import functools
from typing import NamedTuple

import networkx as nx

Point = tuple[float, float]
Edge = tuple[int, int]

_POINTS_AN_INCH = 72
_MARGIN = 4


class Layout(NamedTuple):
    """In pixels, from the top left."""

    size: Point
    corners: list[Point]
    routes: dict[Edge, list[Point]]  # a start, then three points for each cubic curve


@functools.lru_cache(maxsize=64)
def lay_out(sizes: tuple[Point, ...], edges: tuple[Edge, ...]) -> Layout:
    import pygraphviz  # Loading Graphviz takes time, and few programs draw.

    graph = pygraphviz.AGraph(directed=True, ranksep=0.36, nodesep=0.25)
    graph.node_attr.update(shape="box", fixedsize="true", label="")
    graph.edge_attr.update(dir="none")
    for node, (width, height) in enumerate(sizes):
        graph.add_node(node, width=width / _POINTS_AN_INCH, height=height / _POINTS_AN_INCH)
    main_paths = nx.transitive_reduction(nx.DiGraph(list(edges)))
    for edge in edges:  # Shortcuts bend around the rest.
        graph.add_edge(*edge, weight=8 if main_paths.has_edge(*edge) else 1)
    graph.layout(prog="dot")
    left, bottom, right, top = map(float, graph.graph_attr["bb"].split(","))

    def point(text: str) -> Point:
        x, y = map(float, text.split(","))
        return x - left + _MARGIN, top - y + _MARGIN

    centres = [point(graph.get_node(node).attr["pos"]) for node in range(len(sizes))]
    return Layout(
        (right - left + 2 * _MARGIN, top - bottom + 2 * _MARGIN),
        [(x - w / 2, y - h / 2) for (x, y), (w, h) in zip(centres, sizes, strict=True)],
        {edge: list(map(point, graph.get_edge(*edge).attr["pos"].split())) for edge in edges},
    )
