"""Multiplies chains of matrices in their cheapest order.

`x @ (W + A @ B)` becomes `x @ W + (x @ A) @ B`, so no gradient of `W`'s size is built. Below
float32 that would change the forward result, so there only the backward products are reordered.
Once `narrow` has left a block one query, `q @ (x @ W).T` likewise becomes `(q @ W.T) @ x.T`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax import lax

from ir.builder import Builder, rewrite
from ir.dead_code import remove_dead_code
from ir.graph import Graph, Op, Phase, Value
from planner.cost import count_flops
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
_SEARCHED = ("add", "add_any", "div", "mul", "reshape", "transpose")

_Groups = Mapping[object, Mapping[object, int]]


class _Reader(NamedTuple):
    """What a product must have in common with the one that reads it."""

    precision: Any
    phase: Phase | None


class _Term(NamedTuple):
    """One matrix, or the product of two, then multiplied or divided by scalars."""

    matrices: tuple[Labelled, ...]
    product: Value | None = None
    scalings: tuple[tuple[Any, Value], ...] = ()


def reorder(graph: Graph, phase: Phase, target: Target) -> Graph:
    """The backward phase has the whole program, so it may regroup forward products too."""
    readers: dict[Value, list[Op]] = {}
    for op in graph.walk():
        for value in op.inputs:
            readers.setdefault(value, []).append(op)

    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        if not is_plain_product(op):
            return None
        is_rounded = op.outputs[0].is_low_precision
        if is_rounded and (phase, op.origin.phase) != (Phase.BACKWARD, Phase.BACKWARD):
            return None
        reader = _Reader(op.params["precision"], Phase.BACKWARD if is_rounded else None)
        left, right, result = factors(op)
        for pair in ((left, right), (right, left)):
            if not _has_product(builder, pair[1].value, _DEEPEST_EXPRESSION):
                continue
            other, operand, labels = _unmerged(builder, *pair, result)
            terms = _terms(builder, operand, reader, _DEEPEST_EXPRESSION)
            if _pays(terms, other, operand, labels, readers, target):
                total = _expand(builder, terms, other, operand, labels, reader.precision)
                return [builder.reshape(total, op.outputs[0].shape)]
        return None

    return remove_dead_code(rewrite(graph, rule))


def _has_product(builder: Builder, value: Value, depth: int) -> bool:
    """A quick test that spares most products the search."""
    op = builder.producer.get(value)
    if op is None or not depth or op.name not in _SEARCHED:
        return op is not None and op.name == "dot_general"
    return any(_has_product(builder, operand, depth - 1) for operand in op.inputs)


def _unmerged(
    builder: Builder, other: Labelled, operand: Labelled, result: Labels
) -> tuple[Labelled, Labelled, Labels]:
    """If a reshape merged the operand's axes, such as heads, the product has them apart again."""
    value, labels = operand = without_transposes(operand, builder.producer)
    op = builder.producer.get(value)
    is_reshape = op is not None and op.name == "reshape" and op.params["dimensions"] is None
    if op is None or not is_reshape or len(op.inputs[0].shape) <= len(labels):
        return other, operand, result
    inner = Labelled(op.inputs[0], tuple(object() for _ in op.inputs[0].shape))
    if (groups := _groups(operand, inner)) is None:
        return other, operand, result
    spelled = tuple(part for label in result for part in groups.get(label, [label]))
    return _unfolded(builder, other, groups), inner, spelled


def _terms(builder: Builder, operand: Labelled, reader: _Reader, depth: int) -> list[_Term]:
    """The operand as a sum. It stays whole unless a product is found in it."""
    value, labels = operand = without_transposes(operand, builder.producer)
    op = builder.producer.get(value)
    found: list[_Term] = []
    if op is None or not depth or reader.phase not in (None, op.origin.phase):
        pass
    elif is_plain_product(op) and op.params["precision"] == reader.precision:
        found = [_Term(factors(op, labels)[:2], value)]
    elif op.name in ("add", "add_any") and all(v.shape for v in op.inputs):
        for addend in op.inputs:
            if addend.shape == value.shape:
                found += _terms(builder, Labelled(addend, labels), reader, depth - 1)
            else:  # A bias, which lacks some axes.
                own = {k: n for k, n in zip(labels, addend.shape, strict=True) if n > 1}
                bias = Labelled(builder.reshape(addend, list(own.values())), tuple(own))
                found.append(_Term((bias,)))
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
    builder: Builder, op: Op, labels: Labels, reader: _Reader, depth: int
) -> list[_Term]:
    """A reshape that only unfolds axes, such as into heads, moves onto the matrices."""
    inner = Labelled(op.inputs[0], tuple(object() for _ in op.inputs[0].shape))
    groups = _groups(inner, Labelled(op.outputs[0], labels))
    if groups is None or op.params["dimensions"] is not None:
        return []
    return [
        term._replace(matrices=tuple(_unfolded(builder, each, groups) for each in term.matrices))
        for term in _terms(builder, inner, reader, depth)
    ]


