"""`narrow` computes only the slices that reach a result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import planner
from ir.graph import Phase
from tests.helpers import checked_plan, normal, ops, switches
from tests.models import WIDTH, matrices

pytestmark = pytest.mark.usefixtures("quick_compiles")

BATCH, TOKENS = 3, 7
TOKEN_BATCH = normal(5, BATCH, TOKENS, WIDTH)


def product_sizes(plan, phase=None):
    """The size of the largest array that each product touches."""
    products = ops(plan, "dot_general", phase=phase)
    return [max(value.size for value in (*op.inputs, *op.outputs)) for op in products]


def tokenwise(p, x):
    return jnp.tanh(jax.nn.standardize(x @ p["a"]) @ p["b"])


READS = {
    "first": (lambda h: h[:, 0], 1),
    "last": (lambda h: h[:, -1, :], 1),
    "range": (lambda h: h[:, 2:4], 2),
    "take": (lambda h: jnp.take(h, 0, axis=1), 1),
    "dynamic_slice": (lambda h: lax.dynamic_slice_in_dim(h, 3, 2, axis=1), 2),
    "split": (lambda h: jnp.split(h, [2], axis=1)[0], 2),
    "unstack": (lambda h: jnp.unstack(h, axis=1)[3], 1),
    "transposed": (lambda h: h.swapaxes(0, 1)[0], 1),
    "in jit": (jax.jit(lambda h: h[:, 0]), 1),
    "in vmap": (jax.vmap(lambda h: h[0]), 1),
    "in checkpoint": (jax.checkpoint(lambda h: jnp.sin(h)[:, 0]), 1),
    "flattened": (lambda h: h.reshape(BATCH, -1)[:, :WIDTH], 1),
    "after a concatenation": (lambda h: jnp.concatenate([h, h], 1)[:, TOKENS], 1),
}


@pytest.mark.parametrize(("read", "count"), READS.values(), ids=READS)
def test_only_the_tokens_that_are_read_are_computed_in_both_passes(read, count):
    plan = checked_plan(
        lambda p, x: jnp.sum(read(tokenwise(p, x)) ** 2), matrices("ab"), TOKEN_BATCH
    )
    assert set(product_sizes(plan)) == {max(BATCH * count * WIDTH, WIDTH * WIDTH)}


def test_attention_keeps_every_key_but_only_the_query_that_is_read():
    def loss(p, x):
        q, k, v = (x @ p[name] for name in "qkv")
        mixed = jax.nn.softmax(q @ k.swapaxes(1, 2)) @ v
        return jnp.sum(jnp.sin(mixed @ p["o"])[:, 0])

    plan = checked_plan(loss, matrices("qkvo"), TOKEN_BATCH)
    assert all(value.shape.count(TOKENS) < 2 for op in ops(plan) for value in op.outputs)


def test_a_soft_prompt_gets_input_gradients_for_its_own_rows_only():
    def loss(p, x):
        prompt = jnp.broadcast_to(p["prompt"], (BATCH, 2, WIDTH))
        return jnp.sum(tokenwise(p, jnp.concatenate([prompt, x], axis=1)))

    params = {**matrices("ab"), "prompt": normal(9, 2, WIDTH)}
    plan = checked_plan(loss, params, TOKEN_BATCH, trainable="prompt", expect=["prompt"])
    assert max(product_sizes(plan, Phase.BACKWARD)) <= BATCH * 2 * WIDTH


def test_aux_keeps_the_forward_pass_whole_but_not_the_backward():
    def loss(p, x):
        h = tokenwise(p, x)
        return jnp.sum(h[:, 0]), h

    plan = checked_plan(loss, matrices("ab"), TOKEN_BATCH, has_aux=True)
    assert set(product_sizes(plan, Phase.FORWARD)) == {TOKEN_BATCH.size}
    assert set(product_sizes(plan, Phase.BACKWARD)) == {WIDTH * WIDTH}


def test_only_a_parts_gradient_is_computed():
    def loss(p, x):
        return jnp.sum(jnp.sin(x @ p["a"]))

    plan = checked_plan(loss, matrices("a"), TOKEN_BATCH, trainable={"a": np.s_[:, 3:]})
    (product,) = ops(plan, "dot_general", phase=Phase.BACKWARD)
    assert product.outputs[0].size == WIDTH


@pytest.mark.parametrize(
    "mix",
    [
        lambda h: h - h.mean(1, keepdims=True),
        lambda h: jnp.sort(h, 1),
        lambda h: jnp.fft.fft(h, axis=1).real,
    ],
    ids=["mean", "sort", "unknown to the table"],
)
def test_nothing_is_cut_below_an_op_that_mixes_the_tokens(mix):
    plan = checked_plan(
        lambda p, x: jnp.sum(mix(tokenwise(p, x))[:, 0]), matrices("ab"), TOKEN_BATCH
    )
    assert set(product_sizes(plan)) == {TOKEN_BATCH.size}


def test_a_forward_nan_is_not_taken_for_a_zero():
    def loss(w, x):
        return jnp.sum(jnp.pad(w, (0, 1)) * x)

    assert np.isnan(planner.value_and_grad(loss)(jnp.ones(2), jnp.array([1, 2, np.nan]))[0])


def test_a_program_that_reads_everything_is_left_alone():
    def program():
        return planner.compile(
            lambda p, x: tokenwise(p, x).sum(), matrices("ab"), TOKEN_BATCH
        ).program

    with switches(disable="narrow"):
        without = program()
    assert program() == without
