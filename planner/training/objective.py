"""A loss function as the trainer calls it, with one plan for each selection and signature."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax

from ir import compat
from planner.api import Options, Step, make_plan
from planner.errors import PlanError, warn
from planner.layer_graph import LayerGraph
from planner.parts import Slice
from planner.plan import Plan
from planner.selection import Chosen
from planner.staging.halves import Staged
from planner.switches import raw_switches
from planner.target import target_for
from planner.training.arrays import without_weak_type
from planner.training.binding import Binding, Boxed
from planner.training.bound_loss import BoundLoss
from planner.training.bound_plan import BoundPlan
from planner.training.regions import Parts
from planner.trees import bare_shapes, call_types, leaf_paths

# A short last batch, or a few sizes of micro-batch, is no cause for a warning.
_SHAPES_BEFORE_WARNING = 6


class Outcome(NamedTuple):
    loss: Any
    aux: Any
    state: Any
    grads: dict[int, Any]
    unwanted: Any  # An unpruned program must return these, or XLA would not compute them.


@dataclass(frozen=True, eq=False)
class Job:
    """A plan, and how to call it. `keywords` are those of `state` and `key` that the loss takes."""

    plan: Plan
    parts: Parts
    keywords: tuple[str, ...]
    has_aux: bool
    keeps_state_types: bool

    @property
    def arg_shapes(self) -> tuple[Any, ...]:
        return self.plan.shapes[2 if self.keywords else 1 :]

    def run(
        self, captured: Any, params: Any, state: Any, key: Any, draws: Any, args: Any
    ) -> Outcome:
        key = None if key is None else jax.random.fold_in(key, draws)
        (value, grads), unwanted = self.plan.runner.run(
            captured, params, _plan_args(self.keywords, state, key, args)
        )
        entries = jax.tree.structure(params).flatten_up_to(grads)
        grads = {
            k: entries[k].value if isinstance(entries[k], Slice) else entries[k]
            for k, _ in self.parts
        }
        if "state" not in self.keywords:
            loss, aux = value if self.has_aux else (value, None)
        elif self.has_aux:
            loss, (state, aux) = value
        else:
            (loss, state), aux = value, None
        return Outcome(loss, aux, jax.tree.map(without_weak_type, state), grads, unwanted)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Features:
    """A batch's cached prefix. As a step's first argument, it has `rest` run for the whole loss."""

    arrays: tuple[Any, ...]
    rest: "Objective" = field(metadata={"static": True})


class Halves(NamedTuple):
    staged: Staged
    rest: "Objective"
    short_rest: "Objective"  # for the short last batch, too rare to repay compiling `compact`


class Objective:
    def __init__(
        self,
        loss_fn: Callable[..., Any],
        keywords: tuple[str, ...],
        has_aux: bool,
        memory_budget: int | None,
        left_out: frozenset[str] = frozenset(),
        binding: Binding | None = None,
    ) -> None:
        """Without a `binding`, `loss_fn` already takes the trainer's own weights and state."""
        self.loss_fn, self._left_out, self._binding = loss_fn, left_out, binding
        self._keywords, self._has_aux, self._memory_budget = keywords, has_aux, memory_budget
        self._jobs: dict[Hashable, Job] = {}
        self._halves: dict[Hashable, Halves] = {}
        self._shapes: dict[Parts, set[Hashable]] = {}
        self._has_explained = False
        self._warned: set[str] = set()

    def job(self, selection: Parts, params: Any, state: Any, key: Any, args: Any) -> Job:
        """Plans unless it has before. Only types and shardings are read from the arrays."""
        call = _plan_args(self._keywords, state, key, args)
        signature = self._signature(selection, params, call)
        if signature not in self._jobs:
            self._explain_replanning(selection, args)
            has_aux = self._has_aux or any(isinstance(arg, Boxed) for arg in args)
            self._jobs[signature] = self._plan(selection, params, call, state, has_aux)
        return self._jobs[signature]

    def halves(self, selection: Parts, params: Any, state: Any, key: Any, args: Any) -> Halves:
        """Like `job`, but splits the loss after its frozen prefix."""
        keywords = _keywords_of(self._keywords, state, key)
        signature = self._signature(selection, params, (keywords, *args))
        if signature not in self._halves:
            loss_fn, options = self._loss_for(selection, params), self._options(selection, params)
            staged = Staged(loss_fn, params, args, keywords, options, reads_steady_state=True)

            def rest(params: Any, features: Features, *args: Any, **keywords: Any) -> Any:
                return staged.rest(params, features.arrays, *args, **keywords)

            usual, short = (
                Objective(rest, self._keywords, self._has_aux, self._memory_budget, left_out)
                for left_out in (frozenset[str](), frozenset({"compact"}))
            )
            usual._warned = short._warned = self._warned
            self._halves[signature] = Halves(staged, usual, short)
        return self._halves[signature]

    def _signature(self, selection: Parts, params: Any, call: tuple[Any, ...]) -> Hashable:
        leaves, structure = jax.tree.flatten((params, call))
        types = tuple(call_types(params, call))
        settings = raw_switches(), compat.trace_settings(), target_for(leaves)
        wiring = self.loss_fn.wiring() if isinstance(self.loss_fn, LayerGraph) else None
        form = self._binding and self._binding.adapter
        return selection, structure, types, settings, wiring, form

    def _options(self, selection: Parts, params: Any) -> Options:
        chosen = {k: True if region is None else region for k, region in selection}
        return Options(
            trainable=Chosen(chosen.get(k, False) for k in range(len(jax.tree.leaves(params)))),
            has_aux=self._has_aux or "state" in self._keywords,
            memory_budget=self._memory_budget,
            left_out=self._left_out,
        )

    def _plan(
        self, selection: Parts, params: Any, call: tuple[Any, ...], state: Any, has_aux: bool
    ) -> Job:
        loss_fn, options = self._loss_for(selection, params), self._options(selection, params)

        options = replace(options, has_aux=options.has_aux or has_aux)
        planned = _with_keywords(loss_fn) if self._keywords else loss_fn
        plan = make_plan(planned, params, call, options, self._warned, self._kind(selection, call))
        plan.statistics = self._binding.describe(selection) if self._binding else ""
        model, trained = plan.runner.program.model, plan.runner.program.trained
        parts = tuple((k, trained[v]) for k, v in enumerate(model.paths) if v in trained)
        pairs = zip(jax.tree.leaves(state), model.graph.outputs[1:], strict=False)
        keeps_types = all(old.dtype == new.dtype for old, new in pairs)
        return Job(plan, parts, self._keywords, has_aux, keeps_types)

    def _kind(self, selection: Parts, call: tuple[Any, ...]) -> Callable[..., Plan]:
        """The class of plan whose methods take what `trainer.params` gives."""
        binding, args = self._binding, call[bool(self._keywords) :]
        if not binding or not binding.adapter.framework or any(isinstance(x, Boxed) for x in args):
            return Plan
        keywords = binding.user_keywords(call[0] if self._keywords else {})
        options = Options(
            trainable=binding.choices(selection),
            has_aux=self._has_aux or "state" in keywords,
            memory_budget=self._memory_budget,
            modes=binding.modes(selection),
        )
        twin = Step(_with_keywords(self.loss_fn) if keywords else self.loss_fn, options)
        shapes = bare_shapes((keywords, *args) if keywords else args)
        return functools.partial(BoundPlan, twin=twin, arg_shapes=shapes)

    def _loss_for(self, selection: Parts, params: Any) -> Callable[..., Any]:
        if self._binding is None:
            return self.loss_fn
        loss_fn = self.loss_fn.snapshot() if isinstance(self.loss_fn, LayerGraph) else self.loss_fn

        def checked(params: Any, *args: Any, **keywords: Any) -> Any:
            copies = jax.tree.map(lambda leaf: leaf, keywords)  # The loss may edit its own.
            output = loss_fn(params, *args, **copies)
            if "state" in keywords:
                _check_new_state(output, keywords["state"], self._has_aux)
            return output

        return BoundLoss(checked, self._binding, selection, params, self._has_aux)

    def _explain_replanning(self, selection: Parts, args: Any) -> None:
        shapes = self._shapes.setdefault(selection, set())
        shapes.add(latest := tuple(aval.shape for aval in call_types((), args)))
        if len(shapes) >= _SHAPES_BEFORE_WARNING and not self._has_explained:
            self._has_explained = True
            warn(
                f"The trainer has had to replan and compile for {len(shapes)} different shapes of "
                f"its arguments, the latest being {', '.join(map(str, latest[:8]))}. A plan has "
                "fixed shapes: pad batches to one size, or to a few."
            )


