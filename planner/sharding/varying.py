"""Which values differ between shards. Inside a user's `shard_map`, JAX wants that in each type."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax

from ir import compat
from ir.builder import Builder
from ir.calls import Call
from ir.graph import Const, Graph, Op, Value
from planner.sharding.collectives import ALL_GATHER, AXIS_INDEX, PSUM
from planner.sharding.placement import Axes

Varying = frozenset[str]  # the mesh axes along which a value may differ
NOWHERE: Varying = frozenset()


def vary(array: Any, *, axes: Axes) -> Any:
    """`array`, typed as varying along these axes too."""
    missing = tuple(name for name in axes if name not in compat.varying_axes(jax.typeof(array)))
    return lax.pcast(array, missing, to="varying") if missing else array


_PVARY = Call("pvary", vary)


@dataclass(frozen=True)
class Typed:
    """A primitive whose results do not simply vary where its operands do, such as `pmax`."""

    primitive: Any
    operands: tuple[Varying, ...]
    results: tuple[Varying, ...]

    @classmethod
    def of(cls, op: Op) -> Any:
        """`op`'s primitive, with the op's types if they cannot be worked out again."""
        types = [tuple(compat.varying_axes(v.aval) for v in vs) for vs in (op.inputs, op.outputs)]
        is_usual = len({*types[0], *types[1]}) <= 1 and (op.inputs or not any(types[1]))
        names_axes = "axis_name" in op.params or (op.has_effects and any(types[0]))
        return (
            op.primitive
            if op.regions or (is_usual and not names_axes)
            else cls(op.primitive, *types)
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self.primitive, name)


class Variation:
    """Along which mesh axes each value of one graph varies, given that for its inputs."""

    def __init__(self, graph: Graph, inputs: Sequence[Varying]) -> None:
        self._axes: dict[Value, Varying] = dict(zip(graph.inputs, inputs, strict=True))
        self.operands: dict[Op, list[Varying]] = {}  # what they must be cast to
        for op in graph.ops:
            self.operands[op], results = _types(op, list(map(self.of, op.inputs)))
            self._axes.update(zip(op.outputs, results, strict=True))
        self.outputs = list(map(self.of, graph.outputs))

    def of(self, value: Value) -> Varying:
        if not isinstance(value, Const):
            return self._axes[value]
        is_traced = isinstance(value.data, jax.core.Tracer)
        return compat.varying_axes(jax.typeof(value.data)) if is_traced else NOWHERE


def _types(op: Op, given: list[Varying]) -> tuple[list[Varying], list[Varying]]:
    """The types that an op needs of its operands, and those of its results."""
    union = NOWHERE.union(*given)
    if isinstance(op.primitive, Typed):
        return list(op.primitive.operands), list(op.primitive.results)
    if op.primitive in (PSUM, ALL_GATHER):
        return given, [union.difference(op.params["axes"])]
    if op.primitive is AXIS_INDEX:
        return given, [frozenset(op.params["axes"])]
    if not op.regions:
        return [union] * len(given), [union] * len(op.outputs)
    if op.name == "cond":
        branches = (Variation(region, given[1:]).outputs for region in op.regions)
        return given, [given[0].union(*column) for column in zip(*branches, strict=True)]
    while True:
        results, *tests = (Variation(region, given).outputs for region in op.regions)
        trips, before = tests[0][0] if tests else NOWHERE, list(given)
        for operand, result in op.carried:
            given[operand] = results[result] = given[operand] | results[result] | trips
        if given == before:
            return given, results


class TypesDoNotFitError(Exception):
    """A rewrite has left a value that JAX cannot know to be the same on every shard."""


def with_casts(graph: Graph, inputs: Sequence[Varying], outputs: Sequence[Varying]) -> Graph:
    """`graph` with the casts that make it pass JAX's checks, and give results of these types."""
    variation, builder = Variation(graph, inputs), Builder()

    # JAX runs this primitive only after its checks, so it gives the results no varying axes.
    untyped = {value for op in graph.ops if op.name == "threefry2x32" for value in op.outputs}

    def cast(value: Value, wanted: Varying) -> Value:
        if not variation.of(value) <= wanted:
            raise TypesDoNotFitError
        missing = tuple(sorted(wanted if value in untyped else wanted - variation.of(value)))
        return _PVARY.add(builder, [value], Value(value.aval), axes=missing) if missing else value

    for op in graph.ops:
        builder.origin, wanted = op.origin, variation.operands[op]
        operands = list(map(cast, op.inputs, wanted))
        results = list(map(variation.of, op.outputs))
        regions = _regions_with_casts(op, wanted, results)
        builder.keep(op.rewired(operands, op.outputs, op.origin).with_regions(regions))
    return builder.finish(graph.inputs, list(map(cast, graph.outputs, outputs)))


def _regions_with_casts(op: Op, operands: list[Varying], results: list[Varying]) -> list[Graph]:
    regions = []
    for number, region in enumerate(op.regions):
        inputs = operands[len(operands) - len(region.inputs) :]
        is_test = op.name == "while" and number == 1
        outputs = Variation(region, inputs).outputs if is_test else results
        regions.append(with_casts(region, inputs, outputs))
    return regions
