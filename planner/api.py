"""The ways to get a plan: ahead of time, or on the first call."""

import functools
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, cast

import jax

from ir import compat
from planner.adapters.base import Modes
from planner.adapters.calls import Call, plain_loss
from planner.adapters.finding import Adapters, holds_model
from planner.adapters.plan import ModelPlan
from planner.budget import fit_budget
from planner.errors import PlanError, warn
from planner.layer_graph import LayerGraph
from planner.parts import Index
from planner.pipeline import Program, make_program
from planner.plan import Plan
from planner.selection import Chosen, require_any, select
from planner.sharding.placement import placement_of
from planner.sizes import parse_budget
from planner.switches import raw_switches, read_switches
from planner.target import Target, target_for
from planner.trace import trace
from planner.trees import call_types

LossFunction = Callable[..., Any]

_MOST_NAMES_SHOWN = 40


@dataclass(frozen=True)
class Options:
    trainable: Any = None
    has_aux: bool = False
    memory_budget: int | None = None
    prune: bool | None = None
    left_out: frozenset[str] = frozenset()  # passes, beside those that the switches name
    modes: Modes = field(default_factory=dict)  # of a model's batch-norm layers


def compile(
    loss_fn: LossFunction,
    params: Any,
    *args: Any,
    trainable: Any = None,
    has_aux: bool = False,
    memory_budget: int | str | None = None,
    prune: bool | None = None,
) -> Plan:
    """Plans the gradient of `loss_fn(params, *args)` for the `trainable` leaves of `params`.

    Only shapes are read, so any array may be a `jax.ShapeDtypeStruct`.
    """
    options = Options(trainable, has_aux, parse_budget(memory_budget), prune)
    return plan_call(loss_fn, params, args, options, warned=set())


def plan_call(
    loss_fn: LossFunction, params: Any, args: tuple[Any, ...], options: Options, warned: set[str]
) -> Plan:
    """`make_plan`, for a call that may hold a framework's model."""
    if holds_model(params, args):
        known = Adapters()
        return _make_model_plan(loss_fn, known, Call.of(known, params, args), options, warned)
    return make_plan(loss_fn, params, args, options, warned)


def value_and_grad(
    loss_fn: LossFunction,
    *,
    trainable: Any = None,
    has_aux: bool = False,
    memory_budget: int | str | None = None,
    prune: bool | None = None,
) -> "Step":
    """Like `jax.value_and_grad`. It plans on the first call with each signature."""
    return Step(loss_fn, Options(trainable, has_aux, parse_budget(memory_budget), prune))


def grad(
    loss_fn: LossFunction,
    *,
    trainable: Any = None,
    has_aux: bool = False,
    memory_budget: int | str | None = None,
    prune: bool | None = None,
) -> Callable[..., Any]:
    """Like `jax.grad`: gives `grads`, or `(grads, aux)` with `has_aux`."""
    step = Step(loss_fn, Options(trainable, has_aux, parse_budget(memory_budget), prune))

    def gradient(params: Any, *args: Any) -> Any:
        value, grads = step(params, *args)
        return (grads, value[1]) if has_aux else grads

    return gradient


def make_plan(
    loss_fn: LossFunction,
    params: Any,
    args: tuple[Any, ...],
    options: Options,
    warned: set[str],
    kind: Callable[..., Plan] = Plan,
) -> Plan:
    """`warned` collects the leaves that a warning has named, so that none is named twice."""
    loss_fn, trainable = _settled(loss_fn, options.trainable, params)
    switches = read_switches(options.prune)
    switches = replace(switches, disabled=switches.disabled | options.left_out)
    avals = call_types(params, args)
    choices = select(trainable, params)
    require_any(choices)

    def plan_for(params: Any, args: tuple[Any, ...], target: Target | None = None) -> Program:
        model = trace(loss_fn, params, args, options.has_aux)
        pairs = zip(model.paths, choices, strict=True)
        selected = {v: part if isinstance(part, Index) else None for v, part in pairs if part}
        leaves = jax.tree.leaves((params, args))
        place = target_for(leaves)
        if target is not None:
            place = replace(target, is_one_device=place.is_one_device)
            place = replace(place, placement=placement_of(leaves, target.placement))
        return make_program(model, selected, switches, place)

    leaves, structure = jax.tree.flatten((params, *args))
    shapes = structure.unflatten(map(_without_data, leaves, avals))

    def to_plan(program: Program) -> Plan:
        return kind(program, shapes, functools.partial(plan_for, target=program.target))

    program = plan_for(params, args)
    _report_unreached(program, warned)
    # An unpruned program is for debugging, and makes no attempt to fit.
    if options.memory_budget is None or "prune" in switches.disabled:
        return to_plan(program)
    return fit_budget(options.memory_budget, program, to_plan)


