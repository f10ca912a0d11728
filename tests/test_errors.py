"""Bad losses, bad calls and graphs of extreme size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import planner
from planner.trace import MAX_OPS
from tests.helpers import assert_trees_close
from tests.models import batch, mlp_loss, mlp_params, mlp_plan


@pytest.mark.parametrize(
    ("loss", "has_aux", "message"),
    [
        (lambda w: w, False, r"scalar.*shape \(3,\)"),
        (lambda w: w[:1], False, r"scalar.*shape \(1,\)"),
        (lambda w: (w.sum(), w), False, "has_aux=True"),
        (lambda w: {"loss": w.sum()}, False, "scalar, not a dict"),
        (lambda w: None, False, "scalar, not a NoneType"),
        (lambda w: w.argmax(), False, "int32"),
        (lambda w: w.sum() > 0, False, "bool"),
        (lambda w: w.sum() * 1j, False, "complex64"),
        (lambda w: jax.random.key(0), False, "floating-point"),
        (lambda w: w.sum(), True, r"must return \(loss, aux\)"),
        (lambda w: (w.sum(), w, w), True, r"must return \(loss, aux\)"),
        (lambda w: (w, w.sum()), True, "scalar"),
        (lambda w: (w.sum(), {"name": "text"}), True, "aux holds a str"),
        (lambda w: 1.0, False, "no gradient source"),
        (lambda w: lax.stop_gradient(w).sum(), False, "no gradient source"),
        ("loss", False, "must be a function"),
    ],
)
def test_a_bad_loss_is_refused(loss, has_aux, message):
    with pytest.raises(planner.PlanError, match=message):
        planner.compile(loss, jnp.ones(3), has_aux=has_aux)


@pytest.mark.parametrize("params", [{}, None, {"count": jnp.arange(3)}])
def test_params_with_nothing_to_train_are_refused(params):
    with pytest.raises(planner.PlanError, match="no gradient source"):
        planner.compile(lambda p, x: x.sum(), params, batch())


@pytest.mark.parametrize("prune", [True, False])
def test_a_selection_that_cannot_reach_the_loss_is_refused_each_time(prune):
    step = planner.grad(lambda p: p["a"] ** 2, trainable="b", prune=prune)
    for _ in range(2):
        with pytest.raises(planner.PlanError, match=r"no gradient source.*'b'"):
            step({"a": 1.0, "b": 2.0})


@pytest.mark.parametrize("leaf", ["text", jnp.tanh, 10**30, np.array(["a"])])
def test_a_leaf_that_is_no_array_is_named(leaf):
    def loss(p, *_):
        return p["w"] ** 2

    with pytest.raises(planner.PlanError, match="params/bad is a"):
        planner.compile(loss, {"w": 1.0, "bad": leaf})
    with pytest.raises(planner.PlanError, match="args/0 is a"):
        planner.grad(loss)({"w": 1.0}, leaf)
    with pytest.raises(planner.PlanError, match="args/0 is a"):
        planner.compile(loss, {"w": 1.0}, 1)({"w": 1.0}, leaf)


CALLS = {
    r"args/0 has shape \(3, 4\).*made for shape \(5, 4\)": lambda p, x: (p, x[:3]),
    "args/0 has.*dtype int32.*dtype float32": lambda p, x: (p, x.astype(int)),
    r"params/low/b has shape \(\)": lambda p, x: ({**p, "low": {**p["low"], "b": 0.0}}, x),
    "takes 1 arguments after params, but the call has 0": lambda p, x: (p,),
    "takes 1 arguments after params, but the call has 2": lambda p, x: (p, x, x),
    "lacks params/low/b, params/low/w": lambda p, x: ({**p, "low": None}, x),
    "adds params/extra": lambda p, x: ({**p, "extra": x}, x),
    "lacks args/0 and adds args/0/0": lambda p, x: (p, [x]),
    "tree differs": lambda p, x: ({**p, "empty": ()}, x),
}


@pytest.mark.parametrize("message", CALLS)
def test_a_call_that_differs_from_the_plan_is_refused(message):
    plan, good = mlp_plan(), (mlp_params(), batch())
    before = plan(*good)
    for call in (plan, plan.check, jax.jit(plan)):
        with pytest.raises(planner.PlanError, match=message):
            call(*CALLS[message](*good))
    assert_trees_close(plan(*good), before)


def test_trainable_refuses_another_tree():
    with pytest.raises(planner.PlanError, match="lacks params/low/b"):
        mlp_plan().trainable({"top": mlp_params()["top"]})


@pytest.mark.parametrize("kind", [ValueError, TypeError, OSError, NotImplementedError])
@pytest.mark.parametrize("place", ["loss", "predicate", "layer", "jvp rule", "vjp rule"])
def test_the_users_own_exception_passes_through_unchanged(place, kind):
    error = kind("mine")

    def fail(*_):
        raise error

    forward, backward = jax.custom_jvp(jnp.sin), jax.custom_vjp(jnp.sin)
    forward.defjvp(fail)
    backward.defvjp(lambda x: (jnp.sin(x), None), fail)
    graph = planner.LayerGraph()
    graph.output(graph.layer("w", fail, weights=1.0))
    step = {
        "loss": planner.grad(fail),
        "predicate": planner.grad(mlp_loss, trainable=fail),
        "layer": planner.grad(graph),
        "jvp rule": planner.grad(lambda p: forward(p["w"])),
        "vjp rule": planner.grad(lambda p: backward(p["w"])),
    }[place]
    with pytest.raises(kind) as caught:
        step({"w": 1.0})
    assert caught.value is error


def test_every_exported_error_is_a_plan_error():
    exported = [x for x in vars(planner).values() if isinstance(x, type)]
    errors = [x for x in exported if issubclass(x, Exception) and not issubclass(x, Warning)]
    assert len(errors) > 1
    assert all(issubclass(error, planner.PlanError) for error in errors)


def test_a_chain_of_ten_thousand_layers_plans():
    graph, weight = planner.LayerGraph(), jax.ShapeDtypeStruct((2,), jnp.float32)
    h = graph.input("x")
    for k in range(10_000):
        h = graph.layer(
            f"layer{k}", lambda w, h: lax.mul(w[0], h), h, weights=[weight], frozen=k != 9
        )
    graph.output(graph.layer("loss", jnp.sum, h))
    plan = planner.compile(graph, graph.params, weight)
    assert plan.report.skipped == [f"layer{k}" for k in range(9)]
    assert plan.graph.to_networkx().number_of_edges() == 10_000
    assert "'layer9'" in plan.why("layer9999")
    assert plan.program.count("= mul") >= 19_990


def test_nested_calls_that_would_inline_past_the_limit_are_refused():
    function = jnp.sin
    for _ in range(40):
        function = jax.jit(lambda x, inner=function: inner(inner(x)))
    with pytest.raises(planner.PlanError, match=f"more than {MAX_OPS:,} operations.*lax.scan"):
        planner.compile(function, 1.0)


def test_tracing_stops_at_the_limit(monkeypatch):
    monkeypatch.setattr("planner.trace.MAX_OPS", 50)
    steps = []

    def loss(w):
        for step in range(1000):
            steps.append(step)
            w = lax.sin(w)
        return w

    with pytest.raises(planner.PlanError, match="more than 50 operations"):
        planner.compile(loss, 1.0)
    assert len(steps) == 51


def test_a_long_scan_counts_its_body_once():
    def loss(w):
        return lax.scan(lambda h, _: (jnp.sin(h * w), None), w, length=10 * MAX_OPS)[0]

    assert planner.compile(loss, 1.0).report.flops > 20 * MAX_OPS
