"""Says why a parameter has a gradient, or a layer backward work, or not."""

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


def explain(program: Program, layers: Layers, name: Node | str) -> str:
    name = name.name if isinstance(name, Node) else str(name)
    leaves = {path: value for value, path in program.model.paths.items()}
    sentences = [_about_layer(program, layers, layers[name])] if name in layers else []
    if name in leaves:
        sentences.append(f"Parameter {name!r} {_about_parameter(program, leaves[name])}.")
    if sentences := sentences or _about_group(program, layers, name):
        return " ".join(sentences)
    known = [node for path in (*layers, *leaves) for node in with_ancestors(path)]
    raise PlanError(f"{name!r} is no parameter or layer of this plan{did_you_mean(name, known)}")


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more


def _about_parameter(program: Program, value: Value) -> str:
    if value in program.trained:
        index = program.trained[value]
        extent = "" if index is None else f" for its part {format_index(index)}"
        return (
            f"has a gradient{extent}: it is trainable, and a differentiable path reaches the loss"
        )
    if not value.is_inexact:
        return f"has no gradient: it is frozen, as its dtype {value.dtype} has none"
    if value not in program.selected:
        return "has no gradient: it is frozen"
    if not any(value in op.inputs for op in program.model.graph.ops):
        return "has no gradient: it is selected, but unused, so it cannot reach the loss"
    return (
        "has no gradient: it is selected, but cannot reach the loss; every path from it ends in a "
        "stop_gradient, an integer, a zero derivative or an unused result"
    )


def _about_layer(program: Program, layers: Layers, layer: Layer) -> str:
    subject = f"Layer {layer.name!r}"
    if layer.role is Role.TRAINABLE:
        trained = {program.model.paths[value] for value in program.trained}
        own = _listed([path for path in layer.params if path in trained])
        return f"{subject} has backward work: it reads the trainable {own} and reaches the loss."
    if layer.role is Role.FROZEN:
        if "prune" in program.switches.disabled:
            return f"{subject} is frozen, but has backward work because pruning is off."
        upstream = nx.ancestors(layers.to_networkx(), layer.name)
        trainable = [n for n in layers if n in upstream and layers[n].role is Role.TRAINABLE]
        return (
            f"{subject} is frozen, so it computes no weight gradient, but it passes the gradient "
            f"back to the trainable {_listed(trainable)}."
        )
    return f"{subject} is skipped, with no backward work: {_why_skipped(program, layers, layer)}."


def _why_skipped(program: Program, layers: Layers, layer: Layer) -> str:
    if refused := [op.name for op in program.joint.refused if op.origin.layer == layer.name]:
        return f"JAX cannot differentiate its {min(refused)}"
    has_source = layers.activity.has_source
    ops = [op for op in program.model.graph.ops if op.origin.layer == layer.name]
    is_fed = any(value in has_source for op in ops for value in (*op.inputs, *op.outputs))
    if is_fed or "prune" in program.switches.disabled:
        return "no differentiable path leads through it to the loss"
    return "it is frozen and nothing trainable is upstream, so it has no gradient source"


def _about_group(program: Program, layers: Layers, name: str) -> list[str]:
    prefix = f"{name}/"
    leaves = [value for value, path in program.model.paths.items() if path.startswith(prefix)]
    roles = Counter(layer.role for layer in layers.values() if layer.name.startswith(prefix))
    reasons = Counter(_about_parameter(program, value) for value in leaves)
    sentences = [
        f"Under {name!r}, each of {count} of the {len(leaves)} parameters {reason}."
        for reason, count in reasons.items()
    ]
    if roles:
        counts = ", ".join(f"{count} {role}" for role, count in roles.items())
        sentences.append(f"The layers under {name!r}: {counts}.")
    return sentences
