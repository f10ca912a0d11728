"""The layer graph of a program: each layer's role, and what it costs."""

import enum
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import networkx as nx

from ir import primitives
from ir.graph import Graph, Op, Phase, Value
from ir.printer import format_type
from ir.views import layer_view
from planner.cost import count_flops
from planner.derivatives import Derivatives
from planner.passes.prune import Activity, prune
from planner.pipeline import Program


class Role(enum.StrEnum):
    TRAINABLE = "trainable"
    FROZEN = "frozen"  # it passes gradients on, and trains nothing
    SKIPPED = "skipped"  # it has no backward work


class Kept(NamedTuple):
    """A forward result that backward work reads."""

    type: str
    op: str
    layer: str  # that computes it
    nbytes: int


@dataclass(frozen=True)
class Layer:
    name: str
    role: Role
    params: tuple[str, ...]  # the paths that it reads
    forward_flops: int
    backward_flops: int
    kept_bytes: int  # forward results that its backward work reads, for the whole batch
    kept: tuple[Kept, ...]


class Layers(Mapping[str, Layer]):
    """Layers by name, in the order that they start."""

    def __init__(self, program: Program) -> None:
        model = program.model
        self._view = layer_view(model.graph)
        reads: dict[str, dict[str, None]] = {name: {} for name in self._view}
        for op in model.graph.ops:
            reads[op.origin.layer].update(
                {model.paths[v]: None for v in op.inputs if v in model.paths}
            )
        # Passes move work between layers, so roles come from the model as it was written.
        self.activity = prune(model.graph, list(program.selected), Derivatives())
        roles = {**dict.fromkeys(self._view, Role.SKIPPED), **_roles(program, self.activity)}
        flops: Counter[tuple[str, bool]] = Counter()
        for op in program.untiled.ops:
            flops[op.origin.layer, op.origin.phase is Phase.FORWARD] += count_flops(op)
        kept = _kept_values(program.untiled)
        self._layers = {
            name: Layer(
                name,
                role,
                tuple(reads[name]),
                flops[name, True],
                flops[name, False],
                sum(value.nbytes for value in kept[name]),
                tuple(kept[name]),
            )
            for name, role in roles.items()
        }

    def __getitem__(self, name: str) -> Layer:
        return self._layers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def __repr__(self) -> str:
        return "\n".join(
            f"{name} [{layer.role}] <- {', '.join(self._view.predecessors(name)) or 'inputs'}"
            for name, layer in self.items()
        )

    def to_networkx(self) -> "nx.DiGraph[str]":
        """A new DAG of layer names. Each node has the fields of its `Layer` as attributes."""
        view = self._view.copy()
        view.add_nodes_from((name, vars(layer)) for name, layer in self.items())
        return view


def _roles(program: Program, activity: Activity) -> dict[str, Role]:
    """Of the layers that have backward work."""
    active = [op for op in program.model.graph.ops if op in activity.operands]
    working = program.joint.differentiated if "prune" in program.switches.disabled else active
    roles = {op.origin.layer: Role.FROZEN for op in working}
    for op in active:
        if any(value in program.trained for value in compress(op.inputs, activity.operands[op])):
            roles[op.origin.layer] = Role.TRAINABLE
    return roles


def _kept_values(graph: Graph) -> dict[str, list[Kept]]:
    """Each kept value counts once, for the first layer whose backward work reads it."""
    stored: dict[Value, tuple[Value, Op]] = {}  # a forward result: the array that really holds it
    kept: dict[str, list[Kept]] = defaultdict(list)
    counted: set[Value] = set()
    for op in graph.ops:
        if op.origin.phase is not Phase.FORWARD:
            for array, maker in (stored[value] for value in op.inputs if value in stored):
                if array not in counted:
                    value = Kept(format_type(array), maker.name, maker.origin.layer, array.nbytes)
                    kept[op.origin.layer].append(value)
                    counted.add(array)
        elif op.name not in primitives.VIEWS:
            stored.update({value: (value, op) for value in op.outputs})
        elif op.inputs and op.inputs[0] in stored:
            stored[op.outputs[0]] = stored[op.inputs[0]]
    return kept
