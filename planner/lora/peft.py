"""Writes adapters as a folder that Hugging Face's PEFT loads."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from planner.errors import PlanError
from planner.files.tensors import on_host
from planner.lora.weight import (
    INPUT,
    OUTPUT,
    STACK,
    VOCABULARY,
    WINDOW,
    LoraWeight,
    is_adapted,
)
from planner.trees import path_of

_PREFIX = "base_model.model."
_WEIGHT_OF_LAYER = re.compile("[/.](kernel|weight|w|embeddings?)(/value)?$")


def export_lora(
    params: Any,
    folder: str | os.PathLike[str],
    *,
    names: Mapping[str, str] | None = None,
    layout: str | None = None,
    tied: Mapping[str, str] | None = None,
    extra: Mapping[str, Any] | None = None,
    config: Mapping[str, Any] | None = None,
) -> None:
    """Writes the adapters of `params` for `peft.PeftModel.from_pretrained(model, folder)`.

    `names` maps patterns of weights' paths to PyTorch's module names, whose stars take what the
    pattern's stars matched, then the index in a stack. `layout`, "io" or "oi", tells how the
    matrices lie for which `add_lora` did not know. `tied` maps each output layer that shares an
    adapted embedding to that embedding, by module names. `extra` holds other trained arrays, such
    as a head's, under PyTorch's names and in its layouts. `config` adds fields to `LoraConfig`.
    """
    import safetensors.numpy  # Not with the package, which must import quickly.

    if layout not in (None, "io", "oi"):
        raise PlanError(f"layout is {layout!r}. Give 'io' or 'oi', for inputs and outputs.")
    modules = _modules(params, names, layout)
    modules |= _output_layers(modules, tied)
    tensors = {name: on_host(array) for name, array in (extra or {}).items()}
    for module, weight in modules.items():
        tensors |= {f"{module}.{name}": array for name, array in _tensors(weight).items()}
    fields = _config(modules, list(extra or ()))
    if taken := sorted(fields.keys() & (config or {}).keys()):
        raise PlanError(f"config sets {taken}, which follow from the adapters. Leave them out.")
    try:
        text = json.dumps({**fields, **(config or {})}, indent=2)
    except TypeError as error:
        raise PlanError(f"config must hold what JSON can: {error}.") from None
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        safetensors.numpy.save_file(
            {_PREFIX + name: on_host(array) for name, array in tensors.items()},
            Path(folder, "adapter_model.safetensors"),
            metadata={"format": "pt"},
        )
        Path(folder, "adapter_config.json").write_text(text + "\n", encoding="utf-8")
    except (OSError, safetensors.SafetensorError) as error:
        raise PlanError(f"The adapters cannot be written to {folder}: {error}") from error


def _modules(
    params: Any, names: Mapping[str, str] | None, layout: str | None
) -> dict[str, LoraWeight]:
    """One adapter, with no stack and a known layout, for each of PyTorch's modules."""
    modules: dict[str, LoraWeight] = {}
    for keys, node in jax.tree.leaves_with_path(params, is_leaf=is_adapted):
        if not is_adapted(node):
            continue
        path = path_of(keys)
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in (node.lora_a, node.lora_b)):
            raise PlanError(f"The adapter of {path!r} has shapes only. Export one with values.")
        a, b, kinds = on_host(node.lora_a), on_host(node.lora_b), node.layout or layout
        if kinds is None:
            raise PlanError(
                f"{path!r} may be stored as (inputs, outputs) or (outputs, inputs), and PEFT must "
                "know. Give layout='io' if the model computes x @ W, or 'oi' for x @ W.T or W @ x."
            )
        if node.layout is None and layout == "oi":
            a, b = b.T, a.T
        for index in np.ndindex(a.shape[: kinds.count(STACK)]):
            module = _module_name(path, index, names)
            if module in modules:
                raise PlanError(
                    f"{path!r} gets the name {module!r}, which another adapter has. Give each its "
                    "own module in names."
                )
            modules[module] = LoraWeight(None, a[index], b[index], node.alpha, kinds.lstrip(STACK))
    if not modules:
        raise PlanError("params has no adapters. Export the tree from add_lora, not a merged one.")
    return modules


