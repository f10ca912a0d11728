"""What one choice of trainable set costs, and several as a table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from planner.pipeline import Program
from planner.report.contributions import planned_cost
from planner.report.table import Row, aligned, format_bytes, format_flops

HEADER = ("choice", "trains", "operations", "working memory", "gradients, Adam", "with weights")


@dataclass(frozen=True)
class ChoiceCost:
    choice: Any = field(repr=False)  # a `trainable=` or a `LoraChoice`
    trained_count: int
    flops: int
    peak_bytes: int  # working memory, as the cost model estimates it
    state_bytes: int  # gradients, Adam's two moments, and float32 copies of 16-bit weights
    weight_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.state_bytes + self.peak_bytes


def choice_cost(program: Program, choice: Any) -> ChoiceCost:
    step, first = planned_cost(program), len(program.model.graph.outputs)
    gradients = program.untiled.outputs[first : first + len(program.trained)]
    state_bytes = sum(
        value.nbytes + (3 * 4 * value.size if value.is_low_precision else 2 * value.nbytes)
        for value in gradients
    )
    count = sum(value.size for value in gradients)
    weight_bytes = sum(value.nbytes for value in program.model.paths)
    return ChoiceCost(choice, count, step.flops, step.peak_bytes, state_bytes, weight_bytes)


def choice_rows(costs: Mapping[str, ChoiceCost]) -> list[Row]:
    return [
        (
            name,
            f"{cost.trained_count:,}",
            format_flops(cost.flops),
            *map(format_bytes, (cost.peak_bytes, cost.state_bytes, cost.total_bytes)),
        )
        for name, cost in costs.items()
    ]


def format_choices(costs: Mapping[str, ChoiceCost]) -> str:
    return "\n".join(aligned([HEADER], choice_rows(costs), text_columns=1))
