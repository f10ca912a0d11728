"""Seeded random weights in bfloat16, in the shapes of models that are sized for a GPU."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp

from benchmarks.models import smollm2, vit
from examples.layers import Params

CLASSES = 1000


@partial(jax.jit, static_argnums=0)
def _normal(shape: tuple[int, ...], seed: int, scale: float, around: float) -> jax.Array:
    values = jax.random.normal(jax.random.key(seed, impl="rbg"), shape)
    return (around + scale * values).astype(jnp.bfloat16)


class _Weights:
    """Draws on the device, each array from a key of its own."""

    def __init__(self) -> None:
        self._seeds = itertools.count()

    def normal(self, *shape: int, scale: float = 0.02, around: float = 0.0) -> jax.Array:
        values: jax.Array = _normal(shape, next(self._seeds), scale, around)
        return values

    def linear(self, inputs: int, outputs: int) -> Params:
        return {"kernel": self.normal(inputs, outputs)}

    def dense(self, inputs: int, outputs: int) -> Params:
        return self.linear(inputs, outputs) | {"bias": self.normal(outputs)}

    def scale(self, width: int, around: float = 1.0) -> Params:
        return {"scale": self.normal(width, around=around)}

    def norm(self, width: int, around: float = 1.0) -> Params:
        return self.scale(width, around) | {"bias": self.normal(width)}

    def conv_norm(self, size: int, inputs: int, outputs: int, gain: float = 1.0) -> Params:
        return self.norm(outputs, gain) | {
            "kernel": self.normal(size, size, inputs, outputs, scale=(2 / inputs) ** 0.5 / size),
            "mean": self.normal(outputs),
            "variance": self.normal(outputs, around=1.0),
        }


def llama(
    uses_cudnn: bool, *, depth: int = 16, width: int = 2048, vocabulary: int = 128_256
) -> tuple[Params, smollm2.Config]:
    """By default the shape of Llama 3.2 1B."""
    draw = _Weights()
    config = smollm2.Config(width // 64, width // 256, 500_000.0, 1e-5, uses_cudnn)
    outputs = {"query": width, "key": width // 4, "value": width // 4, "output": width}
    blocks = [
        {
            "attention_norm": draw.scale(width),
            "attention": {name: draw.linear(width, size) for name, size in outputs.items()},
            "mlp_norm": draw.scale(width),
            "mlp": {
                "gate": draw.linear(width, 4 * width),
                "up": draw.linear(width, 4 * width),
                "down": draw.linear(4 * width, width),
            },
        }
        for _ in range(depth)
    ]
    embedding = draw.normal(vocabulary, width)
    return {"embedding": embedding, "blocks": blocks, "norm": draw.scale(width)}, config


def vit_base(*, depth: int = 12, width: int = 768, side: int = 224) -> Params:
    draw = _Weights()
    blocks = [
        {
            "attention_norm": draw.norm(width),
            "attention": {k: draw.dense(width, width) for k in ("query", "key", "value", "output")},
            "mlp_norm": draw.norm(width),
            "mlp": {"up": draw.dense(width, 4 * width), "down": draw.dense(4 * width, width)},
        }
        for _ in range(depth)
    ]
    return {
        "patch": draw.dense(3 * vit.PATCH**2, width),
        "class_token": draw.normal(width),
        "position": draw.normal(1 + (side // vit.PATCH) ** 2, width),
        "blocks": blocks,
        "norm": draw.norm(width),
        "head": draw.dense(width, CLASSES),
    }


def resnet50(*, depths: tuple[int, ...] = (3, 4, 6, 3), width: int = 64) -> Params:
    draw = _Weights()

    def bottleneck(inputs: int, middle: int) -> Params:
        params = {
            "first": draw.conv_norm(1, inputs, middle),
            "second": draw.conv_norm(3, middle, middle),
            # A small gain keeps the sum of many blocks near 1, as training would.
            "third": draw.conv_norm(1, middle, 4 * middle, gain=0.25),
        }
        if inputs != 4 * middle:
            params["shortcut"] = draw.conv_norm(1, inputs, 4 * middle, gain=0.7)
        return params

    stages, inputs = [], width
    for stage, depth in enumerate(depths):
        middle = width << stage
        stages.append([bottleneck(4 * middle if k else inputs, middle) for k in range(depth)])
        inputs = 4 * middle
    stem, head = draw.conv_norm(7, 3, width), draw.dense(inputs, CLASSES)
    return {"stem": stem, "stages": stages, "head": head}
