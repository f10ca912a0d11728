"""The layers that the models share. Parameters are nested dicts of arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from examples.hub import Checkpoint

Params = dict[str, Any]


def at_least_float32(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def dense(params: Params, x: jax.Array) -> jax.Array:
    y: jax.Array = x @ params["kernel"] + params["bias"]
    return y


def layer_norm(params: Params, x: jax.Array, epsilon: float) -> jax.Array:
    mean = x.mean(axis=-1, keepdims=True)
    variance = jnp.square(x - mean).mean(axis=-1, keepdims=True)
    y: jax.Array = (x - mean) * jax.lax.rsqrt(variance + epsilon) * params["scale"] + params["bias"]
    return y


def mlp(params: Params, x: jax.Array) -> jax.Array:
    return dense(params["down"], jax.nn.gelu(dense(params["up"], x), approximate=False))


def split_heads(x: jax.Array, heads: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], heads, -1)


def masked_softmax(scores: jax.Array, visible: jax.Array) -> jax.Array:
    lowest = jnp.finfo(scores.dtype).min  # type: ignore[no-untyped-call]
    return jax.nn.softmax(jnp.where(visible, scores, lowest))


def attention(
    query: jax.Array, key: jax.Array, value: jax.Array, visible: jax.Array | None = None
) -> jax.Array:
    """Attend over (batch, position, head, feature) arrays, and join the heads.

    `visible` broadcasts to (batch, head, query, key).
    """
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * query.shape[-1] ** -0.5
    weights = jax.nn.softmax(scores) if visible is None else masked_softmax(scores, visible)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, value)
    return mixed.reshape(*mixed.shape[:2], -1)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """One loss for each integer label."""
    log_probabilities = jax.nn.log_softmax(at_least_float32(logits))
    return -jnp.take_along_axis(log_probabilities, labels[..., None], axis=-1)[..., 0]


def random_weights(rng: np.random.Generator, shape: tuple[int, ...], scale: float) -> jax.Array:
    return jnp.asarray(rng.normal(scale=scale, size=shape).astype(np.float32))


def init_dense(rng: np.random.Generator, inputs: int, outputs: int) -> Params:
    kernel = random_weights(rng, (inputs, outputs), inputs**-0.5)
    return {"kernel": kernel, "bias": jnp.zeros(outputs)}


def load_dense(checkpoint: Checkpoint, name: str) -> Params:
    return {"kernel": checkpoint[f"{name}.weight"].T, "bias": checkpoint[f"{name}.bias"]}


def load_norm(checkpoint: Checkpoint, name: str) -> Params:
    return {"scale": checkpoint[f"{name}.weight"], "bias": checkpoint[f"{name}.bias"]}


def to_device(params: Params) -> Params:
    on_device: Params = jax.device_put(params)
    return on_device
