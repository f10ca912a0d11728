"""The pretrained models as transformers implements them, in float32 with dropout off."""

import re
from typing import Any

import torch
import transformers

from examples import hub

Rewrites = tuple[tuple[str, str], ...]

# Rewrites, applied in order, from timm's names for ResNet's weights to transformers' names.
_TIMM_NAMES = (
    (r"^conv1\.", "resnet.embedder.embedder.convolution."),
    (r"^bn1\.", "resnet.embedder.embedder.normalization."),
    (r"^fc\.", "classifier.1."),
    (r"\.downsample\.0\.", ".shortcut.convolution."),
    (r"\.downsample\.1\.", ".shortcut.normalization."),
    (r"\.conv1\.", ".layer.0.convolution."),
    (r"\.conv2\.", ".layer.1.convolution."),
    (r"\.bn1\.", ".layer.0.normalization."),
    (r"\.bn2\.", ".layer.1.normalization."),
    *((rf"^layer{stage + 1}\.", f"resnet.encoder.stages.{stage}.layers.") for stage in range(4)),
)


def rename(name: str, rewrites: Rewrites) -> str:
    for pattern, replacement in rewrites:
        name = re.sub(pattern, replacement, name)
    return name


def _pretrained(model_class: Any, name: str, **options: Any) -> Any:
    hub.fetch(name, "model.safetensors")
    folder = hub.fetch(name, "config.json").parent
    return model_class.from_pretrained(folder, dtype=torch.float32, **options).eval()


def minilm() -> Any:
    return _pretrained(transformers.BertModel, hub.MINILM, add_pooling_layer=False)


def smollm2() -> Any:
    return _pretrained(transformers.LlamaForCausalLM, hub.SMOLLM2, use_cache=False)


def gpt2() -> Any:
    return _pretrained(transformers.GPT2LMHeadModel, hub.DISTILGPT2, use_cache=False)


def resnet() -> Any:
    """timm's weights in transformers' ResNet, which needs no torchvision as timm does."""
    checkpoint = hub.load_checkpoint(hub.RESNET18)
    library: Any = transformers
    config = library.ResNetConfig(
        layer_type="basic",
        depths=[2, 2, 2, 2],
        hidden_sizes=[64, 128, 256, 512],
        num_labels=len(checkpoint["fc.bias"]),
    )
    model = library.ResNetForImageClassification(config)
    model.load_state_dict(
        {rename(name, _TIMM_NAMES): torch.tensor(array) for name, array in checkpoint.items()}
    )
    return model.eval().to(memory_format=torch.channels_last)
