"""What the planner itself costs: the time to plan and compile, and the time to call a plan."""

import argparse
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from statistics import median
from typing import Any

import jax
import numpy as np

import planner
from benchmarks import machine
from benchmarks.arguments import positive
from benchmarks.markdown import figure, ratio, table
from benchmarks.models import small
from examples import minilm
from examples.layers import Params, cross_entropy, dense, init_dense
from examples.partitioned import PartitionedStep
from examples.timing import mean_seconds, seconds_in_turn

MICROSECOND = 1e-6
BATCH, LENGTH, CLASSES = 32, 128, 8
ALL_BIASES = ["*/bias"]  # Takes the backward pass through every block.
CONTENDERS = ["jax", "no compact", "planner"]


def compile_seconds(depth: int, contender: str) -> float:
    """The time to compile, from shapes alone, MiniLM with its block repeated to this depth."""
    weights, config = minilm.load()
    weights["blocks"] = weights["blocks"][:1] * depth
    weights["head"] = init_dense(np.random.default_rng(0), config.width, CLASSES)
    tokens = np.zeros((BATCH, LENGTH), np.int32)
    params, *args = jax.eval_shape(lambda *xs: xs, weights, tokens, tokens == 0, tokens[:, 0])

    def loss(params: Params, tokens: jax.Array, mask: jax.Array, labels: jax.Array) -> jax.Array:
        hidden = minilm.encode(params, config, tokens, mask)
        return cross_entropy(dense(params["head"], hidden[:, 0]), labels).mean()

    if contender != "jax":
        os.environ["PLANNER_DISABLE"] = "compact" if contender == "no compact" else ""
        return mean_seconds(
            lambda: planner.compile(loss, params, *args, trainable=ALL_BIASES).compiled
        )
    step = PartitionedStep(loss, params, ALL_BIASES)
    return mean_seconds(lambda: step.jitted.lower(step.trainable, step.frozen, *args).compile())


def compile_times(depths: Sequence[int], rounds: int) -> str:
    lines = []
    # A fresh process each time, so that neither JAX nor the planner finds anything cached.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for depth in depths:
            seconds = list(pool.map(partial(compile_seconds, depth), CONTENDERS * rounds))
            plain, *planned = (
                median(seconds[k :: len(CONTENDERS)]) for k in range(len(CONTENDERS))
            )
            columns = (text for each in planned for text in (figure(each), ratio(each / plain)))
            lines.append([str(depth), figure(plain), *columns])
    return table(["blocks", "jax, s", "no compact, s", "over jax", "planner, s", "over jax"], lines)


def call_times() -> str:
    """A model so small that a call's time is nearly all dispatch."""
    params = small.init_mlp(np.random.default_rng(0), widths=(4, 4), classes=2)
    x = jax.numpy.ones((2, 4))

    def loss(params: Params, x: jax.Array) -> jax.Array:
        return small.mlp(params, x).sum()

    def call(step: Any) -> None:
        step(params, x)[0].block_until_ready()

    steps = {
        "jax.jit(jax.value_and_grad)": jax.jit(jax.value_and_grad(loss)),
        "plan": planner.compile(loss, params, x),
        "planner.value_and_grad": planner.value_and_grad(loss),
    }
    calls = {name: partial(call, step) for name, step in steps.items()}
    seconds = seconds_in_turn(calls, rounds=25, at_least=0.04)
    bare = next(iter(seconds.values()))
    lines = [
        [name, figure(time, MICROSECOND), f"{(time - bare) / MICROSECOND:+.2f}", ratio(time / bare)]
        for name, time in seconds.items()
    ]
    return table(["call", "microseconds", "added", "over jax"], lines)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument(
        "--depths", type=positive, nargs="+", default=[3, 6, 12, 24], help="blocks in the encoder"
    )
    parser.add_argument("--rounds", type=positive, default=1, help="compilations at each depth")
    options = parser.parse_args(argv)
    print(f"{machine.description()}\n\n{call_times()}\n", flush=True)
    print(compile_times(options.depths, options.rounds))


if __name__ == "__main__":
    main()
