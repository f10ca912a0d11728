"""Saying what trains: patterns, predicates, trees of bools, and parts of leaves."""

import collections
import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import planner
from tests.helpers import (
    assert_close,
    assert_matches,
    by_path,
    normal,
    reference,
    with_gradient,
)
from tests.models import batch, mlp_loss, mlp_params, mlp_plan

PARAMS = {
    "embed": normal(0, 10, 4),
    "blocks": [{"q": {"kernel": normal(k, 4, 4), "bias": normal(k, 4)}} for k in range(2)],
    "head": {"kernel": normal(3, 4, 3), "bias": normal(4, 3), "steps": jnp.arange(3)},
}
HEAD = {"head/kernel", "head/bias"}
FIRST, SECOND = ({f"blocks/{k}/q/kernel", f"blocks/{k}/q/bias"} for k in range(2))
ALL = {"embed"} | FIRST | SECOND | HEAD
BIASES = {path for path in ALL if path.endswith("bias")}


def sum_of_sines(params):
    return sum(jnp.sum(jnp.sin(leaf)) for leaf in jax.tree.leaves(params))


def plan_for(trainable, params=PARAMS, **options):
    return planner.compile(sum_of_sines, params, trainable=trainable, **options)


def selected(trainable, params=PARAMS):
    return with_gradient(plan_for(trainable, params).trainable(params))


@pytest.mark.parametrize(
    ("trainable", "paths"),
    [
        (None, ALL),
        (True, ALL),
        ("*", ALL),
        ("head", HEAD),
        ("head/", HEAD),
        ("head/*", HEAD),
        ("*/bias", BIASES),
        ("*bias", BIASES),
        ("blocks/*/bias", BIASES - HEAD),
        ("blocks/[1-9]", SECOND),
        ("blocks/?/q", FIRST | SECOND),
        (["blocks/1", "head"], SECOND | HEAD),
        (("blocks/1", "head"), SECOND | HEAD),
        ({"blocks", "!blocks/0"}, SECOND),
        ({"embed": 0, "head": 0}.keys(), {"embed"} | HEAD),
        (["*", "!*/bias"], ALL - BIASES),
        (["*", "!*/bias", "head"], ALL - BIASES | HEAD),
        (["!head", "*"], ALL),
        ("!embed", ALL - {"embed"}),
        (["*", "!head/steps"], ALL),
        ({"head": True}, HEAD),
        ({"*": True, "blocks": False}, {"embed"} | HEAD),
        ({"blocks": True, "!blocks/0": True}, SECOND),
        (lambda path, leaf: path.startswith("head"), HEAD),
        (lambda path, leaf: leaf.ndim == 1, BIASES),
        ({"embed": False, "blocks": False, "head": True}, HEAD),
        ({"head": False, "embed": False, "blocks": [np.False_, np.True_]}, SECOND),
        (jax.tree.map(lambda leaf: leaf.ndim == 1, PARAMS), BIASES),
    ],
)
def test_what_is_selected(trainable, paths):
    assert selected(trainable) == paths


def test_a_name_matches_whole_keys():
    params = {"blocks": [1.0] * 12, "head": 1.0, "header": 1.0}
    assert selected(["blocks/1", "head"], params) == {"blocks/1", "head"}


def test_a_key_that_looks_like_a_pattern_can_be_named():
    assert selected("w[0]", {"w[0]": 1.0, "w0": 1.0}) == {"w[0]"}


def test_bools_by_position_in_other_containers():
    pair = collections.namedtuple("Pair", "a b")
    assert selected([False, True], [1.0, (2.0, 3.0)]) == {"1/0", "1/1"}
    assert selected(pair(True, False), pair(1.0, 2.0)) == {"a"}
    assert selected({"a": True, "z": False}, collections.OrderedDict(z=1.0, a=2.0)) == {"a"}
    assert selected({0: False, 1: True}, {0: 1.0, 1: 2.0}) == {"1"}


