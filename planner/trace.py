"""Traces a loss function into a forward graph of named layers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from ir import compat
from ir.graph import Graph, Op, Origin, Value
from ir.jaxpr import from_jaxpr, nested_jaxprs
from ir.printer import format_type
from planner.errors import PlanError
from planner.layer_names import MODEL_STATE, name_from_scopes, name_layers
from planner.trees import call_names, call_types, param_paths

MAX_OPS = 250_000


@dataclass(frozen=True)
class Model:
    """A traced loss. Inputs are the leaves of `(params, args)`; the first output is the loss."""

    graph: Graph
    call_tree: Any
    output_tree: Any  # of the loss, or of `(loss, aux)`
    input_names: Sequence[str]
    paths: Mapping[Value, str]  # of the inputs that are parameters
    function: Callable[..., list[Any]]  # the user's own code, from leaves to leaves
    uses_references: bool

    @property
    def data(self) -> tuple[Value, ...]:
        return self.graph.inputs[len(self.paths) :]


def trace(loss_fn: Callable[..., Any], params: Any, args: tuple[Any, ...], has_aux: bool) -> Model:
    paths, avals = param_paths(params), call_types(params, args)
    call_tree = jax.tree.structure((params, args))
    output_trees = []
    enders: list[Callable[[], None]] = []

    def function(*leaves: Any) -> list[Any]:
        params, args = call_tree.unflatten(leaves)
        outputs, tree = jax.tree.flatten(checked_output(loss_fn(params, *args), has_aux))
        output_trees.append(tree)
        return list(outputs)

    def bounded(*leaves: Any) -> list[Any]:
        enders.append(compat.trace_ender())
        compat.watch_trace_size(refuse_if_too_large)
        return function(*leaves)

    jaxpr = jax.make_jaxpr(bounded)(*avals)
    enders.pop()()  # A custom rule that closes over one of its values now fails when it is run.
    size, uses_references = _survey(jaxpr.jaxpr, {})
    refuse_if_too_large(size)
    graph = from_jaxpr(jaxpr, name_from_scopes)
    named = dict(zip(graph.inputs, paths, strict=False))
    names = call_names(params, args)
    splits = (name.partition(f"/{MODEL_STATE}/") for name in names)
    state = {value: path for value, (_, _, path) in zip(graph.inputs, splits, strict=True) if path}
    graph = name_layers(graph, named | state)
    return Model(graph, call_tree, output_trees[0], names, named, function, uses_references)


def refuse_if_too_large(op_count: int) -> None:
    if op_count > MAX_OPS:
        raise PlanError(
            f"The loss has more than {MAX_OPS:,} operations, the limit for one plan. "
            "Write its repeated steps as a lax.scan instead of a Python loop."
        )


def _survey(jaxpr: Any, seen: dict[int, tuple[int, bool]]) -> tuple[int, bool]:
    """The number of ops once calls are inlined, and whether any touches a `jax.Ref`."""
    if id(jaxpr) not in seen:
        size, uses_references = 0, False
        for equation in jaxpr.eqns:
            inner = [_survey(body, seen) for body in nested_jaxprs(equation)]
            size += sum(count for count, _ in inner) or 1
            uses_references |= any(uses for _, uses in inner)
            uses_references |= any(compat.is_reference(atom.aval) for atom in equation.invars)
        seen[id(jaxpr)] = size, uses_references
    return seen[id(jaxpr)]


def checked_output(output: Any, has_aux: bool) -> Any:
    is_pair = isinstance(output, tuple | list) and len(output) == 2
    if has_aux and not is_pair:
        raise PlanError(
            f"With has_aux=True the loss function must return (loss, aux), not {_describe(output)}."
        )
    loss = output[0] if has_aux else output
    if not isinstance(loss, jax.Array | float) and not hasattr(loss, "dtype"):
        fix = "Pass has_aux=True if it returns (loss, aux)." if is_pair else "Return one number."
        raise PlanError(f"The loss must be a real scalar, not {_describe(loss)}. {fix}")
    if jnp.shape(loss) != ():
        raise PlanError(
            f"The loss must be a scalar, but it has shape {jnp.shape(loss)}. "
            "Reduce it, with .mean() for example."
        )
    if not jnp.issubdtype(jnp.result_type(loss), jnp.floating):
        raise PlanError(
            f"The loss must be a real floating-point scalar, but it is {_describe(loss)}. "
            "Return a differentiable measure, and counts as aux."
        )
    for leaf in jax.tree.leaves(output):
        if not jax.extend.core.valid_jaxtype(leaf):
            raise PlanError(f"aux holds {_describe(leaf)}; it can hold only arrays and numbers.")
    return tuple(output) if has_aux else output


def _describe(value: Any) -> str:
    if isinstance(value, jax.Array):
        return format_type(Value(jax.typeof(value)))
    return f"a {type(value).__name__}"


@dataclass(frozen=True)
class _PythonCall:
    """Stands where a primitive would, and calls the user's function."""

    function: Callable[..., list[Any]]
    name = "call_model"
    multiple_results = True

    def get_bind_params(self, params: Mapping[str, Any]) -> Mapping[str, Any]:
        return params

    def bind(self, *leaves: Any) -> list[Any]:
        return self.function(*leaves)


def as_one_op(model: Model) -> Model:
    """The model as a single op, which JAX then differentiates whole.

    Its ops cannot be differentiated apart when they share a mutable `jax.Ref`, or when a custom
    rule closes over a value of the trace.
    """
    inputs, outputs = model.graph.inputs, tuple(Value(v.aval) for v in model.graph.outputs)
    has_effects = any(op.has_effects for op in model.graph.ops)
    op = Op(_PythonCall(model.function), inputs, outputs, {}, Origin("model"), (), has_effects)
    return replace(model, graph=Graph(inputs, (op,), outputs))
