"""The layer graph of a program: each layer's role, and what it costs."""

import enum
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass

import networkx as nx

from ir import primitives
from ir.graph import Graph, Phase, Value
from ir.views import layer_view
from planner.cost import count_flops
from planner.pipeline import Program


class Role(enum.StrEnum):
    TRAINABLE = "trainable"
    FROZEN = "frozen"  # it passes gradients on, and trains nothing
    SKIPPED = "skipped"  # it has no backward work


@dataclass(frozen=True)
class Layer:
    name: str
    role: Role
    params: tuple[str, ...]  # the paths that it reads
    forward_flops: int
    backward_flops: int
    kept_bytes: int  # forward results that its backward work reads, for the whole batch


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
        roles, trained = dict.fromkeys(self._view, Role.SKIPPED), set(program.trained)
        for op in program.joint.differentiated:
            active = program.activity.operands.get(op, ())
            if any(on and value in trained for value, on in zip(op.inputs, active, strict=False)):
                roles[op.origin.layer] = Role.TRAINABLE
            elif roles[op.origin.layer] is Role.SKIPPED:
                roles[op.origin.layer] = Role.FROZEN
        flops: Counter[tuple[str, bool]] = Counter()
        for op in program.untiled.ops:
            flops[op.origin.layer, op.origin.phase is Phase.FORWARD] += count_flops(op)
        kept = kept_bytes(program.untiled)
        self._layers = {
            name: Layer(
                name, role, tuple(reads[name]), flops[name, True], flops[name, False], kept[name]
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
        view.add_nodes_from((name, asdict(layer)) for name, layer in self.items())
        return view


def kept_bytes(graph: Graph) -> Counter[str]:
    """Each kept value counts once, for the first layer whose backward work reads it."""
    stored: dict[Value, Value] = {}  # a forward result, and the array that really holds it
    kept: Counter[str] = Counter()
    counted: set[Value] = set()
    for op in graph.ops:
        if op.origin.phase is not Phase.FORWARD:
            for array in {stored[value] for value in op.inputs if value in stored} - counted:
                kept[op.origin.layer] += array.nbytes
                counted.add(array)
        elif op.name not in primitives.VIEWS:
            stored.update({value: value for value in op.outputs})
        elif op.inputs and op.inputs[0] in stored:
            stored[op.outputs[0]] = stored[op.inputs[0]]
    return kept
