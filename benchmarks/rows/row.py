"""What a row of the benchmark consists of, on its JAX side."""

from collections.abc import Callable
from dataclasses import dataclass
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
    params: Params
    args: tuple[jax.Array, ...]
    trainable: Any
    # Plain JAX differentiates whole leaves only. Where parts train, this gives the same job with
    # those parts cut out into leaves of their own, under the same paths.
    with_whole_leaves: "Callable[[], Row] | None" = None
    hand_tuned: Step | None = None
    # How many terms the loss of some examples is the mean of.
    count_terms: Callable[..., Any] = lambda first, *rest: len(first)
