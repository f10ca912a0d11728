"""`recompute` keeps little for the backward pass, and computes the rest again."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import planner
from ir.graph import Phase
from planner.cost import estimate
from planner.target import Target
from tests.helpers import checked_plan, fired_passes, normal, ops, switches
from tests.inspection import machine
from tests.models import batch, mlp_loss, mlp_params

pytestmark = pytest.mark.usefixtures("quick_compiles")

ROWS, WIDTH = 40, 16


@pytest.fixture(autouse=True)
def no_tiles(no_switches):
    with switches(disable="tile"):
        yield


def kept(plan):
    """The forward results that the backward pass reads."""
    graph = plan.runner.program.untiled
    made = {v for op in graph.ops if op.origin.phase is Phase.FORWARD for v in op.outputs}
    later = (op for op in graph.ops if op.origin.phase is not Phase.FORWARD)
    return made & {value for op in later for value in op.inputs}


def through_frozen_layers(activation):
    def loss(p, x):
        h = x + p["shift"]
        for weights in p["layers"]:
            h = activation(h @ weights)
        return jnp.sum(h)

    layers = [normal(k, WIDTH, WIDTH) for k in range(3)]
    params = {"shift": normal(7, WIDTH), "layers": layers}
    return checked_plan(loss, params, normal(8, ROWS, WIDTH), trainable="shift", expect=["shift"])


@pytest.mark.usefixtures("float64")
def test_a_relu_keeps_one_byte_an_entry():
    with machine(free_bytes=0, flops_per_second=1e9):
        plan = through_frozen_layers(jax.nn.relu)
    assert [v.dtype for v in kept(plan) if v.size >= ROWS * WIDTH] == [bool] * 3


@pytest.mark.usefixtures("float64")
def test_a_gelu_keeps_one_array():
    with machine(free_bytes=0, flops_per_second=1e9):
        plan = through_frozen_layers(jax.nn.gelu)
    assert sum(value.size >= ROWS * WIDTH for value in kept(plan)) == 3
    assert ops(plan, phase=Phase.RECOMPUTE)


def test_no_dequantised_weight_is_kept():
    width, depth = 1024, 8

    def loss(p, x):
        h = x + p["shift"]
        for codes, scales in p["layers"]:
            h = jnp.tanh(h @ (codes.astype(jnp.float32) * scales))
        return jnp.sum(h)

    vector = jax.ShapeDtypeStruct((width,), "float32")
    layer = jax.ShapeDtypeStruct((width, width), "int8"), vector
    params, x = {"shift": vector, "layers": [layer] * depth}, jnp.ones((8, width))
    plan = planner.compile(loss, params, x, trainable="shift")
    assert plan.report.temp_bytes < 2.5 * 4 * width**2


def scanned_loss(effect=lambda h: None):
    def layer(h, weights):
        effect(h)
        return h + jax.nn.gelu(h @ weights) @ weights.T, None

    return lambda p, x: jnp.sum(jnp.sin(lax.scan(layer, x, p["stack"], reverse=True)[0]))


def scanned_inputs():
    return {"stack": normal(0, 6, WIDTH, 4 * WIDTH) / 2}, normal(1, ROWS, WIDTH)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("bytes_worth_a_second", "wide_stacks"), [(1e13, 1), (1.0, 0)])
def test_a_scan_stacks_its_carry_and_at_most_its_products(bytes_worth_a_second, wide_stacks):
    with machine(free_bytes=0, bytes_worth_a_second=bytes_worth_a_second):
        plan = checked_plan(scanned_loss(), *scanned_inputs())
    assert sum(value.shape == (6, ROWS, 4 * WIDTH) for value in kept(plan)) == wide_stacks


def test_a_scan_with_an_effect_runs_it_once_a_trip():
    calls = []
    loss = scanned_loss(lambda h: jax.debug.callback(calls.append, h[0, 0]))
    with machine(free_bytes=0, bytes_worth_a_second=1.0):
        planner.grad(loss)(*scanned_inputs())
    jax.effects_barrier()
    assert len(calls) == 6


def thresholded(h):
    return jnp.where(h >= lax.stop_gradient(jnp.sort(h)[:, -3:-2]), h, 0)


@jax.custom_vjp
def row_maxima(h):
    return h.max(-1, keepdims=True)


row_maxima.defvjp(
    lambda h: (row_maxima(h), (h, row_maxima(h))),
    lambda saved, cotangent: (cotangent * (saved[0] == saved[1]),),
)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("choose", [lambda h: h.max(-1), thresholded, row_maxima])
def test_a_recomputed_value_is_never_compared_with_its_kept_maximum(choose):
    """XLA may round the two computations apart, and then no entry would get the gradient."""

    def loss(p, x):
        return jnp.sum(jnp.sin(choose(x * p["scale"] + jnp.sin(x))))

    with machine(free_bytes=0):  # Rows this wide make a maximum cheaper to keep than to repeat.
        plan = checked_plan(loss, {"scale": normal(0, 512)}, normal(1, ROWS, 512))
    producer = plan.runner.program.untiled.producers()

    def phase_of_sum(value):
        while producer[value].name != "add":
            value = max(producer[value].inputs, key=lambda operand: operand.size)
        return producer[value].origin.phase

    comparisons = {op for op in producer.values() if op.name in ("eq", "ge")}
    assert comparisons
    assert all(len(set(map(phase_of_sum, op.inputs))) == 1 for op in comparisons)


def test_dropout_draws_the_same_bits_again():
    def dropped(h):
        return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.6, h.shape), np.pi * h, 0)

    with machine(free_bytes=0, bytes_worth_a_second=1.0):
        plan = through_frozen_layers(dropped)
    assert ops(plan, phase=Phase.RECOMPUTE)


def test_a_small_step_is_left_alone():
    with fired_passes() as fired:
        planner.compile(mlp_loss, mlp_params(), batch())
    assert "recompute" not in fired


def test_a_product_is_repeated_only_where_that_saves_memory():
    def loss(params, x):
        return jnp.sum(jnp.tanh(jnp.tanh(x @ params["low"]) @ params["mid"]) @ params["head"])

    sizes = {"low": (128, 128), "mid": (128, 128), "head": (128, 8), "x": (64, 256, 128)}
    params = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in sizes.items()}
    x = params.pop("x")
    plan = planner.compile(loss, params, x, trainable="mid")
    with switches(disable="tile,recompute"):
        plain = planner.compile(loss, params, x, trainable="mid")
    # Which it is depends on what the version of JAX keeps for the derivative of `tanh`.
    repeats = bool(ops(plan, "dot_general", phase=Phase.RECOMPUTE))
    peaks = [estimate(each.runner.program.untiled, Target()).peak_bytes for each in (plan, plain)]
    assert repeats == (peaks[0] < peaks[1])
