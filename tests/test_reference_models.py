"""The plain JAX models give the outputs of their reference implementations."""

import jax
import numpy as np
import pytest

from benchmarks.models import gpt2, resnet, smollm2
from examples import hub, minilm

pytestmark = pytest.mark.heavy

TEXTS = ["A frozen layer still passes the signal down to the trainable ones below it.", "Short."]


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    with module.no_grad():
        yield module


@pytest.fixture
def references(torch):
    pytest.importorskip("transformers")
    from benchmarks.pytorch import models

    return models


@pytest.fixture
def tokens():
    return np.random.default_rng(0).integers(40_000, size=(2, 12))


def assert_close(actual, expected):
    expected = np.asarray(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def test_minilm_matches_transformers(torch, references):
    params, config = minilm.load()
    tokens, mask = minilm.tokenize(TEXTS, 24)
    hidden = jax.jit(minilm.encode, static_argnums=1)(params, config, tokens, mask)
    expected = references.minilm()(torch.tensor(tokens), attention_mask=torch.tensor(mask))
    assert not mask.all()
    assert_close(hidden, expected.last_hidden_state)


def test_minilm_tokens_match_transformers():
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub.MINILM)
    expected = tokenizer(TEXTS, padding="max_length", truncation=True, max_length=8)
    tokens, mask = minilm.tokenize(TEXTS, 8)
    np.testing.assert_array_equal(tokens, expected["input_ids"])
    np.testing.assert_array_equal(mask, expected["attention_mask"])


def test_smollm2_matches_transformers(torch, references, tokens):
    params, config = smollm2.load()
    mask = np.arange(12) < np.array([[12], [7]])
    logits = jax.jit(smollm2.logits, static_argnums=1)(params, config, tokens, mask)
    expected = references.smollm2()(torch.tensor(tokens), attention_mask=torch.tensor(mask))
    assert_close(logits, expected.logits)


def test_gpt2_matches_transformers(torch, references, tokens):
    params, config = gpt2.load()
    logits = jax.jit(gpt2.logits, static_argnums=1)(params, config, tokens)
    assert_close(logits, references.gpt2()(torch.tensor(tokens)).logits)


def assert_resnet_matches(torch, reference_logits):
    images = np.random.default_rng(0).normal(size=(2, 224, 224, 3)).astype(np.float32)
    logits = jax.jit(resnet.logits)(resnet.load(), images)
    assert_close(logits, reference_logits(torch.tensor(images).permute(0, 3, 1, 2)))


def test_resnet_matches_transformers(torch, references):
    assert_resnet_matches(torch, lambda images: references.resnet()(images).logits)


def test_resnet_matches_timm(torch):
    timm = pytest.importorskip("timm")
    assert_resnet_matches(
        torch, timm.create_model(f"hf-hub:{hub.RESNET18}", pretrained=True).eval()
    )
