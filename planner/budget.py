"""Finds the fastest plan that fits a memory budget, by XLA's own count."""

import bisect
import functools
from collections.abc import Callable
from dataclasses import replace

from planner import cost
from planner.errors import PlanError
from planner.pipeline import Program, make_program
from planner.plan import Plan
from planner.report.table import format_bytes

# From speed alone to memory above all: `memory_exponent`, and a factor on the target's
# `bytes_worth_a_second`.
_SPEED, _GENTLE = (0.0, 10), ((0.03, 1), (0.08, 1))
_HARSH = ((0.2, 1), (0.3, 3 / 8), (0.5, 1 / 8), (1.0, 1 / 40), (8.0, 1 / 4000))
# The estimate has been seen at up to this many times XLA's count.
_LARGEST_OVERESTIMATE = 1.3


def fit_budget(budget: int, default: Program, to_plan: Callable[[Program], Plan]) -> Plan:
    target = default.target
    # The candidates do not depend on the budget, so the smallest one named below can be met.
    tight = replace(target, free_bytes=0, has_budget=True)
    # None is the default plan, which on a GPU is for speed alone.
    pressures = (_SPEED, None, *_HARSH) if target.trades_time else (None, *_GENTLE, *_HARSH)

    @functools.cache
    def rung(step: int) -> tuple[Program, cost.Estimate]:
        program = default
        if pressure := pressures[step]:
            worth = pressure[1] * target.bytes_worth_a_second
            pressed = replace(tight, memory_exponent=pressure[0], bytes_worth_a_second=worth)
            # Where memory is no object, a small step should not recompute to save some.
            pressed = pressed if step else replace(pressed, free_bytes=target.free_bytes)
            program = make_program(default.model, default.selected, default.switches, pressed)
        seconds, peak_bytes = cost.estimate(program.graph, target)
        devices = program.launch.devices_in_shard if program.launch else 1
        return program, cost.Estimate(seconds, peak_bytes // devices)

    # Planning and compiling both take time, so rungs that will hardly fit are tried last.
    steps = range(len(pressures))
    first_likely = bisect.bisect_left(
        steps, True, key=lambda step: rung(step)[1].peak_bytes <= _LARGEST_OVERESTIMATE * budget
    )
    counts: dict[cost.Estimate, int] = {}
    for step in (*steps[first_likely:], *reversed(steps[:first_likely])):
        program, estimate = rung(step)
        if estimate not in counts:  # Equal estimates mean equal programs.
            plan = to_plan(program)
            if plan.report.temp_bytes <= budget:
                return plan
            counts[estimate] = plan.report.temp_bytes
    least = min(counts.values())
    raise PlanError(
        f"No plan fits memory_budget={budget} ({format_bytes(budget)}). The smallest budget "
        f"that can be met is {least} bytes ({format_bytes(least)}). Raise the "
        "budget, or use a smaller batch or shorter inputs."
    )
