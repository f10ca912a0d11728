"""Finds the ops that `narrow` left whole, though little of their result is read."""

import math
from collections.abc import Iterator

from ir import primitives, windows
from ir.graph import Graph, Op, Phase, Value
from planner.passes.narrow import needed_boxes
from planner.report.obstacles.obstacle import Finding, why_whole


def narrow_findings(narrowed: Graph) -> Iterator[Finding]:
    needs = needed_boxes(narrowed)
    costly: set[Value] = set()
    unknown = set(narrowed.inputs)
    for op in narrowed.ops:
        if not unknown.isdisjoint(op.inputs):
            unknown.update(op.outputs)
        if op.name in primitives.CHEAP and costly.isdisjoint(op.inputs):
            continue
        costly.update(op.outputs)
        if _picks_rows(op) and op.inputs[0] in costly and not unknown.isdisjoint(op.inputs[1:]):
            yield op, "which rows it reads is known only at run time, so all are computed"
        elif op.name == "reshape" or op.name not in primitives.MOVES:
            shares = [
                math.prod(windows.box_shape(box)) / value.size
                for value in op.outputs
                if value.size and (box := needs.get(value)) is not None
            ]
            if (share := min(shares, default=1)) <= 0.5:
                reason = why_whole(op, "it mixes the positions along that axis")
                yield op, f"only {100 * share:.2g}% of its result is read, but {reason}"


def _picks_rows(op: Op) -> bool:
    """Whole rows of features, as for an example's last real token; not a label's one logit."""
    if op.name not in ("gather", "dynamic_slice") or op.origin.phase is not Phase.FORWARD:
        return False
    table, result = op.inputs[0], op.outputs[0]
    return table.shape[-1:] == result.shape[-1:] and 0 < 2 * result.size <= table.size
