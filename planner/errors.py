"""The library's errors and warnings."""

import difflib
import inspect
import os
import traceback
import warnings
from collections.abc import Iterable


class PlanError(Exception):
    """The base of every error that the library raises. It says where, why and what to do."""


class GradientMismatchError(PlanError):
    """`Plan.check` found a result that differs from plain JAX's."""


class PlanWarning(UserWarning):
    """A plan was made, but probably not the one that was meant."""


def warn(message: str) -> None:
    """Issues a `PlanWarning` at the nearest line that is the user's, however deep the call."""
    package = os.path.dirname(__file__) + os.sep
    level = 1
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if not frame.f_code.co_filename.startswith(package):
            break
        level += 1
    warnings.warn(message, PlanWarning, stacklevel=level)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A clause that offers the closest known names, or nothing."""
    close = difflib.get_close_matches(name, list(dict.fromkeys(known)), n=3, cutoff=0.6)
    return f"; did you mean {' or '.join(map(repr, close))}?" if close else "."
