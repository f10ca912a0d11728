"""The contenders that run on JAX."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import rows
from benchmarks.contender import LOSS, REFERENCE, WIDE, Arrays, Contender, Job, save_arrays
from examples.layers import at_least_float32
from examples.partitioned import PartitionedStep, leaves_by_path, temp_bytes


def as_arrays(loss: jax.Array, gradients: Any) -> Arrays:
    arrays = leaves_by_path(gradients) | {LOSS: loss}
    return {path: np.asarray(at_least_float32(value)) for path, value in arrays.items()}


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

    def compile(self) -> None:
        self.plan.compiled  # noqa: B018 (it compiles on first use)

    def step(self) -> Any:
        return jax.block_until_ready(self.plan(self.row.params, *self.row.args))

    def outputs(self, result: Any) -> Arrays:
        loss, gradients = result
        values = jax.tree.map(
            lambda entry: jax.tree.leaves(entry)[0],
            gradients,
            is_leaf=lambda entry: isinstance(entry, self.planner.Slice),
        )
        return as_arrays(loss, values)

    def costs(self) -> dict[str, int]:
        report = self.plan.report
        return {"temp_bytes": int(report.temp_bytes), "flops": int(report.flops)}


class PlainJax:
    """A jitted function of `operands` that returns the loss, and the gradients by path."""

    def __init__(self, jitted: Any, *operands: Any) -> None:
        self.jitted, self.operands = jitted, jax.block_until_ready(operands)

    def prepare(self, budget: int | str | None) -> None:
        """Nothing: `jax.jit` compiles in the first step."""

    def compile(self) -> None:
        self.jitted.lower(*self.operands).compile()

    def step(self) -> Any:
        return jax.block_until_ready(self.jitted(*self.operands))

    def outputs(self, result: Any) -> Arrays:
        return as_arrays(*result)

    def costs(self) -> dict[str, int]:
        return {"temp_bytes": temp_bytes(self.jitted, *self.operands)}


def _widened(tree: Any, narrow: Any, wide: Any) -> Any:
    return jax.tree.map(lambda array: array.astype(wide) if array.dtype == narrow else array, tree)


def _in_float64(row: rows.Row) -> PlainJax:
    row = row.with_whole_leaves() if row.with_whole_leaves else row
    jax.config.update("jax_enable_x64", True)
    params, args = _widened((row.params, row.args), np.float32, np.float64)
    step = PartitionedStep(row.loss, params, row.trainable)
    return PlainJax(step.jitted, step.trainable, step.frozen, *args)


def _in_float32(row: rows.Row) -> PlainJax:
    """A few examples at a time, as the whole batch would not fit."""
    params, args = _widened((row.params, row.args), jnp.bfloat16, np.float32)
    step = PartitionedStep(row.loss, params, row.trainable)
    count = math.gcd(len(args[0]), 8)

    def whole_batch(trainable: Any, frozen: Any, *args: Any) -> Any:
        def share(piece: Any) -> Any:
            weight = row.count_terms(*piece) / row.count_terms(*args)
            return jax.tree.map(lambda x: weight * x, step.jitted(trainable, frozen, *piece))

        with jax.default_matmul_precision("highest"):
            pieces = [arg.reshape(count, -1, *arg.shape[1:]) for arg in args]
            shares = jax.lax.map(share, pieces)
        return jax.tree.map(lambda x: x.sum(0), shares)

    return PlainJax(jax.jit(whole_batch), step.trainable, step.frozen, *args)


def load(job: Job) -> Contender:
    row = rows.build(job.row, batch=job.batch, length=job.length)
    jax.block_until_ready((row.params, row.args))
    is_for_gpu = rows.ROWS[job.row].device == "gpu"
    if row.own_step and job.contender == WIDE:  # In float64, dropout would draw other masks.
        raise ValueError("the gradients differ from the framework's, which has no wider step")
    if row.own_step and job.contender == REFERENCE:
        return PlainJax(*row.own_step)
    if job.contender == WIDE:
        return _in_float32(row) if is_for_gpu else _in_float64(row)
    if job.contender == REFERENCE:
        row = row.with_whole_leaves() if row.with_whole_leaves else row
        step = PartitionedStep(row.loss, row.params, row.trainable)
        # PyTorch's workers take their batch, and which weights train, from these files.
        save_arrays(job.batch_file, {str(index): arg for index, arg in enumerate(row.args)})
        save_arrays(job.weights_file, step.trainable)
        if is_for_gpu:
            save_arrays(job.frozen_file, step.frozen)
        return PlainJax(step.jitted, step.trainable, step.frozen, *row.args)
    if job.contender == "hand-tuned":
        assert row.hand_tuned is not None, f"{job.row} has no hand-tuned version"
        return PlainJax(jax.jit(row.hand_tuned), row.params, *row.args)
    return Planned(row, prune=job.contender == "planner")
