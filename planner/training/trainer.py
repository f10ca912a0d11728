"""Trains the selected parameters with an Optax optimizer, and leaves the rest alone."""

import contextlib
import math
import os
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from itertools import compress
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from planner.adapters.calls import Call
from planner.errors import PlanError
from planner.files.names import some_names
from planner.layer_graph import LayerGraph
from planner.parts import as_part
from planner.plan import Plan
from planner.sizes import parse_budget
from planner.training import gradients
from planner.training.arrays import on_device, without_weak_type
from planner.training.base import Base
from planner.training.batches import Batches, Examples, Position, source_of
from planner.training.binding import Binding, Boxed
from planner.training.cache import Cache, parse_limit
from planner.training.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from planner.training.devices import Devices
from planner.training.interrupts import uninterrupted
from planner.training.objective import Features, Halves, Job, Objective, Outcome, check_callable
from planner.training.optimizer import Optimizer
from planner.training.programs import Programs
from planner.training.progress import History, progress_bar
from planner.training.regions import Parts
from planner.training.signature import signature_reader
from planner.training.snapshot import Snapshot
from planner.training.stride import Stride
from planner.trees import merge, param_paths


class NonFiniteError(PlanError):
    """A loss or a gradient was NaN or infinite. The trainer is as it was before the call."""


