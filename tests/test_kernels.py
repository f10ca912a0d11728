"""cuDNN attention and Pallas calls stay whole in a plan, on a GPU or with stand-ins for one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas

import planner
from ir import fused_attention
from planner.target import GPU
from tests import cudnn
from tests.helpers import checked_plan, forcing, normal, ops, switches

BATCH, LENGTH, HEADS, FEATURES = 4, 256, 2, 16
WIDTH = HEADS * FEATURES
TOLERANCE = 4 * float(jnp.finfo(jnp.bfloat16).eps)
ON_GPU = jax.default_backend() == "gpu"

SEES = np.random.default_rng(0).random((BATCH, 1, LENGTH, LENGTH)) < 0.7
SEES |= np.eye(LENGTH, dtype=bool)
LENGTHS = np.array([256, 70, 130, 200], np.int32)
OPTIONS = {
    "unmasked": {},
    "causal": {"is_causal": True},
    "window": {"is_causal": True, "local_window_size": (31, 0)},
    "masked": {"is_causal": True, "mask": SEES},
    "lengths": {"is_causal": True, "query_seq_lengths": LENGTHS, "key_value_seq_lengths": LENGTHS},
}


@pytest.fixture(autouse=True)
def attention_kernels():
    with cudnn.available():
        yield


def decoder_inputs():
    shapes = {"query": (WIDTH, WIDTH), "key_value": (WIDTH, 2 * FEATURES)}
    blocks = [
        {name: normal(2 * i + k, *shape) for k, (name, shape) in enumerate(shapes.items())}
        for i in range(2)
    ]
    x = normal(9, BATCH, LENGTH, WIDTH) * LENGTH**0.5
    return jax.tree.map(lambda array: array.astype(jnp.bfloat16), ({"blocks": blocks}, x))


def decode(params, x, **options):
    for block in params["blocks"]:
        query = (x @ block["query"]).reshape(BATCH, LENGTH, HEADS, FEATURES)
        key, value = jnp.split((x @ block["key_value"])[:, :, None], 2, axis=-1)
        mixed = jax.nn.dot_product_attention(query, key, value, implementation="cudnn", **options)
        x += mixed.reshape(x.shape)
    return jnp.square(x.astype(jnp.float32)).mean(-1)


def query_shapes(plan, name):
    return {op.inputs[0].shape[:2] for op in ops(plan, name)}


@pytest.mark.parametrize("kind", OPTIONS)
def test_attention_kernels_run_on_tiles_of_the_batch(kind):
    with forcing(like=GPU):
        plan = checked_plan(
            lambda params, x: decode(params, x, **OPTIONS[kind]).mean(),
            *decoder_inputs(),
            tolerance=TOLERANCE,
        )
    for name in fused_attention.NAMES:
        assert len(ops(plan, name)) == 2
        assert query_shapes(plan, name) == {(1, LENGTH)}


@pytest.mark.parametrize(
    ("kind", "length"),
    [("causal", 128), ("window", 128), ("masked", 128), ("unmasked", 256), ("lengths", 256)],
)
def test_causal_attention_stops_after_the_last_position_read(kind, length):
    plan = checked_plan(
        lambda params, x: decode(params, x, **OPTIONS[kind])[:, 40:67].mean(),
        *decoder_inputs(),
        tolerance=TOLERANCE,
    )
    for name in fused_attention.NAMES:
        assert query_shapes(plan, name) == {(BATCH, length)}


def test_early_positions_get_gradients_from_later_queries():
    params, x = decoder_inputs()
    plan = checked_plan(
        lambda params: decode(params, params["x"], is_causal=True).mean(),
        params | {"x": x},
        trainable={"x": np.s_[:, :8]},
        expect=["x"],
        tolerance=TOLERANCE,
    )
    assert query_shapes(plan, fused_attention.BACKWARD) == {(BATCH, LENGTH)}


@pytest.mark.parametrize("length", [LENGTH, 64])
def test_a_bias_that_examples_share_gets_its_whole_gradient(length):
    params, x = decoder_inputs()
    params["bias"] = normal(7, 1, HEADS, LENGTH, LENGTH, dtype=jnp.bfloat16)
    with forcing(like=GPU):
        plan = checked_plan(
            lambda p, x: decode(p, x, bias=p["bias"], is_causal=True)[:, :length].mean(),
            params,
            x,
            tolerance=TOLERANCE,
        )
    assert query_shapes(plan, fused_attention.BACKWARD) == {(BATCH, length)}


def test_attention_with_dropout_keeps_its_shape():
    def loss(query):
        mixed = cudnn.cudnn.dot_product_attention(
            query, query, query, dropout_rate=0.1, mask_type=cudnn.cudnn.MaskType.CAUSAL
        )
        return jnp.square(mixed[:, :8].astype(jnp.float32)).sum()

    query = jax.ShapeDtypeStruct((BATCH, LENGTH, HEADS, FEATURES), jnp.bfloat16)
    with forcing(like=GPU):
        plan = planner.compile(lambda params: loss(params["query"]), {"query": query})
    for name in fused_attention.NAMES:
        assert query_shapes(plan, name) == {(BATCH, LENGTH)}


def test_frozen_attention_has_no_backward_kernel():
    with switches(disable="tile"):
        plan = checked_plan(
            lambda params, x: decode(params, x, is_causal=True).mean(),
            *decoder_inputs(),
            trainable="blocks/1",
            expect=["blocks/1/query", "blocks/1/key_value"],
            tolerance=TOLERANCE,
        )
    assert len(ops(plan, fused_attention.FORWARD)) == 2
    assert len(ops(plan, fused_attention.BACKWARD)) == 1


def centred(x):
    """Takes the mean over examples off each, in one Pallas call: a tile would get another mean."""

    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] - x_ref[...].mean(axis=0, keepdims=True)

    call = functools.partial(pallas.pallas_call, kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))
    if not ON_GPU:
        return call(interpret=True)(x)
    from jax.experimental.pallas import triton

    return call(compiler_params=triton.CompilerParams())(x)


@pytest.mark.parametrize(
    ("trainable", "calls"), [(["first", "second"], 2), (["second"], 1)], ids=["below", "above"]
)
def test_a_pallas_call_runs_once_and_whole(trainable, calls):
    layer = jax.custom_vjp(centred)
    layer.defvjp(lambda x: (centred(x), None), lambda _, cotangent: (centred(cotangent),))

    def loss(params, x):
        return jnp.square(jnp.tanh(layer(jnp.tanh(x @ params["first"]))) @ params["second"]).sum()

    params = {"first": normal(0, 16, 32), "second": normal(1, 32, 16)}
    with forcing(like=GPU):
        plan = checked_plan(loss, params, normal(2, 8, 16), trainable=trainable, expect=trainable)
    assert [op.inputs[0].shape for op in ops(plan, "pallas_call")] == [(8, 32)] * calls