@pytest.mark.parametrize(
    ("trainable", "message"),
    [
        ("haed", "'haed' matches no parameter; did you mean 'head'"),
        ("bias", r"did you mean '\*/bias'"),
        ("*/kernal", r"did you mean '\*/kernel'"),
        ("blocks.0.q", "did you mean 'blocks/0/q'"),
        (["head", "!embd"], "'embd' matches no parameter; did you mean 'embed'"),
        (["haed", "head", "blocks/7"], "(?s)'haed' matches no.*'blocks/7' matches no"),
        ("zzzzzz", "params has 'blocks'"),
        ("", "matches no parameter"),
        ("head/steps", "'head/steps', whose dtype int32"),
        ({"head/steps": np.s_[1:]}, "'head/steps', whose dtype int32"),
        ([], "Nothing is trainable"),
        ({}, "Nothing is trainable"),
        (False, "Nothing is trainable"),
        (["head", "!head"], "Nothing is trainable"),
        (lambda path, leaf: False, "Nothing is trainable"),
        (lambda path: True, r"\(path, leaf\)"),
        (3, "trainable holds 3"),
        (["head", None], "trainable holds None"),
        ([True, False], "no prefix of params"),
        ({"embed": True, "head": True, "blocks": [True]}, "no prefix of params"),
        ({"head": {"kernel": True}}, "no prefix of params"),
        ({"!head": np.s_[1:]}, "takes whole leaves away"),
        ({"blocks": np.s_[1:]}, "name them: 'blocks/1'"),
        ({"blocks/*": np.s_[1:]}, "name them: 'blocks/1'"),
        ({"embed": np.s_[10:]}, "'embed'.*empty"),
        ({"embed": np.s_[:11]}, "out of range"),
        ({"embed": np.s_[::0]}, "step cannot be zero"),
        ({"embed": np.s_[:, :, :]}, "3 axes"),
        ({"embed": np.s_[..., ...]}, "no position"),
        ({"embed": np.s_[None]}, "does not fit 'embed'"),
        ({"embed": np.s_[[1, 2], [0, 1]]}, "on one axis"),
        ({"embed": np.array([3, 10])}, "10 is out of range"),
        ({"embed": np.array([9, -1])}, "repeats position 9"),
        ({"embed": np.array([1.5])}, "no position"),
        ({"embed": np.array([[1]])}, "no position"),
        ({"embed": np.array([], int)}, "empty"),
        ({"embed": np.ones(3, bool)}, "mask of 3"),
        ({"embed": "all"}, "does not fit 'embed'"),
    ],
)
def test_a_bad_selection_is_refused(trainable, message):
    with pytest.raises(planner.PlanError, match=message):
        plan_for(trainable)


@pytest.mark.parametrize(
    "layers",
    [[normal(0, 4, 3), normal(1, 3, 2)], [{"w": normal(0, 4, 3)}], (normal(0, 4), normal(1, 4))],
    ids=["unequal kernels", "one layer", "a tuple"],
)
def test_a_part_of_any_list_of_layers_is_refused(layers):
    with pytest.raises(planner.PlanError, match="name them: 'blocks/"):
        plan_for({"blocks": np.s_[1:]}, {"blocks": layers})


def test_a_part_may_cover_a_kernel_and_its_bias():
    params = {"head": (normal(0, 4, 3), normal(1, 3))}
    assert selected({"head": np.s_[..., 1:]}, params) == {"head/0", "head/1"}


def test_two_leaves_with_one_path_are_refused():
    with pytest.raises(planner.PlanError, match="Two leaves of params have the path 'a/b'"):
        plan_for(None, {"a/b": 1.0, "a": {"b": 2.0}})


PARTS = [
    np.s_[4:],
    np.s_[:-3],
    np.s_[:],
    np.s_[1::3],
    np.s_[::-1],
    np.s_[7:2:-2],
    np.s_[:, 1:3],
    np.s_[..., -1],
    np.s_[2, 1],
    np.s_[3],
    np.s_[1:3, [3, 0]],
    np.s_[np.array([8, 2]), 1:],
    np.array([7, 9]),
    np.array([-1, 0, 4]),
    np.array([5], np.uint8),
    np.arange(10) % 3 == 0,
    jnp.array([9, 7]),
    [2, 1],
    range(2, 5),
]


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("part", PARTS, ids=str)
def test_a_part_has_a_slice_for_its_gradient_and_only_it_is_updated(part):
    whole, plan = np.asarray(PARAMS["embed"]), plan_for({"embed": part})
    grads = plan(PARAMS)[1]
    entry = grads["embed"]
    assert isinstance(entry, planner.Slice)
    assert jax.tree.leaves(grads) == [entry.value]
    assert_close(entry.value, np.cos(whole)[part])
    for array in (whole, PARAMS["embed"]):
        np.testing.assert_array_equal(array[entry.index], whole[part], strict=True)
    assert jax.tree.structure(plan.trainable(PARAMS)) == jax.tree.structure(grads)
    assert {entry.index} == {plan.trainable(PARAMS)["embed"].index}
    want = whole.copy()
    want[part] += entry.value
    np.testing.assert_array_equal(jax.jit(planner.apply_updates)(PARAMS, grads)["embed"], want)


