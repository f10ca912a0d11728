"""Fine-tune the top two blocks of all-MiniLM-L6-v2 to tell which package a docstring is from."""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from numpy.typing import NDArray
from tqdm import tqdm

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


def batches(examples: Examples, order: NDArray[np.int64]) -> Iterator[Examples]:
    """Full batches only, since a plan has fixed shapes."""
    for start in range(0, len(order) - BATCH + 1, BATCH):
        yield take(examples, order[start : start + BATCH])


def accuracy(config: minilm.Config, params: Params, examples: Examples) -> float:
    predict = jax.jit(classify, static_argnums=0)
    correct = [
        predict(config, params, tokens, mask).argmax(axis=-1) == labels
        for tokens, mask, labels in batches(examples, np.arange(len(examples[0])))
    ]
    return float(np.mean(correct))


def train(plan: Any, params: Params, schedule: list[Examples]) -> Any:
    steps = len(schedule)
    optimizer = optax.adamw(
        optax.warmup_cosine_decay_schedule(0, LEARNING_RATE, steps // 10, steps)
    )
    state = optimizer.init(plan.trainable(params))
    update = jax.jit(optimizer.update)
    progress = tqdm(schedule, desc="training", unit="step")
    for batch in progress:
        loss, grads = plan(params, *batch)
        updates, state = update(grads, state, plan.trainable(params))
        params = planner.apply_updates(params, updates)
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    return params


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
    parser.add_argument("--steps", type=int, default=120, help="default: %(default)s")
    steps = parser.parse_args(argv).steps
    if steps < 1:
        parser.error("--steps must be at least 1")

    rng = np.random.default_rng(0)
    training, held_out = load_examples(rng)
    count = len(training[0])
    print(f"{count} docstrings to train on and {HELD_OUT} held out, from {', '.join(PACKAGES)}\n")
    epochs = [rng.permutation(count) for _ in range(steps * BATCH // count + 1)]
    schedule = list(batches(training, np.concatenate(epochs)))[:steps]

    params, config = minilm.load()
    params["head"] = init_dense(rng, config.width, len(PACKAGES))
    loss = partial(loss_fn, config)
    plan = planner.compile(loss, params, *schedule[0], trainable=TRAINABLE)
    print(plan)

    print(f"\nheld-out accuracy before: {accuracy(config, params, held_out):.1%}", flush=True)
    params = train(plan, params, schedule)
    print(f"held-out accuracy after:  {accuracy(config, params, held_out):.1%}")
    compare(plan, PartitionedStep(loss, params, TRAINABLE), params, schedule[0])


if __name__ == "__main__":
    main()
