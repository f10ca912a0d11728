"""Writes loops into a graph, as scans over tiles."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import networkx as nx
import numpy as np
from jax import lax

from ir import primitives
from ir.axes import SUM, Link
from ir.builder import Builder
from ir.cuts import Linker
from ir.dead_code import remove_dead_code
from ir.graph import Graph, Op, Value
from ir.regions import write_scan
from planner.passes.loop_bodies import Body, Form, find_bodies
from planner.passes.loops import Loop

# Adds what runs all of a loop's tiles. It takes and returns the loop's results so far.
Driver = Callable[[Builder, Sequence[Value]], Sequence[Value]]


def write_loops(graph: Graph, linker: Linker, blocks: Mapping[Loop, int]) -> Graph:
    """Each tile of a loop has `blocks[loop]` blocks; a smaller last tile takes the remainder."""
    bodies = find_bodies(graph, linker, list(blocks))
    return write_bodies(graph, list(zip(bodies, blocks.values(), strict=True)))


def write_bodies(graph: Graph, sized: Sequence[tuple[Body, int]]) -> Graph:
    drivers = {body.loop: functools.partial(_scan_tiles, body, blocks) for body, blocks in sized}
    return drive_loops(graph, drivers)


def drive_loops(graph: Graph, drivers: Mapping[Loop, Driver]) -> Graph:
    builder = Builder()
    for step in _schedule(graph, {op: loop for loop in drivers for op in loop.links}):
        if not isinstance(step, Loop):
            builder.keep(step)
            continue
        # An op with no layer is the planner's own; the report looks inside it.
        origin = builder.origin = next(iter(step.links)).origin._replace(layer="")
        results = drivers[step](builder, starting_values(builder, step))
        builder.origin = origin
        rounded = map(builder.convert, results, (value.dtype for value in step.results))
        builder.replace(list(step.results), list(rounded))
    return remove_dead_code(builder.finish(graph.inputs, graph.outputs))


def _schedule(graph: Graph, loop_of: Mapping[Op, Loop]) -> list[Op | Loop]:
    """The graph's own order, as far as the loops allow."""
    view: nx.DiGraph[Op | Loop] = nx.DiGraph()
    position = {loop_of.get(op, op): k for k, op in enumerate(graph.ops)}
    maker = {value: loop_of.get(op, op) for op in graph.ops for value in op.outputs}
    view.add_nodes_from(position)
    edges = ((maker[v], loop_of.get(op, op)) for op in graph.ops for v in op.inputs if v in maker)
    view.add_edges_from(dict.fromkeys(edge for edge in edges if edge[0] is not edge[1]))
    nx.add_path(view, [op for op in graph.ops if op.has_effects])
    return list(nx.lexicographical_topological_sort(view, key=position.__getitem__))


def starting_values(builder: Builder, loop: Loop) -> list[Value]:
    """A loop's results before its first tile."""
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
    return initial


def _scan_tiles(
    body: Body, blocks: int, builder: Builder, initial: Sequence[Value]
) -> Sequence[Value]:
    trips = body.loop.cut.extent // blocks

    def trip(inner: Builder, inputs: list[Value]) -> Sequence[Value]:
        return write_tile(inner, body, inputs[-1], blocks, inputs[:-1])

    starts = builder.call(_starts, trips=trips, blocks=blocks)
    results = write_scan(builder, trip, initial, [starts], length=trips)
    return write_remainder(builder, body, blocks, results)


def write_remainder(
    builder: Builder, body: Body, blocks: int, results: Sequence[Value]
) -> Sequence[Value]:
    """Adds the smaller tile that whole tiles of this size leave at the end, if they leave one."""
    trips, remainder = divmod(body.loop.cut.extent, blocks)
    if not remainder:
        return results
    start = builder.call(jnp.full, shape=(), fill_value=trips * blocks, dtype=np.int32)
    return write_tile(builder, body, start, remainder, results)


