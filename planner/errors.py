"""The library's errors and warnings."""

import difflib
from collections.abc import Iterable


class PlanError(Exception):
    """The base of every error that the library raises. It says where, why and what to do."""


class GradientMismatchError(PlanError):
    """`Plan.check` found a result that differs from plain JAX's."""


class PlanWarning(UserWarning):
    """A plan was made, but probably not the one that was meant."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A clause that offers the closest known names, or nothing."""
    close = difflib.get_close_matches(name, list(dict.fromkeys(known)), n=3, cutoff=0.6)
    return f"; did you mean {' or '.join(map(repr, close))}?" if close else "."
