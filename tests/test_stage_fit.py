"""`Trainer.fit` with a cache: the same training, each example's prefix once, and never stale."""

import errno
import io
import shutil
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import planner
from tests.helpers import assert_trees_close, normal, switches

pytestmark = pytest.mark.usefixtures("quick_compiles")

COUNT = 11
PARAMS = {"first": normal(0, 8, 8), "second": normal(1, 8, 8), "head": normal(2, 8, 3)}


def loss_fn(params, x, y):
    h = jnp.tanh(jax.nn.relu(x @ params["first"]) @ params["second"])
    return jnp.mean((h @ params["head"] - y) ** 2)


def data():
    return np.array(normal(3, COUNT, 8)), np.array(normal(4, COUNT, 3))


def make(loss=loss_fn, params=PARAMS, trainable="head", **options):
    return planner.Trainer(loss, params, optax.sgd(0.1, 0.9), trainable=trainable, **options)


def same_training(script, **options):
    """Runs `script(trainer, fit)` with and without a cache, and returns the former's trainer."""
    results = []
    for cache in (False, True):
        trainer = make(**options)

        def fit(data, trainer=trainer, cache=cache, **keywords):
            return trainer.fit(data, **{"batch_size": 4, "epochs": 2, "cache": cache, **keywords})

        results.append((script(trainer, fit), trainer.params, trainer.state))
    assert_trees_close(results[1], results[0])
    return trainer


@pytest.fixture
def computed():
    """The number of examples in each run of a prefix."""
    counts, prefix = [], planner.Staged.prefix

    def counting(self, params, *args):
        counts.append(len(args[0]))
        return prefix(self, params, *args)

    with mock.patch.object(planner.Staged, "prefix", counting):
        yield counts


@pytest.mark.parametrize("batch_size", [4, 5, 1, 32])
def test_each_example_is_computed_once_over_epochs_and_calls(batch_size, computed):
    trainer = same_training(lambda _, fit: [fit(data(), batch_size=batch_size) for _ in range(2)])
    assert sum(computed) == COUNT
    assert "11 examples take 352 B in memory" in str(trainer.plan)
    assert "run whole" not in trainer.plan.cache


def test_the_plan_and_the_step_still_take_the_losss_own_arguments():
    def script(trainer, fit):
        fit(data())
        last = [array[:3] for array in data()]
        return trainer.plan(trainer.params, *last), trainer.step(*last)

    assert same_training(script).plan.report.skipped == ["first", "second"]


def test_data_that_is_written_to_is_computed_again():
    def script(_, fit):
        x, y = (np.tile(array, (4, 1)) for array in data())
        fit((x, y))
        x[1, 0] += 1
        return fit((x, y))

    assert "Cached" in same_training(script).plan.cache


def test_state_that_the_loss_leaves_alone_is_cached_through_and_never_stale():
    def loss(params, x, state):
        features = jnp.tanh((x * state) @ params["first"] @ params["first"])
        return jnp.mean((features @ params["head"]) ** 2), state

    def doubling(params, x, state):
        return loss(params, x, state)[0], 2 * state

    x = np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)
    params = {"first": jnp.eye(16), "head": jnp.ones((16, 1))}
    losses = []
    for cache in False, True:
        trainer = planner.Trainer(
            loss, params, optax.sgd(0.01), trainable="head", state=jnp.ones(16)
        )
        trainer.fit((x,), batch_size=4, epochs=2, cache=cache)
        trainer.set_trainable("head", loss_fn=doubling)
        trainer.step(x)
        trainer.set_trainable("head", loss_fn=loss)
        losses.append(trainer.fit((x,), batch_size=4, epochs=2, cache=cache)["loss"])
    assert "Cached" in trainer.plan.cache
    np.testing.assert_allclose(*losses, rtol=1e-5)


def test_training_the_prefix_drops_the_cache():
    def script(trainer, fit):
        fit(data())
        trainer.set_trainable("first")
        assert "Nothing is cached" in trainer.plan.cache
        trainer.step(*data())
        trainer.set_trainable("head")
        return fit(data())

    assert "Cached" in same_training(script).plan.cache


