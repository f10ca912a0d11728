"""`PLANNER_NO_PRUNE`, `PLANNER_DISABLE` and `PLANNER_DUMP`."""

import jax
import jax.numpy as jnp
import pytest

import planner
from ir.graph import Phase
from planner.switches import PASS_NAMES
from tests.helpers import assert_trees_close, fired_passes, forcing, ops, switches
from tests.models import batch, matrices, mlp_loss, mlp_params, mlp_plan


def is_pruned(plan):
    return not ops(plan, phase=Phase.BACKWARD, layer="low")


@pytest.mark.parametrize("value", ["1", "true", "TRUE", " True "])
def test_no_prune_on(value):
    with switches(no_prune=value):
        assert not is_pruned(mlp_plan())
        assert is_pruned(mlp_plan(prune=True))


@pytest.mark.parametrize("value", ["", "0", "false", "False", "FALSE"])
def test_every_switch_off(value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    usual = mlp_plan().program
    with switches(no_prune=value, disable=value, dump=value):
        assert mlp_plan().program == usual
        assert not is_pruned(mlp_plan(prune=False))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"no_prune": "maybe"}, "PLANNER_NO_PRUNE='maybe' means nothing"),
        ({"no_prune": "2"}, "PLANNER_NO_PRUNE='2' means nothing"),
        ({"disable": "tile,narow"}, "PLANNER_DISABLE names 'narow'.*did you mean 'narrow'"),
        ({"disable": "1"}, "PLANNER_DISABLE names '1'"),
        ({"dump": __file__}, "PLANNER_DUMP must name a folder"),
    ],
)
def test_a_value_that_means_nothing_is_refused(values, message):
    with switches(**values), pytest.raises(planner.PlanError, match=message):
        mlp_plan()


def test_without_pruning_the_caller_gets_the_same_but_xla_does_all_the_work():
    pruned, unpruned, everything = mlp_plan(), mlp_plan(prune=False), mlp_plan(None)
    assert_trees_close(unpruned(mlp_params(), batch()), pruned(mlp_params(), batch()))
    assert unpruned.report.skipped == []
    assert unpruned.report.flops > everything.report.flops > pruned.report.flops
    flops = [plan.compiled.cost_analysis()["flops"] for plan in (unpruned, everything, pruned)]
    assert flops[0] >= flops[1] > flops[2]
    assert "pruning is off" in unpruned.why("low")
    assert "Pruning is off" in str(unpruned)


@pytest.mark.parametrize("prune", [True, False])
def test_a_frozen_layers_rule_runs_only_without_pruning(prune):
    runs = []
    probe = jax.custom_vjp(lambda x: x)
    probe.defvjp(lambda x: (x, None), lambda _, g: jax.debug.callback(runs.append, g) or (g,))
    step = planner.grad(
        lambda p, x: jnp.sum(probe(x @ p["a"]) @ p["b"]), trainable="b", prune=prune
    )
    assert jax.block_until_ready(step(matrices("ab"), batch()))["a"] is None
    jax.effects_barrier()
    assert len(runs) == (not prune)


def test_without_pruning_no_other_pass_runs():
    with forcing(), fired_passes() as fired:
        planner.compile(mlp_loss, mlp_params(), batch(64), prune=False)
    assert fired and fired.isdisjoint(set(PASS_NAMES) - {"prune"})


def passes_that_fire(disable):
    with forcing(), switches(disable=disable), fired_passes() as fired:
        planner.compile(lambda p, x: jnp.sum(jnp.sin(x @ p["a"])[:, 0]), matrices("a"), batch(64))
    return fired & {"narrow", "tile"}


@pytest.mark.parametrize(
    ("disable", "left"),
    [
        ("", {"narrow", "tile"}),
        ("tile", {"narrow"}),
        ("NARROW", {"tile"}),
        ("tile, narrow,", set()),
    ],
)
def test_disable_leaves_out_the_named_passes(disable, left):
    assert passes_that_fire(disable) == left


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("name", PASS_NAMES)
def test_any_pass_can_be_left_out(name):
    with forcing(), switches(disable=name):
        plan = mlp_plan()
    assert_trees_close(plan(mlp_params(), batch()), mlp_plan()(mlp_params(), batch()))
    assert is_pruned(plan) == (name != "prune")


def test_dump_writes_the_program_after_each_pass_and_keeps_earlier_plans(tmp_path):
    folder = tmp_path / "new" / "folder"
    with switches(dump=folder):
        plan = mlp_plan()
        files = sorted(folder.iterdir())
        assert "unpruned" in str(plan) and sorted(folder.iterdir()) == files
        mlp_plan("mid")
    always_run = set(PASS_NAMES) - {"stage", "shard"}  # these need epochs, and a mesh
    assert all(any(name in file.name for file in files) for name in always_run)
    assert "backward" not in files[0].read_text()
    assert files[-1].read_text().strip() == plan.program
    assert len(list(folder.iterdir())) == 2 * len(files)


def test_a_cached_plan_is_not_reused_across_a_change(tmp_path):
    step, args = planner.value_and_grad(mlp_loss, trainable="top"), (mlp_params(), batch())
    first = step.plan(*args)
    for values in ({"no_prune": 1}, {"disable": "tile"}, {"dump": tmp_path}):
        with switches(**values):
            assert step.plan(*args) is not first
            assert is_pruned(step.plan(*args)) != ("no_prune" in values)
    assert list(tmp_path.iterdir())
    assert step.plan(*args) is first


def test_switches_are_read_when_the_plan_is_made():
    plan = mlp_plan()
    with switches(no_prune="nonsense"):
        assert plan(mlp_params(), batch())[1]["low"]["w"] is None
        assert plan.report.skipped == ["low", "mid"]


def test_a_gradient_that_a_pass_finds_to_be_zero_is_not_none():
    def loss(params, x):
        prompt = jnp.broadcast_to(params["prompt"], x.shape)
        return (jnp.concatenate([prompt, x], axis=1)[:, -1] @ params["head"]).sum()

    params, x = {"prompt": jnp.ones((1, 4)), "head": jnp.ones(4)}, jnp.ones((3, 1, 4))
    for prune in (True, False):
        assert planner.grad(loss, prune=prune)(params, x)["prompt"].tolist() == [[0, 0, 0, 0]]
