"""Takes the mesh out of a graph's types and parameters, so that passes may rewrite it."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend import core
from jax.sharding import NamedSharding

from ir import compat
from ir.builder import Builder, rewrite
from ir.calls import Call
from ir.graph import Const, Graph, Op, Value
from ir.jaxpr import from_jaxpr
from planner.emit import run_graph
from planner.sharding.collectives import PSUM
from planner.sharding.placement import automatic
from planner.sharding.varying import Typed

CONSTRAINT = Call("sharding_constraint", lambda x, to: jax.lax.with_sharding_constraint(x, to))

_NO_MESH = jax.sharding.AbstractMesh((), ())
_LAYOUT_PARAMS = ("sharding", "out_sharding")
# Their parameters hold a small function on scalars, whose types name the mesh too.
_COMBINERS = ("scatter", "reduce", "select_and_scatter")
_NEEDS_ITS_MESH = ("call_model", "device_put", "layout_constraint", "shard_alike", "shard_map")


def no_mesh() -> Any:
    """A context in which the ops that passes add name no mesh."""
    return jax.sharding.use_abstract_mesh(_NO_MESH)


def can_erase(graph: Graph) -> bool:
    values = (*graph.inputs, *(value for op in graph.walk() for value in op.outputs))
    return all(map(_is_plain_array, values)) and all(map(_can_erase_op, graph.walk()))


def _is_plain_array(value: Value) -> bool:
    return isinstance(value.aval, jax.core.ShapedArray) and not compat.is_unreduced(value.aval)


def _can_erase_op(op: Op) -> bool:
    if op.name == "device_put":
        return all(device is None for device in op.params["devices"])
    if op.name == "sharding_constraint" and op.primitive is not CONSTRAINT:
        return isinstance(op.params["sharding"], NamedSharding) and op.params["layout"] is None
    if op.name in _NEEDS_ITS_MESH:
        return False
    return op.name.startswith(_COMBINERS) or not list(core.jaxprs_in_params(op.params))


def erase(graph: Graph, mesh: Any = _NO_MESH) -> Graph:
    """The same work on plain arrays, or on those of an automatic `mesh`.

    Layouts that the graph asks for remain as `CONSTRAINT` ops.
    """
    return on_any_mesh(_Eraser(mesh).graph(graph))


def without_constraints(graph: Graph) -> Graph:
    return rewrite(graph, lambda _, op: op.inputs if op.primitive is CONSTRAINT else None)


def on_any_mesh(graph: Graph) -> Graph:
    """Each op runs on the mesh of whoever runs the graph, not on that of its own trace."""

    def moved(op: Op) -> Op:
        op = op.with_regions(map(on_any_mesh, op.regions))
        if op.origin.context is None or isinstance(op.origin.context, _AnyMesh):
            return op
        origin = op.origin._replace(context=_AnyMesh(op.origin.context))
        return op.rewired(op.inputs, op.outputs, origin)

    return Graph(graph.inputs, tuple(map(moved, graph.ops)), graph.outputs)


class _Eraser:
    def __init__(self, mesh: Any) -> None:
        self._sharding = NamedSharding(mesh, jax.P())
        self._constants: dict[Value, Value] = {}

    def graph(self, graph: Graph) -> Graph:
        builder = Builder()
        env = {value: Value(self._plain(value)) for value in graph.inputs}

        def read(values: Sequence[Value]) -> list[Value]:
            return [self._constant(v) if isinstance(v, Const) else env[v] for v in values]

        for op in graph.ops:
            env.update(zip(op.outputs, self._op(builder, op, read(op.inputs)), strict=True))
        return builder.finish(read(graph.inputs), read(graph.outputs))

    def _plain(self, value: Value) -> Any:
        weak_type = value.aval.weak_type
        return jax.core.ShapedArray(value.shape, value.dtype, weak_type, sharding=self._sharding)

    def _constant(self, constant: Const) -> Value:
        if constant not in self._constants:
            self._constants[constant] = Const(self._plain(constant), constant.data)
        return self._constants[constant]

    def _op(self, builder: Builder, op: Op, operands: list[Value]) -> Sequence[Value]:
        builder.origin = op.origin
        results = tuple(Value(self._plain(value)) for value in op.outputs)
        if op.name == "pvary":
            return operands
        if op.name == "psum_invariant" and all(isinstance(x, str) for x in op.params["axes"]):
            return [PSUM.add(builder, operands, results[0], axes=op.params["axes"])]
        if isinstance(op.primitive, Call):  # It takes whatever types it is given.
            return builder.keep(op.rewired(operands, results, op.origin))
        if op.name in ("reshard", "sharding_constraint"):
            to = op.params.get("sharding") or op.params["dst_sharding"]
            if to.mesh.empty or to.mesh.abstract_mesh.manual_axes or _only_changes_mesh(op):
                return operands
            to = NamedSharding(automatic(to.mesh), to.spec)
            return [CONSTRAINT.add(builder, operands, results[0], to=to)]
        params = {key: self._param(key, param) for key, param in op.params.items()}
        op = replace(op, primitive=Typed.of(op), params=params)
        op = op.with_regions(map(self.graph, op.regions))
        return builder.keep(op.rewired(operands, results, op.origin))

    def _param(self, key: str, param: Any) -> Any:
        if key in _LAYOUT_PARAMS:
            return None
        if not key.endswith("jaxpr") or param is None:
            return param
        graph = erase(from_jaxpr(param))
        traced = jax.make_jaxpr(functools.partial(run_graph, graph, {}))(
            *(value.aval for value in graph.inputs)
        )
        return compat.open_jaxpr(traced)[0] if isinstance(param, core.Jaxpr) else traced


def _only_changes_mesh(op: Op) -> bool:
    """As on the way into `auto_axes` and out of it."""
    meshes = {value.aval.sharding.mesh for value in (*op.inputs, *op.outputs)}
    return op.name == "reshard" and any(mesh.auto_axes for mesh in meshes)


@dataclass(frozen=True)
class _AnyMesh:
    """An equation's settings, but for the mesh, which is that of whoever runs the op."""

    settings: Any

    @property
    @contextlib.contextmanager
    def manager(self) -> Iterator[None]:
        mesh = jax.sharding.get_abstract_mesh()
        with self.settings.manager, jax.sharding.use_abstract_mesh(mesh):
            yield
