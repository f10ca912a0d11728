"""Checks plans on two CPU devices. `test_calling.py` runs it in a process of its own."""

import jax
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import planner
from tests.helpers import assert_trees_close, checked_plan
from tests.models import batch, mlp_loss, mlp_params

TRAINABLE = ["mid/w", "mid/b"]


def mesh_of(kind):
    return jax.make_mesh((2,), ("data",), axis_types=(kind,))


def split(x, mesh):
    return jax.device_put(x, NamedSharding(mesh, P("data")))


def check_sharded_batch(kind):
    mesh, params = mesh_of(kind), mlp_params()
    x = split(batch(8), mesh)
    with jax.set_mesh(mesh):
        plan = checked_plan(mlp_loss, params, x, trainable="mid", expect=TRAINABLE)
        assert "all-gather" not in plan.compiled.as_text()
        assert "unpruned" in str(plan)


def check_plan_inside_shard_map(kind):
    mesh, params = mesh_of(kind), mlp_params()

    def run(gradient):
        def local(params, x):
            return gradient(lambda p, x: lax.pmean(mlp_loss(p, x), "data"))(params, x)["mid"]

        mapped = jax.shard_map(local, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
        return jax.jit(mapped)(params, split(batch(8), mesh))

    assert_trees_close(run(lambda f: planner.grad(f, trainable="mid")), run(jax.grad))


def check_varying_loss_inside_shard_map(kind):
    mesh, params = mesh_of(kind), mlp_params()

    def run(gradient):
        mapped = jax.shard_map(gradient, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
        return jax.jit(mapped)(params, split(batch(8), mesh))["mid"]

    assert_trees_close(run(planner.grad(mlp_loss, trainable="mid")), run(jax.grad(mlp_loss)))


def check_shard_map_inside_the_loss(kind):
    mesh = mesh_of(kind)

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    def loss(params, x):
        return lax.pmean(mlp_loss(params, x), "data")

    with jax.set_mesh(mesh):
        checked_plan(loss, mlp_params(), split(batch(8), mesh), trainable="mid", expect=TRAINABLE)


def check_named_axes():
    def run(transform, gradient):
        step = gradient(lambda p, x: mlp_loss(p, x - lax.pmean(x, "data")))
        mapped = transform(step, axis_name="data", in_axes=(None, 0))
        return mapped(mlp_params(), batch(8).reshape(2, 4, -1))["mid"]

    for transform in (jax.pmap, jax.vmap):
        got = run(transform, lambda f: planner.grad(f, trainable="mid"))
        assert_trees_close(got, run(transform, jax.grad))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)
    for kind in (AxisType.Auto, AxisType.Explicit):
        check_sharded_batch(kind)
        check_plan_inside_shard_map(kind)
        check_varying_loss_inside_shard_map(kind)
        check_shard_map_inside_the_loss(kind)
    check_named_axes()
