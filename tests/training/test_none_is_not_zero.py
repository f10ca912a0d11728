import weakref
from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import planner
from tests.training import toys
from tests.training.toys import assert_close, batch, bits, draw, everything, make_trainer

DECAYING = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, momentum=0.9))


def shapes(tree):
    return sorted(leaf.shape for leaf in jax.tree.leaves(tree) if leaf.ndim)


def test_frozen_and_unreachable_leaves_have_no_gradient_no_state_and_keep_their_bits():
    params = toys.make_params() | {"spare": jnp.array([-0.0, 1, 2, 3, 4, 5, 6])}
    trainer = planner.Trainer(toys.loss_fn, params, DECAYING, trainable=["head", "spare"])
    with pytest.warns(planner.PlanWarning, match="'spare'"):
        trainer.backward(*batch(0))
    assert trainer.grads["spare"] is None
    assert trainer.grads["body"] == {"w": None, "b": None}
    trainer.update()
    trainer.step(*batch(1))
    assert shapes(trainer.opt_state) == [(2,), (4, 2)]
    assert trainer.params["spare"] is params["spare"]
    assert trainer.params["body"]["w"] is params["body"]["w"]
    assert_close(trainer.params["head"], toys.by_hand(DECAYING, map(batch, range(2)))["head"])


@pytest.mark.parametrize("part", [np.s_[1:], np.array([2, 0]), np.s_[:, ::2], np.s_[1]])
def test_a_part_has_state_of_its_shape_and_the_rest_keeps_its_bits(part):
    params = toys.make_params()
    trainer = make_trainer(DECAYING, {"body/w": part})
    trainer.step(*batch())
    before, after = np.array(params["body"]["w"]), np.array(trainer.params["body"]["w"])
    assert shapes(trainer.opt_state) == [before[part].shape]
    whole = before - 0.1 * (np.asarray(toys.gradient(params, *batch())["body"]["w"]) + 0.1 * before)
    assert_close(after[part], whole[part])
    after[part] = before[part]
    assert bits(after) == bits(before)


def test_zero_grad_frees_the_gradients_and_the_next_update_changes_nothing():
    trainer = make_trainer()
    assert trainer.grads is None
    trainer.step(*batch())
    before = everything(trainer)
    trainer.backward(*batch(1))
    gradient = weakref.ref(trainer.grads["head"]["w"])
    trainer.zero_grad()
    assert gradient() is None
    assert trainer.grads is None
    trainer.update()
    assert everything(trainer) == before


def test_zeroed_gradients_stay_none_where_they_were_and_make_a_real_step():
    trainer = make_trainer(DECAYING)
    trainer.zero_grad(set_to_none=False)
    assert trainer.grads is None
    trainer.backward(*batch())
    trainer.zero_grad(set_to_none=False)
    zeros = jax.tree.map(jnp.zeros_like, toys.make_params()["head"])
    assert bits(trainer.grads) == bits({"body": {"w": None, "b": None}, "head": zeros})
    trainer.update()
    assert (trainer.grads, trainer.step_count) == (None, 1)
    assert_close(trainer.params["head"]["w"], toys.make_params()["head"]["w"] * 0.99)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_resets_the_weights_of_the_mean(set_to_none):
    trainer = make_trainer()
    trainer.backward(*batch(0), weight=7)
    trainer.zero_grad(set_to_none=set_to_none)
    trainer.backward(*batch(1))
    assert_close(trainer.grads["head"], toys.gradient(toys.make_params(), *batch(1))["head"])


def test_global_norm_clipping_sees_trainable_gradients_only():
    trainer = make_trainer(optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(100.0)))
    trainer.step(*batch())
    moves = jax.tree.map(jnp.subtract, trainer.params, toys.make_params())
    assert optax.tree.norm(moves) == pytest.approx(1.0, rel=1e-5)


