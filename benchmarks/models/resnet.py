"""ResNets on channels-last images, with batch norm in inference mode."""

import jax
from jax import lax

from examples import hub
from examples.layers import Params, dense, load_dense, load_norm, to_device

BATCH_NORM_EPSILON = 1e-5


def convolve(kernel: jax.Array, x: jax.Array, stride: int = 1) -> jax.Array:
    """A convolution padded evenly on both sides, grouped if the kernel has fewer inputs than x."""
    size, _, inputs, _ = kernel.shape
    return lax.conv_general_dilated(
        x,
        kernel,
        window_strides=(stride, stride),
        padding=[(size // 2, size // 2)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // inputs,
    )


def conv_norm(params: Params, x: jax.Array, stride: int = 1) -> jax.Array:
    x = convolve(params["kernel"], x, stride)
    scale = params["scale"] * lax.rsqrt(params["variance"] + BATCH_NORM_EPSILON)
    y: jax.Array = (x - params["mean"]) * scale + params["bias"]
    return y


def max_pool(x: jax.Array) -> jax.Array:
    padding = ((0, 0), (1, 1), (1, 1), (0, 0))
    y: jax.Array = lax.reduce_window(x, -float("inf"), lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    return y


def block(params: Params, x: jax.Array, stride: int) -> jax.Array:
    """Two convolutions, or the three of a bottleneck, whose second has the stride."""
    is_bottleneck = "third" in params
    y = jax.nn.relu(conv_norm(params["first"], x, 1 if is_bottleneck else stride))
    if is_bottleneck:
        y = jax.nn.relu(conv_norm(params["second"], y, stride))
    shortcut = conv_norm(params["shortcut"], x, stride) if "shortcut" in params else x
    return jax.nn.relu(conv_norm(params["third" if is_bottleneck else "second"], y) + shortcut)


def features(params: Params, images: jax.Array) -> list[jax.Array]:
    """The output of each stage."""
    x = max_pool(jax.nn.relu(conv_norm(params["stem"], images, stride=2)))
    outputs = []
    for depth, stage in enumerate(params["stages"]):
        for position, block_params in enumerate(stage):
            x = block(block_params, x, stride=2 if depth and not position else 1)
        outputs.append(x)
    return outputs


def logits(params: Params, images: jax.Array) -> jax.Array:
    return dense(params["head"], features(params, images)[-1].mean(axis=(1, 2)))


def load() -> Params:
    """The pretrained ResNet-18."""
    checkpoint = hub.load_checkpoint(hub.RESNET18)

    def load_conv_norm(conv: str, norm: str) -> Params:
        return {
            "kernel": checkpoint[f"{conv}.weight"].transpose(2, 3, 1, 0),
            "mean": checkpoint[f"{norm}.running_mean"],
            "variance": checkpoint[f"{norm}.running_var"],
            **load_norm(checkpoint, norm),
        }

    def load_block(name: str) -> Params:
        params = {
            "first": load_conv_norm(f"{name}.conv1", f"{name}.bn1"),
            "second": load_conv_norm(f"{name}.conv2", f"{name}.bn2"),
        }
        if f"{name}.downsample.0.weight" in checkpoint:
            params["shortcut"] = load_conv_norm(f"{name}.downsample.0", f"{name}.downsample.1")
        return params

    return to_device(
        {
            "stem": load_conv_norm("conv1", "bn1"),
            "stages": [[load_block(f"layer{stage}.{i}") for i in (0, 1)] for stage in (1, 2, 3, 4)],
            "head": load_dense(checkpoint, "fc"),
        }
    )
