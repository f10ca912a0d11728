"""A run of updates to one set of parts, with the arrays kept as the programs take them."""

from collections import deque
from collections.abc import Callable, Container, Hashable
from dataclasses import replace
from itertools import chain, starmap
from typing import Any

import jax
import numpy as np

from planner.training.objective import Job
from planner.training.optimizer import Rule
from planner.training.programs import DRAWS, FIRST_GRADIENT, STEPS, Layout
from planner.training.snapshot import Snapshot


class Stride:
    """`lent` has the ids of arrays that others may hold. Those are copied, as updates donate."""

    def __init__(self, start: Snapshot, rule: Rule, lent: Container[int]) -> None:
        trained = start.optimizer.take(rule, start.leaves)
        self.parts = start.optimizer.active
        self.layout = Layout.of(rule, start.optimizer.labels(), trained, start.state)
        tally = np.ones(FIRST_GRADIENT + len(trained.leaves), np.uint32)
        tally[[STEPS, DRAWS]] = start.steps, start.draws
        large, small = self.layout.pack(trained, start.state, jax.device_put(tally))
        large = [jax.device_put(x, may_alias=False) if id(x) in lent else x for x in large]
        # Holding on to the first arrays would keep a second copy of them alive.
        self._rest = start.with_trained(jax.tree.map(lambda _: None, trained))
        self._fixed = [leaf for k, leaf in enumerate(start.leaves) if k not in trained.leaves]
        self._fixed += [] if start.key is None else [start.key]
        self._first_tally = small[0]
        self.latest: deque[Any] = deque([(large, small)], maxlen=1)
        # For each signature seen: the program, its fixed arguments and its job.
        self.steps: dict[Hashable, tuple[Callable[..., Any], list[Any], Job]] = {}

    def resting_ids(self) -> set[int]:
        """The arrays that this stride leaves alone, but a later one could donate."""
        records = chain.from_iterable(self._rest.optimizer.records.values())
        return {*map(id, self._fixed), *(id(x) for r in records for x in r.moments.values())}

    def fixed_arguments(self, job: Job) -> list[Any]:
        return [*self._fixed, *job.plan.runner.captured]

    def advance(self, program: Callable[..., Any], *arguments: Any) -> Any:
        """Runs `program` on the carry, and returns its outputs, which start with the next carry."""
        latest = self.latest
        # No Python runs between the call that takes the donated arrays and the storing of their
        # successors, so a KeyboardInterrupt cannot fall between the two.
        latest.extend(starmap(program, (latest[0][:2] + arguments,)))
        return latest[0]

    def step_count(self) -> int:
        return int(np.asarray(self.latest[0][1][0])[STEPS])

    def snapshot(self) -> Snapshot:
        trained, state, tally = self.layout.unpack(*self.latest[0][:2])
        counts = np.asarray(tally).tolist()
        return replace(
            self._rest.with_trained(trained),
            state=state,
            gradients=self._rest.gradients if tally is self._first_tally else {},
            steps=counts[STEPS],
            draws=counts[DRAWS],
        )
