"""Small models that several test files share."""

import jax
import jax.numpy as jnp

import planner
from tests.helpers import normal

BATCH, WIDTH = 5, 4


def dense(weights, x):
    return jnp.tanh(x @ weights["w"] + weights["b"])


def dense_weights(seed, width=WIDTH):
    return {"w": normal(seed, width, width), "b": normal(seed + 100, width)}


def mlp_params(width=WIDTH):
    return {name: dense_weights(k, width) for k, name in enumerate(("low", "mid", "top"))}


def mlp_loss(params, x):
    for name in ("low", "mid", "top"):
        x = dense(params[name], x)
    return jnp.mean(x**2)


def batch(size=BATCH, width=WIDTH):
    return normal(7, size, width) * size**0.5


def matrices(names):
    return {name: normal(k, WIDTH, WIDTH) for k, name in enumerate(names)}


def mlp_plan(trainable="top", **options):
    return planner.compile(mlp_loss, mlp_params(), batch(), trainable=trainable, **options)


def shapes_of(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)