def test_uneven_micro_batches_equal_the_big_batch_and_weight_zero_adds_nothing():
    x, y = batch(size=8)
    trainer = make_trainer(DECAYING)
    assert np.isnan(trainer.backward(x[:1] * np.nan, y[:1], weight=0))
    assert trainer.grads is None
    trainer.backward(x[:1], y[:1], weight=1)
    first = trainer.grads
    trainer.backward(x[:1] * np.nan, y[:1], weight=0.0)
    trainer.backward(x[1:], y[1:], weight=jnp.array(7))
    assert_close(first["head"], toys.gradient(toys.make_params(), x[:1], y[:1])["head"])
    assert_close(trainer.grads["head"], toys.gradient(toys.make_params(), x, y)["head"])
    trainer.update()
    assert_close(trainer.params, toys.by_hand(DECAYING, [(x, y)]))


def test_step_includes_the_gradients_that_are_held():
    trainer = make_trainer(DECAYING)
    trainer.step(*batch(0))
    trainer.backward(*batch(1))
    trainer.step(*batch(2))
    both = jax.tree.map(lambda *halves: np.concatenate(halves), batch(1), batch(2))
    assert trainer.grads is None
    assert_close(trainer.params, toys.by_hand(DECAYING, [batch(0), both]))


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf, "1", None, np.ones(2)])
def test_a_weight_that_means_nothing_is_refused(weight):
    with pytest.raises(planner.PlanError, match="weight must be"):
        make_trainer().backward(*batch(), weight=weight)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("part", [True, np.s_[1:]])
def test_small_updates_to_low_precision_weights_add_up(dtype, part):
    def loss(params):
        assert params["w"].dtype == dtype
        return params["w"].astype(jnp.float32).sum()

    optimizer = optax.adam(2.0**-13)
    trainer = planner.Trainer(loss, {"w": jnp.ones(3, dtype)}, optimizer, trainable={"w": part})
    for _ in range(64):
        trainer.step()
        trainer.backward()
        trainer.update()
    want = np.array([1 - 2.0**-6 * (part is True), 1 - 2.0**-6, 1 - 2.0**-6], dtype)
    assert bits(trainer.params["w"]) == bits(want)
    assert [x.dtype for x in jax.tree.leaves(trainer.opt_state) if x.ndim] == [np.float32] * 3


def test_every_kind_of_leaf_and_container_comes_back_as_it_came():
    pair = namedtuple("Pair", "mu count")
    wide = np.full(3, 0.1)
    params = {
        0: pair(draw(0, 3), np.arange(3)),
        1: [None, (wide, wide.copy(), 0.1, 0.5)],
        2: jax.random.key(0),
    }

    def loss(p):
        _, (frozen, trained, scale, offset) = p[1]
        noise = jax.random.uniform(p[2]) * scale
        return (p[0].mu * p[0].count + frozen + trained).sum() + offset + noise

    selection = {"0/mu": True, "1/1/1": np.s_[:1], "1/1/3": True}
    trainer = planner.Trainer(loss, params, optax.sgd(0.25, momentum=0.0), trainable=selection)
    params[0].mu[:] = np.nan  # The trainer has its own copy.
    trainer.step()
    plan = trainer.plan
    trainer.step()
    result = trainer.params
    assert trainer.plan is plan
    assert jax.tree.structure(result) == jax.tree.structure(params)
    assert_close(result[0].mu, draw(0, 3) - 0.5 * np.arange(3))
    frozen, trained, scale, offset = result[1][1]
    assert bits((result[0].count, result[2], frozen, scale, trained[1:])) == bits(
        (np.arange(3), params[2], wide, 0.1, wide[1:])
    )
    assert_close((trained[0], offset), (-0.4, 0.0))


def test_a_complex_weight_descends():
    trainer = planner.Trainer(lambda z: jnp.abs(z) ** 2, jnp.array(1 + 2j), optax.sgd(0.25))
    trainer.step()
    assert_close(trainer.params, 0.5 + 1j)