def test_restoring_other_frozen_weights_drops_the_cache(tmp_path):
    other = make(trainable=["first", "head"])
    other.step(*data())
    other.set_trainable("head")
    other.save(tmp_path)

    def script(trainer, fit):
        fit(data())
        trainer.restore(tmp_path)
        return fit(data())

    assert "Cached" in same_training(script).plan.cache


def test_a_stopped_fit_resumes_bit_for_bit(tmp_path):
    whole, stopped, resumed = make(), make(), make()
    options = {"batch_size": 4, "epochs": 2}
    whole.fit(data(), **options)
    step = stopped.step

    def interrupted(*args):
        if stopped.step_count == 4:
            raise KeyboardInterrupt
        return step(*args)

    with mock.patch.object(stopped, "step", interrupted), pytest.raises(KeyboardInterrupt):
        stopped.fit(data(), **options)
    stopped.save(tmp_path)
    resumed.restore(tmp_path)
    assert len(resumed.fit(data(), **options)["loss"]) == 2
    np.testing.assert_array_equal(resumed.params["head"], whole.params["head"])


def test_state_and_keys_go_on_changing():
    def loss(params, x, y, state, key):
        h = jnp.tanh(x @ params["first"])
        mean = 0.9 * state + 0.1 * h.mean(0)
        h = (h - state) * jax.random.bernoulli(key, 0.8, h.shape)
        value = jnp.mean((h @ params["second"] @ params["head"] - y) ** 2)
        return value, (mean, {"root": jnp.sqrt(value)})

    options = {"state": jnp.zeros(8), "key": jax.random.key(0), "has_aux": True}
    trainer = same_training(lambda _, fit: fit(data()), loss=loss, **options)
    assert "up to 'first'" in trainer.plan.cache


def test_bfloat16_features_go_to_a_file_past_the_limit():
    def script(_, fit):
        return fit(tuple(array.astype(jnp.bfloat16) for array in data()), cache_memory=100)

    params = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), PARAMS)
    assert "176 B in a memory-mapped temporary file" in str(
        same_training(script, params=params).plan
    )


def test_a_full_disk_is_left_alone():
    with mock.patch("shutil.disk_usage", lambda _, f=shutil.disk_usage: f(".")._replace(free=10)):
        trainer = same_training(lambda _, fit: fit(data(), cache_memory=0))
    assert "the disk is too full" in trainer.plan.cache


def test_a_disk_that_fills_does_not_end_the_training(tmp_path):
    class Filling(io.FileIO):
        def write(self, data):
            if self.tell():
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    with mock.patch.object(tempfile, "TemporaryFile", lambda **_: Filling(tmp_path / "f", "w+")):
        trainer = same_training(lambda _, fit: fit(data(), cache_memory=0))
    assert "Nothing is cached" in trainer.plan.cache and "No space left" in trainer.plan.cache


def test_a_memory_budget_covers_both_halves():
    trainer = same_training(lambda _, fit: fit(data()), memory_budget="1MiB")
    assert "Cached" in trainer.plan.cache


def test_a_large_cache_waits_for_a_second_epoch(computed):
    trainer = make()
    with mock.patch("planner.training.cache._NEGLIGIBLE_BYTES", 0):
        trainer.fit(data())
        assert not computed and "one epoch" in trainer.plan.cache
        trainer.fit(data())
    assert computed == [COUNT]


def test_the_plan_says_why_nothing_is_cached(computed):
    trainer = make()
    trainer.fit([data()], epochs=2)
    assert "no identity" in str(trainer.plan)
    trainer.fit(data(), epochs=2, cache=False)
    assert "cache=False" in trainer.plan._repr_html_()
    with switches(disable="stage"):
        trainer.fit(data(), epochs=2)
    assert "PLANNER_DISABLE" in str(trainer.plan)
    trainer.set_trainable("first")
    trainer.fit(data(), epochs=2)
    assert "the trainable 'first'" in str(trainer.plan)
    assert not computed


def test_a_non_finite_example_is_reported_as_without_a_cache():
    x, y = data()
    x[5] = np.nan
    with pytest.raises(planner.NonFiniteError, match="'head'"):
        make().fit((x, y), batch_size=4, epochs=2)


def test_a_limit_must_be_a_size():
    with pytest.raises(planner.PlanError, match="cache_memory='lots' is not a size"):
        make().fit(data(), cache_memory="lots")
