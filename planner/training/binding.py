"""How a trainer's plain weights and state stand for the user's model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp

from planner.adapters.base import Adapter, Arrays, Modes
from planner.adapters.calls import Call
from planner.adapters.finding import Adapters, holds_model
from planner.errors import PlanError
from planner.files.names import key_difference, some_names
from planner.layer_names import MODEL_STATE
from planner.parts import Index, part_of
from planner.selection import Chosen, require_any
from planner.training.optimizer import MASTER
from planner.training.regions import Parts, region_shape
from planner.training.snapshot import Snapshot
from planner.trees import merge


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Boxed:
    """An argument that is a model. With one, a step's `aux` is `(aux, changes)`."""

    tree: Any
    adapter: Adapter = field(metadata={"static": True})


class Binding:
    """A model's own state is carried as `{MODEL_STATE: arrays by name, "user": state}`.

    Its other arrays are the trainer's weights. A model without state changes neither.
    """

    def __init__(self, params: Any, trainable: Any, state: Any, adapt_statistics: bool) -> None:
        self._known, self.adapts = Adapters(), adapt_statistics
        self.adapter, reading = self._known.open(params)
        adapter, arrays = self.adapter, reading.arrays
        chosen = adapter.select(trainable, arrays) if adapter.state else ()
        self._is_carried = [k in adapter.state and not chosen[k] for k in range(len(arrays))]
        self._positions = [k for k, is_carried in enumerate(self._is_carried) if not is_carried]
        self._carried_names = list(compress(adapter.stored_names, self._is_carried))
        self._has_user_state = state is not None
        self.stored_names = [adapter.stored_names[k] for k in self._positions]
        # A live model is read and written in place; these are the arrays that it was left with.
        self._live: Any = params if adapter.is_live else None
        self._seen: Arrays = arrays if adapter.is_live else ()
        self._first: Any = self.split(arrays, state)

    def start(self) -> tuple[Any, Any]:
        """The weights and the state to begin with. It lets go of them."""
        (leaves, state), self._first = self._first, None
        return self.adapter.tree(self._in_place(leaves)), state

    def params(self, leaves: Arrays, state: Any) -> Any:
        model = self.adapter.with_arrays(self.joined(leaves, state))
        if self.adapter.is_live:
            self._seen = self.adapter.read(model).arrays
        return model

    def user_state(self, state: Any) -> Any:
        return state["user"] if self._carried_names else state

    def user_keywords(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        state = {"state": self.user_state(keywords["state"])} if self._has_user_state else {}
        return {name: x for name, x in keywords.items() if name != "state"} | state

    def grads(self, entries: Arrays) -> Any:
        return self.adapter.as_grads(self._in_place(entries))

    def parts(self, trainable: Any, now: Snapshot) -> Parts:
        choices = self.adapter.select(trainable, self.joined(now.leaves, now.state))
        require_any(choices)
        chosen = [k for k, choice in enumerate(choices) if choice]
        if carried := [self.adapter.paths[k] for k in chosen if self._is_carried[k]]:
            raise PlanError(
                f"{some_names(carried)} is no parameter, and this trainer holds it as state. To "
                "train it, select it when the Trainer is made."
            )
        self.adapter.check_for_trainer(chosen)
        own = enumerate(choices[k] for k in self._positions)
        return tuple((k, part if isinstance(part, Index) else None) for k, part in own if part)

    def choices(self, selection: Parts) -> Chosen:
        """One for each of the model's arrays."""
        chosen = {self._positions[k]: region or True for k, region in selection}
        return Chosen(chosen.get(k, False) for k in range(len(self._is_carried)))

    def reread(self, now: Callable[[], Snapshot]) -> Snapshot | None:
        """Takes up a live model's flags. Gives a new snapshot if it was assigned to."""
        adapter, reading = self._known.open(self._live)
        if adapter is not self.adapter:
            if difference := key_difference(self.adapter.paths, adapter.paths):
                raise PlanError(
                    f"The model's variables have changed since the Trainer was made: it "
                    f"{difference}. Make a new Trainer; the model has the trained values."
                )
            self.adapter = adapter
        moved = [new is not old for new, old in zip(reading.arrays, self._seen, strict=True)]
        if not any(moved):
            return None
        before = now()
        held = self.joined(before.leaves, before.state)
        fresh = map(_like, compress(reading.arrays, moved), compress(held, moved))
        leaves, state = self.split(merge(held, moved, fresh), self.user_state(before.state))
        self._seen = reading.arrays
        return _with_masters_of_leaves(replace(before, leaves=leaves, state=state))

    def open_args(self, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], Call | None]:
        """The arguments with each model in a box, and if there is one, where changes go."""
        if not holds_model(None, args):
            return args, None
        call = Call.of(self._known, None, args)
        if self._live is not None:
            call.refuse_sharing(
                self.adapter.variable_names(self.adapter.read(self._live), "params")
            )
        pairs = zip(call.trees[1:], call.adapters[1:], strict=True)
        return tuple(Boxed(tree, adapter) if adapter else tree for tree, adapter in pairs), call

    def describe(self, selection: Parts) -> str:
        """What the trainer does about frozen batch norm, for the report."""
        if not (names := [norm.name for norm in self.modes(selection)]):
            return ""
        subject = f"Frozen batch norm ({some_names(names)})"
        if self.adapts:
            return f"{subject} adapts its statistics in training mode, as adapt_statistics is set."
        return (
            f"{subject} runs in inference mode, on its stored statistics, and leaves them alone: "
            f"the trainer sets {self.adapter.switch} for its own steps. adapt_statistics=True "
            "lets them adapt."
        )

    def modes(self, selection: Parts) -> Modes:
        chosen = {self._positions[k] for k, _ in selection}
        frozen = (norm for norm in self.adapter.norms if chosen.isdisjoint(norm.parameters))
        return dict.fromkeys(frozen, not self.adapts)

    def trained_whole(self, selection: Parts, weights: Any) -> set[int]:
        """The arrays that train, but for stacks of layers that train in part."""
        shapes = [leaf.shape for leaf in jax.tree.leaves(weights)]
        return {
            self._positions[k]
            for k, region in selection
            if len(shapes[k]) < 2 or region_shape(region, shapes[k])[:1] == shapes[k][:1]
        }

    def refuse_writes(self, positions: Sequence[int]) -> None:
        if names := [self.adapter.paths[k] for k in positions if not self._is_carried[k]]:
            raise PlanError(
                f"The loss assigns to {some_names(names)}, which only the optimizer may change "
                "under a Trainer. Compute with a copy, or write the loop round a plan."
            )

    def _in_place(self, entries: Arrays) -> list[Any]:
        """One for each of the model's arrays, from one for each weight."""
        rest = iter(entries)
        return [None if is_carried else next(rest) for is_carried in self._is_carried]

    def joined(self, leaves: Arrays, state: Any) -> list[Any]:
        carried = (state[MODEL_STATE][name] for name in self._carried_names)
        return merge(self._in_place(leaves), self._is_carried, carried)

    def split(self, arrays: Arrays, user_state: Any) -> tuple[list[Any], Any]:
        own = dict(zip(self._carried_names, compress(arrays, self._is_carried), strict=True))
        state = {MODEL_STATE: own, "user": user_state} if own else user_state
        return [arrays[k] for k in self._positions], state


def _like(array: Any, held: Any) -> Any:
    return jax.device_put(array, held.sharding if held.committed else None)


def _with_masters_of_leaves(now: Snapshot) -> Snapshot:
    """A float32 copy of a low-precision weight holds only where it still rounds to the weight."""

    def refreshed(moments: Mapping[str, Any], part: Any) -> dict[str, Any]:
        master = moments[MASTER]
        return {**moments, MASTER: jnp.where(master.astype(part.dtype) == part, master, part)}

    records = {
        k: tuple(
            replace(x, moments=refreshed(x.moments, part_of(now.leaves[k], x.region)))
            if MASTER in x.moments
            else x
            for x in own
        )
        for k, own in now.optimizer.records.items()
    }
    return replace(now, optimizer=replace(now.optimizer, records=records))
