"""A model written out as a `LayerGraph`."""

import jax
import jax.numpy as jnp
import pytest

import planner
from tests.helpers import checked_plan, with_gradient
from tests.models import batch, dense, dense_weights, mlp_loss, mlp_params, mlp_plan


def mean_square(h):
    return jnp.mean(h**2)


def chain(frozen=("low", "mid")):
    graph = planner.LayerGraph()
    h = graph.input("x")
    for name, weights in mlp_params().items():
        h = graph.layer(name, dense, h, weights=weights, frozen=name in frozen)
    graph.output(graph.layer("loss", mean_square, h))
    return graph


def leaves_of(*layers):
    return {f"{layer}/{leaf}" for layer in layers for leaf in "wb"}


def test_it_gives_the_plan_of_the_same_function():
    graph = chain()
    plan = checked_plan(graph, graph.params, batch(), expect=leaves_of("top"))
    assert graph(graph.params, batch()) == mlp_loss(mlp_params(), batch())
    assert (plan.report.skipped, plan.report.flops) == (["low", "mid"], mlp_plan().report.flops)
    assert list(plan.graph) == ["low", "mid", "top", "loss"]


def test_freezing_reaches_a_step_but_not_a_plan_already_made():
    graph = chain()
    step, plan = planner.grad(graph), planner.compile(graph, graph.params, batch())
    assert with_gradient(step(graph.params, batch())) == leaves_of("top")
    graph.unfreeze("low")
    assert with_gradient(step(graph.params, batch())) == leaves_of("low", "top")
    graph.freeze("top")
    assert with_gradient(step(graph.params, batch())) == leaves_of("low")
    assert with_gradient(plan(graph.params, batch())[1]) == leaves_of("top")


def test_trainable_overrides_the_frozen_flags():
    graph = chain()
    checked_plan(graph, graph.params, batch(), trainable="mid/b", expect=["mid/b"])


def test_any_dag_with_several_inputs_results_and_aux():
    graph = planner.LayerGraph()
    x, y = graph.input("x"), graph.input("y")
    joined = graph.layer("join", lambda pair, b: pair[0] * pair[1] + b, "halves", "right")
    left = graph.layer("left", dense, x, weights=dense_weights(0))
    graph.layer("halves", lambda h: (jnp.sin(h), h), left)
    right = graph.layer("right", dense, y, weights=dense_weights(1), frozen=True)
    same = graph.layer("same", lambda h: h, joined)
    graph.layer("unused", jnp.cos, left)
    graph.output(graph.layer("loss", mean_square, same), aux={"right": right})
    plan = checked_plan(
        graph, graph.params, batch(), -batch(), has_aux=True, expect=leaves_of("left")
    )
    assert set(plan.report.skipped) == {"right", "unused"}
    assert set(plan.graph.to_networkx().edges) == {
        *(("left", "halves"), ("left", "unused"), ("halves", "join"), ("right", "join")),
        *(("join", "same"), ("same", "loss")),
    }
    assert plan.why(right) == plan.why("right")


def test_layers_keep_their_names_whatever_is_inside_them():
    block = jax.jit(jax.named_scope("inner")(lambda w, h: jnp.einsum("bi,ij->bj", h, w["w"])))
    names = ["a/b", "a", "with space", "é*"]
    graph = planner.LayerGraph()
    h = graph.input("x")
    for k, name in enumerate(names):
        h = graph.layer(name, block, h, weights={"w": dense_weights(k)["w"]}, frozen=k < 2)
    graph.output(graph.layer("loss", mean_square, h))
    plan = planner.compile(graph, graph.params, batch())
    assert (list(plan.graph), plan.report.skipped) == ([*names, "loss"], names[:2])


def test_a_layer_that_computes_nothing_is_still_in_the_graph():
    graph = planner.LayerGraph()
    scale = graph.layer("scale", lambda: 2.0)
    weight = graph.layer("weight", lambda w: w, weights=3.0)
    graph.output(graph.layer("loss", lambda a, b: a * b, scale, weight))
    plan = checked_plan(graph, graph.params)
    assert (list(plan.graph), plan.report.skipped) == (["scale", "weight", "loss"], ["scale"])


