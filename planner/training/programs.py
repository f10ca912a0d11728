"""The compiled programs of a trainer. They take flat lists, which `jit` dispatches fastest."""

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpy.typing import NDArray

from planner.training.arrays import master_dtype, without_weak_type
from planner.training.objective import Job, Outcome
from planner.training.optimizer import Rule, Trained

# The entries of a tally. After them comes, for each gradient, whether it is finite.
STEPS, DRAWS, IS_FINITE, FIRST_GRADIENT = range(4)


class Carry(NamedTuple):
    """What one call hands to the next. `large` is donated; `small` starts with the tally."""

    large: list[Any]
    small: list[Any]


@dataclass(frozen=True, eq=False)
class Layout:
    """How the arrays that an update changes lie in a carry."""

    rule: Rule
    labels: Mapping[int, NDArray[Any]]
    large_tree: Any
    small_tree: Any

    @classmethod
    def of(
        cls, rule: Rule, labels: Mapping[int, NDArray[Any]], trained: Trained, state: Any
    ) -> "Layout":
        trees = map(jax.tree.structure, _halves(trained, state, tally=0))
        return cls(rule, labels, *trees)

    @functools.cached_property
    def identity(self) -> Hashable:
        labels = tuple((array.shape, array.tobytes()) for array in self.labels.values())
        return self.rule, labels, self.large_tree, self.small_tree

    def pack(self, trained: Trained, state: Any, tally: Any) -> Carry:
        return Carry(*map(jax.tree.leaves, _halves(trained, state, tally)))

    def unpack(self, large: list[Any], small: list[Any]) -> tuple[Trained, Any, Any]:
        tally, clocks, run, state = self.small_tree.unflatten(small)
        leaves, moments = self.large_tree.unflatten(large)
        return Trained(leaves, moments, clocks, run), state, tally


def _halves(trained: Trained, state: Any, tally: Any) -> tuple[Any, Any]:
    return (trained.leaves, trained.moments), (tally, trained.clocks, trained.run, state)


class Programs:
    """Makes each program once."""

    def __init__(self, structure: Any, check_finite: bool) -> None:
        self._structure, self._check_finite = structure, check_finite
        self._made: dict[Hashable, Callable[..., Any]] = {}

    def step(self, job: Job, layout: Layout) -> Callable[..., Any]:
        """`(large, small, fixed, args)` to `(large, small, result, unwanted)`.

        `fixed` is the frozen leaves, the key if there is one, and the plan's captured arrays.
        """

        def step(large: list[Any], small: list[Any], fixed: list[Any], args: Any) -> Any:
            old, state, tally = layout.unpack(large, small)
            rest = iter(fixed)
            leaves = [
                old.leaves[k] if k in old.leaves else next(rest)
                for k in range(self._structure.num_leaves)
            ]
            key = next(rest) if "key" in job.keywords else None
            outcome, finite = self._run(job, list(rest), leaves, state, key, tally[DRAWS], args)
            go = finite[0]
            new = layout.rule.apply(old, outcome.grads, layout.labels, go)
            state = jax.tree.map(functools.partial(_new_state_if, go), outcome.state, state)
            tally = jnp.concatenate([tally[:IS_FINITE] + go, finite.astype(tally.dtype)])
            return *layout.pack(new, state, tally), outcome.result, outcome.unwanted

        return self._jit(step, (job, layout.identity), donate=not _calls_host(job))

    def update(self, layout: Layout) -> Callable[..., Any]:
        """`(large, small, grads)` to `(large, small)`."""

        def update(large: list[Any], small: list[Any], grads: dict[int, Any]) -> Any:
            old, state, tally = layout.unpack(large, small)
            new = layout.rule.apply(old, grads, layout.labels, True)
            return tuple(layout.pack(new, state, tally.at[STEPS].add(1)))

        return self._jit(update, layout.identity, donate=True)

    def backward(self, job: Job) -> Callable[..., Any]:
        """`(captured, leaves, state, key, draws, args)` to the outcome and what is finite in it."""

        def backward(*arguments: Any) -> Any:
            outcome, finite = self._run(job, *arguments)
            grads = {k: g.astype(master_dtype(g.dtype)) for k, g in outcome.grads.items()}
            return outcome._replace(grads=grads), finite

        return self._jit(backward, job, donate=False)

    def _run(
        self, job: Job, captured: Any, leaves: Any, state: Any, key: Any, draws: Any, args: Any
    ) -> tuple[Outcome, Any]:
        """The flags say whether all is finite, and then whether each gradient is."""
        key = None if key is None else jax.random.fold_in(key, draws)
        outcome = job.run(captured, self._structure.unflatten(leaves), state, key, args)
        state = jax.tree.map(lambda leaf: without_weak_type(_as_array(leaf)), outcome.state)
        finite = jnp.ones(1 + len(outcome.grads), bool)
        if self._check_finite:
            each = jnp.stack([jnp.isfinite(g).all() for g in outcome.grads.values()])
            finite = jnp.concatenate([(each.all() & jnp.isfinite(outcome.loss))[None], each])
        return outcome._replace(state=state), finite

    def _jit(self, function: Callable[..., Any], key: Hashable, donate: bool) -> Callable[..., Any]:
        if key not in self._made:
            self._made[key] = jax.jit(function, donate_argnums=(0,) if donate else ())
        return self._made[key]


def _as_array(leaf: Any) -> Any:
    return leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)


def _new_state_if(go: Any, new: Any, old: Any) -> Any:
    return jnp.where(go, new, old if old.dtype == new.dtype else old.astype(new.dtype))


def _calls_host(job: Job) -> bool:
    """A callback may raise in mid-step, and donated weights would be lost with the step."""
    ops = job.plan.runner.program.graph.walk()
    return any(op.has_effects or "callback" in op.name or op.name == "call_model" for op in ops)