def _output_layers(
    modules: Mapping[str, LoraWeight], tied: Mapping[str, str] | None
) -> dict[str, LoraWeight]:
    """A table is adapted here in all its uses, but in PEFT module by module."""
    tables = {name: w for name, w in modules.items() if VOCABULARY in (w.layout or "")}
    if tables and tied is None:
        table = next(iter(tables))
        raise PlanError(
            f"The embedding {table!r} has an adapter, and PEFT must know if an output layer shares "
            f"it. Give tied={{'lm_head': {table!r}}} if one does, or else tied={{}}."
        )
    layers = {}
    for layer, table in (tied or {}).items():
        if table not in tables or layer in modules:
            raise PlanError(
                f"tied maps {layer!r} to {table!r}. Map an output layer with no adapter of its own "
                f"to one of the adapted embeddings, {list(tables)}."
            )
        a, b = tables[table].lora_a, tables[table].lora_b
        layers[layer] = LoraWeight(None, b.T, a.T, tables[table].alpha, INPUT + OUTPUT)
    return layers


def _module_name(path: str, index: tuple[int, ...], names: Mapping[str, str] | None) -> str:
    parent = _WEIGHT_OF_LAYER.sub("", path)
    template, fills = _lookup(path, parent, names) if names else (parent.replace("/", "."), [])
    fills += map(str, index)
    if template.count("*") != len(fills):
        raise PlanError(
            f"The module name {template!r} for {path!r} needs {len(fills)} stars: one for each in "
            "its pattern, then one for each stack axis. Write it in names, as in "
            "{'blocks/query': 'model.layers.*.self_attn.q_proj'} for a stack."
        )
    remaining = iter(fills)
    return re.sub(r"\*", lambda _: next(remaining).replace("/", "."), template)


def _lookup(path: str, parent: str, names: Mapping[str, str]) -> tuple[str, list[str]]:
    """The last entry that matches the weight or its layer, and what the entry's stars took."""
    for pattern, template in reversed(list(names.items())):
        expression = "(.*)".join(map(re.escape, pattern.split("*")))
        if match := re.fullmatch(expression, parent) or re.fullmatch(expression, path):
            return template, list(match.groups())
    raise PlanError(f"No pattern in names matches {path!r}. Add its PyTorch module's name.")


def _tensors(weight: LoraWeight) -> dict[str, NDArray[Any]]:
    """PEFT's A is (rank, inputs, window), and its B (outputs, rank, a window of ones)."""
    kinds = [kind for kind in weight.layout or "" if kind != OUTPUT]
    window = [axis for axis, kind in enumerate(kinds) if kind == WINDOW]
    inputs = [axis for axis, kind in enumerate(kinds) if kind in (INPUT, VOCABULARY)]
    a = weight.lora_a.transpose(len(kinds), *inputs, *window)
    a = a.reshape(weight.rank, -1, *a.shape[1 + len(inputs) :])
    b = weight.lora_b.reshape(weight.rank, -1, *[1] * len(window)).swapaxes(0, 1)
    if VOCABULARY in kinds:
        return {"lora_embedding_A": a, "lora_embedding_B": b}
    return {"lora_A.weight": a, "lora_B.weight": b}


def _config(modules: Mapping[str, LoraWeight], extra: list[str]) -> dict[str, Any]:
    first = next(iter(modules.values()))
    patterns = {re.escape(name): weight for name, weight in modules.items()}
    return {
        "peft_type": "LORA",
        # A list would match by suffix, and PEFT would then only warn of a name that lacks a prefix.
        "target_modules": "|".join(patterns),
        "r": first.rank,
        "lora_alpha": first.alpha,
        "rank_pattern": {f"^{p}": w.rank for p, w in patterns.items() if w.rank != first.rank},
        "alpha_pattern": {f"^{p}": w.alpha for p, w in patterns.items() if w.alpha != first.alpha},
        "use_rslora": False,
        "use_dora": False,
        "modules_to_save": sorted({name.rpartition(".")[0] for name in extra}) or None,
    }
