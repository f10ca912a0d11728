"""`tile` also loops around single large values, such as logits and attention scores."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import planner
from tests.helpers import checked_plan, fired_passes, forcing, normal, switches
from tests.inspection import values_made
from tests.models import shapes_of

pytestmark = pytest.mark.usefixtures("quick_compiles")

WIDTH = 4


def picked(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)


ENTROPIES = {
    "picked": picked,
    "indexed": lambda z, y: -jax.nn.log_softmax(z[0])[jnp.arange(y.size), y[0]],
    "optax": optax.softmax_cross_entropy_with_integer_labels,
    "one-hot": lambda z, y: optax.softmax_cross_entropy(z, jax.nn.one_hot(y, z.shape[-1])),
}


def language_loss(entropy):
    def loss(p, x, labels):
        # The running sum ties the positions together, so the whole step has no axis to tile.
        return jnp.mean(entropy(jnp.tanh(jnp.cumsum(x @ p["mix"], 1)) @ p["head"], labels))

    return loss


def language_inputs(length, words):
    params = {"mix": normal(0, WIDTH, WIDTH), "head": normal(1, WIDTH, words)}
    return params, normal(2, 1, length, WIDTH), jnp.arange(length)[None] * 7 % words


def largest_computed(plan):
    return max(value.size for value in values_made(plan))


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", ENTROPIES)
def test_the_full_logits_never_exist(name):
    with forcing():
        plan = checked_plan(language_loss(ENTROPIES[name]), *language_inputs(23, 60))
    assert largest_computed(plan) < 23 * 60 / 2


@pytest.mark.usefixtures("float64")
def test_labels_that_arrive_one_hot():
    params, x, labels = language_inputs(23, 60)
    with forcing():
        loss = language_loss(optax.softmax_cross_entropy)
        plan = checked_plan(loss, params, x, np.eye(60)[labels])
    assert largest_computed(plan) < 23 * 60 / 2


def test_large_logits_are_tiled_unasked_by_xlas_count():
    length, words = 1024, 32_000
    plan = planner.compile(language_loss(picked), *shapes_of(language_inputs(length, words)))
    assert plan.report.temp_bytes < 4 * length * words / 4


def attention_loss(is_causal):
    def loss(p, x):
        for weights in p:
            scores = x @ weights @ x.mT
            if is_causal:
                scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -jnp.inf)
            x = x + jax.nn.softmax(scores) @ x
        return jnp.mean(jnp.sin(x))

    return loss


def attention_inputs(length):
    return [normal(k, WIDTH, WIDTH) for k in range(2)], normal(2, 1, length, WIDTH)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_at_batch_one_is_exact_in_tiles(is_causal):
    with forcing(), switches(disable="share"):
        plan = checked_plan(attention_loss(is_causal), *attention_inputs(67))
    assert max(value.size for value in values_made(plan, name="exp")) < 67**2 / 2


def test_long_attention_needs_less_memory_than_one_layers_scores():
    plan = planner.compile(attention_loss(False), *shapes_of(attention_inputs(4096)))
    assert plan.report.temp_bytes < 4 * 4096**2


def test_long_causal_attention_is_tiled_within_its_visible_blocks():
    plan = planner.compile(attention_loss(True), *shapes_of(attention_inputs(4096)))
    assert plan.report.tile_counts
    assert max(value.size for value in values_made(plan, name="dot_general")) < 4096**2 / 4


@pytest.mark.usefixtures("float64")
def test_logits_that_are_returned_come_back_whole():
    def loss(p, x, labels):
        logits = jnp.cumsum(x @ p["mix"], 1) @ p["head"]
        return jnp.mean(picked(logits, labels)), logits

    with forcing():
        checked_plan(loss, *language_inputs(23, 60), has_aux=True)


def test_small_logits_are_left_alone():
    with fired_passes() as fired:
        planner.compile(language_loss(picked), *language_inputs(23, 60))
    assert "tile" not in fired
