import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import planner
from tests.helpers import assert_close, assert_trees_close, by_path, checked_plan, normal
from tests.inspection import machine, shapes_made

pytestmark = pytest.mark.usefixtures("quick_compiles")


def as_if_trained(params, scale=1.0):
    """A B of zeros would hide every fault in A."""
    leaves, structure = jax.tree.flatten(params)
    return structure.unflatten(
        scale * normal(seed, *leaf.shape, dtype=leaf.dtype) if path.endswith("lora_b") else leaf
        for seed, (path, leaf) in enumerate(zip(by_path(params), leaves, strict=True))
    )


def factors(params):
    return {path for path in by_path(params) if "/lora_" in path}


def mlp(dtype=jnp.float32):
    return {
        name: {"kernel": normal(seed, 48, 48, dtype=dtype), "bias": jnp.ones(48, dtype)}
        for seed, name in enumerate(["first", "second"])
    }


def mlp_loss(params, x):
    for layer in planner.merge_lora(params).values():
        x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
    return jnp.mean(x.astype(jnp.float32) ** 2)


def test_new_adapters_change_nothing_and_leave_vectors_alone():
    params = planner.add_lora(mlp(), "first", rank=2)
    assert factors(params) == {"first/kernel/lora_a", "first/kernel/lora_b"}
    assert_trees_close(planner.merge_lora(params), mlp(), tolerance=0)


def test_each_weight_and_key_gets_its_own_start():
    one, two = (planner.add_lora(mlp(), "*", key=jax.random.key(seed)) for seed in (1, 2))
    starts = [tree[name]["kernel"].lora_a for tree in (one, two) for name in tree]
    assert len({float(start[0, 0]) for start in starts}) == 4


@pytest.mark.parametrize(
    ("layout", "shape", "product"),
    [
        (None, (5, 7), "ir,ro->io"),
        ("oi", (7, 5), "ir,ro->oi"),
        ("ioo", (6, 3, 4), "ir,rhd->ihd"),
        ("iio", (3, 4, 6), "hdr,ro->hdo"),
        ("oio", (3, 6, 4), "ir,rhd->hid"),
        ("sio", (3, 5, 7), "sir,sro->sio"),
        ("wwio", (3, 3, 4, 5), "yxir,ro->yxio"),
    ],
)
def test_merging_adds_the_scaled_product(layout, shape, product):
    base = np.asarray(normal(9, *shape))
    params = as_if_trained(planner.add_lora({"m": base}, "m", rank=2, alpha=6, layout=layout))
    expected = base + 3 * np.einsum(product, params["m"].lora_a, params["m"].lora_b)
    assert_close(planner.merge_lora(params)["m"], expected)


def test_numpy_weights_and_leaves_that_are_no_arrays():
    params = planner.add_lora({"kernel": np.eye(4), "activation": jnp.tanh, "rate": 0.1}, "*")
    assert params["kernel"].lora_a.dtype == jnp.float32
    assert planner.merge_lora(params)["activation"] is jnp.tanh


def test_a_bias_for_each_head_is_no_weight():
    params = {"query": {"kernel": normal(0, 8, 2, 4), "bias": jnp.zeros((2, 4))}}
    assert len(factors(planner.add_lora(params, "query", layout="ioo"))) == 2


def test_only_adapters_train_by_default_and_no_dense_gradient_is_built():
    params = as_if_trained(planner.add_lora(mlp(), "*/kernel", rank=2))
    with machine():
        plan = checked_plan(mlp_loss, params, normal(5, 300, 48), expect=factors(params))
    assert (48, 48) not in shapes_made(plan, name="dot_general")


def by_scan(block, x, stack):
    return jax.lax.scan(lambda x, layer: (block(x, layer), None), x, stack)[0]


def by_index(block, x, stack):
    for index in range(len(stack)):
        x = block(x, stack[index])
    return x


def by_iterating(block, x, stack):
    return functools.reduce(block, stack, x)


