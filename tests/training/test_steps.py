import signal
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import planner
from tests.training import toys
from tests.training.toys import assert_close, batch, bits, everything, make_trainer


def test_a_step_is_one_program():
    trainer = make_trainer()
    trainer.step(*batch())
    with toys.compilations() as compiled:
        trainer.step(*batch(1))
        trainer.step(*jax.device_put(batch(2)))
        assert compiled == []
        trainer.step(*batch(size=2))
    assert len(compiled) == 1


def test_arrays_that_the_caller_holds_stay_valid():
    params = toys.make_params()
    params["head"]["b"] = params["body"]["b"] = jnp.ones(1)
    trainer = planner.Trainer(toys.loss_fn, params, optax.adam(0.1))
    held, copies = [params], [jax.tree.map(jnp.copy, params)]
    for selection in (None, "head", "body", None):
        trainer.set_trainable(selection)
        trainer.step(*batch())
        trainer.step(*batch())
        held.append((trainer.params, trainer.opt_state))
        copies.append(jax.tree.map(jnp.copy, held[-1]))
    trainer.backward(*batch())
    trainer.update()
    assert bits(held) == bits(copies)


def test_the_trainers_own_buffers_are_reused_and_frozen_ones_never_copied():
    def addresses(shape):
        return [x.unsafe_buffer_pointer() for x in jax.live_arrays() if x.shape == shape]

    params = {"frozen": jnp.ones((7, 17)), "trained": jnp.ones((17, 19))}
    trainer = planner.Trainer(
        lambda p: (p["frozen"] @ p["trained"]).sum(), params, optax.adam(0.1), trainable="trained"
    )
    trainer.step()
    before = sorted(addresses((17, 19)))
    trainer.step()
    assert len(before) == 4  # the caller's, the trainer's and two moments
    assert sorted(addresses((17, 19))) == before
    assert addresses((7, 17)) == [params["frozen"].unsafe_buffer_pointer()]


def stateful(params, x, y, *, state, key):
    noise = jax.random.uniform(key)
    state["mean"] = 0.5 * state["mean"] + x.mean(axis=0)
    state["calls"] += 1
    aux = {"noise": noise, "calls": state["calls"], "row": x[0], "weights": params["head"]["w"]}
    return toys.loss_fn(params, x, y) * (1 + noise), (state, aux)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_state_and_a_fresh_key_go_through_step_backward_and_fit(make_key):
    state = {"mean": np.zeros(3, np.int32), "calls": 0, "seed": jax.random.key(5)}
    options = {"has_aux": True, "state": state, "key": make_key(1)}
    trainer = planner.Trainer(stateful, toys.make_params(), optax.sgd(0.1), **options)
    loss, first = trainer.step(*batch(0))
    _, second = trainer.backward(*batch(1))
    trainer.backward(batch()[0] * np.nan, batch()[1], weight=0)
    trainer.update()
    history = trainer.fit([batch(2), batch(3)])
    noises = [first["noise"], second["noise"], *history["noise"]]
    assert noises == [jax.random.uniform(jax.random.fold_in(make_key(1), n)) for n in range(4)]
    assert_close(loss, toys.loss_fn(toys.make_params(), *batch(0)) * (1 + noises[0]))
    assert bits(first["weights"]) == bits(toys.make_params()["head"]["w"])
    assert (set(history), history["calls"].tolist()) == ({"loss", "noise", "calls"}, [3, 4])
    assert_close(trainer.state["mean"], sum(batch(n)[0].mean(0) / 2 ** (3 - n) for n in range(4)))
    assert state["calls"] == 0


def test_state_without_aux_returns_the_bare_loss():
    trainer = planner.Trainer(
        lambda w, state: (w * state, state + 1), 1.0, optax.sgd(1.0), state=jnp.array(2.0)
    )
    assert [trainer.step(), trainer.step(), trainer.params, trainer.state] == [2, -3, -4, 4]


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (lambda w, state: w, {"state": 0}, r"must return \(loss, new_state\)"),
        (lambda w, state: (w, state), {"state": 0, "has_aux": True}, r"\(new_state, aux\)"),
        (lambda w, state: (w, [state]), {"state": 0}, "same tree"),
        (lambda w, state: (w, jnp.ones(2)), {"state": 0}, "changes the shape"),
        (lambda w: w, {"key": jax.random.key(0)}, "no keyword 'key'"),
        (lambda w, key: w, {"key": 0}, "jax.random.key"),
        (lambda w, state: w, {"state": {"name": "text"}}, "state/name is a str"),
        (lambda w: w, {"mesh": "mesh"}, "jax.sharding.Mesh"),
        (lambda w: w, {"memory_budget": "lots"}, "not a size"),
    ],
)
def test_mistakes_are_explained(loss, options, message):
    with pytest.raises(planner.PlanError, match=message):
        planner.Trainer(loss, 1.0, optax.sgd(0.1), **options).step()


def test_arguments_must_be_arrays_with_values():
    trainer = make_trainer()
    trainer.step(*batch())
    before = everything(trainer)
    with pytest.raises(planner.PlanError, match="under jit"):
        jax.jit(trainer.step)(*batch())
    with pytest.raises(planner.PlanError, match="args/1 is a str"):
        trainer.step(batch()[0], "label")
    assert everything(trainer) == before