def _groups(merged: Labelled, apart: Labelled) -> _Groups | None:
    """The axes of `apart` that make up each axis of `merged`."""
    groups: dict[object, dict[object, int]] = {}
    unfolded = list(apart.sizes.items())
    for label, size in merged.sizes.items():
        group = groups[label] = {}
        while unfolded and (math.prod(group.values()) < size or unfolded[0][1] == size == 1):
            group.update([unfolded.pop(0)])
            if size == 1:
                break
        if math.prod(group.values()) != size:
            return None
    return None if unfolded else groups


def _unfolded(builder: Builder, matrix: Labelled, groups: _Groups) -> Labelled:
    axes = [a for k, n in matrix.sizes.items() for a in groups.get(k, {k: n}).items()]
    value = builder.reshape(matrix.value, [size for _, size in axes])
    return Labelled(value, tuple(label for label, _ in axes))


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
    terms: Sequence[_Term],
    other: Labelled,
    operand: Labelled,
    result: Labels,
    readers: Mapping[Value, Sequence[Op]],
    target: Target,
) -> bool:
    """The products must become far cheaper, as the operand may still be built for other readers.

    In a sum, the one plain matrix costs what the whole did before.
    """
    products = [term for term in terms if len(term.matrices) == 2]
    plain = [
        t for t in terms if t not in products and t.matrices[0].value.size == operand.value.size
    ]
    if not products or len(plain) > 1:
        return False
    before = product_flops(other.sizes, operand.sizes)
    after = sum(_best_order(term, other, result)[0] for term in products)
    if len(products) == 1 and not plain and (inner := products[0].product):
        flops = product_flops(*(matrix.sizes for matrix in products[0].matrices))
        if _is_read_thinly(inner, flops, readers):  # Then it is dropped as well.
            before = max(before, flops // 2)
    return target.score(3 * after, 0) < target.score(before, 0)


def _is_read_thinly(value: Value, flops: int, readers: Mapping[Value, Sequence[Op]]) -> bool:
    """Whether only sums and far smaller products read a product of this many operations."""
    pending = [(op, _DEEPEST_EXPRESSION) for op in readers.get(value, ())]
    while pending:
        op, depth = pending.pop()
        if op.name in _SEARCHED and depth:
            pending += [(reader, depth - 1) for reader in readers.get(op.outputs[0], ())]
        elif op.name not in ("dot_general", "reduce_sum") or 2 * count_flops(op) > flops:
            return False
    return True


def _expand(
    builder: Builder,
    terms: Sequence[_Term],
    other: Labelled,
    operand: Labelled,
    result: Labels,
    precision: Any,
) -> Value:
    shape = tuple((other.sizes | operand.sizes)[label] for label in result)
    total = None
    for term in terms:
        product, order = other, _best_order(term, other, result)[1]
        for position, matrix in enumerate(order):
            later = [label for each in order[position + 1 :] for label in each.labels]
            kept = [*result, *(label for label in later if label not in result)]
            product = _summed(builder, product, [*kept, *matrix.labels])
            product = multiply(builder, product, matrix, kept, precision)
        present = [label for label in result if label in product.labels]
        value = arranged(builder, _summed(builder, product, result), present)
        if value.shape != shape:
            axes = tuple(map(result.index, present))
            value = builder.call(
                lax.broadcast_in_dim, value, shape=shape, broadcast_dimensions=axes
            )
        for function, scalar in term.scalings:
            value = builder.call(function, value, scalar)
        total = value if total is None else builder.call(lax.add, total, value)
    assert total is not None
    return total


def _summed(builder: Builder, operand: Labelled, kept: Sequence[object]) -> Labelled:
    """Sums along the axes that the reader sums, and that a bias lacks."""
    axes = tuple(k for k, label in enumerate(operand.labels) if label not in kept)
    value = builder.call(lax.reduce_sum, operand.value, axes=axes) if axes else operand.value
    return Labelled(value, tuple(label for label in operand.labels if label in kept))
