"""What the planner needs to know of a model. This class itself serves a plain pytree."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax

from planner.errors import PlanError
from planner.roles import Role, roles_in
from planner.selection import Choice, select
from planner.trees import param_paths, with_ancestors

Arrays = Sequence[Any]


class Reading(NamedTuple):
    """A model as it is now. Equal `form`s trace alike, so one adapter serves them all."""

    arrays: Arrays
    form: Any
    model: Any = None
    variables: Sequence[Any] = ()  # the object that holds each array, where it can be assigned to


@dataclass(frozen=True)
class Norm:
    """A batch-norm layer. Its arrays are given by their positions in the model."""

    name: str
    parameters: tuple[int, ...]
    statistics: tuple[int, ...] = ()


# For each batch-norm layer that is named, whether it runs on its stored statistics.
Modes = Mapping[Norm, bool]
# A model to call, and a function that gives its arrays at that moment.
Running = tuple[Any, Callable[[], Arrays]]


class Adapter:
    """One form of a model. The compiler sees `structure`, whose paths are the user's names."""

    framework: ClassVar[str] = ""  # the module that is imported wherever such a model exists
    switch: ClassVar[str] = "use_running_average=True"  # has batch norm use stored statistics
    is_live: ClassVar[bool] = False  # a trainer keeps the user's own object up to date

    def __init__(self, structure: Any, roles: Sequence[Role] | None = None) -> None:
        self.structure = structure
        numbered = self.tree(range(structure.num_leaves))
        self.paths = param_paths(numbered)
        self.roles = roles_in(numbered) if roles is None else roles
        self.stored_names = self.paths  # what a checkpoint calls each array
        self.state: frozenset[int] = frozenset()  # the arrays that a call is expected to change
        self.norms: Sequence[Norm] = ()

    @classmethod
    def model_types(cls) -> tuple[type, ...]:
        return ()

    @classmethod
    def read(cls, model: Any) -> Reading:
        return Reading(*jax.tree.flatten(model))

    @classmethod
    def of(cls, reading: Reading) -> "Adapter":
        return cls(reading.form)

    def tree(self, entries: Any) -> Any:
        return self.structure.unflatten(entries)

    def as_grads(self, entries: Arrays) -> Any:
        """One entry for each array, in the container that the framework gives gradients in."""
        return self.tree(entries)

    def from_plain(self, grads: Any) -> Any:
        return self.as_grads(self.structure.flatten_up_to(grads))

    def to_plain(self, updates: Any) -> Any:
        return updates

    def with_arrays(self, arrays: Arrays) -> Any:
        return self.tree(arrays)

    def write(self, reading: Reading, changes: Mapping[int, Any]) -> None:
        """Stores what a call has changed in the model that was read."""

    def variable_names(self, reading: Reading, root: str) -> dict[int, str]:
        """By the variable's id."""
        pairs = zip(reading.variables, self.paths, strict=False)
        return {id(x): f"{root}/{path}" for x, path in pairs if x is not None}

    @contextlib.contextmanager
    def running(self, arrays: Arrays, modes: Modes) -> Iterator[Running]:
        yield self.with_arrays(arrays), lambda: arrays

    def statistics_in(self, state: Any, norm: Norm) -> Arrays:
        """The layer's statistics, if they are kept outside the model, in a trainer's `state`."""
        return ()

    def check_for_trainer(self, selected: Sequence[int]) -> None:
        """Raises if an Optax update of these arrays would leave out something of the model's."""

    def select(self, trainable: Any, arrays: Arrays) -> list[Choice]:
        return select(trainable, self.tree(arrays), self.roles)

    def parameters_near(self, path: str) -> tuple[int, ...]:
        """Those of the layer or, if it has none, of the nearest layer around it that has."""
        parameters = [k for k, role in enumerate(self.roles) if role.is_parameter]
        for node in reversed(with_ancestors(path)):
            if found := tuple(k for k in parameters if self.paths[k].startswith(f"{node}/")):
                return found
        return tuple(parameters)


def with_paths(trainable: Any, paths_of: Callable[[Any], Sequence[str] | None]) -> Any:
    """`trainable` with paths in place of each entry that `paths_of` knows, if there is any."""
    if isinstance(trainable, dict):
        entries = list(trainable.items())
    else:
        is_list = isinstance(trainable, list | tuple | set | frozenset)
        entries = [(entry, True) for entry in (trainable if is_list else [trainable])]
    found = [paths_of(entry) for entry, _ in entries]
    if all(paths is None for paths in found):
        return trainable
    patterns: dict[Any, Any] = {}
    for (entry, choice), paths in zip(entries, found, strict=True):
        if paths is not None and not paths:
            raise PlanError(
                f"In trainable: {str(entry)[:200]} matches no floating-point parameter of this "
                "model. Select something that it holds."
            )
        for pattern in paths or [entry]:
            patterns.pop(pattern, None)  # Later patterns win.
            patterns[pattern] = choice
    return patterns
