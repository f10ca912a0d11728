"""A weight together with its adapter, as one node of a pytree."""

import string
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from planner.errors import PlanError

# The letters of a layout. An embedding's vocabulary and a convolution's window are inputs too.
STACK, INPUT, OUTPUT, VOCABULARY, WINDOW = "s", "i", "o", "v", "w"
FACTORS = ("lora_a", "lora_b")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LoraWeight:
    """Stands for `base + alpha / rank * lora_a @ lora_b`.

    `lora_a` has the axes (stack, inputs, rank), and `lora_b` (stack, rank, outputs), each group in
    the order that `base` has it. `layout` is None for a matrix of unknown orientation, which is
    factored as if it were (inputs, outputs).
    """

    base: Any
    lora_a: Any
    lora_b: Any
    alpha: float = field(metadata={"static": True})
    layout: str | None = field(metadata={"static": True})

    @property
    def rank(self) -> int:
        return int(self.lora_a.shape[-1])

    def merged(self) -> Any:
        if isinstance(self.base, jax.ShapeDtypeStruct):
            return self.base
        # The stack is an ellipsis, so that one slice of it merges too.
        kinds = (self.layout or INPUT + OUTPUT).lstrip(STACK)
        axes = string.ascii_uppercase[: len(kinds)]
        outputs = "".join(axis for axis, kind in zip(axes, kinds, strict=True) if kind == OUTPUT)
        inputs = "".join(axis for axis in axes if axis not in outputs)
        # A cast of the product would stand between the factors and the layer's own product.
        dtype = jnp.result_type(self.base)
        a, b = self.lora_a.astype(dtype), (self.lora_b * (self.alpha / self.rank)).astype(dtype)
        return self.base + jnp.einsum(f"...{inputs}r,...r{outputs}->...{axes}", a, b)

    def _refuse_use_as_array(self, *_: Any, **__: Any) -> Any:
        raise PlanError(
            "A weight with a LoRA adapter is used as an array. Give the model "
            "`planner.merge_lora(params)`, inside the loss."
        )

    __array__ = __matmul__ = __rmatmul__ = __getitem__ = astype = reshape = _refuse_use_as_array
    T = property(_refuse_use_as_array)


def is_adapted(node: Any) -> bool:
    return isinstance(node, LoraWeight)


def factor_flags(params: Any) -> list[bool]:
    """For each leaf, whether it is a factor of an adapter."""
    flags = []
    for node in jax.tree.leaves(params, is_leaf=is_adapted):
        for keys, _ in jax.tree.leaves_with_path(node):
            flags.append(is_adapted(node) and keys[0].name in FACTORS)
    return flags
