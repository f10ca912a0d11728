"""A run of updates to one set of parts, with the arrays kept as the programs take them."""

import math
from collections import deque
from collections.abc import Callable, Container, Hashable
from dataclasses import replace
from itertools import chain, count, starmap
from typing import Any

import jax
import numpy as np

from planner.sharding.hosts import copied, to_devices
from planner.training.objective import Job
from planner.training.optimizer import Rule
from planner.training.programs import Layout
from planner.training.snapshot import Snapshot

# To sleep and be woken takes longer than a tiny step, so a wait polls first, for about 50 µs.
_POLLS = range(500)


class Stride:
    """`lent` has the ids of arrays that others may hold. Those are copied, as updates donate."""

    def __init__(
        self, start: Snapshot, rule: Rule, lent: Container[int], check_finite: bool
    ) -> None:
        trained = start.optimizer.take(rule, start.leaves)
        draws = None if start.key is None else jax.device_put(np.uint32(start.draws))
        self.parts = start.optimizer.active
        self.layout = Layout.of(rule, start.optimizer.labels(), trained, (start.state, draws))
        if (homes := self.layout.homes) is not None:
            # The first step then takes its arrays as every later one does, and one program serves.
            trained = jax.tree.map(_at_home, trained, homes)
            mesh = next(iter(homes.leaves.values())).mesh
            draws = None if draws is None else _at_home(draws, jax.NamedSharding(mesh, jax.P()))
        owned, shared = self.layout.pack(trained, (start.state, draws))
        owned = [copied(x) if id(x) in lent else x for x in owned]
        # Holding on to the first arrays would keep a second copy of them alive.
        self._rest = start.with_trained(jax.tree.map(lambda _: None, trained))
        self._fixed = [leaf for k, leaf in enumerate(start.leaves) if k not in trained.leaves]
        self._fixed += [] if start.key is None else [start.key]
        self._check_finite, self._calls = check_finite, count(1)
        # The latest call's outputs, which start with the next one's inputs, and its number.
        self.latest: deque[Any] = deque([((owned, shared, None), 0)], maxlen=1)
        # For each signature seen: the program, its fixed arguments and its job.
        self.steps: dict[Hashable, tuple[Callable[..., Any], list[Any], Job]] = {}

    def resting_ids(self) -> set[int]:
        """The arrays that this stride leaves alone, but a later one could donate."""
        records = chain.from_iterable(self._rest.optimizer.records.values())
        return {*map(id, self._fixed), *(id(x) for r in records for x in r.moments.values())}

    def fixed_arguments(self, job: Job) -> list[Any]:
        return [*self._fixed, *job.plan.runner.captured]

    def advance(self, program: Callable[..., Any], fixed: Any, args: Any) -> Any:
        """Runs a step or an update, and returns its outputs."""
        latest = self.latest
        before = latest[0][0]
        # No Python runs between the call that takes the donated arrays and the storing of their
        # successors, so a KeyboardInterrupt cannot fall between the two.
        calls = starmap(program, ((before[0], before[1], fixed, args),))
        latest.extend(zip(calls, self._calls))  # noqa: B905 (The keyword is slow to parse.)
        return latest[0][0]

    def has_failed(self, loss: Any) -> bool:
        """Whether the step that gave this loss was left undone, as something was not finite."""
        if not self._check_finite:
            return False
        is_ready = loss.is_ready
        for _ in _POLLS:
            if is_ready():
                break
        return not math.isfinite(np.asarray(loss))

    def step_count(self) -> int:
        (_, _, loss, *_), calls = self.latest[0]
        return int(self._rest.steps + calls - (loss is not None and self.has_failed(loss)))

    def snapshot(self) -> Snapshot:
        (owned, shared, *_), calls = self.latest[0]
        trained, (state, draws) = self.layout.unpack(owned, shared)
        return replace(
            self._rest.with_trained(trained),
            state=state,
            gradients={} if calls else self._rest.gradients,
            steps=self.step_count(),
            draws=self._rest.draws if draws is None else int(draws),
        )


def _at_home(array: Any, home: Any) -> Any:
    if array.sharding == home:
        return array
    # The moved array may share memory with one that is lent, and steps donate it.
    return copied(to_devices(array, home))
