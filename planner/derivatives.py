"""The derivative of one op, taken from JAX as a pair of small graphs."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import jax

from ir import compat
from ir.builder import Builder, rewrite
from ir.constants import uniform_values
from ir.dead_code import remove_dead_code
from ir.graph import Const, Graph, Op, Value
from ir.jaxpr import from_function
from planner.emit import run_op
from planner.trees import merge

_BACKWARD_SCOPE = "planner-backward"
_RECOMPUTE_SCOPE = "rematted_computation"  # JAX opens it for what a checkpoint does again

Mask = tuple[bool, ...]


@dataclass(frozen=True)
class Derivative:
    forward: Graph  # operands -> the op's results, then residuals
    backward: Graph  # residuals, then cotangents of the seeded results -> nonzero cotangents
    receivers: tuple[int, ...]  # the operand that each output of `backward` belongs to

    def sources(self, seed_count: int) -> list[set[int]]:
        """For each receiver, the seeds that its cotangent is computed from."""
        seeds = self.backward.inputs[len(self.backward.inputs) - seed_count :]
        reads = {seed: {k} for k, seed in enumerate(seeds)}
        for op in self.backward.ops:
            merged: set[int] = set().union(*(reads.get(value, ()) for value in op.inputs))
            reads.update(dict.fromkeys(op.outputs, merged))
        # A custom rule may ignore its cotangents and still give a gradient.
        return [reads.get(value) or set(range(seed_count)) for value in self.backward.outputs]


class Derivatives:
    """A memo, since layers repeat."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Derivative] = {}

    def of(self, op: Op, active: Mask, seeded: Mask) -> Derivative:
        """The derivative for the `active` operands, given cotangents of the `seeded` results."""
        params = tuple((k, v if _is_hashable(v) else id(v)) for k, v in op.params.items())
        avals = tuple(value.aval for value in op.inputs)
        key = op.primitive, params, op.regions, op.origin.context, avals, active, seeded
        if key not in self._known:
            self._known[key] = _split(_trace_vjp(op, active, seeded), op, active)
        return self._known[key]


def _is_hashable(param: Any) -> bool:
    try:
        hash(param)
    except TypeError:
        return False
    return True


def _trace_vjp(op: Op, active: Mask, seeded: Mask) -> Graph:
    enders = []

    def both_ways(*arrays: Any) -> list[Any]:
        operands, seeds = arrays[: len(op.inputs)], arrays[len(op.inputs) :]

        def forward(*varied: Any) -> tuple[list[Any], list[Any]]:
            enders.append(compat.trace_ender())
            results = run_op(op, {}, merge(operands, active, varied))
            return list(compress(results, seeded)), results

        _, pull_back, results = jax.vjp(forward, *compress(operands, active), has_aux=True)
        with jax.named_scope(_BACKWARD_SCOPE):
            return [*results, *pull_back(list(seeds))]

    seed_types = [value.aval.to_ct_aval() for value in compress(op.outputs, seeded)]
    joint = from_function(both_ways, [*(value.aval for value in op.inputs), *seed_types])
    enders.pop()()
    if any(compat.is_leaked(constant.data) for constant in joint.constants()):
        raise jax.errors.UnexpectedTracerError(
            "A custom derivative rule closes over a traced value. Pass it as an argument."
        )
    return rewrite(joint, _drop_repeated_effect) if op.has_effects else joint


def _drop_repeated_effect(_: Builder, op: Op) -> Sequence[Value] | None:
    """JAX would run a print or a callback again when it recomputes a checkpoint."""
    is_repeated = _RECOMPUTE_SCOPE in op.origin.layer.split("/")
    return () if is_repeated and op.name in ("debug_callback", "debug_print") else None


def _split(joint: Graph, op: Op, active: Mask) -> Derivative:
    operands, seeds = joint.inputs[: len(op.inputs)], joint.inputs[len(op.inputs) :]
    results, cotangents = joint.outputs[: len(op.outputs)], joint.outputs[len(op.outputs) :]
    # `jax.vjp` fills in the zeros that it knew of; they become symbolic again here.
    uniform = uniform_values(joint)
    pairs = zip(compress(range(len(active)), active), cotangents, strict=True)
    nonzero = {position: value for position, value in pairs if uniform(value) != 0}
    is_backward = [inner.origin.layer.startswith(_BACKWARD_SCOPE) for inner in joint.ops]
    first = is_backward.index(True) if any(is_backward) else len(is_backward)
    backward = remove_dead_code(Graph((), joint.ops[first:], tuple(nonzero.values())))
    residuals = _read_from_outside(backward, seeds)
    return Derivative(
        Graph(operands, joint.ops[:first], (*results, *residuals)),
        Graph((*residuals, *seeds), backward.ops, backward.outputs),
        tuple(nonzero),
    )


def _read_from_outside(graph: Graph, given: Sequence[Value]) -> list[Value]:
    defined = {*given, *graph.producers()}
    read = dict.fromkeys([*(value for op in graph.ops for value in op.inputs), *graph.outputs])
    return [value for value in read if value not in defined and not isinstance(value, Const)]
