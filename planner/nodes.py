"""One level of a pytree."""

from typing import Any

import jax


def children_of(node: Any) -> list[tuple[Any, Any]]:
    """The key and the subtree of each child, in JAX's order. A leaf has none."""
    keyed = jax.tree.leaves_with_path(node, is_leaf=lambda subtree: subtree is not node)
    return [(keys[0], child) for keys, child in keyed if keys]
