"""Writes out the rounds of Threefry, the hash behind dropout's random bits.

On the CPU, JAX runs them as a loop over whole arrays. Written out, they fuse into one kernel that
stores nothing but the mask. The bits are the same.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ir.builder import Builder, rewrite
from ir.calls import Call
from ir.graph import Graph, Op, Value
from planner.target import Target

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = np.uint32(0x1BD11BDA)
_KEY_INJECTIONS = 5


def unroll_threefry(graph: Graph, target: Target) -> Graph:
    """Runs last. The rounds stay inside one call, which is traced once for each shape."""

    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        if op.name != "threefry2x32" or op.outputs[0].nbytes < target.smallest_pinned_bytes:
            return None
        return builder.copy(Op(_UNROLLED, op.inputs, op.outputs), op.inputs, op.origin)

    return rewrite(graph, rule) if target.platform == "cpu" else graph


def threefry_rounds(key0: Any, key1: Any, first: Any, second: Any) -> tuple[Any, Any]:
    keys = key0, key1, key0 ^ key1 ^ _KEY_PARITY
    first, second = first + key0, second + key1
    for count in range(1, _KEY_INJECTIONS + 1):
        for bits in _ROTATIONS[(count - 1) % 2]:
            first += second
            second = (second << np.uint32(bits) | second >> np.uint32(32 - bits)) ^ first
        first += keys[count % 3]
        second += keys[(count + 1) % 3] + np.uint32(count)
    return first, second


_UNROLLED = Call("threefry_rounds", jax.jit(threefry_rounds), multiple_results=True)
