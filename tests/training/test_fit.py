import io
import signal
import sys
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import planner
from tests.training import toys
from tests.training.toys import assert_close, batch, everything, make_trainer

NUMBERS = np.arange(7, dtype=np.float32)


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """A shell starts its background jobs with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def recording(**options):
    """Its history tells which examples each batch had, as the bits of a number."""

    def loss(w, x, **_):
        return w * x.sum(), {"members": (2**x).sum(), "size": len(x), "loss": 1.0}

    return planner.Trainer(loss, jnp.array(0.0), optax.sgd(1.0), has_aux=True, **options)


def test_each_epoch_has_every_example_once_the_last_short_batch_too():
    trainer = recording()
    history = trainer.fit((NUMBERS,), batch_size=3, epochs=2)
    assert set(history) == {"loss", "members", "size", "aux/loss"}
    assert history["size"].tolist() == [3, 3, 1, 3, 3, 1]
    first, second = history["members"].reshape(2, 3)
    assert first.sum() == second.sum() == 127
    assert first.tolist() != second.tolist()
    assert trainer.params == -42


def test_the_order_depends_on_the_seed_alone():
    def order(trainer, **options):
        return trainer.fit((NUMBERS,), batch_size=1, **options)["members"].tolist()

    trainer = recording()
    two_epochs = order(recording(key=jnp.array([1, 2], jnp.uint32)), epochs=2, cache=False)
    assert order(trainer) + order(trainer) == two_epochs
    assert order(trainer, seed=1) != two_epochs[:7]
    assert order(trainer) == order(trainer, resume=False) == two_epochs[:7]


@pytest.mark.parametrize("container", [list, tuple, iter])
def test_an_iterable_of_batches_trains_in_its_own_order(container):
    batches, trainer = [batch(0), batch(1)], make_trainer(optax.adam(0.1))
    history = trainer.fit(container(batches))
    assert history["loss"].shape == (2,)
    assert_close(history["loss"][0], toys.loss_fn(toys.make_params(), *batches[0]))
    assert_close(trainer.params, toys.by_hand(optax.adam(0.1), batches))


def test_a_dict_is_one_argument():
    trainer = planner.Trainer(lambda w, data: w * data["x"].sum(), 0.0, optax.sgd(1.0))
    trainer.fit({"x": NUMBERS})
    trainer.fit([{"x": NUMBERS}], epochs=2)
    assert trainer.params == -63


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((NUMBERS, NUMBERS[1:]), {}, r"data/1 has shape \(6,\)"),
        ((NUMBERS[:0],), {}, "at least one"),
        ([], {}, "no batches"),
        (None, {}, "NoneType"),
        (iter([NUMBERS]), {"epochs": 2}, "used up"),
        ((NUMBERS,), {"batch_size": 0}, "batch_size"),
        ((NUMBERS,), {"epochs": 1.5}, "epochs"),
    ],
)
def test_data_that_cannot_train_is_refused(data, options, message):
    with pytest.raises(planner.PlanError, match=message):
        recording().fit(data, **options)


def interrupt_at(trainer, step_count):
    """Has Ctrl-C arrive while `fit` is in the step that brings it to this count."""
    step = trainer.step

    def interrupted(*args):
        if trainer.step_count + 1 == step_count:
            signal.raise_signal(signal.SIGINT)
        return step(*args)

    trainer.step = interrupted


@pytest.mark.parametrize(
    ("data", "stop"), [(batch(size=6), 4), (batch(size=6), 6), ([batch(n) for n in range(3)], 2)]
)
def test_an_interrupted_fit_goes_on_in_mid_epoch_here_or_from_a_checkpoint(data, stop, tmp_path):
    whole, stopped, restored = make_trainer(), make_trainer(), make_trainer()
    losses = whole.fit(data, batch_size=2, epochs=2)["loss"].tolist()
    interrupt_at(stopped, stop)
    with pytest.raises(KeyboardInterrupt):
        stopped.fit(data, batch_size=2, epochs=2)
    assert stopped.history["loss"].tolist() == losses[:stop]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    stopped.save(tmp_path)
    restored.restore(tmp_path)
    for trainer in (stopped, restored):
        assert trainer.fit(data, batch_size=2, epochs=2)["loss"].tolist() == losses[stop:]
        assert everything(trainer) == everything(whole)


def test_other_data_starts_from_its_beginning_after_an_interrupt():
    trainer = recording()
    interrupt_at(trainer, 2)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit((NUMBERS,), batch_size=1)
    assert trainer.fit((NUMBERS + 1,), batch_size=1)["members"].sum() == 254


def test_fit_stops_at_a_nan_with_the_step_and_the_leaf():
    trainer = make_trainer(optax.adam(0.1))
    with pytest.raises(planner.PlanError, match=r"step 2 .*'head/w'"):
        trainer.fit([batch(0), (batch()[0] * np.nan, batch()[1]), batch(1)])
    assert_close(trainer.params, toys.by_hand(optax.adam(0.1), [batch(0)]))


@pytest.mark.parametrize("place", ["terminal", "notebook", "log"])
def test_the_progress_bar_shows_in_terminals_and_notebooks_only(place, monkeypatch):
    import tqdm.auto  # noqa: F401 (It must not meet the mock shell.)

    screen = io.StringIO()
    screen.isatty = lambda: place == "terminal"
    shell = SimpleNamespace(kernel=object()) if place == "notebook" else None
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    recording().fit((NUMBERS,), batch_size=7, epochs=3)
    text = screen.getvalue()
    assert text == "" if place == "log" else ("3/3" in text and "loss=" in text)
