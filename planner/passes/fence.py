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
    signals: dict[Value, Value] = {}
    for op in graph.ops:
        op = op.with_regions(map(fence, op.regions))
        if op.origin.phase is Phase.BACKWARD and op.name not in primitives.MOVES:
            cotangent = next((v for v in op.outputs if v.is_inexact and v.size), cotangent)
        elif op.origin.phase is Phase.RECOMPUTE and cotangent is not None:
            # Merging a view costs nothing, so the fence waits for the op that reads it.
            is_view = op.name in primitives.VIEWS and fenced.isdisjoint(op.inputs)
            operands = [value for value in op.inputs if _can_fence(value) and not is_view]
            if fenced.isdisjoint(op.inputs) and operands:
                smallest = min(operands, key=lambda value: value.nbytes)
                if (smallest, cotangent) not in copies:
                    builder.origin = op.origin
                    if cotangent not in signals:
                        signals[cotangent] = builder.call(_true_once_computed, cotangent)
                    copies[smallest, cotangent] = builder.call(_after, smallest, signals[cotangent])
                inputs = [copies[v, cotangent] if v is smallest else v for v in op.inputs]
                op = op.rewired(inputs, op.outputs, op.origin)
            if operands:
                fenced.update(op.outputs)
        builder.keep(op)
    return builder.finish(graph.inputs, graph.outputs)


def _can_fence(value: Value) -> bool:
    is_array = hasattr(value.aval, "weak_type") and isinstance(value.dtype, np.dtype)
    return is_array and (bool(value.shape) or not isinstance(value, Const))


def _true_once_computed(anchor: Any) -> Any:
    """XLA cannot tell that this always holds."""
    corner = lax.reshape(lax.slice(anchor, [0] * anchor.ndim, [1] * anchor.ndim), ())
    return (corner == corner) | (corner != corner)


def _after(array: Any, signal: Any) -> Any:
    return lax.select(signal, array, jnp.zeros_like(array))
