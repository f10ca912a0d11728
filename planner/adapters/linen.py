"""Flax Linen: variables are a plain dict, and the loss itself picks batch norm's mode."""

import contextlib
import sys
from collections.abc import Collection, Mapping
from typing import Any

import jax

from planner.adapters.base import Adapter
from planner.errors import PlanError
from planner.trees import leaf_paths


def refusing_frozen_batch_norm(
    parameters: Mapping[str, Any], trained: Collection[str] | None, data: Any
) -> contextlib.AbstractContextManager[Any]:
    """While it is open, a `BatchNorm` that trains none of `parameters` may not read the batch.

    Without `trained`, every one may.
    """
    if trained is None or "flax.linen" not in sys.modules:
        return contextlib.nullcontext()
    from flax import linen as nn

    paths = {id(leaf): path for path, leaf in parameters.items()}
    data_ids = set(map(id, jax.tree.leaves(data)))

    def is_frozen(module: Any) -> bool:
        own = jax.tree.leaves(module.variables.get("params", {}))
        if own and all(id(x) in paths or id(x) in data_ids or not _is_traced(x) for x in own):
            return not any(paths.get(id(leaf)) in trained for leaf in own)
        # They were cast or scanned over, or there are none and the layers around it decide.
        scope = module.path
        for depth in range(len(scope), len(scope) - 1 if own else -1, -1):
            if found := _under("/".join(scope[:depth]), parameters):
                return not any(path in trained for path in found)
        return False

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if isinstance(module, nn.BatchNorm) and context.method_name == "__call__":
            modes = module.use_running_average, kwargs.get("use_running_average"), *args[1:2]
            if not any(modes) and not module.is_initializing() and is_frozen(module):
                raise drift_error("/".join(module.path), Adapter.switch)
        return method(*args, **kwargs)

    guard: contextlib.AbstractContextManager[Any] = nn.intercept_methods(intercept)
    return guard


def frozen_statistics(
    state: Any, paths: Collection[str], trained: Collection[str] | None
) -> dict[int, str]:
    """The leaves of `state` that Linen's names tie to frozen batch norm, each with its layer.

    They tell of a layer that does not run again, as it is in a `jit` that has been traced before.
    """
    has_collection = any("/batch_stats/" in f"/{path}" for path in paths)
    found = {}
    for k, path in enumerate(leaf_paths(state) if trained is not None else ()):
        _, collection, inner = f"/{path}".rpartition("/batch_stats/")
        layer, _, key = inner.removeprefix("/").rpartition("/")
        is_linens = has_collection or collection or "BatchNorm" in layer
        own = _under(layer, paths) if is_linens and layer and key in ("mean", "var") else []
        own = [path for path in own if path.endswith((f"{layer}/scale", f"{layer}/bias"))]
        if own and trained is not None and not any(path in trained for path in own):
            found[k] = layer
    return found


def drift_error(layer: str, switch: str) -> PlanError:
    return PlanError(
        f"The batch norm {layer!r} is frozen, wholly or in some layers of a stack, but the loss "
        f"runs it in training mode, so its statistics would drift. Have the loss run it with "
        f"{switch}, or give the Trainer adapt_statistics=True to let them adapt."
    )


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _under(scope: str, paths: Collection[str]) -> list[str]:
    """The paths in which `scope` comes first, as deeper layers may have the same name."""
    depths = {
        path: before.count("/")
        for path in paths
        for before, found, _ in [f"/{path}".partition(f"/{scope}/" if scope else "/")]
        if found
    }
    least = min(depths.values(), default=0)
    return [path for path, depth in depths.items() if depth == least]
