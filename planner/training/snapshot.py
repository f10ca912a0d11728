"""Everything that training changes, as one value, so that it changes all at once or not at all."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from planner.training.gradients import Gradients
from planner.training.optimizer import Trained
from planner.training.optimizer_state import OptimizerState


@dataclass(frozen=True)
class Snapshot:
    leaves: Sequence[Any]
    state: Any
    key: Any
    optimizer: OptimizerState = field(default_factory=OptimizerState)
    gradients: Gradients = field(default_factory=dict)
    steps: int = 0  # updates so far
    draws: int = 0  # keys drawn from `key` so far

    def with_trained(self, trained: Trained) -> "Snapshot":
        leaves = [trained.leaves.get(k, leaf) for k, leaf in enumerate(self.leaves)]
        return replace(self, leaves=leaves, optimizer=self.optimizer.put(trained))
