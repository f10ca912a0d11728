"""PyTorch as a contender, eager or compiled."""

from typing import Any

import torch

from benchmarks.contender import LOSS, Arrays, Job, load_arrays
from benchmarks.pytorch.rows import ROWS


class Torch:
    def __init__(self, job: Job) -> None:
        values = load_arrays(job.weights_file)
        row = ROWS[job.row](values)
        row.model.requires_grad_(False)
        self.weights = {path: row.weight(path) for path in values}
        self.shapes = {path: value.shape for path, value in values.items()}
        for path, weight in self.weights.items():
            weight.train_from(values[path])

        batch = map(torch.from_numpy, load_arrays(job.batch_file).values())
        self.args = [arg.long() if arg.dtype == torch.int32 else arg for arg in batch]
        self.trainable = [p for weight in self.weights.values() for p in weight.parameters]
        self.loss, self.compiles = row.loss, job.contender == "torch-compiled"

    def prepare(self, budget: int | str | None) -> None:
        if self.compiles:
            self.loss = torch.compile(self.loss)

    def step(self) -> Any:
        for parameter in self.trainable:
            parameter.grad = None
        loss = self.loss(*self.args)
        torch.autograd.backward(loss)
        return loss.detach()

    def outputs(self, result: Any) -> Arrays:
        gradients = {path: self.weights[path].gradient(self.shapes[path]) for path in self.weights}
        return gradients | {LOSS: result.numpy()}

    def costs(self) -> dict[str, int]:
        return {}
