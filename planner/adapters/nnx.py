"""Flax NNX: a graph of modules and variables, in which one variable may have several names."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from planner.adapters.base import Adapter, Arrays, Modes, Norm, Reading, Running, with_paths
from planner.errors import PlanError
from planner.lora.weight import factor_flags
from planner.nodes import children_of
from planner.roles import Role
from planner.selection import Choice, select
from planner.trees import leaf_paths, path_of, with_ancestors

Keys = tuple[Any, ...]


class NnxAdapter(Adapter):
    framework = "flax.nnx"

    def __init__(self, reading: Reading) -> None:
        from flax import nnx

        self._graph, self._state_tree = reading.form
        numbered = self._state_tree.unflatten(range(len(reading.arrays)))
        super().__init__(jax.tree.structure(self.to_plain(numbered)), ())
        self._state_paths = leaf_paths(numbered)
        types = [jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)) for x in reading.arrays]
        # For each array: its variable without data, and that variable's keys in the graph.
        shells = nnx.to_flat_state(self._state_tree.unflatten(types))
        self._holders = [(keys, x) for keys, x in shells for _ in jax.tree.leaves(x)]
        self._firsts = {keys: k for k, (keys, _) in reversed(list(enumerate(self._holders)))}
        self._is_float = [jnp.issubdtype(each.dtype, jnp.inexact) for each in types]
        quantised = {path.removesuffix("qvalue") for path in self.paths if path.endswith("qvalue")}
        self.roles = [
            _role(holder, path.rpartition("/")[0] + "/" in quantised)
            for path, (_, holder) in zip(self.paths, self._holders, strict=True)
        ]
        if any(factors := factor_flags(numbered)):  # Those of `add_lora` alone train by default.
            flagged = zip(self.roles, factors, strict=True)
            self.roles = [Role.FROZEN if r is Role.TRAINABLE and not f else r for r, f in flagged]
        self.state = frozenset(
            k for k, (_, holder) in enumerate(self._holders) if not isinstance(holder, nnx.Param)
        )
        # A checkpoint names weights as those of a plain `State` are named.
        pairs = enumerate(zip(self.paths, self._state_paths, strict=True))
        self.stored_names = [path if k in self.state else whole for k, (path, whole) in pairs]
        routes = _routes(reading.model)
        self._names = [
            {_path(route) + path.removeprefix(_path(keys)): route for route in routes[id(holder)]}
            if id(holder) in routes
            else {path: keys}
            for path, (keys, _), holder in zip(
                self.paths, self._holders, reading.variables, strict=True
            )
        ]
        self.norms = [
            self._norm(_path(keys), node)
            for keys, node in nnx.iter_graph(reading.model, graph=True)
            if isinstance(node, nnx.Module)
            and any(isinstance(x, nnx.BatchStat) for x in vars(node).values())
        ]

    @classmethod
    def model_types(cls) -> tuple[type, ...]:
        from flax import nnx

        return nnx.Pytree, nnx.Variable

    @classmethod
    def read(cls, model: Any) -> Reading:
        from flax import nnx

        graph, state = nnx.split(model, graph=True)
        arrays, state_tree = jax.tree.flatten(state)
        holders = jax.tree.leaves(state, is_leaf=_is_variable)
        variables = [x if _is_variable(x) else None for x in holders for _ in jax.tree.leaves(x)]
        return Reading(arrays, (graph, state_tree), model, variables)

    @classmethod
    def of(cls, reading: Reading) -> Adapter:
        return cls(reading)

    def as_grads(self, entries: Arrays) -> Any:
        return self._state_tree.unflatten(entries)

    def to_plain(self, updates: Any) -> Any:
        from flax import nnx

        if _is_variable(updates):
            return updates.get_raw_value()
        if not isinstance(updates, nnx.State):
            return updates
        return _nested({keys: self.to_plain(x) for keys, x in nnx.to_flat_state(updates)})

    def with_arrays(self, arrays: Arrays) -> Any:
        from flax import nnx

        return nnx.merge(self._graph, self.as_grads(arrays))

    def write(self, reading: Reading, changes: Mapping[int, Any]) -> None:
        from flax import nnx

        for k, array in changes.items():
            keys, variable = self._holders[k][0], reading.variables[k]
            if variable is None:
                nnx.update(reading.model, nnx.from_flat_state({keys: array}))
                continue
            leaves, structure = jax.tree.flatten(variable.get_raw_value())
            leaves[k - self._firsts[keys]] = array
            variable.set_raw_value(structure.unflatten(leaves))

    @contextlib.contextmanager
    def running(self, arrays: Arrays, modes: Modes) -> Iterator[Running]:
        from flax import nnx

        model = self.with_arrays(arrays)
        stored = {norm.name for norm, is_stored in modes.items() if is_stored}
        for keys, node in nnx.iter_graph(model, graph=True) if stored else ():
            if _path(keys) in stored and hasattr(node, "use_running_average"):
                node.use_running_average = True

        def read() -> Arrays:
            state = nnx.state(model, graph=True)
            now = dict(zip(leaf_paths(state), jax.tree.leaves(state), strict=True))
            return list(map(now.get, self._state_paths, arrays))

        yield model, read

    def select(self, trainable: Any, arrays: Arrays) -> list[Choice]:
        """Chooses under every name of each array, and requires that they agree."""
        owners = {name: k for k, names in enumerate(self._names) for name in names}
        places = _nested({_keys(name): k for name, k in owners.items()})
        positions = jax.tree.leaves(places)
        trainable = with_paths(self._from_flags(trainable), self._filtered)
        tree = jax.tree.map(arrays.__getitem__, places)
        choices = select(trainable, tree, [self.roles[k] for k in positions])
        first: dict[int, tuple[str, Choice]] = {}
        for k, name, choice in zip(positions, leaf_paths(places), choices, strict=True):
            other, chosen = first.setdefault(k, (name, choice))
            if chosen != choice:
                raise PlanError(
                    f"{other!r} and {name!r} are one tied parameter, but trainable "
                    f"{_verb(chosen)} the first and {_verb(choice)} the second. Give both names "
                    "the same choice."
                )
        return [first[k][1] for k in range(len(arrays))]

    def _filtered(self, entry: Any) -> list[str] | None:
        """The names that an NNX filter matches. A string stays a pattern."""
        from flax import nnx

        is_class = isinstance(entry, type) and issubclass(entry, nnx.Variable)
        if not (is_class or entry is ... or type(entry).__module__ == nnx.filterlib.__name__):
            return None
        matches = nnx.filterlib.to_predicate(entry)
        return [
            name
            for k, names in enumerate(self._names)
            if self._is_float[k] and self.roles[k] is not Role.STATISTIC
            for name, keys in names.items()
            if matches(keys, self._holders[k][1])
        ]

    def _from_flags(self, trainable: Any) -> Any:
        """A module or a `State` of bools, as a predicate."""
        from flax import nnx

        if not isinstance(trainable, nnx.State | nnx.Pytree):
            return trainable
        tree = nnx.state(trainable) if isinstance(trainable, nnx.State) else trainable
        keyed = jax.tree.leaves_with_path(tree, is_leaf=_is_variable)
        flags = {path_of(keys): self.to_plain(flag) for keys, flag in keyed}
        if not all(isinstance(flag, bool) for flag in jax.tree.leaves(flags)):
            raise PlanError(
                "trainable is an NNX object that holds values, not bools. Give a filter, such as "
                "nnx.LoRAParam, or the path of a submodule."
            )
        # A `State` has a tied parameter once, under its first name.
        first = {name: self.paths[k] for k, names in enumerate(self._names) for name in names}

        def is_trainable(path: str, _: Any) -> bool:
            nodes = [*with_ancestors(path), *with_ancestors(first[path])]
            return bool(next((flags[node] for node in nodes if node in flags), False))

        return is_trainable

    def _norm(self, name: str, node: Any) -> Norm:
        own = [k for k, path in enumerate(self.paths) if path.rpartition("/")[0] == name]
        statistics = tuple(k for k in own if self.roles[k] is Role.STATISTIC)
        return Norm(name, self.parameters_near(name), statistics)


def _is_variable(node: Any) -> bool:
    from flax import nnx

    return isinstance(node, nnx.Variable)


def _role(holder: Any, is_quantised: bool) -> Role:
    """A quantised weight's scale is an `nnx.Param`, but belongs to a weight that cannot train."""
    from flax import nnx

    if isinstance(holder, nnx.BatchStat | nnx.RngState):
        return Role.STATISTIC
    return Role.TRAINABLE if isinstance(holder, nnx.Param) and not is_quantised else Role.BUFFER


