"""Loops, branches, calls and custom rules between the parameters and the loss."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import planner
from ir.graph import Phase
from tests.helpers import assert_matches, checked_plan, forcing, normal, ops, reference
from tests.models import WIDTH, batch, matrices

FORMS = {}


def form(function):
    """Lists a function of an activation `h` and a matrix `w`."""
    return FORMS.setdefault(function.__name__, function)


@form
def scan_over_a_constant(h, w):
    return lax.scan(lambda h, _: (jnp.tanh(h @ w), None), h, length=3)[0]


@form
def scan_in_reverse_with_results(h, w):
    return lax.scan(lambda c, row: (jnp.sin(c + row), c), h, w, reverse=True, unroll=3)[1]


@form
def scan_whose_carries_feed_each_other_late(h, w):
    def step(carry, _):
        a, b, _ = carry
        return (jnp.sin(a @ w), a, b), None

    return lax.scan(step, (h, jnp.ones_like(h), jnp.ones_like(h)), length=4)[0][2]


@form
def scan_of_no_trips(h, w):
    return lax.scan(lambda c, _: (jnp.ones_like(c), None), h @ w, length=0)[0]


@form
def scan_with_an_integer_carry_and_a_key(h, w):
    def step(carry, _):
        h, count, key = carry
        key, own = jax.random.split(key)
        return (h @ w * jax.random.uniform(own, h.shape) / count, count + 1, key), count

    return lax.scan(step, (h, 1, jax.random.key(0)), length=2)[0][0]


@form
def scan_in_scan(h, w):
    return lax.scan(lambda h, _: (scan_over_a_constant(h, w), None), h, length=2)[0]


@form
def scan_of_checkpoints(h, w):
    return lax.scan(jax.checkpoint(lambda h, _: (jnp.tanh(h @ w), None)), h, length=3)[0]


@form
def fori_loop(h, w):
    return lax.fori_loop(0, WIDTH, lambda k, h: jnp.sin(h + w[k]), h)


@form
def map_in_batches(h, w):
    return lax.map(lambda row: jnp.tanh(row @ w), h, batch_size=2)


@form
def associative_scan(h, w):
    return lax.associative_scan(jnp.multiply, jnp.cos(h @ w))


@form
def while_that_only_steers(h, w):
    count = lax.while_loop(lambda k: k < jnp.abs(h @ w).sum(), lambda k: k + 1, 0)
    return h @ w / count


@form
def while_under_vmap(h, w):
    halve = functools.partial(lax.while_loop, lambda x: x > 0.1, lambda x: x / 2)
    return h @ w * jax.vmap(halve)(lax.stop_gradient(h[:, 0]))[:, None]


@form
def cond(h, w):
    return lax.cond(h.sum() > 0, lambda: jnp.sin(h @ w), lambda: h * w[0])


@form
def cond_with_a_constant_branch(h, w):
    return h + sum(
        lax.cond(sign * h.sum() > 0, lambda: h @ w, lambda: jnp.ones_like(h)) for sign in (1, -1)
    )


@form
def switch_out_of_range(h, w):
    return lax.switch(h.argmax() + 7, [jnp.sin, lambda h: h + 1, lambda h: h @ w], h)


@form
def platform_dependent(h, w):
    return lax.platform_dependent(h, cpu=lambda h: h @ w, default=lambda h: -h @ w)


@form
def checkpoint_in_checkpoint(h, w):
    return jax.checkpoint(lambda h: jnp.sin(jax.checkpoint(lambda h: jnp.tanh(h @ w))(h)))(h)


@form
def checkpoint_with_names(h, w):
    policy = jax.checkpoint_policies.save_only_these_names("kept")
    return jax.checkpoint(lambda: jnp.sin(checkpoint_name(h @ w, "kept")), policy=policy)()


@form
def nested_jit(h, w):
    inner = jax.jit(lambda h, power: (h @ w) ** power, static_argnums=1)
    return jax.jit(lambda h: inner(inner(h, 1), 2))(h)


@form
def gradient_penalty(h, w):
    return jax.grad(lambda h: jnp.sum(jax.nn.softplus(h @ w)))(h)


@form
def inner_jvp(h, w):
    return jax.jvp(lambda h: jax.nn.relu(h @ w) ** 2, (h,), (jnp.ones_like(h),))[1]


@form
def inner_gradient_of_a_checkpoint(h, w):
    return jax.grad(jax.checkpoint(lambda h: jnp.sum(jnp.sin(h @ w))))(h)


@form
def linear_algebra(h, w):
    spd = w @ w.T + jnp.eye(WIDTH)
    return jnp.linalg.solve(spd, h.T).T @ jnp.linalg.cholesky(spd) + jnp.linalg.slogdet(spd)[1]


@form
def implicit_root(h, w):
    target = jnp.exp(h @ w)

    def newton(_, x):
        return lax.while_loop(
            lambda c: c[0] < 20, lambda c: (c[0] + 1, (c[1] + target / c[1]) / 2), (0, x)
        )[1]

    return lax.custom_root(
        lambda x: x * x - target, jnp.ones_like(h), newton, lambda g, y: y / g(jnp.ones_like(y))
    )


@form
def sorting_and_fourier(h, w):
    return jnp.sort(jnp.abs(jnp.fft.fft(h @ w) + 0.3j), axis=0) * lax.top_k(h, 1)[0]


@form
def empty_arrays(h, w):
    return jnp.concatenate([h[:0] @ w, h @ w]) + (h[:, :0] @ w[:0]).sum()


@jax.custom_jvp
def _straight_through(x):
    return jnp.round(x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _clip_gradient(limit, x):
    return x


@jax.custom_vjp
def _two_results(h, w, ids):
    return h @ w, ids + 1, h * 2


_straight_through.defjvps(lambda tangent, *_: tangent)
_clip_gradient.defvjp(lambda _, x: (x, None), lambda limit, _, g: (jnp.clip(g, -limit, limit),))
_two_results.defvjp(
    lambda h, w, ids: (_two_results(h, w, ids), (h, w)),
    lambda kept, g: (3 * g[0] @ kept[1].T + g[2], kept[0].T @ g[0], None),
)


@form
def straight_through_estimator(h, w):
    return _straight_through(h @ w)


@form
def custom_vjp_with_a_static_argument(h, w):
    return _clip_gradient(0.1, h @ w)


@form
def custom_vjp_with_unused_and_integer_results(h, w):
    return _two_results(h, w, jnp.arange(3))[0]


@form
def custom_rules_in_loops_and_maps(h, w):
    def step(h, _):
        return jax.vmap(lambda row: _clip_gradient(0.1, _straight_through(row @ w)))(h), None

    return lax.scan(step, h, length=2)[0]


@form
def custom_gradient(h, w):
    return jax.custom_gradient(lambda x: (x**2, lambda g: g * jnp.cos(x)))(h @ w)


@form
def rule_that_ignores_its_cotangent(h, w):
    rule = jax.custom_vjp(lambda x: x)
    rule.defvjp(lambda x: (x, x), lambda x, _: (x,))
    return rule(h @ w)


@pytest.mark.usefixtures("float64", "quick_compiles")
@pytest.mark.parametrize("middle", FORMS.values(), ids=FORMS)
def test_a_form_matches_jax_when_frozen_and_when_trained(middle):
    def loss(p, x):
        return jnp.sum(jnp.sin(middle(jnp.tanh(x @ p["a"]), p["b"]) @ p["c"]))

    params, x = matrices("abc"), batch()
    with forcing():
        checked_plan(loss, params, x, trainable="a", expect="a", tolerance=1e-12)
    checked_plan(loss, params, x, trainable="b", expect="b", tolerance=1e-12)
    plan = planner.compile(loss, params, x, trainable="c")
    assert len(ops(plan, "dot_general", phase=Phase.BACKWARD)) == 1
    assert "unpruned" in str(plan)


def _while(h, w):
    return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, jnp.tanh(c[1] @ w)), (0, h))[1]


@pytest.mark.parametrize("prune", [True, False])
def test_a_while_below_the_trainable_layer_needs_no_derivative(prune):
    def loss(p, x):
        return jnp.sum(_while(x @ p["a"], p["b"]) @ p["c"])

    plan = checked_plan(loss, matrices("abc"), batch(), trainable="c", expect="c", prune=prune)
    assert plan.report.skipped == ["a", "b"]
    assert ("cannot differentiate its while" in plan.why("b")) != prune


def test_a_while_that_needs_a_derivative_is_named():
    with pytest.raises(planner.PlanError, match=r"while in layer 'b', at .*test_control_flow"):
        planner.compile(lambda p, x: _while(x @ p["a"], p["b"]).sum(), matrices("ab"), batch())


def test_a_frozen_weight_in_a_loop_gets_no_gradient_product():
    def loss(p, x):
        return scan_over_a_constant(x @ p["a"], p["b"]).sum()

    plan = checked_plan(loss, matrices("ab"), batch(), trainable="a", expect="a")
    (backward,) = ops(plan, "scan", phase=Phase.BACKWARD)
    assert sum(op.name == "dot_general" for op in backward.regions[0].walk()) == 1


def test_a_branch_is_chosen_at_each_call():
    def loss(p, x, flag):
        return lax.cond(flag, lambda: jnp.sin(x @ p["a"]), lambda: x @ p["b"]).sum()

    params = matrices("ab")
    plan = planner.compile(loss, params, batch(), True)
    for flag in (True, False):
        expected = reference(loss, params, batch(), flag, paths="ab")
        assert_matches(plan(params, batch(), flag), expected)


def test_a_checkpoint_recomputes_and_keeps_less():
    def block(h, w):
        return jnp.sin(jnp.sin(jnp.sin(h @ w)))

    def kept(block):
        plan = checked_plan(lambda p, x: block(x, p["a"]).sum(), matrices("a"), batch())
        return sum(layer.kept_bytes for layer in plan.graph.values()), plan

    (plain, _), (checkpointed, plan) = kept(block), kept(jax.checkpoint(block))
    assert checkpointed < plain
    assert ops(plan, "dot_general", phase=Phase.RECOMPUTE)


def _scaled_gradient(kind, scale):
    """An identity whose rule alone closes over `scale`."""
    if kind == "jvp":
        rule = jax.custom_jvp(lambda x: x)
        rule.defjvps(lambda tangent, *_: tangent * scale)
    else:
        rule = jax.custom_vjp(lambda x: x)
        rule.defvjp(lambda x: (x, None), lambda _, g: (g * scale,))
    return rule


@pytest.mark.parametrize("prune", [True, False])
@pytest.mark.parametrize("kind", ["jvp", "vjp"])
@pytest.mark.parametrize("source", ["argument", "computed", "frozen leaf", "large constant"])
def test_a_custom_rule_may_close_over_a_value(source, kind, prune):
    table = np.asarray(normal(3, 5000, WIDTH))

    def loss(p, x):
        scales = {"argument": x, "computed": jnp.cos(x), "frozen leaf": p["b"][0]}
        scale = scales[source] if source in scales else jnp.asarray(table)[7]
        return jnp.sum(jnp.sin(_scaled_gradient(kind, scale)(x @ p["a"])))

    params = matrices("ab")
    plan = checked_plan(loss, params, batch(), trainable="a", expect="a", prune=prune)
    assert_matches(plan(params, 2 * batch()), reference(loss, params, 2 * batch(), paths="a"))


def test_a_custom_function_may_close_over_a_traced_value():
    def loss(p, x):
        shift = jnp.cos(x @ p["b"])
        rule = jax.custom_vjp(lambda h: h + shift)
        rule.defvjp(lambda h: (h + shift, None), lambda _, g: (2 * g,))
        return jnp.sum(jnp.sin(rule(x @ p["a"])))

    checked_plan(loss, matrices("ab"), batch(), trainable="a", expect="a")
    checked_plan(loss, matrices("ab"), batch(), trainable="a", expect="a", prune=False)


def test_the_forward_rule_gives_the_value_as_it_does_in_jax():
    rule = jax.custom_vjp(lambda x: x)
    rule.defvjp(lambda x: (2 * x, None), lambda _, g: (g,))

    def loss(p, x):
        return jnp.sum(jnp.sin(rule(x @ p["a"]) @ p["b"]))

    for trainable in "ab":
        checked_plan(loss, matrices("ab"), batch(), trainable=trainable, expect=trainable)
