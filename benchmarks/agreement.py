"""Whether two contenders computed the same loss and gradients."""

import math
from collections.abc import Callable

import numpy as np

from benchmarks.contender import LOSS, Arrays

# Float32 rounding flips a few ReLUs and pooling winners, which moves a CNN's gradients the most.
TOLERANCE = 2e-3
ERROR_RATIO = 4  # the most that a contender may err against a wider type, in the reference's errors
# A gradient that is zero but for rounding (an attention key's bias) is judged against this share
# of the norm of all gradients.
SMALLEST_SHARE = 1e-4


def errors(outputs: Arrays, reference: Arrays) -> dict[str, float]:
    """Each array's distance from the reference's, relative to that one's norm."""
    norms = {path: float(np.linalg.norm(array)) for path, array in reference.items()}
    smallest = SMALLEST_SHARE * math.hypot(*(norms[path] for path in norms if path != LOSS))
    return {
        path: float(np.linalg.norm(outputs[path] - array))
        / max(norms[path], smallest, math.ulp(0.0))
        for path, array in reference.items()
    }


def disagreement(
    outputs: Arrays, reference: Arrays, in_wider_type: Callable[[], Arrays] | None = None
) -> str | None:
    """What is wrong with `outputs`, or None if nothing is.

    In bfloat16, or on an ill-conditioned job, the reference is itself far off. Then
    `in_wider_type` decides, if given.
    """
    if unmatched := sorted(outputs.keys() ^ reference.keys()):
        return f"only one side has a gradient for {', '.join(unmatched)}"
    for path, array in reference.items():
        if outputs[path].shape != array.shape:
            return f"{path} has shape {outputs[path].shape}, not {array.shape}"
        if not (np.isfinite(outputs[path]).all() and np.isfinite(array).all()):
            return f"{path} is not finite"
    apart = {path: error for path, error in errors(outputs, reference).items() if error > TOLERANCE}
    if apart and in_wider_type:
        exact = in_wider_type()
        own, allowed = errors(outputs, exact), errors(reference, exact)
        apart = {path: apart[path] for path in apart if own[path] > ERROR_RATIO * allowed[path]}
    path = max(apart, key=apart.__getitem__, default="")
    return f"{path} is off by {apart[path]:.1e} of its norm" if apart else None
