"""Compares a plan's results with plain `jax.grad` of the user's own function."""

from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ir.graph import Value
from planner.errors import GradientMismatchError
from planner.parts import Slice, part_of
from planner.pipeline import Program
from planner.sharding.hosts import to_host
from planner.trees import merge


def check_against_jax(
    program: Program, results: Any, params: Any, args: tuple[Any, ...]
) -> dict[str, float]:
    model = program.model
    mask = [value in program.selected for value in model.graph.inputs]

    @jax.jit
    def reference(leaves: list[Any]) -> Any:
        def loss(varied: list[Any]) -> Any:
            return model.function(*merge(leaves, mask, varied))[0]

        # Under explicit axes, the plan takes a weight that is on no mesh as whole on theirs.
        varied = zip(compress(leaves, mask), program.selected, strict=True)
        return jax.value_and_grad(loss)([_on_mesh_of(value, leaf) for leaf, value in varied])

    loss, gradients = reference(jax.tree.leaves((params, args)))
    gradients = list(map(part_of, gradients, program.selected.values()))
    entries = compress(jax.tree.structure(params).flatten_up_to(results[1]), mask)
    grads = (entry.value if isinstance(entry, Slice) else entry for entry in entries)
    names = compress(model.paths.values(), mask)
    pairs = {name: (got, want) for name, got, want in zip(names, grads, gradients, strict=True)}

    # Sums in another order keep about half the digits of the coarsest type in the model.
    floats = {v.dtype for op in model.graph.walk() for v in op.outputs if v.is_inexact}
    limits = map(jnp.finfo, (*floats, loss.dtype))
    tolerance = max(float(limit.eps) for limit in limits) ** 0.5
    # A gradient that is zero in theory is rounding noise on the scale of the others.
    least_scale = min(8 * tolerance, 0.05) * max(map(_largest, gradients))
    errors = {name: _error(got, want, least_scale) for name, (got, want) in pairs.items()}
    worst = max(errors, key=errors.__getitem__)
    loss_error = _error(jax.tree.leaves(results[0])[0], loss, 0.01)
    if errors[worst] > tolerance or loss_error > tolerance:
        raise GradientMismatchError(
            f"The plan differs from jax.grad. The worst leaf is {worst!r}, off by "
            f"{errors[worst]:.3g} of its largest entry; the loss is off by {loss_error:.3g}; "
            f"{tolerance:.3g} is allowed. If the loss closes over something that has changed, plan "
            "again. Otherwise PLANNER_DISABLE=<pass> finds the pass at fault."
        )
    return errors


def _on_mesh_of(value: Value, leaf: Any) -> Any:
    is_explicit = value.aval.sharding.mesh.explicit_axes
    return jax.sharding.reshard(leaf, value.aval.sharding) if is_explicit else leaf


def _wide(array: Any) -> Any:
    return to_host(array).astype(np.complex128 if jnp.iscomplexobj(array) else np.float64)


def _largest(array: Any) -> float:
    wide = np.abs(_wide(array))
    return float(np.max(wide, initial=0, where=np.isfinite(wide)))


def _error(got: Any, want: Any, least_scale: float) -> float:
    """A NaN of JAX's may vanish, since dead work can make one. None may appear."""
    want = _wide(want)
    got = np.zeros_like(want) if got is None else _wide(got)
    with np.errstate(invalid="ignore"):
        gaps = np.where((got == want) | np.isnan(want), 0, np.abs(got - want))
    gap = float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))
    return gap / max(_largest(want), least_scale, np.finfo(float).tiny)
