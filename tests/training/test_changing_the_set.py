import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import planner
from tests.training import toys
from tests.training.toys import assert_close, batch, bits, draw, make_trainer

RATE = optax.linear_schedule(0.1, 0.01, 8)
SETS = [["head"], ["head"], ["head", "body"], ["head", "body"], ["body"], ["head", "body"]]
MASKS = [{name: name in names for name in ("body", "head")} for names in SETS]
LABELS = {"body": {"w": "w", "b": "b"}, "head": {"w": "w", "b": "b"}}
CLIP = optax.clip_by_global_norm(0.5)


def run(trainer, selections):
    for step, selection in enumerate(selections):
        trainer.set_trainable(selection)
        trainer.step(*batch(step))
    return trainer.params


def label_by_path(params):
    return jax.tree.map_with_path(lambda path, _: path[0].key, params)


@pytest.mark.parametrize(
    "adam",
    [
        optax.adam(RATE),
        optax.inject_hyperparams(optax.adam)(RATE),
        optax.partition({"w": optax.adam(RATE), "b": optax.adam(RATE)}, LABELS),
        optax.partition({"body": optax.adam(RATE), "head": optax.adam(RATE)}, label_by_path),
        optax.apply_if_finite(optax.adam(RATE), 3),
    ],
    ids=["adam", "inject", "partition", "partition by path", "under a cond"],
)
def test_each_leaf_counts_its_own_steps_while_the_schedule_runs_on_and_the_clip_spans_all(adam):
    want = toys.adam_by_element(toys.loss_fn, toys.make_params(), MASKS, RATE, before=0.5)
    assert_close(run(make_trainer(optax.chain(CLIP, adam)), SETS), want)


def test_a_clip_after_adam_sees_each_leafs_true_update():
    optimizer = optax.chain(optax.scale_by_adam(), CLIP, optax.scale_by_learning_rate(RATE))
    want = toys.adam_by_element(toys.loss_fn, toys.make_params(), MASKS, RATE, after=0.5)
    assert_close(run(make_trainer(optimizer), SETS), want)


@pytest.mark.parametrize("is_bare", [False, True])
def test_rows_of_a_changing_part_keep_their_own_state_and_count(is_bare):
    stack = draw(0, 4, 3, 3)
    parts = [np.s_[3:], np.s_[3:], np.s_[1:], np.array([2, 0]), np.s_[3:], True]
    rows = [np.isin(np.arange(4), np.arange(4)[part])[:, None, None] for part in parts]
    params, path = (stack, "*") if is_bare else ({"stack": stack}, "stack")

    def loss(params, *args):
        return toys.stack_loss({"stack": params} if is_bare else params, *args)

    trainer = planner.Trainer(loss, params, optax.chain(CLIP, optax.adam(RATE)))
    want = toys.adam_by_element(loss, params, rows, RATE, before=0.5)
    assert_close(run(trainer, [{path: part} for part in parts]), want)
    assert [x.shape for x in jax.tree.leaves(trainer.opt_state) if x.ndim] == [stack.shape] * 2


def test_alternating_two_sets_plans_and_compiles_nothing():
    traces = []

    def loss(*args):
        traces.append(1)
        return toys.loss_fn(*args)

    trainer = planner.Trainer(loss, toys.make_params(), optax.adam(0.1), trainable="head")
    assert trainer.plan is None
    trainer.step(*batch())
    first = trainer.plan
    trainer.set_trainable("body")
    assert "has a gradient" in trainer.plan.why("body/w")
    trainer.step(*batch())
    with toys.compilations() as compiled:
        run(trainer, [["head/*"], "body", lambda path, _: "head" in path])
    assert (len(traces), compiled, trainer.plan) == (2, [], first)


