"""The machine that a plan is for, and the rates that the cost model assumes of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

MIB = 1 << 20


@dataclass(frozen=True)
class Target:
    """The rates were fitted on a CPU. Only their ratios matter."""

    platform: str = "cpu"
    is_one_device: bool = True
    has_budget: bool = False
    flops_per_second: float = 450e9
    cache_bytes: int = 8 * MIB  # the rest of a larger array goes to and from main memory
    cache_bytes_per_second: float = 160e9
    memory_bytes_per_second: float = 50e9
    weight_bytes_per_second: float = 22e9  # fetched from main memory and packed for a product
    kernel_seconds: float = 6e-6
    smallest_pinned_bytes: int = 32 << 10
    smallest_delayed_bytes: int = 512 << 10
    long_sequence: int = 1024  # from here on, attention is much of the work
    # The allocator maps a workspace past this size afresh for every call, page by page.
    reused_workspace_bytes: int = 32 * MIB
    mapping_bytes_per_second: float = 2.5e9
    # Halving the working memory is worth about 6% of the time, down to `free_bytes`.
    memory_exponent: float = 0.08
    free_bytes: int = 8 * MIB
    # A result is computed again if that takes less than a second for this many bytes not kept.
    bytes_worth_a_second: float = 4e9

    @property
    def can_tile(self) -> bool:
        """A loop over a sharded axis gathers it, and cache-sized tiles would starve a GPU."""
        return self.is_one_device and (self.platform == "cpu" or self.has_budget)

    def score(self, seconds: float, peak_bytes: int) -> float:
        """Lower is better."""
        return float(seconds * max(peak_bytes, self.free_bytes, 1) ** self.memory_exponent)


def target_for(leaves: Sequence[Any]) -> Target:
    """The target that a call with these arrays, tracers or shapes will run on."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        # A caller's `jit` hides where its arrays lie.
        return Target(jax.default_backend(), is_one_device=jax.device_count() == 1)
    shardings = [s for leaf in leaves if (s := getattr(leaf, "sharding", None)) is not None]
    placed = [
        s for s in shardings if not isinstance(getattr(s, "mesh", 0), jax.sharding.AbstractMesh)
    ]
    platforms = {device.platform for sharding in placed for device in sharding.device_set}
    is_one_device = all(sharding.num_devices <= 1 for sharding in shardings)
    return Target(platforms.pop() if len(platforms) == 1 else jax.default_backend(), is_one_device)
