"""Keeps XLA from running ops early, and from merging recomputed ops into the forward pass.

Its CPU scheduler starts whatever is ready, so it would dequantise every weight, and clear every
loop's buffers, at once. JAX 0.10 drops `optimization_barrier` before it merges or schedules, so
a fence is a data dependence: one operand passes through a select that waits for an earlier result.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ir import compat, primitives
from ir.builder import Builder
from ir.graph import Const, Graph, Op, Phase, Value
from planner.target import Target


def fence(graph: Graph, target: Target) -> Graph:
    builder = _Fences()
    looped = {value for op in graph.ops if op.regions for value in op.inputs}
    products = {op.outputs[0] for op in graph.ops if op.name == "dot_general"}
    products = products if compat.DROPS_BARRIERS_EARLY else set()
    is_eager = target.platform == "cpu" and target.is_one_device
    latest: Value | None = None  # result that ops can wait for
    cotangent: Value | None = None  # likewise, in the backward pass
    waits: set[Value] = set()  # for some result of the graph
    repeated: set[Value] = set()  # behind a fence on a cotangent
    for op in graph.ops:
        op = op.with_regions(fence(region, target) for region in op.regions)
        # A view costs nothing, so the fence goes on the op that reads it.
        is_view = op.name in primitives.VIEWS or (
            op.name == "transpose" and target.has_matrix_units
        )
        is_stored = not is_view or not looped.isdisjoint(op.outputs)
        is_large = any(value.nbytes >= target.smallest_delayed_bytes for value in op.outputs)
        original = op
        if op.name == "optimization_barrier" and op.inputs[0] in products:
            # Without its barrier, JAX 0.10 would fuse a reduction in and run the product twice.
            op = builder.after(op, op.inputs[0])
        if op.origin.phase is Phase.RECOMPUTE and cotangent:
            if repeated.isdisjoint(op.inputs) and is_stored:
                op = builder.after(op, cotangent)
            if op is not original or not repeated.isdisjoint(op.inputs):
                repeated.update(op.outputs)
        elif latest and is_eager and is_stored and is_large and waits.isdisjoint(op.inputs):
            op = builder.after(op, latest) if op.name in primitives.CHEAP else op
        builder.keep(op)
        if op is not original or op.name not in primitives.CHEAP or not waits.isdisjoint(op.inputs):
            waits.update(op.outputs)
        result = next((v for v in op.outputs if v.is_inexact and v.size and _is_array(v)), None)
        if result and op.name not in primitives.CHEAP:
            latest = result
        is_anchor = op.name not in (primitives.CHEAP if cotangent else primitives.MOVES)
        if result and op.origin.phase is Phase.BACKWARD and is_anchor:
            cotangent = result
    return builder.finish(graph.inputs, graph.outputs)


class _Fences(Builder):
    def __init__(self) -> None:
        super().__init__()
        self._signals: dict[Value, Value] = {}
        self._delayed: dict[tuple[Value, Value], Value] = {}

    def after(self, op: Op, anchor: Value) -> Op:
        """`op`, with its smallest operand waiting for `anchor`."""
        arrays = [value for value in op.inputs if _is_array(value)]
        operands = [value for value in arrays if value.shape or not isinstance(value, Const)]
        if not arrays:
            return op
        smallest = min(operands or arrays, key=lambda value: value.nbytes)
        self.origin = op.origin
        if anchor not in self._signals:
            self._signals[anchor] = self.call(_true_once_computed, anchor)
        if (smallest, anchor) not in self._delayed:
            self._delayed[smallest, anchor] = self.call(_when, smallest, self._signals[anchor])
        inputs = [self._delayed[v, anchor] if v is smallest else v for v in op.inputs]
        return op.rewired(inputs, op.outputs, op.origin)


def _is_array(value: Value) -> bool:
    is_plain = isinstance(value.aval, jax.core.ShapedArray) and isinstance(value.dtype, np.dtype)
    return is_plain and not value.is_on_mesh and value.dtype != jax.dtypes.float0


def _true_once_computed(anchor: Any) -> Any:
    """XLA cannot tell that this always holds."""
    corner = lax.reshape(lax.slice(anchor, [0] * anchor.ndim, [1] * anchor.ndim), ())
    return (corner == corner) | (corner != corner)


def _when(array: Any, signal: Any) -> Any:
    return lax.select(signal, array, jnp.ones_like(array))
