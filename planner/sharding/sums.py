"""Moves each `psum` of the backward pass past the linear ops that lie between it and a gradient.

A weight that is read twice is then reduced once, and a part of a leaf, or a low-rank factor of a
merged weight, sends only its own elements.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ir import primitives
from ir.builder import Builder
from ir.constants import uniform_value
from ir.dead_code import remove_dead_code
from ir.graph import Graph, Op, Phase, Value
from planner.sharding.collectives import PSUM, shard_number
from planner.sharding.placement import Axes
from planner.sharding.varying import Variation, Varying

_LINEAR_IN_FIRST = (primitives.VIEWS - {"iota"}) | {
    *("conj", "convert_element_type", "cumsum", "div", "dynamic_slice", "imag", "neg", "real"),
    *("reduce_sum", "rev", "slice", "split", "transpose", "unstack"),
}
_LINEAR_IN_ALL = {"add", "add_any", "concatenate", "pad", "stack", "sub"}


def delay_sums(graph: Graph, inputs: Sequence[Varying]) -> Graph:
    """`inputs` are the mesh axes along which each input varies."""
    for axes in dict.fromkeys(op.params["axes"] for op in graph.ops if op.primitive is PSUM):
        graph = _delay(graph, axes, Variation(graph, inputs))
    return graph


def _linear_groups(op: Op) -> Sequence[Sequence[int]]:
    """Groups of operands, in each of which the op is linear if the others stay as they are."""
    if op.origin.phase is not Phase.BACKWARD or not op.outputs or not op.outputs[0].is_inexact:
        return []
    if op.outputs[0].dtype.itemsize == 1:  # Rounding each share so far gives another number.
        return []
    if op.name in primitives.PRODUCTS or op.name == "mul":
        return [(0,), (1,)]
    if op.name == "gather":
        is_filled = op.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
        return [] if is_filled and op.params["fill_value"] != 0 else [(0,)]
    if op.name in _LINEAR_IN_ALL:
        return [range(len(op.inputs))]
    groups: dict[str, Sequence[Sequence[int]]] = {
        "dynamic_update_slice": [(0, 1)],
        "scatter-add": [(0, 2)],
        "select_n": [range(1, len(op.inputs))],
    }
    return groups.get(op.name, [(0,)] if op.name in _LINEAR_IN_FIRST else [])


def _partial_ops(graph: Graph, axes: Axes, variation: Variation) -> dict[Op, Sequence[int]]:
    """The ops whose results may stay partial sums, each with the operands that then are."""
    summed_early: set[Op] = set()
    consumers = graph.consumers()
    while True:  # A sweep finds what is read whole, and the next one avoids it.
        ops: dict[Op, Sequence[int]] = {}
        partial: set[Value] = set()
        for op in graph.ops:
            given = {k for k, value in enumerate(op.inputs) if value in partial}
            group: Sequence[int] | None = None
            if op.primitive is PSUM:
                is_ours = op.params["axes"] == axes and op.origin.phase is Phase.BACKWARD
                group = () if is_ours and not given else None
            elif given and all(variation.of(value).isdisjoint(axes) for value in op.inputs):
                group = next((each for each in _linear_groups(op) if given <= {*each}), None)
            if group is not None and op not in summed_early:
                ops[op] = group
                partial.update(op.outputs)
        for op in reversed(ops):
            readers = (reader for value in op.outputs for reader in consumers.get(value, ()))
            if any(reader not in ops or reader in summed_early for reader in readers):
                summed_early.add(op)
        if summed_early.isdisjoint(ops):
            return ops


def _delay(graph: Graph, axes: Axes, variation: Variation) -> Graph:
    ops = _partial_ops(graph, axes, variation)
    partial = {value: op for op in ops for value in op.outputs}
    builder = Builder()
    for op in graph.ops:
        builder.origin = op.origin
        if op.primitive is PSUM and op in ops:
            builder.replace(op.outputs, op.inputs)
            continue
        operands = [
            _as_partial(builder, value, axes)
            if k in ops.get(op, ()) and value not in partial
            else value
            for k, value in enumerate(op.inputs)
        ]
        builder.keep(op.rewired(operands, op.outputs, op.origin))
    totals = {}
    for value in dict.fromkeys(value for value in graph.outputs if value in partial):
        builder.origin = partial[value].origin
        totals[value] = PSUM.add(builder, [value], Value(value.aval), axes=axes)
    return remove_dead_code(builder.finish(graph.inputs, [totals.get(v, v) for v in graph.outputs]))


def _as_partial(builder: Builder, value: Value, axes: Axes) -> Value:
    """A term that every shard has whole, such as weight decay, is counted by the first."""
    if uniform_value(value, builder.producer) == 0:
        return value
    return builder.call(_on_first_shard, value, shard_number(builder, axes))


def _on_first_shard(array: Any, number: Any) -> Any:
    return lax.select(number == 0, array, jnp.zeros_like(array))
