"""Paths and types of the leaves of a pytree."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from ir import compat
from planner.errors import PlanError
from planner.sharding.placement import on_explicit_mesh


def path_of(keys: Any) -> str:
    return str(jax.tree_util.keystr(keys, simple=True, separator="/"))


def leaf_paths(tree: Any) -> list[str]:
    return [path_of(keys) for keys, _ in jax.tree_util.tree_leaves_with_path(tree)]


def param_paths(params: Any) -> list[str]:
    paths = leaf_paths(params)
    if repeated := [path for path, count in Counter(paths).items() if count > 1]:
        raise PlanError(
            f"Two leaves of params have the path {repeated[0]!r}, so they cannot be told apart. "
            "Rename a key, or nest it instead of writing '/' in it."
        )
    return paths


def call_names(params: Any, args: tuple[Any, ...]) -> list[str]:
    """A name for each leaf of `(params, args)`."""
    names = [f"params/{path}".removesuffix("/") for path in leaf_paths(params)]
    return names + [f"args/{path}" for path in leaf_paths(args)]


def call_types(params: Any, args: tuple[Any, ...]) -> list[Any]:
    avals = []
    for position, leaf in enumerate(jax.tree.leaves((params, args))):
        try:
            avals.append(compat.abstract_value(leaf))
        except (TypeError, OverflowError) as error:
            raise PlanError(
                f"{call_names(params, args)[position]} is a {type(leaf).__name__} that JAX cannot "
                f"take as an array ({error}). Close over it, or bind it with functools.partial."
            ) from None
    return on_explicit_mesh(avals)


def bare_shapes(tree: Any) -> Any:
    """`tree` without its data, and on no device."""
    avals = call_types(tree, ())
    shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals)
    return jax.tree.structure(tree).unflatten(shapes)


def with_ancestors(path: str) -> list[str]:
    """`a/b/c` gives `a`, `a/b` and `a/b/c`."""
    keys = path.split("/")
    return ["/".join(keys[: depth + 1]) for depth in range(len(keys))]


def merge(leaves: Sequence[Any], mask: Sequence[bool], others: Iterable[Any]) -> list[Any]:
    """`leaves`, with `others` in the masked places."""
    fresh = iter(others)
    return [next(fresh) if masked else leaf for leaf, masked in zip(leaves, mask, strict=True)]
