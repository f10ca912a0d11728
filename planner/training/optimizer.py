"""An Optax transformation, applied to the trained parts alone."""

import functools
import math
import re
import traceback
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from planner.errors import PlanError
from planner.parts import part_of, with_part
from planner.sharding.placement import Axes
from planner.training.arrays import bare_shape, master_dtype
from planner.training.cohorts import Cohorts, EntangledError, Tracked
from planner.training.homes import home_beside, mesh_of, with_homes
from planner.training.regions import Parts, region_shape
from planner.training.state_layout import Scope, Slot, find_slots, stage_names

Named = dict[str, Any]

MASTER = "(master)"  # the name of a low-precision weight's float32 values, among its moments

_NEEDS = "Use one that needs only gradients and parameters, or write the loop round a plan."
# They would take the batch's gradient for a stack of examples' gradients.
_WANTS_EXAMPLES = {"DifferentiallyPrivateAggregateState"}
# They spread one update over several calls, which a change of leaves would cut in two.
_SPANS_CALLS = {"MultiStepsState", "ApplyEvery", "SAMState"}


class Trained(NamedTuple):
    """What an update reads and writes. Leaves and moments are by position in `params`."""

    leaves: dict[int, Any]
    moments: dict[int, Named]
    clocks: list[Named]  # one for each cohort
    run: Named


class Optimizer:
    """On a mesh, the state and the update of a large weight are split over `split_over`."""

    def __init__(self, transformation: Any, params: Any, split_over: Axes = ()) -> None:
        if not all(callable(getattr(transformation, name, None)) for name in ("init", "update")):
            raise PlanError(
                f"optimizer must be an Optax transformation, such as optax.adam(1e-3), not "
                f"{getattr(transformation, '__name__', type(transformation).__name__)!r}."
            )
        self.transformation, self.split_over = transformation, split_over
        keyed, self.structure = jax.tree.flatten_with_path(params)
        self.keys = [keys for keys, _ in keyed]
        self.types = [bare_shape(leaf) for _, leaf in keyed]
        self._rules: dict[Parts, Rule] = {}

    def rule(self, parts: Parts) -> "Rule":
        if parts not in self._rules:
            self._rules[parts] = Rule(self, parts)
        return self._rules[parts]


