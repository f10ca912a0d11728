"""Lists of names, for messages."""

from collections.abc import Iterable, Sequence

_MOST_SHOWN = 8


def some_names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_SHOWN} more" if len(names) > _MOST_SHOWN else ""
    return ", ".join(map(repr, names[:_MOST_SHOWN])) + more


def key_difference(expected: Iterable[str], found: Iterable[str]) -> str:
    """A clause on the names that `found` lacks and adds, or nothing if they are the same."""
    expected, found = set(expected), set(found)
    missing, extra = sorted(expected - found), sorted(found - expected)
    clauses = [f"is missing {some_names(missing)}"] if missing else []
    return " and ".join(clauses + ([f"has the extra {some_names(extra)}"] if extra else []))
