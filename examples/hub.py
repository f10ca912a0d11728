"""Fetch a pretrained model's files from the Hugging Face Hub, by the model's name."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from numpy.typing import NDArray
from safetensors.numpy import load_file

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
DISTILGPT2 = "distilbert/distilgpt2"
RESNET18 = "timm/resnet18.a1_in1k"

Checkpoint = dict[str, NDArray[np.float32]]


def fetch(model: str, filename: str) -> Path:
    """The local path of one of the model's files, downloaded on first use only."""
    cached = try_to_load_from_cache(model, filename)
    return Path(cached if isinstance(cached, str) else hf_hub_download(model, filename))


def load_config(model: str) -> dict[str, Any]:
    return dict(json.loads(fetch(model, "config.json").read_text(encoding="utf-8")))


def load_checkpoint(model: str) -> Checkpoint:
    """The model's arrays as float32, under their PyTorch names and in PyTorch's layouts.

    NumPy reads a bfloat16 checkpoint only once JAX, which registers that type, is imported.
    """
    stored = load_file(fetch(model, "model.safetensors"))
    return {name: array.astype(np.float32, copy=False) for name, array in stored.items()}
