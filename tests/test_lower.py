"""`lower` writes products, picked entries and stored values as the CPU runs them best."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import planner
from ir.graph import Phase
from tests.helpers import checked_plan, fired_passes, normal, ops, switches
from tests.inspection import machine
from tests.models import batch, mlp_loss, mlp_params

pytestmark = pytest.mark.usefixtures("float64", "quick_compiles")

ROWS, WORDS = 6, 9


def sine_loss(function):
    return lambda p, *args: jnp.sum(jnp.sin(jnp.abs(function(p, *args))))


def test_a_transpose_after_a_product_swaps_its_operands():
    loss = sine_loss(lambda p, x: (x @ p["w"]).T)
    plan = checked_plan(loss, {"w": normal(0, 4, 3)}, normal(1, 5, 4))
    with switches(disable="lower"):
        plain = planner.compile(loss, {"w": normal(0, 4, 3)}, normal(1, 5, 4))
    assert len(ops(plan, "transpose")) < len(ops(plain, "transpose"))


def test_a_transposed_operand_is_read_in_place():
    plan = checked_plan(sine_loss(lambda p, x: x @ p["w"].T), {"w": normal(0, 3, 4)}, batch())
    assert not ops(plan, "transpose", phase=Phase.FORWARD)


def test_a_product_that_is_read_both_ways_round_is_computed_once():
    def both_ways(p, x):
        scores = x @ p["w"].T
        return jnp.exp(scores) + jnp.tanh(scores.T)

    plan = checked_plan(sine_loss(both_ways), {"w": normal(0, 5, 4)}, normal(1, 5, 4))
    assert len(ops(plan, "dot_general", phase=Phase.FORWARD)) == 1


@pytest.mark.parametrize(
    "spec", ["bqhd,bkhd->bhqk", "bhqk,bkhd->bqhd", "qob,bod->dqb", "qk,kq->", "q,d->dq"]
)
def test_products_in_any_order_of_axes_are_exact(spec):
    sizes = {"b": 2, "h": 3, "q": 4, "k": 4, "d": 5, "o": 1}
    operands = spec.split("->")[0].split(",")
    params = [normal(k, *map(sizes.get, axes)) * (1 + 1j) for k, axes in enumerate(operands)]
    checked_plan(sine_loss(lambda p: jnp.einsum(spec, *p)), params)


def test_a_product_into_a_wider_type_is_left_alone():
    def loss(p, x):
        return jnp.sum(lax.dot(x, p["w"], preferred_element_type=jnp.float32) ** 2)

    params, x = {"w": normal(0, 4, 3, dtype=jnp.bfloat16)}, normal(1, 5, 4, dtype=jnp.bfloat16)
    (product,) = ops(checked_plan(loss, params, x), "dot_general", phase=Phase.FORWARD)
    assert [v.dtype for v in (*product.inputs, *product.outputs)] == [x.dtype, x.dtype, "float32"]


def picking(axis=-1, **options):
    def loss(p, labels):
        log_odds = jax.nn.log_softmax(p["logits"], axis)
        return jnp.nansum(jnp.take_along_axis(log_odds, labels, axis, **options) ** 2)

    return loss


def logits():
    return {"logits": normal(0, ROWS, WORDS)}


@pytest.mark.parametrize("dtype", ["int32", "uint8"])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_gradient_of_one_entry_a_row_needs_no_scatter(axis, dtype):
    labels = np.expand_dims(np.arange((WORDS, ROWS)[axis], dtype=dtype) * 5 % ROWS, axis)
    assert not ops(checked_plan(picking(axis), logits(), labels), "scatter-add")


@pytest.mark.parametrize(
    "options",
    [{"mode": "clip"}, {"mode": "fill", "fill_value": 2.0}, {"mode": "promise_in_bounds"}],
    ids=lambda options: options["mode"],
)
def test_labels_out_of_range_do_what_they_do_in_jax(options):
    checked_plan(picking(**options), logits(), np.array([[0, -1, WORDS, -100, 100, 3]]).T)


def test_two_entries_a_row_are_left_to_a_scatter():
    labels = np.array([[1, 1], [0, 2]] * 3)
    assert ops(checked_plan(picking(), logits(), labels), "scatter-add")


def test_a_kept_mask_is_pinned_so_that_its_input_can_go():
    def loss(p, x):
        return jnp.sum(jax.nn.relu(x @ p["w"]) ** 2)

    with machine(smallest_pinned_bytes=0):
        plan = checked_plan(loss, {"w": normal(0, 4, 3)}, batch())
    assert any(op.inputs[0].dtype == bool for op in ops(plan, "optimization_barrier"))


def test_pins_run_under_vmap():
    xs = jnp.stack([batch(), -batch()])
    with machine(smallest_pinned_bytes=0):
        got = jax.vmap(planner.grad(mlp_loss), (None, 0))(mlp_params(), xs)
    want = jax.vmap(jax.grad(mlp_loss), (None, 0))(mlp_params(), xs)
    np.testing.assert_allclose(got["low"]["w"], want["low"]["w"], rtol=0, atol=1e-14)


def test_small_values_are_not_pinned():
    assert not ops(planner.compile(mlp_loss, mlp_params(), batch()), "optimization_barrier")


def test_another_back_end_is_left_alone():
    with machine(platform="tpu", smallest_pinned_bytes=0), fired_passes() as fired:
        planner.compile(picking(), logits(), np.zeros((ROWS, 1), int))
    assert "lower" not in fired