class Trainer:
    """`loss_fn(params, *args)` also gets `state` and a fresh `key` as keywords, if they are given.

    With `state`, it returns `(loss, new_state)`, or `(loss, (new_state, aux))` with `has_aux`.
    With `mesh`, batches and the optimizer's state for large weights are split over its devices.
    `check_finite=False` lets NaNs through to the optimizer, and lets steps run ahead of the host.
    Frozen batch norm runs on its stored statistics, unless `adapt_statistics` is set.
    """

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        params: Any,
        optimizer: Any,
        *,
        trainable: Any = None,
        has_aux: bool = False,
        state: Any = None,
        key: Any = None,
        mesh: Any = None,
        memory_budget: int | str | None = None,
        check_finite: bool = True,
        adapt_statistics: bool = False,
    ) -> None:
        self._keywords = _keywords(state, key)
        self._binding = binding = Binding(params, trainable, state, adapt_statistics)
        self._is_live = binding.adapter.is_live
        params, state = binding.start()  # The state now holds the model's own, too.
        self._paths = param_paths(params)
        leaves, self._structure = jax.tree.flatten(on_device(params, "params"))
        self._base = Base(binding.stored_names, jax.tree.leaves(params), leaves)
        self._devices = Devices(mesh, leaves)
        split_over = self._devices.batch_axes
        self._optimizer = Optimizer(optimizer, self._structure.unflatten(leaves), split_over)
        self._programs = Programs(self._structure, check_finite)
        self._has_aux, self._check_finite = has_aux, check_finite
        self._objective_options = _keywords(state, key), has_aux, parse_budget(memory_budget)
        self._objectives: list[Objective] = []
        self._latest_args: dict[Objective, Any] = {}
        self._job: Job | None = None
        self._signature = signature_reader()
        self._lent = set(map(id, leaves))  # Arrays that others may hold are never donated.
        state = jax.tree.map(without_weak_type, on_device(state, "state"))
        self._current: Snapshot | Stride = Snapshot(leaves, state, _checked_key(key))
        self._gather(())
        self._position, self._history, self._cache = Position(), History(), Cache()
        self._objective = self._objective_of(loss_fn)
        self._graph: LayerGraph | None = None
        # The graph's revision, and its frozen flags if they are what selects.
        self._graph_seen: tuple[int, dict[str, bool] | None] = 0, None
        # The latest selection, what it chose, and the form that the model then had.
        self._asked: tuple[Any, Parts, Any] = None, (), None
        self.set_trainable(trainable)
        self._optimizer.rule(self._selection)  # An optimizer that cannot run is refused now.

    @property
    def params(self) -> Any:
        """The parameters as they are now. Later steps do not touch the arrays returned."""
        self._follow_model()
        return self._lend_params()

    @property
    def state(self) -> Any:
        state = self._binding.user_state(self._peek().state)
        return jax.tree.map(lambda leaf: leaf, self._devices.shown(state))

    @property
    def opt_state(self) -> Any:
        """A pytree of arrays. A leaf unfrozen late gets its entries at its first update."""
        self._follow_model()
        now = self._settle()
        state = now.optimizer
        if not state.records:  # Shown but not kept: a plan may yet find some leaves unreachable.
            parts = self._job.parts if self._job else self._selection
            state = state.activated(self._optimizer, parts, now.leaves, self._paths)
        tree = state.as_tree(self._paths)
        self._lent.update(map(id, jax.tree.leaves(tree)))
        return tree

    @property
    def grads(self) -> Any:
        """The mean gradient gathered so far, or None if none is held."""
        self._follow()
        held = self._peek().gradients
        entries = {k: as_part(pending.mean, pending.region) for k, pending in held.items()}
        entries = self._devices.shown(entries)
        return self._binding.grads([*map(entries.get, range(len(self._paths)))]) if held else None

    @property
    def plan(self) -> Plan | None:
        """The plan for this selection and the latest arguments, or None before there are any."""
        self._follow()
        if self._job and _is_cached(self._job.arg_shapes):  # It is only a part of the loss.
            self._forget_job()
        if self._job is None and self._objective in self._latest_args:
            self._job = self._plan_for(self._peek(), self._latest_args[self._objective])
        if self._job is None:
            return None
        self._job.plan.cache = self._cache.describe()
        return self._job.plan

    @property
    def step_count(self) -> int:
        """The number of updates so far."""
        current = self._current
        return current.step_count() if isinstance(current, Stride) else current.steps

    @property
    def history(self) -> dict[str, NDArray[Any]]:
        """What the latest `fit` recorded, even if it was stopped."""
        return self._history.arrays()

    def step(self, *args: Any) -> Any:
        """`backward` then `update`, in one compiled program. Returns the loss, or `(loss, aux)`."""
        if self._graph is not None or self._is_live:
            self._follow()
        given = args
        if self._devices.mesh is not None:
            args = self._devices.split(args)
        stride, signature = self._current, self._signature(args)
        if type(stride) is not Stride or (known := stride.steps.get(signature)) is None:
            return self._first_step(signature, given)
        program, fixed, self._job = known
        _, _, loss, aux, _ = stride.advance(program, fixed, args)
        if stride.has_failed(loss):
            raise self._failure(args)
        return (loss, aux) if self._has_aux else loss

    def backward(self, *args: Any, weight: float = 1.0) -> Any:
        """Adds this batch's gradient to a weighted mean. With weight 0, it changes nothing."""
        weight = _checked_weight(weight)
        self._follow()
        args, call = self._placed(args)
        now = self._settle()
        job, outcome, is_finite = self._gradients(now, args)
        aux, changes = outcome.aux if call else (outcome.aux, {})
        if weight:
            if self._check_finite and not np.asarray(is_finite).all():
                raise self._non_finite(job, outcome.loss, is_finite)
            held = gradients.accumulated(
                now.gradients, outcome.grads, dict(job.parts), weight, now.leaves
            )
            draws = now.draws + (now.key is not None)
            self._current = replace(now, gradients=held, state=outcome.state, draws=draws)
            self._write_back()
            if call:
                call.write(changes)
        return (outcome.loss, aux) if self._has_aux else outcome.loss

    def update(self) -> None:
        """Applies the held gradient and clears it. With none held, it does nothing."""
        self._follow()
        if held := self._peek().gradients:
            stride = self._stride(tuple((k, held[k].region) for k in sorted(held)))
            means = {k: pending.mean for k, pending in held.items()}
            with uninterrupted():
                stride.advance(self._programs.update(stride.layout), means, ())
                self._settle()  # This lets go of the gradients.
                self._write_back()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Frees the held gradients, or else zeroes them, so that the next update is a real one."""
        if held := self._peek().gradients:
            cleared = {} if set_to_none else gradients.zeroed(held)
            self._current = replace(self._settle(), gradients=cleared)

    def set_trainable(self, selection: Any, *, loss_fn: Callable[..., Any] | None = None) -> None:
        """Changes what trains, and with `loss_fn` what it trains on. Earlier plans are reused."""
        self._follow_model()
        objective = self._objective if loss_fn is None else self._objective_of(loss_fn)
        graph = objective.loss_fn if isinstance(objective.loss_fn, LayerGraph) else None
        params = self._structure.unflatten(self._peek().leaves)
        flags = graph.trainable(params) if graph and selection is None else None
        parts = self._binding.parts(selection if flags is None else flags, self._peek())
        with uninterrupted():
            self._select(parts, self._settle())
            self._objective, self._graph = objective, graph
            self._graph_seen = graph.revision if graph else 0, flags
            self._asked = selection, parts, self._binding.adapter

    def set_hyperparams(self, **values: float) -> None:
        """Changes numbers that `optax.inject_hyperparams` holds, without compiling again."""
        now = self._settle()
        optimizer = now.optimizer.with_hyperparams(self._optimizer.rule(self._selection), values)
        self._current = replace(now, optimizer=optimizer)

    def fit(
        self,
        data: Any,
        *,
        batch_size: int = 32,
        epochs: int = 1,
        seed: int = 0,
        cache: bool = True,
        cache_memory: int | str | None = "1GiB",
        resume: bool = True,
        progress: bool | None = None,
    ) -> dict[str, NDArray[Any]]:
        """Trains on a tuple of arrays, shuffled each epoch, or on an iterable of batches.

        Returns the loss, and each scalar of a dict `aux`, by step. A call that was stopped goes
        on where it stopped when it is made again, unless `resume` is false. With `cache`, each
        example's frozen prefix is computed once; past `cache_memory` they are kept in a file.
        """
        source, limit = source_of(data, batch_size, epochs, seed), parse_limit(cache_memory)
        start = self._position.resumed(source.identity, int(seed), int(epochs), resume)
        self._position, self._history = start, History()
        if not cache:
            self._cache.drop("fit was called with cache=False")
        elif start.epoch < start.end_epoch:
            self._fill_cache(source, start.epochs, limit, progress)
        total = source.length and source.length * (start.end_epoch - start.epoch)
        with (
            progress_bar(total, start.batch, progress, "training", "step") as bar,
            self._writing_back_once(isinstance(source, Examples)),
        ):
            for epoch in range(start.epoch, start.end_epoch):
                for batch in self._cache.batches(source, epoch, self._position.batch):
                    with uninterrupted():
                        result = self.step(*batch)
                        loss, aux = result if self._has_aux else (result, None)
                        self._history.record(loss, aux)
                        self._position = replace(self._position, batch=self._position.batch + 1)
                    if not bar.disable:
                        bar.set_postfix(loss=f"{float(loss):.4g}", refresh=False)
                        bar.update()
                self._position = replace(start, epoch=epoch + 1, batch=0)
        return self.history

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes what training has changed. An earlier checkpoint there is replaced at once."""
        self._follow()
        checkpoint = Checkpoint(self._settle(), self._selection, self._position)
        write_checkpoint(folder, checkpoint, self._base, self._optimizer)

    def restore(self, folder: str | os.PathLike[str]) -> None:
        """Takes up a checkpoint of this model and optimizer, or raises and changes nothing."""
        self._follow()
        saved = read_checkpoint(folder, self._settle(), self._base, self._optimizer)
        with uninterrupted():
            self._select(saved.selection, saved.snapshot)
            self._position = saved.position
            self._write_back()

    def __repr__(self) -> str:
        trained = f"{len(self._selection)} of {len(self._paths)} leaves trainable"
        return f"Trainer({trained}, {self.step_count} steps)"

    def _fill_cache(
        self, source: Examples | Batches, epochs: int, limit: int | None, progress: bool | None
    ) -> None:
        self._follow()
        self._gather(())
        now = self._peek()
        params = self._structure.unflatten(now.leaves)

        def halves_for(batch: Any) -> Halves:
            batch = self._devices.split(batch)
            return self._objective.halves(self._selection, params, now.state, now.key, batch)

        self._cache.prepare(source, halves_for, now.state, epochs, limit)
        self._cache.fill(source, params, progress)

    def _placed(self, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], Call | None]:
        """The arguments as the programs take them, and where changes go if any is a model."""
        args, call = self._binding.open_args(args)
        is_data = [not isinstance(arg, Boxed) for arg in args]
        args = tuple(merge(args, is_data, self._devices.split(tuple(compress(args, is_data)))))
        self._gather(args)
        return args, call

    def _gather(self, args: tuple[Any, ...]) -> None:
        """Brings the trainer's arrays to the mesh that a call with `args` runs on."""
        now = self._peek()
        if (moved := self._devices.gather(now, args, self._lent)) is not now:
            self._current = moved

    def _peek(self) -> Snapshot:
        """The present. The next step may donate its weights and moments."""
        current = self._current
        return current.snapshot() if isinstance(current, Stride) else current

    def _settle(self) -> Snapshot:
        """The present, with the stride ended, so that arrays can be lent or replaced."""
        self._current = now = self._peek()
        return now

    def _select(self, parts: Parts, now: Snapshot) -> None:
        regions = dict(parts)
        leaves = [without_weak_type(x) if k in regions else x for k, x in enumerate(now.leaves)]
        self._lent.update(id(x) for x, old in zip(leaves, now.leaves, strict=True) if x is not old)
        held = gradients.restricted(now.gradients, regions, leaves)
        self._current = replace(now, leaves=leaves, gradients=held)
        self._selection = parts
        self._forget_job()
        self._cache.invalidate()

    def _forget_job(self) -> None:
        if self._job is not None:
            args = self._job.arg_shapes
            self._latest_args[self._objective] = args[1:] if _is_cached(args) else args
        self._job = None

    def _objective_of(self, loss_fn: Callable[..., Any]) -> Objective:
        for objective in self._objectives:
            if objective.loss_fn == loss_fn:
                return objective
        check_callable(loss_fn, self._keywords)
        self._objectives.append(Objective(loss_fn, *self._objective_options, binding=self._binding))
        return self._objectives[-1]

    def _lend_params(self) -> Any:
        now = self._settle()
        self._lent.update(map(id, now.leaves))
        return self._binding.params(*self._devices.shown((self._base.as_given(now), now.state)))

    def _write_back(self) -> None:
        if self._is_live:
            with uninterrupted():
                self._lend_params()

    @contextlib.contextmanager
    def _writing_back_once(self, is_alone: bool) -> Iterator[None]:
        """While none of the user's code runs between steps, a live model can wait for the last."""
        self._follow()
        was_live, self._is_live = self._is_live, self._is_live and not is_alone
        try:
            yield
        finally:
            self._is_live = was_live
            self._write_back()

    def _follow_model(self) -> None:
        """Takes up the arrays that have been assigned to a live model since the last call."""
        if self._is_live and (now := self._binding.reread(self._settle)):
            self._current = now
            self._lent.update(map(id, now.leaves))
            self._base.forget_fingerprints()
            self._cache.invalidate()

    def _follow(self) -> None:
        """Takes up what has happened to a live model or a `LayerGraph`, their flags too."""
        self._follow_model()
        selection, before, form = self._asked
        if self._binding.adapter is not form:
            parts = self._binding.parts(selection, self._peek())
            self._select(self._selection if parts == before else parts, self._settle())
            self._asked = selection, parts, self._binding.adapter
        graph, (revision, flags) = self._graph, self._graph_seen
        if graph is None or graph.revision == revision:
            return
        if flags is not None and not graph.selection().items() <= flags.items():
            self.set_trainable(None)
        else:
            self._select(self._selection, self._settle())
            self._graph_seen = graph.revision, flags

    def _first_step(self, signature: Hashable, args: tuple[Any, ...]) -> Any:
        if self._peek().gradients:
            result = self.backward(*args)
            self.update()
            return result
        args, call = self._placed(args)
        now = self._peek()
        job = self._job_for(now, args)
        stride = self._stride(job.parts)
        del now  # It may hold the arrays that the stride has copied.
        program, fixed = self._programs.step(job, stride.layout), stride.fixed_arguments(job)
        with uninterrupted():  # On a program's first call, Python runs after the donation.
            _, _, loss, aux, _ = stride.advance(program, fixed, args)
            self._write_back()
        if job.keeps_state_types and not call:
            stride.steps[signature] = program, fixed, job
        if stride.has_failed(loss):
            raise self._failure(args)
        if call:
            aux, changes = aux
            call.write(changes)
        return (loss, aux) if self._has_aux else loss

    def _gradients(self, now: Snapshot, args: tuple[Any, ...]) -> tuple[Job, Outcome, Any]:
        job, params = self._job_for(now, args), self._structure.unflatten(now.leaves)
        outcome, is_finite = self._programs.backward(job)(
            job.plan.runner.captured, params, now.state, now.key, np.uint32(now.draws), args
        )
        return job, outcome, is_finite

    def _job_for(self, now: Snapshot, args: tuple[Any, ...]) -> Job:
        leaves = jax.tree.leaves(args)
        if any(isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in leaves):
            raise PlanError(
                "A trainer needs arguments with values, and compiles its own steps, so it cannot "
                "be called under jit, vmap or scan. Use planner.value_and_grad there."
            )
        self._job = job = self._plan_for(now, args)
        return job

    def _plan_for(self, now: Snapshot, args: tuple[Any, ...]) -> Job:
        params = self._structure.unflatten(now.leaves)
        objective: Objective = args[0].rest if _is_cached(args) else self._objective
        return objective.job(self._selection, params, now.state, now.key, args)

    def _stride(self, parts: Parts) -> Stride:
        if isinstance(self._current, Stride) and self._current.parts == parts:
            return self._current
        now = self._settle()
        state = now.optimizer.activated(self._optimizer, parts, now.leaves, self._paths)
        self._base.remember(now, parts)
        self._current = Stride(
            replace(now, optimizer=state),
            self._optimizer.rule(parts),
            self._lent,
            self._check_finite,
        )
        # Only arrays at rest can still be lent; the ids of others will be reused.
        self._lent &= self._current.resting_ids()
        return self._current

    def _failure(self, args: tuple[Any, ...]) -> PlanError:
        """A failed step says only that it failed, so its gradients are computed again."""
        job, outcome, is_finite = self._gradients(self._settle(), args)
        return self._non_finite(job, outcome.loss, is_finite)

    def _non_finite(self, job: Job, loss: Any, is_finite: Any) -> PlanError:
        pairs = zip(job.parts, np.asarray(is_finite)[:-1], strict=True)
        names = some_names([self._paths[k] for (k, _), flag in pairs if not flag])
        found = (
            f"the gradient of {names} is not finite" if names else "a non-finite loss cannot train"
        )
        steps = self.step_count
        return NonFiniteError(
            f"Stopped at step {steps + 1} (after {steps} good ones): the loss is "
            f"{float(loss):.6g}, and {found}. The weights and all state are as they were before "
            "it. Look at this batch, or lower the learning rate."
        )


def _keywords(state: Any, key: Any) -> tuple[str, ...]:
    return tuple(name for name, x in (("state", state), ("key", key)) if x is not None)


def _is_cached(args: tuple[Any, ...]) -> bool:
    return bool(args) and isinstance(args[0], Features)


def _checked_key(key: Any) -> Any:
    try:
        key = on_device(key, "key")
        if key is not None:
            jax.eval_shape(jax.random.fold_in, key, 0)
    except (TypeError, ValueError) as error:
        raise PlanError(f"key must be one key, such as jax.random.key(0): {error}") from None
    return key


def _checked_weight(weight: Any) -> float:
    try:
        if not isinstance(weight, str) and 0 <= float(weight) < math.inf:
            return float(weight)
    except (TypeError, ValueError):
        pass
    raise PlanError(f"weight must be one finite number, zero or more, not {weight!r}.")
