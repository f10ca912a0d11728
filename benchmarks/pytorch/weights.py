"""A JAX leaf's counterpart among PyTorch's parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.pytorch.models import rename

_LEAF_NAMES = ((r"/(kernel|scale)$", "/weight"), ("/", "."))


@dataclass(frozen=True)
class Weight:
    parameters: Sequence[torch.Tensor]  # Several where JAX stacks them into one leaf.
    jax_axes: tuple[int, ...]

    def train_from(self, value: NDArray[Any]) -> None:
        pieces = np.split(value, len(self.parameters))
        for parameter, piece in zip(self.parameters, pieces, strict=True):
            view = parameter.detach().permute(self.jax_axes)
            view.copy_(torch.from_numpy(piece).reshape(view.shape))
            parameter.requires_grad_(True)

    def gradient(self, shape: tuple[int, ...]) -> NDArray[Any]:
        pieces = []
        for parameter in self.parameters:
            assert parameter.grad is not None, "a trainable parameter got no gradient"
            pieces.append(parameter.grad.permute(self.jax_axes).numpy())
        return np.stack(pieces).reshape(shape)


def find(model: torch.nn.Module, paths: Sequence[str]) -> Weight:
    """The parameters at these paths, whose modules are named as in PyTorch."""
    names = [rename(path, _LEAF_NAMES) for path in paths]
    parameters = [model.get_parameter(name) for name in names]
    owner = model.get_submodule(names[0].rpartition(".")[0])
    axes = tuple(range(parameters[0].ndim))
    if len(axes) == 4:
        axes = (2, 3, 1, 0)
    elif isinstance(owner, torch.nn.Linear):
        axes = axes[::-1]
    return Weight(parameters, axes)
