"""Plans follow the shardings of their arrays, and give what one device gives."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import planner
from planner.sharding.traffic import collectives
from tests.helpers import assert_matches, assert_trees_close, by_path, normal, reference, switches
from tests.models import batch, mlp_loss, mlp_params
from tests.on_a_mesh.meshes import (
    AUTO,
    EXPLICIT,
    context,
    gathered,
    lm_batch,
    lm_loss,
    lm_params,
    lm_total,
    loops,
    make_mesh,
    put,
    reduced,
    size_of,
    small_machine,
)

TRAINED = ("words", "block/query", "block/up", "block/down")
both_kinds = pytest.mark.parametrize("kind", [AUTO, EXPLICIT])


@functools.cache
def lm_reference(size=32):
    return reference(lm_loss, lm_params(), *lm_batch(size), paths=TRAINED)


def data_parallel(loss, params, *args, trainable=None, mesh=None, **options):
    """The plan on four devices and its gradients, which are held against one device's."""
    paths = list(trainable or by_path(params))
    alone, has_aux = jax.device_get(params), options.get("has_aux", False)
    expected = reference(loss, alone, *args, paths=paths, has_aux=has_aux)
    mesh = mesh or make_mesh()
    args = [put(x, mesh, "data") if np.ndim(x) else x for x in args]
    with small_machine(), context(mesh):
        plan = planner.compile(loss, params, *args, trainable=trainable, **options)
        results = plan(params, *args)
        plan.compiled  # noqa: B018 (It is made under the mesh.)
    assert_matches(jax.device_get(results), expected)
    return plan, results[1]


@both_kinds
def test_shards_tile_and_compact_and_reduce_each_gradient_once(kind):
    mesh = make_mesh(kind)
    params, args = put(lm_params(), mesh), put(lm_batch(), mesh, "data")
    with small_machine(), context(mesh):
        plan = planner.compile(lm_loss, params, *args, trainable=TRAINED)
        loss, grads = plan(params, *args)
        compiled = plan.compiled
    assert_matches(jax.device_get((loss, grads)), lm_reference())
    assert "while" in loops(plan.runner.program)
    # The loss and the count of labels come on top.
    assert (reduced(compiled), gathered(compiled)) == (size_of(grads) + 2, 0)
    assert all(grad.is_fully_replicated for grad in jax.tree.leaves(grads))


def test_a_plan_stays_in_shards_once_its_weights_have_moved_to_the_mesh():
    mesh, params = make_mesh(), mlp_params()
    x = put(batch(32), mesh, "data")
    with small_machine():
        plan = planner.compile(mlp_loss, params, x)
        assert "shard_map" in str(jax.make_jaxpr(plan)(put(params, mesh), x))
    assert_trees_close(plan(params, batch(32)), jax.value_and_grad(mlp_loss)(params, batch(32)))


def stack_loss(params, x):
    block = jax.checkpoint(lambda h, w: (jnp.tanh(h @ (w + w.T)), None))
    return jnp.square(lax.scan(block, x, params["stack"])[0]).mean()


def merged_adapter(params, x):
    return jnp.tanh(x @ (params["stack"][0] + params["a"] @ params["a"].T)).mean()


def decayed_and_tied(params, x):
    w = params["stack"][0]
    return jnp.tanh(jnp.tanh(x @ w) @ w.T).mean() + jnp.square(params["stack"]).sum()


@both_kinds
@pytest.mark.parametrize(
    ("loss", "trainable"),
    [
        (stack_loss, {"stack": np.s_[3:]}),
        (stack_loss, {"stack": np.s_[:, np.array([5, 1])]}),
        (merged_adapter, {"a": True}),
        (decayed_and_tied, {"stack": np.s_[0]}),
    ],
)
def test_only_trained_elements_are_reduced(kind, loss, trainable):
    params, mesh = {"stack": normal(0, 4, 8, 8), "a": normal(1, 8, 2)}, make_mesh(kind)
    params["stack"] = put(params["stack"], mesh, None, None, None)
    plan, grads = data_parallel(loss, params, batch(16, 8), trainable=trainable, mesh=mesh)
    assert (reduced(plan.compiled), gathered(plan.compiled)) == (size_of(grads) + 1, 0)


