"""PyTorch as a contender, eager or compiled."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.contender import LOSS, Arrays, Contender, Job, load_arrays
from benchmarks.pytorch import untrained


def load(job: Job) -> Contender:
    return Untrained(job) if job.row in untrained.LOSSES else Torch(job)


def _tensor(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype.kind == "V":  # NumPy stores bfloat16 as two bytes of no type.
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    tensor = torch.from_numpy(array)
    return tensor.long() if tensor.dtype == torch.int32 else tensor


class _Step:
    def __init__(
        self, job: Job, loss: Callable[..., torch.Tensor], trainable: list[torch.Tensor]
    ) -> None:
        self.loss, self.trainable = loss, trainable
        self.compiles, self.is_on_gpu = job.contender == "torch-compiled", job.device == "gpu"
        self.args = list(_tensors(job.batch_file, job).values())

    def prepare(self, budget: int | str | None) -> None:
        if self.compiles:
            self.loss = torch.compile(self.loss)

    def compile(self) -> None:
        """PyTorch compiles only as it runs."""
        self.step()
        torch.cuda.empty_cache()

    def step(self) -> Any:
        for parameter in self.trainable:
            parameter.grad = None
        loss = self.loss(*self.args)
        torch.autograd.backward(loss)
        if self.is_on_gpu:
            torch.cuda.synchronize()
        return loss.detach()

    def costs(self) -> dict[str, int]:
        if not self.is_on_gpu:
            return {}
        torch.cuda.reset_peak_memory_stats()
        self.step()
        return {"temp_bytes": torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()}


def _tensors(file: Path, job: Job) -> dict[str, torch.Tensor]:
    device = "cuda" if job.device == "gpu" else "cpu"
    return {name: _tensor(array).to(device) for name, array in load_arrays(file).items()}


class Torch(_Step):
    """A pretrained model, as transformers and PEFT implement it."""

    def __init__(self, job: Job) -> None:
        from benchmarks.pytorch.rows import ROWS  # The other rows need no transformers.

        values = load_arrays(job.weights_file)
        row = ROWS[job.row](values)
        row.model.requires_grad_(False)
        self.weights = {path: row.weight(path) for path in values}
        self.shapes = {path: value.shape for path, value in values.items()}
        for path, weight in self.weights.items():
            weight.train_from(values[path])
        super().__init__(job, row.loss, [p for w in self.weights.values() for p in w.parameters])

    def outputs(self, result: Any) -> Arrays:
        gradients = {path: self.weights[path].gradient(self.shapes[path]) for path in self.weights}
        return gradients | {LOSS: result.numpy()}


class Untrained(_Step):
    """A model with the reference's random weights."""

    def __init__(self, job: Job) -> None:
        torch.backends.cudnn.benchmark = True  # XLA tries each algorithm too.
        weights = _tensors(job.weights_file, job)
        self.paths = list(weights)
        weights |= _tensors(job.frozen_file, job)
        for path, weight in weights.items():
            if weight.ndim == 4:  # JAX's axes, over PyTorch's channels-last memory
                weights[path] = weight.permute(3, 0, 1, 2).contiguous().permute(1, 2, 3, 0)
        trainable = [weights[path].requires_grad_() for path in self.paths]
        super().__init__(job, untrained.LOSSES[job.row](weights), trainable)

    def outputs(self, result: Any) -> Arrays:
        tensors = [*(parameter.grad for parameter in self.trainable), result]
        pairs = zip([*self.paths, LOSS], tensors, strict=True)
        return {path: tensor.float().cpu().numpy() for path, tensor in pairs}
