"""The user's loss as a function of a trainer's own weights and state."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from planner.adapters.base import Adapter, Norm
from planner.adapters.calls import is_steady
from planner.adapters.changes import find_changes, run_on_models
from planner.adapters.linen import drift_error, frozen_statistics, refusing_frozen_batch_norm
from planner.trace import checked_output
from planner.training.binding import Binding, Boxed
from planner.training.regions import Parts


class BoundLoss:
    """It raises if the statistics of frozen batch norm would change."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        binding: Binding,
        selection: Parts,
        weights: Any,
        has_aux: bool,
    ) -> None:
        self._loss_fn, self._binding, self._has_aux = loss_fn, binding, has_aux
        self._adapter = adapter = binding.adapter
        self._modes, trained = binding.modes(selection), binding.trained_whole(selection, weights)
        self._trained = None if binding.adapts else {adapter.paths[k] for k in trained}
        norms = () if binding.adapts else adapter.norms
        self._resting = [norm for norm in norms if trained.isdisjoint(norm.parameters)]
        self._owners = {(0, k): norm for norm in self._resting for k in norm.statistics}

    def __call__(self, weights: Any, *args: Any, **keywords: Any) -> Any:
        binding, adapter = self._binding, self._adapter
        arrays = binding.joined(jax.tree.leaves(weights), keywords.get("state"))
        adapters = [adapter, *(x.adapter if isinstance(x, Boxed) else None for x in args)]
        trees = [adapter.tree(arrays), *(x.tree if isinstance(x, Boxed) else x for x in args)]
        (loss, state, aux), changes = find_changes(
            functools.partial(self._run, adapters),
            (binding.user_keywords(keywords), *trees),
            lambda name: bool(self._norm_of(name)) or is_steady(adapters, name),
        )
        for norm in filter(None, map(self._norm_of, changes)):
            raise drift_error(norm.name, adapter.switch)
        binding.refuse_writes([k for i, k in changes if i == 0])

        extras = []
        if "state" in keywords:
            arrays = [changes.get((0, k), array) for k, array in enumerate(arrays)]
            extras.append(binding.split(arrays, state)[1])
        if any(adapters[1:]):
            extras.append((aux, {place: array for place, array in changes.items() if place[0]}))
        elif self._has_aux:
            extras.append(aux)
        return (loss, tuple(extras) if extras[1:] else extras[0]) if extras else loss

    def _run(self, adapters: Sequence[Adapter | None], keywords: Any, *trees: Any) -> Any:
        """The loss, new state and `aux`; and arrays before and after, by place or by layer."""
        adapter, before = self._adapter, keywords.get("state")
        named = zip(adapter.paths, jax.tree.leaves(trees[0]), adapter.roles, strict=True)
        parameters = {path: leaf for path, leaf, role in named if role.is_parameter}
        with refusing_frozen_batch_norm(parameters, self._trained, trees[1:]):
            loss_fn = functools.partial(self._loss_fn, **keywords)
            output, places = run_on_models(loss_fn, adapters, trees, self._modes)
        loss, after, aux = _unpacked(output, "state" in keywords, self._has_aux)

        pairs: dict[Any, Any] = dict(places)
        for norm in self._resting:
            old, new = adapter.statistics_in(before, norm), adapter.statistics_in(after, norm)
            pairs.update({(norm, k): pair for k, pair in enumerate(zip(old, new, strict=True))})
        old, new = jax.tree.leaves(before), jax.tree.leaves(after)
        for k, name in frozen_statistics(after, adapter.paths, self._trained).items():
            pairs[Norm(name, ()), k] = old[k], new[k]
        return (loss, after, aux), pairs

    def _norm_of(self, name: Any) -> Norm | None:
        """The frozen batch norm whose statistic this is, if it is one."""
        return name[0] if isinstance(name[0], Norm) else self._owners.get(name)


def _unpacked(output: Any, has_state: bool, has_aux: bool) -> tuple[Any, Any, Any]:
    if not has_state and not has_aux:
        return checked_output(output, False), None, None
    loss, extra = checked_output(output, True)
    state, aux = extra if has_state and has_aux else (extra, None) if has_state else (None, extra)
    return loss, state, aux
