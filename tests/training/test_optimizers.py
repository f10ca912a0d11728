import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import planner
from tests.training import toys
from tests.training.toys import assert_close, batch, make_trainer


def matrices(params):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


WORKING = {
    "masked decay": optax.adamw(0.1, weight_decay=0.5, mask=matrices),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "novograd": optax.novograd(0.1),
    "sm3": optax.sm3(0.1),
    "noise": optax.noisy_sgd(0.1, key=0),
    "multi steps": optax.MultiSteps(optax.adam(0.1), 2),
    "flatten": optax.flatten(optax.adam(0.1)),
    "prodigy": optax.contrib.prodigy(),
}


@pytest.mark.parametrize("name", WORKING)
def test_the_trainer_equals_optax_on_the_trainable_leaves(name):
    trainer = make_trainer(WORKING[name])
    for seed in range(4):
        trainer.step(*batch(seed))
    assert_close(trainer.params, toys.by_hand(WORKING[name], map(batch, range(4))))


@pytest.mark.parametrize("name", ["adafactor", "novograd"])
def test_a_late_leaf_starts_as_under_an_optimizer_of_its_own(name):
    trainer, optimizer = make_trainer(WORKING[name]), WORKING[name]
    trainer.step(*batch(0))
    before = trainer.params
    trainer.set_trainable(None)
    trainer.step(*batch(1))
    body, grads = before["body"], toys.gradient(before, *batch(1))["body"]
    updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(body), body)
    assert_close(trainer.params["body"], optax.apply_updates(body, updates))
    assert_close(trainer.params["head"], toys.by_hand(optimizer, map(batch, range(2)))["head"])


@pytest.mark.parametrize(
    ("optimizer", "name"),
    [
        (optax.lbfgs(), "lbfgs"),
        (optax.polyak_sgd(), "polyak"),
        (optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau()), "reduce_.*on_plateau"),
        (optax.lookahead(optax.sgd(0.1), 2, 0.5), "lookahead"),
        (optax.contrib.dpsgd(0.1, 1.0, 1.0, 0), "differentially_private_aggregate"),
        (optax.adam, "not 'adam'"),
    ],
)
def test_an_optimizer_that_needs_more_is_refused_by_name(optimizer, name):
    with pytest.raises(planner.PlanError, match=name):
        make_trainer(optimizer)


@pytest.mark.parametrize(
    ("name", "message"),
    [("multi steps", "MultiSteps"), ("flatten", "optax.flatten"), ("prodigy", "prodigy")],
)
def test_an_optimizer_that_cannot_follow_an_unfreeze_is_refused_and_can_go_on(name, message):
    trainer = make_trainer(WORKING[name])
    trainer.step(*batch(0))
    trainer.set_trainable(None)
    with pytest.raises(planner.PlanError, match=message):
        trainer.step(*batch(1))
    trainer.set_trainable("head")
    trainer.step(*batch(1))
    assert_close(trainer.params, toys.by_hand(WORKING[name], map(batch, range(2))))


def test_factored_state_cannot_follow_a_change_of_part():
    trainer = make_trainer(WORKING["adafactor"], {"body/w": np.s_[1:]})
    trainer.step(*batch())
    trainer.set_trainable("body/w")
    with pytest.raises(planner.PlanError, match=r"factored.*'body/w'"):
        trainer.step(*batch())


def test_an_exception_from_the_users_schedule_passes_through():
    def schedule(count):
        raise ValueError("mine")

    with pytest.raises(ValueError, match="mine"):
        make_trainer(optax.sgd(schedule))


def test_injected_numbers_can_be_set_without_compiling():
    optimizer = optax.inject_hyperparams(optax.sgd)(1.0)
    trainer = planner.Trainer(lambda w: w.sum(), jnp.zeros(2), optimizer)
    trainer.set_hyperparams(learning_rate=0.5)
    trainer.step()
    with toys.compilations() as compiled:
        trainer.set_hyperparams(learning_rate=0.25)
        trainer.step()
    assert (trainer.params.tolist(), compiled) == ([-0.75, -0.75], [])
    scheduled = make_trainer(optax.inject_hyperparams(optax.sgd)(lambda count: 0.1))
    with pytest.raises(planner.PlanError, match="no number named 'learning_rate'"):
        scheduled.set_hyperparams(learning_rate=0.1)
