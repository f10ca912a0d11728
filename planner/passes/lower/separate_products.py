"""Keeps XLA's GPU back end from merging products with large weights inside a loop.

It merges small products that share an operand, by joining their other operands. A tile's products
are small enough for that, and then the weights are copied on every trip.
"""

from jax import lax

from ir.builder import Builder
from ir.graph import Graph, Value
from planner.target import Target


def separate_products(graph: Graph, target: Target, is_looped: bool = False) -> Graph:
    # Copying less than this takes no longer than the kernel that a merge saves.
    least_bytes = target.kernel_seconds * target.memory_bytes_per_second
    builder = Builder()
    latest: dict[Value, Value] = {}  # an operand, as the last product with a large weight read it
    for op in graph.ops:
        op = op.with_regions(separate_products(region, target, True) for region in op.regions)
        if is_looped and op.name == "dot_general":
            builder.origin, inputs = op.origin, list(op.inputs)
            for side, (shared, weight) in enumerate((op.inputs, op.inputs[::-1])):
                if len(weight.shape) == 2 and weight.nbytes >= least_bytes:
                    if shared in latest:  # Two barriers on the same value would be merged too.
                        inputs[side] = builder.call(lax.optimization_barrier, latest[shared])
                    latest[shared] = inputs[side]
            op = op.rewired(inputs, op.outputs, op.origin)
        builder.keep(op)
    return builder.finish(graph.inputs, graph.outputs)
