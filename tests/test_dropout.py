"""Random bits are JAX's own, however they are cut into tiles or lowered."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import planner
from tests.helpers import checked_plan, forcing, normal, ops
from tests.inspection import machine

pytestmark = pytest.mark.usefixtures("quick_compiles")


def dropped(w, x, key):
    hidden = jnp.tanh(x @ w)
    return jnp.where(jax.random.bernoulli(key, 0.8, hidden.shape), hidden, 0) @ w.T


def one_key(w, x, key):
    return jnp.sum(dropped(w, x, key) ** 2)


def a_key_for_each_example(w, x, key):
    keys = jax.random.split(key, len(x))
    return jnp.sum(jax.vmap(dropped, (None, 0, 0))(w, x, keys) ** 2)


def a_key_for_each_row(w, x, key):
    keys = jax.random.split(key, x.shape[:2])
    return jnp.sum(jax.vmap(jax.vmap(dropped, (None, 0, 0)), (None, 0, 0))(w, x, keys) ** 2)


LOSSES = [one_key, a_key_for_each_example, a_key_for_each_row]


@pytest.mark.parametrize("loss", LOSSES)
def test_each_tile_draws_only_its_own_bits(loss):
    with forcing():
        plan = checked_plan(loss, normal(0, 3, 16), normal(1, 4, 6, 3), jax.random.key(2))
    drawn = [op.outputs[0].size for op in ops(plan, "threefry2x32")]
    assert drawn and max(drawn) < 4 * 6 * 16


@pytest.mark.parametrize("loss", LOSSES)
def test_unrolled_rounds_give_the_same_gradient(loss):
    with machine(smallest_pinned_bytes=0):
        plan = checked_plan(loss, normal(0, 3, 16), normal(1, 4, 6, 3), jax.random.key(2))
    assert ops(plan, "threefry_rounds") and not ops(plan, "threefry2x32")


@pytest.mark.parametrize("dtype", [np.uint8, np.uint32])
def test_unrolled_rounds_give_the_same_bits_under_vmap(dtype):
    def loss(w, key):
        return w**2, jax.random.bits(key, (100, 100), dtype)

    keys = jax.random.split(jax.random.key(0), 2)
    plan = planner.compile(loss, 1.0, keys[0], has_aux=True)
    assert ops(plan, "threefry_rounds")
    (_, bits), _ = jax.vmap(plan, (None, 0))(1.0, keys)
    np.testing.assert_array_equal(bits, jax.vmap(loss, (None, 0))(1.0, keys)[1])


def test_a_gpu_keeps_its_own_lowering():
    with machine(platform="gpu", smallest_pinned_bytes=0):
        plan = planner.compile(one_key, normal(0, 3, 16), normal(1, 4, 6, 3), jax.random.key(2))
    assert ops(plan, "threefry2x32")
