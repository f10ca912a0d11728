"""What the planner decides for a GPU. Plans are made from shapes, so no GPU is needed."""

from dataclasses import replace
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import planner
from benchmarks.models import resnet, untrained, vit
from benchmarks.rows import language, vision
from benchmarks.rows.row import as_shapes
from ir.graph import Phase
from planner import cost
from planner.target import GPU, Target, platform_target, target_for
from tests.helpers import checked_plan, forcing, normal, ops, switches
from tests.inspection import machine, shapes_made

VOCABULARY = 128_256


def planned_for(target, make_row):
    row = as_shapes(make_row)
    with machine(**vars(target)):
        return planner.compile(row.loss, row.params, *row.args, trainable=row.trainable)


def llama(batch=4, length=2048):
    return language.lora(batch, length, padded=True, load=partial(untrained.llama, False, depth=8))


def small_resnet(batch=256):
    make = partial(untrained.resnet50, depths=(1, 1))
    return vision.large_classifier(batch, 224, logits=resnet.logits, make=make, trainable=["*"])


def small_vit(batch=256):
    make = partial(untrained.vit_base, depth=2)
    return vision.large_classifier(batch, 224, logits=vit.logits, make=make, trainable=["blocks"])


def product_seconds(plan):
    """The arithmetic of each product with the vocabulary."""
    products = [op for op in ops(plan, "dot_general") if VOCABULARY in op.inputs[1].shape]
    return [cost.count_flops(op) / GPU.flops_per_second for op in products]


def test_the_target_follows_the_back_end():
    with mock.patch("jax.default_backend", lambda: "gpu"):
        assert target_for([jax.ShapeDtypeStruct((2,), np.float32)]) == GPU
    assert target_for([jax.device_put(1.0, jax.devices("cpu")[0])]) == Target()


def test_an_unknown_accelerator_gets_tiles_only_under_a_budget():
    other = platform_target("tpu")
    assert not other.can_tile
    assert replace(other, has_budget=True).can_tile


def test_convolutions_and_pooling_stay_as_jax_writes_them():
    def windows(plan):
        named = ops(plan, "conv_general_dilated") + ops(plan, "select_and_scatter_add")
        return [(op.name, op.params.get("dimension_numbers")) for op in named]

    with switches(disable="tile,lower"):
        as_written = windows(planned_for(GPU, small_resnet))
    with switches(disable="tile"):
        assert windows(planned_for(GPU, small_resnet)) == as_written
        assert windows(planned_for(Target(), small_resnet)) != as_written


@pytest.mark.parametrize("make_row", [small_vit, small_resnet])
def test_a_batch_that_a_cpu_would_tile_runs_whole(make_row):
    assert ops(planned_for(Target(), make_row), "scan")
    plan = planned_for(GPU, make_row)
    assert not ops(plan, "scan") + ops(plan, "while") + ops(plan, "optimization_barrier")


@pytest.mark.parametrize("make_row", [small_resnet])
def test_under_a_budget_one_loop_has_the_whole_step_in_large_tiles(make_row):
    plan = planned_for(replace(GPU, has_budget=True, memory_exponent=0.2), make_row)
    (loop,) = ops(plan, "scan")
    assert 2 <= loop.params["length"] <= 16
    outside = {op.name for op in plan.runner.program.graph.ops}
    assert outside.isdisjoint({"conv_general_dilated", "select_and_scatter_add"})


def test_the_last_block_computes_one_token():
    with switches(disable="tile"):
        plan = planned_for(GPU, small_vit)
    assert (256, 1, 3072) in shapes_made(plan, Phase.FORWARD, "dot_general")


def test_no_product_hands_the_residual_stream_a_transposed_layout():
    with switches(disable="lower"):
        assert (256, 768, 197) in shapes_made(planned_for(GPU, small_vit), name="dot_general")
    assert (256, 768, 197) not in shapes_made(planned_for(GPU, small_vit))


def test_a_swapped_product_is_the_same_product():
    def loss(params, x):
        product = jax.lax.dot_general(params["stack"], x, (((1,), (3,)), ((0,), (0,))))
        return jnp.sin(product.transpose(0, 2, 3, 1) + params["bias"]).sum()

    params = {"stack": normal(0, 2, 3, 4), "bias": normal(1, 4)}
    with machine(**vars(GPU)):
        plan = checked_plan(loss, params, normal(2, 2, 5, 6, 3))
    assert shapes_made(plan, Phase.FORWARD, "dot_general") == {(2, 5, 6, 4)}


def test_a_loss_head_gets_tiles_that_fill_the_chip():
    plan = planned_for(GPU, llama)
    logits = [shape for shape in shapes_made(plan) if shape[-1:] == (VOCABULARY,)]
    assert max(map(np.prod, logits)) <= 2048 * VOCABULARY
    assert min(product_seconds(plan)) > 20 * GPU.kernel_seconds
    assert not ops(plan, "scatter-add")
    looped = [
        inner for op in plan.runner.program.graph.ops for r in op.regions for inner in r.walk()
    ]
    assert sum(op.name == "dot_general" for op in looped) == 2


def test_a_trip_that_asks_the_host_is_worth_its_wait():
    loops = ops(planned_for(GPU, llama), "while")
    assert loops
    for loop in loops:
        assert cost.estimate(loop.regions[0], GPU).seconds > 4 * GPU.round_trip_seconds


def test_a_short_batch_gets_no_loop_that_asks_the_host():
    assert not ops(planned_for(GPU, partial(llama, 2, 64)), "while")


def test_activations_are_made_again_only_under_a_budget():
    def repeated(target):
        with switches(disable="tile"):
            return ops(planned_for(target, small_vit), phase=Phase.RECOMPUTE)

    assert not repeated(GPU)
    assert repeated(replace(GPU, has_budget=True))


def test_a_dequantised_weight_is_not_kept_under_a_budget():
    def loss(params, x):
        for layer in params["layers"]:
            x = jnp.tanh(x @ (layer["codes"].astype(x.dtype) * layer["step"]) + layer["bias"])
        return x.sum()

    vector = jax.ShapeDtypeStruct((8192,), jnp.bfloat16)
    layer = {"codes": jax.ShapeDtypeStruct((8192, 8192), np.int8), "step": vector, "bias": vector}
    x = jax.ShapeDtypeStruct((512, 8192), jnp.bfloat16)
    with machine(**vars(GPU) | {"has_budget": True}):
        plan = planner.compile(loss, {"layers": [layer] * 6}, x, trainable="*/bias")
    assert cost.estimate(plan.runner.program.graph, GPU).peak_bytes < 3 * 2 * 8192**2


@pytest.mark.parametrize(("like", "barriers"), [(GPU, 2), (replace(GPU, kernel_seconds=1.0), 0)])
def test_products_of_one_tile_with_large_weights_are_kept_apart(like, barriers):
    def loss(params, x):
        gate, up, other = (x @ params[name] for name in ("gate", "up", "other"))
        return jnp.tanh(gate * up + other + params["bias"]).sum()

    params = {name: normal(k, 64, 256) for k, name in enumerate(("gate", "up", "other"))}
    params["bias"] = normal(3, 256)
    with forcing(like=like, memory_bytes_per_second=1e9):
        plan = checked_plan(loss, params, normal(4, 8, 32, 64), trainable="bias", expect=["bias"])
    assert ops(plan, "scan")
    assert len(ops(plan, "optimization_barrier")) == barriers
