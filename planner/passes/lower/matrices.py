"""Reads a kernel with axes for heads as a matrix, where a product sums over its last axes.

XLA's CPU back end reads a matrix transposed in place. Of an array with more axes it makes a
transposed copy, in every tile, and it starts all of a tile's copies at once.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from ir.axes import other_axes
from ir.builder import Builder, rewrite
from ir.graph import Graph, Op, Value
from planner.target import Target


def as_matrices(graph: Graph, target: Target) -> Graph:
    """Runs after the passes that cut axes, which could not follow these reshapes."""
    return rewrite(graph, _rule) if target.platform == "cpu" and target.is_one_device else graph


def _rule(builder: Builder, op: Op) -> Sequence[Value] | None:
    if op.name != "dot_general" or op.outputs[0].is_on_mesh:
        return None
    (left, right), (result,) = op.inputs, op.outputs
    (left_sum, right_sum), (batch, _) = op.params["dimension_numbers"]
    free = len(right.shape) - len(right_sum)
    if batch or len(right.shape) < 3 or not free or min(right_sum, default=0) != free:
        return None
    rows = other_axes(len(left.shape), left_sum)
    order = [*rows, *(axis for _, axis in sorted(zip(right_sum, left_sum, strict=True)))]
    height, width = math.prod(result.shape[: len(rows)]), math.prod(right.shape[:free])
    depth = math.prod(right.shape[free:])
    inputs = [
        builder.reshape(builder.transpose(left, order), (height, depth)),
        builder.reshape(right, (width, depth)),
    ]
    flat = replace(
        op,
        outputs=(result.resized((height, width)),),
        params={**op.params, "dimension_numbers": (((1,), (1,)), ((), ()))},
    )
    return [builder.reshape(builder.copy(flat, inputs, op.origin)[0], result.shape)]
