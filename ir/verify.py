"""Checks that a graph is well formed. The pipeline runs it after every pass."""

from collections.abc import Sequence

from ir.graph import Const, Graph, Op, Value


class MalformedGraphError(Exception):
    """A pass produced a graph that breaks the IR's rules."""


def verify(graph: Graph) -> None:
    defined: set[Value] = set()

    def define(values: Sequence[Value], place: Op | str) -> None:
        for value in values:
            if value in defined or isinstance(value, Const):
                raise MalformedGraphError(f"{_name(place)} defines a value that already exists")
            defined.add(value)

    def use(values: Sequence[Value], place: Op | str) -> None:
        for value in values:
            if value not in defined and not isinstance(value, Const):
                raise MalformedGraphError(f"{_name(place)} reads a value before it is defined")

    define(graph.inputs, "the input list")
    for op in graph.ops:
        use(op.inputs, op)
        define(op.outputs, op)
        for region in op.regions:
            verify(region)
        if op.regions:
            _verify_boundary(op)
    use(graph.outputs, "the output list")


def _name(place: Op | str) -> str:
    return place if isinstance(place, str) else f"{place.name} in layer {place.origin.layer!r}"


def _verify_boundary(op: Op) -> None:
    def types(values: Sequence[Value], stacked_from: int) -> list[object]:
        return [
            (value.dtype, value.shape[1:] if k >= stacked_from else value.shape)
            for k, value in enumerate(values)
        ]

    operands = op.inputs[1:] if op.name == "cond" else op.inputs
    first_x, first_y = len(operands), len(op.outputs)
    if op.name == "scan":
        first_x, first_y = op.params["consts"] + op.params["carries"], op.params["carries"]
    for region in op.regions[:1] if op.name == "while" else op.regions:
        if types(operands, first_x) != types(region.inputs, len(region.inputs)):
            raise MalformedGraphError(f"{_name(op)} has operands that its region does not take")
        if types(op.outputs, first_y) != types(region.outputs, len(region.outputs)):
            raise MalformedGraphError(f"{_name(op)} has results that its region does not give")
    for operand, result in op.carried:
        if types([op.inputs[operand]], 1) != types([op.outputs[result]], 1):
            raise MalformedGraphError(f"{_name(op)} has a carry that changes its type")
