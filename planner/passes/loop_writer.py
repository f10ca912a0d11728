"""Writes loops into a graph, as scans over tiles."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
from jax import lax
from jax.extend.core import primitives as jax_primitives

from ir import primitives
from ir.axes import SUM, Link
from ir.builder import Builder
from ir.constants import uniform_value
from ir.cuts import Linker
from ir.dead_code import remove_dead_code
from ir.graph import Const, Graph, Op, Value
from planner.passes.loops import Loop

# A smaller value that every tile reads whole is computed once, ahead of the loop.
_SMALLEST_REPEATED_BYTES = 32 << 10

_Form = tuple[Value, int | None]  # a value, whole or cut along an axis


def write_loops(
    graph: Graph, linker: Linker, blocks: Mapping[Loop, int], indexed: bool = False
) -> Graph:
    """Each tile of a loop has `blocks[loop]` blocks; a smaller last tile takes the remainder.

    An `indexed` loop scans over the numbers of each tile's blocks, which `compact` may reorder.
    """
    loop_of = {op: loop for loop in blocks for op in loop.links}
    activations = _activations(graph)
    builder = Builder()
    for step in _schedule(graph, linker, loop_of):
        if isinstance(step, Loop):
            sources = _Sources(linker, loop_of, activations, step.cut.extent)
            _write_loop(builder, step, blocks[step], sources, indexed)
        else:
            builder.keep(step)
    return remove_dead_code(builder.finish(graph.inputs, graph.outputs))


def is_indexed_loop(op: Op) -> bool:
    return op.name == "scan" and not op.origin.layer and len(op.inputs[-1].shape) == 2


def _activations(graph: Graph) -> set[Value]:
    """The results of costly ops, and what is computed from them without growing."""
    found: set[Value] = set()
    for op in graph.ops:
        largest = max((value.size for value in op.inputs if value in found), default=0)
        is_costly = op.name not in primitives.CHEAP
        found.update(value for value in op.outputs if is_costly or value.size <= largest)
    return found


def _schedule(graph: Graph, linker: Linker, loop_of: Mapping[Op, Loop]) -> list[Op | Loop]:
    """The graph's own order, as far as the loops allow."""
    view: nx.DiGraph[Op | Loop] = nx.DiGraph()
    position = {loop_of.get(op, op): k for k, op in enumerate(graph.ops)}
    view.add_nodes_from(position)
    for op in graph.ops:
        step = loop_of.get(op, op)
        makers = [linker.producer[value] for value in op.inputs if value in linker.producer]
        view.add_edges_from((m, step) for k in makers if (m := loop_of.get(k, k)) is not step)
    nx.add_path(view, [op for op in graph.ops if op.has_effects])
    return list(nx.lexicographical_topological_sort(view, key=position.__getitem__))


class _Sources:
    """Decides which values from outside a loop are computed again in each tile."""

    def __init__(
        self, linker: Linker, loop_of: Mapping[Op, Loop], activations: set[Value], extent: int
    ) -> None:
        self.linker = linker
        self._loop_of, self._activations, self._extent = loop_of, activations, extent

    def recipe(self, value: Value, axis: int | None) -> tuple[Op, Link] | None:
        op = self.linker.producer.get(value)
        if op is None or op in self._loop_of or op.name not in primitives.CHEAP:
            return None
        # Following both sides of a residual sum would keep every earlier layer's result alive.
        if sum(v in self._activations and v.nbytes >= value.nbytes for v in set(op.inputs)) > 1:
            return None
        if axis is not None:
            link = self.linker.link_at(op, value, axis)
            return (op, link) if link and link.extent % self._extent == 0 else None
        # Converted or reordered weights would otherwise all be alive for the whole loop.
        is_large = value.nbytes >= _SMALLEST_REPEATED_BYTES and op.name not in primitives.REDUCTIONS
        is_uniform = uniform_value(value, self.linker.producer) is not None  # and should stay known
        if is_large or is_uniform or op.name in primitives.VIEWS:
            return op, Link((None,) * len(op.inputs), (None,) * len(op.outputs), 0)
        return None


def _write_loop(
    builder: Builder, loop: Loop, blocks: int, sources: _Sources, indexed: bool
) -> None:
    # An op with no layer is the planner's own; the report looks inside it.
    origin = builder.origin = next(iter(loop.links)).origin._replace(layer="")
    trips, remainder = divmod(loop.cut.extent, blocks)
    seeds = {
        op.outputs[result]: op.inputs[operand]
        for op, link in loop.links.items()
        for result, operand in link.seeds
    }
    initial = []
    for value, axis in loop.results.items():
        dtype = np.float32 if axis == SUM and value.is_low_precision else value.dtype
        if value in seeds:
            initial.append(builder.convert(builder.resolve(seeds[value]), dtype))
        else:
            initial.append(builder.zeros(value.shape, dtype))
    starts = builder.call(_starts, trips=trips, blocks=blocks, indexed=indexed)

    body = Builder()
    captured: dict[Value, Value] = {}
    carries = [Value(value.aval) for value in initial]
    start = Value(jax.core.ShapedArray(starts.shape[1:], np.dtype(np.int32)))

    def capture(value: Value) -> Value:
        return value if isinstance(value, Const) else captured.setdefault(value, Value(value.aval))

    updated = _Tile(body, loop, sources, capture, start, blocks).write(carries)
    params = {"consts": len(captured), "carries": len(carries), "length": trips}
    scan = Op(
        jax_primitives.scan_p,
        (*captured, *initial, starts),
        tuple(Value(value.aval) for value in initial),
        {**params, "reverse": False, "unroll": 1},
        origin,
        (body.finish((*captured.values(), *carries, start), updated),),
    )
    results: Sequence[Value] = builder.keep(scan)
    if remainder:
        start = builder.call(jnp.full, shape=(), fill_value=trips * blocks, dtype=np.int32)
        results = _Tile(builder, loop, sources, builder.resolve, start, remainder).write(results)
    builder.origin = origin
    rounded = map(builder.convert, results, (value.dtype for value in loop.results))
    builder.replace(list(loop.results), list(rounded))


