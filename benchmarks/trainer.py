"""What `Trainer.step` adds to a hand-written, jitted Optax step that donates its buffers."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

import planner
from benchmarks import machine
from benchmarks.arguments import positive
from benchmarks.markdown import figure, ratio, table
from benchmarks.models import small
from examples import finetune_minilm, minilm
from examples.layers import Params, init_dense
from examples.partitioned import Loss, partition
from examples.timing import seconds_in_turn

MICROSECOND = 1e-6
CLASSES = 8


def hand_written(
    loss: Loss, params: Params, patterns: Sequence[str], optimizer: Any, is_planned: bool
) -> Callable[..., jax.Array]:
    """With a plan's gradients inside, it differs from the trainer by the trainer's work alone."""
    trainable, frozen, join = partition(params, patterns)
    planned = planner.value_and_grad(loss, trainable=patterns)

    def gradients(trainable: Params, frozen: Params, *args: Any) -> Any:
        if not is_planned:
            return jax.value_and_grad(lambda t: loss(join(t, frozen), *args))(trainable)
        value, grads = planned(join(trainable, frozen), *args)
        return value, partition(grads, patterns)[0]

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(trainable: Params, state: Any, frozen: Params, *args: Any) -> Any:
        value, grads = gradients(trainable, frozen, *args)
        updates, state = optimizer.update(grads, state, trainable)
        return optax.apply_updates(trainable, updates), state, value

    trainable = jax.tree.map(jax.numpy.copy, trainable)
    state = optimizer.init(trainable)

    def call(*args: Any) -> jax.Array:
        nonlocal trainable, state
        value: jax.Array
        trainable, state, value = step(trainable, state, frozen, *args)
        return value

    return call


def compare(
    loss: Loss, params: Params, patterns: Sequence[str], args: Any, rounds: int, ahead: int = 1
) -> list[str]:
    """The loop waits for a loss once in `ahead` steps."""
    optimizer, args = optax.adamw(1e-4), jax.device_put(args)
    steps = {
        "jax": hand_written(loss, params, patterns, optimizer, is_planned=False),
        "plan": hand_written(loss, params, patterns, optimizer, is_planned=True),
        "trainer": planner.Trainer(loss, params, optimizer, trainable=patterns).step,
    }

    def call(step: Callable[..., jax.Array]) -> None:
        for _ in range(ahead - 1):
            step(*args)
        step(*args).block_until_ready()

    calls = {name: partial(call, step) for name, step in steps.items()}
    seconds = seconds_in_turn(calls, rounds=rounds, at_least=0.02)
    ratios = [ratio(seconds["trainer"] / seconds[name]) for name in ("jax", "plan")]
    return [*(figure(time / ahead, MICROSECOND) for time in seconds.values()), *ratios]


def mlp_row(
    widths: Sequence[int], patterns: Sequence[str], rounds: int, ahead: int = 1
) -> list[str]:
    rng = np.random.default_rng(0)
    args = [rng.normal(size=(4, width)).astype(np.float32) for width in (widths[0], 2)]

    def loss(params: Params, x: jax.Array, y: jax.Array) -> jax.Array:
        return ((small.mlp(params, x) - y) ** 2).mean()

    return compare(loss, small.init_mlp(rng, widths, 2), patterns, args, 5 * rounds, ahead)


def minilm_row(rounds: int) -> list[str]:
    rng = np.random.default_rng(0)
    params, config = minilm.load()
    params["head"] = init_dense(rng, config.width, CLASSES)
    tokens = rng.integers(1000, 20000, (finetune_minilm.BATCH, finetune_minilm.LENGTH))
    args = tokens, tokens > 0, tokens[:, 0] % CLASSES
    loss = partial(finetune_minilm.loss_fn, config)
    return compare(loss, params, finetune_minilm.TRAINABLE, args, rounds)


ROWS: dict[str, Callable[[int], list[str]]] = {
    "tiny-head": partial(mlp_row, (4, 4), ["head"]),
    "tiny-top": partial(mlp_row, (32, 32, 32, 32), ["layers/2", "head"]),
    "tiny-top-ahead": partial(mlp_row, (32, 32, 32, 32), ["layers/2", "head"], ahead=100),
    "minilm-top": minilm_row,
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trainer", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=list(ROWS), default=list(ROWS))
    parser.add_argument("--rounds", type=positive, default=11, help="default: %(default)s")
    options = parser.parse_args(argv)
    lines = [[name, *ROWS[name](options.rounds)] for name in options.rows]
    heads = ["model", "by hand, µs", "by hand on a plan, µs", "trainer, µs"]
    print(f"{machine.description()}\n")
    print(table([*heads, "over by hand", "over by hand on a plan"], lines))


if __name__ == "__main__":
    main()
