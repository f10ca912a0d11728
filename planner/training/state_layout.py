"""Sorts an Optax state's arrays by their owner: one leaf, a cohort of leaves, or the run."""

import enum
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from planner.nodes import children_of
from planner.trees import path_of

Keys = tuple[Any, ...]


class Scope(enum.Enum):
    LEAF = enum.auto()  # a moment
    COHORT = enum.auto()  # stands beside moments, as Adam's count does
    RUN = enum.auto()  # anything else, as a schedule's count


class Slot(NamedTuple):
    """One array of the state. `name` does not depend on which leaves train."""

    scope: Scope
    name: str
    leaf: int | None = None  # the position in `params` of a moment's leaf


def find_slots(state: Any, leaves: Mapping[Keys, int]) -> list[Slot]:
    """A slot for each array of `state`. `leaves` gives the position of each trained leaf's path."""
    return list(_slots(state, (), leaves, Scope.RUN))


def stage_names(state: Any) -> list[str]:
    """The classes of the states that make up `state`, outermost first."""
    own = [type(state).__name__] if _is_optax_state(state) else []
    return own + [name for _, child in children_of(state) for name in stage_names(child)]


def _slots(node: Any, keys: Keys, leaves: Mapping[Keys, int], scope: Scope) -> Iterator[Slot]:
    if moments := _moments(node, keys, leaves):
        yield from moments
    elif hasattr(node, "shape"):
        yield Slot(scope, path_of(keys))
    else:
        children = children_of(node)
        has_moments = any(_moments(child, (*keys, key), leaves) for key, child in children)
        for key, child in children:
            is_clock = has_moments and hasattr(child, "shape")
            yield from _slots(child, (*keys, key), leaves, Scope.COHORT if is_clock else Scope.RUN)


def _moments(node: Any, keys: Keys, leaves: Mapping[Keys, int]) -> list[Slot]:
    """The slots of `node` if it has the tree of the parameters, else none."""
    slots = []
    for path, array in jax.tree.leaves_with_path(node, is_leaf=_is_optax_state):
        depth = next((n for n in range(len(path) + 1) if path[:n] in leaves), None)
        if depth is None or _is_optax_state(array):
            return []
        if depth == 0 and (path or not array.shape):  # `params` is one array, so all paths match.
            return []
        slots.append(Slot(Scope.LEAF, path_of((*keys, *path[depth:])), leaves[path[:depth]]))
    return slots


def _is_optax_state(node: Any) -> bool:
    kind = type(node)
    return kind.__module__.partition(".")[0] == "optax" and kind.__name__ != "MaskedNode"
