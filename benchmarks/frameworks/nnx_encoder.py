"""A text classifier of MiniLM's size, from Flax NNX's own layers."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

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


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            HEADS, WIDTH, dropout_rate=DROPOUT, deterministic=False, decode=False, rngs=rngs
        )
        self.mlp_norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(DROPOUT, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x += self.dropout(self.attention(self.attention_norm(x), mask=mask))
        x += self.dropout(self.down(nnx.gelu(self.up(self.mlp_norm(x)))))
        return x


class Classifier(nnx.Module):
    def __init__(self, length: int, classes: int, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(length, WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(rngs) for _ in range(BLOCKS)])
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, classes, rngs=rngs)

    def __call__(self, tokens: jax.Array, is_real: jax.Array) -> jax.Array:
        x = self.tokens(tokens) + self.positions(jnp.arange(tokens.shape[1]))
        mask = nnx.make_attention_mask(is_real, is_real)
        for block in self.blocks:
            x = block(x, mask)
        logits: jax.Array = self.head(self.norm(x)[:, 0])
        return logits


def loss(model: Classifier, tokens: jax.Array, mask: jax.Array, labels: jax.Array) -> jax.Array:
    return mean_cross_entropy(model(tokens, mask), labels)


def is_top(path: tuple[Any, ...], _: Any) -> bool:
    return path[0] in ("norm", "head") or (
        path[0] == "blocks" and path[1] >= BLOCKS - TRAINED_BLOCKS
    )


def top_blocks(batch: int, length: int) -> Row:
    model, args = Classifier(length, CLASSES, nnx.Rngs(0)), padded_texts(batch, length)
    trainable = nnx.All(nnx.Param, is_top)
    step = nnx.jit(nnx.value_and_grad(loss, argnums=nnx.DiffState(0, trainable)))
    return Row(loss, model, args, trainable, own_step=(step, model, *args))
