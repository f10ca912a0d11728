"""Writes a graph as text, one op a line, under a heading for each layer and phase."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ir.graph import Const, Graph, Op, Value

_LONGEST_PARAM = 80
_EVIDENT_PARAMS = {"shape", "new_sizes", "new_dtype", "dtype", "preferred_element_type"}


def format_graph(graph: Graph, input_names: Sequence[str] = ()) -> str:
    names = {value: f"%{name}" for value, name in zip(graph.inputs, input_names, strict=False)}
    return "\n".join(_Printer(names).lines(graph, "program", ""))


def format_type(value: Value) -> str:
    return f"{value.dtype}[{','.join(map(str, value.shape))}]"


def _format_params(op: Op) -> str:
    def shown(key: str, value: Any) -> bool:
        is_default = value is None or value is False
        return not is_default and key not in _EVIDENT_PARAMS and "jaxpr" not in key

    texts = [f"{key}={value}" for key, value in op.params.items() if shown(key, value)]
    texts = [text for text in texts if len(text) <= _LONGEST_PARAM and "\n" not in text]
    return f"[{', '.join(texts)}]" if texts else ""


class _Printer:
    def __init__(self, names: dict[Value, str]) -> None:
        self._names = names
        self._numbers = itertools.count()

    def _use(self, value: Value) -> str:
        if isinstance(value, Const):
            is_number = not value.shape and isinstance(value.dtype, np.dtype)
            if is_number and not isinstance(value.data, jax.core.Tracer):
                return str(np.asarray(value.data, value.dtype))
            return f"constant<{format_type(value)}>"
        if value not in self._names:
            self._names[value] = f"v{next(self._numbers)}"
        return self._names[value]

    def _define(self, value: Value) -> str:
        return f"{self._use(value)}: {format_type(value)}"

    def lines(self, graph: Graph, title: str, indent: str) -> Iterator[str]:
        yield f"{indent}{title}({', '.join(map(self._define, graph.inputs))}):"
        indent += "  "
        heading = None
        for op in graph.ops:
            if op.origin.layer and heading != (op.origin.phase, op.origin.layer):
                heading = op.origin.phase, op.origin.layer
                yield f"{indent}# {heading[0]}: {heading[1]}"
            results = ", ".join(map(self._define, op.outputs)) or "_"
            operands = ", ".join(map(self._use, op.inputs))
            yield f"{indent}{results} = {op.name}{_format_params(op)}({operands})"
            for region in op.regions:
                yield from self.lines(region, "region", indent + "  ")
        yield f"{indent}return {', '.join(map(self._use, graph.outputs))}"
