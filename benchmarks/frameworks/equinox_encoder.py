"""A text classifier of MiniLM's size, from Equinox's own layers, written for one example."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from benchmarks.frameworks.classifying import (
    BLOCKS,
    DROPOUT,
    HEADS,
    VOCABULARY,
    WIDTH,
    mean_cross_entropy,
    padded_texts,
)
from benchmarks.rows.encoder import CLASSES, TRAINED_BLOCKS
from benchmarks.rows.row import Row


class Block(eqx.Module):
    attention_norm: eqx.nn.LayerNorm
    attention: eqx.nn.MultiheadAttention
    mlp_norm: eqx.nn.LayerNorm
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout

    def __init__(self, key: jax.Array) -> None:
        attention_key, mlp_key = jax.random.split(key)
        self.attention_norm = eqx.nn.LayerNorm(WIDTH)
        self.attention = eqx.nn.MultiheadAttention(
            HEADS, WIDTH, dropout_p=DROPOUT, key=attention_key
        )
        self.mlp_norm = eqx.nn.LayerNorm(WIDTH)
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, 4 * WIDTH, 1, jax.nn.gelu, key=mlp_key)
        self.dropout = eqx.nn.Dropout(DROPOUT)

    def __call__(self, x: jax.Array, mask: jax.Array, key: jax.Array) -> jax.Array:
        keys = jax.random.split(key, 3)
        normed = jax.vmap(self.attention_norm)(x)
        x += self.dropout(self.attention(normed, normed, normed, mask, key=keys[0]), key=keys[1])
        x += self.dropout(jax.vmap(self.mlp)(jax.vmap(self.mlp_norm)(x)), key=keys[2])
        return x


class Classifier(eqx.Module):
    tokens: eqx.nn.Embedding
    positions: eqx.nn.Embedding
    blocks: list[Block]
    norm: eqx.nn.LayerNorm
    head: eqx.nn.Linear

    def __init__(self, length: int, classes: int, key: jax.Array) -> None:
        tokens_key, positions_key, head_key, *block_keys = jax.random.split(key, 3 + BLOCKS)
        self.tokens = eqx.nn.Embedding(VOCABULARY, WIDTH, key=tokens_key)
        self.positions = eqx.nn.Embedding(length, WIDTH, key=positions_key)
        self.blocks = [Block(block_key) for block_key in block_keys]
        self.norm = eqx.nn.LayerNorm(WIDTH)
        self.head = eqx.nn.Linear(WIDTH, classes, key=head_key)

    def __call__(self, tokens: jax.Array, is_real: jax.Array, key: jax.Array) -> jax.Array:
        length = len(tokens)
        x = jax.vmap(self.tokens)(tokens) + jax.vmap(self.positions)(jnp.arange(length))
        mask = jnp.broadcast_to(is_real, (length, length))
        for block, block_key in zip(self.blocks, jax.random.split(key, BLOCKS), strict=True):
            x = block(x, mask, block_key)
        logits: jax.Array = self.head(jax.vmap(self.norm)(x)[0])
        return logits


def loss(
    model: Classifier, tokens: jax.Array, mask: jax.Array, labels: jax.Array, key: jax.Array
) -> jax.Array:
    logits = jax.vmap(model)(tokens, mask, jax.random.split(key, len(tokens)))
    return mean_cross_entropy(logits, labels)


def top_blocks(batch: int, length: int) -> Row:
    model = Classifier(length, CLASSES, jax.random.key(0))
    args = (*padded_texts(batch, length), jax.random.key(1))
    trainable = eqx.tree_at(
        lambda tree: (*tree.blocks[-TRAINED_BLOCKS:], tree.norm, tree.head),
        jax.tree.map(lambda _: False, model),
        replace_fn=lambda layer: jax.tree.map(lambda _: True, layer),
    )
    arrays, rest = eqx.partition(model, eqx.is_array)

    # `eqx.filter_jit` is this and no more, but hides XLA's count of memory.
    @jax.jit
    def step(arrays: Classifier, *args: jax.Array) -> Any:
        trained, frozen = eqx.partition(eqx.combine(arrays, rest), trainable)
        return eqx.filter_value_and_grad(lambda t: loss(eqx.combine(t, frozen), *args))(trained)

    return Row(loss, model, args, trainable, own_step=(step, arrays, *args))
