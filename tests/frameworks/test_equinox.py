import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import planner
from tests.frameworks.common import assert_same, by_path, normal

eqx = pytest.importorskip("equinox")
pytestmark = pytest.mark.heavy

X, KEY = normal(8, 4), jax.random.key(0)


class Net(eqx.Module):
    """Written for one example, with a function, a float and a bool among its leaves."""

    body: eqx.nn.MLP
    drop: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __init__(self):
        self.body = eqx.nn.MLP(4, 4, 8, 1, jnp.tanh, key=KEY)
        self.drop, self.head = eqx.nn.Dropout(0.25), eqx.nn.Linear(4, 2, key=KEY)

    def __call__(self, x, key):
        return self.head(self.drop(self.body(x), key=key))


class Normed(eqx.Module):
    stem: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    head: eqx.nn.Linear

    def __init__(self, mode="batch"):
        self.stem, self.head = eqx.nn.Linear(4, 4, key=KEY), eqx.nn.Linear(4, 2, key=KEY)
        self.norm = eqx.nn.BatchNorm(4, "batch", momentum=0.5, mode=mode)

    def __call__(self, x, state):
        x, state = self.norm(self.stem(x), state)
        return self.head(jnp.tanh(x)), state


def loss_fn(model, x, key):
    return jnp.mean((jax.vmap(model)(x, jax.random.split(key, len(x))) - 1) ** 2)


def stateful_loss(model, x, state):
    y, state = jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)
    return jnp.mean((y - 1) ** 2), state


def only_head(model):
    return eqx.tree_at(lambda m: m.head, jax.tree.map(lambda _: False, model), True)


@eqx.filter_jit
def own_grads(loss, model, spec, *args, has_aux=False):
    trained, rest = eqx.partition(model, spec)
    step = eqx.filter_value_and_grad(lambda t: loss(eqx.combine(t, rest), *args), has_aux=has_aux)
    return step(trained)


def arrays(tree):
    return eqx.filter(tree, eqx.is_array)


def test_gradients_are_those_of_equinox_in_its_own_tree():
    model = Net()
    want = eqx.filter_value_and_grad(loss_fn)(model, X, KEY)
    step = planner.value_and_grad(loss_fn)
    plan = planner.compile(loss_fn, eqx.filter_eval_shape(Net), X, KEY)
    for function in plan, step, eqx.filter_jit(step):
        got = function(model, X, KEY)
        assert_same(got, want)
        assert jax.tree.structure(got) == jax.tree.structure(want)
    assert list(plan.graph) == ["body/layers/0", "body/layers/1", "head"]
    assert len(plan.check(model, X, KEY)) == 6


def test_filter_trees_functions_and_patterns():
    model = Net()
    full = jax.tree.map(lambda _: False, model)
    full = eqx.tree_at(lambda m: (m.head.weight, m.head.bias), full, (True, True))
    want = own_grads(loss_fn, model, full, X, KEY)
    for trainable in (
        full,
        only_head(model),
        lambda leaf: eqx.is_array(leaf) and len(leaf) == 2,
        "head",
    ):
        plan = planner.compile(loss_fn, model, X, KEY, trainable=trainable)
        assert_same(plan(model, X, KEY), want)
        assert plan.report.skipped == ["body/layers/0", "body/layers/1"]
    others = jax.tree.map(lambda flag: not flag, full)  # True at leaves that are no arrays, too
    assert len(jax.tree.leaves(planner.grad(loss_fn, trainable=others)(model, X, KEY))) == 4
    with pytest.raises(planner.PlanError, match="no filter for this model"):
        planner.compile(loss_fn, model, X, KEY, trainable=jax.tree.map(lambda _: True, model.body))


def test_a_changed_leaf_that_is_no_array_is_seen():
    model = Net()
    plan, step = planner.compile(loss_fn, model, X, KEY), planner.value_and_grad(loss_fn)
    step(model, X, KEY)
    relu = eqx.tree_at(lambda m: m.body.activation, model, jax.nn.relu)
    for other in eqx.nn.inference_mode(model), relu:
        want = own_grads(loss_fn, other, eqx.is_array, X, KEY)
        assert_same(plan(other, X, KEY), want)
        assert_same(step(other, X, KEY), want)


