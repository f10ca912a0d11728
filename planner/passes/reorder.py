"""Multiplies chains of matrices in their cheapest order.

`x @ (W + A @ B)` becomes `x @ W + (x @ A) @ B`, so no gradient of `W`'s size is built. Below
float32 that would change the forward result, so there only the backward products are reordered.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax

from ir.builder import Builder, rewrite
from ir.dead_code import remove_dead_code
from ir.graph import Graph, Op, Phase, Value
from planner.passes.contraction import (
    Labelled,
    Labels,
    arranged,
    factors,
    is_plain_product,
    multiply,
    product_flops,
    without_transposes,
)
from planner.target import Target

_DEEPEST_EXPRESSION = 6


class _Term(NamedTuple):
    """One matrix, or the product of two, then multiplied or divided by scalars."""

    matrices: tuple[Labelled, ...]
    scalings: tuple[tuple[Any, Value], ...] = ()


def reorder(graph: Graph, phase: Phase, target: Target) -> Graph:
    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        if not is_plain_product(op) or op.origin.phase is not phase:
            return None
        if phase is Phase.FORWARD and op.outputs[0].is_low_precision:
            return None
        left, right, result = factors(op)
        for other, operand in ((left, right), (right, left)):
            terms = _terms(builder, operand, op, _DEEPEST_EXPRESSION)
            if _pays(terms, other, operand, result, target):
                return [_expand(builder, terms, other, result, op.params["precision"])]
        return None

    return remove_dead_code(rewrite(graph, rule))


def _terms(builder: Builder, operand: Labelled, reader: Op, depth: int) -> list[_Term]:
    """The operand as a sum. It stays whole unless a product is found in it."""
    value, labels = operand = without_transposes(operand, builder.producer)
    op = builder.producer.get(value)
    found: list[_Term] = []
    if op is None or not depth or op.origin.phase is not reader.origin.phase:
        pass
    elif is_plain_product(op) and op.params["precision"] == reader.params["precision"]:
        found = [_Term(factors(op, labels)[:2])]
    elif op.name in ("add", "add_any") and all(v.shape == value.shape for v in op.inputs):
        for addend in op.inputs:
            found += _terms(builder, Labelled(addend, labels), reader, depth - 1)
    elif scaled := _scaled(op):
        inner = _terms(builder, Labelled(scaled[0], labels), reader, depth - 1)
        found = [term._replace(scalings=(*term.scalings, scaled[1])) for term in inner]
    elif op.name == "reshape":
        found = _reshaped_product(builder, op, labels, reader, depth - 1)
    return found if any(len(term.matrices) == 2 for term in found) else [_Term((operand,))]


def _scaled(op: Op) -> tuple[Value, tuple[Any, Value]] | None:
    if op.name in ("mul", "div") and len({value.dtype for value in (*op.inputs, *op.outputs)}) == 1:
        matrix, scalar = op.inputs[::-1] if op.name == "mul" and op.inputs[1].shape else op.inputs
        if matrix.shape and not scalar.shape:
            return matrix, (lax.mul if op.name == "mul" else lax.div, scalar)
    return None


def _reshaped_product(
    builder: Builder, op: Op, labels: Labels, reader: Op, depth: int
) -> list[_Term]:
    """A reshape that only unfolds axes, such as into heads, moves onto the matrices."""
    if op.params["dimensions"] is not None:
        return []
    groups: dict[object, dict[object, int]] = {}
    unfolded = list(zip(labels, op.outputs[0].shape, strict=True))
    for size in op.inputs[0].shape:
        group = groups[object()] = {}
        while unfolded and math.prod(group.values()) < size:
            group.update([unfolded.pop(0)])
        if math.prod(group.values()) != size:
            return []
    if unfolded:
        return []

    def unfold(matrix: Labelled) -> Labelled:
        axes = [a for k, n in matrix.sizes.items() for a in groups.get(k, {k: n}).items()]
        value = builder.reshape(matrix.value, [size for _, size in axes])
        return Labelled(value, tuple(label for label, _ in axes))

    terms = _terms(builder, Labelled(op.inputs[0], tuple(groups)), reader, depth)
    return [term._replace(matrices=tuple(map(unfold, term.matrices))) for term in terms]


def _best_order(term: _Term, other: Labelled, result: Labels) -> tuple[int, Sequence[Labelled]]:
    """The operations for `other` times a term's matrices, and the order to take them in."""
    if len(term.matrices) == 1:
        return product_flops(other.sizes, term.matrices[0].sizes), term.matrices

    def flops(first: Labelled, second: Labelled) -> int:
        sizes = other.sizes | first.sizes
        between = {k: n for k, n in sizes.items() if k in result or k in second.labels}
        return product_flops(sizes) + product_flops(between, second.sizes)

    orders = term.matrices, term.matrices[::-1]
    return min(((flops(*order), order) for order in orders), key=lambda pair: pair[0])


def _pays(
    terms: Sequence[_Term], other: Labelled, operand: Labelled, result: Labels, target: Target
) -> bool:
    """The products must become far cheaper, as the operand may still be built for other readers.

    In a sum, the one plain matrix costs what the whole did before.
    """
    products = [term for term in terms if len(term.matrices) == 2]
    if not products or len(terms) - len(products) > 1:
        return False
    before = product_flops(other.sizes, operand.sizes)
    after = sum(_best_order(term, other, result)[0] for term in products)
    if len(terms) == 1:  # Alone, the inner product is usually dropped as well.
        before = max(before, product_flops(*(m.sizes for m in products[0].matrices)) // 2)
    return target.score(3 * after, 0) < target.score(before, 0)


def _expand(
    builder: Builder, terms: Sequence[_Term], other: Labelled, result: Labels, precision: Any
) -> Value:
    total = None
    for term in terms:
        product, order = other, _best_order(term, other, result)[1]
        for position, matrix in enumerate(order):
            later = [label for each in order[position + 1 :] for label in each.labels]
            kept = [*result, *(label for label in later if label not in result)]
            product = multiply(builder, product, matrix, kept, precision)
        value = arranged(builder, product, result)
        for function, scalar in term.scalings:
            value = builder.call(function, value, scalar)
        total = value if total is None else builder.call(lax.add, total, value)
    assert total is not None
    return total
