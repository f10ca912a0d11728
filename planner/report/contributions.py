"""What a step costs after each pass."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ir.graph import Graph
from planner import cost
from planner.pipeline import Program, make_program, with_forward
from planner.switches import PASS_NAMES, Switches

_LEAST_CHANGE = 0.01


class Cost(NamedTuple):
    """Of a step as it stands after the pass `name`. The memory is the cost model's estimate."""

    name: str
    flops: int
    peak_bytes: int


def planned_cost(program: Program) -> Cost:
    return _measure("planned", program.graph, program, shards(program))


def shards(program: Program) -> int:
    """How many times the program's graph runs, side by side, in one step."""
    return program.launch.shards if program.launch else 1


def _measure(name: str, graph: Graph, program: Program, runs: int) -> Cost:
    flops = runs * sum(map(cost.count_flops, graph.ops))
    return Cost(name, flops, cost.estimate(graph, program.target).peak_bytes)


def costs_by_pass(program: Program, unpruned: Program) -> list[Cost]:
    """The unpruned step, the step after each pass that moved a figure, and the planned step."""
    costs = [_measure("unpruned", unpruned.graph, program, 1)]
    if "prune" in program.switches.disabled:
        return [*costs, planned_cost(program)]
    history = _without_false_starts(program.history)
    joint = [name for name, _ in history].index("prune")
    forward = [("prune", history[0][1])]
    for name, graph in history[1:joint]:
        if graph.ops != forward[-1][1].ops:
            forward.append((name, graph))
    # A pass on the forward graph shows its worth only once that has a backward pass.
    steps = [(name, _only_pruned(program, graph)) for name, graph in forward[:-1]]
    steps += [(forward[-1][0], history[joint][1]), *history[joint + 1 :]]
    runs = 1
    for name, graph in steps:
        runs = shards(program) if name == "shard" else runs
        after = _measure(name, graph, program, runs)
        pairs = zip(after[1:], costs[-1][1:], strict=True)
        if name == costs[-1].name:
            costs[-1] = after
        elif name == "prune" or not all(math.isclose(*p, rel_tol=_LEAST_CHANGE) for p in pairs):
            costs.append(after)
    return [*costs, planned_cost(program)]


def _without_false_starts(history: Sequence[tuple[str, Graph]]) -> list[tuple[str, Graph]]:
    """On a mesh, planning may give up one way of sharding for another."""
    starts = [k for k, (name, _) in enumerate(history) if name == "shard"] or [0]
    return [*history[: starts[0]], *history[starts[-1] :]]


def _only_pruned(program: Program, forward: Graph) -> Graph:
    model, selected = with_forward(program.model, program.selected, forward)
    switches = frozenset(PASS_NAMES) - {"prune"}
    return make_program(model, selected, Switches(switches), program.target).untiled
