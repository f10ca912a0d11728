"""What a row of the benchmark consists of, on its JAX side."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax

from examples.layers import Params
from examples.partitioned import Loss

# (params, *args) -> (loss, gradients keyed by path)
Step = Callable[..., tuple[jax.Array, Params]]


@dataclass(frozen=True)
class Row:
    """One fine-tuning job: `loss(params, *args)`, and `trainable` as the planner takes it."""

    loss: Loss
    params: Any
    args: tuple[jax.Array, ...]
    trainable: Any
    # Plain JAX differentiates whole leaves only. Where parts train, this gives the same job with
    # those parts cut out into leaves of their own, under the same paths.
    with_whole_leaves: "Callable[[], Row] | None" = None
    hand_tuned: Step | None = None
    # For a framework's model: its own jitted step, which is the reference, then the operands.
    own_step: tuple[Any, ...] | None = None
    # How many terms the loss of some examples is the mean of.
    count_terms: Callable[..., Any] = lambda first, *rest: len(first)


def as_shapes(make: Callable[[], Row], sharding: jax.sharding.Sharding | None = None) -> Row:
    """A row with shapes in place of arrays, so that it takes no memory."""
    made = []

    def arrays() -> tuple[Any, Any]:
        made.append(make())
        return made[0].params, made[0].args

    params, args = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), jax.eval_shape(arrays)
    )
    return replace(made[0], params=params, args=args)
