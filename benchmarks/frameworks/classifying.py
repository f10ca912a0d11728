"""The job that the text classifiers share."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.rows.encoder import CLASSES, FIRST_ORDINARY_TOKEN

# MiniLM's sizes.
VOCABULARY, WIDTH, HEADS, BLOCKS, DROPOUT = 30522, 384, 12, 6, 0.1


def padded_texts(batch: int, length: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Tokens, which of them are real, and a class for each text. Lengths start at an eighth."""
    rng = np.random.default_rng(0)
    mask = np.arange(length) < rng.integers(max(length // 8, 1), length, (batch, 1), endpoint=True)
    tokens = rng.integers(FIRST_ORDINARY_TOKEN, VOCABULARY, (batch, length)) * mask
    return jnp.asarray(tokens), jnp.asarray(mask), jnp.asarray(rng.integers(CLASSES, size=batch))


def mean_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    losses: jax.Array = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return losses.mean()
