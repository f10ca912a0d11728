"""Keeps XLA from merging recomputed ops back into the forward pass.

JAX 0.10 drops `optimization_barrier` on CPU before it merges, so the fence is a data dependence.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ir import primitives
from ir.builder import Builder
from ir.graph import Const, Graph, Phase, Value


def fence(graph: Graph) -> Graph:
    builder = Builder()
    cotangent: Value | None = None  # the latest one
    fenced: set[Value] = set()
    copies: dict[tuple[Value, Value], Value] = {}
    for op in graph.ops:
        op = op.with_regions(map(fence, op.regions))
        if op.origin.phase is Phase.BACKWARD and op.name not in primitives.MOVES:
            cotangent = next((v for v in op.outputs if v.is_inexact and v.size), cotangent)
        elif op.origin.phase is Phase.RECOMPUTE and cotangent is not None:
            operands = [value for value in op.inputs if _can_fence(value)]
            if fenced.isdisjoint(op.inputs) and operands:
                smallest = min(operands, key=lambda value: value.nbytes)
                if (smallest, cotangent) not in copies:
                    builder.origin = op.origin
                    copies[smallest, cotangent] = builder.call(_after, smallest, cotangent)
                inputs = [copies[v, cotangent] if v is smallest else v for v in op.inputs]
                op = op.rewired(inputs, op.outputs, op.origin)
            if operands:
                fenced.update(op.outputs)
        builder.keep(op)
    return builder.finish(graph.inputs, graph.outputs)


def _can_fence(value: Value) -> bool:
    is_array = hasattr(value.aval, "weak_type") and isinstance(value.dtype, np.dtype)
    return is_array and (bool(value.shape) or not isinstance(value, Const))


def _after(array: Any, anchor: Any) -> Any:
    """`array`, but only once `anchor` exists. XLA cannot tell that the test always holds."""
    corner = anchor[(0,) * anchor.ndim]
    return lax.select((corner == corner) | (corner != corner), array, jnp.zeros_like(array))
