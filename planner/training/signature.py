"""Tells calls apart at least as finely as plans do, in about a microsecond."""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import jax

from ir import compat
from planner.switches import raw_switches

_flatten = jax.tree_util.tree_flatten
_aval = operator.attrgetter("aval")


def signature_reader() -> Callable[[tuple[Any, ...]], Hashable]:
    is_placed = jax.device_count() > 1 or jax.default_backend() != "cpu"
    array_type = type(jax.device_put(0))

    def signature(args: tuple[Any, ...]) -> Hashable:
        for arg in args:
            if is_placed or type(arg) is not array_type:
                leaves, structure = _flatten(args)
                return raw_switches(), compat.trace_settings(), structure, *map(describe, leaves)
        return raw_switches(), compat.trace_settings(), *map(_aval, args)

    def describe(leaf: Any) -> Any:
        if type(leaf) is array_type:
            return leaf.aval, is_placed and leaf.sharding
        return type(leaf), getattr(leaf, "shape", None), getattr(leaf, "dtype", None)

    return signature
