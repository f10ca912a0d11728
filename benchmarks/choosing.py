"""Times `planner.compare` on the shapes of Llama 2 7B: python -m benchmarks.choosing"""

import time
from typing import Any

import jax
import jax.numpy as jnp

import planner
from benchmarks.models import smollm2
from examples.layers import Params, cross_entropy

BLOCKS, WIDTH, HIDDEN, HEADS, VOCABULARY = 32, 4096, 11008, 32, 32000
BATCH, LENGTH = 4, 1024
CONFIG = smollm2.Config(HEADS, HEADS, rope_theta=1e4, epsilon=1e-5)


def shapes() -> tuple[Params, Any, Any]:
    """The parameters, the tokens and the labels."""

    def weight(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    norm = {"scale": weight(WIDTH)}
    square, up = {"kernel": weight(WIDTH, WIDTH)}, {"kernel": weight(WIDTH, HIDDEN)}
    block = {
        "attention_norm": norm,
        "attention": dict.fromkeys(("query", "key", "value", "output"), square),
        "mlp_norm": norm,
        "mlp": {"gate": up, "up": up, "down": {"kernel": weight(HIDDEN, WIDTH)}},
    }
    params = {
        "embedding": weight(VOCABULARY, WIDTH),
        "blocks": [block] * BLOCKS,
        "norm": norm,
        "head": weight(WIDTH, VOCABULARY),
    }
    tokens = jax.ShapeDtypeStruct((BATCH, LENGTH), jnp.int32)
    return params, tokens, tokens


def loss_fn(params: Params, tokens: jax.Array, labels: jax.Array) -> jax.Array:
    x = params["embedding"][tokens]
    visible = jnp.tril(jnp.ones((LENGTH, LENGTH), bool))
    for block in params["blocks"]:
        x = smollm2.block(block, CONFIG, x, visible).astype(x.dtype)
    logits = smollm2.rms_norm(params["norm"], x, CONFIG.epsilon) @ params["head"]
    return cross_entropy(logits.astype(jnp.float32), labels).mean()


def main() -> None:
    start = time.perf_counter()
    print(planner.compare(loss_fn, *shapes()))
    print(f"This took {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