def write_tile(
    builder: Builder, body: Body, start: Value, blocks: int, carries: Sequence[Value]
) -> list[Value]:
    """Adds a tile's ops, and returns the carries with its share in them.

    `start` is the number of the tile's first block, or a vector of the numbers of them all.
    """
    extent = body.loop.cut.extent
    held = dict(zip(body.loop.results, carries, strict=True))
    forms: dict[Form, Value] = {}

    def fetch(value: Value, axis: int | None) -> Value:
        if (value, axis) in forms or axis is None:
            return forms.get((value, axis), value)
        taken = builder.call(take_blocks, value, start, axis=axis, extent=extent, blocks=blocks)
        return forms.setdefault((value, axis), taken)

    for op, link in body.steps:
        builder.origin = op.origin
        seeded = {operand: held[op.outputs[result]] for result, operand in link.seeds}
        operands = enumerate(zip(op.inputs, link.inputs, strict=True))
        inputs = [seeded.get(k) or fetch(*form) for k, form in operands]
        shares = keep_piece(builder, body.linker.piece(op, link, inputs, blocks, extent), link)
        forms.update(zip(zip(op.outputs, link.outputs, strict=True), shares, strict=True))
        for value, axis, share in zip(op.outputs, link.outputs, shares, strict=True):
            if value in held:
                place = None if link.seeds else axis
                held[value] = merge_share(builder, held[value], share, place, start, extent)
    return list(held.values())


def merge_share(
    builder: Builder, carry: Value, share: Value, axis: int | None, start: Value, extent: int
) -> Value:
    if axis is None:
        return share
    if axis == SUM:
        return builder.call(lax.add, carry, share)
    return builder.call(_put_blocks, carry, share, start, axis=axis, extent=extent)


def keep_piece(builder: Builder, op: Op, link: Link) -> Sequence[Value]:
    """Adds an op for one tile. A partial sum is never rounded to less than float32."""
    if link.outputs[0] != SUM or not op.outputs[0].is_low_precision:
        return builder.keep(op)
    inputs, params = list(op.inputs), dict(op.params)
    if op.name in primitives.PRODUCTS:  # Matrix units sum narrow operands in float32 at full speed.
        params["preferred_element_type"] = np.dtype(np.float32)
    else:
        inputs = [builder.convert(v, np.float32) if v.is_inexact else v for v in inputs]
    if op.name == "scatter-add":
        dims = op.params["dimension_numbers"]
        return builder.call_many(
            lax.scatter_add, *inputs, dimension_numbers=dims, mode=op.params["mode"]
        )
    output = Value(op.outputs[0].aval.update(dtype=np.dtype(np.float32)))
    return builder.keep(replace(op, inputs=tuple(inputs), outputs=(output,), params=params))


def _starts(*, trips: int, blocks: int) -> Any:
    return jnp.arange(0, trips * blocks, blocks, dtype=np.int32)


def _positions(numbers: Any, block: int) -> Any:
    return (numbers[:, None] * np.int32(block) + jnp.arange(block, dtype=np.int32)[None]).ravel()


def take_blocks(array: Any, start: Any, *, axis: int, extent: int, blocks: int) -> Any:
    block = array.shape[axis] // extent
    if start.ndim:
        return jnp.take(array, _positions(start, block), axis, mode="clip")
    return lax.dynamic_slice_in_dim(
        array, start * np.int32(block), blocks * block, axis, allow_negative_indices=False
    )


def _put_blocks(array: Any, tile: Any, start: Any, *, axis: int, extent: int) -> Any:
    """A block whose number is past the end is dropped."""
    block = array.shape[axis] // extent
    if start.ndim:
        return array.at[(*[slice(None)] * axis, _positions(start, block))].set(tile, mode="drop")
    return lax.dynamic_update_slice_in_dim(
        array, tile, start * np.int32(block), axis, allow_negative_indices=False
    )
