"""Writes matrix products so that XLA's CPU back end need not transpose their large operands.

It reads a left operand as (batch, rows, sum) and a right one with the sum next to last or last.
Any other order costs a copy, into which it also fuses, and so repeats, the ops before.
"""

from collections import Counter
from collections.abc import Sequence

from ir.builder import Builder, rewrite
from ir.dead_code import remove_dead_code
from ir.graph import Graph, Op, Value
from planner.passes.contraction import (
    Labelled,
    Labels,
    arranged,
    factors,
    is_plain_product,
    multiply,
    without_transposes,
)


def lower_products(graph: Graph) -> Graph:
    reads = Counter(value for op in graph.walk() for value in op.inputs)
    reads.update(graph.outputs)
    shared: set[Value] = set()  # products that one reader may not write again in its own order

    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        if (result := _rearranged(builder, op, shared)) is None:
            return None
        if reads[op.outputs[0]] > 1:
            labelled = Labelled(result, tuple(range(len(result.shape))))
            shared.add(without_transposes(labelled, builder.producer).value)
        return [result]

    return remove_dead_code(rewrite(graph, rule))


def _rearranged(builder: Builder, op: Op, shared: set[Value]) -> Value | None:
    if op.name == "transpose":
        result = tuple(range(len(op.outputs[0].shape)))
        order = op.params["permutation"]
        source = Labelled(op.inputs[0], tuple(sorted(result, key=order.__getitem__)))
        source = without_transposes(source, builder.producer)
        maker = builder.producer.get(source.value)
        if maker is None or not is_plain_product(maker) or source.value in shared:
            return arranged(builder, source, result)
        return _product(builder, maker, source.labels, result)
    if is_plain_product(op):
        result = tuple(range(len(op.outputs[0].shape)))
        return _product(builder, op, result, result)
    return None


def _product(builder: Builder, op: Op, labels: Labels, wanted: Labels) -> Value:
    left, right = (without_transposes(each, builder.producer) for each in factors(op, labels)[:2])
    left, right = min((left, right), (right, left), key=lambda pair: _copied(pair, wanted, op))
    return arranged(builder, multiply(builder, left, right, wanted, op.params["precision"]), wanted)


def _copied(pair: tuple[Labelled, Labelled], wanted: Labels, op: Op) -> int:
    """The elements that XLA would transpose for this order of operands."""
    left, right = pair
    sizes = left.sizes | right.sizes

    def real(labels: Sequence[object]) -> list[object]:
        return [label for label in labels if sizes[label] > 1]

    shared = [label for label in real(left.labels) if label in right.labels]
    batch = [label for label in wanted if label in shared]
    summed = [label for label in shared if label not in batch]
    rows, columns = ([k for k in real(side.labels) if k not in shared] for side in (left, right))
    right_orders = [*batch, *summed, *columns], [*batch, *columns, *summed]
    return (
        left.value.size * (real(left.labels) != [*batch, *rows, *summed])
        + right.value.size * (real(right.labels) not in right_orders)
        + op.outputs[0].size * (real(wanted) != [*batch, *rows, *columns])
    )
