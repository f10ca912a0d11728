"""Looking at a plan: its table, layers, totals, `why` and `check`."""

import functools
import re
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest
from jax import lax

import planner
from tests.helpers import forcing, normal
from tests.models import (
    BATCH,
    WIDTH,
    batch,
    dense,
    dense_weights,
    matrices,
    mlp_loss,
    mlp_params,
    mlp_plan,
)


def table_rows(plan):
    rows = (re.split(r"\s{2,}", line.strip()) for line in str(plan).splitlines())
    return {name: cells for name, *cells in rows}


def test_the_table_has_each_layers_role_and_totals_beside_the_unpruned():
    plan = mlp_plan("mid")
    rows = table_rows(plan)
    assert rows["layer"] == ["role", "forward", "backward", "kept"]
    assert [rows[name][0] for name in plan.graph] == ["skipped", "trainable", "frozen"]
    assert rows["low"][2:] == ["-", "-"]
    assert rows["mid"][3] == f"{plan.graph['mid'].kept_bytes} B" != "0 B"
    assert rows["unpruned"] == table_rows(mlp_plan("mid", prune=False))["total"] != rows["total"]


def test_a_notebook_gets_the_table_as_escaped_html():
    plan = planner.compile(jax.named_scope("<a&b>")(jnp.sin), 1.0)
    page = ElementTree.fromstring(f"<div>{plan._repr_html_()}</div>")
    assert [row[0].text for row in page.iter("tr")] == ["layer", "<a&b>", "total", "unpruned"]


def test_the_table_says_when_the_step_is_tiled():
    with forcing():
        assert "Runs in tiles" in str(planner.compile(mlp_loss, mlp_params(), batch(64)))
    assert "Runs in tiles" not in str(mlp_plan())


def test_the_graph_is_a_dag_of_layers_that_the_caller_may_change():
    plan = mlp_plan("mid")
    view = plan.graph.to_networkx()
    assert isinstance(view, nx.DiGraph)
    assert list(view.edges) == [("low", "mid"), ("mid", "top")]
    assert view.nodes["mid"]["role"] == "trainable"
    view.clear()
    assert len(plan.graph.to_networkx()) == 3
    assert "top [frozen] <- mid" in repr(plan.graph)


def test_scopes_name_layers():
    def loss(p, x):
        for name in ("a", "b"):
            with jax.named_scope("encoder"), jax.named_scope(f"block_{name}"):
                x = jax.jit(jnp.tanh)(jnp.einsum("bi,ij->bj", x, p[name]))
        with jax.named_scope("loss"):
            return x.sum()

    plan = planner.compile(loss, matrices("ab"), batch(), trainable="b")
    assert list(plan.graph) == ["encoder/block_a", "encoder/block_b", "loss"]
    assert plan.report.skipped == ["encoder/block_a"]
    assert "1 skipped, 1 trainable" in plan.why("encoder")


def test_a_layer_that_runs_twice_makes_no_cycle():
    def loss(p, x):
        return dense(p["a"], dense(p["b"], dense(p["a"], x))).sum()

    params = {"a": dense_weights(0), "b": dense_weights(1)}
    plan = planner.compile(loss, params, batch(), trainable="b")
    assert nx.is_directed_acyclic_graph(plan.graph.to_networkx())
    assert [layer.role for layer in plan.graph.values()] == ["skipped", "trainable", "frozen"]


def test_a_stacked_layer_that_trains_in_part_is_trainable():
    def loss(p, x):
        return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, p["stack"])[0].sum()

    params = {"stack": normal(0, 4, WIDTH, WIDTH)}
    plan = planner.compile(loss, params, batch(), trainable={"stack": np.s_[2:]})
    assert plan.graph["stack"].role == "trainable"


def test_roles_do_not_move_with_the_work_that_a_pass_moves():
    def loss(p, x):
        prompt = jnp.broadcast_to(p["prompt"], (BATCH, 2, WIDTH))
        return jnp.sum(jnp.tanh(jnp.concatenate([prompt, x[:, None]], 1) @ p["a"]) @ p["b"])

    params = {**matrices("ab"), "prompt": normal(9, 2, WIDTH)}
    plan = planner.compile(loss, params, batch(), trainable="prompt")
    assert [layer.role for layer in plan.graph.values()] == ["trainable", "frozen", "frozen"]


def test_the_program_shows_both_passes_by_layer():
    program = mlp_plan().program
    headings = re.findall(r"# (\w+): (\w+)", program)
    assert set(headings) == {*(("forward", name) for name in mlp_params()), ("backward", "top")}
    assert program.count("dot_general") == 4
    assert "%params/top/w" in program


def test_planning_is_deterministic():
    with forcing():
        assert mlp_plan("mid").program == mlp_plan("mid").program


def test_flops_count_products():
    size = 64
    params, x = mlp_params(size), batch(size, size)
    for trainable, products in (("top", 4), ("low", 6), (None, 8)):
        flops = planner.compile(mlp_loss, params, x, trainable=trainable).report.flops
        assert flops == pytest.approx(products * 2 * size**3, rel=0.06)


