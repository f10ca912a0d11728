"""`planner.stage`: where the prefix ends, what is stored, and that the halves make the whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import planner
from tests.helpers import assert_trees_close, normal, switches

pytestmark = pytest.mark.usefixtures("quick_compiles")

BATCH, TOKENS, WIDTH = 4, 5, 8
PARAMS = {
    "first": normal(0, WIDTH, WIDTH),
    "second": normal(1, WIDTH, WIDTH),
    "head": normal(2, WIDTH, 3),
}
X, Y = normal(3, 11, TOKENS, WIDTH), normal(4, 11, 3)
SEQUENCE, VECTOR = (TOKENS, WIDTH), (WIDTH,)


def probe(between=lambda h, **_: h):
    def loss(params, x, y, **keywords):
        h = between(jax.nn.relu(x @ params["first"]), **keywords)
        return jnp.mean((jnp.tanh(h @ params["second"]).mean(1) @ params["head"] - y) ** 2)

    return loss


def staged(loss, params=PARAMS, trainable="head", sizes=(BATCH,), **keywords):
    """Checks the halves against the whole, on a batch of shuffled examples."""
    halves = planner.stage(loss, params, X[:BATCH], Y[:BATCH], trainable=trainable, **keywords)
    features = halves.prefix(params, X, Y)
    rest = planner.value_and_grad(lambda *a: halves.rest(*a, **keywords), trainable=trainable)
    whole = planner.value_and_grad(lambda *a: loss(*a, **keywords), trainable=trainable)
    for size in sizes:
        rows = np.array([10, 2, 7, 0, 5, 9])[:size]
        got = rest(params, [each[rows] for each in features], X[rows], Y[rows])
        assert_trees_close(got, whole(params, X[rows], Y[rows]))
    return halves


def shapes(halves):
    return [each.shape for each in halves.features]


def test_a_probe_stores_one_vector_for_batches_of_any_smaller_size():
    halves = staged(probe(), sizes=(BATCH, 3, 1))
    assert shapes(halves) == [VECTOR] and halves.bytes_per_example == 4 * WIDTH
    assert not halves.unstaged_sizes
    assert "float32[8]: 32 B an example" in str(halves)


def test_the_rest_has_only_the_later_layers():
    halves = planner.stage(probe(), PARAMS, X, Y, trainable="head")
    plan = planner.compile(halves.rest, PARAMS, halves.prefix(PARAMS, X, Y), X, Y, trainable="head")
    assert list(plan.graph) == ["head"]


@pytest.mark.parametrize("rows", [(-1, TOKENS, WIDTH), (-1, WIDTH)], ids=["apart", "merged"])
def test_a_token_picked_after_the_head_is_all_that_is_stored(rows):
    def loss(params, x, y):
        logits = jax.nn.relu(x @ params["first"]).reshape(rows) @ params["head"]
        return jnp.mean((logits.reshape(len(x), TOKENS, 3)[:, 0] - y) ** 2)

    assert staged(loss).bytes_per_example == 4 * WIDTH


def test_a_frozen_teacher_is_stored_as_its_outputs():
    def loss(params, x, y):
        teacher = jax.nn.softmax(jnp.tanh(x @ params["first"]).mean(1) @ params["second"][:, :3])
        return -jnp.mean(teacher * jax.nn.log_softmax(x.mean(1) @ params["head"]))

    assert (3,) in shapes(staged(loss))


def test_a_cheap_op_that_widens_is_run_again():
    def loss(params, x, y):
        h = jnp.tile((x @ params["first"]).mean(1)[:, None], (1, 3, 1))
        return jnp.mean((h @ params["head"] - y[:, None]) ** 2)

    assert staged(loss).bytes_per_example == 4 * WIDTH


KEY = jax.random.key(0)
ENDINGS = {
    "dropout": lambda h, key: h * jax.random.bernoulli(key, 0.5, h.shape),
    "a fixed mask for the batch": lambda h, key: h * jax.random.bernoulli(KEY, 0.5, h.shape),
    "batch statistics": lambda h, key: h - h.mean(0),
    "a neighbour": lambda h, key: h + jnp.roll(h, 1, 0),
    "a reversal": lambda h, key: h[::-1],
    "a running sum": lambda h, key: jnp.cumsum(h, 0),
    "a count": lambda h, key: h * jnp.arange(len(h))[:, None, None],
    "a constant": lambda h, key: h * np.arange(len(h), dtype=np.float32)[:, None, None],
    "all pairs": lambda h, key: jnp.einsum("atd,btd->ab", h, h)[..., None].mean(1)[..., None] * h,
    "a callback": lambda h, key: h * jax.pure_callback(lambda: np.float32(2), jnp.float32(0)),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_the_prefix_ends_where_an_example_is_no_longer_alone(name):
    halves = staged(probe(ENDINGS[name]), key=KEY)
    assert shapes(halves) == [SEQUENCE] and "'first'" in str(halves)


@pytest.mark.parametrize(
    "repeated",
    [
        lambda token, count: jnp.broadcast_to(token, (count, 1, WIDTH)),
        lambda token, count: jnp.tile(token, (count, 1, 1)),
        lambda token, count: jnp.repeat(token, count, axis=0),
    ],
    ids=["broadcast", "tile", "repeat"],
)
def test_what_is_the_same_for_every_example_does_not_end_it(repeated):
    def between(h):
        start = repeated(PARAMS["first"][None, :1], len(h))
        h = jnp.concatenate([start, h], 1) + np.ones((len(h), 1, 1), np.float32)
        return jnp.tanh(h.reshape(-1, WIDTH)).reshape(h.shape)

    halves = staged(probe(between), sizes=(3,))
    assert shapes(halves) == [VECTOR] and not halves.unstaged_sizes


@pytest.mark.parametrize(
    "between",
    [lambda h: h / len(h), lambda h: h if len(h) == BATCH else -h],
    ids=["a number", "a branch"],
)
def test_a_prefix_that_reads_the_batch_size_serves_only_that_size(between):
    assert staged(probe(between), sizes=(BATCH, 3)).unstaged_sizes == {3}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpointed"])
def test_the_frozen_trips_of_a_scan_are_in_the_prefix(wrap):
    def loss(params, x, y):
        h, _ = lax.scan(lambda h, w: (jax.nn.relu(h @ w) + h, None), x, params["stack"])
        return jnp.mean((h.mean(1) @ params["head"] - y) ** 2)

    params = {"stack": normal(5, 5, WIDTH, WIDTH), "head": PARAMS["head"]}
    halves = staged(wrap(loss), params, {"stack": np.s_[3:], "head": True}, sizes=(BATCH, 3))
    assert shapes(halves) == [SEQUENCE] and not halves.unstaged_sizes


def test_a_trained_weight_behind_stop_gradient_is_not_frozen():
    def loss(params, x, y):
        target = lax.stop_gradient(jnp.tanh(x @ params["first"]))
        return jnp.mean((x @ params["first"] - target) ** 2)

    halves = staged(loss, trainable="first")
    assert not halves.features and "the trainable 'first'" in halves.reason


def test_a_custom_rule_in_the_rest_keeps_its_gradient():
    rounded = jax.custom_jvp(lambda z: jnp.round(z))
    rounded.defjvps(lambda tangent, *_: tangent)

    def loss(params, x, y):
        return jnp.mean((rounded(jnp.tanh(x @ params["first"]).sum(1) @ params["head"]) - y) ** 2)

    assert shapes(staged(loss)) == [VECTOR]


def test_a_custom_rule_that_closes_over_the_trace_is_left_whole():
    def loss(params, x, y):
        scaled = jax.custom_vjp(lambda z: z)
        scaled.defvjp(lambda z: (z, None), lambda _, g: (g * y,))
        return jnp.mean(scaled(jnp.tanh(x @ params["first"]).sum(1) @ params["head"]) ** 2)

    assert "in pieces" in staged(loss).reason


def test_a_zero_gradient_stays_a_gradient():
    def loss(params, x, y):
        prompt = jnp.broadcast_to(params["second"][:1], (len(x), 1, WIDTH))
        h = jnp.concatenate([prompt, jnp.tanh(x @ params["first"])], 1)
        return jnp.mean((h[:, -1] @ params["head"] - y) ** 2)

    assert staged(loss, trainable=["second", "head"]).features


def test_an_effect_runs_in_each_step_and_not_in_the_prefix():
    seen = []

    def between(h):
        jax.debug.callback(lambda h: seen.append(len(h)), h)
        return h

    staged(probe(between))
    jax.effects_barrier()
    assert seen == [BATCH, BATCH]  # the rest, and the whole


@pytest.mark.parametrize("switch", [{"no_prune": 1}, {"disable": "stage"}], ids=str)
def test_a_switch_turns_it_off(switch):
    with switches(**switch):
        halves = staged(probe())
    assert not halves.features and "PLANNER_DISABLE" in str(halves)


def test_wrong_calls_are_explained():
    with pytest.raises(planner.PlanError, match=r"args/1 has shape \(3, 3\)"):
        planner.stage(probe(), PARAMS, X, Y[:3], trainable="head")
    halves = planner.stage(probe(), PARAMS, X, Y, trainable="head")
    features = halves.prefix(PARAMS, X, Y)
    with pytest.raises(planner.PlanError, match="cut to the same rows"):
        halves.rest(PARAMS, features, X[:3], Y[:3])
    with pytest.raises(planner.PlanError, match="another tree"):
        halves.rest(PARAMS, features, X)
    with pytest.raises(planner.PlanError, match="outside any jit"):
        jax.jit(halves.prefix)(PARAMS, X, Y)
