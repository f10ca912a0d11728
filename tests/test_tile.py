"""`tile` runs a batch a few examples at a time, where that pays."""

import jax
import jax.numpy as jnp
import pytest

import planner
from ir.graph import Phase
from tests.helpers import checked_plan, fired_passes, forcing, normal, ops, switches
from tests.models import batch, mlp_loss, mlp_params, shapes_of

pytestmark = pytest.mark.usefixtures("quick_compiles")

HIDDEN = 24


def wide_params():
    return {"up": normal(0, 4, HIDDEN), "down": normal(1, HIDDEN, 4)}


def wide_loss(middle=lambda h: h, top=lambda y: jnp.mean(y**2)):
    """Of `x` shaped (batch, 6, 4), with activations much larger than the weights."""
    return lambda p, x: top(middle(jnp.tanh(x @ p["up"])) @ p["down"])


def examples(size):
    return normal(2, size, 6, 4)


def has_whole_hidden_product(plan, size):
    values = (v for op in ops(plan, "dot_general") for v in (*op.inputs, *op.outputs))
    return any(value.size == size * 6 * HIDDEN for value in values)


def dropout(h):
    return jnp.where(jax.random.bernoulli(jax.random.key(1), 0.7, h.shape), h / 0.7, 0)


def contrastive(y):
    pooled = y.mean(1)
    return -jnp.trace(jax.nn.log_softmax(pooled @ pooled[::-1].T))


LOSSES = {
    "plain": wide_loss(),
    "dropout": wide_loss(dropout),
    "layer norm": wide_loss(jax.nn.standardize),
    "live batch norm": wide_loss(lambda h: jnp.sin(jax.nn.standardize(h, axis=(0, 1)))),
    "contrastive": wide_loss(top=contrastive),
    "not a mean": wide_loss(top=lambda y: jnp.sqrt(jnp.sum(y**2))),
    "weights by position": wide_loss(top=lambda y: jnp.sum(y.T**2 * jnp.arange(len(y)))),
    "undefined at zero": wide_loss(lambda h: h / jnp.linalg.norm(h, axis=-1, keepdims=True)),
}
# Something must be kept whole between their loops.
COUPLED = ("live batch norm", "contrastive", "not a mean")


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("size", [13, 32])
@pytest.mark.parametrize("name", LOSSES)
def test_tiles_are_exact_at_any_batch_size(name, size):
    with forcing():
        plan = checked_plan(LOSSES[name], wide_params(), examples(size), tolerance=1e-13)
    assert plan.report.tile_counts
    assert name in COUPLED or not has_whole_hidden_product(plan, size)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("seed", range(6))
def test_any_size_of_tile_is_exact(seed):
    with forcing(seed):
        checked_plan(LOSSES["dropout"], wide_params(), examples(23), tolerance=1e-13)


def test_aux_comes_back_whole_and_in_order():
    def loss(p, x):
        y = jnp.tanh(x @ p["up"]) @ p["down"]
        return jnp.mean(y**2), (y, y.argmax(-1), (y > 0).sum(), y.max())

    with forcing():
        assert checked_plan(loss, wide_params(), examples(13), has_aux=True).report.tile_counts


def test_tiles_accumulate_in_float32():
    """Once a bfloat16 sum holds the first row's share, it would lose each later tile's."""
    params = {"w": jnp.eye(4, dtype=jnp.bfloat16)}
    x = jnp.ones((2048, 4), jnp.bfloat16).at[0].set(256)

    def loss(p, x):
        return jnp.sum(jnp.square(x @ p["w"]), dtype=jnp.float32)

    with forcing():
        plan = planner.compile(loss, params, x)
    assert max(loop.params["length"] for loop in ops(plan, "scan")) >= 16  # it may be nested
    assert jnp.all(plan(params, x)[1]["w"] == jnp.bfloat16(2 * (256**2 + 2047)))


def test_a_large_batch_is_tiled_unasked_and_needs_less_memory():
    args = mlp_loss, *shapes_of((mlp_params(128),)), jax.ShapeDtypeStruct((1 << 16, 128), "float32")
    tiled = planner.compile(*args)
    with switches(disable="tile"):
        whole = planner.compile(*args)
    assert 8 * tiled.report.temp_bytes < whole.report.temp_bytes
    assert tiled.report.flops == pytest.approx(whole.report.flops, rel=0.01)


def test_a_small_step_is_left_alone():
    with fired_passes() as fired:
        planner.compile(mlp_loss, mlp_params(), batch(64))
    assert "tile" not in fired


def test_a_step_for_several_devices_is_left_alone():
    with forcing(is_one_device=False), fired_passes() as fired:
        planner.compile(wide_loss(), wide_params(), examples(32))
    assert "tile" not in fired


def test_a_backward_convolution_that_is_not_lowered_stays_out_of_loops():
    def loss(p, x):
        return jnp.sum(jnp.sin(jax.lax.conv(jnp.sin(x * p["scale"]), p["kernel"], (1,), "SAME")))

    params = {"kernel": normal(0, 6, 6, 3), "scale": normal(1, 4)}
    with forcing(), switches(disable="lower"):
        plan = checked_plan(loss, params, examples(16))
    backward = ops(plan, "conv_general_dilated", phase=Phase.BACKWARD)
    assert len(backward) == 2
    assert set(backward) <= set(plan.runner.program.graph.ops)
