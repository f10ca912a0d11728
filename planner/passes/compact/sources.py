"""Tells what follows from the data alone, such as masks and loss weights, from the model's work."""

import enum
from collections.abc import Hashable, Sequence

from ir import primitives
from ir.graph import Graph, Op, Value

_LIGHT = primitives.CHEAP | primitives.CUMULATIVE | {"optimization_barrier", "sort"}
_SAME_BY_PARAMETERS = primitives.CHEAP - {"reduce"}


class Source(enum.IntEnum):
    """What a value depends on. One below `MODEL` is cheap to get before the step runs."""

    NOTHING = 0
    DATA = 1
    MODEL = 2  # weights, random bits or any costly op


def input_sources(graph: Graph, data: Sequence[Value]) -> list[Source]:
    return [Source.DATA if value in data else Source.MODEL for value in graph.inputs]


class Sources:
    """The source of each value in a graph and in its loops."""

    def __init__(self, graph: Graph, inputs: Sequence[Source]) -> None:
        self._of: dict[Value, Source] = {}
        self._first: dict[Value, Value] = {}
        self._follow(graph, inputs, is_in_layer=False)

    def of(self, value: Value) -> Source:
        return self._of.get(value, Source.NOTHING)

    def is_early(self, value: Value) -> bool:
        return self.of(value) < Source.MODEL

    def is_weight(self, value: Value) -> bool:
        """Whether it could be one number for each row, from the data."""
        rank = sum(size > 1 for size in value.shape) if value.size else 0
        return self.of(value) == Source.DATA and 1 <= rank <= 2

    def first_copy(self, value: Value) -> Value:
        """The first early value of its region that is made in the same way from the same ones."""
        return self._first.get(value, value)

    def _follow(self, graph: Graph, inputs: Sequence[Source], is_in_layer: bool) -> None:
        self._of.update(zip(graph.inputs, inputs, strict=True))
        seen: dict[Hashable, Op] = {}
        for op in graph.ops:
            found = max(map(self.of, op.inputs), default=Source.NOTHING)
            if found < Source.MODEL and _is_costly(op):
                found = Source.MODEL
            self._of.update(dict.fromkeys(op.outputs, found))
            if found < Source.MODEL and op.name in _SAME_BY_PARAMETERS:
                key = op.primitive, repr(op.params), *map(self.first_copy, op.inputs)
                self._first.update(zip(op.outputs, seen.setdefault(key, op).outputs, strict=True))
            if op.name in ("scan", "while") and op.regions:
                # The counters of the planner's own loops pick the tiles' data.
                is_own, consts = not (is_in_layer or op.origin.layer), op.params["consts"]
                inner = [
                    self.of(v) if k < consts or (is_own and not v.is_inexact) else Source.MODEL
                    for k, v in enumerate(op.inputs)
                ]
                self._follow(op.regions[0], inner, is_in_layer=not is_own)


def _is_costly(op: Op) -> bool:
    if op.name == "threefry2x32" or op.has_effects:
        return True
    return op.name not in _LIGHT and (op.name != "scan" or any(v.is_inexact for v in op.outputs))
