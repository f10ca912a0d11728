"""Keras 3 on JAX: layers that own their variables, and are called in a stateless scope."""

import contextlib
import contextvars
import re
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from planner.adapters.base import Adapter, Arrays, Modes, Norm, Reading, Running, with_paths
from planner.errors import PlanError
from planner.roles import Role
from planner.selection import Choice

# Keras's scopes hide each other, so all the models of one call share the first one's.
_SCOPE: contextvars.ContextVar[tuple[Any, set[int]] | None] = contextvars.ContextVar(
    "scope", default=None
)


class KerasAdapter(Adapter):
    """Keras lists a layer's sublayers, and tells state from frozen weights, only in private."""

    framework = "keras"
    switch = "trainable=False"
    is_live = True

    def __init__(self, reading: Reading) -> None:
        import keras

        self._models, self._container = jax.tree.flatten(reading.model)
        self._variables = variables = reading.variables
        self._positions = {id(variable): k for k, variable in enumerate(variables)}
        self._layers = layers = _layers(self._models)
        # Flags are read now, as a form stands for the flags that the model had.
        trainable = {id(v) for model in self._models for v in model.trainable_variables}
        weights = {id(v) for layer in layers for v in layer._trainable_variables}
        norms = [x for x in layers if isinstance(x, keras.layers.BatchNormalization)]
        statistics = {id(v) for norm in norms for v in norm._non_trainable_variables} - weights

        def role(variable: Any) -> Role:
            if id(variable) in statistics:
                return Role.STATISTIC
            if id(variable) in trainable:
                return Role.TRAINABLE
            return Role.FROZEN if id(variable) in weights else Role.BUFFER

        owned = _variables_of(self._models)
        trees = [OrderedDict.fromkeys(_distinct(v.path for v in own), 0) for own in owned]
        structure = jax.tree.structure(self._container.unflatten(trees))
        super().__init__(structure, list(map(role, variables)))
        # Keras numbers unnamed layers through the process, so a rebuilt model has other paths.
        self.stored_names = _distinct(re.sub(r"_\d+(?=/)|#\d+$", "", x) for x in self.paths)
        self.state = frozenset(
            k
            for k, variable in enumerate(variables)
            if not self.roles[k].is_parameter and not _is_quantised(variable)
        )
        self._norms = {self._norm(layer): layer for layer in norms if layer.built}
        self.norms = sorted(self._norms, key=lambda norm: norm.statistics)

    @classmethod
    def model_types(cls) -> tuple[type, ...]:
        import keras

        return (keras.Layer,)

    @classmethod
    def read(cls, model: Any) -> Reading:
        models, container = jax.tree.flatten(model)
        _check_usable(models)
        variables = [variable for own in _variables_of(models) for variable in own]
        flags = [(id(x), x.trainable) for x in (*_layers(models), *variables)]
        arrays = [variable.value for variable in variables]
        return Reading(arrays, (container, flags), model, variables)

    @classmethod
    def of(cls, reading: Reading) -> Adapter:
        return cls(reading)

    def with_arrays(self, arrays: Arrays) -> Any:
        """The model itself, as Keras cannot copy one cheaply."""
        pairs = enumerate(zip(self._variables, arrays, strict=True))
        self._assign({k: array for k, (variable, array) in pairs if variable.value is not array})
        return self._container.unflatten(self._models)

    def write(self, reading: Reading, changes: Mapping[int, Any]) -> None:
        self._assign(changes)

    @contextlib.contextmanager
    def running(self, arrays: Arrays, modes: Modes) -> Iterator[Running]:
        with contextlib.ExitStack() as stack:
            scope, known = _SCOPE.get() or stack.enter_context(_stateless())
            known.update(map(id, self._variables))
            for variable, array in zip(self._variables, arrays, strict=True):
                variable.assign(array)
            for norm, is_stored in modes.items():
                layer = self._norms[norm]  # The public setter would change its variables' flags.
                stack.callback(setattr, layer, "_trainable", layer.trainable)
                layer._trainable = not is_stored
            model = self._container.unflatten(self._models)
            yield model, lambda: list(map(scope.get_current_value, self._variables))
            if sum(map(len, _variables_of(self._models))) != len(self._variables):
                raise PlanError(
                    "The loss made new variables in the Keras model, so a part of it was not "
                    "built. Call the model once on a batch before planning."
                )
            # `compute_loss` logs each output's loss for Keras's own `fit`, which resets the log.
            losses = filter(None, (getattr(x, "_compile_loss", None) for x in self._models))
            known.update(id(v) for loss in losses for log in loss.metrics for v in log.variables)

    def check_for_trainer(self, selected: Sequence[int]) -> None:
        for k in selected:
            variable = self._variables[k]
            if variable.constraint is not None or variable.overwrite_with_gradient:
                raise PlanError(
                    f"{self.paths[k]!r} has a constraint or an update rule that only Keras's own "
                    "optimizers apply. Freeze it, or pass a plan's gradients to one of those."
                )

    def select(self, trainable: Any, arrays: Arrays) -> list[Choice]:
        return super().select(with_paths(trainable, self._paths_of), arrays)

    def _paths_of(self, entry: Any) -> list[str] | None:
        """Those of a variable, or of a layer's weights."""
        import keras

        if not isinstance(entry, keras.Layer | keras.Variable):
            return None
        is_layer = isinstance(entry, keras.Layer)
        found = (self._positions.get(id(v)) for v in (entry.weights if is_layer else [entry]))
        positions = [k for k in found if k is not None]
        return [self.paths[k] for k in positions if not is_layer or self.roles[k].is_parameter]

    def _norm(self, layer: Any) -> Norm:
        own = [self._positions[id(variable)] for variable in layer.weights]
        name = self.paths[own[0]].rpartition("/")[0]
        parameters = tuple(k for k in own if self.roles[k].is_parameter)
        statistics = tuple(k for k in own if k not in parameters)
        if not parameters and layer.trainable:
            parameters = self.parameters_near(name)
        return Norm(name, parameters, statistics)

    def _assign(self, changes: Mapping[int, Any]) -> None:
        from keras.src.backend import in_stateless_scope

        for k, array in changes.items():
            if isinstance(array, jax.core.Tracer) and not in_stateless_scope():
                raise PlanError(
                    f"{self.paths[k]!r} changes, but a Keras variable cannot be assigned inside "
                    "jit, vmap or scan. Call this outside them, or in a keras.StatelessScope."
                )
            self._variables[k].assign(array)


