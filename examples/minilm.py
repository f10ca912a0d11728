"""all-MiniLM-L6-v2, a six-block BERT encoder, in plain JAX with its pretrained weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import tokenizers
from numpy.typing import NDArray

from examples import hub
from examples.layers import (
    Params,
    attention,
    dense,
    layer_norm,
    load_dense,
    load_norm,
    mlp,
    split_heads,
    to_device,
)


@dataclass(frozen=True)
class Config:
    width: int
    heads: int
    epsilon: float


def embed(params: Params, config: Config, tokens: jax.Array) -> jax.Array:
    positions = params["position"][: tokens.shape[1]]
    x = params["token"][tokens] + positions + params["segment"][0]
    return layer_norm(params["norm"], x, config.epsilon)


def self_attention(params: Params, config: Config, x: jax.Array, mask: jax.Array) -> jax.Array:
    query = split_heads(dense(params["query"], x), config.heads)
    key = split_heads(dense(params["key"], x), config.heads)
    value = split_heads(dense(params["value"], x), config.heads)
    return dense(params["output"], attention(query, key, value, mask[:, None, None, :]))


def block(params: Params, config: Config, x: jax.Array, mask: jax.Array) -> jax.Array:
    attended = self_attention(params["attention"], config, x, mask)
    x = layer_norm(params["attention_norm"], x + attended, config.epsilon)
    return layer_norm(params["mlp_norm"], x + mlp(params["mlp"], x), config.epsilon)


def encode(params: Params, config: Config, tokens: jax.Array, mask: jax.Array) -> jax.Array:
    """A vector for each token. `mask` is true at real tokens and false at padding."""
    x = embed(params["embeddings"], config, tokens)
    for block_params in params["blocks"]:
        x = block(block_params, config, x, mask)
    return x


def mean_pool(hidden: jax.Array, mask: jax.Array) -> jax.Array:
    return (hidden * mask[..., None]).sum(axis=1) / mask.sum(axis=1, keepdims=True)


def load() -> tuple[Params, Config]:
    """The pretrained weights and their configuration."""
    settings, checkpoint = hub.load_config(hub.MINILM), hub.load_checkpoint(hub.MINILM)

    def load_block(name: str) -> Params:
        return {
            "attention": {
                "query": load_dense(checkpoint, f"{name}.attention.self.query"),
                "key": load_dense(checkpoint, f"{name}.attention.self.key"),
                "value": load_dense(checkpoint, f"{name}.attention.self.value"),
                "output": load_dense(checkpoint, f"{name}.attention.output.dense"),
            },
            "attention_norm": load_norm(checkpoint, f"{name}.attention.output.LayerNorm"),
            "mlp": {
                "up": load_dense(checkpoint, f"{name}.intermediate.dense"),
                "down": load_dense(checkpoint, f"{name}.output.dense"),
            },
            "mlp_norm": load_norm(checkpoint, f"{name}.output.LayerNorm"),
        }

    params = {
        "embeddings": {
            "token": checkpoint["embeddings.word_embeddings.weight"],
            "position": checkpoint["embeddings.position_embeddings.weight"],
            "segment": checkpoint["embeddings.token_type_embeddings.weight"],
            "norm": load_norm(checkpoint, "embeddings.LayerNorm"),
        },
        "blocks": [load_block(f"encoder.layer.{i}") for i in range(settings["num_hidden_layers"])],
    }
    config = Config(
        width=settings["hidden_size"],
        heads=settings["num_attention_heads"],
        epsilon=settings["layer_norm_eps"],
    )
    return to_device(params), config


def load_tokenizer(length: int) -> Any:
    # Both interfaces are in use: transformers holds tokenizers below 1.0, which changed it.
    library: Any = tokenizers
    tokenizer = library.Tokenizer.from_file(str(hub.fetch(hub.MINILM, "tokenizer.json")))
    if hasattr(tokenizer, "compile"):
        tokenizer.truncation = library.Truncation(max_length=length)
        tokenizer.padding = library.Padding(length=length)
        return tokenizer.compile()
    tokenizer.enable_truncation(max_length=length)
    tokenizer.enable_padding(length=length)
    return tokenizer


def tokenize(texts: Sequence[str], length: int) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
    """Tokens and mask, each text cut or padded to `length`."""
    encodings = load_tokenizer(length).encode_batch(list(texts))
    tokens = np.array([encoding.ids for encoding in encodings], np.int32)
    mask = np.array([encoding.attention_mask for encoding in encodings], np.bool_)
    return tokens, mask
