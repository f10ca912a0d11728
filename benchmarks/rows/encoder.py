"""Text classification on all-MiniLM-L6-v2."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import hand_tuned
from benchmarks.rows.row import Row
from examples import minilm
from examples.layers import Params, cross_entropy, dense, init_dense

CLASSES = 8
TRAINED_BLOCKS = 2
FIRST_ORDINARY_TOKEN = 1000  # Those below are special or unused.


def first_token(hidden: jax.Array, mask: jax.Array) -> jax.Array:
    return hidden[:, 0]


def classifier(
    batch: int,
    length: int,
    *,
    trainable: list[str],
    padded: bool,
    pool: Callable[[jax.Array, jax.Array], jax.Array],
    encode: Callable[[Params, minilm.Config, jax.Array, jax.Array], jax.Array] = minilm.encode,
) -> tuple[Row, minilm.Config]:
    rng = np.random.default_rng(0)
    params, config = minilm.load()
    params["head"] = init_dense(rng, config.width, CLASSES)

    shortest = max(length // 8, 1) if padded else length
    mask = np.arange(length) < rng.integers(shortest, length, (batch, 1), endpoint=True)
    vocabulary = len(params["embeddings"]["token"])
    tokens = rng.integers(FIRST_ORDINARY_TOKEN, vocabulary, (batch, length)) * mask
    labels = rng.integers(CLASSES, size=batch)

    def loss(params: Params, tokens: jax.Array, mask: jax.Array, labels: jax.Array) -> jax.Array:
        pooled = pool(encode(params, config, tokens, mask), mask)
        return cross_entropy(dense(params["head"], pooled), labels).mean()

    return Row(loss, params, jax.device_put((tokens, mask, labels)), trainable), config


def top_blocks(batch: int, length: int, *, padded: bool) -> Row:
    trainable = ["blocks/4", "blocks/5", "head"]
    row, config = classifier(batch, length, trainable=trainable, padded=padded, pool=first_token)
    return replace(row, hand_tuned=partial(hand_tuned.encoder_step, config, trainable))


def mean_pooled(batch: int, length: int, *, trainable: list[str], padded: bool) -> Row:
    return classifier(batch, length, trainable=trainable, padded=padded, pool=minilm.mean_pool)[0]


def encode_stacked(
    params: Params, config: minilm.Config, tokens: jax.Array, mask: jax.Array
) -> jax.Array:
    def block(x: jax.Array, block_params: Params) -> tuple[jax.Array, None]:
        return minilm.block(block_params, config, x, mask), None

    embedded = minilm.embed(params["embeddings"], config, tokens)
    return jax.lax.scan(block, embedded, params["stack"])[0]


def stacked(batch: int, length: int) -> Row:
    row, _ = classifier(
        batch,
        length,
        trainable=["stack", "head"],
        padded=False,
        pool=first_token,
        encode=encode_stacked,
    )
    params = dict(row.params)
    blocks = params.pop("blocks")
    params["stack"] = stack(blocks)
    trainable = {"stack/*": np.s_[len(blocks) - TRAINED_BLOCKS :], "head": True}
    return Row(row.loss, params, row.args, trainable, partial(unrolled_stack, batch, length))


def unrolled_stack(batch: int, length: int) -> Row:
    """The fastest plain spelling of `stacked`: no `scan`, and only the trained slices stacked."""

    def encode(
        params: Params, config: minilm.Config, tokens: jax.Array, mask: jax.Array
    ) -> jax.Array:
        trained = [jax.tree.map(itemgetter(i), params["stack"]) for i in range(TRAINED_BLOCKS)]
        return minilm.encode(params | {"blocks": params["blocks"] + trained}, config, tokens, mask)

    row, _ = classifier(
        batch, length, trainable=["stack", "head"], padded=False, pool=first_token, encode=encode
    )
    frozen, trained = row.params["blocks"][:-TRAINED_BLOCKS], row.params["blocks"][-TRAINED_BLOCKS:]
    return replace(row, params=row.params | {"blocks": frozen, "stack": stack(trained)})


def stack(blocks: list[Params]) -> Params:
    stacked_blocks: Params = jax.tree.map(lambda *leaves: jnp.stack(leaves), *blocks)
    return stacked_blocks
