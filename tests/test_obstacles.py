"""Where a pass is stopped, the report names the op and the model's line."""

import linecache

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.extend.core import Primitive

import planner
from tests.helpers import switches

BATCH, LENGTH, WIDTH = 6, 8, 4
PARAMS = dict.fromkeys(("low", "mid", "top"), jax.ShapeDtypeStruct((WIDTH, WIDTH), jnp.float32))
X = jax.ShapeDtypeStruct((BATCH, LENGTH, WIDTH), jnp.float32)

unknown = Primitive("unknown")
unknown.def_abstract_eval(lambda x: x)


def plan_with(middle, read=lambda h: h, trainable="top"):
    def loss(p, x):
        h = middle(jnp.tanh(x @ p["low"]))
        return jnp.sum(jnp.sin(read(jnp.tanh(h @ p["mid"])) @ p["top"]))

    return planner.compile(loss, PARAMS, X, trainable=trainable)


def found(plan, pass_name):
    """Each obstacle's op and reason, and the code on its line."""
    return [
        (each.op, each.reason, linecache.getline(each.line.file, each.line.number).strip())
        for each in plan.report.obstacles
        if each.pass_name == pass_name
    ]


def opaque(h):
    return unknown.bind(h)


def normalised(h):
    return h - h.mean(axis=(0, 1))


def sorted_twice(h):
    h = jnp.sort(h, axis=0)
    return jnp.sort(h, axis=1)


def paired(h):
    return jnp.einsum("btd,csd->btcs", h, h).mean(axis=(2, 3))[..., None] * h


def branching(h):
    return lax.cond(jnp.sin(1.0) > 0, jnp.sin, jnp.cos, h)


def on_the_host(h):
    return jax.pure_callback(abs, jax.ShapeDtypeStruct(h.shape, h.dtype), h)


def stacked(h):
    return lax.scan(lambda h, _: (normalised(jnp.tanh(h)), None), h, length=3)[0]


@pytest.mark.parametrize(
    ("middle", "op", "reason", "code"),
    [
        (opaque, "unknown", "no entry in the axis table", "unknown.bind"),
        (normalised, "reduce_sum", "sums over the batch", "h.mean"),
        (sorted_twice, "sort", "mixes the examples", "axis=0"),
        (paired, "dot_general", "pairs each example", "einsum"),
        (branching, "cond", "runs whole", "lax.cond"),
        (on_the_host, "pure_callback", "calls the host", "pure_callback"),
        (stacked, "reduce_sum", "sums over the batch", "h.mean"),
        (jax.jit(opaque), "unknown", "no entry", "unknown.bind"),
    ],
)
def test_what_stops_tile(middle, op, reason, code):
    ((found_op, found_reason, line),) = found(plan_with(middle), "tile")
    assert found_op == op and reason in found_reason and code in line


def test_a_cached_trace_of_a_library_function_does_not_give_an_earlier_callers_line():
    jax.make_jaxpr(lambda h: jnp.sort(h, axis=0))(X)
    assert found(plan_with(sorted_twice), "tile")[0][2] == "h = jnp.sort(h, axis=0)"


def test_an_op_in_an_installed_package_has_the_line_that_calls_it():
    def middle(h):
        return h / optax.tree.norm(h)

    assert "optax.tree.norm" in found(plan_with(middle), "tile")[0][2]


def test_a_line_that_many_layers_run_is_named_once():
    def loss(p, x):
        for name in ("low", "mid", "top"):
            x = normalised(jnp.tanh(x @ p[name]))
        return jnp.sum(x**2)

    plan = planner.compile(loss, PARAMS, X)
    (obstacle,) = plan.report.obstacles
    assert obstacle.layers == ("low", "mid", "top")
    assert f"reduce_sum at test_obstacles.py:{obstacle.line.number} (normalised)" in str(plan)


def test_time_major_data_is_no_obstacle():
    def loss(p, x):
        _, states = lax.scan(lambda h, step: (jnp.tanh(step + h @ p["mid"]),) * 2, x[0], x)
        return jnp.sum(jnp.sin(states @ p["top"]))

    assert found(planner.compile(loss, PARAMS, X, trainable=["mid", "top"]), "tile") == []


