"""Applies an optimizer's updates to partly frozen parameters."""

from typing import Any

import jax
import jax.numpy as jnp

from planner.errors import PlanError
from planner.parts import Slice, part_of, with_part
from planner.trees import leaf_paths


def apply_updates(params: Any, updates: Any) -> Any:
    """Adds `updates`, shaped like `grads`, to `params`. A leaf with `None` is returned as it is."""
    leaves, structure = jax.tree.flatten(params)
    try:
        changes = structure.flatten_up_to(updates)
    except ValueError as error:
        raise PlanError(
            f"updates must have the tree of params, with None for frozen leaves: {str(error)[:400]}"
        ) from None
    for position, (leaf, change) in enumerate(zip(leaves, changes, strict=True)):
        if change is None:
            continue
        step, index = (change.value, change.index) if isinstance(change, Slice) else (change, None)
        current = part_of(leaf, index)
        if jnp.shape(step) != jnp.shape(current):
            raise PlanError(
                f"The update for {leaf_paths(params)[position]!r} has shape {jnp.shape(step)}, "
                f"but what it updates has shape {jnp.shape(current)}."
            )
        updated = jnp.add(current, step).astype(jnp.result_type(leaf))
        leaves[position] = with_part(leaf, index, updated)
    return structure.unflatten(leaves)
