"""The weighted mean of gradients that `backward` gathers and `update` spends."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from planner.training.arrays import placed_like
from planner.training.regions import Region, common_region, compact, gather


class Pending(NamedTuple):
    """One leaf's gradient. `seen` is the sum of its weights, and broadcasts to `mean`."""

    region: Region
    mean: Any
    seen: NDArray[np.float64]


Gradients = Mapping[int, Pending]

_UNSEEN = np.zeros(())


def accumulated(
    held: Gradients,
    fresh: Mapping[int, Any],
    regions: Mapping[int, Region],
    weight: float,
    leaves: Sequence[Any],
) -> Gradients:
    """`held` with one more gradient in the mean. The arrays of `fresh` are used up."""
    earlier = {k: _moved(held[k], regions[k], leaves[k]) for k in fresh if k in held}
    means = dict(fresh)
    if earlier:
        shares = {
            k: np.asarray(weight / (old.seen + weight), old.mean.dtype)
            for k, old in earlier.items()
        }
        olds = {k: old.mean for k, old in earlier.items()}
        means |= _blend(olds, {k: fresh[k] for k in earlier}, shares)
    seen = {k: np.asarray(weight + (earlier[k].seen if k in earlier else 0.0)) for k in fresh}
    return {**held, **{k: Pending(regions[k], means[k], seen[k]) for k in fresh}}


def zeroed(held: Gradients) -> Gradients:
    return {k: Pending(old.region, jnp.zeros_like(old.mean), _UNSEEN) for k, old in held.items()}


def restricted(held: Gradients, selected: Mapping[int, Region], leaves: Sequence[Any]) -> Gradients:
    """`held` without what is now frozen."""
    return {
        k: _moved(old, region, leaves[k])
        for k, old in held.items()
        if k in selected
        for region in common_region(old.region, selected[k], leaves[k].shape)
    }


@functools.partial(jax.jit, donate_argnums=1)
def _blend(means: Any, fresh: Any, shares: Any) -> Any:
    return jax.tree.map(
        lambda old, new, share: old * (1 - share) + new * share, means, fresh, shares
    )


def _moved(old: Pending, region: Region, leaf: Any) -> Pending:
    if old.region == region:
        return old
    mean, seen = (gather([(old.region, x)], region, leaf.shape) for x in (old.mean, old.seen))
    return Pending(region, placed_like(mean, leaf), compact(seen))