def test_explicit_axes_lose_no_pass_and_keep_their_types():
    def loss(params, x):
        h = lax.scan(lambda h, w: (jax.nn.relu(h @ w), None), x, params["stack"])[0]
        return jax.nn.logsumexp(h, 1).mean(), h

    params, options = (
        {"stack": normal(0, 8, 8, 8)},
        {"trainable": {"stack": np.s_[7:]}, "has_aux": True},
    )
    plans = [
        data_parallel(loss, params, batch(16, 8), mesh=make_mesh(kind), **options)[0]
        for kind in (AUTO, EXPLICIT)
    ]
    assert plans[1].report.flops == plans[0].report.flops
    assert plans[1].compiled.out_info[0][1].sharding.spec[0] == "data"


def test_weights_on_no_mesh_go_with_a_batch_on_explicit_axes():
    params, x = mlp_params(), batch(8)
    split = put(x, make_mesh(EXPLICIT), "data")
    for prune in (True, False):
        step = planner.value_and_grad(mlp_loss, prune=prune)
        assert_trees_close(step(params, split), jax.value_and_grad(mlp_loss)(params, x))


def batch_norm(params, x):
    h = x @ params["low"]["w"]
    return mlp_loss(params, (h - h.mean(0)) * lax.rsqrt(h.var(0) + 1e-3) + params["low"]["b"])


def contrastive(params, x):
    h = jnp.sin(x @ params["low"]["w"]).sum(1) / 4
    return -jnp.trace(jax.nn.log_softmax(h @ params["top"]["w"] @ h.T))


def mixed_up(params, x):
    return mlp_loss(params, x + jnp.roll(x, 1, 0) + jnp.sort(x, 0))


@pytest.mark.parametrize("loss", [batch_norm, contrastive, mixed_up])
def test_coupled_examples_see_the_whole_batch(loss):
    x = normal(3, 16, 32, 4) * 6
    data_parallel(loss, mlp_params(), x, trainable=["low/w", "top/w"])


def test_a_batch_split_over_two_axes_is_gathered_in_order():
    def loss(params, x):
        h = jnp.sin(jnp.tanh(x @ params["low"]["w"]) @ params["top"]["w"]).sum(1)
        return (jnp.cumsum(h, 0) * jnp.roll(h, 1, 0)).mean()

    params, x = mlp_params(), normal(3, 16, 32, 4) * 6
    split = put(x, make_mesh(data=2, fsdp=2), ("data", "fsdp"))
    # At this size, the cost model would leave the gathers to XLA.
    with small_machine(), mock.patch("planner.sharding.routes._WholeMesh._beats_xla"):
        plan = planner.compile(loss, params, split, trainable="top/w")
    assert plan.runner.program.launch.shards == 4 and gathered(plan.compiled)
    assert_matches(plan(params, split), reference(loss, params, x, paths=["top/w"]))


def test_shards_draw_their_own_share_of_the_same_random_bits():
    def loss(params, x, key):
        kept = jax.random.bernoulli(key, 0.5, x.shape)
        return mlp_loss(params, x * kept), {"kept": kept, "rows": x.sum(1)}

    plan, _ = data_parallel(loss, mlp_params(), batch(32), jax.random.key(0), has_aux=True)
    assert plan.runner.program.launch.shards == 4 and not gathered(plan.compiled)


def test_dropout_beside_split_weights():
    def loss(params, x):
        return mlp_loss(params, x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape))

    mesh, params = make_mesh(data=2, model=2), mlp_params()
    params["mid"]["w"] = put(params["mid"]["w"], mesh, None, "model")
    plan, _ = data_parallel(loss, params, normal(3, 16, 32, 4), mesh=mesh)
    assert not plan.runner.program.launch.split.is_alone


def test_a_callback_runs_once():
    calls = []

    def loss(params, x):
        jax.debug.callback(calls.append, x)
        return mlp_loss(params, x)

    planner.grad(loss)(mlp_params(), put(batch(8), make_mesh(), "data"))
    jax.effects_barrier()
    assert [x.shape for x in calls] == [(8, 4)]


@pytest.mark.parametrize(
    ("kind", "sizes", "up", "down"),
    [
        (AUTO, {"data": 4}, P("data"), P(None, "data")),
        (AUTO, {"data": 2, "model": 2}, P("data", "model"), P("model")),
        (EXPLICIT, {"data": 2, "model": 2}, P(None, "model"), P("model")),
        (AUTO, {"data": 1, "model": 4}, P(None, "model"), P("model")),
    ],
)
def test_split_weights_get_gradients_split_like_them(kind, sizes, up, down):
    mesh = make_mesh(kind, **sizes)
    params = put(lm_params(), mesh)
    params["block"]["up"] = put(params["block"]["up"], mesh, *up)
    params["block"]["down"] = put(params["block"]["down"], mesh, *down)
    args = put(lm_batch(), mesh, "data")
    with small_machine(), context(mesh):
        plan = planner.compile(lm_loss, params, *args, trainable=TRAINED)
        loss, grads = plan(params, *args)
    assert_matches(jax.device_get((loss, grads)), lm_reference())
    for name in ("up", "down"):
        assert grads["block"][name].sharding.is_equivalent_to(params["block"][name].sharding, 2)
    # XLA puts collectives into a tile of split weights, so all shards must take the same trips.
    kinds = loops(plan.runner.program)
    assert kinds == {"scan"} if "model" in sizes else "while" in kinds


