"""`share` skips the blocks that a mask rules out, and does repeated work once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import planner
from ir.graph import Phase
from tests.helpers import checked_plan, fired_passes, normal, ops
from tests.inspection import machine, shapes_made

pytestmark = pytest.mark.usefixtures("float64", "quick_compiles")

BATCH, LENGTH, WIDTH = 3, 12, 5
LOWEST = np.finfo(np.float64).min
CAUSAL = np.tril(np.ones((LENGTH, LENGTH), bool))
LEFT_PADDED = np.arange(LENGTH) >= np.array([0, 5, LENGTH])[:, None, None]


@pytest.fixture(autouse=True)
def no_overheads():
    with machine(kernel_seconds=1e-9, long_sequence=0):
        yield


def by_hand(scores):
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attention_loss(hide, softmax=jax.nn.softmax):
    def loss(p, x, real):
        scores = jnp.einsum("bqd,bkd->bqk", x @ p["query"], x)
        return jnp.sum(jnp.sin(softmax(hide(scores, real)) @ x))

    return loss


def inputs():
    return {"query": normal(0, WIDTH, WIDTH)}, 3 * normal(1, BATCH, LENGTH, WIDTH), LEFT_PADDED


def exponentials(plan):
    """As a share of all the scores."""
    count = sum(op.outputs[0].size for op in ops(plan, "exp", phase=Phase.FORWARD))
    return count / (BATCH * LENGTH**2)


def distances():
    return jnp.arange(LENGTH)[:, None] - jnp.arange(LENGTH)


HIDE = {
    "NumPy mask": lambda s, _: jnp.where(CAUSAL, s, -jnp.inf),
    "tril": lambda s, _: jnp.where(jnp.tril(jnp.ones(s.shape[1:])), s / jnp.sqrt(5.0), LOWEST),
    "fill first": lambda s, _: jnp.where(distances() < 0, -1e30, 30 * jnp.tanh(s / 30)),
    "added": lambda s, _: s + np.where(CAUSAL, 0, LOWEST),
    "band": lambda s, _: jnp.where((distances() >= 0) & (distances() < 3), s, LOWEST),
    "with slopes": lambda s, _: jnp.where(CAUSAL, s - 0.3 * distances(), LOWEST),
    "-inf after padding": lambda s, real: jnp.where(CAUSAL, jnp.where(real, s, LOWEST), -jnp.inf),
}


@pytest.mark.parametrize("name", HIDE)
def test_hidden_blocks_are_never_computed(name):
    assert exponentials(checked_plan(attention_loss(HIDE[name]), *inputs())) < 0.8


def test_a_softmax_written_by_hand():
    assert exponentials(checked_plan(attention_loss(HIDE["tril"], by_hand), *inputs())) < 0.8


def test_dot_product_attention():
    def loss(p, x, _):
        query, x = (x @ p["query"])[:, :, None], x[:, :, None]
        return jnp.sum(jnp.sin(jax.nn.dot_product_attention(query, x, x, is_causal=True)))

    with jax.enable_x64(False):  # Its softmax is in float32 whatever it is given.
        assert exponentials(checked_plan(loss, *inputs())) < 0.8


# In each, some row attends to keys that the causal mask hides.
LEAKING = {
    "one mask": lambda s, real: jnp.where(CAUSAL & real, s, LOWEST),
    "padding first": lambda s, real: jnp.where(CAUSAL, jnp.where(real, s, LOWEST), LOWEST),
    "two biases": lambda s, real: s + (1 - real) * LOWEST + np.where(CAUSAL, 0, LOWEST),
    "scaled bias": lambda s, real: jnp.where(CAUSAL, (s + (1 - real) * LOWEST) / 2, -1e30),
    "no diagonal": lambda s, _: jnp.where(np.tril(CAUSAL, -1), s, LOWEST),
    "small fill": lambda s, _: jnp.where(CAUSAL, s, -2.0),
}


@pytest.mark.parametrize("name", LEAKING)
def test_a_row_with_nothing_to_see_attends_to_every_key(name):
    checked_plan(attention_loss(LEAKING[name]), *inputs())


def test_masked_scores_that_are_returned_keep_their_fill():
    def loss(p, x, _):
        scores = jnp.where(CAUSAL, x @ p["query"] @ x.mT, -1e30)
        return jnp.sum(jnp.sin(jax.nn.softmax(scores))), scores == -1e30

    checked_plan(loss, *inputs(), has_aux=True)


def with_prompt(prompt, x):
    return jnp.concatenate([jnp.broadcast_to(prompt, (BATCH, *prompt.shape)), x], axis=1)


def test_a_soft_prompt_is_encoded_once_through_causal_layers():
    def loss(p, x):
        h = with_prompt(p["prompt"], x)
        for _ in range(2):
            h = jax.nn.softmax(jnp.where(CAUSAL, h @ h.mT, LOWEST)) @ h
            h = jnp.tanh(h @ p["w"])
        return jnp.sum(h**2)

    params = {"prompt": normal(0, 4, WIDTH), "w": normal(1, WIDTH, WIDTH)}
    x = normal(2, BATCH, LENGTH - 4, WIDTH)
    plan = checked_plan(loss, params, x, trainable="prompt", expect=["prompt"])
    activations = sum(op.outputs[0].size for op in ops(plan, "tanh", phase=Phase.FORWARD))
    assert activations == 2 * (params["prompt"].size + x.size)


def test_work_on_a_broadcast_is_done_before_it():
    def loss(p, x):
        return jnp.sum(jnp.tanh(jnp.broadcast_to(p["row"], x.shape)) * x)

    plan = checked_plan(loss, {"row": normal(0, WIDTH)}, inputs()[1])
    assert shapes_made(plan, name="tanh") == {(1, 1, WIDTH)}


def integer_product(h):
    steady = jnp.broadcast_to((h[0, :, :1] > 0).astype(jnp.int8), (LENGTH, WIDTH))
    large = 100 + (h[1, :WIDTH] > 0).astype(jnp.int8)
    return h * lax.dot(steady, large, preferred_element_type=jnp.float32) / 500


READERS = {
    "tied maxima": lambda h: jnp.minimum(h, 0.1).max(1) + h.max((0, 1)),
    "an empty piece": lambda h: sum(jnp.sum(piece**2) for piece in jnp.split(h, [3, 3], 1)),
    "itself twice": lambda h: h @ h.mT,
    "integer product": integer_product,
}


@pytest.mark.parametrize("name", READERS)
def test_other_readers_of_a_prompt_are_exact(name):
    def loss(p, x):
        return jnp.sum(jnp.sin(READERS[name](with_prompt(p["prompt"], x))))

    checked_plan(loss, {"prompt": normal(0, 4, WIDTH)}, normal(2, BATCH, LENGTH - 4, WIDTH))


def test_a_mask_known_only_at_run_time_is_left_alone():
    with fired_passes() as fired:
        planner.compile(attention_loss(lambda s, real: jnp.where(real, s, LOWEST)), *inputs())
    assert "share" not in fired