@contextlib.contextmanager
def _stateless() -> Iterator[tuple[Any, set[int]]]:
    """A scope, and the ids of the variables that may be assigned in it."""
    import keras

    known: set[int] = set()
    scope = keras.StatelessScope(collect_losses=True, initialize_variables=False)
    token = _SCOPE.set((scope, known))
    try:
        with scope:
            yield scope, known
    finally:
        _SCOPE.reset(token)
        # Leaving a scope initialises the variables made so far, which must not get tracers.
        with jax.ensure_compile_time_eval(), keras.StatelessScope():
            pass
    if not known.issuperset(scope.state_mapping):
        raise PlanError(
            "The loss assigns to a Keras variable that is not the model's, such as a metric's or "
            "the seed of a layer that it closes over, and the change would be lost. Make that "
            "layer a part of the model, and update metrics outside the loss."
        )


def _check_usable(models: Sequence[Any]) -> None:
    import keras

    if keras.backend.backend() != "jax":
        raise PlanError(
            f"Keras runs on {keras.backend.backend()}. Set KERAS_BACKEND=jax before importing it."
        )
    for model in models:
        if not isinstance(model, keras.Layer):
            raise PlanError(
                f"params holds a {type(model).__name__} beside a Keras model. Make it a weight of "
                "a layer, or pass it as an argument of the loss."
            )
        if not model.built and not model.variables:
            raise PlanError(
                f"The Keras model {model.name!r} is not built, so it has no weights yet. Call it "
                "once on a batch, or call its build method."
            )


def _layers(models: Sequence[Any]) -> list[Any]:
    return list({id(x): x for model in models for x in model._flatten_layers()}.values())


def _variables_of(models: Sequence[Any]) -> list[list[Any]]:
    """A variable that several models share goes with the first."""
    seen: set[int] = set()
    owned = []
    for model in models:
        metrics = (v for x in model._flatten_layers() for own in x._metrics for v in own.variables)
        fresh = {id(v): v for v in (*model.variables, *metrics) if id(v) not in seen}
        seen.update(fresh)
        owned.append(list(fresh.values()))
    return owned


def _is_quantised(variable: Any) -> bool:
    return len(variable.shape) > 1 and jnp.dtype(variable.dtype).itemsize == 1


def _distinct(names: Iterable[str]) -> list[str]:
    """The second use of a name becomes `name#2`."""
    uses: Counter[str] = Counter()
    distinct = []
    for name in names:
        uses[name] += 1
        distinct.append(name if uses[name] == 1 else f"{name}#{uses[name]}")
    return distinct
