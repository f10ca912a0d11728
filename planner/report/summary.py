"""A plan's totals."""

import functools
from collections.abc import Callable
from typing import Any

from planner.cost import count_flops, trips
from planner.pipeline import Program, make_program
from planner.report.layers import Layers, Role
from planner.switches import PASS_NAMES, Switches


class Report:
    def __init__(self, program: Program, layers: Layers, compiled: Callable[[], Any]) -> None:
        self._program, self._compiled = program, compiled
        self.layers = layers
        self.skipped = [name for name, layer in layers.items() if layer.role is Role.SKIPPED]
        self.flops = sum(map(count_flops, program.graph.ops))
        self.tile_counts = [
            trips(op) for op in program.graph.ops if trips(op) > 1 and not op.origin.layer
        ]
        self.is_pruned = "prune" not in program.switches.disabled

    @functools.cached_property
    def temp_bytes(self) -> int:
        """XLA's own count of the step's temporaries. Reading it compiles the step."""
        return int(self._compiled().memory_analysis().temp_size_in_bytes)

    @functools.cached_property
    def unpruned_layers(self) -> Layers:
        """The layers as `PLANNER_NO_PRUNE=1` would plan them."""
        program, switches = self._program, Switches(frozenset(PASS_NAMES))
        return Layers(make_program(program.model, program.selected, switches, program.target))

    def __repr__(self) -> str:
        return f"Report(flops={self.flops:,}, skipped={self.skipped})"