@pytest.mark.parametrize("run", [by_scan, by_index, by_iterating])
@pytest.mark.parametrize(("layout", "trained"), [("sio", True), ("soi", np.s_[2:])])
def test_a_stack_builds_no_dense_gradient_either(run, layout, trained):
    def loss(params, x):
        stack = planner.merge_lora(params)["stack"]
        return jnp.mean(run(lambda x, kernel: jnp.tanh(x @ kernel), x, stack) ** 2)

    base = {"stack": normal(0, 3, 48, 48)}
    params = as_if_trained(planner.add_lora(base, "stack", rank=2, alpha=3, layout=layout))
    options = {"trainable": {"*/lora_*": trained}, "expect": factors(params)}
    with machine():
        plan = checked_plan(loss, params, normal(5, 300, 48), **options)
    assert not any(shape[-2:] == (48, 48) for shape in shapes_made(plan, name="dot_general"))


def test_bfloat16_weights_get_float32_adapters_and_stay_bfloat16():
    params = as_if_trained(planner.add_lora(mlp(jnp.bfloat16), "first", rank=2))
    assert params["first"]["kernel"].lora_a.dtype == jnp.float32
    assert planner.merge_lora(params)["first"]["kernel"].dtype == jnp.bfloat16
    x = normal(5, 16, 48, dtype=jnp.bfloat16)
    checked_plan(mlp_loss, params, x, expect=factors(params), tolerance=2**-5)


def test_shapes_alone_are_enough_to_plan():
    shapes = planner.add_lora(jax.eval_shape(mlp), "first", rank=2)
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(shapes))
    assert planner.merge_lora(shapes) == jax.eval_shape(mlp)
    params, x = planner.add_lora(mlp(), "first", rank=2), normal(5, 4, 48)
    assert_close(planner.compile(mlp_loss, shapes, x)(params, x)[0], mlp_loss(mlp(), x))


def test_a_trainer_moves_only_the_adapters_and_restores_them(tmp_path):
    def trainer():
        return planner.Trainer(mlp_loss, planner.add_lora(mlp(), "first"), optax.adam(0.01))

    first, second, x = trainer(), trainer(), normal(5, 4, 48)
    losses = [first.step(x) for _ in range(3)]
    assert losses[-1] < losses[0]
    np.testing.assert_array_equal(first.params["first"]["kernel"].base, mlp()["first"]["kernel"])
    first.save(tmp_path)
    second.restore(tmp_path)
    assert_trees_close(second.params, first.params, tolerance=0)


def test_a_model_that_gets_unmerged_weights_is_told_so():
    with pytest.raises(planner.PlanError, match="merge_lora"):
        jnp.ones(48) @ planner.add_lora(mlp(), "first")["first"]["kernel"]


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        ("frist", {}, "did you mean 'first'"),
        ("*/bias", {}, "no floating-point matrix"),
        ({"first/kernel": np.s_[:4]}, {}, "a part of 'first/kernel'"),
        ("adapted", {}, "'adapted/kernel' has an adapter already"),
        ("heads", {}, r"\(4, 2, 2\), so it needs a layout"),
        (["heads", "first"], {"layout": "ioo"}, "'first/kernel'.* does not fit"),
        ("tiny", {}, "round away"),
        ("first", {"rank": 0}, "rank is 0"),
        ("first", {"rank": 2.5}, "rank is 2.5"),
        ("first", {"alpha": float("nan")}, "alpha is nan"),
        ("first", {"layout": "ii"}, "layout is 'ii'"),
        ("heads", {"layout": "iso"}, "layout is 'iso'"),
    ],
)
def test_bad_requests_are_refused(targets, options, message):
    params = mlp() | {
        "adapted": planner.add_lora(mlp()["first"], "kernel"),
        "heads": {"kernel": jnp.ones((4, 2, 2))},
        "tiny": jnp.ones((4, 4), jnp.float8_e4m3fn),
    }
    with pytest.raises(planner.PlanError, match=message):
        planner.add_lora(params, targets, **options)
