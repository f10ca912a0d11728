"""What can be computed at planning: uniform fills, and arrays of indices and masks."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from ir import primitives
from ir.graph import Const, Graph, Op, Value

_LARGEST_KNOWN = 1 << 22  # elements; enough for the causal mask of 2,048 tokens
_KEEPS_FILL = (primitives.VIEWS | {"slice", "transpose"}) - {"iota"}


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


def known_array(value: Value, producer: Mapping[Value, Op]) -> NDArray[Any] | None:
    """The contents of an integer or boolean value that depends on no input, or None."""
    known: dict[Value, NDArray[Any]] = {}
    pending = [value]
    while pending:
        current = pending[-1]
        op = producer.get(current)
        if current.size > _LARGEST_KNOWN:
            return None
        if op is None:
            array = constant_array(current)
            if array is None:
                return None
            known[pending.pop()] = array
        elif op.name not in _NUMPY_RULES or not _is_exact(op):
            return None
        elif missing := [operand for operand in op.inputs if operand not in known]:
            pending += missing
        else:
            with np.errstate(over="ignore"):
                result = _NUMPY_RULES[op.name](op, *(known[operand] for operand in op.inputs))
            known[pending.pop()] = np.broadcast_to(np.asarray(result, current.dtype), current.shape)
    return known[value]


def _is_exact(op: Op) -> bool:
    """Whether NumPy gives what XLA would: rounding and saturation could differ."""
    if op.name == "reshape" and op.params["dimensions"] is not None:
        return False
    if op.name == "convert_element_type":
        return bool(op.outputs[0].dtype == bool or not op.inputs[0].is_inexact)
    return op.name not in _ARITHMETIC or not op.outputs[0].is_inexact


def _broadcast(op: Op, array: NDArray[Any]) -> NDArray[Any]:
    shape = [1] * len(op.outputs[0].shape)
    for axis, size in zip(op.params["broadcast_dimensions"], array.shape, strict=True):
        shape[axis] = size
    order = np.argsort(op.params["broadcast_dimensions"]).tolist()
    return array.transpose(order).reshape(shape)


def _iota(op: Op) -> NDArray[Any]:
    return np.indices(op.outputs[0].shape, sparse=True)[op.params["dimension"]]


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
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda op, *arrays: np.concatenate(arrays, op.params["dimension"]),
    "convert_element_type": lambda op, array: array.astype(op.outputs[0].dtype),
    "iota": _iota,
    "reshape": lambda op, array: array.reshape(op.outputs[0].shape),
    "select_n": lambda _, which, *cases: np.choose(which.astype(np.intp), cases, mode="clip"),
    "slice": _slice,
    "squeeze": lambda op, array: array.reshape(op.outputs[0].shape),
    "transpose": lambda op, array: array.transpose(op.params["permutation"]),
}
