"""Data types, random keys, callbacks, references and primitives that the planner does not know."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.extend import core
from jax.interpreters import ad, mlir

import planner
from tests.helpers import (
    assert_close,
    assert_matches,
    by_path,
    checked_plan,
    forcing,
    normal,
    reference,
)
from tests.models import WIDTH, batch, matrices, mlp_loss, mlp_params


def cast(tree, dtype):
    return jax.tree.map(lambda x: jnp.asarray(x, dtype), tree)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_error_is_at_most_four_times_that_of_jax(dtype):
    params, x = cast((mlp_params(16), batch(61, 16)), dtype)
    with forcing():
        plan = planner.compile(mlp_loss, params, x)
    assert plan.report.tile_counts
    ours, theirs = plan(params, x)[1], jax.jit(jax.grad(mlp_loss))(params, x)
    with jax.enable_x64(True):
        truth = jax.jit(jax.grad(mlp_loss))(*cast((params, x), jnp.float64))
    for path, want in by_path(truth).items():
        want = np.asarray(want)
        mine, own = (
            np.abs(np.asarray(by_path(g)[path], float) - want).max() for g in (ours, theirs)
        )
        assert by_path(ours)[path].dtype == dtype
        assert mine <= 4 * own + 4 * float(jnp.finfo(dtype).eps) * np.abs(want).max(), path


@pytest.mark.usefixtures("float64")
def test_float64_is_kept_throughout():
    plan = checked_plan(mlp_loss, mlp_params(), batch())
    assert "float32" not in plan.program


def test_each_gradient_has_the_type_of_its_leaf():
    params = {"a": cast(normal(0, WIDTH, WIDTH), jnp.bfloat16), "b": normal(1, WIDTH), "c": 0.5}

    def loss(p, x):
        return jnp.sum(jnp.sin(x @ p["a"].astype(x.dtype) + p["b"]) * p["c"])

    checked_plan(loss, params, batch())


@pytest.mark.parametrize("trainable", ["a", "b"])
def test_complex_values(trainable):
    params = {"a": normal(0, WIDTH, WIDTH) + 1j * normal(1, WIDTH, WIDTH), "b": normal(2, WIDTH)}

    def loss(p, x):
        z = (x * jnp.exp(1j * p["b"])) @ p["a"]
        return jnp.sum(jnp.abs(z[1:]) ** 2) + jnp.conj(z)[0].imag.sum()

    with forcing():
        checked_plan(loss, params, batch(), trainable=trainable, expect=trainable)


@pytest.mark.parametrize("prune", [True, False])
@pytest.mark.parametrize("dtype", [jnp.int8, jnp.int4, jnp.float8_e4m3fn])
def test_quantised_weights_pass_the_signal(dtype, prune):
    params = {"a": normal(0, WIDTH, WIDTH), "q": (3 * normal(1, WIDTH, WIDTH)).astype(dtype)}

    def loss(p, x):
        return jnp.sum(jnp.sin(x @ p["a"] @ p["q"].astype(x.dtype)))

    plan = checked_plan(loss, params, batch(), trainable="a", expect="a", prune=prune)
    assert plan.check(params, batch())["a"] < 1e-5


def test_leaves_that_are_not_floating_point_are_frozen_by_default():
    params = {"w": normal(0, WIDTH), "ids": jnp.arange(2), "on": True, "key": jax.random.key(0)}

    def loss(p):
        return jnp.sum(p["w"][p["ids"]] * p["on"] * jax.random.normal(p["key"], (2,)))

    checked_plan(loss, params, expect="w")


KEYS = {
    "typed": jax.random.key,
    "raw": jax.random.PRNGKey,
    "rbg": lambda seed: jax.random.key(seed, impl="rbg"),
}


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("make_key", KEYS.values(), ids=KEYS)
def test_dropout_draws_the_bits_that_jax_draws(make_key):
    def loss(p, x, key):
        key, own = jax.random.split(key)
        keep = jax.random.bernoulli(own, 0.5, x.shape)
        return jnp.sum(jnp.sin(jnp.where(keep, x @ p["a"], 0))), keep

    params, x = matrices("a"), batch(13)
    with forcing():
        plan = checked_plan(loss, params, x, make_key(0), has_aux=True)
    expected = reference(loss, params, x, make_key(1), paths="a", has_aux=True)
    assert_matches(plan(params, x, make_key(1)), expected)


def test_aux_may_be_any_tree_of_arrays():
    def loss(p, x, key):
        h = x @ p["a"]
        aux = {"h": h, "best": (h.argmax(), None), "n": 3, "x": x, "w": p["a"], "ok": True}
        return h.sum(), [aux, jax.random.key_data(jax.random.split(key)), np.arange(2.0)]

    checked_plan(loss, matrices("a"), batch(), jax.random.key(0), has_aux=True)


def test_aux_may_be_none_or_a_key():
    key = jax.random.key(3)
    step = planner.grad(lambda w, key: (w**2, (None, key)), has_aux=True)
    grad, (nothing, same) = step(3.0, key)
    assert (grad, nothing, same) == (6, None, key)


PLACES = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "cond": lambda f: lambda h: lax.cond(h[0, 0] < 99, f, lambda h: h, h),
    "scan": lambda f: lambda h: lax.scan(lambda h, _: (f(h), None), h, length=1)[0],
}


@pytest.mark.parametrize("prune", [True, False])
@pytest.mark.parametrize("trainable", ["a", "b"])
@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_a_callback_runs_once_on_the_whole_batch(place, trainable, prune):
    seen = []

    def watch(h):
        jax.debug.callback(lambda h: seen.append(h.shape), h)
        return jnp.sin(h)

    def loss(p, x):
        return jnp.sum((place(watch)(x @ p["a"]) @ p["b"])[0])

    with forcing():
        plan = planner.compile(loss, matrices("ab"), batch(), trainable=trainable, prune=prune)
    assert not seen
    jax.block_until_ready(plan(matrices("ab"), batch()))
    jax.effects_barrier()
    assert seen == [batch().shape]


@pytest.mark.parametrize("prune", [True, False])
@pytest.mark.parametrize("trainable", ["a", "b"])
@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_a_callback_in_a_checkpoint_is_not_run_again(place, trainable, prune):
    seen = []

    @jax.checkpoint
    def block(h):
        jax.debug.callback(lambda h: seen.append(h.shape), h)
        return jnp.sin(h)

    def loss(p, x):
        return jnp.sum(place(block)(x @ p["a"]) @ p["b"])

    step = planner.grad(loss, trainable=trainable, prune=prune)
    jax.block_until_ready(step(matrices("ab"), batch()))
    jax.effects_barrier()
    assert len(seen) == 1


def test_ordered_effects_keep_their_order():
    seen = []
    probe = jax.custom_vjp(lambda x: x)

    def note(name, value):
        io_callback(lambda _: seen.append(name), None, lax.stop_gradient(value), ordered=True)

    def backward(_, g):
        note("backward", 0.0)
        return (g,)

    probe.defvjp(lambda x: (x, None), backward)

    def loss(p, x):
        h = probe(jnp.sin(x @ p["a"]))
        note("first", h.sum())
        note("second", x)
        return jnp.sum(h**2)

    with forcing():
        jax.block_until_ready(planner.grad(loss)(matrices("a"), batch()))
    jax.effects_barrier()
    assert seen == ["first", "second", "backward"]


def test_a_print_runs_once(capsys):
    def loss(w):
        jax.debug.print("w is {}", w)
        return w**2

    planner.grad(loss)(3.0).block_until_ready()
    jax.effects_barrier()
    assert capsys.readouterr().out == "w is 3.0\n"


_cube_p = core.Primitive("cube")
_opaque_p = core.Primitive("reverse_rows")  # It has no derivative, and couples the batch.
for _primitive, _body in ((_cube_p, lambda x: x**3), (_opaque_p, lambda x: x[::-1])):
    _primitive.def_impl(_body)
    _primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(_primitive, mlir.lower_fun(_body, multiple_results=False))
ad.defjvp(_cube_p, lambda tangent, x: 3 * x**2 * tangent)

WITHOUT_DERIVATIVE = {
    "reverse_rows": _opaque_p.bind,
    "pure_callback": lambda h: jax.pure_callback(np.flipud, jax.typeof(h), h),
}


def test_an_unknown_primitive_is_differentiated_by_its_own_rule():
    def loss(p, x):
        return jnp.sum(_cube_p.bind(x @ p["a"])[1:] @ p["b"])

    with forcing():
        checked_plan(loss, matrices("ab"), batch())


@pytest.mark.parametrize("name", WITHOUT_DERIVATIVE)
def test_an_op_with_no_derivative_matters_only_above_a_trainable_leaf(name):
    def loss(p, x):
        return jnp.sum(WITHOUT_DERIVATIVE[name](x @ p["a"]) @ p["b"] * x)

    for prune in (True, False):
        with forcing():
            checked_plan(loss, matrices("ab"), batch(), trainable="b", expect="b", prune=prune)
        with pytest.raises(planner.PlanError, match=f"(?s){name} in layer 'a'.*stop_gradient"):
            planner.compile(loss, matrices("ab"), batch(), prune=prune)


def test_an_op_with_no_derivative_may_feed_aux():
    def loss(p, x):
        h = x @ p["a"]
        return h.sum(), _opaque_p.bind(h)

    (_, aux), _ = planner.value_and_grad(loss, has_aux=True)(matrices("a"), batch())
    assert_close(aux, (batch() @ matrices("a")["a"])[::-1])


@pytest.mark.parametrize("prune", [True, False])
def test_a_reference_inside_the_loss(prune):
    def loss(p, x):
        total = jax.new_ref(jnp.zeros_like(x))
        total[...] += jnp.sin(x @ p["a"])
        total[0] = total[1] @ p["b"]
        return jnp.sum(total[...] ** 2)

    plan = checked_plan(loss, matrices("ab"), batch(), trainable="a", expect="a", prune=prune)
    assert "total" in str(plan)


@pytest.mark.parametrize("is_argument", [False, True])
def test_a_reference_from_outside_is_written_once_a_call(is_argument):
    calls = jax.new_ref(jnp.zeros(()))

    def loss(p, x, counter=calls):
        counter[...] += 1
        return jnp.sum(x @ p["a"]) * counter[...]

    args = (batch(), calls) if is_argument else (batch(),)
    step = planner.value_and_grad(loss)
    first, second = (step(matrices("a"), *args)[1]["a"] for _ in range(2))
    assert calls[...] == 2
    assert_close(second, 2 * first)


def test_an_unused_leaf_beside_a_reference_gets_none():
    def loss(p, x):
        return jnp.sum(jax.new_ref(x @ p["a"])[...] * lax.stop_gradient(x @ p["c"]))

    with pytest.warns(planner.PlanWarning, match="'b', 'c'"):
        checked_plan(loss, matrices("abc"), batch(), expect="a")
