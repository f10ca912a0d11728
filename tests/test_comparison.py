"""The cost of each choice of trainable set."""

from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import planner
from tests.models import dense

WIDTH, DEPTH = 32, 12
BLOCK_SIZE, HEAD_SIZE = WIDTH * WIDTH + WIDTH, WIDTH * 2


def shape(*sizes, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(sizes, dtype)


X = shape(64, WIDTH)
ENDS = {"stem": shape(WIDTH, WIDTH), "head": shape(WIDTH, 2)}
# As a dict, so that `block10` sorts before `block2`.
PARAMS = ENDS | {
    "gpt2": {f"block{k}": {"w": shape(WIDTH, WIDTH), "b": shape(WIDTH)} for k in range(DEPTH)}
}


def loss_fn(p, x):
    x = x @ p["stem"]
    for k in range(DEPTH):
        x = dense(p["gpt2"][f"block{k}"], x)
    return jnp.sum(jnp.sin(x @ p["head"]))


def stacked_loss(p, x):
    x, _ = lax.scan(lambda h, block: (dense(block, h), None), x @ p["stem"], p["stack"])
    return jnp.sum(jnp.sin(x @ p["head"]))


STACKED = ENDS | {"stack": {"w": shape(DEPTH, WIDTH, WIDTH), "b": shape(DEPTH, WIDTH)}}


@pytest.mark.parametrize(("loss", "params"), [(loss_fn, PARAMS), (stacked_loss, STACKED)])
def test_the_usual_choices(loss, params):
    costs = planner.compare(loss, params, X)
    assert {name: cost.trained_count for name, cost in costs.items()} == {
        "head": HEAD_SIZE,
        "last block": HEAD_SIZE + BLOCK_SIZE,
        "last 3 blocks": HEAD_SIZE + 3 * BLOCK_SIZE,
        "last 6 blocks": HEAD_SIZE + 6 * BLOCK_SIZE,
        "biases": DEPTH * WIDTH,
        "LoRA, rank 8": DEPTH * 2 * WIDTH * 8,
        "everything": HEAD_SIZE + DEPTH * BLOCK_SIZE + WIDTH * WIDTH,
    }
    flops = [cost.flops for name, cost in costs.items() if "LoRA" not in name]
    assert flops == sorted(set(flops))
    last = costs["last 3 blocks"]
    assert planner.compile(loss, params, X, trainable=last.choice).report.flops == last.flops


def test_a_lora_choice_costs_what_add_lora_does():
    choices = {"mine": planner.LoraChoice("gpt2/block1?", rank=2)}
    cost = planner.compare(loss_fn, PARAMS, X, choices=choices)["mine"]
    adapted = planner.add_lora(PARAMS, "gpt2/block1?", rank=2)
    plan = planner.compile(lambda p, x: loss_fn(planner.merge_lora(p), x), adapted, X)
    assert (cost.trained_count, cost.flops) == (2 * 2 * WIDTH * 2, plan.report.flops)


@pytest.mark.parametrize(("dtype", "bytes_each"), [(jnp.float32, 12), (jnp.bfloat16, 14)])
def test_the_memory_of_gradients_and_adam(dtype, bytes_each):
    params = {"a": shape(5, dtype=dtype), "b": shape(7)}
    costs = planner.compare(lambda p: p["a"].sum() * p["b"].sum(), params, choices={"a": "a"})
    assert costs["a"].state_bytes == 5 * bytes_each
    assert costs["a"].weight_bytes == 5 * jnp.dtype(dtype).itemsize + 28


def test_a_model_without_blocks():
    costs = planner.compare(lambda w, x: jnp.sum(jnp.sin(x @ w["w"])), {"w": ENDS["stem"]}, X)
    assert list(costs) == ["LoRA, rank 8", "everything"]


def test_the_table_and_the_page_keep_names_as_text(tmp_path):
    costs = planner.compare(loss_fn, PARAMS, X, choices={"<i>&": "head"})
    assert str(costs).splitlines()[2].split()[:2] == ["<i>&", "64"]
    assert next(ElementTree.fromstring(costs._repr_html_()).iter("td")).text == "<i>&"
    costs.save_html(tmp_path / "costs.html")
    assert costs._repr_html_() in (tmp_path / "costs.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        (["head"], "Give a dict"),
        ({}, "Give a dict"),
        ({"top": "haed"}, "choice 'top'.*did you mean 'head'"),
        ({"thin": planner.LoraChoice("head", rank=0)}, "choice 'thin'.*rank"),
    ],
)
def test_bad_choices(choices, message):
    with pytest.raises(planner.PlanError, match=message):
        planner.compare(loss_fn, PARAMS, X, choices=choices)