def _with_keywords(loss_fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda params, keywords, *args: loss_fn(params, *args, **keywords)


def _keywords_of(keywords: Sequence[str], state: Any, key: Any) -> dict[str, Any]:
    values = {"state": state, "key": key}
    return {name: values[name] for name in keywords}


def _plan_args(keywords: Sequence[str], state: Any, key: Any, args: Any) -> tuple[Any, ...]:
    return (_keywords_of(keywords, state, key), *args) if keywords else tuple(args)


def check_callable(loss_fn: Any, keywords: Sequence[str]) -> None:
    if not callable(loss_fn):
        raise PlanError(f"loss_fn is a {type(loss_fn).__name__}. Give a function or a LayerGraph.")
    try:
        signature = inspect.signature(loss_fn, follow_wrapped=False)
    except ValueError:  # A built-in may have none.
        return
    for name in keywords:
        try:
            signature.bind_partial(**{name: None})
        except TypeError:
            raise PlanError(
                f"The trainer was given {name}=, but loss_fn takes no keyword {name!r}. "
                f"Write it as loss_fn(params, *args, {name}), or leave {name}= out."
            ) from None


def _check_new_state(output: Any, state: Any, has_aux: bool) -> None:
    for position in (1, 0) if has_aux else (1,):
        if not isinstance(output, tuple | list) or len(output) != 2:
            form = "(loss, (new_state, aux))" if has_aux else "(loss, new_state)"
            raise PlanError(f"With state= and has_aux={has_aux}, loss_fn must return {form}.")
        output = output[position]
    if jax.tree.structure(output) != jax.tree.structure(state):
        raise PlanError(
            f"loss_fn returns a new state of the form {str(jax.tree.structure(output))[:300]}, "
            f"but was given {str(jax.tree.structure(state))[:300]}. Return the same tree."
        )
    leaves = zip(leaf_paths(state), jax.tree.leaves(state), jax.tree.leaves(output), strict=True)
    for path, old, new in leaves:
        if getattr(new, "shape", ()) != old.shape:
            raise PlanError(
                f"loss_fn changes the shape of state/{path} from {old.shape} to "
                f"{getattr(new, 'shape', ())}. Start it at the shape that it keeps."
            )
