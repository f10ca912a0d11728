"""What can be computed at planning: uniform fills, and arrays of indices and masks."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from ir import primitives
from ir.graph import Const, Graph, Op, Value

_LARGEST_KNOWN = 1 << 26  # distinct elements; enough for the causal mask of 8,192 tokens
_KEEPS_FILL = (primitives.VIEWS | {"pvary", "slice", "transpose"}) - {"iota"}


def constant_array(value: Value) -> NDArray[Any] | None:
    """The contents of a constant, unless it is a caller's tracer, a key or a reference."""
    is_array = isinstance(value.aval, jax.core.ShapedArray) and isinstance(value.dtype, np.dtype)
    if not is_array or not isinstance(value, Const) or isinstance(value.data, jax.core.Tracer):
        return None
    return np.asarray(value.data, value.dtype)


def uniform_value(value: Value, producer: Mapping[Value, Op]) -> Any:
    """The number that fills a value, or None if it is not known to be uniform."""
    dtypes = []
    while (op := producer.get(value)) is not None:
        if op.name == "convert_element_type":
            dtypes.append(value.dtype)
        elif op.name not in _KEEPS_FILL:
            return None
        value = op.inputs[0]
    array = constant_array(value) if value.size == 1 else None
    if array is None or (dtypes and np.iscomplexobj(array)):
        return None
    with np.errstate(all="ignore"):
        return functools.reduce(np.ndarray.astype, reversed(dtypes), array).item()


def uniform_values(graph: Graph) -> Callable[[Value], Any]:
    return functools.partial(uniform_value, producer=graph.producers())


def compact(array: NDArray[Any]) -> NDArray[Any]:
    """A broadcast array with its repeated axes cut to size 1."""
    return np.asarray(array[tuple(slice(None if step else 1) for step in array.strides)])


def known_array(value: Value, producer: Mapping[Value, Op]) -> NDArray[Any] | None:
    """The contents of a value that depends on no input, if NumPy surely gives what XLA would."""
    known: dict[Value, NDArray[Any]] = {}
    pending = [value]
    while pending:
        current = pending[-1]
        op = producer.get(current)
        if op is not None and op.name not in _NUMPY_RULES:
            return None
        if op is not None and (missing := [v for v in op.inputs if v not in known]):
            pending += missing
            continue
        array = _evaluate(op, [known[v] for v in op.inputs]) if op else constant_array(current)
        if array is None:
            return None
        known[pending.pop()] = np.broadcast_to(array, current.shape)
    return known[value]


def _evaluate(op: Op, arrays: list[NDArray[Any]]) -> NDArray[Any] | None:
    (result,), size = op.outputs, op.outputs[0].size
    if op.name in primitives.ELEMENTWISE or op.name == "broadcast_in_dim":
        arrays = list(map(compact, arrays))
        size = math.prod(np.broadcast_shapes(*(array.shape for array in arrays)))
    elif op.name == "iota":
        size = result.shape[op.params["dimension"]]
    if size > _LARGEST_KNOWN or (op.name == "reshape" and op.params["dimensions"] is not None):
        return None
    rule = _NUMPY_RULES[op.name]
    with np.errstate(all="ignore"):
        if any(map(np.iscomplexobj, arrays)):
            return None
        array = np.asarray(rule(op, *arrays)).astype(result.dtype, copy=False)
        rounds = op.name in _ARITHMETIC or op.name in ("convert_element_type", "iota")
        if rounds and result.dtype != bool and any(v.is_inexact for v in (*op.inputs, result)):
            # XLA may round, fuse and saturate otherwise, so only exact results count.
            exact = rule(op, *(each.astype(np.longdouble) for each in arrays))
            return array if (array.astype(np.longdouble) == exact).all() else None
    return array


def spread_axes(op: Op, array: NDArray[Any]) -> NDArray[Any]:
    """The operand of a `broadcast_in_dim`, with its axes where the result has them."""
    shape = [1] * len(op.outputs[0].shape)
    for axis, size in zip(op.params["broadcast_dimensions"], array.shape, strict=True):
        shape[axis] = size
    order = np.argsort(op.params["broadcast_dimensions"]).tolist()
    return array.transpose(order).reshape(shape)


def _iota(op: Op) -> NDArray[Any]:
    return np.indices(op.outputs[0].shape, sparse=True)[int(op.params["dimension"])]


def _slice(op: Op, array: NDArray[Any]) -> NDArray[Any]:
    strides = op.params["strides"] or [1] * array.ndim
    return array[tuple(map(slice, op.params["start_indices"], op.params["limit_indices"], strides))]


def _ufunc(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *arrays: function(*arrays)


_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative}
_LOGIC = {
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "min": np.minimum, "max": np.maximum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
}
_NUMPY_RULES: dict[str, Callable[..., Any]] = {
    **{name: _ufunc(function) for name, function in {**_ARITHMETIC, **_LOGIC}.items()},
    **dict.fromkeys(primitives.IDENTITIES, lambda _, array: array),
    "broadcast_in_dim": spread_axes,
    "concatenate": lambda op, *arrays: np.concatenate(arrays, op.params["dimension"]),
    "convert_element_type": lambda _, array: array,
    "iota": _iota,
    "reshape": lambda op, array: array.reshape(op.outputs[0].shape),
    "select_n": lambda _, which, *cases: np.choose(which.astype(np.intp), cases, mode="clip"),
    "slice": _slice,
    "squeeze": lambda op, array: array.reshape(op.outputs[0].shape),
    "transpose": lambda op, array: array.transpose(op.params["permutation"]),
}
