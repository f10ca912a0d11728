"""Proves that a loss traced for fewer examples computes the same for each of them.

Python code can read the batch size, so a short batch may have another prefix.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ir.constants import constant_array
from ir.graph import Const, Graph, Op, Value
from ir.jaxpr import from_jaxpr
from planner.staging.rows import Rows, first_block

_Pair = tuple[Value, Value, int | None]  # a value, its likely twin, and their examples' axis


def find_twins(rows: Rows, stored: Sequence[Value], other: Graph, count: int) -> list[Value] | None:
    """The values of `other`, a trace for `count` examples, that are what `stored` are."""
    matcher = _Matcher(rows, other, count)
    twins: list[Value] = []
    for value in stored:
        found = (v for v in matcher.producer if v not in twins and matcher.are_twins(value, v))
        if (twin := next(found, None)) is None:
            return None
        twins.append(twin)
    return twins


class _Matcher:
    def __init__(self, rows: Rows, other: Graph, count: int) -> None:
        self._rows, self._count = rows, count
        self._inputs = dict(zip(rows.graph.inputs, other.inputs, strict=True))
        self.producer = other.producers()

    def are_twins(self, value: Value, twin: Value) -> bool:
        pending: list[_Pair] = [(value, twin, self._rows.axes[value])]
        seen = set(pending)
        for pair in pending:  # Breadth first, as a wrong candidate soon reads another weight.
            operands = self._operands(*pair)
            if operands is None:
                return False
            pending += [each for each in operands if each not in seen]
            seen.update(operands)
        return True

    def _operands(self, value: Value, twin: Value, axis: int | None) -> list[_Pair] | None:
        """The pairs on which this pair's equality rests, or None if it cannot hold."""
        rows, count = self._rows, self._count
        shape = tuple(
            n // rows.count * count if k == axis else n for k, n in enumerate(value.shape)
        )
        if (shape, value.dtype) != (twin.shape, twin.dtype):
            return None
        if isinstance(value, Const) and axis is not None:
            blocks = first_block(value, axis, rows.count), first_block(twin, axis, count)
            return [] if _same_bits(*blocks) else None
        op, other = rows.linker.producer.get(value), self.producer.get(twin)
        if op is None or other is None:
            return [] if self._inputs.get(value) is twin or _same_constant(value, twin) else None
        if op.primitive is not other.primitive or len(op.inputs) != len(other.inputs):
            return None
        if op.outputs.index(value) != other.outputs.index(twin):
            return None
        link = None if axis is None else rows.link_at(op, value, axis)
        axes = link.inputs if link else (None,) * len(op.inputs)
        if [len(v.shape) for v in op.inputs] != [len(v.shape) for v in other.inputs]:
            return None
        resized = rows.linker.piece(op, link, other.inputs, count, rows.count) if link else op
        if not _same_op(resized, other):
            return None
        return list(zip(op.inputs, other.inputs, axes, strict=True))


def _same_op(op: Op, other: Op) -> bool:
    return (
        op.primitive is other.primitive
        and _types(op.inputs) == _types(other.inputs)
        and _types(op.outputs) == _types(other.outputs)
        and op.params.keys() == other.params.keys()
        and all(_same_param(op.params[key], other.params[key]) for key in op.params)
        and len(op.regions) == len(other.regions)
        and all(map(_same_graph, op.regions, other.regions))
    )


def _types(values: Sequence[Value]) -> list[Any]:
    return [(value.shape, value.dtype) for value in values]


def _same_param(param: Any, other: Any) -> bool:
    if hasattr(param, "eqns") and hasattr(other, "eqns"):
        return _same_graph(from_jaxpr(param), from_jaxpr(other))
    if isinstance(param, np.ndarray) or isinstance(other, np.ndarray):
        return np.array_equal(param, other)
    return bool(param == other)


def _same_graph(graph: Graph, other: Graph) -> bool:
    if _types(graph.inputs) != _types(other.inputs) or len(graph.ops) != len(other.ops):
        return False
    twins = dict(zip(graph.inputs, other.inputs, strict=True))

    def are_twins(values: Sequence[Value], others: Sequence[Value]) -> bool:
        pairs = zip(values, others, strict=False)
        same = (twins.get(value) is twin or _same_constant(value, twin) for value, twin in pairs)
        return len(values) == len(others) and all(same)

    for op, twin in zip(graph.ops, other.ops, strict=True):
        if not _same_op(op, twin) or not are_twins(op.inputs, twin.inputs):
            return False
        twins.update(zip(op.outputs, twin.outputs, strict=True))
    return are_twins(graph.outputs, other.outputs)


def _same_constant(value: Value, twin: Value) -> bool:
    if not isinstance(value, Const) or not isinstance(twin, Const):
        return False
    return value.data is twin.data or _same_bits(constant_array(value), constant_array(twin))


def _same_bits(array: Any, other: Any) -> bool:
    return array is not None and other is not None and array.tobytes() == other.tobytes()
