"""Two of the jobs as an expert would rewrite them in plain JAX, for the planner to match."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.labels import IGNORED
from benchmarks.models import smollm2
from examples import minilm
from examples.layers import (
    Params,
    attention,
    cross_entropy,
    dense,
    layer_norm,
    masked_softmax,
    mlp,
    split_heads,
)
from examples.partitioned import partition

ENCODER_MICRO_BATCH = 4
LOSS_CHUNK = 64


def sum_over_micro_batches(function: Callable[..., Any], size: int, *arrays: jax.Array) -> Any:
    size = math.gcd(size, len(arrays[0]))
    pieces = [array.reshape(-1, size, *array.shape[1:]) for array in arrays]
    shapes = jax.eval_shape(function, *(piece[0] for piece in pieces))

    def add(total: Any, piece: list[jax.Array]) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, function(*piece)), None

    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), pieces)[0]


def first_token_block(
    params: Params, config: minilm.Config, x: jax.Array, mask: jax.Array
) -> jax.Array:
    """An encoder block's output at token 0, which needs only keys and values of the others."""
    weights, first = params["attention"], x[:, :1]
    query = split_heads(dense(weights["query"], first), config.heads)
    key = split_heads(dense(weights["key"], x), config.heads)
    value = split_heads(dense(weights["value"], x), config.heads)
    attended = dense(weights["output"], attention(query, key, value, mask[:, None, None, :]))
    y = layer_norm(params["attention_norm"], first + attended, config.epsilon)
    return layer_norm(params["mlp_norm"], y + mlp(params["mlp"], y), config.epsilon)[:, 0]


def encoder_step(
    config: minilm.Config, patterns: Sequence[str], params: Params, *batch: jax.Array
) -> Any:
    """Micro-batches, with the last block computed for token 0 alone."""
    trainable, frozen, join = partition(params, patterns)

    def loss(trainable: Params, tokens: jax.Array, mask: jax.Array, labels: jax.Array) -> jax.Array:
        params = join(trainable, frozen)
        *lower, last = params["blocks"]
        x = minilm.encode(params | {"blocks": lower}, config, tokens, mask)
        logits = dense(params["head"], first_token_block(last, config, x, mask))
        return cross_entropy(logits, labels).sum() / len(batch[0])

    step = partial(jax.value_and_grad(loss), trainable)
    return sum_over_micro_batches(step, ENCODER_MICRO_BATCH, *batch)


def folded_attention(
    params: Params, config: smollm2.Config, x: jax.Array, visible: jax.Array
) -> jax.Array:
    """Attention with heads leading, and each group's queries folded into rows of one matmul."""
    batch, length, _ = x.shape
    query, key, value = (part.swapaxes(1, 2) for part in smollm2.project_heads(params, config, x))
    features = query.shape[-1]
    query = query.reshape(batch, config.key_value_heads, -1, features)
    visible = jnp.tile(visible, (1, 1, config.heads // config.key_value_heads, 1))
    scores = query @ key.swapaxes(2, 3) * features**-0.5
    mixed = masked_softmax(scores, visible) @ value
    mixed = mixed.reshape(batch, config.heads, length, features).swapaxes(1, 2)
    return smollm2.linear(params["output"], mixed.reshape(batch, length, -1))


def chunked_head(
    params: Params, config: smollm2.Config, hidden: jax.Array, labels: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The summed loss and its gradient for `hidden`, skipping chunks that have no label."""

    def loss(rows: jax.Array, labels: jax.Array) -> jax.Array:
        losses = cross_entropy(smollm2.unembed(params, config, rows), jnp.maximum(labels, 0))
        return jnp.where(labels != IGNORED, losses, 0).sum()

    def skip(rows: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.zeros(()), jnp.zeros_like(rows)

    def one_chunk(chunk: tuple[jax.Array, jax.Array]) -> Any:
        return jax.lax.cond((chunk[1] != IGNORED).any(), jax.value_and_grad(loss), skip, *chunk)

    size = math.gcd(LOSS_CHUNK, labels.size)
    chunks = hidden.reshape(-1, size, hidden.shape[-1]), labels.reshape(-1, size)
    losses, gradient = jax.lax.map(one_chunk, chunks)
    return losses.sum(), gradient.reshape(hidden.shape)


def lora_step(
    config: smollm2.Config, patterns: Sequence[str], params: Params, *batch: jax.Array
) -> Any:
    """One example at a time, keeping only the projections' results, with a chunked loss."""
    trainable, frozen, join = partition(params, patterns)

    def block(params: Params, x: jax.Array, visible: jax.Array) -> jax.Array:
        normed = smollm2.rms_norm(params["attention_norm"], x, config.epsilon)
        x += folded_attention(params["attention"], config, normed, visible)
        normed = smollm2.rms_norm(params["mlp_norm"], x, config.epsilon)
        return x + smollm2.mlp(params["mlp"], normed)

    checkpointed = jax.checkpoint(
        block, policy=jax.checkpoint_policies.dots_with_no_batch_dims_saveable
    )

    def one_example(tokens: jax.Array, mask: jax.Array, labels: jax.Array) -> Any:
        def decode(trainable: Params) -> Any:
            x, visible = params["embedding"][tokens], smollm2.visibility(mask)
            for block_params in join(trainable, frozen)["blocks"]:
                x = checkpointed(block_params, x, visible)
            return x

        hidden, pull_back = jax.vjp(decode, trainable)
        loss, gradient = chunked_head(params, config, hidden, labels)
        return loss, *pull_back(gradient)

    labelled = (batch[-1] != IGNORED).sum()
    totals = sum_over_micro_batches(one_example, 1, *batch)
    return jax.tree.map(lambda total: total / labelled, totals)
