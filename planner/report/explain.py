"""Says why a parameter has a gradient, or a layer backward work, or not."""

import functools
import operator
from collections import Counter
from collections.abc import Sequence

import networkx as nx

from ir.graph import Value
from planner.errors import PlanError, did_you_mean
from planner.layer_graph import Node
from planner.parts import format_index
from planner.pipeline import Program
from planner.report.layers import Layer, Layers, Role
from planner.trees import with_ancestors


class Explainer:
    """A picture asks about every layer, so what all the answers need is worked out once."""

    def __init__(self, program: Program, layers: Layers) -> None:
        self._program, self._layers = program, layers
        model, has_source = program.model, layers.activity.has_source
        self._leaves = {path: value for value, path in model.paths.items()}
        self._read = {value for op in model.graph.ops for value in op.inputs}
        self._fed = {
            op.origin.layer
            for op in model.graph.ops
            if not has_source.isdisjoint((*op.inputs, *op.outputs))
        }
        self._trainable = [name for name, layer in layers.items() if layer.role is Role.TRAINABLE]
        own = {name: 1 << position for position, name in enumerate(self._trainable)}
        self._upstream: dict[str, int] = {}  # a bit for each trainable layer
        view = layers.to_networkx()
        for name in nx.topological_sort(view):
            above = (self._upstream[other] | own.get(other, 0) for other in view.pred[name])
            self._upstream[name] = functools.reduce(operator.or_, above, 0)

    def why(self, name: Node | str) -> str:
        name = name.name if isinstance(name, Node) else str(name)
        sentences = [self._about_layer(self._layers[name])] if name in self._layers else []
        if name in self._leaves:
            sentences.append(f"Parameter {name!r} {self._about_parameter(self._leaves[name])}.")
        if sentences := sentences or self._about_group(name):
            return " ".join(sentences)
        known = [node for path in (*self._layers, *self._leaves) for node in with_ancestors(path)]
        raise PlanError(
            f"{name!r} is no parameter or layer of this plan{did_you_mean(name, known)}"
        )

    def _about_parameter(self, value: Value) -> str:
        if value in self._program.trained:
            index = self._program.trained[value]
            extent = "" if index is None else f" for its part {format_index(index)}"
            reason = "it is trainable, and a differentiable path reaches the loss"
            return f"has a gradient{extent}: {reason}"
        if not value.is_inexact:
            return f"has no gradient: it is frozen, as its dtype {value.dtype} has none"
        if value not in self._program.selected:
            return "has no gradient: it is frozen"
        if value not in self._read:
            return "has no gradient: it is selected, but unused, so it cannot reach the loss"
        return (
            "has no gradient: it is selected, but cannot reach the loss; every path from it ends "
            "in a stop_gradient, an integer, a zero derivative or an unused result"
        )

    def _about_layer(self, layer: Layer) -> str:
        subject = f"Layer {layer.name!r}"
        if layer.role is Role.TRAINABLE:
            own = _listed(
                [path for path in layer.params if self._leaves[path] in self._program.trained]
            )
            return (
                f"{subject} has backward work: it reads the trainable {own} and reaches the loss."
            )
        if layer.role is Role.FROZEN:
            if "prune" in self._program.switches.disabled:
                return f"{subject} is frozen, but has backward work because pruning is off."
            bits = self._upstream[layer.name]
            trainable = [name for k, name in enumerate(self._trainable) if bits >> k & 1]
            return (
                f"{subject} is frozen, so it computes no weight gradient, but it passes the "
                f"gradient back to the trainable {_listed(trainable)}."
            )
        return f"{subject} is skipped, with no backward work: {self._why_skipped(layer)}."

    def _why_skipped(self, layer: Layer) -> str:
        if refused := [
            op.name for op in self._program.joint.refused if op.origin.layer == layer.name
        ]:
            return f"JAX cannot differentiate its {min(refused)}"
        if layer.name in self._fed or "prune" in self._program.switches.disabled:
            return "no differentiable path leads through it to the loss"
        return "it is frozen and nothing trainable is upstream, so it has no gradient source"

    def _about_group(self, name: str) -> list[str]:
        prefix = f"{name}/"
        leaves = [value for path, value in self._leaves.items() if path.startswith(prefix)]
        roles = Counter(
            layer.role for layer in self._layers.values() if layer.name.startswith(prefix)
        )
        reasons = Counter(self._about_parameter(value) for value in leaves)
        sentences = [
            f"Under {name!r}, each of {count} of the {len(leaves)} parameters {reason}."
            for reason, count in reasons.items()
        ]
        if roles:
            counts = ", ".join(f"{count} {role}" for role, count in roles.items())
            sentences.append(f"The layers under {name!r}: {counts}.")
        return sentences


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more
