"""Lets a loss on explicit mesh axes be planned as if they were automatic."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

from ir import primitives
from ir.builder import Builder, rewrite
from ir.calls import Call
from ir.graph import Graph, Op, Value
from ir.jaxpr import from_jaxpr
from planner.emit import run_op
from planner.parts import Index
from planner.sharding.erase import can_erase, erase
from planner.sharding.placement import Placement, Spec, automatic, spec_of


def on_automatic_axes(graph: Graph, placement: Placement | None) -> Graph | None:
    """The forward graph with no layout in its types, or None unless they have one to lose."""
    if placement is None or placement.is_manual:
        return None
    mesh = placement.mesh.abstract_mesh
    if not mesh.explicit_axes or not can_erase(rewrite(graph, _open_custom_rule)):
        return None
    # A region is differentiated with its constants' own arrays, whose types would not mix.
    regions = (region for op in graph.ops for region in op.regions)
    if any(constant.is_on_mesh for region in regions for constant in region.constants()):
        return None
    return erase(rewrite(graph, functools.partial(_wrap_custom_rule, mesh)), automatic(mesh))


def _open_custom_rule(builder: Builder, op: Op) -> Sequence[Value] | None:
    if op.name not in primitives.CUSTOM_RULES:
        return None
    body = rewrite(from_jaxpr(op.params["call_jaxpr"]), _open_custom_rule)
    return builder.inline(body, op.inputs)


def _wrap_custom_rule(mesh: Any, builder: Builder, op: Op) -> Sequence[Value] | None:
    """A custom rule was traced on explicit types, so it alone goes on running on them."""
    meshes = {value.aval.sharding.mesh for value in (*op.inputs, *op.outputs)}
    if op.name not in primitives.CUSTOM_RULES or automatic(mesh) in meshes:
        return None

    def run(*arrays: Any, **_: Any) -> list[Any]:
        with jax.sharding.use_abstract_mesh(mesh):
            types = [NamedSharding(mesh, value.aval.sharding.spec) for value in op.inputs]
            results = run_op(op, {}, jax.sharding.reshard(list(arrays), types))
        with jax.sharding.use_abstract_mesh(automatic(mesh)):
            return [jax.sharding.reshard(result, jax.P()) for result in results]

    wrapped = Op(
        Call(op.name, run, multiple_results=True),
        op.inputs,
        op.outputs,
        op.params,
        op.origin,
        (),
        op.has_effects,
    )
    return builder.copy(wrapped, op.inputs, op.origin)


def output_types(graph: Graph, trained: Mapping[Value, Index | None]) -> tuple[Spec, ...]:
    """The layouts in the types of a forward graph's outputs, and then of its gradients."""
    outputs = (spec_of(value.aval.sharding) for value in graph.outputs)
    return (*outputs, *(_gradient_type(value, index) for value, index in trained.items()))


def _gradient_type(weight: Value, index: Index | None) -> Spec:
    """A part stays split along the axes that it spans whole."""
    spec = spec_of(weight.aval.sharding)
    keys = (*(index or ()), *[slice(None)] * len(spec))
    return tuple(
        entry if isinstance(key, slice) and len(range(size)[key]) == size else ()
        for key, entry, size in zip(keys, spec, weight.shape, strict=False)
        if not isinstance(key, int)
    )
