"""What each leaf of a model is for, which decides when it may train."""

import enum
from typing import Any

from planner.lora.weight import factor_flags
from planner.trees import leaf_paths, with_ancestors

# Collections of Flax Linen. Beside `params`, one of them marks a dict as a model's variables.
_COLLECTIONS = {"batch_stats", "cache", "intermediates", "quant_stats"}


class Role(enum.Enum):
    TRAINABLE = enum.auto()  # a parameter that trains by default
    FROZEN = enum.auto()  # a parameter that trains if it is selected
    BUFFER = enum.auto()  # no parameter: it trains only if its own path selects it
    STATISTIC = enum.auto()  # it never trains

    @property
    def is_parameter(self) -> bool:
        return self in (Role.TRAINABLE, Role.FROZEN)


def roles_in(tree: Any) -> list[Role]:
    """For a plain tree. All of it trains, unless it holds LoRA factors or Linen's collections."""
    paths, factors = leaf_paths(tree), factor_flags(tree)
    nodes = {node for path in paths for node in with_ancestors(f"/{path}")}
    splits = (node.rpartition("/") for node in nodes)
    roots = {root for root, _, key in splits if key in _COLLECTIONS and f"{root}/params" in nodes}
    has_factors = any(factors)

    def role(path: str, is_factor: bool) -> Role:
        splits = (node.rpartition("/") for node in with_ancestors(f"/{path}")[1:])
        collections = {key for root, _, key in splits if root in roots} - {"params"}
        if "batch_stats" in collections:
            return Role.STATISTIC
        return Role.FROZEN if collections or has_factors > is_factor else Role.TRAINABLE

    return list(map(role, paths, factors))
