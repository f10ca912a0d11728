"""Keeps the frozen prefix of each example that `fit` trains on, for as long as it holds."""

import hashlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from planner.errors import PlanError
from planner.files.tensors import bytes_of, on_host
from planner.report.table import format_bytes
from planner.sizes import parse_budget
from planner.staging.store import Store
from planner.training.batches import Batch, Batches, Examples
from planner.training.objective import Features, Halves
from planner.training.progress import progress_bar

# A cache this small is made even for one epoch, in case more calls follow.
_NEGLIGIBLE_BYTES = 32 << 20


@dataclass(frozen=True)
class _Held:
    halves: Halves
    digest: bytes  # of all the data and the state that was read, which may change between calls
    store: Store
    count: int
    limit: int | None


def parse_limit(cache_memory: Any) -> int | None:
    try:
        return parse_budget(cache_memory)
    except PlanError as error:
        raise PlanError(str(error).replace("memory_budget", "cache_memory")) from None


class Cache:
    def __init__(self) -> None:
        self._held: _Held | None = None
        self._note = "Nothing is cached: only fit caches, and only on arrays."
        self._latest_source = ""

    def describe(self) -> str:
        if (held := self._held) is None:
            return self._note
        staged, filled = held.halves.staged, held.store.filled
        place = "a memory-mapped temporary file" if held.store.is_on_disk else "memory"
        limit = "unlimited" if held.limit is None else format_bytes(held.limit)
        sizes = ", ".join(map(str, sorted(staged.unstaged_sizes)))
        return (
            f"{staged} {filled:,} examples take {format_bytes(filled * staged.bytes_per_example)} "
            f"in {place} (cache_memory is {limit})."
        ) + bool(sizes) * f" Batches of {sizes} run whole: their prefix is not provably the same."

    def drop(self, reason: str) -> None:
        self._held, self._note = None, f"Nothing is cached: {reason}."

    def invalidate(self) -> None:
        if self._held is not None:
            self.drop("the cache was dropped when the selection or the weights changed")

    def prepare(
        self,
        source: Examples | Batches,
        halves_for: Callable[[Batch], Halves],
        state: Any,
        epochs: int,
        limit: int | None,
    ) -> None:
        """Keeps the cache if it is that of this data, and else starts another if one would pay."""
        is_repeated = epochs > 1 or source.identity == self._latest_source
        self._latest_source = source.identity
        if not isinstance(source, Examples):
            return self.drop("the examples in an iterable of batches have no identity")
        try:
            halves = halves_for(source.take(slice(source.batch_size)))
        except PlanError as error:  # The first step will raise it, in its own words.
            return self.drop(str(error).removesuffix("."))
        staged = halves.staged
        if not staged.features:
            return self.drop(staged.reason)
        staged.read_state(state)
        nbytes = source.count * staged.bytes_per_example
        if not is_repeated and nbytes > _NEGLIGIBLE_BYTES:
            return self.drop("one epoch reads each example only once")
        digest, on_disk = (
            _digest(source, staged.steady),
            limit is not None and nbytes > limit,
        )
        held = self._held
        if held and (held.halves, held.digest, held.store.is_on_disk) == (halves, digest, on_disk):
            self._held = replace(held, limit=limit)
            return None
        self._held = held = None  # The old one's room is needed.
        try:
            store = Store(staged.features, source.count, on_disk)
        except (OSError, MemoryError) as error:
            return self._give_up(nbytes, error)
        self._held = _Held(halves, digest, store, source.count, limit)
        return None

    def fill(self, source: Examples | Batches, params: Any, progress: bool | None) -> None:
        """Examples are grouped in their given order, so that no seed or restart changes a bit."""
        held = self._held
        if held is None or not isinstance(source, Examples) or held.store.filled == held.count:
            return
        staged, store = held.halves.staged, held.store
        with progress_bar(held.count, store.filled, progress, "caching", "example") as bar:
            for start in range(store.filled, held.count, staged.batch_size):
                batch = source.take(slice(start, start + staged.batch_size))
                features = staged.prefix(params, *batch)
                try:
                    store.append(features)
                except OSError as error:
                    return self._give_up(held.count * staged.bytes_per_example, error)
                bar.update(store.filled - start)

    def batches(self, source: Examples | Batches, epoch: int, first: int) -> Iterator[Batch]:
        """The source's batches, each led by its `Features` if they are held."""
        if not isinstance(source, Examples):
            yield from source.batches(epoch, first)
            return
        for rows in source.shuffled(epoch, first):
            batch = source.take(rows)
            if held := self._held:
                is_short = len(rows) < min(source.batch_size, source.count)
                rest = held.halves.short_rest if is_short else held.halves.rest
                batch = (Features(held.store.take(rows), rest), *batch)
            yield batch

    def _give_up(self, nbytes: int, error: Exception) -> None:
        folder = tempfile.tempdir or "the temporary folder"
        self.drop(
            f"its {format_bytes(nbytes)} fit neither in cache_memory nor in {folder} ({error}). "
            "Raise cache_memory, or set TMPDIR to a disk with room"
        )


def _digest(source: Examples, steady: Sequence[Any]) -> bytes:
    digest = hashlib.sha256()
    for array in steady:
        digest.update(bytes_of(on_host(array)))
    for start in range(0, source.count, source.batch_size):
        for array in source.arrays:
            digest.update(bytes_of(on_host(array[start : start + source.batch_size])))
    return digest.digest()