def _verb(choice: Choice) -> str:
    return "freezes" if not choice else "trains" if choice is True else "trains a part of"


def _path(keys: Sequence[Any]) -> str:
    return "/".join(map(str, keys))


def _keys(path: str) -> Keys:
    return tuple(
        int(key) if key.isdecimal() and str(int(key)) == key else key for key in path.split("/")
    )


def _nested(flat: Mapping[Keys, Any]) -> Any:
    """Dicts, and lists where the keys count up from 0, with None for layers without arrays."""
    if () in flat:
        return flat[()]
    groups: dict[Any, dict[Keys, Any]] = {}
    for (key, *rest), value in flat.items():
        groups.setdefault(key, {})[tuple(rest)] = value
    children = {key: _nested(group) for key, group in groups.items()}
    if children and all(type(key) is int and 0 <= key < 4 * len(children) + 4 for key in children):
        return [children.get(k) for k in range(max(children) + 1)]
    return (
        children if len(set(map(type, children))) < 2 else {str(k): children[k] for k in children}
    )


def _routes(model: Any) -> dict[int, list[Keys]]:
    """Every way from the root to each variable, by its id. NNX itself lists only the first."""
    from flax import nnx

    routes: dict[int, list[Keys]] = {}
    pending: list[tuple[Keys, Any, tuple[int, ...]]] = [((), model, ())]
    while pending:
        keys, node, above = pending.pop()
        if isinstance(node, nnx.Variable):
            routes.setdefault(id(node), []).append(keys)
        elif id(node) not in above:
            if isinstance(node, nnx.Pytree):
                children = list(vars(node).items())
            else:
                children = [(path_of([key]), child) for key, child in children_of(node)]
            pending += [((*keys, *_keys(key)), x, (*above, id(node))) for key, x in children]
    return routes
