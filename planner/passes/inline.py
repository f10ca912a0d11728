"""Opens custom rules and checkpoints once they are differentiated, leaving plain primitives."""

from collections.abc import Sequence

from ir import primitives
from ir.builder import Builder, rewrite
from ir.dead_code import remove_dead_code
from ir.graph import Graph, Op, Phase, Value
from ir.jaxpr import from_jaxpr


def inline_calls(graph: Graph) -> Graph:
    return remove_dead_code(rewrite(graph, _inline))


def _inline(builder: Builder, op: Op) -> Sequence[Value] | None:
    if op.name in primitives.CUSTOM_RULES:
        body = rewrite(from_jaxpr(op.params["call_jaxpr"]), _inline)
        return builder.inline(body, op.inputs, op.origin)
    if op.name != "remat2" or not op.regions:
        return None
    if op.origin.phase is Phase.FORWARD:
        return builder.inline(op.regions[0], op.inputs, op.origin)
    return _inline_recomputation(builder, op)


def _inline_recomputation(builder: Builder, op: Op) -> list[Value]:
    """In the backward half of a checkpoint, whatever reads no cotangent is done again."""
    (body,) = op.regions
    env = dict(zip(body.inputs, op.inputs, strict=True))

    def is_cotangent(value: Value) -> bool:
        return value in builder.producer and builder.producer[value].origin.phase is Phase.BACKWARD

    for inner in body.ops:
        operands = [env.get(value, value) for value in inner.inputs]
        phase = Phase.BACKWARD if any(map(is_cotangent, operands)) else Phase.RECOMPUTE
        results = builder.copy(inner, operands, op.origin._replace(phase=phase))
        env.update(zip(inner.outputs, results, strict=True))
    return [env.get(value, value) for value in body.outputs]
