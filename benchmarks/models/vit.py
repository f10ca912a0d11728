"""A vision transformer with a class token, on channels-last images."""

import jax
import jax.numpy as jnp

from examples.layers import Params, attention, dense, layer_norm, mlp, split_heads

PATCH = 16
HEAD_SIZE = 64
EPSILON = 1e-6


def embed(params: Params, images: jax.Array) -> jax.Array:
    batch, side, _, channels = images.shape
    count = side // PATCH
    patches = images.reshape(batch, count, PATCH, count, PATCH, channels).swapaxes(2, 3)
    x = dense(params["patch"], patches.reshape(batch, count * count, -1))
    class_token = jnp.broadcast_to(params["class_token"], (batch, 1, x.shape[-1]))
    y: jax.Array = jnp.concatenate([class_token, x], axis=1) + params["position"]
    return y


def self_attention(params: Params, x: jax.Array) -> jax.Array:
    heads = x.shape[-1] // HEAD_SIZE
    query, key, value = (split_heads(dense(params[k], x), heads) for k in ("query", "key", "value"))
    return dense(params["output"], attention(query, key, value))


def logits(params: Params, images: jax.Array) -> jax.Array:
    x = embed(params, images)
    for block in params["blocks"]:
        x += self_attention(block["attention"], layer_norm(block["attention_norm"], x, EPSILON))
        x += mlp(block["mlp"], layer_norm(block["mlp_norm"], x, EPSILON))
    return dense(params["head"], layer_norm(params["norm"], x, EPSILON)[:, 0])
