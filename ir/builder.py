"""Writes a new graph op by op. A pass keeps, replaces or adds ops through a `Builder`."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ir import compat
from ir.graph import Graph, Op, Origin, Value
from ir.jaxpr import from_function


@functools.lru_cache(maxsize=4096)
def _traced(
    function: Callable[..., Any],
    avals: tuple[Any, ...],
    options: tuple[tuple[str, Any], ...],
    _settings: Any,
) -> Graph:
    return from_function(functools.partial(function, **dict(options)), avals)


class Builder:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.origin = Origin()  # given to the ops that `call` adds
        self.producer: dict[Value, Op] = {}
        self._replacements: dict[Value, Value] = {}

    def resolve(self, value: Value) -> Value:
        return self._replacements.get(value, value)

    def replace(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        """Makes later ops read `new` where they read `old`."""
        self._replacements.update(zip(old, map(self.resolve, new), strict=True))

    def resolved(self, op: Op) -> Op:
        inputs = tuple(map(self.resolve, op.inputs))
        return op if inputs == op.inputs else op.rewired(inputs, op.outputs, op.origin)

    def keep(self, op: Op) -> tuple[Value, ...]:
        op = self.resolved(op)
        self.ops.append(op)
        for value in op.outputs:
            self.producer[value] = op
        return op.outputs

    def copy(self, op: Op, inputs: Iterable[Value], origin: Origin) -> tuple[Value, ...]:
        """Adds `op` on other operands, with new results, and new values in its regions."""
        op = op.with_regions(map(copy_graph, op.regions))
        return self.keep(op.rewired(inputs, [Value(value.aval) for value in op.outputs], origin))

    def inline(
        self, graph: Graph, inputs: Sequence[Value], origin: Origin | None = None
    ) -> list[Value]:
        """Adds a copy of `graph`. Its ops keep their origins unless one is given."""
        env = dict(zip(graph.inputs, inputs, strict=True))
        for op in graph.ops:
            results = self.copy(op, [env.get(v, v) for v in op.inputs], origin or op.origin)
            env.update(zip(op.outputs, results, strict=True))
        return [self.resolve(env.get(value, value)) for value in graph.outputs]

    def call_many(
        self, function: Callable[..., Any], *inputs: Value, **options: Any
    ) -> list[Value]:
        """Adds the ops of a JAX function. It is traced once for equal types and options."""
        avals = tuple(value.aval for value in inputs)
        graph = _traced(function, avals, tuple(options.items()), compat.trace_settings())
        return self.inline(graph, inputs, self.origin)

    def call(self, function: Callable[..., Any], *inputs: Value, **options: Any) -> Value:
        (result,) = self.call_many(function, *inputs, **options)
        return result

    def zeros(self, shape: Sequence[int], dtype: Any) -> Value:
        return self.call(jnp.zeros, shape=tuple(shape), dtype=dtype)

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        if tuple(shape) == value.shape:
            return value
        return self.call(lax.reshape, value, new_sizes=tuple(shape))

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        return self.call(lax.transpose, value, permutation=tuple(order))

    def convert(self, value: Value, dtype: Any) -> Value:
        if value.dtype == dtype:
            return value
        return self.call(lax.convert_element_type, value, new_dtype=dtype)

    def slice(self, value: Value, axis: int, start: int, stop: int) -> Value:
        if (start, stop) == (0, value.shape[axis]):
            return value
        return self.call(lax.slice_in_dim, value, start_index=start, limit_index=stop, axis=axis)

    def take(self, value: Value, axis: int, positions: Sequence[int]) -> Value:
        run = range(positions[0], positions[0] + len(positions))
        if positions == run or tuple(positions) == tuple(run):
            return self.slice(value, axis, run.start, run.stop)
        return self.call(_take, value, positions=tuple(positions), axis=axis)

    def concatenate(self, values: Sequence[Value], axis: int) -> Value:
        return self.call(_concatenate, *values, axis=axis)

    def finish(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
        return Graph(tuple(inputs), tuple(self.ops), tuple(map(self.resolve, outputs)))


def _take(array: Any, *, positions: Sequence[int], axis: int) -> Any:
    return jnp.take(array, np.array(positions, np.int32), axis, mode="clip")


def _concatenate(*arrays: Any, axis: int) -> Any:
    return lax.concatenate(arrays, axis)


def copy_graph(graph: Graph) -> Graph:
    """The same graph, with new values throughout."""
    builder, inputs = Builder(), [Value(value.aval) for value in graph.inputs]
    return builder.finish(inputs, builder.inline(graph, inputs))


# Returns the values that stand for an op's results, or None to leave the op alone.
Rule = Callable[[Builder, Op], Sequence[Value] | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """One sweep of `rule` over a graph and its regions."""
    builder = Builder()
    for op in graph.ops:
        op = builder.resolved(op)
        if op.regions:
            op = op.with_regions(rewrite(region, rule) for region in op.regions)
        builder.origin = op.origin
        results = rule(builder, op)
        if results is None:
            builder.keep(op)
        else:
            builder.replace(op.outputs, results)
    return builder.finish(graph.inputs, graph.outputs)
