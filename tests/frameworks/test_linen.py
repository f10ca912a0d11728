import jax
import jax.numpy as jnp
import optax
import pytest

import planner
from tests.frameworks.common import assert_same, by_path, normal

nn = pytest.importorskip("flax.linen")
pytestmark = pytest.mark.heavy

X = normal(8, 4)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return jnp.tanh(nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(4)(x)))


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.remat(Block, static_argnums=2)(name="block")(x, train)
        return nn.Dense(2, name="head")(nn.BatchNorm()(x, not train))


@pytest.fixture(scope="module")
def variables():
    return Net().init(jax.random.key(0), X, False)


def eval_loss(variables, x):
    return jnp.mean((Net().apply(variables, x, False) - 1) ** 2)


def train_loss(variables, x, state):
    y, new = Net().apply({**variables, "batch_stats": state}, x, True, mutable=["batch_stats"])
    return jnp.mean((y - 1) ** 2), new["batch_stats"]


@pytest.mark.parametrize("trainable", [None, "*", True, lambda path, leaf: True])
def test_batch_stats_never_get_a_gradient(variables, trainable):
    want = jax.grad(lambda params: eval_loss({**variables, "params": params}, X))(
        variables["params"]
    )
    grads = planner.grad(eval_loss, trainable=trainable)(variables, X)
    assert_same(grads, {"params": want})
    assert grads["batch_stats"]["BatchNorm_0"]["mean"] is None


def test_nested_and_frozen_variables_and_other_collections(variables):
    from flax.core import freeze

    params = {"net": freeze({**variables, "counts": {"seen": jnp.ones(())}}), "gain": jnp.ones(())}
    plan = planner.compile(lambda p, x: p["gain"] * eval_loss(p["net"], x), params, X)
    assert {path[:10] for path in by_path(plan.trainable(params))} == {"net/params", "gain"}
    with pytest.raises(planner.PlanError, match="a statistic"):
        planner.compile(eval_loss, variables, X, trainable="batch_stats")


def test_the_report_has_linens_names(variables):
    plan = planner.compile(eval_loss, variables, X, trainable="params/head")
    assert "Net/BatchNorm_0" in plan.report.skipped and plan.graph["Net/head"].role == "trainable"


def test_a_trainer_carries_the_statistics(variables):
    params, state = {"params": variables["params"]}, variables["batch_stats"]
    trainer = planner.Trainer(train_loss, params, optax.sgd(0.1), state=state)
    for _ in range(2):
        trainer.step(X)
        grads, state = jax.jit(jax.grad(train_loss, has_aux=True))(params, X, state)
        params = jax.tree.map(lambda w, g: w - 0.1 * g, params, grads)
    assert_same((trainer.params, trainer.state), (params, state))


@pytest.mark.parametrize("cast", [False, True])
@pytest.mark.parametrize(
    ("trainable", "layer"),
    [("!params/BatchNorm_0", "'BatchNorm_0'"), ("!params/block", "'block/BatchNorm_0'")],
)
def test_frozen_batch_norm_in_training_mode_is_refused(variables, trainable, layer, cast):
    def loss(variables, x, state):
        return train_loss(jax.tree.map(lambda w: w * 1 if cast else w, variables), x, state)

    options = {"trainable": trainable, "state": variables["batch_stats"]}
    with pytest.raises(planner.PlanError, match=f"{layer}.*use_running_average.*adapt_statistics"):
        planner.Trainer(loss, variables, optax.sgd(0.1), **options).step(X)


def test_frozen_batch_norm_is_found_in_a_jit_that_was_traced_before(variables):
    loss, state = jax.jit(train_loss), variables["batch_stats"]
    loss(variables, X, state=state)
    trainer = planner.Trainer(loss, variables, optax.sgd(1), trainable="!params/block", state=state)
    with pytest.raises(planner.PlanError, match=r"'block/BatchNorm_0'.*use_running_average"):
        trainer.step(X)


def test_frozen_batch_norm_adapts_on_request_and_a_plan_runs_it_as_given(variables):
    state, head = variables["batch_stats"], "params/head"
    want = train_loss(variables, X, state)
    step = planner.value_and_grad(train_loss, trainable=head, has_aux=True)
    assert_same(step(variables, X, state)[0], want)
    trainer = planner.Trainer(
        train_loss, variables, optax.sgd(0.1), trainable=head, state=state, adapt_statistics=True
    )
    assert_same((trainer.step(X), trainer.state), want)
    trainer = planner.Trainer(eval_loss, variables, optax.adamw(0.1), trainable=head)
    assert_same(trainer.step(X), eval_loss(variables, X))
    assert_same(trainer.params["batch_stats"], state, 0)
