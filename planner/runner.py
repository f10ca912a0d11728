"""Runs a program on pytrees, inside whatever trace is current."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from ir import compat
from ir.graph import Const, Graph, Value
from planner.emit import run_graph
from planner.parts import as_part, part_of
from planner.pipeline import Program
from planner.trees import merge

# XLA would copy a larger constant into the executable, and try to fold it.
_LARGEST_EMBEDDED_BYTES = 1 << 14


class Runner:
    """`captured` holds the closed-over arrays that must reach `run` as arguments of the `jit`."""

    def __init__(self, program: Program) -> None:
        self.program = program
        constants = dict.fromkeys([*program.model.graph.constants(), *program.graph.constants()])
        self._lifted = list(filter(_travels_as_argument, constants))
        with jax.ensure_compile_time_eval():
            self.captured = tuple(_on_device(constant.data) for constant in self._lifted)

    @property
    def captures_tracers(self) -> bool:
        return any(isinstance(array, jax.core.Tracer) for array in self.captured)

    def run(self, captured: Sequence[Any], params: Any, args: tuple[Any, ...]) -> tuple[Any, Any]:
        """`(value, grads)`, and the unwanted gradients of an unpruned program."""
        program, model = self.program, self.program.model
        arrays = (*captured, *jax.tree.leaves((params, args)))
        if model.uses_references:  # A custom rule cannot close over one.
            results = self._planned(*arrays)
        else:
            planned = jax.custom_jvp(self._planned)
            planned.defjvp(self._differentiate_again, symbolic_zeros=True)
            results = planned(*arrays)
        count = len(model.graph.outputs)
        gradients = dict(zip(program.trained, results[count:], strict=False))
        entries = (as_part(gradients.get(v), program.trained.get(v)) for v in model.paths)
        grads = jax.tree.structure(params).unflatten(entries)
        value = model.output_tree.unflatten(results[:count])
        return (value, grads), results[count + len(gradients) :]

    def _run(self, graph: Graph, arrays: Sequence[Any]) -> list[Any]:
        captured: dict[Value, Any] = dict(zip(self._lifted, arrays, strict=False))
        return run_graph(graph, captured, *arrays[len(captured) :])

    def _planned(self, *arrays: Any) -> list[Any]:
        return self._run(self.program.graph, arrays)

    def _unplanned(self, *arrays: Any) -> list[Any]:
        program = self.program
        is_trained = [v in program.trained for v in (*self._lifted, *program.model.graph.inputs)]

        def loss(varied: list[Any]) -> tuple[Any, list[Any]]:
            outputs = self._run(program.model.graph, merge(arrays, is_trained, varied))
            return outputs[0], outputs

        gradients, outputs = jax.grad(loss, has_aux=True)(list(compress(arrays, is_trained)))
        gradients = list(map(part_of, gradients, program.trained.values()))
        unwanted = program.graph.outputs[len(outputs) + len(gradients) :]
        return [*outputs, *gradients, *(jax.numpy.zeros(v.shape, v.dtype) for v in unwanted)]

    def _differentiate_again(self, arrays: Sequence[Any], tangents: Sequence[Any]) -> Any:
        """The planned program has lost its custom rules, so a second derivative uses the model."""
        moves = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
        return jax.jvp(
            lambda *varied: self._unplanned(*merge(arrays, moves, varied)),
            tuple(compress(arrays, moves)),
            tuple(compress(tangents, moves)),
        )


def _travels_as_argument(constant: Const) -> bool:
    if compat.is_reference(constant.aval):
        return False
    return isinstance(constant.data, jax.core.Tracer) or constant.nbytes > _LARGEST_EMBEDDED_BYTES


def _on_device(data: Any) -> Any:
    return data if isinstance(data, jax.Array) else jax.device_put(np.asarray(data))