def test_a_batch_that_the_devices_do_not_divide_is_still_shared_out():
    mesh = make_mesh()
    params, args = put((lm_params(), lm_batch(30)), mesh)
    with small_machine(), switches(disable="tile,compact"):
        plan = planner.compile(lm_loss, params, *args, trainable=TRAINED)
    assert_matches(plan(params, *args), lm_reference(30))
    assert re.search(r"f32\[8,16,96\]", plan.compiled.as_text())


def test_a_plan_inside_a_shard_map_tiles_and_compacts():
    mesh = make_mesh(EXPLICIT)

    def loss(params, tokens, mask):
        return lax.psum(lm_total(params, tokens, mask), "data") / lax.psum(mask.sum(), "data")

    step = planner.value_and_grad(loss, trainable=TRAINED)
    mapped = jax.shard_map(step, mesh=mesh, in_specs=(P(), P("data"), P("data")), out_specs=P())
    args = put(lm_params(), mesh), *put(lm_batch(), mesh, "data")
    with small_machine():
        compiled = jax.jit(mapped).lower(*args).compile()
    loss, grads = compiled(*args)
    assert_matches(jax.device_get((loss, grads)), lm_reference())
    assert " while(" in compiled.as_text()
    assert reduced(compiled) == size_of(grads) + 2


def test_a_scan_inside_a_shard_map_reduces_only_the_trained_part():
    mesh, params, x = make_mesh(), {"stack": normal(0, 4, 8, 8)}, batch(16, 8)
    step = planner.value_and_grad(
        lambda *call: lax.pmean(stack_loss(*call), "data"), trainable={"stack": np.s_[3:]}
    )
    mapped = jax.shard_map(step, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    compiled = jax.jit(mapped).lower(params, x).compile()
    assert_matches(compiled(params, x), reference(stack_loss, params, x, paths=["stack"]))
    assert reduced(compiled) == 8 * 8 + 1


def test_sums_of_sums_and_dropout_inside_a_shard_map():
    def loss(params, x):
        h = jnp.tanh(x @ params["low"]["w"])
        mean = lax.pmean(h.mean(0), "data")
        variance = lax.pmean(jnp.square(h).mean(0) - mean * mean, "data")
        key = jax.random.fold_in(jax.random.key(0), lax.axis_index("data"))
        h *= jax.random.bernoulli(key, 0.7, h.shape)
        return lax.pmean(mlp_loss(params, h * variance), "data")

    def run(gradient):
        mapped = jax.shard_map(gradient, mesh=make_mesh(), in_specs=(P(), P("data")), out_specs=P())
        return jax.jit(mapped)(mlp_params(), batch(16))

    assert_trees_close(run(planner.grad(loss)), run(jax.grad(loss)))


def test_a_memory_budget_is_for_each_device():
    mesh, params, x = make_mesh(), mlp_params(32), batch(4096, 32)
    whole = planner.compile(mlp_loss, params, x, prune=False).report.temp_bytes
    plan = planner.compile(mlp_loss, params, put(x, mesh, "data"), memory_budget=whole // 32)
    assert plan.compiled.memory_analysis().temp_size_in_bytes <= whole // 32
    assert [each.times for each in collectives(plan.compiled) if each.times > 1] == []
    plan.check(params, put(x, mesh, "data"))


def test_the_report_gives_the_bytes_sent_beside_the_unpruned_ones():
    params, x = mlp_params(), batch(8)
    plan = planner.compile(mlp_loss, params, put(x, make_mesh(), "data"), trainable="top")
    # A ring sends three quarters of the data twice: 20 gradients or 60, and the loss.
    assert (plan.report.bytes_sent, plan.report.unpruned_bytes_sent) == (6 * 21, 6 * 61)
    assert "126 B" in str(plan) and "366 B" in str(plan)
    alone = planner.compile(mlp_loss, params, x, trainable="top")
    assert alone.report.bytes_sent == 0
    assert plan.report.flops == pytest.approx(alone.report.flops, rel=0.1)
