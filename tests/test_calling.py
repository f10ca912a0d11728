"""Making plans and calling them: signatures, caching, closures and JAX's transformations."""

import collections
import dataclasses
import functools
import gc
import subprocess
import sys
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import planner
from tests.helpers import (
    assert_close,
    assert_matches,
    assert_trees_close,
    checked_plan,
    normal,
    reference,
    with_gradient,
)
from tests.models import WIDTH, batch, matrices, mlp_loss, mlp_params, mlp_plan, shapes_of

TOP = ["top/w", "top/b"]


def top_gradient(params, x):
    return jax.grad(lambda top: mlp_loss({**params, "top": top}, x))(params["top"])


def counting(loss_fn):
    """`loss_fn`, and a list that grows each time that it is traced."""
    traces = []
    return lambda *args: traces.append(1) or loss_fn(*args), traces


def test_compile_needs_only_shapes():
    params, x = mlp_params(), batch()
    plan = planner.compile(mlp_loss, *shapes_of((params, x)), trainable="top")
    assert plan.report.temp_bytes >= 0
    assert_matches(plan(params, x), reference(mlp_loss, params, x, paths=TOP))


def test_a_model_too_large_for_memory_plans_from_shapes():
    params = {"w": jax.ShapeDtypeStruct((1 << 20, 1 << 20), jnp.float32)}
    x = jax.ShapeDtypeStruct((8, 1 << 20), jnp.float32)
    plan = planner.compile(lambda p, x: jnp.sum(jnp.sin(x @ p["w"])), params, x)
    assert plan.report.flops >= 4 * 8 << 40


def test_a_plan_reads_the_frozen_leaves_that_it_is_called_with():
    plan = mlp_plan()
    plan(mlp_params(), batch())
    params, x = jax.tree.map(lambda leaf: leaf + 0.25, (mlp_params(), batch()))
    assert_matches(plan(params, x), reference(mlp_loss, params, x, paths=TOP))


def test_numpy_arrays_may_be_changed_in_place_between_calls():
    params, x = jax.tree.map(np.array, (mlp_params(), batch()))
    step = planner.value_and_grad(mlp_loss, trainable="top")
    jax.block_until_ready(step(params, x))
    params["low"]["w"] *= 2
    assert_matches(step(params, x), reference(mlp_loss, params, x, paths=TOP))


def test_float64_numpy_arrays_are_taken_as_jit_takes_them():
    checked_plan(mlp_loss, mlp_params(), np.ones((3, WIDTH)), trainable="top", expect=TOP)


def test_a_plan_does_not_hold_on_to_its_example_arrays():
    params, x = mlp_params(), batch()
    watched = weakref.ref(params["low"]["w"]), weakref.ref(x)
    plan = planner.compile(mlp_loss, params, x)
    del params, x
    gc.collect()
    assert plan.program and [ref() for ref in watched] == [None, None]


Pair = collections.namedtuple("Pair", "first second")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Module:
    kernel: jax.Array
    bias: jax.Array | None
    power: int = dataclasses.field(metadata={"static": True})


def test_params_may_be_any_pytree():
    ordered = collections.OrderedDict(z=normal(1, 2), a=normal(2, 2))
    params = [Pair(Module(normal(0, 2), None, 3), ()), {3: ordered}, None]

    def loss(p):
        return jnp.sum(p[0].first.kernel ** p[0].first.power * p[1][3]["z"] + p[1][3]["a"])

    expect = ["0/first/kernel", "1/3/z"]
    plan = checked_plan(loss, params, trainable=expect, expect=expect)
    grads = plan(params)[1]
    assert (grads[0].first.power, list(grads[1][3]), grads[2]) == (3, ["z", "a"], None)


def test_a_python_number_is_an_argument_and_not_a_constant():
    plan = planner.compile(lambda w, scale: w * scale, jnp.float32(1), 2.0)
    for scale in (3.0, np.float32(4), jnp.float32(5)):
        assert plan(jnp.float32(1), scale)[1] == scale