def _settled(loss_fn: LossFunction, trainable: Any, params: Any) -> tuple[LossFunction, Any]:
    """The loss and the selection, beyond the reach of later edits to a `LayerGraph`."""
    if not callable(loss_fn):
        raise PlanError(
            f"loss_fn must be a function or a LayerGraph, not a {type(loss_fn).__name__}."
        )
    if not isinstance(loss_fn, LayerGraph):
        return loss_fn, trainable
    graph = loss_fn.snapshot()
    return graph, graph.trainable(params) if trainable is None else trainable


def _make_model_plan(
    loss_fn: LossFunction, known: Adapters, call: Call, options: Options, warned: set[str]
) -> ModelPlan:
    params, *args = call.trees
    loss_fn, trainable = _settled(loss_fn, options.trainable, params)
    if not isinstance(trainable, Chosen):
        trainable = Chosen(call.adapter.select(trainable, jax.tree.leaves(params)))
    again = functools.partial(_make_model_plan, loss_fn, known, options=options, warned=warned)
    kind = functools.partial(
        ModelPlan, known=known, adapters=call.adapters, has_aux=options.has_aux, plan_again=again
    )
    loss = plain_loss(loss_fn, call.adapters, options.has_aux, options.modes)
    options = replace(options, trainable=trainable, has_aux=True)
    return cast(ModelPlan, make_plan(loss, params, tuple(args), options, warned, kind))


def _without_data(leaf: Any, aval: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct) or compat.is_reference(aval):
        return leaf
    is_placed = not isinstance(leaf, jax.core.Tracer) and getattr(leaf, "committed", False)
    sharding = leaf.sharding if is_placed else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def _report_unreached(program: Program, warned: set[str]) -> None:
    trained = set(program.trained)
    paths = [program.model.paths[value] for value in program.selected if value not in trained]
    fresh = [path for path in paths if path not in warned or not trained]
    names = ", ".join(map(repr, fresh[:_MOST_NAMES_SHOWN]))
    names += f" and {len(fresh) - _MOST_NAMES_SHOWN} more" * (len(fresh) > _MOST_NAMES_SHOWN)
    if not trained:
        raise PlanError(
            f"There is no gradient source: no differentiable path leads from {names} to the loss. "
            "Look for a stop_gradient, an integer result or an unused output, or select others."
        )
    if fresh:
        warned.update(fresh)
        warn(f"No differentiable path leads from {names} to the loss; the gradient is None.")


_aval = operator.attrgetter("aval")
_flatten = jax.tree_util.tree_flatten


class Step:
    """A gradient function that keeps one plan for each signature."""

    def __init__(self, loss_fn: LossFunction, options: Options) -> None:
        self._loss_fn, self._options = loss_fn, options
        self._plans: dict[Hashable, Plan] = {}
        self._warned: set[str] = set()
        self._is_graph = isinstance(loss_fn, LayerGraph)
        # Models are looked for only when a plan is missing, until the first one is found.
        self._known: Adapters | None = None

    def __call__(self, params: Any, *args: Any) -> Any:
        if self._known is not None:
            call = Call.of(self._known, params, args)
            return self._model_plan(self._known, call).run(call)
        return self.plan(params, *args)(params, *args)

    def plan(self, params: Any, *args: Any) -> Plan:
        """The plan that a call with these arguments runs."""
        if self._known is None:
            try:
                key = self._key(params, args)
            except PlanError:
                if not holds_model(params, args):
                    raise
            else:
                if (plan := self._plans.get(key)) is not None:
                    return plan
                if not holds_model(params, args):
                    plan = make_plan(self._loss_fn, params, args, self._options, self._warned)
                    return self._kept(key, plan)
            self._known = Adapters()
        return self._model_plan(self._known, Call.of(self._known, params, args))

    def _model_plan(self, known: Adapters, call: Call) -> ModelPlan:
        key = call.adapters, self._key(call.trees[0], call.trees[1:])
        plan = self._plans.get(key) or self._kept(
            key, _make_model_plan(self._loss_fn, known, call, self._options, self._warned)
        )
        return cast(ModelPlan, plan)

    def _key(self, params: Any, args: tuple[Any, ...]) -> Hashable:
        leaves, structure = _flatten((params, args))
        try:
            types = tuple(map(_aval, leaves))
        except AttributeError:  # a NumPy array or a number
            types = tuple(call_types(params, args))
        revision = self._loss_fn.revision if self._is_graph else 0  # type: ignore[attr-defined]
        target = target_for(leaves) if _has_many_devices() else None
        return structure, types, raw_switches(), compat.trace_settings(), revision, target

    def _kept(self, key: Hashable, plan: Plan) -> Plan:
        if not plan.runner.captures_tracers:  # They die with the caller's trace.
            self._plans[key] = plan
        return plan


@functools.cache
def _has_many_devices() -> bool:
    return jax.device_count() > 1 or jax.default_backend() != "cpu"
