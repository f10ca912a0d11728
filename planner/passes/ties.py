"""Finds the comparisons that rely on two values having the very same bits.

The gradient of `max(x)` goes where `x == max(x)`. XLA may round a second computation of `x`
otherwise, and then no entry equals a maximum that was kept from the first.
"""

from collections.abc import Iterator, Mapping

from ir import primitives
from ir.graph import Graph, Op, Phase, Value

_COMPARISONS = frozenset({"eq", "ge", "gt", "le", "lt", "ne"})
# Each entry of their results is an entry of an operand.
_SELECTIONS = primitives.MOVES | {
    *("clamp", "convert_element_type", "cummax", "cummin", "max", "min", "reduce_max"),
    *("reduce_min", "reduce_window_max", "reduce_window_min", "select_n", "sort", "top_k"),
}


def tied_ops(graph: Graph) -> Iterator[tuple[Op, Op]]:
    """Pairs of forward ops such that the first may be done again only if the second is too."""
    producer = graph.producers()
    for op in graph.ops:
        if op.name not in _COMPARISONS or not op.inputs[0].is_inexact:
            continue
        first, second = (_selected_from(value, producer) for value in op.inputs)
        shared = [value for value in first if value in second and value in producer]
        selected = [*_after(shared, first), *_after(shared, second)]
        between = [producer[value] for value in selected]
        is_forward = op.origin.phase is Phase.FORWARD
        for leader in [op] if is_forward else [producer[value] for value in shared]:
            yield from ((leader, each) for each in between if each.origin.phase is Phase.FORWARD)


def _selected_from(value: Value, producer: Mapping[Value, Op]) -> dict[Value, list[Value]]:
    """The values whose entries can reach `value` unchanged, each with those it goes into."""
    found: dict[Value, list[Value]] = {value: []}
    pending = [value]
    while pending:
        result = pending.pop()
        if (op := producer.get(result)) is not None and op.name in _SELECTIONS:
            for operand in (v for v in op.inputs if v.is_inexact):
                if operand not in found:
                    pending.append(operand)
                found.setdefault(operand, []).append(result)
    return found


def _after(shared: list[Value], goes_into: Mapping[Value, list[Value]]) -> list[Value]:
    found, pending = dict.fromkeys(shared), list(shared)
    while pending:
        fresh = [value for value in goes_into[pending.pop()] if value not in found]
        found.update(dict.fromkeys(fresh))
        pending += fresh
    return list(found)[len(shared) :]
