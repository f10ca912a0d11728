"""What a compiled program sends between devices, read from its text."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

_HEADING = re.compile(r"(ENTRY )?%([\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%[\w.\-]+ = (.*?) ([a-z][a-z\-]*)\((.*)")
_ARRAY = re.compile(r"\b([a-z]+(\d*)\w*)\[([\d,]*)\]")
_CALLEES = re.compile(r"(?:body|condition|calls|to_apply|_computation|_computations)=(\{.*?\}|\S+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_KINDS = (
    *("all-gather", "all-reduce", "all-to-all"),
    *("collective-broadcast", "collective-permute", "reduce-scatter"),
)


@dataclass(frozen=True)
class Collective:
    """One exchange among `devices` devices, made `times` times a step.

    `shapes` are those of its results on one device. A loop whose length is not known counts once.
    """

    kind: str
    shapes: tuple[tuple[int, ...], ...]
    nbytes: int
    devices: int
    times: int

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def bytes_sent(self) -> int:
        """By each device in one step, if the devices pass the data round a ring."""
        others = self.devices - 1
        share = {
            "all-gather": others / self.devices,
            "all-reduce": 2 * others / self.devices,
            "all-to-all": others / self.devices,
            "reduce-scatter": others,
        }
        return round(self.times * self.nbytes * share.get(self.kind, 1))


def collectives(compiled: Any) -> list[Collective]:
    """Those of a `jax.stages.Compiled`."""
    text = compiled.as_text()
    partitions = re.search(r"num_partitions=(\d+)", text)
    return parse_collectives(text, int(partitions[1])) if partitions else []


def parse_collectives(text: str, device_count: int) -> list[Collective]:
    found = []
    times: Counter[str] = Counter()
    # XLA prints a computation before those that call it.
    for name, is_entry, lines in reversed(_computations(text)):
        times[name] += is_entry
        for result, opcode, rest in reversed(lines):
            trips = _TRIPS.search(rest) if opcode == "while" else None
            for callee in re.findall(r"%([\w.\-]+)", " ".join(_CALLEES.findall(rest))):
                times[callee] += times[name] * (int(trips[1]) if trips else 1)
            if (kind := opcode.removesuffix("-start")) in _KINDS:
                arrays = _results(result, opcode)
                nbytes = sum(math.prod(shape) * bits for shape, bits in arrays) // 8
                shapes = tuple(shape for shape, _ in arrays)
                devices = _group_size(rest) or device_count
                found.append(Collective(kind, shapes, nbytes, devices, times[name]))
    return found[::-1]


def _computations(text: str) -> list[tuple[str, bool, list[tuple[str, ...]]]]:
    """Each one's name, whether it is the entry, and its instructions' types, opcodes and rest."""
    found: list[tuple[str, bool, list[tuple[str, ...]]]] = []
    for line in text.splitlines():
        if heading := _HEADING.match(line):
            found.append((heading[2], bool(heading[1]), []))
        elif instruction := _INSTRUCTION.match(line):
            found[-1][2].append(instruction.groups())
    return found


def _results(result: str, opcode: str) -> list[tuple[tuple[int, ...], int]]:
    """The shape of each array, and the bits of an element."""
    arrays = [
        (tuple(map(int, filter(None, sizes.split(",")))), int(bits or 8))
        for _, bits, sizes in _ARRAY.findall(result)
    ]
    # The start of an asynchronous exchange lists its operands, then its results.
    if opcode == "collective-permute-start":
        return arrays[1:2]
    return arrays[len(arrays) // 2 :] if opcode == "all-gather-start" else arrays


def _group_size(attributes: str) -> int | None:
    """XLA writes groups as lists, as a grid with one group a row, or as axes of a mesh."""
    groups = attributes.partition("replica_groups=")[2]
    if listed := re.match(r"\{\{([\d,]+)\}", groups):
        return listed[1].count(",") + 1
    if grid := re.match(r"\[\d+,(\d+)\]", groups):
        return int(grid[1])
    if mesh := re.match(r"mesh\[(.*?)\].*?\{(.*?)\}", groups):
        sizes = dict(re.findall(r"'(.*?)'=(\d+)", mesh[1]))
        axes = re.findall(r"'(.*?)'(?::\(\d+\)(\d+))?", mesh[2])
        return math.prod(int(part or sizes[name]) for name, part in axes)
    return None
