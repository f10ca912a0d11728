"""SmolLM2-135M, a Llama-style decoder, with optional LoRA adapters beside its projections."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from examples import hub
from examples.layers import Params, at_least_float32, attention, split_heads, to_device


@dataclass(frozen=True)
class Config:
    heads: int
    key_value_heads: int
    rope_theta: float
    epsilon: float
    uses_cudnn: bool = False  # for attention, which then needs any padding to be on the right


def linear(params: Params, x: jax.Array) -> jax.Array:
    y: jax.Array = x @ params["kernel"]
    if "lora_a" in params:
        y += x @ params["lora_a"] @ params["lora_b"]
    return y


def rms_norm(params: Params, x: jax.Array, epsilon: float) -> jax.Array:
    wide = at_least_float32(x)
    mean_square = jnp.square(wide).mean(axis=-1, keepdims=True)
    y: jax.Array = (wide * jax.lax.rsqrt(mean_square + epsilon)).astype(x.dtype) * params["scale"]
    return y


def rotate(x: jax.Array, theta: float) -> jax.Array:
    """Rotary position embedding of a (batch, position, head, feature) array."""
    _, length, _, features = x.shape
    frequencies = theta ** (-jnp.arange(0, features, 2) / features)
    angles = jnp.arange(length)[:, None, None] * frequencies
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def project_heads(
    params: Params, config: Config, x: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    query = split_heads(linear(params["query"], x), config.heads)
    key = split_heads(linear(params["key"], x), config.key_value_heads)
    value = split_heads(linear(params["value"], x), config.key_value_heads)
    return rotate(query, config.rope_theta), rotate(key, config.rope_theta), value


def self_attention(params: Params, config: Config, x: jax.Array, visible: jax.Array) -> jax.Array:
    query, key, value = project_heads(params, config, x)
    if config.uses_cudnn and x.dtype == jnp.bfloat16:  # It has no float32 kernel.
        mixed = jax.nn.dot_product_attention(
            query, key, value, is_causal=True, implementation="cudnn"
        )
        return linear(params["output"], mixed.reshape(x.shape))
    group = config.heads // config.key_value_heads
    key, value = jnp.repeat(key, group, axis=2), jnp.repeat(value, group, axis=2)
    return linear(params["output"], attention(query, key, value, visible))


def mlp(params: Params, x: jax.Array) -> jax.Array:
    return linear(params["down"], jax.nn.silu(linear(params["gate"], x)) * linear(params["up"], x))


def block(params: Params, config: Config, x: jax.Array, visible: jax.Array) -> jax.Array:
    normed = rms_norm(params["attention_norm"], x, config.epsilon)
    x += self_attention(params["attention"], config, normed, visible)
    return x + mlp(params["mlp"], rms_norm(params["mlp_norm"], x, config.epsilon))


def visibility(mask: jax.Array) -> jax.Array:
    """Which keys each query sees: the real tokens up to itself."""
    length = mask.shape[1]
    return jnp.tril(jnp.ones((length, length), bool)) & mask[:, None, None, :]


def unembed(params: Params, config: Config, x: jax.Array) -> jax.Array:
    y: jax.Array = rms_norm(params["norm"], x, config.epsilon) @ params["embedding"].T
    return y


def logits(params: Params, config: Config, tokens: jax.Array, mask: jax.Array) -> jax.Array:
    x, visible = params["embedding"][tokens], visibility(mask)
    for block_params in params["blocks"]:
        x = block(block_params, config, x, visible)
    return unembed(params, config, x)


def load() -> tuple[Params, Config]:
    settings, checkpoint = hub.load_config(hub.SMOLLM2), hub.load_checkpoint(hub.SMOLLM2)

    def load_linear(name: str) -> Params:
        return {"kernel": checkpoint[f"{name}_proj.weight"].T}

    def load_block(name: str) -> Params:
        return {
            "attention_norm": {"scale": checkpoint[f"{name}.input_layernorm.weight"]},
            "attention": {
                part: load_linear(f"{name}.self_attn.{part[0]}")
                for part in ("query", "key", "value", "output")
            },
            "mlp_norm": {"scale": checkpoint[f"{name}.post_attention_layernorm.weight"]},
            "mlp": {part: load_linear(f"{name}.mlp.{part}") for part in ("gate", "up", "down")},
        }

    params = {
        "embedding": checkpoint["model.embed_tokens.weight"],
        "blocks": [load_block(f"model.layers.{i}") for i in range(settings["num_hidden_layers"])],
        "norm": {"scale": checkpoint["model.norm.weight"]},
    }
    config = Config(
        heads=settings["num_attention_heads"],
        key_value_heads=settings["num_key_value_heads"],
        rope_theta=float(settings["rope_theta"]),
        epsilon=settings["rms_norm_eps"],
    )
    return to_device(params), config
