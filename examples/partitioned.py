"""The baseline: plain JAX that differentiates with respect to the trainable leaves alone."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import jax

from examples.layers import Params

Loss = Callable[..., jax.Array]


def leaves_by_path(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(keys, simple=True, separator="/"): leaf
        for keys, leaf in jax.tree.leaves_with_path(tree)
    }


def is_selected(path: str, patterns: Sequence[str]) -> bool:
    """Whether the last pattern to match the path, or a parent of it, is one without a "!"."""
    for pattern in reversed(patterns):
        glob = pattern.removeprefix("!")
        if fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}/*"):
            return glob == pattern
    return False


def partition(
    params: Params, patterns: Sequence[str]
) -> tuple[Params, Params, Callable[[Params, Params], Params]]:
    """The trainable and the frozen leaves by path, and a function that joins them again."""
    leaves, structure = leaves_by_path(params), jax.tree.structure(params)
    paths = list(leaves)
    trainable = {path: leaves[path] for path in paths if is_selected(path, patterns)}
    frozen = {path: leaves[path] for path in paths if path not in trainable}

    def join(trainable: Params, frozen: Params) -> Params:
        joined = trainable | frozen
        tree: Params = jax.tree.unflatten(structure, [joined[path] for path in paths])
        return tree

    return trainable, frozen, join


class PartitionedStep:
    """`jax.jit(jax.value_and_grad(...))` over the leaves that `patterns` select, keyed by path."""

    def __init__(self, loss: Loss, params: Params, patterns: Sequence[str]) -> None:
        self.trainable, self.frozen, join = partition(params, patterns)

        def partitioned_loss(trainable: Params, frozen: Params, *args: Any) -> jax.Array:
            return loss(join(trainable, frozen), *args)

        self.jitted = jax.jit(jax.value_and_grad(partitioned_loss))

    def __call__(self, *args: Any) -> Any:
        return self.jitted(self.trainable, self.frozen, *args)

    def temp_bytes(self, *args: Any) -> int:
        return temp_bytes(self.jitted, self.trainable, self.frozen, *args)


def temp_bytes(jitted: Any, *args: Any) -> int:
    """A jitted function's working memory: XLA's own count of its temporaries."""
    return int(jitted.lower(*args).compile().memory_analysis().temp_size_in_bytes)
