"""Finds the fastest plan that fits a memory budget, by XLA's own count."""

from collections.abc import Callable
from dataclasses import replace

from planner import cost
from planner.errors import PlanError
from planner.pipeline import Program, make_program
from planner.plan import Plan
from planner.report.table import format_bytes

# From speed alone to memory above all: `memory_exponent` and `bytes_worth_a_second`.
_PRESSURES = ((0.0, 4e10), (0.2, 4e9), (0.3, 1.5e9), (0.5, 5e8), (1.0, 1e8), (8.0, 1e6))
# The estimate has been seen at up to this many times XLA's count.
_LARGEST_OVERESTIMATE = 1.5


def fit_budget(budget: int, default: Program, to_plan: Callable[[Program], Plan]) -> Plan:
    target = default.target
    # The candidates do not depend on the budget, so the smallest one named below can be met.
    tight = replace(target, free_bytes=0, has_budget=True)
    programs = [default]
    for exponent, worth in _PRESSURES:
        pressed = replace(tight, memory_exponent=exponent, bytes_worth_a_second=worth)
        programs.append(make_program(default.model, default.selected, default.switches, pressed))
    # Equal estimates mean equal programs, which need compiling only once.
    by_estimate = {cost.estimate(program.graph, target): program for program in programs}

    def rank(estimate: cost.Estimate) -> tuple[bool, float]:
        is_unlikely = estimate.peak_bytes > _LARGEST_OVERESTIMATE * budget
        return is_unlikely, cost.step_seconds(estimate, target)

    counts = []
    for estimate in sorted(by_estimate, key=rank):
        plan = to_plan(by_estimate[estimate])
        if plan.report.temp_bytes <= budget:
            return plan
        counts.append(plan.report.temp_bytes)
    raise PlanError(
        f"No plan fits memory_budget={budget} ({format_bytes(budget)}). The smallest budget "
        f"that can be met is {min(counts)} bytes ({format_bytes(min(counts))}). Raise the "
        "budget, or use a smaller batch or shorter inputs."
    )
