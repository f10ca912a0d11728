"""Swaps a batched product's operands where that spares its result a transpose.

XLA's GPU back end would instead hand the transposed layout on, to a whole residual stream, and
then convert it back for every layer.
"""

from ir.builder import Builder
from ir.dead_code import remove_dead_code
from ir.graph import Graph, Op, Value
from planner.passes.contraction import factors, is_plain_product, multiply


def order_operands(graph: Graph) -> Graph:
    consumers, outputs = graph.consumers(), set(graph.outputs)
    builder = Builder()
    for op in graph.ops:
        is_only_reader = op.name == "transpose" and consumers[op.inputs[0]] == [op]
        builder.origin = op.origin
        if is_only_reader and op.inputs[0] not in outputs and (result := _swapped(builder, op)):
            builder.replace(op.outputs, [result])
        else:
            builder.keep(op.with_regions(map(order_operands, op.regions)))
    return remove_dead_code(builder.finish(graph.inputs, graph.outputs))


def _swapped(builder: Builder, transpose: Op) -> Value | None:
    product = builder.producer.get(transpose.inputs[0])
    if product is None or not is_plain_product(product):
        return None
    left, right, labels = factors(product)
    wanted = tuple(labels[axis] for axis in transpose.params["permutation"])
    batch = [label for label in labels if label in left.labels and label in right.labels]
    free = [k for k in (*right.labels, *left.labels) if k in labels and k not in batch]
    if not batch or wanted != (*batch, *free):
        return None
    return multiply(builder, right, left, wanted, product.params["precision"]).value
