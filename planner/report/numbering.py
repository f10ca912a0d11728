"""Finds the blocks of a model from the numbers in its names."""

import re
from collections.abc import Iterable
from typing import NamedTuple

# `name#2` is a second use of a layer, not a second block.
_NUMBER = re.compile(r"(?<![#\d])\d+")


class Block(NamedTuple):
    stem: str  # `blocks/`
    number: str  # `4`

    def __str__(self) -> str:
        return self.stem + self.number


def find_blocks(names: Iterable[str]) -> dict[str, Block]:
    """A name's block ends at its first number that another name has otherwise, unlike `gpt2`'s."""
    found = {
        name: [Block(name[: match.start()], match[0]) for match in _NUMBER.finditer(name)]
        for name in names
    }
    numbers: dict[str, set[str]] = {}
    for blocks in found.values():
        for block in blocks:
            numbers.setdefault(block.stem, set()).add(block.number)
    return {
        name: block
        for name, blocks in found.items()
        for block in reversed(blocks)
        if len(numbers[block.stem]) > 1
    }


def without_numbers(name: str) -> str:
    return re.sub(r"#?\d+", "", name)
