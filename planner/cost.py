"""Counts operations, and estimates time and working memory. Nothing here runs anything."""

import math
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from ir import fused_attention, primitives
from ir.graph import Graph, Op, Phase, Value
from planner.target import Target


class Estimate(NamedTuple):
    seconds: float
    peak_bytes: int


_ON_MATRIX_UNITS = primitives.PRODUCTS | fused_attention.NAMES
_ESTIMATES: weakref.WeakKeyDictionary[Graph, dict[Target, Estimate]] = weakref.WeakKeyDictionary()


def trips(op: Op) -> int:
    """A user's `while` has no known bound, so it counts as one trip."""
    return int(op.params.get("length", 1))


def count_flops(op: Op) -> int:
    if op.regions:
        counts = [sum(map(count_flops, region.ops)) for region in op.regions]
        return max(counts) if op.name == "cond" else trips(op) * sum(counts)
    if op.name == "dot_general":
        (summed, _), _ = op.params["dimension_numbers"]
        return 2 * op.outputs[0].size * math.prod(op.inputs[0].shape[axis] for axis in summed)
    if op.name == "conv_general_dilated":
        kernel = op.inputs[1]
        filters = max(kernel.shape[op.params["dimension_numbers"].rhs_spec[0]], 1)
        holes = math.prod(op.params["lhs_dilation"])
        return int(2 * op.outputs[0].size * (kernel.size // filters) // holes)
    if op.name in fused_attention.NAMES:
        return fused_attention.count_flops(op)
    if op.name.startswith("scatter"):
        return op.inputs[2].size
    if op.name in primitives.MOVES:
        return 0
    return max((value.size for value in (*op.inputs, *op.outputs)), default=0)


def step_seconds(step: Estimate, target: Target) -> float:
    is_mapped = step.peak_bytes > target.reused_workspace_bytes
    return step.seconds + is_mapped * step.peak_bytes / target.mapping_bytes_per_second


def score(step: Estimate, target: Target) -> float:
    return target.score(step_seconds(step, target), step.peak_bytes)


def estimate(graph: Graph, target: Target) -> Estimate:
    """Inputs and outputs are not working memory, as in XLA's own count."""
    known = _ESTIMATES.setdefault(graph, {})
    if target not in known:
        known[target] = _estimate(graph, target)
    return known[target]


def _estimate(graph: Graph, target: Target) -> Estimate:
    fused = fused_values(graph, target)
    last_read = _last_reads(graph, fused)
    inputs, outputs = set(graph.inputs), set(graph.outputs)
    for op in reversed(graph.ops):
        if op.name == "reshape" and op.outputs[0] in outputs:
            outputs.update(op.inputs)
    freed_at = [0] * len(graph.ops)
    seconds, alive, peak = 0.0, 0, 0
    for position, op in enumerate(graph.ops):
        stored = [value for value in op.outputs if value not in fused]
        if op.name == "reshape" and op.inputs[0] in inputs:
            inputs.update(op.outputs)
        for value in stored:
            if value not in outputs:
                alive += value.nbytes
                freed_at[last_read.get(value, position)] += value.nbytes
        inner = [estimate(region, target) for region in op.regions]
        peak = max(peak, alive + max((each.peak_bytes for each in inner), default=0))
        alive -= freed_at[position]
        if inner:
            asks_host = op.name in ("cond", "while")
            trip = max(each.seconds for each in inner) + asks_host * target.round_trip_seconds
            seconds += trips(op) * trip
        else:
            seconds += _op_seconds(op, stored, fused, inputs, target)
    return Estimate(seconds, peak)


def fused_values(graph: Graph, target: Target) -> set[Value]:
    """The values that XLA will probably compute inside their readers, and never store."""
    consumers = graph.consumers()
    fusible = primitives.ELEMENTWISE | {"slice", "dynamic_slice", "pad"}
    fused = set()
    for op in graph.ops:
        for value in op.outputs:
            readers = consumers.get(value, ())
            is_copied = len(readers) == 1 or op.name not in primitives.ELEMENTWISE
            # A forward result that the backward pass reads, such as a mask, gets pinned.
            is_inlined = is_copied and all(
                reader.name in primitives.CHEAP
                and (op.origin.phase is not Phase.FORWARD or reader.origin.phase is Phase.FORWARD)
                for reader in readers
            )
            if op.name in primitives.VIEWS or (op.name in fusible and is_inlined):
                fused.add(value)
            if target.has_matrix_units and _fuses_on_gpu(op, readers):
                fused.add(value)
    return fused - set(graph.outputs)


def _fuses_on_gpu(op: Op, readers: Sequence[Op]) -> bool:
    """Products read any order of axes, and each reader redoes a function of one large array."""
    large = {value for value in op.inputs if value.size == op.outputs[0].size}
    is_redone = op.name in primitives.ELEMENTWISE and len(large) <= 1
    return op.name == "transpose" or (
        is_redone and all(reader.name in primitives.CHEAP for reader in readers)
    )


def _last_reads(graph: Graph, fused: set[Value]) -> dict[Value, int]:
    last_read: dict[Value, int] = {}
    for position, op in reversed(list(enumerate(graph.ops))):
        runs_at = max(
            (last_read.get(v, position) for v in op.outputs if v in fused), default=position
        )
        for value in op.inputs:
            last_read[value] = max(last_read.get(value, 0), runs_at)
    return last_read


def repeat_seconds(op: Op, fused: set[Value], target: Target) -> float:
    """The time to run an op once more, on operands that are in the cache."""
    if op.name in primitives.VIEWS:
        return 0.0
    if op.name in primitives.PRODUCTS:
        if target.has_matrix_units:
            return _matrix_unit_seconds(op, target)
        return count_flops(op) / target.flops_per_second
    moved = sum(value.nbytes for value in op.outputs) if op.name in primitives.MOVES else 0
    passes = 0.25 if fused.issuperset(op.outputs) and op.name not in primitives.COSTLY else 1
    if op.name == "threefry2x32":  # Twenty rounds for each element, so dropout's masks are kept.
        passes = 20
    return passes * (moved or 4 * count_flops(op)) / target.cache_bytes_per_second


def _matrix_unit_seconds(op: Op, target: Target) -> float:
    """Arithmetic or memory, whichever is slower. The units take a while to fill and to drain."""
    widening = max(op.inputs[0].dtype.itemsize / 2, 1)
    arithmetic = widening * count_flops(op) / target.flops_per_second
    moved = sum(value.nbytes for value in (*op.inputs, *op.outputs))
    return float(max(arithmetic, moved / target.memory_bytes_per_second) + target.kernel_seconds)


def _op_seconds(
    op: Op, stored: list[Value], fused: set[Value], inputs: set[Value], target: Target
) -> float:
    def transfer(nbytes: int) -> float:
        cached = min(nbytes, target.cache_bytes)
        uncached = (nbytes - cached) / target.memory_bytes_per_second
        return cached / target.cache_bytes_per_second + uncached

    seconds = target.kernel_seconds if stored else 0.0
    if op.name == "transpose" and not stored:
        return 0.0
    if op.name in ("dynamic_update_slice", "scatter-add"):  # These write in place.
        return seconds + 2 * transfer(op.inputs[1 if op.name[0] == "d" else 2].nbytes)
    if target.has_matrix_units and op.name in _ON_MATRIX_UNITS:
        return seconds + _matrix_unit_seconds(op, target)
    if op.name in primitives.PRODUCTS:
        seconds += count_flops(op) / target.flops_per_second
        seconds += sum(v.nbytes for v in op.inputs if v in inputs) / target.weight_bytes_per_second
        read = [value.nbytes for value in op.inputs if value not in inputs]
    elif op.name in ("slice", "dynamic_slice", "gather"):
        is_cold = op.inputs[0] in inputs or op.inputs[0].nbytes > target.cache_bytes
        seconds += is_cold * op.outputs[0].nbytes / target.weight_bytes_per_second
        read = []
    else:
        read = [v.nbytes for v in op.inputs if v not in fused and op.name not in primitives.VIEWS]
    return seconds + sum(map(transfer, read)) + sum(transfer(value.nbytes) for value in stored)
