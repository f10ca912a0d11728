"""The structure of the backward program, and where gradients are `None`."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import planner
from ir.graph import Phase
from tests.helpers import checked_plan, normal, ops
from tests.models import BATCH, WIDTH, batch, matrices, mlp_loss, mlp_params

MATMUL_FLOPS = 2 * BATCH * WIDTH * WIDTH


def plan_mlp(*layers):
    expect = {f"{layer}/{leaf}" for layer in layers for leaf in "wb"}
    return checked_plan(mlp_loss, mlp_params(), batch(), trainable=list(layers), expect=expect)


def backward_matmuls(plan, layer=None):
    return len(ops(plan, "dot_general", phase=Phase.BACKWARD, layer=layer))


def test_nothing_below_the_trainable_layer_is_emitted_or_kept():
    plan = plan_mlp("top")
    assert plan.report.skipped == ["low", "mid"]
    for layer in plan.report.skipped:
        assert not ops(plan, phase=Phase.BACKWARD, layer=layer)
        assert plan.graph[layer].kept_bytes == 0
    assert backward_matmuls(plan) == 1  # its weight's gradient, and not its input's


def test_a_frozen_middle_layer_has_exactly_one_backward_matmul():
    plan = plan_mlp("low", "top")
    assert [backward_matmuls(plan, layer) for layer in ("low", "mid", "top")] == [1, 1, 2]
    assert plan.report.skipped == []


def test_a_frozen_layer_keeps_no_input():
    def loss(p, x):
        return jnp.sum((x @ p["a"]) @ p["b"] @ p["c"])

    plan = checked_plan(loss, matrices("abc"), batch(), trainable="a", expect="a")
    assert [layer.kept_bytes for layer in plan.graph.values()] == [0, 0, 0]


def test_a_model_that_trains_whole_loses_only_its_input_gradient():
    assert backward_matmuls(plan_mlp("low", "mid", "top")) == 5


def test_a_frozen_branch_has_no_backward_work_but_a_skip_passes_the_signal():
    def loss(p, x):
        h = jnp.tanh(x @ p["a"])
        return jnp.sum(jnp.sin(h + jnp.tanh(h @ p["b"]) + jnp.tanh(x @ p["c"])))

    plan = checked_plan(loss, matrices("abc"), batch(), trainable="a", expect="a")
    assert plan.report.skipped == ["c"]
    assert backward_matmuls(plan) == 2


def test_a_shared_weight_sums_its_uses():
    def loss(p, x):
        return jnp.sum(jnp.tanh(jnp.tanh(x @ p["a"]) @ p["b"]) @ p["a"].T * x)

    plan = checked_plan(loss, matrices("ab"), batch(), trainable="a", expect="a")
    assert backward_matmuls(plan) == 4


def test_one_array_at_two_paths_is_two_leaves():
    w = normal(0, WIDTH, WIDTH)
    params = {"a": w, "b": w}
    checked_plan(
        lambda p, x: jnp.sum(x @ p["a"] @ p["b"]), params, batch(), trainable="b", expect="b"
    )


def test_a_frozen_head_on_a_frozen_trunk_is_skipped():
    def loss(p, x):
        h = jnp.tanh(x @ p["t"])
        return jnp.sum((h @ p["a"]) ** 2) + jnp.sum((h @ p["b"]) ** 2)

    plan = checked_plan(loss, matrices("tab"), batch(), trainable="a", expect="a")
    assert plan.report.skipped == ["t", "b"]


@jax.custom_vjp
def _blocked(x):
    return x


_blocked.defvjp(lambda x: (x, None), lambda *_: (None,))

CUTS = {
    "stop_gradient": lax.stop_gradient,
    "stop_gradient in jit": jax.jit(lax.stop_gradient),
    "stop_gradient in checkpoint": jax.checkpoint(lambda x: jnp.sin(lax.stop_gradient(x))),
    "stop_gradient in scan": lambda x: lax.map(lax.stop_gradient, x),
    "stop_gradient in cond": lambda x: lax.cond(x[0, 0] > 0, lax.stop_gradient, jnp.ones_like, x),
    "integer": lambda x: (3 * x).astype(jnp.int32),
    "argmax": lambda x: jax.nn.one_hot(x.argmax(-1), WIDTH),
    "comparison": lambda x: jnp.where(x > 0, 1.0, 2.0),
    "floor": jnp.floor,
    "round": jnp.round,
    "sign": jnp.sign,
    "shape only": jnp.ones_like,
    "top_k's indices": lambda x: lax.top_k(x, WIDTH)[1],
    "another operand of a sort": lambda x: lax.sort((x, batch()), num_keys=1)[1],
    "another operand of a barrier": lambda x: lax.optimization_barrier((x, batch()))[1],
    "a rule that gives None": _blocked,
    "a loop's test": lambda x: lax.while_loop(lambda k: k < x[0, 0], lambda k: k + 1, 0.0),
    "a carry that is dropped": lambda x: lax.scan(
        lambda c, _: ((c[0] * 2, c[1] + 1), None), (x, 1.0), length=2
    )[0][1],
}


@pytest.mark.parametrize("prune", [True, False])
@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_a_leaf_behind_a_cut_gets_none_and_one_warning(cut, prune):
    def loss(p, x):
        return jnp.sum(jnp.tanh(x @ p["b"]) * cut(x @ p["a"]))

    with pytest.warns(planner.PlanWarning, match="'a'") as caught:
        plan = checked_plan(loss, matrices("ab"), batch(), prune=prune, expect="b")
    assert len(caught) == 1
    assert caught[0].filename.endswith("helpers.py")  # the caller of `compile`
    assert not prune or backward_matmuls(plan) == 1


def test_a_leaf_that_reaches_only_aux_gets_none():
    def loss(p, x):
        return jnp.sum(x @ p["b"]), x @ p["a"]

    with pytest.warns(planner.PlanWarning, match="'a'"):
        checked_plan(loss, matrices("ab"), batch(), has_aux=True, expect="b")


def test_a_gradient_that_is_zero_only_at_run_time_is_an_array():
    def loss(p, x, scale):
        return jnp.sum(x @ p["a"]) * scale

    checked_plan(loss, matrices("a"), batch(), 0.0)


def test_no_buffer_is_made_for_a_frozen_leaf():
    plan = plan_mlp("top")
    assert len(jax.tree.leaves(plan.compiled.out_info)) == 3


def test_an_unused_result_of_a_loop_has_no_cotangent():
    def loss(p, x):
        def step(carry, _):
            return (jnp.tanh(carry[0] @ p["a"]), jnp.tanh(carry[1] @ p["a"])), None

        used, unused = lax.scan(step, (x, x), length=3)[0]
        return used.sum(), unused

    plan = checked_plan(loss, matrices("a"), batch(), has_aux=True)
    (backward,) = ops(plan, "scan", phase=Phase.BACKWARD)
    assert sum(op.name == "dot_general" for op in backward.regions[0].walk()) == 2


def test_a_nan_in_dead_work_does_not_appear():
    def loss(p, x):
        return jnp.sum(jnp.sqrt(x * 0 @ p["a"]) + x @ p["b"])

    checked_plan(loss, matrices("ab"), batch(), trainable="b", expect="b")


@pytest.mark.parametrize(
    "params", [jnp.float32(2), 2.0, {"a": 2.0}, [jnp.float32(2)]], ids=lambda p: type(p).__name__
)
def test_the_loss_may_be_the_parameter_itself(params):
    plan = planner.compile(lambda p: jax.tree.leaves(p)[0], params)
    loss, grads = plan(params)
    assert (loss, jax.tree.leaves(grads)) == (2, [1])
    assert "total" in str(plan)
