"""Adds adapters to the weights of a pytree, and merges them into those weights."""

import math
import numbers
import re
import zlib
from typing import Any

import jax
import jax.numpy as jnp

from planner.errors import PlanError
from planner.lora.weight import INPUT, OUTPUT, STACK, VOCABULARY, LoraWeight, is_adapted
from planner.selection import select
from planner.trees import param_paths, path_of

# Flax, Keras and Haiku agree on these. A matrix named `weight` may lie either way.
_LAYOUT_BY_NAME = {"kernel": "io", "w": "io", "embedding": "vo", "embeddings": "vo"}
_LAYOUT = re.compile("s*([iow]+|vo|ov)")
_LAYOUT_HELP = (
    "Give a letter for each axis: i for inputs, o for outputs, s for a leading stack of layers, w "
    "for a convolution's window, v for an embedding's rows; as in 'oi', 'ioo', 'sio' or 'wwio'."
)


def add_lora(
    params: Any,
    targets: Any,
    *,
    rank: int = 8,
    alpha: float | None = None,
    layout: str | None = None,
    key: jax.Array | None = None,
) -> Any:
    """`params` with a `LoraWeight` in place of each weight that `targets` selects.

    `targets` is read as `trainable=` is; the biases and scales that it takes in are left alone.
    The adapters start at no change, and are scaled by `alpha / rank`, or 1. `layout` has a letter
    for each axis of the weights, and a matrix needs none. The model takes `merge_lora(params)`.
    """
    _check_options(rank, alpha, layout)
    paths = param_paths(params)
    nodes, structure = jax.tree.flatten_with_path(params, is_leaf=is_adapted)
    by_path = {path_of(keys): node for keys, node in nodes}
    # An Equinox module has functions among its leaves. No selection takes an integer.
    arrays = jax.tree.map(lambda leaf: leaf if hasattr(leaf, "dtype") else 0, params)
    chosen = {}
    for path, choice in zip(paths, select(targets, arrays), strict=True):
        if choice is False:
            continue
        if choice is not True:
            raise PlanError(
                f"targets gives a part of {path!r}. Adapt the whole weight; to train some layers "
                "of a stack, give the part in trainable."
            )
        if path not in by_path:
            raise PlanError(
                f"{path.rpartition('/')[0]!r} has an adapter already. Leave it out of targets, or "
                "call merge_lora first."
            )
        chosen[path] = by_path[path]
    key = jax.random.key(0) if key is None else key
    for path, weight in _without_vectors(chosen, layout).items():
        by_path[path] = _adapted(
            weight,
            path,
            int(rank),
            float(rank if alpha is None else alpha),
            _layout_of(path, weight, layout),
            jax.random.fold_in(key, zlib.crc32(path.encode())),
        )
    return structure.unflatten(by_path.values())


def merge_lora(params: Any) -> Any:
    """The tree that the model knows, with each adapter added into its weight."""
    return jax.tree.map(
        lambda node: node.merged() if is_adapted(node) else node, params, is_leaf=is_adapted
    )


def _check_options(rank: Any, alpha: Any, layout: Any) -> None:
    if not isinstance(rank, numbers.Integral) or isinstance(rank, bool) or int(rank) < 1:
        raise PlanError(f"rank is {rank!r}. Give a positive integer.")
    if alpha is not None and not (isinstance(alpha, numbers.Real) and 0 < float(alpha) < math.inf):
        raise PlanError(f"alpha is {alpha!r}. Give a positive number.")
    if layout is None:
        return
    is_spelled = isinstance(layout, str) and _LAYOUT.fullmatch(layout)
    if not is_spelled or OUTPUT not in layout or not {INPUT, VOCABULARY} & set(layout):
        raise PlanError(f"layout is {layout!r}. {_LAYOUT_HELP}")


def _without_vectors(chosen: dict[str, Any], layout: str | None) -> dict[str, Any]:
    """Drops scales and biases. A bias for several heads is known by the larger kernel beside it."""
    stack = (layout or "").count(STACK)
    weights = {path: leaf for path, leaf in chosen.items() if jnp.ndim(leaf) - stack > 1}
    if not weights:
        raise PlanError(
            f"targets selects no floating-point matrix among {list(chosen)[:8]}"
            + (f", given the layout {layout!r}." if stack else ".")
            + " Name the kernels to adapt, as in '*/query/kernel'."
        )
    axes = len(layout or "io")
    layers = {path.rpartition("/")[0] for path, leaf in weights.items() if leaf.ndim == axes}
    return {
        path: leaf
        for path, leaf in weights.items()
        if leaf.ndim >= axes or path.rpartition("/")[0] not in layers
    }


def _layout_of(path: str, weight: Any, layout: str | None) -> str | None:
    if weight.ndim != len(layout or "io"):
        cause = f"which the layout {layout!r} does not fit" if layout else "so it needs a layout"
        raise PlanError(
            f"{path!r} has the shape {weight.shape}, {cause}. {_LAYOUT_HELP} Call add_lora once "
            "for each layout."
        )
    return layout or _LAYOUT_BY_NAME.get(re.split("[/.]", path.removesuffix("/value"))[-1])


def _adapted(
    weight: Any, path: str, rank: int, alpha: float, layout: str | None, key: jax.Array
) -> LoraWeight:
    if weight.dtype.itemsize < 2:
        raise PlanError(
            f"{path!r} is {weight.dtype}, in which an adapter's change would round away. Store it "
            "in 16 bits or more."
        )
    axes = list(zip(layout or "io", weight.shape, strict=True))
    stack = [size for kind, size in axes if kind == STACK]
    inputs = [size for kind, size in axes if kind not in (STACK, OUTPUT)]
    outputs = [size for kind, size in axes if kind == OUTPUT]
    # Small updates would round away in 16 bits.
    dtype = jnp.promote_types(jax.dtypes.canonicalize_dtype(weight.dtype), jnp.float32)
    # A layer sums over its inputs, and an embedding picks one row.
    bound = 1.0 if VOCABULARY in (layout or "") else math.prod(inputs) ** -0.5

    def factors() -> tuple[jax.Array, jax.Array]:
        a = jax.random.uniform(key, (*stack, *inputs, rank), dtype, -bound, bound)
        return a, jnp.zeros((*stack, rank, *outputs), dtype)

    a, b = jax.eval_shape(factors) if isinstance(weight, jax.ShapeDtypeStruct) else factors()
    return LoraWeight(weight, a, b, alpha, layout)