class Rule:
    """The optimizer on one set of parts. It sees `params`' tree, with None for frozen leaves."""

    def __init__(self, optimizer: Optimizer, parts: Parts) -> None:
        self._optimizer, self.regions = optimizer, dict(parts)
        self.split_over = optimizer.split_over
        self._part_types = {
            k: jax.ShapeDtypeStruct(
                region_shape(region, optimizer.types[k].shape),
                master_dtype(optimizer.types[k].dtype),
            )
            for k, region in parts
        }
        self._has_master = {
            k for k, part in self._part_types.items() if part.dtype != optimizer.types[k].dtype
        }
        self.stages: list[str] = []
        state = self._survey()
        self.slots = find_slots(state, {optimizer.keys[k]: k for k in self.regions})
        self.slot_types, self._state_tree = jax.tree.flatten(state)
        # Zeros read no input, and only inputs that are kept tell `jit` which devices to use.
        self._jitted_initial = jax.jit(self._initial, static_argnums=1, keep_unused=True)

    def initial(self, leaves: Mapping[int, Any], fresh: tuple[int, ...]) -> Trained:
        """A new state, with moments for the `fresh` leaves only. None is ever whole on a device."""
        types = self._sort(self.slot_types, self._part_types, fresh)
        if (homes := self.homes(types, leaves)) is None:
            return self._jitted_initial(leaves, fresh)  # type: ignore[no-any-return]
        initial = with_homes(functools.partial(self._initial, fresh=fresh), homes)
        return jax.jit(initial, keep_unused=True)(leaves)  # type: ignore[no-any-return]

    def homes(self, trained: Trained, leaves: Mapping[int, Any]) -> Trained | None:
        """A sharding for each array of `trained`, or None unless `leaves` lie on one mesh."""
        mesh, *others = {mesh_of(leaf) for leaf in leaves.values()}
        if mesh is None or others:
            return None
        moments = {
            k: {name: self._home(leaves[k], moment) for name, moment in named.items()}
            for k, named in trained.moments.items()
        }
        clocks, run = jax.tree.map(lambda _: jax.NamedSharding(mesh, jax.P()), trained[2:])
        return Trained({k: leaves[k].sharding for k in trained.leaves}, moments, clocks, run)

    def gradient_homes(self, leaves: Mapping[int, Any]) -> dict[int, Any]:
        return {k: self._home(leaves[k], part) for k, part in self._part_types.items()}

    def _home(self, leaf: Any, array: Any) -> Any:
        return home_beside(leaf, array.shape, self.split_over)

    def names(self, scope: Scope) -> list[str]:
        return [slot.name for slot in self.slots if slot.scope is scope]

    def moment_types(self) -> dict[int, Named]:
        return self._sort(self.slot_types, self._part_types, self.regions).moments

    def refusal(self, reason: str) -> PlanError:
        update = getattr(self._optimizer.transformation.update, "__qualname__", "")
        stages = [name for name in dict.fromkeys(self.stages) if name != "EmptyState"]
        names = [f"{_as_function(name)} ({name})" for name in stages]
        return PlanError(
            f"The optimizer made of {', '.join(names) or update.partition('.')[0]} {reason}"
        )

    def refuse_change(self) -> None:
        """Raises if the optimizer's state cannot follow a change of the trainable set."""
        size = sum(math.prod(part.shape) for part in self._part_types.values())
        pairs = zip(self.slots, self.slot_types, strict=True)
        if _SPANS_CALLS.intersection(self.stages):
            raise self.refusal(
                "spreads an update over several steps, so the trainable set cannot change under "
                "it. Accumulate with trainer.backward and trainer.update, or keep to one set."
            )
        if any(slot.scope is Scope.RUN and array.shape == (size,) for slot, array in pairs):
            raise self.refusal(
                "pools all leaves in one vector, as optax.flatten does, so the trainable set "
                "cannot change under it. Leave out the flattening, or keep to one set."
            )

    def apply(
        self, old: Trained, grads: Mapping[int, Any], labels: Mapping[int, NDArray[Any]], go: Any
    ) -> Trained:
        """One update, or none unless `go`. `labels` gives each element's cohort."""
        parts = {k: part_of(old.leaves[k], region) for k, region in self.regions.items()}
        weights = {k: old.moments[k].get(MASTER, part) for k, part in parts.items()}
        # JAX's gradient of a complex weight is the conjugate of the steepest direction.
        grads = {k: jnp.conj(grads[k]).astype(weights[k].dtype) for k in weights}
        updates, states = self._update(old, grads, weights, labels)
        weights = {k: (w + updates[k]).astype(w.dtype) for k, w in weights.items()}
        new = self._sort(states[0], weights, self.regions)._replace(
            leaves={k: weights[k].astype(part.dtype) for k, part in parts.items()},
            clocks=[self._sort(state, weights, ()).clocks[0] for state in states],
        )
        new = jax.tree.map(lambda x, y: jnp.where(go, x, y), new, old._replace(leaves=parts))
        leaves = {k: with_part(old.leaves[k], self.regions[k], new.leaves[k]) for k in parts}
        return Trained(leaves, new.moments, new.clocks, new.run)

    def _update(
        self,
        old: Trained,
        grads: dict[int, Any],
        weights: dict[int, Any],
        labels: Mapping[int, NDArray[Any]],
    ) -> tuple[dict[int, Any], list[list[Any]]]:
        """The updates, and the new state's arrays as each cohort sees them."""
        count = len(weights)

        def flat_update(*arrays: Any) -> list[Any]:
            grads, values = (
                self._tree(dict(zip(weights, arrays[start : start + count], strict=True)))
                for start in (0, count)
            )
            state = self._state_tree.unflatten(arrays[2 * count :])
            return list(jax.tree.leaves(self._call_update(grads, values, state)))

        inputs = [Tracked(array) for array in (*grads.values(), *weights.values())]
        inputs += [_read(old, slot) for slot in self.slots]
        arrays = [value.seen_by(0) for value in inputs]
        if len(old.clocks) == 1:
            results = flat_update(*arrays)
            return dict(zip(weights, results, strict=False)), [results[count:]]
        cohorts = Cohorts(labels, {k: weight.shape for k, weight in weights.items()})
        try:
            tracked = cohorts.call(flat_update, list(map(jax.typeof, arrays)), inputs)
            updates = {
                k: cohorts.for_leaves(x, [k]) for k, x in zip(weights, tracked, strict=False)
            }
            pairs = zip(self.slots, tracked[count:], strict=True)
            state = [_settled(cohorts, slot, value) for slot, value in pairs]
        except EntangledError:
            raise self.refusal(
                "shares a statistic among values that have now taken different numbers of steps, "
                "so none of them would get its right update. Train the same set throughout, or "
                "start a new Trainer from trainer.params."
            ) from None
        return updates, [[value.seen_by(c) for value in state] for c in range(len(old.clocks))]

    def _initial(self, leaves: Mapping[int, Any], fresh: tuple[int, ...]) -> Trained:
        weights = {
            k: part_of(leaves[k], region).astype(self._part_types[k].dtype)
            for k, region in self.regions.items()
        }
        state = jax.tree.leaves(self._optimizer.transformation.init(self._tree(weights)))
        arrays = [
            jnp.broadcast_to(_as_type(array, settled.dtype), settled.shape)
            for array, settled in zip(state, self.slot_types, strict=True)
        ]
        return self._sort(arrays, weights, fresh)

    def _sort(
        self, arrays: Sequence[Any], weights: Mapping[int, Any], wanted: Iterable[int]
    ) -> Trained:
        moments = {k: {MASTER: weights[k]} if k in self._has_master else {} for k in wanted}
        result = Trained({}, moments, [{}], {})
        for slot, array in zip(self.slots, arrays, strict=True):
            if slot.leaf is None:
                (result.run if slot.scope is Scope.RUN else result.clocks[0])[slot.name] = array
            elif slot.leaf in moments:
                moments[slot.leaf][slot.name] = array
        return result

    def _tree(self, parts: Mapping[int, Any]) -> Any:
        structure = self._optimizer.structure
        return structure.unflatten(map(parts.get, range(structure.num_leaves)))

    def _call_update(self, grads: Any, weights: Any, state: Any) -> Any:
        return self._optimizer.transformation.update(grads, state, weights)

    def _survey(self) -> Any:
        """The types of the state once it has been updated. Refuses what cannot be run."""
        weights = self._tree(self._part_types)
        try:
            first = jax.eval_shape(self._optimizer.transformation.init, weights)
            self.stages = stage_names(first)
            if _WANTS_EXAMPLES.intersection(self.stages):
                raise self.refusal(f"needs each example's gradient. {_NEEDS}")
            updates, state = jax.eval_shape(self._call_update, weights, weights, first)
        except (TypeError, ValueError, AttributeError, KeyError, AssertionError) as error:
            if _is_from_user(error):
                raise
            raise self.refusal(
                "cannot run on gradients and parameters alone, with None for frozen leaves: "
                f"{error}. {_NEEDS}"
            ) from error
        if _outline(updates) != _outline(weights):
            raise self.refusal(f"gives updates that are not shaped like the gradients. {_NEEDS}")
        if jax.tree.structure(state) != jax.tree.structure(first):
            raise self.refusal(
                "changes its state's tree. Have init return the tree that update does."
            )
        return state


