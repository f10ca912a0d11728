"""Finds what ends the frozen prefix that `stage` caches before the frozen work does."""

from collections.abc import Iterator
from dataclasses import replace

from ir import primitives
from ir.graph import Value
from planner.passes.stage import stage
from planner.pipeline import Program
from planner.report.obstacles.batch import batched
from planner.report.obstacles.obstacle import Finding


def stage_findings(program: Program) -> Iterator[Finding]:
    model, data = program.model, batched(program.model.data)
    if not data:
        return
    names = dict(zip(model.graph.inputs, model.input_names, strict=True))
    others = (value for value in model.data if value not in data)
    changing = {value: f"a use of the unbatched {names[value]!r}" for value in others}
    changing |= dict.fromkeys(program.selected, "a trainable weight")
    switches = replace(program.switches, disabled=program.switches.disabled | {"narrow"})
    rows = stage(model.graph, program.selected, changing, data, switches)

    trained = set(program.selected)
    for op in rows.graph.ops:
        if not trained.isdisjoint(op.inputs):
            trained.update(op.outputs)
    before_frozen_work: set[Value] = set()
    for op in reversed(rows.graph.ops):
        is_costly = op.name in primitives.PRODUCTS or bool(op.regions)
        if is_costly and trained.isdisjoint(op.outputs):
            before_frozen_work.update(op.outputs)
        if not before_frozen_work.isdisjoint(op.outputs):
            before_frozen_work.update(op.inputs)
    ended: set[Value] = set()
    for op in rows.graph.ops:
        is_late = not ended.isdisjoint(op.inputs)
        if is_late or op in rows.ends:
            ended.update(op.outputs)
        if op in rows.ends and not is_late and not before_frozen_work.isdisjoint(op.outputs):
            yield op, f"the frozen work after {rows.ends[op]} cannot be cached"
