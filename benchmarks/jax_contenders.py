"""The contenders that run on JAX."""

from typing import Any

import jax
import numpy as np

from benchmarks import rows
from benchmarks.contender import FLOAT64, LOSS, REFERENCE, Arrays, Contender, Job, save_arrays
from examples.partitioned import PartitionedStep, leaves_by_path, temp_bytes


def as_arrays(loss: jax.Array, gradients: dict[str, Any]) -> Arrays:
    return {path: np.asarray(value) for path, value in (gradients | {LOSS: loss}).items()}


class Planned:
    def __init__(self, row: rows.Row, *, prune: bool) -> None:
        # Imported here, so that the other contenders neither hold it in memory nor fail with it.
        import planner

        self.planner, self.row, self.prune = planner, row, prune

    def prepare(self, budget: int | str | None) -> None:
        row = self.row
        self.plan = self.planner.compile(
            row.loss,
            row.params,
            *row.args,
            trainable=row.trainable,
            memory_budget=budget,
            prune=self.prune,
        )

    def step(self) -> Any:
        return jax.block_until_ready(self.plan(self.row.params, *self.row.args))

    def outputs(self, result: Any) -> Arrays:
        loss, gradients = result
        # Stopping at the leaves of `params` keeps a `Slice` under its leaf's path.
        structure: Any = jax.tree.structure(self.row.params)
        entries = structure.flatten_up_to(gradients)
        by_path = zip(leaves_by_path(self.row.params), entries, strict=True)
        return as_arrays(
            loss, {path: jax.tree.leaves(entry)[0] for path, entry in by_path if entry is not None}
        )

    def costs(self) -> dict[str, int]:
        report = self.plan.report
        return {"temp_bytes": int(report.temp_bytes), "flops": int(report.flops)}


class PlainJax:
    """A jitted function of `operands` that returns the loss, and the gradients by path."""

    def __init__(self, jitted: Any, *operands: Any) -> None:
        self.jitted, self.operands = jitted, jax.block_until_ready(operands)

    def prepare(self, budget: int | str | None) -> None:
        """Nothing: `jax.jit` compiles in the first step."""

    def step(self) -> Any:
        return jax.block_until_ready(self.jitted(*self.operands))

    def outputs(self, result: Any) -> Arrays:
        return as_arrays(*result)

    def costs(self) -> dict[str, int]:
        return {"temp_bytes": temp_bytes(self.jitted, *self.operands)}


def _widened(array: Any) -> Any:
    return array.astype(np.float64) if array.dtype == np.float32 else array


def load(job: Job) -> Contender:
    row = rows.build(job.row, batch=job.batch, length=job.length)
    jax.block_until_ready((row.params, row.args))
    if job.contender == FLOAT64:
        row = row.with_whole_leaves() if row.with_whole_leaves else row
        jax.config.update("jax_enable_x64", True)
        params, args = jax.tree.map(_widened, (row.params, row.args))
        step = PartitionedStep(row.loss, params, row.trainable)
        return PlainJax(step.jitted, step.trainable, step.frozen, *args)
    if job.contender == REFERENCE:
        row = row.with_whole_leaves() if row.with_whole_leaves else row
        step = PartitionedStep(row.loss, row.params, row.trainable)
        # PyTorch's workers take their batch, and which weights train, from these files.
        save_arrays(job.batch_file, {str(index): arg for index, arg in enumerate(row.args)})
        save_arrays(job.weights_file, step.trainable)
        return PlainJax(step.jitted, step.trainable, step.frozen, *row.args)
    if job.contender == "hand-tuned":
        assert row.hand_tuned is not None, f"{job.row} has no hand-tuned version"
        return PlainJax(jax.jit(row.hand_tuned), row.params, *row.args)
    return Planned(row, prune=job.contender == "planner")
