"""The recipe in docs/pytorch.md, on pretrained models, against PyTorch's own gradients."""

import contextlib
import re
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import planner
from examples import hub
from tests.helpers import fired_passes

pytestmark = pytest.mark.heavy
pytest.importorskip("torchax")

PAGE = Path(__file__).parents[1] / "docs/pytorch.md"
EXTRACTING, TRAINING = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)


@pytest.fixture
def page():
    module = types.ModuleType("page")
    exec(EXTRACTING, vars(module))
    return module


def padded_batch(labels=None):
    mask = np.arange(24) < np.array([[24], [7], [15], [9]])
    tokens = np.random.default_rng(0).integers(1000, 9000, mask.shape) * mask
    labels = np.where(mask, tokens, -100) if labels is None else labels
    return {"input_ids": tokens, "attention_mask": mask.astype(int), "labels": labels}


def with_lora(page, model, **options):
    """A B of zeros would hide every fault in A's gradient."""
    page.torch.manual_seed(0)
    model = page.peft.get_peft_model(model, page.peft.LoraConfig(r=4, **options))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            page.torch.nn.init.normal_(weight, std=0.01)
    return model


def assert_gradients_are_pytorchs(page, model, batch):
    params, loss_fn, trainable = page.extract(model.eval())
    key = jax.random.key(0)
    plan = planner.compile(loss_fn, params, batch, key, trainable=trainable)
    loss, grads = plan(params, batch, key)

    expected = model(**{name: page.torch.tensor(array) for name, array in batch.items()}).loss
    expected.backward()
    wanted = {name: w.grad.numpy() for name, w in model.named_parameters() if w.grad is not None}
    np.testing.assert_allclose(loss, expected.item(), rtol=1e-5)
    assert {name for name, grad in grads.items() if grad is not None} == set(wanted)
    for name, grad in wanted.items():
        assert np.linalg.norm(grads[name] - grad) < 1e-3 * np.linalg.norm(grad), name
    return plan


def causal(page, name, **options):
    load = page.transformers.AutoModelForCausalLM.from_pretrained
    return load(name, dtype=page.torch.float32, **options)


def test_lora_on_distilgpt2(page):
    model = with_lora(page, causal(page, hub.DISTILGPT2), fan_in_fan_out=True)
    with fired_passes() as fired:
        assert_gradients_are_pytorchs(page, model, padded_batch())
    assert "tile" in fired


def test_lora_on_the_top_of_smollm2_with_eager_attention(page):
    model = causal(page, hub.SMOLLM2, attn_implementation="eager")
    model = with_lora(page, model, layers_to_transform=[28, 29])
    assert_gradients_are_pytorchs(page, model, {k: v[:2] for k, v in padded_batch().items()})


def test_lora_and_a_new_head_on_minilm(page):
    load = page.transformers.AutoModelForSequenceClassification.from_pretrained
    model = with_lora(page, load(hub.MINILM), task_type="SEQ_CLS", layers_to_transform=[4, 5])
    plan = assert_gradients_are_pytorchs(page, model, padded_batch(np.array([0, 1, 1, 0])))
    assert any("encoder.layer.0." in name for name in plan.report.skipped)


def test_a_tied_embedding_gets_the_gradient_of_both_uses(page):
    model = causal(page, hub.DISTILGPT2, n_layer=1).requires_grad_(False)
    model.lm_head.requires_grad_(True)
    assert_gradients_are_pytorchs(page, model, padded_batch())


def test_the_page_trains_with_fresh_dropout_and_saves_what_it_trained(page, tmp_path):
    with contextlib.chdir(tmp_path):
        exec(TRAINING, vars(page))
    loss_fn = jax.jit(page.loss_fn)
    before, other_mask, after = (
        loss_fn(params, page.batch, jax.random.key(seed))
        for params, seed in ((page.params, 1), (page.params, 2), (page.trainer.params, 1))
    )
    assert after < before != other_mask
    saved = page.peft.PeftModel.from_pretrained(
        causal(page, hub.DISTILGPT2), tmp_path / "adapter", torch_device="cpu"
    )
    for name in page.trainable:
        np.testing.assert_array_equal(saved.get_parameter(name), page.trainer.params[name])
