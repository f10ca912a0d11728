"""Sets of positions on an axis, and boxes made of one such set for each axis."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ir.graph import Shape


@dataclass(frozen=True, slots=True)
class Window:
    """Sorted, separate, half-open runs."""

    runs: tuple[tuple[int, int], ...] = ()

    @staticmethod
    def span(start: int, stop: int) -> "Window":
        return Window(((int(start), int(stop)),) if start < stop else ())

    @staticmethod
    def merge(runs: Iterable[tuple[int, int]]) -> "Window":
        merged: list[tuple[int, int]] = []
        for start, stop in sorted(runs):
            if merged and start <= merged[-1][1]:
                merged[-1] = merged[-1][0], max(merged[-1][1], stop)
            else:
                merged.append((start, stop))
        return Window(tuple(merged))

    @staticmethod
    def of(positions: Iterable[int]) -> "Window":
        return Window.merge((int(position), int(position) + 1) for position in positions)

    def __len__(self) -> int:
        if len(self.runs) == 1:
            return self.runs[0][1] - self.runs[0][0]
        return sum(stop - start for start, stop in self.runs)

    def __or__(self, other: "Window") -> "Window":
        return self if self == other else Window.merge(self.runs + other.runs)

    def __and__(self, other: "Window") -> "Window":
        if self == other:
            return self
        common = []
        mine = theirs = 0
        while mine < len(self.runs) and theirs < len(other.runs):
            (a, b), (c, d) = self.runs[mine], other.runs[theirs]
            if max(a, c) < min(b, d):
                common.append((max(a, c), min(b, d)))
            mine, theirs = (mine + 1, theirs) if b < d else (mine, theirs + 1)
        return Window(tuple(common))

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def stop(self) -> int:
        return self.runs[-1][1]

    def hull(self) -> "Window":
        return Window.span(self.start, self.stop) if len(self.runs) > 1 else self

    def positions(self) -> Sequence[int]:
        if len(self.runs) == 1:
            return range(*self.runs[0])
        return [position for run in self.runs for position in range(*run)]

    def shifted(self, offset: int) -> "Window":
        return Window(tuple((start + int(offset), stop + int(offset)) for start, stop in self.runs))

    def scaled(self, old_size: int, new_size: int) -> "Window":
        """The same share of an axis of another size, rounded outward."""
        if old_size == new_size:
            return self
        return Window.merge(
            (start * new_size // old_size, -(-stop * new_size // old_size))
            for start, stop in self.runs
        )

    def within(self, outer: "Window") -> "Window":
        """Where these positions lie once those outside `outer` are dropped."""
        if len(outer.runs) == 1:
            return self.shifted(-outer.start)
        rank = {position: k for k, position in enumerate(outer.positions())}
        return Window.of(rank[position] for position in self.positions())


Box = tuple[Window, ...]


@functools.lru_cache(maxsize=4096)
def whole(shape: Shape) -> Box:
    return tuple(Window.span(0, size) for size in shape)


def box_shape(box: Box) -> Shape:
    return tuple(map(len, box))


def shifted(box: Box, offsets: Iterable[int]) -> Box:
    return tuple(window.shifted(offset) for window, offset in zip(box, offsets, strict=True))


def overlap(first: Box | None, second: Box | None) -> Box | None:
    """None stands for the empty box."""
    if first is None or second is None:
        return None
    if first is second:
        return first
    box = tuple(a & b for a, b in zip(first, second, strict=True))
    return box if all(window.runs for window in box) else None


def cover(first: Box | None, second: Box | None) -> Box | None:
    """A box that holds both."""
    if first is None or second is None or first is second:
        return second if first is None else first
    return tuple(a | b for a, b in zip(first, second, strict=True))
