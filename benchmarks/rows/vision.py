"""Image classifiers, and a generator that trains through ResNet-18 as a perceptual loss."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.models import resnet, small
from benchmarks.rows.row import Row
from examples.layers import Params, cross_entropy, random_weights


def random_images(rng: np.random.Generator, batch: int, side: int) -> jax.Array:
    return random_weights(rng, (batch, side, side, 3), 1.0)


def classifier(
    rng: np.random.Generator,
    logits: Callable[[Params, jax.Array], jax.Array],
    params: Params,
    inputs: jax.Array,
    trainable: list[str],
) -> Row:
    def loss(params: Params, inputs: jax.Array, labels: jax.Array) -> jax.Array:
        return cross_entropy(logits(params, inputs), labels).mean()

    labels = jnp.asarray(rng.integers(len(params["head"]["bias"]), size=len(inputs)))
    return Row(loss, params, (inputs, labels), trainable)


def resnet_classifier(batch: int, side: int, *, trainable: list[str]) -> Row:
    rng = np.random.default_rng(0)
    return classifier(rng, resnet.logits, resnet.load(), random_images(rng, batch, side), trainable)


def large_classifier(
    batch: int,
    side: int,
    *,
    logits: Callable[[Params, jax.Array], jax.Array],
    make: Callable[[], Params],
    trainable: list[str],
) -> Row:
    images = jax.random.normal(jax.random.key(1), (batch, side, side, 3), jnp.bfloat16)
    return classifier(np.random.default_rng(0), logits, make(), images, trainable)


def separable_classifier(batch: int, side: int) -> Row:
    rng = np.random.default_rng(0)
    params = small.init_separable_net(rng, widths=(32, 64, 128, 128, 256), classes=10)
    return classifier(rng, small.separable_net, params, random_images(rng, batch, side), ["*"])


def mlp_classifier(batch: int, features: int) -> Row:
    rng = np.random.default_rng(0)
    params = small.init_mlp(rng, widths=(features, 64, 64), classes=10)
    return classifier(rng, small.mlp, params, random_weights(rng, (batch, features), 1.0), ["*"])


def perceptual(batch: int, side: int) -> Row:
    rng = np.random.default_rng(0)
    params = {"generator": small.init_generator(rng), "resnet": resnet.load()}

    def loss(params: Params, images: jax.Array, targets: jax.Array) -> jax.Array:
        generated = resnet.features(params["resnet"], small.generator(params["generator"], images))
        wanted = resnet.features(params["resnet"], targets)
        errors = [jnp.square(a - b).mean() for a, b in zip(generated, wanted, strict=True)]
        return jnp.stack(errors).sum()

    args = (random_images(rng, batch, side), random_images(rng, batch, side))
    return Row(loss, params, args, ["generator"])
