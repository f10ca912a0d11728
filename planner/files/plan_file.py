"""Writes a plan and its weights for a process that lacks the model's source."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax

from planner.errors import PlanError
from planner.files import archive
from planner.files.tensors import bits_to_key, is_key, key_kind, key_to_bits
from planner.files.trees import encode_index, encode_tree
from planner.trees import leaf_paths

if TYPE_CHECKING:
    from planner.plan import Plan

PLAN = archive.Format("plan", version=1, writer="plan.save")


def save_plan(
    folder: archive.Folder,
    plan: "Plan",
    params: Any,
    value: Any = None,
    writes: Mapping[int, int] | None = None,
) -> None:
    """`value` is the tree of the outputs that a call returns, if those are not all of them.

    `writes` gives, for each parameter that a call advances, the output that is its new value.
    """
    runner, report = plan.runner, plan.report
    model, trained = runner.program.model, runner.program.trained
    exported = _export(plan)
    outputs = [_struct(value) for value in model.graph.outputs]
    facts = {
        "jax_version": jax.__version__,
        "platforms": list(exported.platforms),
        "call": encode_tree(plan.shapes),
        "inputs": [_describe(_struct(value)) for value in model.graph.inputs],
        "value": encode_tree(model.output_tree.unflatten(outputs) if value is None else value),
        "writes": list((writes or {}).items()),
        "outputs": list(map(_describe, outputs)),
        "trained": [
            [k, encode_index(trained[v])] for k, v in enumerate(model.paths) if v in trained
        ],
        "report": {
            "table": repr(plan),
            "skipped": list(report.skipped),
            "flops": int(report.flops),
        },
        "program": plan.program,
    }
    write_plan(folder, facts, bytes(exported.serialize()), runner.captured, params)


def write_plan(
    folder: archive.Folder,
    facts: Mapping[str, Any],
    program: bytes,
    captured: Sequence[Any],
    params: Any,
) -> None:
    arrays, weights = archive.Tensors(), []
    for path, leaf in zip(leaf_paths(params), jax.tree.leaves(params), strict=True):
        if isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise PlanError(f"plan.save needs values, but params/{path} has only a shape.")
        weights.append(arrays.add(f"params/{path}", leaf))
    contents = {
        "plan": facts,
        "params": encode_tree(params),
        "weights": weights,
        "captured": [arrays.add(f"captured/{k}", array) for k, array in enumerate(captured)],
    }
    archive.write(folder, PLAN, contents, arrays, program)


def _export(plan: "Plan") -> jax.export.Exported:
    """The step from flat arrays to flat arrays. Keys travel as their bits."""
    runner, model = plan.runner, plan.runner.program.model
    shapes, count = [*runner.captured, *jax.tree.leaves(plan.shapes)], len(runner.captured)
    kinds = list(map(key_kind, shapes))

    def planned_step(*bits: Any) -> list[Any]:
        arrays = list(map(bits_to_key, bits, kinds))
        results = runner.run(arrays[:count], *model.call_tree.unflatten(arrays[count:]))
        (value, grads), unwanted = results
        return list(map(key_to_bits, jax.tree.leaves((value, grads, unwanted))))

    program = runner.program
    calls = [op.name for op in program.graph.walk() if "callback" in op.name or "debug" in op.name]
    try:
        if calls or model.uses_references or runner.captures_tracers:
            raise NotImplementedError(f"it uses {calls[0] if calls else 'a jax.Ref or a tracer'}")
        bits = [jax.eval_shape(key_to_bits, x) if is_key(x) else x for x in shapes]
        platforms = [program.target.platform] if program.target.platform != "gpu" else None
        return jax.export.export(jax.jit(planned_step), platforms=platforms)(*bits)
    except (NotImplementedError, ValueError) as error:
        raise PlanError(
            f"This plan cannot be saved: {str(error)[:400]}. A callback or a print runs Python "
            "code, which a file does not carry. Plan the loss without it."
        ) from error


def _struct(value: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(value.shape, value.dtype)


def _describe(array: Any) -> dict[str, Any]:
    return {"dtype": str(array.dtype), "shape": list(array.shape), "key": key_kind(array)}
