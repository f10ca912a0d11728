"""Builds a stack of low-rank products, such as `W + A @ B` for all layers, one layer at a time.

Each layer's sum then meets the product that reads it, where `reorder` can do without it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ir import primitives
from ir.builder import Builder, rewrite
from ir.dead_code import remove_dead_code
from ir.graph import Const, Graph, Op, Value

_DEEPEST_EXPRESSION = 8


def by_layer(graph: Graph) -> Graph:
    return remove_dead_code(rewrite(graph, _rule))


def _rule(builder: Builder, op: Op) -> Sequence[Value] | None:
    if op.name == "scan" and op.regions:
        return _inside_scan(builder, op)
    cut = builder.producer.get(op.inputs[0]) if op.name == "squeeze" else None
    if cut is not None and cut.name == "slice" and tuple(op.params["dimensions"]) == (0,):
        stack, rows = cut.inputs[0], [int(cut.params["start_indices"][0])]
        if stack.shape[1:] != op.outputs[0].shape:
            return None
    elif op.name == "unstack" and op.params["axis"] == 0:
        stack, rows = op.inputs[0], list(range(len(op.outputs)))
    else:
        return None
    if not (makers := _low_rank_makers(stack, builder.producer)):
        return None

    def layer(row: int) -> Value:
        def read(value: Value) -> Value:
            if not value.shape:
                return value
            return builder.reshape(builder.slice(value, 0, row, row + 1), value.shape[1:])

        return _one_layer(builder, stack, makers, read)

    return list(map(layer, rows))


def _inside_scan(builder: Builder, op: Op) -> Sequence[Value] | None:
    (body,), first_x = op.regions, op.params["consts"] + op.params["carries"]
    inner, kept = Builder(), []
    operands: dict[Value, Value] = {}  # what each new operand is in the body

    def read(value: Value) -> Value:
        if isinstance(value, Const) and not value.shape:
            return value
        return operands.setdefault(value, value.resized(value.shape[1:]))

    for position, (stack, row) in enumerate(zip(op.inputs, body.inputs, strict=True)):
        if position >= first_x and (makers := _low_rank_makers(stack, builder.producer)):
            inner.replace([row], [_one_layer(inner, stack, makers, read)])
        else:
            kept.append((stack, row))
    if not inner.ops:
        return None
    for each in body.ops:
        inner.keep(each)
    scalars = [pair for pair in operands.items() if not pair[0].shape]
    stacks = [pair for pair in operands.items() if pair[0].shape]
    outside, inside = zip(*scalars, *kept, *stacks, strict=True)
    params = {**op.params, "consts": op.params["consts"] + len(scalars)}
    moved = replace(op, params=params, regions=(inner.finish(inside, body.outputs),))
    return builder.copy(moved, outside, op.origin)


def _low_rank_makers(stack: Value, producer: Mapping[Value, Op]) -> dict[Value, Op]:
    """The ops that make it layer by layer, if one is a product larger than its factors."""
    makers: dict[Value, Op] = {}
    values = [stack]
    for _ in range(_DEEPEST_EXPRESSION):
        ops = {v: op for v in values if (op := producer.get(v)) and _layer_params(op) is not None}
        makers |= ops
        values = [operand for op in ops.values() for operand in op.inputs]
    products = (op for op in makers.values() if op.name == "dot_general")
    grows = any(op.outputs[0].size > sum(v.size for v in op.inputs) for op in products)
    return makers if grows else {}


def _layer_params(op: Op) -> Mapping[str, Any] | None:
    """The op's parameters without the first axis, if it treats each index of that alike."""
    shape = op.outputs[0].shape
    if len(op.outputs) != 1 or not shape:
        return None
    if op.name in primitives.ELEMENTWISE:
        return op.params if all(v.shape[:1] in ((), shape[:1]) for v in op.inputs) else None
    if op.name == "transpose" and op.params["permutation"][0] == 0:
        return {"permutation": tuple(axis - 1 for axis in op.params["permutation"][1:])}
    if op.name == "dot_general":
        summed, batch = op.params["dimension_numbers"]
        if all(tuple(side[:1]) == (0,) for side in batch):
            groups = summed, [side[1:] for side in batch]
            numbers = tuple(tuple(tuple(k - 1 for k in side) for side in group) for group in groups)
            return {**op.params, "dimension_numbers": numbers}
    return None


def _one_layer(
    builder: Builder, stack: Value, makers: Mapping[Value, Op], read: Callable[[Value], Value]
) -> Value:
    """`read` gives one layer of a value that none of `makers` makes, or a scalar whole."""
    made: dict[Value, Value] = {}

    def make(value: Value) -> Value:
        if value not in made and value in makers:
            op = makers[value]
            result = value.resized(value.shape[1:])
            smaller = replace(op, outputs=(result,), params=_layer_params(op) or {})
            (made[value],) = builder.copy(smaller, list(map(make, op.inputs)), op.origin)
        elif value not in made:
            made[value] = read(value)
        return made[value]

    return make(stack)