@pytest.mark.parametrize("method", ["step", "backward"])
@pytest.mark.parametrize(
    ("args", "message"),
    [((0.0, 0.0), r"step 3 .* gradient of 'b' is not"), ((1.0, np.inf), r"step 3 .* loss is inf")],
)
def test_what_is_not_finite_is_named_and_never_reaches_the_weights(method, args, message):
    def loss(params, scale, offset, state):
        return params["a"] + jnp.sqrt(params["b"] * scale) + offset, state + 1

    trainer = planner.Trainer(loss, {"a": 1.0, "b": 1.0}, optax.adam(0.1), state=0)
    trainer.fit([(1.0, 0.0)] * 2)
    before = everything(trainer)
    with pytest.raises(planner.NonFiniteError, match=message):
        getattr(trainer, method)(*args)
    assert everything(trainer) == before


@pytest.mark.parametrize("size", [8, 5000])
def test_the_largest_finite_gradients_pass_and_one_infinite_entry_does_not(size):
    @jax.custom_vjp
    def loss(w, gradient):
        return 0.0

    loss.defvjp(lambda w, gradient: (0.0, gradient), lambda gradient, _: (gradient, None))
    trainer = planner.Trainer(loss, jnp.zeros(size), optax.sign_sgd(1.0))
    gradient = np.full(size, np.finfo(np.float32).max)
    trainer.step(gradient)
    gradient[3] = -np.inf
    with pytest.raises(planner.NonFiniteError, match="step 2 "):
        trainer.step(gradient)
    assert trainer.params.tolist() == [-1] * size


def test_a_first_step_that_fails_leaves_the_state_at_its_start():
    trainer = make_trainer()
    before = everything(trainer)
    assert sum(leaf.size for leaf in jax.tree.leaves(trainer.opt_state)) == 2 * 10 + 1
    with pytest.raises(planner.NonFiniteError, match="step 1 "):
        trainer.step(batch()[0] * np.nan, batch()[1])
    assert everything(trainer) == before


def test_without_the_check_the_optimizer_decides_about_nans():
    trainer = make_trainer(optax.apply_if_finite(optax.sgd(0.1), 2), check_finite=False)
    assert np.isnan(trainer.step(batch()[0] * np.nan, batch()[1]))
    assert bits(trainer.params) == bits(toys.make_params())


def test_changing_shapes_are_explained_once():
    trainer = planner.Trainer(lambda w, x: w * x.sum(), 1.0, optax.sgd(0.1))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        counts = [(trainer.step(np.ones(size)), len(caught))[1] for size in range(1, 9)]
    assert counts == [0, 0, 0, 0, 0, 1, 1, 1]
    assert "pad batches" in str(caught[0].message)
    assert caught[0].filename == __file__


def test_no_prune_is_seen_in_mid_run_and_really_runs_the_frozen_backward_pass(monkeypatch):
    trainer = make_trainer(optax.adam(0.1))
    trainer.step(*batch(0))
    pruned = trainer.plan
    monkeypatch.setenv("PLANNER_NO_PRUNE", "1")
    trainer.step(*batch(1))
    unwanted = trainer._current.latest[0][0][-1]
    assert sorted(gradient.shape for gradient in unwanted) == [(3, 4), (4,), (5, 2), (5, 3)]
    assert trainer.plan.report.flops > pruned.report.flops
    trainer.backward(*batch(2))
    assert trainer.grads["body"] == {"w": None, "b": None}
    trainer.update()
    assert_close(trainer.params, toys.by_hand(optax.adam(0.1), map(batch, range(3))))


def test_a_large_closed_over_array_trains_rightly():
    table = toys.draw(0, 5000, 2)
    trainer = planner.Trainer(lambda w: (table * w).mean(), jnp.zeros(2), optax.sgd(2.0))
    trainer.step()
    trainer.backward()
    trainer.update()
    assert_close(trainer.params, -2 * table.mean(axis=0))


def test_a_callback_that_raises_leaves_the_trainer_whole():
    def check(x):
        if x < 0:
            raise ValueError("negative")
        return x

    trainer = planner.Trainer(
        lambda w, x: w * jax.pure_callback(check, x, x), jnp.array(0.0), optax.sgd(1.0)
    )
    trainer.step(jnp.float32(1))
    with pytest.raises(Exception, match="negative"):
        trainer.step(jnp.float32(-1))
    trainer.step(jnp.float32(2))
    assert (trainer.params, trainer.step_count) == (-3, 2)


@pytest.fixture
def interrupt_soon():
    """Raises KeyboardInterrupt from a signal, as Ctrl-C does, after some seconds."""
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield lambda seconds: signal.setitimer(signal.ITIMER_REAL, seconds)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)


def test_an_interrupt_at_any_moment_leaves_a_whole_number_of_steps(interrupt_soon):
    trainer = planner.Trainer(lambda w: w.sum(), jnp.zeros(64), optax.sgd(1.0, momentum=0.0))
    trainer.step()
    for attempt in range(200):
        with pytest.raises(KeyboardInterrupt):
            interrupt_soon(1e-4 + attempt * 1e-6)
            while True:
                trainer.step()
    assert trainer.params.tolist() == [-trainer.step_count] * 64


def test_importing_the_package_leaves_the_training_libraries_alone():
    code = "import planner, sys; print({'optax', 'safetensors', 'tqdm'} & {*sys.modules})"
    assert toys.run_python(code) == "set()\n"
