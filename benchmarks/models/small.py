"""Small models with random weights: an image generator, a depthwise-separable net and an MLP."""

from collections.abc import Sequence
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.models.resnet import convolve
from examples.layers import Params, dense, init_dense, random_weights


def conv(params: Params, x: jax.Array, stride: int = 1) -> jax.Array:
    y: jax.Array = convolve(params["kernel"], x, stride) + params["bias"]
    return y


def init_conv(rng: np.random.Generator, size: int, inputs: int, outputs: int) -> Params:
    kernel = random_weights(rng, (size, size, inputs, outputs), (2 / (size**2 * inputs)) ** 0.5)
    return {"kernel": kernel, "bias": random_weights(rng, (outputs,), 0.01)}


def upsample(x: jax.Array) -> jax.Array:
    return jnp.repeat(jnp.repeat(x, 2, axis=1), 2, axis=2)


def generator(params: Params, images: jax.Array) -> jax.Array:
    """Images to images of the same size, through a quarter of their resolution."""
    x = jax.nn.relu(conv(params["down1"], images, stride=2))
    x = jax.nn.relu(conv(params["down2"], x, stride=2))
    x = jax.nn.relu(conv(params["up1"], upsample(x)))
    return images + conv(params["up2"], upsample(x))


def init_generator(rng: np.random.Generator) -> Params:
    return {
        "down1": init_conv(rng, 3, 3, 16),
        "down2": init_conv(rng, 3, 16, 32),
        "up1": init_conv(rng, 3, 32, 16),
        "up2": init_conv(rng, 3, 16, 3),
    }


def separable_net(params: Params, images: jax.Array) -> jax.Array:
    """Class logits from MobileNet-style blocks, every second one halving the resolution."""
    x = jax.nn.relu(conv(params["stem"], images, stride=2))
    for index, block in enumerate(params["blocks"]):
        x = jax.nn.relu(conv(block["depthwise"], x, stride=1 + index % 2))
        x = jax.nn.relu(conv(block["pointwise"], x))
    return dense(params["head"], x.mean(axis=(1, 2)))


def init_separable_net(rng: np.random.Generator, widths: Sequence[int], classes: int) -> Params:
    return {
        "stem": init_conv(rng, 3, 3, widths[0]),
        "blocks": [
            {"depthwise": init_conv(rng, 3, 1, inputs), "pointwise": init_conv(rng, 1, inputs, out)}
            for inputs, out in pairwise(widths)
        ],
        "head": init_dense(rng, widths[-1], classes),
    }


def mlp(params: Params, x: jax.Array) -> jax.Array:
    for layer in params["layers"]:
        x = jnp.tanh(dense(layer, x))
    return dense(params["head"], x)


def init_mlp(rng: np.random.Generator, widths: Sequence[int], classes: int) -> Params:
    return {
        "layers": [init_dense(rng, inputs, outputs) for inputs, outputs in pairwise(widths)],
        "head": init_dense(rng, widths[-1], classes),
    }
