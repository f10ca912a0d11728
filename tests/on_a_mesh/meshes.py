"""Meshes of four CPU devices, and a small language model to put on them."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding

from planner.sharding.traffic import collectives
from planner.target import target_for
from tests.helpers import SmallMachine, normal

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
BATCH, LENGTH, WIDTH, WORDS = 32, 16, 8, 96


def make_mesh(kind=AUTO, **sizes):
    sizes = sizes or {"data": 4}
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=(kind,) * len(sizes))


def put(tree, mesh, *spec):
    return jax.device_put(tree, NamedSharding(mesh, jax.P(*spec)))


def context(mesh):
    """Explicit axes are meant to be used under `jax.set_mesh`."""
    return jax.set_mesh(mesh) if mesh.explicit_axes else contextlib.nullcontext()


def small_machine():
    def small(leaves):
        real = target_for(leaves)
        return SmallMachine(is_one_device=real.is_one_device, placement=real.placement)

    return mock.patch("planner.api.target_for", small)


def sent(compiled, *kinds):
    """The elements that the exchanges of these kinds give one device in a step."""
    return sum(each.elements * each.times for each in collectives(compiled) if each.kind in kinds)


def reduced(compiled):
    return sent(compiled, "all-reduce", "reduce-scatter")


def gathered(compiled):
    return sent(compiled, "all-gather", "all-to-all", "collective-permute")


def size_of(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def loops(program):
    """The kinds of loop that the planner has written."""
    return {op.name for op in program.graph.walk() if op.regions and not op.origin.layer}


def lm_params():
    names = ("query", "key", "value", "up", "down")
    block = {name: normal(k, WIDTH, WIDTH) for k, name in enumerate(names)}
    return {"words": 4 * normal(9, WORDS, WIDTH), "block": block, "unused": normal(8, WIDTH, 3)}


def lm_batch(size=BATCH, seed=0):
    """Each shard's examples are shorter than the next one's, so their loops differ in length."""
    rng = np.random.default_rng(seed)
    lengths = np.linspace(2, LENGTH, size).astype(int)[:, None]
    return rng.integers(WORDS, size=(size, LENGTH), dtype=np.int32), np.arange(LENGTH) < lengths


def lm_total(params, tokens, mask):
    """The summed loss of real tokens. Embedding and head are tied."""
    block, words = params["block"], params["words"]
    layout = jax.typeof(tokens).sharding if jax.typeof(tokens).sharding.mesh.explicit_axes else None
    x = words.at[tokens].get(out_sharding=layout)
    scores = jnp.einsum("bqd,bkd->bqk", x @ block["query"], x @ block["key"]) / 8
    x += jax.nn.softmax(jnp.where(mask[:, None], scores, -1e9)) @ (x @ block["value"])
    x += jnp.matmul(jnp.tanh(x @ block["up"]), block["down"], out_sharding=layout)
    log_probabilities = jax.nn.log_softmax(x @ words.T)
    return -((log_probabilities * jax.nn.one_hot(tokens, WORDS)).sum(-1) * mask).sum()


def lm_loss(params, tokens, mask):
    return lm_total(params, tokens, mask) / mask.sum()
