"""Equinox: a pytree whose leaves are not all arrays."""

import contextlib
import inspect
from collections.abc import Iterator
from itertools import compress
from typing import Any

import jax
import numpy as np

from planner.adapters.base import Adapter, Arrays, Modes, Norm, Reading, Running
from planner.errors import PlanError
from planner.roles import Role
from planner.selection import Choice
from planner.trees import merge, path_of

_ARRAY = object()  # stands for an array among the other leaves


class EquinoxAdapter(Adapter):
    framework = "equinox"
    switch = "inference=True"

    def __init__(self, reading: Reading) -> None:
        import equinox as eqx

        self._whole, others = reading.form
        self._leaves = [leaf for _, leaf in others]
        self._is_array = [leaf is _ARRAY for leaf in self._leaves]
        positions = range(len(reading.arrays))
        numbered = self._whole.unflatten(merge([None] * len(others), self._is_array, positions))
        super().__init__(jax.tree.structure(numbered))
        state = _nodes(numbered, (eqx.nn.State, eqx.nn.StateIndex))
        statistics = set(jax.tree.leaves(list(state.values())))
        self.roles = [Role.STATISTIC if k in statistics else r for k, r in enumerate(self.roles)]
        self._layers = _nodes(numbered, eqx.nn.BatchNorm)
        self.norms = [Norm(name, self.parameters_near(name)) for name in self._layers]

    @classmethod
    def model_types(cls) -> tuple[type, ...]:
        import equinox as eqx

        return (eqx.Module,)

    @classmethod
    def read(cls, model: Any) -> Reading:
        leaves, whole = jax.tree.flatten(model)
        kinds = jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct
        arrays = [leaf for leaf in leaves if isinstance(leaf, kinds)]
        # 1, 1.0 and True are equal, but do not trace alike.
        others = [(None, _ARRAY) if isinstance(x, kinds) else (type(x), x) for x in leaves]
        return Reading(arrays, (whole, others))

    @classmethod
    def of(cls, reading: Reading) -> Adapter:
        return cls(reading)

    def with_arrays(self, arrays: Arrays) -> Any:
        return self._whole.unflatten(merge(self._leaves, self._is_array, arrays))

    @contextlib.contextmanager
    def running(self, arrays: Arrays, modes: Modes) -> Iterator[Running]:
        import equinox as eqx

        def with_mode(keys: Any, node: Any) -> Any:
            return eqx.nn.inference_mode(node) if path_of(keys) in stored else node

        stored = {norm.name for norm, is_stored in modes.items() if is_stored}
        model = jax.tree.map_with_path(
            with_mode, self.with_arrays(arrays), is_leaf=lambda x: isinstance(x, eqx.nn.BatchNorm)
        )
        yield model, lambda: arrays

    def statistics_in(self, state: Any, norm: Norm) -> Arrays:
        import equinox as eqx

        found = []
        for each in _nodes(state, eqx.nn.State).values():
            with contextlib.suppress(KeyError):  # It is the state of another model.
                found += jax.tree.leaves(each.substate(self._layers[norm.name]))
        return found

    def select(self, trainable: Any, arrays: Arrays) -> list[Choice]:
        import equinox as eqx

        if _takes_one_leaf(trainable) or _nodes(trainable, eqx.Module):
            try:
                kept = eqx.filter(self.with_arrays(arrays), trainable)
                leaves = compress(self._whole.flatten_up_to(kept), self._is_array)
            except ValueError as error:
                raise PlanError(
                    f"trainable is no filter for this model: {str(error)[:400]}\nStart from "
                    "jax.tree.map(lambda _: False, model), and set parts of it with eqx.tree_at."
                ) from None
            trainable = self.tree(leaf is not None for leaf in leaves)
        return super().select(trainable, arrays)


def _nodes(tree: Any, kinds: Any) -> dict[str, Any]:
    """The outermost nodes of these classes, by path."""
    keyed = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, kinds))
    return {path_of(keys): node for keys, node in keyed if isinstance(node, kinds)}


def _takes_one_leaf(function: Any) -> bool:
    """Whether it is a filter such as `eqx.is_array`, and no function of `(path, leaf)`."""
    return inspect.isfunction(function) and len(inspect.signature(function).parameters) == 1