@pytest.mark.parametrize("batch", [1, BATCH])
def test_other_arguments_are_not_taken_for_the_batch(batch):
    def loss(p, x, shifts):
        return jnp.sum(jnp.sin(jnp.sort(x @ p["top"] + sum(shifts)[:, None], axis=1)))

    x, shifts = jnp.ones((batch, LENGTH, WIDTH)), [jnp.ones(LENGTH)] * 3
    assert planner.compile(loss, PARAMS, x, shifts, trainable="top").report.obstacles == []


def test_what_stops_narrow():
    def summed(h):
        return jnp.cumsum(h, axis=1)

    ((op, reason, line),) = found(plan_with(summed, lambda h: h[:, 0]), "narrow")
    assert op == "cumsum" and "only 12%" in reason and "jnp.cumsum" in line
    assert found(plan_with(summed), "narrow") == []
    assert found(plan_with(jnp.cos, lambda h: h[:, jnp.array([0, 7])]), "narrow") == []


def test_a_row_chosen_at_run_time_stops_narrow():
    def loss(p, x, last):
        h = jnp.tanh(x @ p["low"])[jnp.arange(BATCH), last]
        return jnp.sum(h @ p["top"])

    plan = planner.compile(loss, PARAMS, X, jnp.zeros(BATCH, int), trainable="top")
    ((op, reason, line),) = found(plan, "narrow")
    assert op == "gather" and "run time" in reason and "last]" in line


def masked_plan(mix):
    def loss(p, x, weights):
        h = mix(jnp.tanh(x @ p["low"]))
        return jnp.sum(jnp.sin(h @ p["top"]).sum(axis=-1) * weights)

    return planner.compile(loss, PARAMS, X, jnp.ones((BATCH, LENGTH)), trainable=["low", "top"])


def test_what_stops_compact():
    def centred(h):
        return h - h.mean(axis=1, keepdims=True)

    ((op, reason, line),) = found(masked_plan(centred), "compact")
    assert op == "reduce_sum" and "padded rows" in reason and "keepdims" in line
    ((op, reason, line),) = found(masked_plan(normalised), "compact")
    assert op == "reduce_sum" and "one loop" in reason and "axis=(0, 1)" in line
    assert found(masked_plan(jnp.cos), "compact") == found(plan_with(centred), "compact") == []


def test_one_hot_labels_are_not_taken_for_padding():
    def loss(p, x, labels):
        return -jnp.sum(jax.nn.log_softmax(x @ p["top"]) * labels)

    assert (
        planner.compile(
            loss, PARAMS, *jnp.ones((2, BATCH, WIDTH)), trainable="top"
        ).report.obstacles
        == []
    )


def test_what_stops_stage_matters_only_before_frozen_work():
    ((op, _, line),) = found(plan_with(normalised), "stage")
    assert op == "reduce_sum" and "h.mean" in line
    assert found(plan_with(normalised, trainable="mid"), "stage") == []


def test_dropout_stops_stage():
    def loss(p, x, key):
        h = x @ p["low"] * jax.random.bernoulli(key, 0.9, x.shape)
        return jnp.sum(jnp.tanh(h @ p["mid"]) @ p["top"])

    plan = planner.compile(loss, PARAMS, X, jax.random.key(0), trainable="top")
    ((_, reason, line),) = found(plan, "stage")
    assert "args/1" in reason and "bernoulli" in line


def test_an_ordinary_model_has_no_obstacle():
    def loss(p, x, labels, mask):
        logits = jax.nn.softmax(x @ p["low"]) @ p["top"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return jnp.sum(losses * mask) / mask.sum(), jnp.sum((logits.argmax(-1) == labels) * mask)

    labels = jnp.zeros((BATCH, LENGTH), int)
    plan = planner.compile(loss, PARAMS, X, labels, labels > 0, trainable="top", has_aux=True)
    assert plan.report.obstacles == []


def test_a_pass_that_is_off_has_no_obstacle():
    with switches(disable="tile"):
        assert [each.pass_name for each in plan_with(normalised).report.obstacles] == ["stage"]
    with switches(no_prune=1):
        assert plan_with(normalised).report.obstacles == []