class _Tile:
    def __init__(
        self,
        builder: Builder,
        loop: Loop,
        sources: _Sources,
        capture: Callable[[Value], Value],
        start: Value,
        blocks: int,
    ) -> None:
        self._builder, self._loop, self._sources = builder, loop, sources
        self._capture, self._start, self._blocks = capture, start, blocks
        self._forms: dict[_Form, Value] = {}

    def write(self, carries: Sequence[Value]) -> list[Value]:
        """Adds the tile's ops, and returns the carries with its share in them."""
        held = dict(zip(self._loop.results, carries, strict=True))
        for op, link in self._loop.links.items():
            self._builder.origin = op.origin
            seeded = {operand: held[op.outputs[result]] for result, operand in link.seeds}
            forms = enumerate(zip(op.inputs, link.inputs, strict=True))
            self._add(op, link, [seeded.get(k) or self._fetch(form) for k, form in forms])
            for value, axis in zip(op.outputs, link.outputs, strict=True):
                if value in held:
                    share = self._forms[value, axis]
                    held[value] = share if link.seeds else self._merge(held[value], share, axis)
        return list(held.values())

    def _merge(self, carry: Value, share: Value, axis: int | None) -> Value:
        if axis is None:
            return share
        if axis == SUM:
            return self._builder.call(lax.add, carry, share)
        return self._builder.call(_put, carry, share, self._start, axis=axis, extent=self._extent)

    @property
    def _extent(self) -> int:
        return self._loop.cut.extent

    def _add(self, op: Op, link: Link, inputs: Sequence[Value]) -> None:
        piece = self._sources.linker.piece(op, link, inputs, self._blocks, self._extent)
        if link.outputs[0] == SUM and op.outputs[0].is_low_precision:
            piece = self._in_float32(piece)
        results = self._builder.keep(piece)
        self._forms.update(zip(zip(op.outputs, link.outputs, strict=True), results, strict=True))

    def _in_float32(self, op: Op) -> Op:
        """A partial sum is never rounded to less than float32."""
        inputs = [self._builder.convert(v, np.float32) if v.is_inexact else v for v in op.inputs]
        if op.name == "scatter-add":
            dims = op.params["dimension_numbers"]
            self._builder.call(
                lax.scatter_add, *inputs, dimension_numbers=dims, mode=op.params["mode"]
            )
            return self._builder.ops.pop()
        params = dict(op.params)
        if op.name in primitives.PRODUCTS:
            params["preferred_element_type"] = np.dtype(np.float32)
        output = Value(op.outputs[0].aval.update(dtype=np.dtype(np.float32)))
        return replace(op, inputs=tuple(inputs), outputs=(output,), params=params)

    def _fetch(self, wanted: _Form) -> Value:
        pending = [wanted]
        while pending:
            form = pending[-1]
            if form in self._forms:
                pending.pop()
            elif (recipe := self._sources.recipe(*form)) is None:
                self._forms[form] = self._from_outside(*form)
            else:
                op, link = recipe
                operands = list(zip(op.inputs, link.inputs, strict=True))
                if missing := [operand for operand in operands if operand not in self._forms]:
                    pending += missing
                else:
                    self._add(op, link, [self._forms[operand] for operand in operands])
        return self._forms[wanted]

    def _from_outside(self, value: Value, axis: int | None) -> Value:
        whole = self._capture(value)
        if axis is None:
            return whole
        sizes = {"extent": self._extent, "blocks": self._blocks}
        return self._builder.call(_take, whole, self._start, axis=axis, **sizes)


def _starts(*, trips: int, blocks: int, indexed: bool) -> Any:
    numbers = jnp.arange(trips * blocks, dtype=np.int32).reshape(trips, blocks)
    return numbers if indexed else numbers[:, 0]


def _positions(numbers: Any, block: int) -> Any:
    return (numbers[:, None] * np.int32(block) + jnp.arange(block, dtype=np.int32)[None]).ravel()


def _take(array: Any, start: Any, *, axis: int, extent: int, blocks: int) -> Any:
    block = array.shape[axis] // extent
    if start.ndim:
        return jnp.take(array, _positions(start, block), axis, mode="clip")
    return lax.dynamic_slice_in_dim(
        array, start * np.int32(block), blocks * block, axis, allow_negative_indices=False
    )


def _put(array: Any, tile: Any, start: Any, *, axis: int, extent: int) -> Any:
    block = array.shape[axis] // extent
    if start.ndim:
        index = (*[slice(None)] * axis, _positions(start, block))
        return array.at[index].set(tile, mode="promise_in_bounds", unique_indices=True)
    return lax.dynamic_update_slice_in_dim(
        array, tile, start * np.int32(block), axis, allow_negative_indices=False
    )
