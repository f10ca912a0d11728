"""Pytrees and parts of leaves, as JSON."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from planner.errors import PlanError
from planner.nodes import children_of
from planner.parts import Index
from planner.trees import path_of

_SEQUENCES = {"list": list, "tuple": tuple}


def encode_tree(tree: Any) -> Any:
    """Each leaf becomes its number. A container of another class becomes a dict of its children."""
    return _encode(tree, itertools.count())


def decode_tree(encoded: Any, leaves: Sequence[Any]) -> Any:
    if not isinstance(encoded, dict):
        return None if encoded is None else leaves[encoded]
    ((kind, entries),) = encoded.items()
    if kind == "dict":
        return {_decode_key(key): decode_tree(child, leaves) for key, child in entries}
    return _SEQUENCES[kind](decode_tree(child, leaves) for child in entries)


def encode_index(index: Index | None) -> Any:
    return index and [
        {"slice": [key.start, key.stop, key.step]} if isinstance(key, slice) else key
        for key in index
    ]


def decode_index(encoded: Any) -> Index | None:
    if encoded is None:
        return None
    return Index(slice(*k["slice"]) if isinstance(k, dict) else _decode_key(k) for k in encoded)


def _encode(node: Any, numbers: Iterator[int]) -> Any:
    if node is None:
        return None
    if jax.tree_util.all_leaves([node]):
        return next(numbers)
    children = [(key, _encode(child, numbers)) for key, child in children_of(node)]
    if type(node) in _SEQUENCES.values():
        return {type(node).__name__: [child for _, child in children]}
    named = {getattr(key, "key", path_of([key])): child for key, child in children}
    order = node if type(node) is dict else named
    return {"dict": [[_encode_key(key), named[key]] for key in order]}


def _encode_key(key: Any) -> Any:
    if isinstance(key, tuple):
        return list(map(_encode_key, key))
    key = key.item() if isinstance(key, np.generic) else key
    if key is None or type(key) in (str, int, float, bool):
        return key
    raise PlanError(
        f"The dict key {key!r} is a {type(key).__name__}, which a file cannot hold without code. "
        "Use strings, numbers or tuples of them."
    )


def _decode_key(key: Any) -> Any:
    return tuple(map(_decode_key, key)) if isinstance(key, list) else key
