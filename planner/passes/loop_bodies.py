"""Lists what each tile of a loop runs: its own ops, and the cheap ones that it does again."""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from ir import primitives
from ir.axes import Link
from ir.constants import uniform_value
from ir.cuts import Linker
from ir.graph import Graph, Op, Value
from planner.passes.loops import Loop

# A smaller value that every tile reads whole is computed once, ahead of the loop.
_SMALLEST_REPEATED_BYTES = 32 << 10

Form = tuple[Value, int | None]  # a value, whole or cut along an axis


class Body(NamedTuple):
    loop: Loop
    linker: Linker
    steps: Sequence[tuple[Op, Link]]


def find_bodies(
    graph: Graph, linker: Linker, loops: Sequence[Loop], outside: Container[Value] = ()
) -> list[Body]:
    """The values in `outside` are never computed again."""
    recipes = _Recipes(graph, linker, loops, outside)
    return [Body(loop, linker, list(recipes.steps(loop))) for loop in loops]


def _activations(graph: Graph) -> set[Value]:
    """The results of costly ops, and what is computed from them without growing."""
    found: set[Value] = set()
    for op in graph.ops:
        largest = max((value.size for value in op.inputs if value in found), default=0)
        is_costly = op.name not in primitives.CHEAP
        found.update(value for value in op.outputs if is_costly or value.size <= largest)
    return found


class _Recipes:
    def __init__(
        self, graph: Graph, linker: Linker, loops: Sequence[Loop], outside: Container[Value]
    ) -> None:
        self._linker, self._outside = linker, outside
        self._looped = {op for loop in loops for op in loop.links}
        self._activations = _activations(graph)

    def steps(self, loop: Loop) -> Iterator[tuple[Op, Link]]:
        settled: set[Form] = set()
        for own, own_link in loop.links.items():
            seeded = {operand for _, operand in own_link.seeds}
            operands = enumerate(zip(own.inputs, own_link.inputs, strict=True))
            pending = [form for k, form in operands if k not in seeded][::-1]
            while pending:
                form = pending[-1]
                if form in settled or (recipe := self._recipe(*form, loop.cut.extent)) is None:
                    settled.add(pending.pop())
                    continue
                op, link = recipe
                forms = zip(op.inputs, link.inputs, strict=True)
                if missing := [operand for operand in forms if operand not in settled]:
                    pending += missing
                else:
                    yield recipe
                    settled.update(zip(op.outputs, link.outputs, strict=True))
            yield own, own_link

    def _recipe(self, value: Value, axis: int | None, extent: int) -> tuple[Op, Link] | None:
        op = self._linker.producer.get(value)
        if op is None or op in self._looped or op.name not in primitives.CHEAP:
            return None
        if value in self._outside:
            return None
        # Following both sides of a residual sum would keep every earlier layer's result alive.
        if sum(v in self._activations and v.nbytes >= value.nbytes for v in set(op.inputs)) > 1:
            return None
        if axis is not None:
            link = self._linker.link_at(op, value, axis)
            return (op, link) if link and link.extent % extent == 0 else None
        # Converted or reordered weights would otherwise all be alive for the whole loop.
        is_large = value.nbytes >= _SMALLEST_REPEATED_BYTES and op.name not in primitives.REDUCTIONS
        is_uniform = uniform_value(value, self._linker.producer) is not None  # and stays known
        if is_large or is_uniform or op.name in primitives.VIEWS:
            return op, Link((None,) * len(op.inputs), (None,) * len(op.outputs), 0)
        return None