def test_a_frozen_leaf_drops_its_pending_gradient_and_the_others_keep_theirs():
    params = toys.make_params()
    first, second = (toys.gradient(params, *batch(seed)) for seed in (0, 1))
    trainer = make_trainer(optax.sgd(1.0), "head")
    trainer.backward(*batch(0), weight=3)
    trainer.set_trainable(["head/w", "body/w"])
    nothing = {"w": None, "b": None}
    assert_close(trainer.grads, {"body": nothing, "head": nothing | {"w": first["head"]["w"]}})
    trainer.backward(*batch(1))
    assert_close(trainer.grads["head"]["w"], 0.75 * first["head"]["w"] + 0.25 * second["head"]["w"])
    assert_close(trainer.grads["body"]["w"], second["body"]["w"])
    trainer.update()
    assert bits(trainer.params["head"]["b"]) == bits(params["head"]["b"])


def test_pending_rows_follow_a_change_of_part():
    params = toys.make_params()
    first, second = (toys.gradient(params, *batch(seed))["body"]["w"] for seed in (0, 1))
    trainer = make_trainer(optax.sgd(1.0), {"body/w": np.s_[:2]})
    trainer.backward(*batch(0))
    trainer.set_trainable({"body/w": np.s_[1:]})
    assert_close(trainer.grads["body"]["w"], planner.Slice(first[1:2], np.s_[1:2]))
    trainer.backward(*batch(1))
    assert_close(trainer.grads["body"]["w"].value, np.stack([(first + second)[1] / 2, second[2]]))
    trainer.set_trainable({"body/w": np.s_[:1]})
    assert trainer.grads is None


def test_two_losses_train_one_copy_of_the_weights():
    def rival(params, x, y):
        return -toys.loss_fn(params, x, y)

    def copies():
        return sum(array.shape == (11, 13) for array in jax.live_arrays())

    def with_wide(loss):
        return lambda params, *args: loss(params, *args) + 0 * params["wide"].sum()

    phases = [(["head", "wide"], with_wide(toys.loss_fn), 1), ("body", with_wide(rival), -1)]
    params = toys.make_params() | {"wide": np.ones((11, 13), np.float32)}
    trainer = planner.Trainer(phases[0][1], params, optax.sgd(0.1))
    want = toys.make_params()
    for selection, loss, sign in phases * 2:
        trainer.set_trainable(selection, loss_fn=loss)
        trainer.step(*batch())
        assert copies() == 1
        name, grads = "head" if sign > 0 else "body", toys.gradient(want, *batch())
        want[name] = optax.tree.add_scale(want[name], -0.1 * sign, grads[name])
    assert_close({name: trainer.params[name] for name in want}, want)


def test_a_layer_graph_is_followed_as_it_freezes_and_thaws():
    params, graph = toys.make_params(), planner.LayerGraph()
    x, y = graph.input("x"), graph.input("y")
    hidden = graph.layer(
        "body", lambda p, x: jnp.tanh(x @ p["w"] + p["b"]), x, weights=params["body"], frozen=True
    )
    output = graph.layer("head", lambda p, x: x @ p["w"] + p["b"], hidden, weights=params["head"])
    graph.output(graph.layer("loss", lambda x, y: jnp.mean((x - y) ** 2), output, y))
    trainer, plans = planner.Trainer(graph, graph.params, optax.adam(RATE)), []
    for step, mask in enumerate(MASKS):
        for name, trains in mask.items():
            (graph.unfreeze if trains else graph.freeze)(name)
        trainer.step(*batch(step))
        plans.append(trainer.plan)
    assert_close(trainer.params, toys.adam_by_element(toys.loss_fn, params, MASKS, RATE))
    assert len(set(plans)) == 3
    graph.output(graph.layer("twice", lambda loss: 2 * loss, "loss"))
    assert_close(2 * toys.loss_fn(trainer.params, *batch()), trainer.step(*batch()))


@pytest.mark.parametrize("selection", ["haed", [], lambda path, leaf: False])
def test_a_bad_selection_changes_nothing(selection):
    trainer = make_trainer()
    trainer.backward(*batch())
    before = toys.everything(trainer)
    with pytest.raises(planner.PlanError, match=r"did you mean 'head'|Nothing is trainable"):
        trainer.set_trainable(selection)
    assert toys.everything(trainer) == before
