"""Forces passes on at tiny sizes, and compares a plan with plain `jax.grad`."""

import contextlib
import dataclasses
import os
import tempfile
import zlib
from itertools import pairwise
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

import planner
from planner.target import Target


@dataclasses.dataclass(frozen=True)
class ForcingTarget(Target):
    """Takes the rewrite with the least memory or, given a seed, an arbitrary one."""

    free_bytes: int = 0
    seed: int | None = None

    def score(self, seconds, peak_bytes):
        if self.seed is None:
            return float(peak_bytes)
        # A hash, so that a candidate keeps its score however often it is asked about.
        return float(zlib.crc32(f"{self.seed} {seconds} {peak_bytes}".encode()))


@dataclasses.dataclass(frozen=True)
class SmallMachine(Target):
    """Has no overheads, so that tiny models are tiled and compacted as real ones are."""

    free_bytes: int = 0
    kernel_seconds: float = 0
    weight_bytes_per_second: float = np.inf
    memory_exponent: float = 1
    bytes_worth_a_second: float = 2e11


def forcing(seed=None, like=None, **fields):
    """A context in which plans are made for a `ForcingTarget`: a CPU, or one `like` another."""
    fields = (vars(like) | {"free_bytes": 0, "has_budget": True} if like else {}) | fields
    return mock.patch("planner.api.target_for", lambda *_: ForcingTarget(seed=seed, **fields))


def switches(**values):
    """A context with, for example, `disable="tile"` as `PLANNER_DISABLE`."""
    return mock.patch.dict(os.environ, {f"PLANNER_{k.upper()}": str(v) for k, v in values.items()})


@contextlib.contextmanager
def fired_passes():
    """Gives a set that, on leaving, holds the passes that changed the one plan made inside."""
    fired = set()
    with tempfile.TemporaryDirectory() as folder, switches(dump=folder):
        yield fired
        for before, after in pairwise(sorted(Path(folder).iterdir())):
            if before.read_text() != after.read_text():
                fired.add(after.stem.split("-", 2)[2])


def normal(seed, *shape, dtype=None):
    values = np.random.default_rng(seed).normal(size=shape)
    return jnp.asarray(values / np.sqrt(shape[-2] if len(shape) > 1 else 1), dtype)


def by_path(tree):
    """The entries of `params` or `grads` by path, `None`s and `Slice`s included."""
    entries = jax.tree_util.tree_leaves_with_path(
        tree, is_leaf=lambda x: x is None or isinstance(x, planner.Slice)
    )
    return {jax.tree_util.keystr(keys, simple=True, separator="/"): x for keys, x in entries}


def with_gradient(grads):
    return {path for path, entry in by_path(grads).items() if entry is not None}


@dataclasses.dataclass
class Reference:
    value: object
    grads: dict  # of the whole leaves, by path
    reached: set  # the paths whose gradient JAX does not know to be zero before it runs


def reference(loss_fn, params, *args, paths, has_aux=False):
    """`jax.value_and_grad` over the leaves at `paths` alone."""
    reached = set()

    def watched(path, leaf):
        def backward(_, cotangent):
            if isinstance(cotangent, SymbolicZero):
                return (None,)
            reached.add(path)
            return (cotangent,)

        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x.value, None), backward, symbolic_zeros=True)
        return identity(leaf)

    def partitioned(varied, params, *args):
        def pick(keys, leaf):
            path = jax.tree_util.keystr(keys, simple=True, separator="/")
            return watched(path, varied[path]) if path in varied else leaf

        return loss_fn(jax.tree_util.tree_map_with_path(pick, params), *args)

    varied = {path: by_path(params)[path] for path in paths}
    value, grads = jax.jit(jax.value_and_grad(partitioned, has_aux=has_aux))(varied, params, *args)
    return Reference(value, grads, reached)


def assert_close(got, want, tolerance=None, scale=0.0, name=""):
    """Within `tolerance` of the largest entry, or of `scale`. The default is 32 ulps."""
    assert (jnp.shape(got), jnp.result_type(got)) == (jnp.shape(want), jnp.result_type(want)), name
    if not jnp.issubdtype(jnp.result_type(want), jnp.inexact):
        np.testing.assert_array_equal(got, want, err_msg=name)
        return
    tolerance = tolerance or 32 * float(jnp.finfo(jnp.result_type(want)).eps)
    got, want = (np.asarray(x).astype(np.complex128) for x in (got, want))
    bound = tolerance * max(np.abs(want).max(initial=0), scale)
    np.testing.assert_allclose(got, want, rtol=0, atol=bound, equal_nan=False, err_msg=name)


def assert_trees_close(got, want, tolerance=None):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for mine, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert_close(mine, theirs, tolerance)


def assert_matches(results, expected, tolerance=None):
    """Holds a plan's `(value, grads)` against a `Reference`, `None`s included."""
    value, grads = results
    assert_trees_close(value, expected.value, tolerance)
    assert with_gradient(grads) <= expected.reached
    # A gradient that is zero in theory, as a bias before batch norm has, is rounding noise.
    scale = max(float(np.abs(g).max(initial=0)) for g in expected.grads.values())
    for path, want in expected.grads.items():
        got = by_path(grads)[path]
        if got is None:
            assert not np.any(want), f"{path} has a gradient, but the plan gives None"
        elif isinstance(got, planner.Slice):
            assert_close(got.value, np.asarray(want)[got.index], tolerance, scale, path)
        else:
            assert_close(got, want, tolerance, scale, path)


def checked_plan(loss_fn, params, *args, expect=None, tolerance=None, **options):
    """A plan whose results are JAX's, with a gradient at just the paths in `expect` (or all)."""
    plan = planner.compile(loss_fn, params, *args, **options)
    results = plan(params, *args)
    expect = set(by_path(params) if expect is None else expect)
    assert with_gradient(results[1]) == expect
    has_aux = options.get("has_aux", False)
    expected = reference(loss_fn, params, *args, paths=expect, has_aux=has_aux)
    assert_matches(results, expected, tolerance)
    return plan


def ops(plan, name=None, *, phase=None, layer=None):
    """The ops of the emitted program, those inside loops too."""
    return [
        op
        for op in plan.runner.program.graph.walk()
        if name in (None, op.name)
        and phase in (None, op.origin.phase)
        and layer in (None, op.origin.layer)
    ]
