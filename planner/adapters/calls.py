"""A call whose `params` or arguments hold models, as the plain trees that the compiler takes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from planner.adapters.base import Adapter, Modes, Reading
from planner.adapters.changes import Place, find_changes, run_on_models
from planner.adapters.finding import Adapters, kind_of
from planner.errors import PlanError
from planner.trace import checked_output


@dataclass(frozen=True)
class Call:
    """Each field has an entry for `params`, then one for each argument."""

    adapters: tuple[Adapter | None, ...]  # None for an argument that holds no model
    readings: tuple[Reading | None, ...]
    trees: tuple[Any, ...]

    @classmethod
    def of(cls, known: Adapters, params: Any, args: Sequence[Any]) -> "Call":
        entries: list[tuple[Adapter | None, Reading | None, Any]] = []
        for i, given in enumerate((params, *args)):
            if i and (isinstance(given, jax.Array) or kind_of(given) is Adapter):
                entries.append((None, None, given))
            else:
                adapter, reading = known.open(given)
                entries.append((adapter, reading, adapter.tree(reading.arrays)))
        call = cls(*zip(*entries, strict=True))
        if any(call.adapters[1:]):
            call.refuse_sharing({})
        return call

    @property
    def adapter(self) -> Adapter:
        assert self.adapters[0]
        return self.adapters[0]

    def write(self, changes: Mapping[Place, Any]) -> None:
        for i, (adapter, reading) in enumerate(zip(self.adapters, self.readings, strict=True)):
            if adapter and reading and (own := {k: x for (j, k), x in changes.items() if j == i}):
                adapter.write(reading, own)

    def refuse_sharing(self, taken: Mapping[int, str]) -> None:
        """A variable in two trees would become two. `taken` names others' variables, by id."""
        names = dict(taken)
        for i, (adapter, reading) in enumerate(zip(self.adapters, self.readings, strict=True)):
            if adapter and reading:
                own = adapter.variable_names(reading, f"args/{i - 1}" if i else "params")
                for shared in own.keys() & names.keys():
                    raise PlanError(
                        f"{names[shared]} and {own[shared]} are one variable. Pass it once, and "
                        "have the loss reach it from there."
                    )
                names |= own


def plain_loss(
    loss_fn: Callable[..., Any], adapters: Sequence[Adapter | None], has_aux: bool, modes: Modes
) -> Callable[..., Any]:
    """A loss of plain trees that returns `(loss, (aux, changes))`."""

    def run(*trees: Any) -> Any:
        return run_on_models(loss_fn, adapters, trees, modes)

    def loss(*trees: Any) -> Any:
        output, changes = find_changes(run, trees, lambda place: is_steady(adapters, place))
        output = checked_output(output, has_aux)
        value, aux = output if has_aux else (output, None)
        return value, (aux, changes)

    return loss


def is_steady(adapters: Sequence[Adapter | None], place: Place) -> bool:
    adapter = adapters[place[0]]
    return adapter is None or place[1] not in adapter.state