def _read(trained: Trained, slot: Slot) -> Tracked:
    if slot.leaf is not None:
        return Tracked(trained.moments[slot.leaf][slot.name], leaves=frozenset([slot.leaf]))
    if slot.scope is Scope.RUN:
        return Tracked(trained.run[slot.name])
    return Tracked(variants={c: clock[slot.name] for c, clock in enumerate(trained.clocks)})


def _settled(cohorts: Cohorts, slot: Slot, value: Tracked) -> Tracked:
    if slot.leaf is not None:
        return Tracked(cohorts.for_leaves(value, [slot.leaf]))
    if value.variants is not None if slot.scope is Scope.RUN else value.leaves:
        raise EntangledError
    return value


def _as_type(array: Any, dtype: Any) -> Any:
    return array if jnp.issubdtype(dtype, jax.dtypes.extended) else jnp.asarray(array, dtype)


def _outline(tree: Any) -> Any:
    return jax.tree.structure(tree), list(map(np.shape, jax.tree.leaves(tree)))


def _is_from_user(error: Exception) -> bool:
    """Whether it came through the user's own code, such as a schedule or a labelling function."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    ours = {"planner", "optax", "jax", "jaxlib", "numpy", "contextlib", "functools"}
    return any(module.partition(".")[0] not in ours for module in modules)


def _as_function(stage: str) -> str:
    """`ScaleByLBFGSState` gives `scale_by_lbfgs`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", stage.removesuffix("State")).lower()
