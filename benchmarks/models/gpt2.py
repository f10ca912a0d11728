"""DistilGPT2, with optional LoRA adapters merged into its projections."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from examples import hub
from examples.layers import Params, attention, layer_norm, load_norm, split_heads, to_device


@dataclass(frozen=True)
class Config:
    heads: int
    epsilon: float


def project(params: Params, x: jax.Array) -> jax.Array:
    kernel = params["kernel"]
    if "lora_a" in params:
        kernel = kernel + params["lora_a"] @ params["lora_b"]
    y: jax.Array = x @ kernel + params["bias"]
    return y


def self_attention(params: Params, config: Config, x: jax.Array) -> jax.Array:
    fused = jnp.split(project(params["qkv"], x), 3, axis=-1)
    query, key, value = (split_heads(part, config.heads) for part in fused)
    causal = jnp.tril(jnp.ones((x.shape[1], x.shape[1]), bool))
    return project(params["output"], attention(query, key, value, causal))


def mlp(params: Params, x: jax.Array) -> jax.Array:
    return project(params["down"], jax.nn.gelu(project(params["up"], x)))


def block(params: Params, config: Config, x: jax.Array) -> jax.Array:
    normed = layer_norm(params["attention_norm"], x, config.epsilon)
    x += self_attention(params["attention"], config, normed)
    return x + mlp(params["mlp"], layer_norm(params["mlp_norm"], x, config.epsilon))


def decode(params: Params, config: Config, embedded: jax.Array) -> jax.Array:
    """The final vector at each position, from the tokens' embeddings."""
    x = embedded + params["position"][: embedded.shape[1]]
    for block_params in params["blocks"]:
        x = block(block_params, config, x)
    return layer_norm(params["norm"], x, config.epsilon)


def logits(params: Params, config: Config, tokens: jax.Array) -> jax.Array:
    y: jax.Array = decode(params, config, params["embedding"][tokens]) @ params["embedding"].T
    return y


def load() -> tuple[Params, Config]:
    settings, checkpoint = hub.load_config(hub.DISTILGPT2), hub.load_checkpoint(hub.DISTILGPT2)

    def load_projection(name: str) -> Params:
        # GPT-2 stores its kernels as (inputs, outputs) already.
        return {"kernel": checkpoint[f"{name}.weight"], "bias": checkpoint[f"{name}.bias"]}

    def load_block(name: str) -> Params:
        return {
            "attention_norm": load_norm(checkpoint, f"{name}.ln_1"),
            "attention": {
                "qkv": load_projection(f"{name}.attn.c_attn"),
                "output": load_projection(f"{name}.attn.c_proj"),
            },
            "mlp_norm": load_norm(checkpoint, f"{name}.ln_2"),
            "mlp": {
                "up": load_projection(f"{name}.mlp.c_fc"),
                "down": load_projection(f"{name}.mlp.c_proj"),
            },
        }

    params = {
        "embedding": checkpoint["transformer.wte.weight"],
        "position": checkpoint["transformer.wpe.weight"],
        "blocks": [load_block(f"transformer.h.{i}") for i in range(settings["n_layer"])],
        "norm": load_norm(checkpoint, "transformer.ln_f"),
    }
    return to_device(params), Config(settings["n_head"], settings["layer_norm_epsilon"])
