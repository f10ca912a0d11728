"""Writes the backward ops that `prune` asked for, giving one joint graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax
from jax.interpreters import ad

from ir import primitives
from ir.builder import Builder
from ir.dead_code import remove_dead_code
from ir.graph import Graph, Op, Phase, Value
from ir.sources import user_line
from planner.derivatives import Derivative, Derivatives, Mask
from planner.errors import PlanError
from planner.passes.prune import Activity


@dataclass(frozen=True)
class Joint:
    graph: Graph  # its outputs are the forward graph's, then one gradient for each of `reached`
    reached: tuple[Value, ...]  # the sources that have a gradient
    differentiated: frozenset[Op]  # the forward ops that have backward work
    refused: frozenset[Op]  # those left out of optional work, because JAX has no derivative


def differentiate(
    graph: Graph,
    sources: Sequence[Value],
    derivatives: Derivatives,
    required: Activity,
    optional: Activity | None = None,
) -> Joint:
    """Emits the `required` backward work, and as much of the `optional` as JAX can do."""
    loss = graph.outputs[0]
    backward = Builder()
    backward.origin = graph.ops[-1].origin if graph.ops else backward.origin
    backward.origin = backward.origin._replace(phase=Phase.BACKWARD)
    # A value with no entry has a zero cotangent, which is never built.
    cotangents = {loss: backward.call(_one_like, loss)}
    linearized: dict[Op, tuple[Derivative, list[Value]]] = {}
    refused = set()
    for op in reversed(graph.ops):
        seeded = tuple(value in cotangents for value in op.outputs)
        if not any(seeded):
            continue
        seeds = [cotangents.pop(value) for value in op.outputs if value in cotangents]
        derivative = None
        if optional and op in optional.operands:
            try:
                derivative = derivatives.of(op, optional.operands[op], seeded)
            except Exception:  # No gradient that the caller asked for may depend on this one.
                refused.add(op)
        if derivative is None and op in required.operands:
            derivative = _required(derivatives, op, required.operands[op], seeded)
        if derivative is None:
            continue
        residuals = [Value(value.aval) for value in derivative.forward.outputs[len(op.outputs) :]]
        linearized[op] = derivative, residuals
        backward.origin = op.origin._replace(phase=Phase.BACKWARD)
        shares = backward.inline(derivative.backward, residuals + seeds, backward.origin)
        for position, share in zip(derivative.receivers, shares, strict=True):
            operand = op.inputs[position]
            if operand in cotangents:
                share = backward.call(ad.add_jaxvals, cotangents[operand], share)
            cotangents[operand] = share

    joint = Builder()
    for op in graph.ops:
        if op in linearized:
            derivative, residuals = linearized[op]
            results = joint.inline(derivative.forward, op.inputs, op.origin)
            joint.replace([*op.outputs, *residuals], results)
        else:
            joint.keep(op)
    for op in backward.ops:
        joint.keep(op)
    reached = tuple(source for source in sources if source in cotangents)
    outputs = [*graph.outputs, *(cotangents[source] for source in reached)]
    result = remove_dead_code(joint.finish(graph.inputs, outputs))
    return Joint(result, reached, frozenset(linearized), frozenset(refused))


def _one_like(loss: Any) -> Any:
    return lax.copy_p.bind(lax.full_like(loss, 1))  # always an op, so it has the backward phase


def _required(derivatives: Derivatives, op: Op, active: Mask, seeded: Mask) -> Derivative:
    try:
        return derivatives.of(op, active, seeded)
    except jax.errors.UnexpectedTracerError:
        raise
    except Exception as error:
        nested = Graph((), (op,), ()).walk()
        if any(inner.name in primitives.CUSTOM_RULES for inner in nested) or not op.origin.source:
            raise  # It may come from the user's own code.
        line = user_line(op) or "an unknown line"
        raise PlanError(
            f"{op.name} in layer {op.origin.layer!r}, at {line}, lies between a "
            f"trainable parameter and the loss, and JAX cannot differentiate it: {error}\n"
            "Freeze what comes before it, wrap it in lax.stop_gradient, or give it a custom_vjp."
        ) from error
