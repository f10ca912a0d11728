"""Padding and ignored labels are skipped at run time, and one plan serves every mask."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import planner
from planner import cost
from planner.emit import run_graph, run_op
from tests.helpers import (
    Reference,
    SmallMachine,
    assert_matches,
    by_path,
    normal,
    ops,
    switches,
    with_gradient,
)

BATCH, LENGTH, WIDTH, WORDS = 7, 16, 8, 96
LOWEST = float(np.finfo(np.float32).min)
POSITIONS = np.arange(LENGTH)
LENGTHS = np.array([[5], [16], [3], [9], [12], [2], [6]])
RIGHT = POSITIONS < LENGTHS
MASKS = {
    "right": RIGHT,
    "short": np.minimum(LENGTHS, 4) > POSITIONS,
    "left": RIGHT[:, ::-1],
    "holes": RIGHT & (POSITIONS % 3 != 1),
    "none": np.ones_like(RIGHT),
    "one example empty": RIGHT & (np.arange(BATCH) != 2)[:, None],
}
HIDE = {
    "select -1e9": lambda scores, shown: jnp.where(shown, scores, -1e9),
    "select -2.38e38": lambda scores, shown: jnp.where(~shown, -2.38e38, scores),
    "add the minimum": lambda scores, shown: scores + (1.0 - shown) * LOWEST,
    "add -inf": lambda scores, shown: scores + jnp.where(shown, 0.0, -jnp.inf),
}


@pytest.fixture(autouse=True)
def small_machine(quick_compiles):
    with (
        mock.patch("planner.api.target_for", lambda *_: SmallMachine()),
        # In models this small, pooling for four examples a slot is much of the work.
        mock.patch("planner.passes.compact._MOST_DENSE_SLOWDOWN", 10),
    ):
        yield


def make_params():
    names = ("query", "key", "value", "mlp")
    blocks = [{n: normal(4 * k + j, WIDTH, WIDTH) for j, n in enumerate(names)} for k in range(2)]
    return {"words": 8 * normal(9, WORDS, WIDTH), "blocks": blocks, "head": normal(10, WIDTH, 3)}


def encode(params, tokens, shown, hide, key=None, shift=0.0):
    x = params["words"][tokens]
    for block in params["blocks"]:
        scores = jnp.einsum("bqd,bkd->bqk", x @ block["query"], x @ block["key"]) / 8 + shift
        x = x + jax.nn.softmax(hide(scores, shown)) @ (x @ block["value"]) / 2
        x = x + jnp.tanh(x @ block["mlp"])
        if key is not None:
            key, draw = jax.random.split(key)
            x = jnp.where(jax.random.bernoulli(draw, 0.8, x.shape), x, 0)
    return x


def classifier(pool, hide=HIDE["select -1e9"], key=None):
    def loss(params, tokens, mask, shift=0.0):
        hidden = encode(params, tokens, mask[:, None], hide, key, shift)
        return jnp.square(pool(hidden, mask) @ params["head"]).mean()

    return loss


def first_token(hidden, _):
    return hidden[:, 0]


def masked_mean(hidden, mask):
    return (hidden * mask[..., None]).sum(1) / jnp.maximum(mask.sum(1, keepdims=True), 1)


TOKENS = np.random.default_rng(0).integers(WORDS, size=(BATCH, LENGTH))


@functools.lru_cache(1)
def _watched(plan):
    graph, counts = plan.runner.program.graph, []
    (attempt,) = (op for op in graph.ops if op.name == "while")

    def watching(op, captured, operands):
        results = run_op(op, captured, operands)
        if op.name == "while" and op in attempt.regions[0].ops:
            jax.debug.callback(lambda slots: counts.append(int(slots)), results[-2])
        return results

    def step(*leaves):
        with mock.patch("planner.emit.run_op", watching):
            return run_graph(graph, {}, *leaves)

    return jax.jit(step), counts


def runs(plan, *args):
    """The slots that each run of the loop over packed tiles fills."""
    step, counts = _watched(plan)
    counts.clear()
    jax.block_until_ready(step(*jax.tree.leaves(args)))
    jax.effects_barrier()
    return list(counts)


@functools.lru_cache(1)
def _plain(loss, has_aux):
    return jax.jit(jax.value_and_grad(loss, has_aux=has_aux))


def assert_exact(plan, loss, params, *args, has_aux=False):
    value, grads = _plain(loss, has_aux)(params, *args)
    paths = with_gradient(plan.trainable(params))
    expected = Reference(value, {path: by_path(grads)[path] for path in paths}, paths)
    assert_matches(plan(params, *args), expected)


@pytest.mark.parametrize("hide", HIDE)
def test_one_plan_serves_every_mask(hide):
    loss, params = classifier(masked_mean, HIDE[hide]), make_params()
    plan = planner.compile(loss, params, TOKENS, RIGHT)
    assert runs(plan, params, TOKENS, RIGHT) == [4]
    for name, mask in MASKS.items():
        if hide != "add -inf" or name != "one example empty":  # JAX gives NaN there
            assert_exact(plan, loss, params, TOKENS, mask)


def test_live_rows_fill_as_few_slots_as_they_can():
    params = make_params()
    plan = planner.compile(classifier(masked_mean), params, TOKENS, RIGHT)
    slots = {name: runs(plan, params, TOKENS, mask) for name, mask in MASKS.items()}
    # 53 real tokens fill 4 slots of 16. An empty example attends to all of its keys.
    assert slots == {
        **{"right": [4], "left": [4], "holes": [3], "short": [2]},
        **{"none": [BATCH], "one example empty": [5]},
    }
    assert plan.report.flops >= sum(map(cost.count_flops, plan.runner.program.untiled.ops))


def test_scores_below_the_fill_run_again_with_every_row():
    loss, params = classifier(first_token), make_params()
    plan = planner.compile(loss, params, TOKENS, RIGHT, np.float32(0))
    assert runs(plan, params, TOKENS, RIGHT, np.float32(-1e10))[1:] == [BATCH]
    assert_exact(plan, loss, params, TOKENS, RIGHT, np.float32(-1e10))


def test_a_shift_does_not_vouch_for_the_maximum_that_it_replaces():
    def loss(params, tokens, mask, last_mask):
        x = params["words"][tokens]
        for block, shown in zip(params["blocks"], (mask, last_mask), strict=True):
            scores = jnp.einsum("bqd,bkd->bqk", x @ block["query"], x @ block["key"]) / 8
            scores = jnp.where(POSITIONS[:, None] >= POSITIONS[None], scores, -1e9)
            scores = jnp.where(shown[:, None], scores, -jnp.inf)
            top = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
            exps = jnp.exp(scores - jnp.where(jnp.isfinite(top), top, 0))
            x = x + exps / jnp.maximum(exps.sum(-1, keepdims=True), 1) @ (x @ block["value"])
            x = x + jnp.tanh(x @ block["mlp"])
        return jnp.square(x[:, 0] @ params["head"]).mean()

    params = make_params()
    plan = planner.compile(loss, params, TOKENS, RIGHT, RIGHT)
    assert runs(plan, params, TOKENS, RIGHT, RIGHT) == [2]
    assert_exact(plan, loss, params, TOKENS, MASKS["left"], RIGHT)


def test_nans_that_the_model_looks_for_are_kept():
    def loss(params, tokens, mask):
        hidden = encode(params, tokens, mask[:, None], HIDE["select -1e9"])
        errors = jnp.square(hidden @ params["head"]).sum(-1) * mask
        return errors.mean(), jnp.nanmean(errors / mask, axis=1)

    params = make_params()
    plan = planner.compile(loss, params, TOKENS, RIGHT, has_aux=True)
    assert_exact(plan, loss, params, TOKENS, RIGHT, has_aux=True)


def test_strict_promotion_rules_do_not_stop_the_pass():
    loss = classifier(first_token)
    params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), make_params())
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert ops(planner.compile(loss, params, TOKENS, RIGHT), "while")


def test_dropout_draws_the_same_bits():
    loss, params = classifier(first_token, key=jax.random.key(3)), make_params()
    plan = planner.compile(loss, params, TOKENS, RIGHT)
    assert runs(plan, params, TOKENS, RIGHT) == [4]
    assert_exact(plan, loss, params, TOKENS, RIGHT)


@pytest.mark.parametrize(
    "pool", [lambda h, _: h.mean(1), lambda h, _: h[:, -1], lambda h, _: h.max(1)]
)
def test_padding_that_leaks_is_computed(pool):
    loss, params = classifier(pool), make_params()
    assert_exact(planner.compile(loss, params, TOKENS, RIGHT), loss, params, TOKENS, RIGHT)


@pytest.mark.parametrize(
    "pool",
    [
        lambda hidden, mask: hidden[jnp.arange(BATCH), mask.sum(1) - 1],
        lambda hidden, mask: jnp.einsum("btd,bt->bd", hidden, mask / LENGTH),
        lambda hidden, mask: jnp.einsum(
            "btd,bt->bd", hidden, jax.nn.softmax(jnp.where(mask, hidden[..., 0], -1e9))
        ),
    ],
    ids=["last real token", "mean as a product", "attention"],
)
def test_other_poolings_skip_padding(pool):
    loss, params = classifier(pool), make_params()
    plan = planner.compile(loss, params, TOKENS, RIGHT)
    assert runs(plan, params, TOKENS, RIGHT) == [4]
    for name in ("left", "holes", "one example empty"):
        assert_exact(plan, loss, params, TOKENS, MASKS[name])


def test_stacked_blocks_with_padded_queries_hidden_skip_padding():
    def loss(params, tokens, mask):
        def block(x, weights):
            scores = jnp.einsum("bqd,bkd->bqk", x @ weights["query"], x @ weights["key"]) / 8
            shown = mask[:, :, None] & mask[:, None]
            x = x + jax.nn.softmax(jnp.where(shown, scores, LOWEST)) @ (x @ weights["value"]) / 2
            return x + jnp.tanh(x @ weights["mlp"]), None

        hidden = jax.lax.scan(block, params["words"][tokens], params["blocks"])[0]
        return jnp.square(masked_mean(hidden, mask) @ params["head"]).mean()

    params = make_params()
    params["blocks"] = jax.tree.map(lambda *leaves: jnp.stack(leaves), *params["blocks"])
    plan = planner.compile(loss, params, TOKENS, RIGHT)
    assert runs(plan, params, TOKENS, RIGHT) == [4]
    for mask in MASKS.values():
        assert_exact(plan, loss, params, TOKENS, mask)


@pytest.mark.parametrize("repair", [lambda x: x, jnp.nan_to_num])
def test_one_examples_nan_stays_out_of_the_others_in_its_slot(repair):
    def loss(params, x, poison, mask):
        (block, _) = params["blocks"]
        scores = jnp.einsum("bqd,bkd->bqk", x @ block["query"], x @ block["key"])
        weights = jax.nn.softmax(jnp.where(mask[:, None], scores, -1e9))
        hidden = jnp.tanh(weights @ (x @ block["value"] + poison) @ block["mlp"])
        errors = jnp.square(repair(masked_mean(hidden, mask)) @ params["head"]).sum(-1)
        return errors.mean(), errors

    params, x = make_params(), normal(1, BATCH, LENGTH, WIDTH)
    poison = np.where(np.arange(BATCH) == 2, np.float32("nan"), 0)[:, None, None]
    plan = planner.compile(loss, params, x, poison, RIGHT, trainable="head", has_aux=True)
    assert runs(plan, params, x, poison, RIGHT)[1:] == [BATCH]
    errors = plan(params, x, poison, RIGHT)[0][1]
    np.testing.assert_allclose(errors, loss(params, x, poison, RIGHT)[1], rtol=32 * 2**-23)


def test_a_nan_between_two_examples_rows_does_not_reach_either():
    def loss(params, tokens, times, mask):
        x = params["words"][tokens]
        scores = jnp.einsum("bqd,bkd->bqk", x @ params["blocks"][0]["query"], x) / 8
        nearness = jnp.sqrt(1 - jnp.square(times[:, :, None] - times[:, None]))
        mixed = (jax.nn.softmax(jnp.where(mask[:, None], scores, -1e9)) * nearness) @ x
        return jnp.square(masked_mean(jnp.where(mixed > 0, mixed, 0), mask) @ params["head"]).mean()

    params, times = make_params(), np.zeros((BATCH, LENGTH), np.float32)
    times[:, 1] = 0.75 * (-1) ** np.arange(BATCH)
    plan = planner.compile(loss, params, TOKENS, times, RIGHT, trainable="head")
    assert runs(plan, params, TOKENS, times, RIGHT) == [4, BATCH]
    assert_exact(plan, loss, params, TOKENS, times, RIGHT)


def test_integers_that_look_like_masked_scores_are_left_alone():
    def loss(params, tokens, mask):
        hidden = encode(params, tokens, mask[:, None], HIDE["select -1e9"])
        hits = hidden.argmax(-1) + mask == tokens[:, :1]
        return jnp.square(hidden[:, 0] @ params["head"]).mean(), (hits & mask).sum()

    params = make_params()
    plan = planner.compile(loss, params, TOKENS % 8, RIGHT, has_aux=True)
    assert_exact(plan, loss, params, TOKENS % 8, RIGHT, has_aux=True)


def test_a_returned_quotient_keeps_its_nans():
    def loss(params, tokens, mask):
        hidden = encode(params, tokens, mask[:, None], HIDE["select -1e9"])
        errors = jnp.square(hidden @ params["head"]).sum(-1) * mask
        return errors.sum(), errors / mask

    params = make_params()
    (_, ratios), _ = planner.value_and_grad(loss, has_aux=True)(params, TOKENS, RIGHT)
    np.testing.assert_array_equal(np.isnan(ratios), ~RIGHT)


def test_a_mask_that_changes_in_a_nested_scan_is_not_taken_for_known():
    distance = abs(POSITIONS[:, None] - POSITIONS)

    def loss(params, tokens, mask):
        def block(x, window):
            scores = jnp.einsum("bqd,bkd->bqk", x @ params["blocks"][0]["query"], x)
            shown = mask[:, None] & (distance <= window)
            return jnp.tanh(x + jax.nn.softmax(jnp.where(shown, scores, -1e9)) @ x), None

        def blocks(x, _):
            return jax.lax.scan(block, x, jnp.array([1, 8]))[0], None

        hidden = jax.lax.scan(blocks, params["words"][tokens], length=2)[0]
        return jnp.square(masked_mean(hidden, mask) @ params["head"]).mean()

    params = make_params()
    plan = planner.compile(loss, params, TOKENS, RIGHT, trainable="head")
    assert_exact(plan, loss, params, TOKENS, RIGHT)


def test_a_softmax_that_takes_the_mask_itself_skips_padding():
    def loss(params, tokens, mask):
        x = params["words"][tokens]
        scores = jnp.einsum("bqd,bkd->bqk", x @ params["blocks"][0]["query"], x) / 8
        hidden = jnp.tanh(jax.nn.softmax(scores, where=mask[:, None]) @ x)
        return jnp.square(masked_mean(hidden, mask) @ params["head"]).mean()

    params = make_params()
    plan = planner.compile(loss, params, TOKENS, RIGHT, trainable=["words", "head"])
    assert runs(plan, params, TOKENS, RIGHT) == [4]
    for mask in MASKS.values():
        assert_exact(plan, loss, params, TOKENS, mask)


def test_aux_keeps_its_padded_rows():
    def loss(params, tokens, mask):
        hidden = encode(params, tokens, mask[:, None], HIDE["select -1e9"])
        return jnp.square(hidden[:, 0] @ params["head"]).mean(), hidden

    params = make_params()
    plan = planner.compile(loss, params, TOKENS, RIGHT, has_aux=True)
    assert_exact(plan, loss, params, TOKENS, RIGHT, has_aux=True)


def language_model(weigh, uses_mask):
    def loss(params, tokens, mask, labels):
        shown = jnp.tril(jnp.ones((1, LENGTH, LENGTH), bool)) & (
            mask[:, None] if uses_mask else True
        )
        logits = encode(params, tokens, shown, HIDE["select -2.38e38"]) @ params["words"].T / 8
        targets = jnp.maximum(labels, 0)[..., None]
        losses = -jnp.take_along_axis(jax.nn.log_softmax(logits), targets, -1)[..., 0]
        return weigh(losses, labels).sum() / jnp.maximum((labels != -100).sum(), 1)

    return loss


@pytest.mark.parametrize(
    ("weigh", "uses_mask"),
    [
        (lambda losses, labels: losses * (labels != -100), True),
        (lambda losses, labels: jnp.where(labels != -100, losses, 0), False),
        (lambda losses, labels: jnp.where(labels == -100, 0, losses), True),
        (lambda losses, labels: jnp.where(labels < WORDS, losses, 0) * (labels != -100), True),
    ],
)
def test_ignored_labels_skip_the_head_and_the_rows_after_them(weigh, uses_mask):
    loss, params = language_model(weigh, uses_mask), make_params()
    answers = np.where(RIGHT & (POSITIONS >= LENGTHS - 2), TOKENS, -100)
    plan = planner.compile(loss, params, TOKENS, RIGHT, answers, trainable=["words", "blocks"])
    assert runs(plan, params, TOKENS, RIGHT, answers) == [4]
    assert len(ops(plan, "while")) == 3  # the head has a loop of its own
    for mask in MASKS.values():
        for labels in (answers, np.where(mask, TOKENS, -100), TOKENS, np.full_like(TOKENS, -100)):
            assert_exact(plan, loss, params, TOKENS, mask, labels)


def test_two_gates_with_attention_between_them_stay_two():
    def loss(params, tokens, mask, first, last):
        hidden = params["words"][tokens] * first[..., None]
        scores = jnp.einsum("bqd,bkd->bqk", hidden + 1, hidden @ params["blocks"][0]["key"]) / 8
        weights = jax.nn.softmax(jnp.where(mask[:, None], scores, -1e9))
        return (jnp.tanh(weights @ hidden @ params["head"]).sum(-1) * last).mean()

    params, options = make_params(), {"trainable": ["words", "head"]}
    first, last = np.ones_like(RIGHT), RIGHT
    plan = planner.compile(loss, params, TOKENS, RIGHT, first, last, **options)
    assert runs(plan, params, TOKENS, RIGHT, first, last) == [4]
    assert_exact(plan, loss, params, TOKENS, MASKS["short"], MASKS["holes"], MASKS["left"])


def test_a_batch_of_masks_under_vmap():
    loss, params = classifier(first_token), make_params()
    step = planner.grad(loss, trainable="head")
    masks = np.stack([MASKS["right"], MASKS["left"]])
    got = jax.vmap(lambda mask: step(params, TOKENS, mask)["head"])(masks)
    want = jax.vmap(lambda mask: jax.grad(loss)(params, TOKENS, mask)["head"])(masks)
    np.testing.assert_allclose(got, want, rtol=0, atol=32 * 2**-23 * np.abs(want).max())


def test_a_model_with_no_mask_and_a_disabled_pass_are_left_alone():
    params = make_params()
    unmasked = classifier(first_token, hide=lambda scores, _: scores)
    assert not ops(planner.compile(unmasked, params, TOKENS, RIGHT), "while")
    with switches(disable="compact"):
        assert not ops(planner.compile(classifier(first_token), params, TOKENS, RIGHT), "while")
