"""Runs a loss on models, and finds which of their arrays it really changes."""

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from ir import primitives
from ir.graph import Graph, Op, Value
from ir.jaxpr import from_jaxpr
from planner.adapters.base import Adapter, Modes
from planner.errors import PlanError

Name = TypeVar("Name", bound=Hashable)
Place = tuple[int, int]  # which of `(params, *args)`, and which of its arrays


def run_on_models(
    loss_fn: Callable[..., Any],
    adapters: Sequence[Adapter | None],
    trees: Sequence[Any],
    modes: Modes,
) -> tuple[Any, dict[Place, tuple[Any, Any]]]:
    """The output, and each model's arrays before and after. A tree without an adapter is data."""
    with contextlib.ExitStack() as stack:
        running = {
            i: stack.enter_context(adapter.running(jax.tree.leaves(trees[i]), {} if i else modes))
            for i, adapter in enumerate(adapters)
            if adapter
        }
        before = {i: read() for i, (_, read) in running.items()}
        output = loss_fn(*(running[i][0] if i in running else x for i, x in enumerate(trees)))
        pairs = {
            (i, k): pair
            for i, (_, read) in running.items()
            for k, pair in enumerate(zip(before[i], read(), strict=True))
        }
    for (i, k), (old, new) in pairs.items():
        if new is not old and (adapter := adapters[i]) and jnp.shape(new) != jnp.shape(old):
            raise PlanError(
                f"The loss changes the shape of {adapter.paths[k]!r} from {jnp.shape(old)} to "
                f"{jnp.shape(new)}. Start it at the shape that it keeps."
            )
    return output, pairs


def find_changes(
    function: Callable[..., tuple[Any, Mapping[Name, tuple[Any, Any]]]],
    inputs: Sequence[Any],
    is_steady: Callable[[Name], bool],
) -> tuple[Any, dict[Name, Any]]:
    """`function(*inputs)` gives a result, and named arrays before and after. Keeps the changed.

    A framework's `scan` or `remat` may hand back a new tracer for every array that went in. If
    that happens to one that should be steady, a second trace shows whether it is the same.
    """
    leaves, structure = jax.tree.flatten(inputs)
    result, pairs = function(*structure.unflatten(leaves))
    changed = {name: new for name, (old, new) in pairs.items() if new is not old}
    if not any(map(is_steady, changed)):
        return result, changed

    def probe(*leaves: Any) -> list[Any]:
        pairs = function(*structure.unflatten(leaves))[1]
        return [array for name in changed for array in pairs[name]]

    sources = _sources(from_jaxpr(jax.make_jaxpr(probe)(*leaves)))
    moves = zip(changed, sources[::2], sources[1::2], strict=True)
    return result, {name: changed[name] for name, old, new in moves if old != new}


# A value, and the order in which its axes are read.
_Source = tuple[Value, tuple[int, ...]]


def _itself(value: Value) -> _Source:
    return value, tuple(range(len(value.shape)))


def _sources(graph: Graph) -> list[_Source]:
    """For each output, the earliest value that it is a copy of."""
    known: dict[Value, _Source] = {}

    def source(value: Value) -> _Source:
        return known.get(value) or _itself(value)

    for op in graph.ops:
        if op.name == "transpose":
            value, axes = source(op.inputs[0])
            known[op.outputs[0]] = value, tuple(axes[k] for k in op.params["permutation"])
        else:
            known.update({result: source(x) for result, x in _handed_on(op).items()})
    return list(map(source, graph.outputs))


def _handed_on(op: Op) -> dict[Value, Value]:
    """The results that are one of the op's operands, untouched."""
    if op.name in primitives.IDENTITIES:
        return {op.outputs[0]: op.inputs[0]}
    if not op.regions:
        return {}
    found = []
    for region in op.regions[:1] if op.name == "while" else op.regions:
        first = len(op.inputs) - len(region.inputs)
        positions = {_itself(value): first + k for k, value in enumerate(region.inputs)}
        found.append(list(map(positions.get, _sources(region))))
    # A loop hands on a carry only to itself, and stacks only what it was given stacked.
    carries = {result: operand for operand, result in op.carried}
    stacked = op.params.get("consts", 0) + len(carries)
    return {
        op.outputs[k]: op.inputs[position]
        for k, (position, *others) in enumerate(zip(*found, strict=True))
        if position is not None and all(other == position for other in others)
        if (position == carries[k] if k in carries else position >= stacked)
    }
