import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import planner
from benchmarks.models import gpt2, smollm2
from examples import hub
from tests.helpers import assert_close, normal
from tests.lora.test_adapters import as_if_trained


def exported(params, folder, **options):
    planner.export_lora(params, folder, **options)
    tensors = load_file(folder / "adapter_model.safetensors")
    config = json.loads((folder / "adapter_config.json").read_text())
    return {name.removeprefix("base_model.model."): a for name, a in tensors.items()}, config


def change(params):
    (weight,) = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, planner.LoraWeight))
    return np.asarray(weight.merged() - weight.base)


@pytest.mark.parametrize(
    ("added", "given", "shape", "as_linear"),
    [
        (None, "io", (6, 6), lambda w: w.T),
        (None, "oi", (6, 6), lambda w: w),
        ("oi", None, (6, 6), lambda w: w),
        ("ioo", None, (6, 2, 3), lambda w: w.reshape(6, 6).T),
        ("iio", None, (2, 3, 6), lambda w: w.reshape(6, 6).T),
        ("oio", None, (2, 6, 3), lambda w: w.transpose(0, 2, 1).reshape(6, 6)),
    ],
)
def test_the_factors_give_pytorchs_weight_change(tmp_path, added, given, shape, as_linear):
    params = {"net.0.weight": jnp.zeros(shape)}
    params = as_if_trained(planner.add_lora(params, "*", rank=2, alpha=3, layout=added))
    tensors, config = exported(params, tmp_path, layout=given)
    product = tensors["net.0.lora_B.weight"] @ tensors["net.0.lora_A.weight"]
    assert_close(product * (config["lora_alpha"] / config["r"]), as_linear(change(params)))


def test_a_matrix_with_a_name_of_its_own_is_a_module(tmp_path):
    params = planner.add_lora({"attention": {"q": jnp.eye(4), "v": {"w": jnp.eye(4)}}}, "*")
    tensors, _ = exported(params, tmp_path, layout="io")
    assert {name.partition(".lora")[0] for name in tensors} == {"attention.q", "attention.v"}


def test_a_stack_becomes_a_module_for_each_layer(tmp_path):
    params = {"blocks": {"q": {"kernel": jnp.zeros((3, 4, 5))}}}
    params = as_if_trained(planner.add_lora(params, "blocks", rank=2, layout="sio"))
    tensors, config = exported(params, tmp_path, names={"blocks/q": "h.*.q_proj"})
    product = tensors["h.2.q_proj.lora_B.weight"] @ tensors["h.2.q_proj.lora_A.weight"]
    assert_close(product, change(params)[2].T)
    assert re.fullmatch(config["target_modules"], "h.1.q_proj")
    assert not re.fullmatch(config["target_modules"], "h.3.q_proj")


@pytest.mark.parametrize(
    ("leaf", "options", "message"),
    [
        ("weight", {}, "'a/weight' may be stored as"),
        ("embedding", {}, "PEFT must know if an output layer shares"),
        ("kernel", {"tied": {"lm_head": "a"}}, "one of the adapted embeddings"),
        ("kernel", {"layout": "ioo"}, "layout is 'ioo'"),
        ("kernel", {"names": {"a": "x"}}, "No pattern in names matches 'b/kernel'"),
        ("kernel", {"names": {"a": "x", "b": "x"}}, "which another adapter has"),
        ("kernel", {"names": {"*/kernel": "x"}}, "needs 1 stars"),
        ("kernel", {"config": {"r": 4}}, r"config sets \['r'\]"),
        ("kernel", {"config": {"revision": object()}}, "JSON"),
    ],
)
def test_a_bad_export_writes_nothing(tmp_path, leaf, options, message):
    params = planner.add_lora({name: {leaf: jnp.ones((4, 4))} for name in "ab"}, "*")
    with pytest.raises(planner.PlanError, match=message):
        planner.export_lora(params, tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_a_merged_tree_has_nothing_to_export(tmp_path):
    with pytest.raises(planner.PlanError, match="no adapters"):
        planner.export_lora({"kernel": jnp.ones((4, 4))}, tmp_path)


def assert_peft_agrees(model, folder, inputs, adapted, base):
    import peft
    import torch

    with torch.no_grad():
        result = peft.PeftModel.from_pretrained(model, folder).eval()(torch.tensor(inputs))
    largest = np.abs(adapted).max()
    assert np.abs(adapted - base).max() > 0.02 * largest
    assert np.abs(getattr(result, "logits", result).numpy() - adapted).max() < 1e-4 * largest


def pretrained(name):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


TOKENS = np.random.default_rng(0).integers(5000, size=(2, 12))


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:fan_in_fan_out is set", "ignore:Model has `tie_word_embeddings")
def test_peft_gives_the_same_logits_on_distilgpt2_with_its_tied_embedding(tmp_path):
    base, config = gpt2.load()
    params = planner.add_lora(base, "*/attention", rank=4, alpha=8)
    params = planner.add_lora(params, "blocks/5/mlp/down", rank=2, alpha=1)
    params = as_if_trained(planner.add_lora(params, "embedding", rank=4, alpha=1), 0.1)
    names = {
        "blocks/*/attention/qkv": "transformer.h.*.attn.c_attn",
        "blocks/*/attention/output": "transformer.h.*.attn.c_proj",
        "blocks/*/mlp/down": "transformer.h.*.mlp.c_proj",
        "embedding": "transformer.wte",
    }
    planner.export_lora(params, tmp_path, names=names, tied={"lm_head": "transformer.wte"})
    logits = [gpt2.logits(tree, config, TOKENS) for tree in (planner.merge_lora(params), base)]
    assert_peft_agrees(pretrained(hub.DISTILGPT2), tmp_path, TOKENS, *logits)


@pytest.mark.heavy
def test_peft_gives_the_same_logits_on_smollm2(tmp_path):
    base, config = smollm2.load()
    params = as_if_trained(planner.add_lora(base, ["*/query", "*/value"], alpha=16), 0.1)
    names = {
        "blocks/*/attention/query": "model.layers.*.self_attn.q_proj",
        "blocks/*/attention/value": "model.layers.*.self_attn.v_proj",
    }
    planner.export_lora(params, tmp_path, names=names, config={"task_type": "CAUSAL_LM"})
    trees, mask = (planner.merge_lora(params), base), np.ones(TOKENS.shape, bool)
    logits = [smollm2.logits(tree, config, TOKENS, mask) for tree in trees]
    assert_peft_agrees(pretrained(hub.SMOLLM2), tmp_path, TOKENS, *logits)


@pytest.mark.heavy
def test_peft_takes_a_convolution_and_a_trained_head(tmp_path):
    import torch

    model = torch.nn.Sequential()
    model.conv = torch.nn.Conv2d(3, 4, (3, 2), bias=False)
    model.head = torch.nn.Linear(4, 2, bias=False)
    base = {"conv": {"kernel": model.conv.weight.detach().numpy().transpose(2, 3, 1, 0)}}
    params = as_if_trained(planner.add_lora(base, "conv", rank=2, layout="wwio"))
    head, x = normal(0, 2, 4), np.asarray(normal(1, 2, 3, 5, 5))
    planner.export_lora(params, tmp_path, extra={"head.weight": head})

    def forward(tree):
        numbers = "NCHW", "HWIO", "NCHW"
        kernel = tree["conv"]["kernel"]
        y = jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=numbers)
        return y @ head.T

    assert_peft_agrees(model, tmp_path, x, forward(planner.merge_lora(params)), forward(base))
