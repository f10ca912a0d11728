"""Forms in which Keras, Flax and torchax write common things."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import checked_plan, normal, ops

pytestmark = pytest.mark.usefixtures("quick_compiles")

LABELS = np.array([[0, 6, -100], [7, 3, -1]])


def has_dense_labels(plan):
    converts = ops(plan, "convert_element_type")
    return any(op.inputs[0].dtype == bool and op.outputs[0].size == 42 for op in converts)


@pytest.mark.parametrize("axes", [-1, (1, 2), None])
@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
def test_a_one_hot_sum_is_a_pick_even_for_labels_that_are_no_class(axes, dtype):
    def loss(w, x, labels):
        picked = jnp.sum(jax.nn.one_hot(labels, 7) * jax.nn.log_softmax(x @ w), axes)
        return jnp.sum(jnp.sin(picked))

    plan = checked_plan(loss, normal(0, 4, 7), normal(1, 2, 3, 4), LABELS.astype(dtype))
    assert not has_dense_labels(plan)


def test_classes_may_lie_along_any_axis():
    def loss(logits, labels):
        return jnp.sum(jnp.sum(logits * jax.nn.one_hot(labels, 7, axis=1), 1) ** 2)

    assert not has_dense_labels(checked_plan(loss, normal(0, 2, 7, 3), LABELS))


@pytest.mark.parametrize(
    ("weights", "axis"),
    [
        (lambda labels: 0.9 * jax.nn.one_hot(labels, 7) + 0.01, -1),
        (lambda labels: (labels[..., None] == jnp.arange(7) // 2).astype(float), -1),
        (lambda labels: jax.nn.one_hot(labels, 7), 1),
    ],
    ids=["smoothed", "several classes a label", "summed over rows"],
)
def test_other_weighted_sums_are_left_alone(weights, axis):
    def loss(logits, labels):
        return jnp.sum(jnp.sum(weights(labels) * logits, axis) ** 2)

    assert has_dense_labels(checked_plan(loss, normal(0, 2, 3, 7), LABELS))


def test_a_factor_of_one_is_dropped_unless_it_changes_the_shape():
    def loss(w):
        return jnp.sum(jnp.sin(1.0 * w * 1)) + jnp.sum(w[:1] * jnp.ones((3, 4)))

    plan = checked_plan(loss, normal(0, 3, 4))
    assert ops(plan, "sin")[0].inputs == plan.runner.program.graph.inputs


@pytest.mark.parametrize(
    ("spec", "x", "kernel"),
    [
        ("btd,dhk->bthk", (2, 3, 5), (5, 2, 4)),
        ("bthk,hkd->btd", (2, 3, 2, 4), (2, 4, 5)),
        ("btkh,dhk->btd", (2, 3, 4, 2), (5, 2, 4)),
    ],
)
def test_a_kernel_with_heads_is_read_backwards_as_a_matrix(spec, x, kernel):
    def loss(x, kernel):
        return jnp.sum(jnp.einsum(spec, jnp.sin(x), kernel) ** 2)

    products = ops(checked_plan(loss, normal(0, *x), normal(1, *kernel)), "dot_general")
    assert any(len(op.inputs[1].shape) == 2 for op in products)


def test_a_fill_that_vmap_spreads_is_spread_from_its_scalar():
    def loss(w, mask):
        return jnp.sum(jax.vmap(jax.vmap(lambda w, m: jnp.where(m, w, 2.0) ** 2))(w, mask))

    plan = checked_plan(loss, normal(0, 2, 3, 4), normal(1, 2, 3, 4) > 0)
    assert all(not op.inputs[0].shape for op in ops(plan, "broadcast_in_dim"))


def test_a_scan_takes_its_mask_and_fill_unspread():
    def loss(stack, x, mask):
        def layer(x, w):
            return jax.nn.softmax(jnp.where(mask, x @ w, -1e30)), None

        return jnp.sum(jax.lax.scan(layer, x, stack)[0] ** 2)

    plan = checked_plan(loss, normal(0, 3, 4, 4), normal(1, 5, 4), np.arange(4) < 3)
    consts = [v for scan in ops(plan, "scan") for v in scan.inputs[: scan.params["consts"]]]
    assert consts and (5, 4) not in {value.shape for value in consts}
