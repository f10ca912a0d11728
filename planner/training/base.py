"""The parameters that a trainer started from, as far as training has left them alone."""

import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from planner.files.tensors import bytes_of, on_host
from planner.parts import part_of
from planner.sharding.hosts import to_host
from planner.training.regions import Parts, Region, overlay
from planner.training.snapshot import Snapshot

Layers = list[tuple[Region, Any]]


class Base:
    def __init__(self, paths: Sequence[str], given: Sequence[Any], leaves: Sequence[Any]) -> None:
        self.paths = paths
        # JAX narrows NumPy's and Python's 64-bit numbers, which must come back as they were.
        self._wide = {
            k: np.array(original) if isinstance(original, np.ndarray) else original
            for k, (original, leaf) in enumerate(zip(given, leaves, strict=True))
            if not isinstance(original, jax.Array) and np.asarray(original).dtype != leaf.dtype
        }
        self._fingerprints: dict[int, str] = {}
        # Once there is a checkpoint to go back to, what thaws is first copied here.
        self._thawed: dict[int, Layers] | None = None

    def as_given(self, now: Snapshot) -> list[Any]:
        """The leaves in the dtypes that they came in."""
        leaves = list(now.leaves)
        for k, original in self._wide.items():
            if k not in now.optimizer.records:
                leaves[k] = original
            elif isinstance(original, np.ndarray | np.generic):
                values = to_host(leaves[k])
                leaves[k] = np.where(values == original.astype(values.dtype), original, values)
        return leaves

    def forget_fingerprints(self) -> None:
        self._fingerprints.clear()

    def keep_from_now(self) -> None:
        self._thawed = self._thawed or {}

    def remember(self, now: Snapshot, parts: Parts) -> None:
        """To be called before `parts` are updated."""
        if self._thawed is None:
            return
        for k, region in parts:
            if not now.optimizer.covers(k, region, now.leaves[k].shape):
                values = np.array(part_of(to_host(now.leaves[k]), region))
                self._thawed.setdefault(k, []).insert(0, (region, values))

    def rewound(self, k: int, now: Snapshot) -> Any:
        """The leaf without the training that began after the first checkpoint."""
        layers = (self._thawed or {}).get(k)
        return overlay(np.array(to_host(now.leaves[k])), layers) if layers else now.leaves[k]

    def fingerprint(
        self, k: int, leaf: Any, trained: Sequence[Region], now: Snapshot
    ) -> str | None:
        """A digest of the leaf outside its trained regions, unless it has trained whole."""
        if None in trained:
            return None
        if trained:
            return _digest(overlay(np.array(to_host(leaf)), [(region, 0) for region in trained]))
        if k in now.optimizer.records:
            return _digest(leaf)
        if k not in self._fingerprints:
            self._fingerprints[k] = _digest(leaf)
        return self._fingerprints[k]


def _digest(array: Any) -> str:
    return hashlib.sha256(bytes_of(on_host(array))).hexdigest()
