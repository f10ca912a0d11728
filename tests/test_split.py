"""A part of a leaf costs only its share: no gradient of the whole leaf is ever built."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from ir.graph import Phase
from planner.cost import count_flops
from tests.helpers import checked_plan, fired_passes, normal, ops
from tests.inspection import shapes_made

pytestmark = pytest.mark.usefixtures("float64", "quick_compiles")

DEPTH, WIDTH, WORDS = 9, 4, 50


def stacked():
    return {"stack": normal(0, DEPTH, WIDTH, WIDTH)}


def rows():
    return normal(1, 5, WIDTH)


def scanned(reverse=False):
    def layer(h, weights):
        return jnp.tanh(h @ weights), jnp.sum(h**2)

    def loss(p, x):
        h, norms = lax.scan(layer, x, p["stack"], reverse=reverse)
        return jnp.sum(jnp.sin(h)), norms

    return loss


def backward_flops(plan):
    return sum(
        count_flops(op) for op in plan.runner.program.graph.ops if op.origin.phase is Phase.BACKWARD
    )


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("part", [np.s_[7:], np.s_[2:6], np.s_[4], np.array([6, 1])], ids=str)
def test_a_scan_builds_gradients_for_its_trained_trips_only(part, reverse):
    options = {"trainable": {"stack": part}, "has_aux": True}
    plan = checked_plan(scanned(reverse), stacked(), rows(), **options)
    assert (DEPTH, WIDTH, WIDTH) not in shapes_made(plan)


@pytest.mark.parametrize(("part", "reverse"), [(np.s_[6:], False), (np.s_[:3], True)], ids=str)
def test_the_trips_before_the_first_trained_one_have_no_backward_work(part, reverse):
    whole, last_third = (
        checked_plan(scanned(reverse), stacked(), rows(), trainable=trainable, has_aux=True)
        for trainable in (None, {"stack": part})
    )
    assert backward_flops(last_third) < 0.4 * backward_flops(whole)


def test_a_stack_that_is_built_in_the_scan_keeps_its_scalars_and_its_other_readers():
    def loss(p, x):
        stack = p["stack"] + p["scale"] * (p["a"] @ p["b"]) + p["shared"]
        return scanned()({"stack": stack}, x)[0] + jnp.sum(stack**2)

    factors = {"a": normal(2, DEPTH, WIDTH, 1), "b": normal(3, DEPTH, 1, WIDTH)}
    others = {"scale": jnp.array(0.3), "shared": normal(4, WIDTH, WIDTH)}
    for params in (others, others | {"shared": jnp.array(0.1)}):
        with fired_passes() as fired:
            checked_plan(loss, stacked() | factors | params, rows())
        assert ("split" in fired) == (params is not others)


def test_a_stack_indexed_in_a_python_loop_is_frozen_slice_by_slice():
    def loss(p, x):
        for k in range(DEPTH):
            x = jnp.tanh(x @ p["stack"][k])
        return jnp.sum(x**2)

    plan = checked_plan(loss, stacked(), rows(), trainable={"stack": np.s_[-1:]})
    assert len(ops(plan, "dot_general", phase=Phase.BACKWARD)) == 1


@pytest.mark.parametrize("mode", ["fill", "clip", "wrap"])
def test_rows_of_a_table_are_exact_for_tokens_out_of_range(mode):
    def loss(p, tokens):
        fill = 0.5 if mode == "fill" else None
        return jnp.sum(jnp.sin(jnp.take(p["table"], tokens, 0, mode=mode, fill_value=fill)))

    tokens = jnp.array([7, 7, 0, 3, -1, WORDS - 1, WORDS, 120, -WORDS - 4], jnp.int8)
    trainable = {"table": np.array([WORDS - 1, 7, 0, 20])}
    plan = checked_plan(loss, {"table": normal(0, WORDS, WIDTH)}, tokens, trainable=trainable)
    assert (WORDS, WIDTH) not in shapes_made(plan)


def test_rows_of_a_tied_table_get_the_gradient_of_both_uses():
    def loss(p, tokens):
        logits = jnp.tanh(p["table"][tokens]) @ p["table"].T
        return jnp.sum(jax.nn.logsumexp(logits, -1))

    params, tokens = {"table": normal(0, WORDS, WIDTH)}, jnp.array([7, 1, 9, 7, 30])
    plan = checked_plan(loss, params, tokens, trainable={"table": np.array([7, 9, 11])})
    assert not {(WORDS, WIDTH), (WIDTH, WORDS)} & shapes_made(plan, Phase.BACKWARD)


def test_columns_of_a_fused_projection():
    def loss(p, x):
        query, key, value = jnp.split(x @ p["qkv"], 3, axis=-1)
        return jnp.sum(jnp.sin(jax.nn.softmax(query @ key.T) @ value))

    params = {"qkv": normal(0, WIDTH, 3 * WIDTH)}
    plan = checked_plan(loss, params, rows(), trainable={"qkv": np.s_[:, 2 * WIDTH :]})
    assert all(3 * WIDTH not in shape for shape in shapes_made(plan, Phase.BACKWARD))


@pytest.mark.parametrize("length", [0, 3])
def test_a_scan_that_reads_the_whole_leaf_on_each_trip_is_left_alone(length):
    def loss(p, x):
        h, trail = lax.scan(lambda h, _: (jnp.tanh(h @ p["w"]), h), x, length=length)
        return jnp.sum(h @ p["w"]) + jnp.sum(trail)

    with fired_passes() as fired:
        checked_plan(loss, {"w": normal(0, WIDTH, WIDTH)}, rows(), trainable={"w": np.s_[1:]})
    assert "split" not in fired
