"""Divides cut ops into loops, such that no tile needs what another tile computes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ir import primitives
from ir.axes import SUM, Link
from ir.cuts import Cut, partial_sum_link
from ir.graph import Graph, Op, Phase, Value
from planner.passes.lower.convolutions import runs_well_in_loop
from planner.target import Target


@dataclass(eq=False)
class Loop:
    cut: Cut
    links: dict[Op, Link] = field(default_factory=dict)  # its ops, in order
    results: dict[Value, int | None] = field(default_factory=dict)  # read outside, with their axes

    @property
    def saved_bytes(self) -> int:
        """The values that now exist one tile at a time, less those that must be stored whole."""
        return sum(
            -value.nbytes if value in self.results else value.nbytes
            for op, link in self.links.items()
            for value, axis in zip(op.outputs, link.outputs, strict=True)
            if axis not in (None, SUM)
        )


def cut_rule(target: Target) -> Callable[[Op, Link], bool]:
    """Only on the CPU do some convolutions slow down in a loop."""
    return may_cut if target.platform == "cpu" else _cuts_exactly


def may_cut(op: Op, link: Link) -> bool:
    return runs_well_in_loop(op) and _cuts_exactly(op, link)


def _cuts_exactly(op: Op, link: Link) -> bool:
    if not all(isinstance(value.dtype, np.dtype) for value in op.outputs):
        return False  # A loop has no zero to start an array of keys from.
    if link.outputs[0] != SUM:
        return True
    is_forward_product = op.name in primitives.PRODUCTS and op.origin.phase is not Phase.BACKWARD
    rounds = any(value.is_low_precision for value in (*op.inputs, *op.outputs))
    return op.outputs[0].dtype != bool and not (is_forward_product and rounds)


def tile_sizes(extent: int) -> list[int]:
    """One size for each doubling; a divisor if there is one, as a remainder is compiled apart."""
    sizes = []
    size = 1
    while 2 * size <= extent:
        nearby = range(size, min(2 * size, extent // 2 + 1))
        sizes.append(next((blocks for blocks in nearby if extent % blocks == 0), size))
        size *= 2
    return sizes[-7:]


def form_loops(graph: Graph, cuts: Sequence[Cut]) -> list[Loop]:
    """Cheap ops that read nothing from a loop stay outside; a loop copies those that it needs."""
    cut_of = {op: cut for cut in cuts for op in cut.links}
    links, levels = _earliest_levels(graph, cut_of)
    producer, consumers, outputs = graph.producers(), graph.consumers(), set(graph.outputs)

    def streams(op: Op, reader: Op) -> bool:
        """Whether `reader` can take `op`'s results tile by tile."""
        if reader not in links or cut_of[reader] is not cut_of[op]:
            return False
        given = dict(zip(op.outputs, links[op].outputs, strict=True))
        wanted = zip(reader.inputs, links[reader].inputs, strict=True)
        return all(given[value] == axis for value, axis in wanted if producer.get(value) is op)

    # An op that only a later loop reads moves there, so that its result is not stored whole.
    for op in reversed(links):
        readers = [reader for value in op.outputs for reader in consumers.get(value, ())]
        if readers and outputs.isdisjoint(op.outputs) and all(streams(op, r) for r in readers):
            levels[op] = min(levels[reader] for reader in readers)

    loops: dict[tuple[int, int], Loop] = {}
    for op, link in links.items():
        key = id(cut_of[op]), levels[op]
        if key not in loops:
            loops[key] = Loop(cut_of[op])
        loops[key].links[op] = link
    for loop in loops.values():
        for op, link in loop.links.items():
            for value, axis in zip(op.outputs, link.outputs, strict=True):
                if value in outputs or any(r not in loop.links for r in consumers.get(value, ())):
                    loop.results[value] = axis
    return [loop for loop in loops.values() if loop.saved_bytes > 0]


def _earliest_levels(graph: Graph, cut_of: dict[Op, Cut]) -> tuple[dict[Op, Link], dict[Op, int]]:
    """A loop's level is past that of every loop whose whole result it reads."""
    links: dict[Op, Link] = {}
    levels: dict[Op, int] = {}
    whole_from: dict[Value, int] = {}
    tiled: dict[Value, tuple[Op, int | None]] = {}
    last_effect = 0
    for op in graph.ops:
        link = (
            cut_of[op].links[op] if op in cut_of else _merged_sums(op, tiled, links, cut_of, levels)
        )
        wanted = link.inputs if link else (None,) * len(op.inputs)
        is_streamed = [
            link is not None
            and value in tiled
            and tiled[value][1] == axis
            and cut_of[tiled[value][0]] is cut_of[op]
            for value, axis in zip(op.inputs, wanted, strict=True)
        ]
        level = max(
            (
                whole_from.get(v, 0) - streamed
                for v, streamed in zip(op.inputs, is_streamed, strict=True)
            ),
            default=0,
        )
        if op.has_effects:
            level = last_effect = max(level, last_effect)
        if link and (any(is_streamed) or op.name not in primitives.CHEAP):
            links[op], levels[op] = link, level
            tiled.update({v: (op, axis) for v, axis in zip(op.outputs, link.outputs, strict=True)})
            level += 1
        whole_from.update(dict.fromkeys(op.outputs, level))
    return links, levels


def _merged_sums(
    op: Op,
    tiled: Mapping[Value, tuple[Op, int | None]],
    links: Mapping[Op, Link],
    cut_of: dict[Op, Cut],
    levels: Mapping[Op, int],
) -> Link | None:
    """Adds a shared weight's gradients inside their loop, so that they need one accumulator."""
    if len(op.inputs) != 2 or op.origin.phase is not Phase.BACKWARD:
        return None
    if not all(value in tiled for value in op.inputs):
        return None
    (first, first_axis), (second, second_axis) = (tiled[value] for value in op.inputs)
    if cut_of[first] is not cut_of[second] or levels[first] != levels[second]:
        return None
    link = partial_sum_link(op, (first_axis, second_axis))
    if link is None or links[first].seeds or links[second].seeds:
        return None
    cut_of[op] = cut_of[first]
    return link
