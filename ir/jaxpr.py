"""Reads a jaxpr into a graph. Nested `jit` calls are inlined; custom rules stay whole."""

import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from ir import compat
from ir.graph import Const, Graph, Op, Origin, Value

# Names an op's layer from the named scopes around it.
LayerNamer = Callable[[Sequence[str]], str]


def from_jaxpr(jaxpr: Any, name_layer: LayerNamer = "/".join) -> Graph:
    return _Reader(name_layer).graph(jaxpr, [])


def from_function(function: Callable[..., Any], avals: Sequence[Any]) -> Graph:
    return from_jaxpr(jax.make_jaxpr(function)(*avals))


def nested_jaxprs(equation: Any) -> list[Any]:
    return [compat.open_jaxpr(inner)[0] for inner in core.jaxprs_in_params(equation.params)]


def _is_plain_call(equation: Any) -> bool:
    if equation.primitive.name != "jit":
        return equation.primitive.name in ("closed_call", "call", "eval_jaxpr")
    params = equation.params
    return all(map(compat.is_unspecified, (*params["in_shardings"], *params["out_shardings"])))


_copies: "weakref.WeakValueDictionary[Any, Any]" = weakref.WeakValueDictionary()


def _private_copy(data: Any, dtype: Any) -> Any:
    """Equal arrays share one copy, since a custom rule's constants are read at each of its uses."""
    copy = np.array(data, dtype, order="C")
    raw = copy.reshape(-1).view(np.uint8)
    known = _copies.setdefault((copy.shape, copy.dtype, zlib.crc32(raw.data)), copy)
    return known if np.array_equal(known.reshape(-1).view(np.uint8), raw) else copy


class _Reader:
    def __init__(self, name_layer: LayerNamer) -> None:
        self._name_layer = name_layer
        self._calls: tuple[Any, ...] = ()  # An equation's traceback ends at the nearest of these.
        self._constants: dict[tuple[int, Any], tuple[Const, Any]] = {}

    def graph(self, jaxpr: Any, scopes: list[str]) -> Graph:
        inputs = [Value(var.aval) for var in compat.open_jaxpr(jaxpr)[0].invars]
        ops: list[Op] = []
        outputs = self._inline(jaxpr, inputs, scopes, ops)
        return Graph(tuple(inputs), tuple(ops), tuple(outputs))

    def _constant(self, aval: Any, data: Any) -> Const:
        key = id(data), aval
        if key not in self._constants:
            # The user may write to a NumPy array after planning.
            is_mutable = hasattr(data, "__array__") and not isinstance(data, jax.Array | np.generic)
            is_copied = is_mutable and not compat.is_reference(aval) and not aval.weak_type
            constant = Const(aval, _private_copy(data, aval.dtype) if is_copied else data)
            self._constants[key] = constant, data  # `data` must live, or its id may be reused
        return self._constants[key][0]

    def _inline(
        self, closed: Any, inputs: list[Value], scopes: list[str], ops: list[Op]
    ) -> list[Value]:
        jaxpr, consts = compat.open_jaxpr(closed)
        env: dict[Any, Value] = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, data in zip(jaxpr.constvars, consts, strict=True):
            env[var] = self._constant(var.aval, data)

        def read(atom: Any) -> Value:
            is_literal = isinstance(atom, core.Literal)
            return self._constant(atom.aval, atom.val) if is_literal else env[atom]

        for equation in jaxpr.eqns:
            operands = [read(atom) for atom in equation.invars]
            inner_scopes = scopes + compat.scope_names(equation.source_info)
            calls, self._calls = self._calls, (equation.source_info, *self._calls)
            if _is_plain_call(equation):
                body = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
                results = self._inline(body, operands, inner_scopes, ops)
            else:
                results = [Value(var.aval) for var in equation.outvars]
                params, regions = self._regions(equation, inner_scopes)
                layer = self._name_layer(inner_scopes)
                origin = Origin(
                    layer, source=equation.source_info, context=equation.ctx, calls=calls
                )
                io = tuple(operands), tuple(results)
                effects = bool(equation.effects)
                ops.append(Op(equation.primitive, *io, params, origin, regions, effects))
            self._calls = calls
            env.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _regions(self, equation: Any, scopes: list[str]) -> tuple[Any, tuple[Graph, ...]]:
        """Opens control flow. A form that `lax` could not write back stays an opaque op."""
        name, params = equation.primitive.name, equation.params
        if any(compat.is_reference(atom.aval) for atom in equation.invars):
            return params, ()
        if name == "scan":
            consts, carries = compat.scan_counts(params)
            kept = {key: params[key] for key in ("length", "reverse", "unroll")}
            body = self.graph(params["jaxpr"], scopes)
            return {**kept, "consts": consts, "carries": carries}, (body,)
        if name == "cond" and not params.get("branches_platforms"):
            return {}, tuple(self.graph(branch, scopes) for branch in params["branches"])
        if name == "remat2":
            kept = {key: params[key] for key in ("policy", "differentiated")}
            return kept, (self.graph(params["jaxpr"], scopes),)
        if name == "while" and not params["cond_jaxpr"].out_avals[0].shape:
            return self._while_regions(params, scopes)
        return params, ()

    def _while_regions(self, params: Any, scopes: list[str]) -> tuple[Any, tuple[Graph, ...]]:
        body, test = (self.graph(params[key], scopes) for key in ("body_jaxpr", "cond_jaxpr"))
        test_consts = test.inputs[: params["cond_nconsts"]]
        body_consts = body.inputs[: params["body_nconsts"]]

        def unread(values: Sequence[Value]) -> list[Value]:
            return [Value(value.aval) for value in values]

        test_inputs = (*test_consts, *unread(body_consts), *test.inputs[len(test_consts) :])
        counts = {"consts": len(test_consts) + len(body_consts), "carries": len(body.outputs)}
        return counts, (
            Graph((*unread(test_consts), *body.inputs), body.ops, body.outputs),
            Graph(test_inputs, test.ops, test.outputs),
        )
