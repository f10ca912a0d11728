"""The rows with random weights, as PyTorch functions of JAX's own arrays and paths."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.labels import IGNORED

Weights = dict[str, Tensor]
HEAD_SIZE = 64
PATCH = 16


def children(weights: Weights, name: str) -> list[str]:
    count = 0
    while any(path.startswith(f"{name}/{count}/") for path in weights):
        count += 1
    return [f"{name}/{index}" for index in range(count)]


def linear(weights: Weights, name: str, x: Tensor) -> Tensor:
    y = functional.linear(x, weights[f"{name}/kernel"].T, weights.get(f"{name}/bias"))
    if f"{name}/lora_a" in weights:
        y = y + x @ weights[f"{name}/lora_a"] @ weights[f"{name}/lora_b"]
    return y


def heads(weights: Weights, block: str, x: Tensor) -> list[Tensor]:
    parts = (linear(weights, f"{block}/attention/{k}", x) for k in ("query", "key", "value"))
    return [part.unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2) for part in parts]


def rotate(x: Tensor) -> Tensor:
    frequencies = 500_000.0 ** (-torch.arange(0, HEAD_SIZE, 2, device=x.device) / HEAD_SIZE)
    angles = torch.arange(x.shape[2], device=x.device)[:, None] * frequencies
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def llama(weights: Weights) -> Callable[..., Tensor]:
    """Padding is on the right, so fused causal attention needs no mask."""
    blocks = children(weights, "blocks")

    def norm(name: str, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], weights[f"{name}/scale"], 1e-5)

    def loss(tokens: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        x = weights["embedding"][tokens]
        for block in blocks:
            query, key, value = heads(weights, block, norm(f"{block}/attention_norm", x))
            mixed = functional.scaled_dot_product_attention(
                rotate(query), rotate(key), value, is_causal=True, enable_gqa=True
            )
            x = x + linear(weights, f"{block}/attention/output", mixed.transpose(1, 2).flatten(2))
            y = norm(f"{block}/mlp_norm", x)
            gate, up = (linear(weights, f"{block}/mlp/{name}", y) for name in ("gate", "up"))
            x = x + linear(weights, f"{block}/mlp/down", functional.silu(gate) * up)
        logits = (norm("norm", x) @ weights["embedding"].T).flatten(0, 1).float()
        return functional.cross_entropy(logits, labels.flatten(), ignore_index=IGNORED)

    return loss


def vit(weights: Weights) -> Callable[..., Tensor]:
    blocks = children(weights, "blocks")

    def norm(name: str, x: Tensor) -> Tensor:
        scale, bias = weights[f"{name}/scale"], weights[f"{name}/bias"]
        return functional.layer_norm(x, x.shape[-1:], scale, bias, 1e-6)

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        batch, side, _, channels = images.shape
        patches = images.reshape(batch, side // PATCH, PATCH, side // PATCH, PATCH, channels)
        x = linear(weights, "patch", patches.transpose(2, 3).flatten(3).flatten(1, 2))
        x = torch.cat([weights["class_token"].expand(batch, 1, -1), x], 1) + weights["position"]
        for block in blocks:
            query, key, value = heads(weights, block, norm(f"{block}/attention_norm", x))
            mixed = functional.scaled_dot_product_attention(query, key, value)
            x = x + linear(weights, f"{block}/attention/output", mixed.transpose(1, 2).flatten(2))
            y = linear(weights, f"{block}/mlp/up", norm(f"{block}/mlp_norm", x))
            x = x + linear(weights, f"{block}/mlp/down", functional.gelu(y))
        logits = linear(weights, "head", norm("norm", x)[:, 0])
        return functional.cross_entropy(logits.float(), labels)

    return loss


def conv_norm(weights: Weights, name: str, x: Tensor, stride: int = 1) -> Tensor:
    kernel = weights[f"{name}/kernel"].permute(3, 2, 0, 1)
    x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
    parts = (weights[f"{name}/{part}"] for part in ("mean", "variance", "scale", "bias"))
    mean, variance, scale, bias = parts
    return functional.batch_norm(x, mean, variance, scale, bias)


def resnet50(weights: Weights) -> Callable[..., Tensor]:
    stages = [children(weights, stage) for stage in children(weights, "stages")]
    layer = partial(conv_norm, weights)

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        x = functional.max_pool2d(layer("stem", images.permute(0, 3, 1, 2), 2).relu(), 3, 2, 1)
        for depth, stage in enumerate(stages):
            for position, block in enumerate(stage):
                stride = 2 if depth and not position else 1
                y = layer(f"{block}/second", layer(f"{block}/first", x).relu(), stride).relu()
                shortcut = x if position else layer(f"{block}/shortcut", x, stride)
                x = (layer(f"{block}/third", y) + shortcut).relu()
        return functional.cross_entropy(linear(weights, "head", x.mean((2, 3))).float(), labels)

    return loss


LOSSES = {
    "llama-cudnn": llama,
    "llama-plain": llama,
    "vit-top": vit,
    "resnet50-stage": resnet50,
    "resnet50-bias": resnet50,
}