@pytest.mark.parametrize("prune", [True, False])
def test_parts_and_whole_leaves_mix_and_later_patterns_win(prune):
    trainable = {"blocks/*/kernel": np.s_[2:], "blocks/0": True, "embed": True, "emb*": [7, 9]}
    plan = plan_for(trainable, prune=prune)
    results = plan(PARAMS)
    kinds = {path: isinstance(g, planner.Slice) for path, g in by_path(results[1]).items()}
    assert {path for path, is_part in kinds.items() if is_part} == {"embed", "blocks/1/q/kernel"}
    paths = FIRST | {"embed", "blocks/1/q/kernel"}
    assert_matches(results, reference(sum_of_sines, PARAMS, paths=paths))
    assert set(plan.check(PARAMS)) == paths
    assert "part [[7, 9]]" in plan.why("embed")


def test_a_slice_does_not_broadcast_over_the_whole():
    entry = planner.Slice(jnp.ones((1, 4)), np.s_[:1])
    with pytest.raises(TypeError):
        PARAMS["embed"] + entry
    with pytest.raises((TypeError, ValueError)):
        optax.apply_updates({"embed": PARAMS["embed"]}, {"embed": entry})


def test_a_slice_survives_copying():
    entry = planner.Slice(np.ones((2, 3)), np.s_[np.array([7, 9]), 1:])
    for twin in (
        copy.deepcopy(entry),
        pickle.loads(pickle.dumps(entry)),
        jax.jit(lambda s: s)(entry),
    ):
        assert {twin.index} == {entry.index}
        np.testing.assert_array_equal(twin.value, entry.value)


def test_weight_decay_leaves_what_is_frozen_alone():
    params, optimizer = mlp_params(), optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.1))
    plan = mlp_plan({"top": True, "mid/w": np.s_[2:]})
    state = optimizer.init(plan.trainable(params))
    updates, _ = optimizer.update(plan(params, batch())[1], state, plan.trainable(params))
    new = planner.apply_updates(params, updates)
    assert new["low"]["w"] is params["low"]["w"]
    np.testing.assert_array_equal(new["mid"]["w"][:2], params["mid"]["w"][:2])
    assert np.all(new["mid"]["w"][2:] != params["mid"]["w"][2:])
    assert mlp_loss(new, batch()) < mlp_loss(params, batch())


def test_updates_keep_the_type_of_the_leaf():
    params = {"a": jnp.ones(2, jnp.bfloat16), "b": np.ones(2, np.float16)}
    new = planner.apply_updates(params, {"a": jnp.ones(2), "b": planner.Slice(jnp.ones(()), 1)})
    assert (new["a"].dtype, new["b"].dtype) == (jnp.bfloat16, jnp.float16)
    assert (new["a"].tolist(), new["b"].tolist(), params["b"].tolist()) == ([2, 2], [1, 2], [1, 1])


@pytest.mark.parametrize(
    ("updates", "message"),
    [
        ({"v": None}, "tree of params"),
        ({"w": jnp.ones(1)}, r"'w' has shape \(1,\)"),
        ({"w": planner.Slice(jnp.ones(3), np.s_[1:])}, r"'w' has shape \(3,\)"),
        ({"w": planner.Slice(jnp.ones(1), np.array([5]))}, "does not fit 'w'"),
        ({"w": {"inner": jnp.ones(3)}}, "'w' is a dict"),
    ],
)
def test_updates_that_do_not_fit_are_refused(updates, message):
    with pytest.raises(planner.PlanError, match=message):
        planner.apply_updates({"w": jnp.ones(3)}, updates)


def test_only_a_dict_of_linens_collections_keeps_its_statistics_from_training():
    def loss(tree):
        return sum(jax.tree.leaves(tree))

    variables = {"params": {"w": 1.0}, "batch_stats": {"mean": 1.0}}
    for trainable in None, "*":
        grads = planner.grad(loss, trainable=trainable)(variables)
        assert grads == {"params": {"w": 1}, "batch_stats": {"mean": None}}
    assert planner.grad(loss)({"params": 1.0, "head": 1.0}) == {"params": 1, "head": 1}
