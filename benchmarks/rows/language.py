"""Next-token prediction on Llama-style decoders and DistilGPT2. Labels arrive already shifted."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from benchmarks import hand_tuned
from benchmarks.labels import IGNORED
from benchmarks.models import gpt2, smollm2
from benchmarks.rows.row import Row
from examples.layers import Params, cross_entropy, random_weights

LORA_RANK = 8
ADAPTERS = ["*/lora_a", "*/lora_b"]
NEW_TOKENS = 32
PROMPT_LENGTH = 32
# Instruction data: lengths spread evenly from this share to full, so 64% of tokens are real,
SHORTEST_SHARE = 0.28
# and only the answer that ends each example is labelled, which makes 27% of all tokens.
ANSWER_SHARE = 0.42


def add_lora(rng: np.random.Generator, projection: Params) -> None:
    inputs, outputs = projection["kernel"].shape
    dtype = projection["kernel"].dtype
    projection["lora_a"] = random_weights(rng, (inputs, LORA_RANK), inputs**-0.5).astype(dtype)
    # As after some training: a B of zeros would make A's gradient zero, and its check empty.
    projection["lora_b"] = random_weights(rng, (LORA_RANK, outputs), 0.01).astype(dtype)


def random_text(
    rng: np.random.Generator, params: Params, batch: int, length: int
) -> NDArray[np.int64]:
    """One token more than `length`, to be cut into inputs and next-token labels."""
    return rng.integers(len(params["embedding"]), size=(batch, length + 1))


def inputs_and_labels(text: NDArray[np.int64]) -> tuple[jax.Array, jax.Array]:
    return jnp.asarray(text[:, :-1]), jnp.asarray(text[:, 1:])


def lora(
    batch: int,
    length: int,
    *,
    padded: bool,
    load: Callable[[], tuple[Params, smollm2.Config]] = smollm2.load,
) -> Row:
    rng = np.random.default_rng(0)
    params, config = load()
    for block in params["blocks"]:
        add_lora(rng, block["attention"]["query"])
        add_lora(rng, block["attention"]["value"])

    tokens, labels = inputs_and_labels(random_text(rng, params, batch, length))
    mask = np.ones((batch, length), np.bool_)
    if padded:
        lengths = np.ceil(length * rng.permutation(np.linspace(1, SHORTEST_SHARE, batch)))[:, None]
        mask = np.arange(length) < lengths
        answer = mask & (np.arange(length) >= np.floor(lengths * (1 - ANSWER_SHARE)))
        tokens, labels = tokens * mask, jnp.where(answer, labels, IGNORED)

    def loss(params: Params, tokens: jax.Array, mask: jax.Array, labels: jax.Array) -> jax.Array:
        labelled = labels != IGNORED
        logits = smollm2.logits(params, config, tokens, mask)
        losses = cross_entropy(logits, jnp.where(labelled, labels, 0))
        return (losses * labelled).sum() / labelled.sum()

    tuned = partial(hand_tuned.lora_step, config, ADAPTERS)
    args = tokens, jnp.asarray(mask), labels
    return Row(loss, params, args, ADAPTERS, hand_tuned=tuned, count_terms=count_labels)


def count_labels(tokens: jax.Array, mask: jax.Array, labels: jax.Array) -> jax.Array:
    return (labels != IGNORED).sum()


def gpt2_loss(
    config: gpt2.Config, params: Params, tokens: jax.Array, labels: jax.Array
) -> jax.Array:
    return cross_entropy(gpt2.logits(params, config, tokens), labels).mean()


def merged_lora(batch: int, length: int) -> Row:
    rng = np.random.default_rng(0)
    params, config = gpt2.load()
    for block in params["blocks"]:
        for projection in (*block["attention"].values(), *block["mlp"].values()):
            add_lora(rng, projection)
    args = inputs_and_labels(random_text(rng, params, batch, length))
    return Row(partial(gpt2_loss, config), params, args, ADAPTERS)


def new_tokens(batch: int, length: int) -> Row:
    """The last rows of the tied embedding train, as they would for newly added tokens."""
    rng = np.random.default_rng(0)
    params, config = gpt2.load()
    vocabulary = len(params["embedding"])
    first_new = vocabulary - NEW_TOKENS
    text = random_text(rng, params, batch, length)
    text[:, ::8] = rng.integers(first_new, vocabulary, text[:, ::8].shape)
    args = inputs_and_labels(text)

    def two_table_loss(params: Params, tokens: jax.Array, labels: jax.Array) -> jax.Array:
        # Writing the rows into the table with `.at[].set` would build its full gradient.
        old, new = params["old_embedding"], params["embedding"]
        embedded = jnp.where(
            (tokens >= first_new)[..., None],
            new[jnp.maximum(tokens - first_new, 0)],
            old[jnp.minimum(tokens, first_new - 1)],
        )
        hidden = gpt2.decode(params, config, embedded)
        logits = jnp.concatenate([hidden @ old.T, hidden @ new.T], axis=-1)
        return cross_entropy(logits, labels).mean()

    def with_two_tables() -> Row:
        old, new = jnp.split(params["embedding"], [first_new])
        tables = {"old_embedding": old, "embedding": new}
        return Row(two_table_loss, params | tables, args, ["embedding"])

    trainable = {"embedding": np.arange(first_new, vocabulary)}
    return Row(partial(gpt2_loss, config), params, args, trainable, with_two_tables)


def soft_prompt(batch: int, length: int) -> Row:
    rng = np.random.default_rng(0)
    params, config = gpt2.load()
    params["prompt"] = params["embedding"][
        rng.integers(len(params["embedding"]), size=PROMPT_LENGTH)
    ]

    def loss(params: Params, tokens: jax.Array, labels: jax.Array) -> jax.Array:
        prompt = jnp.broadcast_to(params["prompt"], (len(tokens), *params["prompt"].shape))
        embedded = jnp.concatenate([prompt, params["embedding"][tokens]], axis=1)
        hidden = gpt2.decode(params, config, embedded)[:, PROMPT_LENGTH:]
        return cross_entropy(hidden @ params["embedding"].T, labels).mean()

    return Row(loss, params, inputs_and_labels(random_text(rng, params, batch, length)), ["prompt"])
