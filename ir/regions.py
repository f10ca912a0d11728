"""Writes loops whose bodies read the values around them."""

from collections.abc import Callable, Sequence

from jax.extend.core import primitives as jax_primitives

from ir.builder import Builder
from ir.dead_code import remove_dead_code
from ir.graph import Const, Graph, Op, Value

# Adds one trip's ops, given the carries and the slices. Returns the carries, then results to stack.
Trip = Callable[[Builder, list[Value]], Sequence[Value]]


class _Region(Builder):
    """Any value that it reads and did not make becomes a constant operand of the loop."""

    def __init__(self, outer: Builder, inputs: Sequence[Value]) -> None:
        super().__init__()
        self.origin = outer.origin
        self.captured: dict[Value, Value] = {}
        self._inputs = set(inputs)

    def resolve(self, value: Value) -> Value:
        value = super().resolve(value)
        if value in self.producer or value in self._inputs or isinstance(value, Const):
            return value
        if value not in self.captured:
            self.captured[value] = Value(value.aval)
            self._inputs.add(self.captured[value])
        return self.captured[value]


def _body(outer: Builder, inputs: list[Value], trip: Trip) -> tuple[list[Value], Graph]:
    region = _Region(outer, inputs)
    outputs = list(map(region.resolve, trip(region, inputs)))
    return list(region.captured), region.finish((*region.captured.values(), *inputs), outputs)


def write_scan(
    builder: Builder,
    trip: Trip,
    carries: Sequence[Value],
    stacks: Sequence[Value],
    *,
    length: int,
    reverse: bool = False,
    unroll: int = 1,
) -> Sequence[Value]:
    inputs = [Value(value.aval) for value in carries]
    inputs += [Value(value.aval.update(shape=value.shape[1:])) for value in stacks]
    consts, body = _body(builder, inputs, trip)
    outputs = [Value(value.aval) for value in carries]
    outputs += [
        Value(value.aval.update(shape=(length, *value.shape)))
        for value in body.outputs[len(carries) :]
    ]
    params = {"consts": len(consts), "carries": len(carries), "length": length}
    params |= {"reverse": reverse, "unroll": unroll}
    operands = (*consts, *carries, *stacks)
    return builder.keep(
        Op(jax_primitives.scan_p, operands, tuple(outputs), params, builder.origin, (body,))
    )


def write_while(
    builder: Builder, trip: Trip, carries: Sequence[Value], most_trips: int
) -> Sequence[Value]:
    """Runs for as long as the last carry is true. `most_trips` is for counting its work."""
    consts, body = _body(builder, [Value(value.aval) for value in carries], trip)
    tested = tuple(Value(value.aval) for value in body.inputs)
    regions = remove_dead_code(body), Graph(tested, (), tested[-1:])
    params = {"consts": len(consts), "carries": len(carries), "length": most_trips}
    outputs = tuple(Value(value.aval) for value in carries)
    return builder.keep(
        Op(jax_primitives.while_p, (*consts, *carries), outputs, params, builder.origin, regions)
    )
