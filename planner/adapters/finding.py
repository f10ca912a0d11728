"""Finds the adapter for a model."""

import sys
from typing import Any, NamedTuple

import jax

from planner.adapters.base import Adapter, Reading
from planner.adapters.equinox import EquinoxAdapter
from planner.adapters.keras import KerasAdapter
from planner.adapters.nnx import NnxAdapter
from planner.errors import PlanError

# Keras comes first, as it can be set to make its layers NNX modules.
_KINDS: tuple[type[Adapter], ...] = (KerasAdapter, NnxAdapter, EquinoxAdapter)
_FRAMEWORKS = [kind.framework for kind in _KINDS]


class Opened(NamedTuple):
    adapter: Adapter
    reading: Reading


def kind_of(tree: Any) -> type[Adapter]:
    """The adapter class for the models in `tree`, which is `Adapter` itself if there are none."""
    kinds = {kind: kind.model_types() for kind in _KINDS if kind.framework in sys.modules}
    if not kinds:
        return Adapter
    every = tuple(cls for types in kinds.values() for cls in types)
    classes = set(map(type, jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, every))))
    found = {next((k for k in kinds if issubclass(cls, kinds[k])), Adapter) for cls in classes}
    found.discard(Adapter)
    if len(found) > 1:
        raise PlanError(
            f"One tree holds models of {' and '.join(sorted(k.framework for k in found))}. Train "
            "one framework's, and pass the other as an argument of the loss."
        )
    return found.pop() if found else Adapter


def holds_model(params: Any, args: tuple[Any, ...] = ()) -> bool:
    if not any(map(sys.modules.__contains__, _FRAMEWORKS)):
        return False
    trees = (tree for tree in (params, *args) if not isinstance(tree, jax.Array))
    return any(kind_of(tree) is not Adapter for tree in trees)


class Adapters:
    """Gives one adapter for each form, so that adapters can be compared by identity."""

    def __init__(self) -> None:
        # A list, as a model's static attributes need not be hashable.
        self._known: list[tuple[Any, Adapter]] = []

    def open(self, model: Any) -> Opened:
        kind = kind_of(model)
        reading = kind.read(model)
        for form, adapter in reversed(self._known):
            if type(adapter) is kind and form == reading.form:
                return Opened(adapter, reading)
        self._known.append((reading.form, kind.of(reading)))
        return Opened(self._known[-1][1], reading)
