"""Does once the work that is the same along an axis, and skips blocks that a mask rules out.

An op on a broadcast becomes a broadcast of the op. An op on a concatenation with such a piece in
it is done piece by piece. A causal mask turns its scores into a concatenation of visible blocks
and uniform fill, so both rules then shorten attention, and a soft prompt is encoded only once.
"""

import functools
from collections.abc import Callable

from jax import lax

from ir.dead_code import remove_dead_code
from ir.graph import Graph, Op, Value
from ir.views import gradient_view, reachable
from planner.passes.masked_blocks import MaskedBlocks
from planner.passes.masks import MaskFinder
from planner.passes.piecewise import Piecewise
from planner.target import Target


def share(graph: Graph, target: Target, packs_rows: bool = False) -> Graph:
    """With `packs_rows`, attention is left in one piece for `compact`."""

    @functools.cache
    def differentiated() -> set[Value]:
        return reachable(gradient_view(graph).reverse(copy=False), graph.outputs[:1])

    return remove_dead_code(_sweep(graph, target, packs_rows, differentiated))


def _sweep(
    graph: Graph, target: Target, packs_rows: bool, differentiated: Callable[[], set[Value]]
) -> Graph:
    consumers = graph.consumers()
    for value in graph.outputs:  # The caller reads it too.
        consumers.setdefault(value, []).append(Op(lax.copy_p, (value,), (value,)))
    masks = MaskFinder(graph.producers(), consumers)
    piecewise = Piecewise()
    builder, blocks = piecewise.builder, MaskedBlocks(piecewise, target, packs_rows)
    softmax_shifts: set[Op | None] = set()
    for op in graph.ops:
        builder.origin = op.origin
        piecewise.is_shift = op in softmax_shifts
        # Tied maxima share a gradient evenly, which a maximum of maxima would not do.
        piecewise.splits_max = op.name == "reduce_max" and op.outputs[0] not in differentiated()
        regions = (_sweep(region, target, packs_rows, differentiated) for region in op.regions)
        resolved = builder.resolved(op).with_regions(regions)
        masking = masks.masking(op)
        if masking and (in_blocks := blocks.rewrite(resolved, masking)):
            softmax_shifts.add(masking.softmax_shift)
            builder.replace(op.outputs, in_blocks)
        else:
            builder.replace(op.outputs, piecewise.apply(resolved))
        read_once = (value for value in op.outputs if len(consumers.get(value, ())) == 1)
        blocks.read_once.update(map(builder.resolve, read_once))
    return builder.finish(graph.inputs, graph.outputs)
