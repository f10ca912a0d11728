"""Several epochs of `Trainer.fit` against partitioned JAX, with compile time counted for both."""

import argparse
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

import planner
from benchmarks import machine
from benchmarks.arguments import positive
from benchmarks.markdown import figure, ratio, table
from benchmarks.rows import encoder
from benchmarks.rows.row import Row
from benchmarks.trainer import hand_written

BATCH = 32
LENGTH = 128
LEARNING_RATE = 1e-4


@dataclass(frozen=True)
class Run:
    build: Callable[[int, int], Row]  # from the number of examples and their length
    epochs: int
    target: float


RUNS = {
    "probe": Run(partial(encoder.mean_pooled, trainable=["head"], padded=True), 10, 6.0),
    "encoder-top": Run(partial(encoder.top_blocks, padded=True), 5, 3.5),
}


def seconds_of(function: Callable[..., Any], *args: Any) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function(*args))
    return time.perf_counter() - start


def baseline_seconds(row: Row, epochs: int, timed_steps: int) -> float:
    """Every step of one shape costs the same, so a few are timed and the rest are counted."""
    step = hand_written(row.loss, row.params, row.trainable, optax.adamw(LEARNING_RATE), False)
    full_steps, left_over = divmod(len(row.args[0]), BATCH)
    total = 0.0
    for size, steps in ((BATCH, full_steps), (left_over, int(left_over > 0))):
        if steps:
            batch = [array[:size] for array in row.args]
            first = seconds_of(step, *batch)
            later = [seconds_of(step, *batch) for _ in range(min(timed_steps, steps))]
            total += first + (steps * epochs - 1) * float(np.median(later))
    return total


def fit_seconds(row: Row, epochs: int) -> tuple[float, planner.Trainer]:
    start = time.perf_counter()
    optimizer = optax.adamw(LEARNING_RATE)
    trainer = planner.Trainer(row.loss, row.params, optimizer, trainable=row.trainable)
    trainer.fit(row.args, batch_size=BATCH, epochs=epochs, progress=False)
    return time.perf_counter() - start, trainer


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.epochs", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=list(RUNS), default=list(RUNS))
    for name, default in (("--examples", 2000), ("--length", LENGTH), ("--timed-steps", 15)):
        parser.add_argument(name, type=positive, default=default, help="default: %(default)s")
    options = parser.parse_args(argv)
    lines, notes = [], []
    for name in options.rows:
        run = RUNS[name]
        row = run.build(options.examples, options.length)
        ours, trainer = fit_seconds(row, run.epochs)
        theirs = baseline_seconds(row, run.epochs, options.timed_steps)
        figures = figure(theirs), figure(ours), ratio(theirs / ours), ratio(run.target)
        lines.append([name, str(run.epochs), *figures])
        notes.append(f"{name}: {trainer.plan and trainer.plan.cache}")
    print(f"{machine.description()}\n")
    print(table(["row", "epochs", "partitioned JAX, s", "fit, s", "speed-up", "target"], lines))
    print(
        f"\n{options.examples:,} examples of {options.length} positions, in batches of {BATCH}. "
        "fit ran in full. JAX's time is extrapolated: its first step of each shape, with "
        f"compiling, plus the median of up to {options.timed_steps} later ones for all the others.",
        *notes,
        sep="\n",
    )


if __name__ == "__main__":
    main()
