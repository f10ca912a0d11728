"""Pretrained models, as KerasHub builds them from Hugging Face checkpoints."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import planner
from tests.frameworks.common import assert_same, normal

keras_hub = pytest.importorskip("keras_hub")
pytestmark = pytest.mark.heavy

TOKENS = jnp.array(np.random.default_rng(0).integers(1000, 9000, (2, 8)))
MASK = jnp.arange(8) < jnp.array([[8], [5]])


def test_distilgpt2_with_lora():
    from tests.frameworks.test_keras import cross_entropy, own_grads

    backbone = keras_hub.models.GPT2Backbone.from_preset("hf://distilbert/distilgpt2")
    model = keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)
    backbone.enable_lora(4)
    for k, variable in enumerate(model.trainable_variables):
        variable.assign(0.05 * normal(*variable.shape, seed=k))  # B is zero at first.
    x, y = {"token_ids": TOKENS, "padding_mask": MASK}, jnp.roll(TOKENS, -1, 1)

    def measure(y, logits):
        return cross_entropy()(y, logits, sample_weight=MASK)

    plan = planner.compile(lambda model, x, y: measure(y, model(x)), model, x, y)
    got = jax.tree.leaves(plan(model, x, y))
    want = own_grads(model, x, y, measure, training=False)
    assert sum("lora" in variable.path for variable in model.trainable_variables) == 24
    assert_same(got[0], want[0])
    assert_same(got[1:], want[1:], 1e-4)


def test_minilm_with_its_top_two_blocks():
    from tests.frameworks.test_keras import cross_entropy, own_grads

    preset = "hf://sentence-transformers/all-MiniLM-L6-v2"
    model = keras_hub.models.BertBackbone.from_preset(preset)
    for layer in model.layers:
        layer.trainable = layer.name in ("transformer_layer_4", "transformer_layer_5")
    x = {"token_ids": TOKENS, "segment_ids": 0 * TOKENS, "padding_mask": MASK}
    y = jnp.array([0, 2])

    def measure(y, outputs):
        return cross_entropy()(y, outputs["sequence_output"][:, 0, :3])

    want = own_grads(model, x, y, measure, training=False)
    before = [variable.value for variable in model.trainable_variables]
    trainer = planner.Trainer(lambda model, x, y: measure(y, model(x)), model, optax.sgd(0.1))
    assert_same(trainer.backward(x, y), want[0])
    assert_same(jax.tree.leaves(trainer.grads), want[1:], 1e-4)
    assert any("transformer_layer_3" in name for name in trainer.plan.report.skipped)
    trainer.update()
    after = [w - 0.1 * grad for w, grad in zip(before, want[1:], strict=True)]
    assert_same([variable.value for variable in model.trainable_variables], after)
