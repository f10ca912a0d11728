"""Runs a program on pytrees, inside whatever trace is current."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from ir import compat
from ir.graph import Const, Graph, Value
from planner.emit import run_graph
from planner.parts import Index, as_part, part_of
from planner.pipeline import Program
from planner.sharding.launch import Launch
from planner.trees import merge

# XLA would copy a larger constant into the executable, and try to fold it.
_LARGEST_EMBEDDED_BYTES = 1 << 14


class Runner:
    """`captured` holds the closed-over arrays that must reach `run` as arguments of the `jit`."""

    def __init__(self, program: Program) -> None:
        self.program = program
        constants = [*program.model.graph.constants(), *program.graph.constants()]
        lifted = list(filter(_travels_as_argument, constants))
        # One array may be several constants, as in a custom rule's two halves.
        distinct = {(id(constant.data), constant.aval): constant for constant in lifted}
        blanks = {key: Const(constant.aval, None) for key, constant in distinct.items()}
        blank_of = {constant: blanks[id(constant.data), constant.aval] for constant in lifted}
        with jax.ensure_compile_time_eval():
            self.captured = tuple(_on_device(constant.data) for constant in distinct.values())
        self._step = _Step(
            _substituted(program.graph, blank_of),
            _substituted(program.model.graph, blank_of),
            tuple(blanks.values()),
            program.trained,
            program.launch,
        )

    @property
    def captures_tracers(self) -> bool:
        return any(isinstance(array, jax.core.Tracer) for array in self.captured)

    def run(self, captured: Sequence[Any], params: Any, args: tuple[Any, ...]) -> tuple[Any, Any]:
        """`(value, grads)`, and the unwanted gradients of an unpruned program."""
        program, model = self.program, self.program.model
        arrays = (*captured, *jax.tree.leaves((params, args)))
        if model.uses_references:  # A custom rule cannot close over one.
            results = self._step.planned(*arrays)
        else:
            planned = jax.custom_jvp(self._step.planned)
            planned.defjvp(self._step.differentiate_again, symbolic_zeros=True)
            results = planned(*arrays)
        count = len(model.graph.outputs)
        gradients = dict(zip(program.trained, results[count:], strict=False))
        entries = (as_part(gradients.get(v), program.trained.get(v)) for v in model.paths)
        grads = jax.tree.structure(params).unflatten(entries)
        value = model.output_tree.unflatten(results[:count])
        return (value, grads), results[count + len(gradients) :]


@dataclass(frozen=True, eq=False)
class _Step:
    """The step on flat arrays. A caller's jaxpr keeps it, so it must hold none of their tracers."""

    graph: Graph
    forward: Graph
    blanks: tuple[Const, ...]  # the constants that the first arrays stand for
    trained: Mapping[Value, Index | None]
    launch: Launch | None

    def _run(self, graph: Graph, arrays: Sequence[Any], launch: Launch | None = None) -> list[Any]:
        def run(captured: Sequence[Any], *inputs: Any) -> list[Any]:
            return run_graph(graph, dict(zip(self.blanks, captured, strict=True)), *inputs)

        captured, inputs = arrays[: len(self.blanks)], arrays[len(self.blanks) :]
        return run(captured, *inputs) if launch is None else launch.run(run, captured, inputs)

    def planned(self, *arrays: Any) -> list[Any]:
        return self._run(self.graph, arrays, self.launch)

    def _unplanned(self, *arrays: Any) -> list[Any]:
        is_trained = [value in self.trained for value in (*self.blanks, *self.forward.inputs)]

        def loss(varied: list[Any]) -> tuple[Any, list[Any]]:
            outputs = self._run(self.forward, merge(arrays, is_trained, varied))
            return outputs[0], outputs

        gradients, outputs = jax.grad(loss, has_aux=True)(list(compress(arrays, is_trained)))
        gradients = list(map(part_of, gradients, self.trained.values()))
        unwanted = self.graph.outputs[len(outputs) + len(gradients) :]
        return [*outputs, *gradients, *(jax.numpy.zeros(v.shape, v.dtype) for v in unwanted)]

    def differentiate_again(self, arrays: Sequence[Any], tangents: Sequence[Any]) -> Any:
        """The planned program has lost its custom rules, so a second derivative uses the model."""
        moves = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
        return jax.jvp(
            lambda *varied: self._unplanned(*merge(arrays, moves, varied)),
            tuple(compress(arrays, moves)),
            tuple(compress(tangents, moves)),
        )


def _substituted(graph: Graph, blank_of: Mapping[Const, Const]) -> Graph:
    if not blank_of:
        return graph

    def swapped(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(blank_of.get(v, v) if isinstance(v, Const) else v for v in values)

    ops = (
        op.rewired(swapped(op.inputs), op.outputs, op.origin).with_regions(
            _substituted(region, blank_of) for region in op.regions
        )
        for op in graph.ops
    )
    return Graph(graph.inputs, tuple(ops), swapped(graph.outputs))


def _travels_as_argument(constant: Const) -> bool:
    if compat.is_reference(constant.aval):
        return False
    if isinstance(constant.data, jax.core.Tracer) or constant.nbytes > _LARGEST_EMBEDDED_BYTES:
        return True
    # A shard's program cannot close over an array of the whole mesh.
    return isinstance(getattr(constant.data, "sharding", None), jax.NamedSharding)


def _on_device(data: Any) -> Any:
    return data if isinstance(data, jax.Array) else jax.device_put(np.asarray(data))
