"""Fine-tune the top two blocks of all-MiniLM-L6-v2 to tell which package a docstring is from."""

import argparse
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from numpy.typing import NDArray

import planner
from examples import docstrings, minilm
from examples.layers import Params, cross_entropy, dense, init_dense
from examples.partitioned import PartitionedStep
from examples.timing import seconds_in_turn

PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "unittest", "urllib", "xml")
TRAINABLE = ["blocks/4", "blocks/5", "head"]
BATCH, LENGTH = 32, 128
HELD_OUT = 8 * BATCH
LEARNING_RATE = 5e-4

Examples = tuple[NDArray[Any], ...]  # Tokens, mask and labels.


def classify(
    config: minilm.Config, params: Params, tokens: jax.Array, mask: jax.Array
) -> jax.Array:
    return dense(params["head"], minilm.encode(params, config, tokens, mask)[:, 0])


def loss_fn(
    config: minilm.Config, params: Params, tokens: jax.Array, mask: jax.Array, labels: jax.Array
) -> jax.Array:
    return cross_entropy(classify(config, params, tokens, mask), labels).mean()


def load_examples(rng: np.random.Generator) -> tuple[Examples, Examples]:
    """The examples to train on, and those held out."""
    texts, labels = docstrings.load(PACKAGES)
    examples = (*minilm.tokenize(texts, LENGTH), np.array(labels, np.int32))
    order = rng.permutation(len(texts))
    return take(examples, order[HELD_OUT:]), take(examples, order[:HELD_OUT])


def take(examples: Examples, rows: Any) -> Examples:
    return tuple(array[rows] for array in examples)


def accuracy(config: minilm.Config, params: Params, examples: Examples) -> float:
    predict = jax.jit(classify, static_argnums=0)
    parts = (take(examples, slice(k, k + BATCH)) for k in range(0, len(examples[0]), BATCH))
    correct = [predict(config, params, x, mask).argmax(axis=-1) == y for x, mask, y in parts]
    return float(np.concatenate(correct).mean())


def optimizer(steps: int) -> Any:
    return optax.adamw(optax.warmup_cosine_decay_schedule(0, LEARNING_RATE, steps // 10, steps))


def compare(plan: Any, baseline: PartitionedStep, params: Params, batch: Examples) -> None:
    seconds = seconds_in_turn(
        {
            "planner": lambda: jax.block_until_ready(plan(params, *batch)),
            "partitioned JAX": lambda: jax.block_until_ready(baseline(*batch)),
        },
        rounds=5,
    )
    memory = {"planner": plan.report.temp_bytes, "partitioned JAX": baseline.temp_bytes(*batch)}
    print(f"\n{'':16}{'step time':>12}{'working memory':>17}")
    for name in seconds:
        print(f"{name:16}{seconds[name] * 1e3:>9.0f} ms{memory[name] / 2**20:>13.1f} MiB")
    speed, saving = (cost["partitioned JAX"] / cost["planner"] for cost in (seconds, memory))
    print(f"{'ratio':16}{speed:>11.2f}x{saving:>16.1f}x")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.finetune_minilm", description=__doc__)
    parser.add_argument("--epochs", type=int, default=3, help="default: %(default)s")
    epochs = parser.parse_args(argv).epochs
    if epochs < 1:
        parser.error("--epochs must be at least 1")

    rng = np.random.default_rng(0)
    training, held_out = load_examples(rng)
    count = len(training[0])
    print(f"{count} docstrings to train on and {HELD_OUT} held out, from {', '.join(PACKAGES)}\n")

    params, config = minilm.load()
    params["head"] = init_dense(rng, config.width, len(PACKAGES))
    loss = partial(loss_fn, config)
    first_batch = take(training, slice(BATCH))
    plan = planner.compile(loss, params, *first_batch, trainable=TRAINABLE)
    print(plan)

    print(f"\nheld-out accuracy before: {accuracy(config, params, held_out):.1%}", flush=True)
    steps = epochs * math.ceil(count / BATCH)
    trainer = planner.Trainer(loss, params, optimizer(steps), trainable=TRAINABLE)
    losses = trainer.fit(training, batch_size=BATCH, epochs=epochs)["loss"]
    print(f"loss over {steps} steps: {losses[:10].mean():.2f} to {losses[-10:].mean():.2f}")
    print(f"held-out accuracy after:  {accuracy(config, trainer.params, held_out):.1%}")
    compare(plan, PartitionedStep(loss, params, TRAINABLE), params, first_batch)


if __name__ == "__main__":
    main()
