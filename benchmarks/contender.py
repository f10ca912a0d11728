"""What every contender is given and what it offers. Imports neither JAX nor PyTorch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]

REFERENCE = "jax"
# JAX in the next wider type. It is never timed, and settles a difference from the reference.
WIDE = "jax-wide"
TORCH_CONTENDERS = ("torch", "torch-compiled")
PEERS = (REFERENCE, *TORCH_CONTENDERS)
CONTENDERS = ("planner", "unpruned", *PEERS, "hand-tuned")
LOSS = "(loss)"  # The key under which the loss lies among the gradients.


@dataclass(frozen=True)
class Job:
    row: str
    contender: str
    batch: int | None
    length: int | None
    folder: str  # Where a row's workers leave arrays for each other.
    device: str = "cpu"

    @property
    def outputs_file(self) -> Path:
        return Path(self.folder, f"{self.contender}-outputs.npz")

    @property
    def batch_file(self) -> Path:
        return Path(self.folder, "batch.npz")

    @property
    def weights_file(self) -> Path:
        return Path(self.folder, "trainable-weights.npz")

    @property
    def frozen_file(self) -> Path:
        return Path(self.folder, "frozen-weights.npz")


class Contender(Protocol):
    def prepare(self, budget: int | str | None) -> None:
        """Whatever comes before the first step and counts towards its time."""

    def compile(self) -> None:
        """Compile now what the first step would, and hold no memory for it. For a GPU only."""

    def step(self) -> Any:
        """Compute the loss and the gradients, and wait for them."""

    def outputs(self, result: Any) -> Arrays:
        """A step's loss under `LOSS`, and its gradients under their JAX paths in JAX's layouts."""

    def costs(self) -> dict[str, int]:
        """`temp_bytes` and `flops`, as far as this contender knows them."""


def save_arrays(file: Path, arrays: dict[str, Any]) -> None:
    np.savez(file, **arrays)


def load_arrays(file: Path) -> Arrays:
    with np.load(file) as archive:
        return dict(archive)
