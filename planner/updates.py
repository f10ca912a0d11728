"""Applies an optimizer's updates to partly frozen parameters."""

from typing import Any

import jax
import jax.extend
import jax.numpy as jnp

from planner.adapters.finding import Adapters, holds_model
from planner.errors import PlanError
from planner.parts import Slice, parse_index, part_of, with_part
from planner.trees import leaf_paths


def apply_updates(params: Any, updates: Any) -> Any:
    """Adds `updates`, shaped like `grads`, to `params`. A leaf with `None` is returned as it is.

    A Keras model is updated in place, and returned.
    """
    if not holds_model(params):
        return _updated_tree(params, updates)
    adapter, reading = Adapters().open(params)
    tree = _updated_tree(adapter.tree(reading.arrays), adapter.to_plain(updates))
    return adapter.with_arrays(jax.tree.leaves(tree))


def _updated_tree(params: Any, updates: Any) -> Any:
    leaves, structure = jax.tree.flatten(params)
    try:
        changes = structure.flatten_up_to(updates)
    except ValueError as error:
        raise PlanError(
            f"updates must have the tree of params, with None for frozen leaves: {str(error)[:400]}"
        ) from None
    return structure.unflatten(map(_updated, leaves, changes, leaf_paths(params)))


def _updated(leaf: Any, change: Any, path: str) -> Any:
    if change is None:
        return leaf
    step, index = change, None
    if isinstance(change, Slice):  # JAX would clamp or drop a position that is out of range.
        step, index = change.value, parse_index(change.index, jnp.shape(leaf), path)
    if not jax.extend.core.valid_jaxtype(step):
        raise PlanError(
            f"The update for {path!r} is a {type(step).__name__}. Give an array, a Slice or None."
        )
    current = part_of(leaf, index)
    if jnp.shape(step) != jnp.shape(current):
        raise PlanError(
            f"The update for {path!r} has shape {jnp.shape(step)}, "
            f"but what it updates has shape {jnp.shape(current)}."
        )
    return with_part(leaf, index, jnp.add(current, step).astype(jnp.result_type(leaf)))
