"""The machine that a plan is for, and the rates that the cost model assumes of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from planner.sharding.placement import Placement, placement_of

MIB = 1 << 20


@dataclass(frozen=True)
class Target:
    """The defaults are a CPU's; `GPU` has a GPU's. Only the rates' ratios matter."""

    platform: str = "cpu"
    is_one_device: bool = True
    placement: Placement | None = None  # of the call's arrays, if they lie on a mesh
    has_budget: bool = False
    flops_per_second: float = 450e9
    cache_bytes: int = 8 * MIB  # the rest of a larger array goes to and from main memory
    cache_bytes_per_second: float = 160e9
    memory_bytes_per_second: float = 50e9
    weight_bytes_per_second: float = 22e9  # fetched from main memory and packed for a product
    kernel_seconds: float = 6e-6
    # With matrix units, `flops_per_second` is for 16-bit operands, and loads overlap arithmetic.
    has_matrix_units: bool = False
    round_trip_seconds: float = 0.0  # to ask the host whether a loop goes on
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
    # What each loop that skips unlabelled rows may cost a step in which all rows have labels.
    most_head_slowdown: float = 1.04

    @property
    def can_tile(self) -> bool:
        """A loop over a sharded axis gathers it, and a guessed rate could choose a slow tile."""
        return self.is_one_device and (self.platform in _TARGETS or self.has_budget)

    @property
    def trades_time(self) -> bool:
        """Whether a plan may add work to save memory. Rates that were never fitted could err."""
        return self.platform == "cpu" or self.has_budget

    def score(self, seconds: float, peak_bytes: int) -> float:
        """Lower is better."""
        return float(seconds * max(peak_bytes, self.free_bytes, 1) ** self.memory_exponent)


# About two thirds to four fifths of an H100's peak rates. Smaller cards need no larger tiles.
GPU = Target(
    platform="gpu",
    flops_per_second=650e12,
    cache_bytes_per_second=2.6e12,  # No tile counts on the cache.
    memory_bytes_per_second=2.6e12,
    weight_bytes_per_second=2.6e12,
    kernel_seconds=4e-6,
    has_matrix_units=True,
    round_trip_seconds=50e-6,
    mapping_bytes_per_second=math.inf,
    memory_exponent=0.0,  # Only a budget trades time for memory.
    free_bytes=256 * MIB,
    bytes_worth_a_second=1e12,
    most_head_slowdown=1.015,
)
_TARGETS = {"cpu": Target(), "gpu": GPU}


def platform_target(platform: str) -> Target:
    """Any other accelerator is taken to have a GPU's rates."""
    return _TARGETS.get(platform) or replace(GPU, platform=platform)


def target_for(leaves: Sequence[Any]) -> Target:
    """The target that a call with these arrays, tracers or shapes will run on."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        # A caller's `jit` hides where its arrays lie.
        target = platform_target(jax.default_backend())
        return replace(
            target, is_one_device=jax.device_count() == 1, placement=placement_of(leaves)
        )
    shardings = [s for leaf in leaves if (s := getattr(leaf, "sharding", None)) is not None]
    placed = [
        s for s in shardings if not isinstance(getattr(s, "mesh", 0), jax.sharding.AbstractMesh)
    ]
    platforms = {device.platform for sharding in placed for device in sharding.device_set}
    is_one_device = all(sharding.num_devices <= 1 for sharding in shardings)
    target = platform_target(platforms.pop() if len(platforms) == 1 else jax.default_backend())
    return replace(target, is_one_device=is_one_device, placement=placement_of(leaves))
