"""Runs an optimizer's update when its leaves have taken different numbers of steps.

Optax keeps one count for all leaves. Here each cohort has its own, and the update is followed op
by op: what comes from a count is computed for each cohort until it meets a leaf's moments, and from
there on only for that leaf's cohort. So a norm, before or after Adam, spans the true values.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from ir.graph import Const, Graph, Op, Shape, Value
from ir.jaxpr import from_function
from planner.emit import run_op


class EntangledError(Exception):
    """The update ties a count to the moments of another cohort."""


class Tracked(NamedTuple):
    array: Any = None
    variants: Mapping[int, Any] | None = None  # by cohort, in place of `array`
    leaves: frozenset[int] = frozenset()  # those whose moments it depends on

    def seen_by(self, cohort: int) -> Any:
        return self.array if self.variants is None else self.variants[cohort]


class Cohorts:
    """`labels` gives the cohort of each element of each leaf, broadcastable to its shape."""

    def __init__(self, labels: Mapping[int, NDArray[Any]], shapes: Mapping[int, Shape]) -> None:
        self._labels, self._shapes = labels, shapes
        self._of_leaf = {leaf: np.unique(array).tolist() for leaf, array in labels.items()}

    def call(
        self, function: Callable[..., Any], types: Sequence[Any], inputs: Sequence[Tracked]
    ) -> list[Tracked]:
        return self._run(from_function(function, types), inputs)

    def for_leaves(self, value: Tracked, leaves: Iterable[int]) -> Any:
        """`value` as these leaves see it."""
        if value.variants is None:
            return value.array
        leaf, *others = leaves = list(leaves)
        first, *rest = self._cohorts(leaves)
        result = value.variants[first]
        if rest and (others or jnp.shape(result) != self._shapes[leaf]):
            raise EntangledError
        for cohort in rest:
            result = jnp.where(self._labels[leaf] == cohort, value.variants[cohort], result)
        return result

    def _cohorts(self, leaves: Iterable[int]) -> list[int]:
        return sorted({cohort for leaf in leaves for cohort in self._of_leaf[leaf]})

    def _run(self, graph: Graph, inputs: Sequence[Tracked]) -> list[Tracked]:
        env = dict(zip(graph.inputs, inputs, strict=True))

        def read(value: Value) -> Tracked:
            return Tracked(value.data) if isinstance(value, Const) else env[value]

        for op in graph.ops:
            env.update(zip(op.outputs, self._run_op(op, list(map(read, op.inputs))), strict=True))
        return list(map(read, graph.outputs))

    def _run_op(self, op: Op, operands: list[Tracked]) -> list[Tracked]:
        if op.name != "cond" or not op.regions:
            return self._apply(functools.partial(run_op, op, {}), operands)
        # As one op, a branch would seem to mix every leaf that passes through it.
        branches = [self._run(region, operands[1:]) for region in op.regions]
        return [
            self._apply(lambda arrays: [lax.select_n(*arrays)], [operands[0], *cases])[0]
            for cases in zip(*branches, strict=True)
        ]

    def _apply(
        self, function: Callable[[list[Any]], list[Any]], operands: list[Tracked]
    ) -> list[Tracked]:
        leaves = frozenset[int]().union(*(operand.leaves for operand in operands))
        if all(operand.variants is None for operand in operands):
            return [Tracked(x, None, leaves) for x in function([x.array for x in operands])]
        cohorts = self._cohorts(leaves or self._labels)
        runs = [function([operand.seen_by(cohort) for operand in operands]) for cohort in cohorts]
        results = [
            Tracked(variants=dict(zip(cohorts, arrays, strict=True)))
            for arrays in zip(*runs, strict=True)
        ]
        if not leaves:
            return results
        return [Tracked(self.for_leaves(result, leaves), None, leaves) for result in results]
