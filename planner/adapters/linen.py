"""Flax Linen: variables are a plain dict, and the loss itself picks batch norm's mode."""

import contextlib
import sys
from collections.abc import Collection, Mapping
from typing import Any

import jax

from planner.errors import PlanError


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
                raise drift_error("/".join(module.path), "use_running_average=True")
        return method(*args, **kwargs)

    guard: contextlib.AbstractContextManager[Any] = nn.intercept_methods(intercept)
    return guard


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
