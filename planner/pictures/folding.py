"""Folds a long sequence of layers into a few boxes, each of which can be folded in turn."""

import itertools
import math
import re
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from planner.report.numbering import find_blocks, without_numbers
from planner.trees import with_ancestors

# The layers at one place in each repeat of a block. The first stands for them all.
Twins = tuple[str, ...]

_MOST_UNFOLDED = 12
_MOST_BOXES = 32
_LONGEST_PERIOD = 64


class Box(NamedTuple):
    label: str
    places: tuple[Twins, ...]  # of one repeat
    repeats: int = 1

    @property
    def layers(self) -> list[str]:
        return [name for twins in self.places for name in twins]


def fold(places: Sequence[Twins], kind: Callable[[str], Hashable]) -> list[Box]:
    """Only layers of one `kind` become twins.

    A box is a stretch of `places`, so if those are in the order of a DAG, the boxes form one too.
    """
    boxes = [Box(twins[0], (twins,)) for twins in places]
    if len(boxes) <= _MOST_UNFOLDED:
        return boxes
    boxes = _fold_repeats(_group_blocks(places), kind)
    if len(boxes) > _MOST_UNFOLDED:
        boxes = _join_alike(boxes, places, kind)
    if len(boxes) <= _MOST_BOXES:
        return boxes
    size = math.ceil(len(boxes) / _MOST_UNFOLDED)
    return [_stretch(boxes[start : start + size], places) for start in range(0, len(boxes), size)]


def shared_folder(names: Sequence[str]) -> str:
    """The longest start that all the names have, up to a slash."""
    folders = (f"{parent}/" for parent in reversed(with_ancestors(names[0])))
    return next((each for each in folders if all(name.startswith(each) for name in names)), "")


def _join_alike(
    boxes: list[Box], places: Sequence[Twins], kind: Callable[[str], Hashable]
) -> list[Box]:
    """Joins neighbours whose layers are all of one kind, such as a whole frozen trunk."""
    joined = []
    for kinds, group in itertools.groupby(boxes, lambda box: set(map(kind, box.layers))):
        run = list(group)
        joined += [_stretch(run, places)] if len(kinds) == 1 and len(run) > 2 else run
    return joined if len(joined) > 1 else boxes


def _group_blocks(places: Sequence[Twins]) -> list[Box]:
    blocks = find_blocks(twins[0] for twins in places)
    keys = [blocks.get(twins[0]) for twins in places]
    numbered = [position for position, key in enumerate(keys) if key]
    for first, last in itertools.pairwise(numbered):  # A block may hold layers with no number.
        if keys[first] == keys[last]:
            keys[first:last] = [keys[first]] * (last - first)
    boxes = []
    for key, pairs in itertools.groupby(zip(keys, places, strict=True), lambda pair: pair[0]):
        group = tuple(twins for _, twins in pairs)
        if key and len(group) > 1:
            boxes.append(Box(str(key), group))
        else:
            boxes += [Box(twins[0], (twins,)) for twins in group]
    return boxes


def _fold_repeats(boxes: Sequence[Box], kind: Callable[[str], Hashable]) -> list[Box]:
    codes: dict[Hashable, int] = {}
    patterns = (tuple((without_numbers(t[0]), kind(t[0])) for t in box.places) for box in boxes)
    sequence = [codes.setdefault(pattern, len(codes)) for pattern in patterns]
    folded, start = [], 0
    while start < len(boxes):
        period, count = _longest_repeat(sequence, start)
        stop = start + period * count
        repeats = [boxes[first : first + period] for first in range(start, stop, period)]
        rows = ([twins for box in repeat for twins in box.places] for repeat in repeats)
        places = tuple(tuple(itertools.chain(*column)) for column in zip(*rows, strict=True))
        pairs = zip(repeats[0], repeats[-1], strict=True)
        named = max(pairs, key=lambda pair: (len(pair[0].places), "#" not in pair[0].label))
        label = _span(named[0].label, named[1].label)
        folded.append(Box(label + ", \N{HORIZONTAL ELLIPSIS}" * (period > 1), places, count))
        start = stop
    return folded


def _longest_repeat(sequence: Sequence[int], start: int) -> tuple[int, int]:
    """The period and the count of the run that reaches furthest from `start`."""
    best = 1, 1
    for period in range(1, min(_LONGEST_PERIOD, (len(sequence) - start) // 2) + 1):
        stop = start + period
        while stop < len(sequence) and sequence[stop] == sequence[stop - period]:
            stop += 1
        count = (stop - start) // period
        if count > 1 and period * count > math.prod(best):
            best = period, count
    return best


def _span(first: str, last: str) -> str:
    """`blocks/2` and `blocks/29` give one name, with a range in place of the number."""
    if without_numbers(first) != without_numbers(last):
        return first
    pieces, others = (re.split(r"(\d+)", name) for name in (first, last))
    for position, (piece, other) in enumerate(zip(pieces, others, strict=False)):
        if piece != other and piece.isdigit():
            pieces[position] += f"\N{EN DASH}{other}"
            break
    return "".join(pieces)


def _stretch(boxes: Sequence[Box], places: Sequence[Twins]) -> Box:
    """Boxes that have nothing in common but that they follow each other."""
    if len(boxes) == 1:
        return boxes[0]
    names = {name for box in boxes for name in box.layers}
    first, last = boxes[0].label, boxes[-1].label
    label = f"{first} \N{HORIZONTAL ELLIPSIS} {last.removeprefix(shared_folder([first, last]))}"
    return Box(label, tuple(twins for twins in places if twins[0] in names))
