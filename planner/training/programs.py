"""The compiled programs of a trainer. They take flat lists, which `jit` dispatches fastest."""

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from planner.training.arrays import master_dtype
from planner.training.homes import with_homes
from planner.training.objective import Job, Outcome
from planner.training.optimizer import Rule, Trained

_SMALL_SIZE = 4096


@dataclass(frozen=True, eq=False)
class Layout:
    """How what an update changes lies in two lists: the donated arrays, and the others.

    Clocks and the loss's state are not donated, since resting cohorts and callers share them.
    """

    rule: Rule
    labels: Mapping[int, NDArray[Any]]
    owned_tree: Any
    shared_tree: Any
    homes: Trained | None  # on a mesh, the sharding of each array
    gradient_homes: Mapping[int, Any] | None

    @classmethod
    def of(
        cls, rule: Rule, labels: Mapping[int, NDArray[Any]], trained: Trained, carried: Any
    ) -> "Layout":
        owned, shared = map(jax.tree.structure, _halves(trained, carried))
        homes = rule.homes(trained, trained.leaves)
        gradient_homes = None if homes is None else rule.gradient_homes(trained.leaves)
        return cls(rule, labels, owned, shared, homes, gradient_homes)

    @functools.cached_property
    def identity(self) -> Hashable:
        labels = tuple((array.shape, array.tobytes()) for array in self.labels.values())
        homes = tuple(jax.tree.leaves(self.homes))
        return self.rule, labels, self.owned_tree, self.shared_tree, homes

    def split(self, grads: dict[int, Any]) -> Any:
        """The gradients laid out as the moments are, so that each device updates its own piece."""
        return with_homes(lambda same: same, self.gradient_homes)(grads)

    def apply(self, old: Trained, grads: dict[int, Any], go: Any) -> Any:
        def update(old: Trained, grads: dict[int, Any], go: Any) -> Trained:
            return self.rule.apply(old, grads, self.labels, go)

        return with_homes(update, self.homes)(old, grads, go)

    def pack(self, trained: Trained, carried: Any) -> list[list[Any]]:
        return list(map(jax.tree.leaves, _halves(trained, carried)))

    def unpack(self, owned: list[Any], shared: list[Any]) -> tuple[Trained, Any]:
        leaves, moments = self.owned_tree.unflatten(owned)
        clocks, run, carried = self.shared_tree.unflatten(shared)
        return Trained(leaves, moments, clocks, run), carried


def _halves(trained: Trained, carried: Any) -> tuple[Any, Any]:
    return (trained.leaves, trained.moments), (trained.clocks, trained.run, carried)


class Programs:
    """Makes each program once."""

    def __init__(self, structure: Any, check_finite: bool) -> None:
        self._structure, self._check_finite = structure, check_finite
        self._made: dict[Hashable, Callable[..., Any]] = {}

    def step(self, job: Job, layout: Layout) -> Callable[..., Any]:
        """`(owned, shared, fixed, args)` to `(owned, shared, loss, aux, unwanted)`.

        `fixed` is the frozen leaves, the key if there is one, and the plan's captured arrays.
        Where anything is not finite, nothing changes and the loss is NaN: a separate flag would
        add a tenth to a tiny step.
        """

        def step(owned: list[Any], shared: list[Any], fixed: list[Any], args: Any) -> Any:
            old, (state, draws) = layout.unpack(owned, shared)
            rest = iter(fixed)
            leaves = [
                old.leaves[k] if k in old.leaves else next(rest)
                for k in range(self._structure.num_leaves)
            ]
            key = None if draws is None else next(rest)
            outcome = job.run(
                list(rest), self._structure.unflatten(leaves), state, key, draws, args
            )
            outcome = outcome._replace(grads=layout.split(outcome.grads))
            go = _is_all_finite(outcome) if self._check_finite else True
            new = layout.apply(old, outcome.grads, go)
            state = jax.tree.map(functools.partial(_new_state_if, go), outcome.state, state)
            carried = state, None if draws is None else draws + go
            loss = jnp.where(go, outcome.loss, jnp.nan)
            return *layout.pack(new, carried), loss, outcome.aux, outcome.unwanted

        if not _calls_host(job):
            return self._jit(step, (job, layout.identity), donate=True)
        # A callback may raise in mid-step, so the old arrays are kept until the new ones exist.
        program = self._jit(step, (job, layout.identity), donate=False)
        return lambda *arguments: jax.block_until_ready(program(*arguments))

    def update(self, layout: Layout) -> Callable[..., Any]:
        """Like a step, with the gradients for `fixed`, and None for the loss."""

        def update(owned: list[Any], shared: list[Any], grads: dict[int, Any], _: Any) -> Any:
            old, carried = layout.unpack(owned, shared)
            return *layout.pack(layout.apply(old, layout.split(grads), True), carried), None

        return self._jit(update, layout.identity, donate=True)

    def backward(self, job: Job) -> Callable[..., Any]:
        """Takes what `job.run` does. Gives its outcome, and flags for what is finite in that."""

        def backward(*arguments: Any) -> Any:
            outcome = job.run(*arguments)
            grads = {k: g.astype(master_dtype(g.dtype)) for k, g in outcome.grads.items()}
            return outcome._replace(grads=grads), _finite(outcome)

        return self._jit(backward, job, donate=False)

    def _jit(self, function: Callable[..., Any], key: Hashable, donate: bool) -> Callable[..., Any]:
        if key not in self._made:
            self._made[key] = jax.jit(function, donate_argnums=(0,) if donate else ())
        return self._made[key]


def _finite(outcome: Outcome) -> Any:
    """A flag for each gradient, then one for the loss."""
    return jnp.stack([jnp.isfinite(x).all() for x in (*outcome.grads.values(), outcome.loss)])


def _is_all_finite(outcome: Outcome) -> Any:
    """On one device, small arrays share one dot product, as a reduction each is slow to launch."""
    arrays = [outcome.loss, *outcome.grads.values()]
    if jax.device_count() == 1:
        small = [x.ravel().astype(master_dtype(x.dtype)) for x in arrays if x.size <= _SMALL_SIZE]
        joined = jnp.concatenate(small, dtype=np.result_type(*(x.dtype for x in small)))
        # Scaled down, finite values cannot overflow in the sum.
        total = joined @ jnp.full_like(joined, 2.0**-40)
        arrays = [total, *(x for x in arrays if x.size > _SMALL_SIZE)]
    return functools.reduce(jnp.logical_and, (jnp.isfinite(x).all() for x in arrays))


def _new_state_if(go: Any, new: Any, old: Any) -> Any:
    return jnp.where(go, new, old if old.dtype == new.dtype else old.astype(new.dtype))


def _calls_host(job: Job) -> bool:
    ops = job.plan.runner.program.graph.walk()
    return any(op.has_effects or "callback" in op.name or op.name == "call_model" for op in ops)