def test_a_loop_round_a_plan_and_a_trainer_agree_with_equinox(tmp_path):
    model = own = Net()
    rule, spec = optax.adam(0.1), only_head(model)
    plan = planner.compile(loss_fn, model, X, KEY, trainable=spec)
    trainer = planner.Trainer(loss_fn, model, rule, trainable=spec)
    state = own_state = rule.init(plan.trainable(model))
    for _ in range(2):
        updates, state = rule.update(plan(model, X, KEY)[1], state)
        model = planner.apply_updates(model, updates)
        updates, own_state = rule.update(own_grads(loss_fn, own, spec, X, KEY)[1], own_state)
        own = eqx.apply_updates(own, updates)
        trainer.step(X, KEY)
    for trained in model, trainer.params:
        assert_same(arrays(trained), arrays(own))
        assert trained.body.activation is jnp.tanh and trained.drop.p == 0.25
    plan.save(tmp_path, model)
    loaded, params = planner.load(tmp_path)
    assert_same(loaded(params, X, KEY), plan(model, X, KEY))


def test_a_model_as_an_argument():
    def distil(student, teacher, x):
        return jnp.mean((jax.vmap(student)(x) - jax.vmap(teacher)(x)) ** 2)

    student, teacher = eqx.nn.Linear(4, 4, key=KEY), Net().body
    want = eqx.filter_value_and_grad(distil)(student, teacher, X)
    assert_same(planner.value_and_grad(distil)(student, teacher, X), want)
    assert_same(planner.Trainer(distil, student, optax.sgd(1)).step(teacher, X), want[0])


def test_a_shared_weight_has_the_summed_gradient():
    pair = eqx.nn.Linear(4, 4, key=KEY), eqx.nn.Linear(4, 4, key=KEY)
    model = eqx.nn.Shared(pair, lambda pair: pair[1].weight, lambda pair: pair[0].weight)

    def loss(model, x):
        return jnp.sum(jax.vmap(eqx.nn.Sequential(model()))(x) ** 2)

    assert_same(planner.grad(loss)(model, X), eqx.filter_grad(loss)(model, X))


def test_a_stack_made_with_filter_vmap_trains_in_part():
    stack = eqx.filter_vmap(lambda key: eqx.nn.Linear(4, 4, key=key))(jax.random.split(KEY, 3))

    def loss(stack, x):
        return jax.lax.scan(lambda x, layer: (jax.vmap(layer)(x), None), x, stack)[0].sum()

    got = planner.grad(loss, trainable={"*": np.s_[2:]})(stack, X)
    assert_same(got.weight.value, eqx.filter_grad(loss)(stack, X).weight[2:])


@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_state(mode):
    model, state = eqx.nn.make_with_state(Normed)(mode)
    want = own_grads(stateful_loss, model, eqx.is_array, X, state, has_aux=True)
    assert_same(planner.value_and_grad(stateful_loss, has_aux=True)(model, X, state), want)
    trainer = planner.Trainer(stateful_loss, model, optax.sgd(0.1), state=state)
    trainer.step(X)
    assert_same(trainer.state, want[0][1])

    # The layer is now frozen, with statistics that are not the first ones.
    model, state = trainer.params, trainer.state
    trainer.set_trainable("head")
    trainer.backward(X)
    frozen = eqx.nn.inference_mode(model)
    want = own_grads(stateful_loss, frozen, only_head(model), X, state, has_aux=True)
    assert_same(trainer.grads, want[1])
    trainer.update()
    trainer.fit((X,), batch_size=4, epochs=2)
    assert_same(trainer.state, state, 0)
    assert "Frozen batch norm ('norm')" in str(trainer.plan) and "Cached:" in str(trainer.plan)
    assert trainer.params.norm.inference is False


def test_frozen_batch_norm_that_the_loss_puts_in_training_mode():
    def loss(model, x, state):
        return stateful_loss(eqx.nn.inference_mode(model, False), x, state)

    model, state = eqx.nn.make_with_state(Normed)()
    options = {"state": state, "trainable": "head"}
    with pytest.raises(planner.PlanError, match=r"'norm'.*inference=True.*adapt_statistics"):
        planner.Trainer(loss, model, optax.sgd(0.1), **options).step(X)
    trainer = planner.Trainer(loss, model, optax.sgd(0.1), adapt_statistics=True, **options)
    trainer.step(X)
    assert_same(trainer.state, stateful_loss(model, X, state)[1])


def test_state_among_the_params_never_trains():
    both = eqx.nn.make_with_state(Normed)()
    plan = planner.compile(lambda both, x: stateful_loss(both[0], x, both[1])[0], both, X)
    assert all(path.startswith("0/") for path in by_path(plan.trainable(both)))