def tied(share, frozen=(False, False)):
    graph, weights = planner.LayerGraph(), dense_weights(0)
    first = graph.layer("first", dense, graph.input("x"), weights=weights, frozen=frozen[0])
    middle = graph.layer("middle", dense, first, weights=dense_weights(1))
    shared = {"object": weights, "node": first, "name": "first"}[share]
    again = graph.layer("again", dense, middle, weights=shared, frozen=frozen[1])
    graph.output(graph.layer("loss", mean_square, again))
    return graph


@pytest.mark.parametrize("share", ["object", "node", "name"])
def test_shared_weights_stand_once_and_freeze_together(share):
    graph = tied(share)
    assert list(graph.params) == ["first", "middle"]
    plan = checked_plan(graph, graph.params, batch())
    assert plan.graph["again"].params == ("first/w", "first/b")
    graph.freeze("again")
    assert planner.compile(graph, graph.params, batch()).report.skipped == ["first"]


@pytest.mark.parametrize("share", ["node", "name"])
def test_a_layer_that_borrows_frozen_weights_is_frozen(share):
    graph = tied(share, frozen=(True, False))
    checked_plan(graph, graph.params, batch(), expect=leaves_of("middle"))


@pytest.mark.parametrize("frozen", [(True, False), (False, True)])
def test_weights_given_twice_and_frozen_once_are_refused(frozen):
    graph = tied("object", frozen)
    with pytest.raises(planner.PlanError, match="'first' and 'again' share their weights"):
        planner.compile(graph, graph.params, batch())


def test_equal_numbers_are_not_shared_weights():
    graph = planner.LayerGraph()
    h = graph.layer("a", jnp.multiply, graph.input("x"), weights=2.0)
    graph.output(graph.layer("b", jnp.multiply, h, weights=2.0))
    assert planner.grad(graph)(graph.params, 3.0) == {"a": 6, "b": 6}


MISTAKES = {
    "'low' is already in use": lambda g: g.layer("low", jnp.sin, "x"),
    "'x' is already in use": lambda g: g.input("x"),
    "'top' is already in use": lambda g: g.input("top"),
    "name must be a string": lambda g: g.layer(jnp.sin, "x"),
    "needs a function": lambda g: g.layer("new", "top"),
    "input of layer 'new' is a ArrayImpl": lambda g: g.layer("new", jnp.sin, batch()),
    "node of another graph": lambda g: g.layer("new", jnp.sin, planner.LayerGraph().input("x")),
    "layer that has none": lambda g: g.layer("new", dense, "top", weights="loss"),
    "no layer 'tpo'; did you mean 'top'": lambda g: g.freeze("tpo"),
    "no layer 'x'": lambda g: g.unfreeze("x"),
    "'new' reads 'midd'.*did you mean 'mid'": lambda g: g.layer("new", jnp.sin, "midd"),
    "'output' reads 'los'": lambda g: g.output("los"),
    "An output is a NoneType": lambda g: g.output(None),
    "cycle: a -> a": lambda g: g.layer("a", jnp.sin, "a"),
    "cycle: (a -> b -> a|b -> a -> b)": lambda g: g.layer("a", jnp.sin, g.layer("b", jnp.sin, "a")),
    "Nothing is trainable": lambda g: g.freeze("top"),
    "must be a scalar": lambda g: g.output("top"),
    r"inputs are \['x', 'y'\], but it was given 1": lambda g: g.input("y"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    graph = chain()
    with pytest.raises(planner.PlanError, match=message):
        MISTAKES[message](graph)
        planner.compile(graph, graph.params, batch())


def test_a_graph_needs_an_output():
    graph = planner.LayerGraph()
    graph.layer("w", jnp.sin, weights=1.0)
    with pytest.raises(planner.PlanError, match="no output"):
        planner.compile(graph, graph.params)


@pytest.mark.parametrize("params", [{"top": dense_weights(0)}, [dense_weights(0)], batch()])
def test_params_must_be_the_graphs(params):
    with pytest.raises(planner.PlanError, match=r"Pass graph\.params"):
        planner.compile(chain(), params, batch())
