"""Matrix products with labelled axes, as in `einsum`, for the passes that rearrange them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax import lax

from ir.axes import other_axes
from ir.builder import Builder
from ir.graph import Op, Value

Labels = tuple[object, ...]


class Labelled(NamedTuple):
    value: Value
    labels: Labels

    @property
    def sizes(self) -> dict[object, int]:
        return dict(zip(self.labels, self.value.shape, strict=True))


def factors(op: Op, result: Labels | None = None) -> tuple[Labelled, Labelled, Labels]:
    """A `dot_general`'s operands and its result's labels, which are new unless given."""
    (left_sum, right_sum), (left_batch, right_batch) = op.params["dimension_numbers"]
    labels = tuple(object() for _ in op.outputs[0].shape) if result is None else result
    summed, rest = [object() for _ in left_sum], iter(labels[len(left_batch) :])

    def label(value: Value, sums: Sequence[int], batch: Sequence[int]) -> Labelled:
        by_axis = dict(zip((*sums, *batch), (*summed, *labels), strict=False))
        by_axis.update({axis: next(rest) for axis in other_axes(len(value.shape), sums, batch)})
        return Labelled(value, tuple(by_axis[axis] for axis in range(len(value.shape))))

    left = label(op.inputs[0], left_sum, left_batch)
    return left, label(op.inputs[1], right_sum, right_batch), labels


def is_plain_product(op: Op) -> bool:
    """A product of one floating type, with no algorithm that a rearrangement would lose."""
    if op.name != "dot_general" or not op.outputs[0].is_inexact:
        return False
    values = (*op.inputs, *op.outputs)
    has_algorithm = not isinstance(op.params["precision"], tuple | None)
    return len({v.dtype for v in values}) == 1 and all(v.size for v in values) and not has_algorithm


def without_transposes(operand: Labelled, producer: Mapping[Value, Op]) -> Labelled:
    while (op := producer.get(operand.value)) is not None and op.name == "transpose":
        by_source = sorted(zip(op.params["permutation"], operand.labels, strict=True))
        operand = Labelled(op.inputs[0], tuple(label for _, label in by_source))
    return operand


def product_flops(*operands: Mapping[object, int]) -> int:
    return 2 * math.prod({k: size for sizes in operands for k, size in sizes.items()}.values())


def multiply(
    builder: Builder, left: Labelled, right: Labelled, kept: Sequence[object], precision: Any
) -> Labelled:
    """Sums over the shared labels that are not `kept`. The result's order is `dot_general`'s."""
    shared = [label for label in left.labels if label in right.labels]
    batch = [label for label in kept if label in shared]
    summed = [label for label in shared if label not in kept]
    numbers = tuple(
        tuple(tuple(map(side.labels.index, group)) for side in (left, right))
        for group in (summed, batch)
    )
    value = builder.call(
        lax.dot_general, left.value, right.value, dimension_numbers=numbers, precision=precision
    )
    free = (label for label in (*left.labels, *right.labels) if label not in shared)
    return Labelled(value, (*batch, *free))


def arranged(builder: Builder, operand: Labelled, labels: Sequence[object]) -> Value:
    if tuple(labels) == operand.labels:
        return operand.value
    return builder.transpose(operand.value, list(map(operand.labels.index, labels)))
