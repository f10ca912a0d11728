"""Runs a graph on JAX values. Under `jax.jit` this is what hands the program to XLA."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import source_info_util

from ir.graph import Const, Graph, Op, Value

# The arrays to use for the constants that travel as arguments.
Captured = Mapping[Value, Any]


def run_graph(graph: Graph, captured: Captured, *arrays: Any) -> list[Any]:
    env = dict(zip(graph.inputs, arrays, strict=True))

    def read(value: Value) -> Any:
        return captured.get(value, value.data) if isinstance(value, Const) else env[value]

    for op in graph.ops:
        results = run_op(op, captured, [read(value) for value in op.inputs])
        env.update(zip(op.outputs, results, strict=True))
    return [read(value) for value in graph.outputs]


def run_op(op: Op, captured: Captured, operands: Sequence[Any]) -> list[Any]:
    source, context = op.origin.source, op.origin.context
    with (
        source_info_util.user_context(source.traceback if source else None),
        context.manager if context else contextlib.nullcontext(),
    ):
        if op.regions:
            regions = [functools.partial(run_graph, region, captured) for region in op.regions]
            return list(_CONTROL_FLOW[op.name](op.params, regions, list(operands)))
        results = op.primitive.bind(*operands, **op.primitive.get_bind_params(op.params))
    return list(results) if op.primitive.multiple_results else [results]


_Regions = Sequence[Callable[..., list[Any]]]


def _scan(params: Mapping[str, Any], regions: _Regions, operands: list[Any]) -> Any:
    consts, rest = operands[: params["consts"]], operands[params["consts"] :]
    carries = params["carries"]

    def body(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        results = regions[0](*consts, *carry, *slices)
        return results[:carries], results[carries:]

    options = {key: params[key] for key in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(body, rest[:carries], rest[carries:], **options)
    return [*carry, *stacked]


def _while(params: Mapping[str, Any], regions: _Regions, operands: list[Any]) -> Any:
    consts, start = operands[: params["consts"]], operands[params["consts"] :]
    body, test = regions
    return lax.while_loop(
        lambda carry: test(*consts, *carry)[0], lambda carry: body(*consts, *carry), start
    )


def _cond(_: Mapping[str, Any], regions: _Regions, operands: list[Any]) -> Any:
    return lax.switch(operands[0], regions, *operands[1:])


def _checkpoint(params: Mapping[str, Any], regions: _Regions, operands: list[Any]) -> Any:
    return jax.checkpoint(regions[0], policy=params["policy"])(*operands)


_CONTROL_FLOW = {"scan": _scan, "while": _while, "cond": _cond, "remat2": _checkpoint}