def test_flops_count_a_loop_by_its_trips_and_a_branch_at_most():
    def flops(middle):
        def loss(p, x):
            return jnp.sum(middle(x, p["a"]) * p["b"][0])

        return planner.compile(loss, matrices("ab"), batch(), trainable="b").report.flops

    def repeated(trips):
        return lambda x, w: lax.scan(lambda h, _: (h @ w, None), x, length=trips)[0]

    def branching(trips):
        return lambda x, w: lax.cond(x[0, 0] > 0, repeated(2), repeated(trips), x, w)

    product = 2 * BATCH * WIDTH * WIDTH
    assert flops(repeated(13)) - flops(repeated(3)) == 10 * product
    assert flops(branching(13)) - flops(branching(1)) == 11 * product


def test_temp_bytes_is_xlas_count_and_pruning_lowers_it():
    def loss(layers, x):
        return functools.reduce(lambda h, weights: dense(weights, h), layers, x).sum()

    args = loss, [dense_weights(k, 32) for k in range(8)], batch(256, 32)
    plan, unpruned = (planner.compile(*args, trainable="7", prune=on) for on in (True, False))
    assert plan.report.temp_bytes == plan.compiled.memory_analysis().temp_size_in_bytes
    assert 0 < plan.report.temp_bytes < unpruned.report.temp_bytes


@pytest.fixture(scope="module")
def varied_plan():
    def loss(p, x):
        side = lax.stop_gradient(jnp.tanh(x @ p["cut"]))
        return mlp_loss(p, x) * p["count"] * side.sum()

    params = {**mlp_params(), **matrices(["cut", "unused"]), "count": 3}
    with pytest.warns(planner.PlanWarning):
        return planner.compile(loss, params, batch(), trainable=["mid/w", "cut", "unused"])


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("low", "skipped.*nothing trainable is upstream"),
        ("mid", "has backward work.*trainable 'mid/w'"),
        ("top", "frozen.*no weight gradient.*back to the trainable 'mid'"),
        ("mid/w", "has a gradient"),
        ("mid/b", "no gradient: it is frozen"),
        ("count", "dtype int32"),
        ("unused", "unused, so it cannot reach the loss"),
        ("cut", "skipped.*no differentiable path.*stop_gradient"),
    ],
)
def test_why(varied_plan, name, reason):
    assert re.search(f"'{name}'.*{reason}", varied_plan.why(name))


@pytest.mark.parametrize(("name", "message"), [("mid/v", "did you mean 'mid/"), ([], "no param")])
def test_why_refuses_an_unknown_name(varied_plan, name, message):
    with pytest.raises(planner.PlanError, match=message):
        varied_plan.why(name)


def test_why_sums_up_a_subtree():
    params = {"net": mlp_params()}
    plan = planner.compile(lambda p, x: mlp_loss(p["net"], x), params, batch(), trainable="net/top")
    assert re.search("4 of the 6 parameters.*frozen.*2 of the 6", plan.why("net"))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("prune", [True, False])
def test_check_passes_and_gives_each_error(prune, dtype):
    params, x = jax.tree.map(lambda a: a.astype(dtype), (mlp_params(), batch(13)))
    with forcing():
        plan = planner.compile(mlp_loss, params, x, trainable="mid", prune=prune)
    errors = plan.check(params, x)
    assert set(errors) == {"mid/w", "mid/b"}
    assert max(errors.values()) < 16 * float(jnp.finfo(dtype).eps)


def drifting_plan(**later):
    """A plan of a loss that then changes, so that JAX disagrees with it."""
    now = {"a": 1.0, "b": 1.0, "shift": 0.0, "cut": lambda x: x}

    def loss(p):
        return now["a"] * p["a"] + now["cut"](now["b"] * p["b"]) + now["shift"]

    params = {"a": 0.0, "b": 0.0}
    plan = planner.compile(loss, params)
    now.update(later)
    return plan, params


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ({"a": 1.001, "b": 1.01}, "worst leaf is 'b'"),
        ({"a": 1.01}, "worst leaf is 'a'"),
        ({"a": np.inf}, "worst leaf is 'a'"),
        ({"cut": lax.stop_gradient}, "worst leaf is 'b'"),
        ({"shift": 1.0}, "loss is off by 1"),
    ],
)
def test_check_names_what_differs(later, message):
    plan, params = drifting_plan(**later)
    with pytest.raises(planner.GradientMismatchError, match=message):
        plan.check(params)


def test_check_sees_an_error_in_a_small_gradient_beside_a_large_one():
    now = {"small": 1e-4}
    params = {"a": 0.0, "b": 0.0}
    plan = planner.compile(lambda p: p["a"] + now["small"] * p["b"], params)
    now["small"] *= 1.1
    with pytest.raises(planner.GradientMismatchError, match="worst leaf is 'b'"):
        plan.check(params)


def test_check_accepts_a_gradient_that_is_only_rounding_noise():
    def loss(p, x):
        h = x @ p["w"] + p["b"]
        return jnp.sum(jnp.sin((h - h.mean(0)) / h.std(0))[1:])

    with forcing():
        plan = planner.compile(loss, dense_weights(0), batch(13))
    assert set(plan.check(dense_weights(0), batch(13))) == {"w", "b"}