def test_a_weak_type_keeps_its_meaning():
    plan = planner.compile(lambda w, scale: w * scale, jnp.bfloat16(1), 2.0)
    assert plan(jnp.bfloat16(1), 2.0)[0].dtype == jnp.bfloat16
    assert plan(jnp.bfloat16(1), jnp.float32(2))[0].dtype == jnp.float32


@pytest.mark.parametrize(
    "wrap", [jax.jit, jax.checkpoint, functools.partial, jax.tree_util.Partial]
)
def test_the_loss_may_be_any_callable(wrap):
    checked_plan(wrap(mlp_loss), mlp_params(), batch(), trainable="top", expect=TOP)


def test_grad_gives_the_gradients_then_aux():
    assert planner.grad(lambda w: w**2)(3.0) == 6
    assert planner.grad(lambda w: (w**2, -w), has_aux=True)(3.0) == (6, -3)
    assert planner.value_and_grad(lambda w: (w**2, -w), has_aux=True)(3.0) == ((9, -3), 6)


@pytest.mark.parametrize("function", [planner.grad, planner.value_and_grad])
def test_options_are_keyword_only(function):
    with pytest.raises(TypeError):
        function(mlp_loss, "top")


def test_a_step_plans_once_for_each_signature():
    loss, traces = counting(mlp_loss)
    step = planner.value_and_grad(loss, trainable="top")
    for x in (batch(3), batch(3), np.asarray(batch(3)), batch(2), batch(3), batch(2)):
        step(mlp_params(), x)
    assert len(traces) == 2
    step(mlp_params(), batch(3).astype(jnp.bfloat16))
    assert len(traces) == 3


def test_a_step_plans_again_under_other_jax_settings():
    step = planner.value_and_grad(lambda w: w * jnp.ones(()))
    w = jnp.float32(1)
    assert step(w)[0].dtype == jnp.float32
    with jax.enable_x64(True):
        assert step(w)[0].dtype == jnp.float64


def test_a_step_warns_once_over_all_signatures():
    step = planner.grad(lambda p, x: jnp.sum(x @ p["a"]))
    with pytest.warns(planner.PlanWarning, match="'b'") as caught:
        for size in (2, 2, 3):
            step(matrices("ab"), batch(size))
    assert [warning.filename for warning in caught] == [__file__]


def test_a_selection_is_read_when_it_is_given():
    trainable = ["top"]
    step = planner.grad(mlp_loss, trainable=trainable)
    plan = mlp_plan(trainable)
    assert with_gradient(step(mlp_params(), batch())) == set(TOP)
    trainable.append("low")
    assert with_gradient(plan(mlp_params(), batch())[1]) == set(TOP)


@pytest.mark.parametrize("size", [3, 50_000])
def test_a_closed_over_array_is_captured_at_planning(size):
    table = np.ones(size, np.float32)
    plan = planner.compile(lambda w: jnp.sum(w * table), 1.0)
    table[:] = 2
    assert plan(1.0) == (size, size)


def test_a_closed_over_number_is_captured_at_planning():
    settings = {"scale": 2.0}
    plan = planner.compile(lambda w, x: w * x * settings["scale"], jnp.float32(1), 1.0)
    settings["scale"] = 3.0
    assert plan(jnp.float32(1), 1.0) == (2, 2)


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("place", ["plain", "jit", "scan", "custom rule"])
def test_a_large_closed_over_array_is_an_argument_of_the_program(place, kind):
    table = kind(normal(0, WIDTH, 20_000))

    def project(h):
        return jnp.tanh(h @ table)

    ruled = jax.custom_vjp(project)
    ruled.defvjp(lambda h: (project(h), None), lambda _, g: (g @ jnp.transpose(table),))
    places = {"jit": jax.jit(project), "scan": functools.partial(lax.map, project)}
    middle = {"plain": project, "custom rule": ruled, **places}[place]
    plan = checked_plan(lambda p, x: jnp.mean(middle(x @ p["a"]) ** 2), matrices("a"), batch())
    sizes = [np.prod(info.shape) for info in jax.tree.leaves(plan.compiled.args_info)]
    assert sizes.count(table.size) == 1


