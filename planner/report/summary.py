"""A plan's totals."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from ir.graph import Graph
from planner.cost import count_flops, trips
from planner.pipeline import Program, make_program
from planner.report.contributions import Cost, costs_by_pass, shards
from planner.report.explain import Explainer
from planner.report.flow import Flow, gradient_flow
from planner.report.layers import Layers, Role
from planner.report.obstacles import Obstacle, find_obstacles
from planner.sharding.traffic import Collective, collectives
from planner.switches import PASS_NAMES, Switches


class Report:
    def __init__(
        self,
        program: Program,
        layers: Layers,
        compiled: Callable[[], Any],
        compile_other: Callable[[Program], Any],
    ) -> None:
        """`compiled` gives the step's `Compiled`, and `compile_other` that of another program."""
        self._program, self._compiled, self._compile_other = program, compiled, compile_other
        self.layers = layers
        self.skipped = [name for name, layer in layers.items() if layer.role is Role.SKIPPED]
        self.flops = shards(program) * sum(map(count_flops, program.graph.ops))
        self.tile_counts = list(_tile_counts(program.graph))
        self.skips_rows = any(
            name == "compact" and after.ops != before.ops
            for (_, before), (name, after) in itertools.pairwise(program.history)
        )
        self.is_pruned = "prune" not in program.switches.disabled
        # An abstract mesh has no devices to compile for.
        mesh = program.target.placement.mesh if program.target.placement else None
        self.device_count = int(mesh.size) if isinstance(mesh, jax.sharding.Mesh) else 1

    @functools.cached_property
    def temp_bytes(self) -> int:
        """XLA's own count of the step's temporaries. Reading it compiles the step."""
        return int(self._compiled().memory_analysis().temp_size_in_bytes)

    @functools.cached_property
    def collectives(self) -> list[Collective]:
        """What the devices exchange. On several, reading it compiles the step."""
        return collectives(self._compiled()) if self.device_count > 1 else []

    @property
    def bytes_sent(self) -> int:
        """By each device, in one step."""
        return sum(each.bytes_sent for each in self.collectives)

    @functools.cached_property
    def unpruned_bytes_sent(self) -> int:
        if self.device_count == 1 or not self.is_pruned:
            return self.bytes_sent
        return sum(each.bytes_sent for each in collectives(self._compile_other(self._unpruned)))

    @functools.cached_property
    def unpruned_layers(self) -> Layers:
        """The layers as `PLANNER_NO_PRUNE=1` would plan them."""
        return Layers(self._unpruned)

    @functools.cached_property
    def passes(self) -> list[Cost]:
        """A step's operations and estimated memory: unpruned, pass by pass, and as planned."""
        return costs_by_pass(self._program, self._unpruned)

    @functools.cached_property
    def obstacles(self) -> list[Obstacle]:
        """The ops that stopped a pass, each with its line of the model."""
        return find_obstacles(self._program)

    @functools.cached_property
    def flow(self) -> Flow:
        return gradient_flow(self._program, self.layers)

    def why(self, name: str) -> str:
        return self._explainer.why(name)

    @functools.cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self._program, self.layers)

    @functools.cached_property
    def _unpruned(self) -> Program:
        program, switches = self._program, Switches(frozenset(PASS_NAMES))
        return make_program(program.model, program.selected, switches, program.target)

    def __repr__(self) -> str:
        return f"Report(flops={self.flops:,}, skipped={self.skipped})"


def _tile_counts(graph: Graph) -> Iterator[int]:
    """The most trips of each of the planner's outermost loops over the model's work."""
    for op in graph.ops:
        if op.regions and not op.origin.layer and any(v.is_inexact for v in op.outputs):
            yield from [trips(op)] if trips(op) > 1 else _tile_counts(op.regions[0])