def test_compiled_is_the_step():
    plan, params = mlp_plan(), mlp_params()
    assert isinstance(plan.compiled, jax.stages.Compiled)
    assert_trees_close(plan.compiled(params, batch()), plan(params, batch()))


@pytest.mark.parametrize("prune", [True, False])
def test_inside_jit(prune):
    step = planner.grad(mlp_loss, trainable="top", prune=prune)
    grads = jax.jit(step)(mlp_params(), batch())
    assert with_gradient(grads) == set(TOP)
    assert_trees_close(grads["top"], top_gradient(mlp_params(), batch()))
    assert_trees_close(step(mlp_params(), batch()), grads)


def test_inside_vmap_over_examples():
    step, params, xs = planner.grad(mlp_loss, trainable="top"), mlp_params(), batch()[:, None]
    got, want = (jax.jit(jax.vmap(f, (None, 0)))(params, xs) for f in (step, top_gradient))
    assert_trees_close(got["top"], want)


def test_inside_vmap_over_models():
    models = jax.tree.map(lambda leaf: jnp.stack([leaf, -leaf / 2]), mlp_params())
    got, want = (
        jax.jit(jax.vmap(f, (0, None)))(models, batch()) for f in (mlp_plan(), top_gradient)
    )
    assert_trees_close(got[1]["top"], want)


def test_a_training_loop_inside_scan():
    optimizer, params, plan = optax.adam(0.01), mlp_params(), mlp_plan()
    step = planner.value_and_grad(mlp_loss, trainable="top")

    def update(carry, _):
        params, state = carry
        loss, grads = step(params, batch())
        updates, state = optimizer.update(grads, state, plan.trainable(params))
        return (planner.apply_updates(params, updates), state), loss

    start = params, optimizer.init(plan.trainable(params))
    (trained, _), losses = lax.scan(update, start, length=10)
    assert np.all(np.diff(losses) < 0)
    np.testing.assert_array_equal(trained["low"]["w"], params["low"]["w"])


@pytest.mark.parametrize("transform", [jax.jit, lambda f: lambda x: jax.vmap(f)(x[None])[0]])
def test_a_closed_over_tracer_is_never_cached(transform):
    box = {}
    step = planner.grad(lambda w: w * box["scale"])

    def outer(scale):
        box["scale"] = scale
        return step(1.0)

    assert [transform(lambda x: outer(x))(jnp.float32(k)) for k in (2, 3)] == [2, 3]


def test_planning_leaks_no_tracer():
    def outer(params, x):
        return planner.grad(lambda p: mlp_loss(p, x), trainable="top")(params)["top"]

    with jax.checking_leaks():
        grads = jax.jit(outer)(mlp_params(), batch())
    assert_trees_close(grads, top_gradient(mlp_params(), batch()))


def test_under_disable_jit():
    with jax.disable_jit():
        grads = planner.grad(mlp_loss, trainable="top")(mlp_params(), batch())
    assert_trees_close(grads["top"], top_gradient(mlp_params(), batch()))


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("prune", [True, False])
@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd, planner.grad])
def test_second_derivatives_keep_custom_rules(outer, prune):
    doubled = jax.custom_jvp(lambda x: x)
    doubled.defjvp(lambda xs, tangents: (doubled(*xs), 2 * tangents[0]))

    def loss(p, x):
        return jnp.sum(jnp.sin(doubled(x @ p["a"]) @ p["b"]))

    def norm_of(gradient):
        return lambda p: jnp.sum(gradient(p, batch())["b"] ** 2)

    got = outer(norm_of(planner.grad(loss, trainable="b", prune=prune)))(matrices("ab"))
    assert_trees_close(got, jax.jit(jax.grad(norm_of(jax.grad(loss))))(matrices("ab")))


def test_a_derivative_with_respect_to_a_closed_over_value():
    def inner_gradient(scale):
        return planner.grad(lambda w: scale**2 * w**2)(3.0)

    assert_close(jax.grad(inner_gradient)(2.0), jnp.float32(24))


def test_on_several_devices():
    """The number of devices is fixed when JAX starts, so this takes another process."""
    command = [sys.executable, "-W", "error", "-m", "tests.several_devices"]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
