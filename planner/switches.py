"""The environment variables that change how a plan is made."""

import os
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

from planner.errors import PlanError, did_you_mean

PASS_NAMES = (
    "prune",
    "simplify",
    "split",
    "reorder",
    "share",
    "narrow",
    "lower",
    "recompute",
    "shard",
    "tile",
    "compact",
    "stage",
)

_OFF = ("", "0", "false")
_ON = ("1", "true")


@dataclass(frozen=True)
class Switches:
    disabled: frozenset[str] = frozenset()
    dump_folder: Path | None = None


_NAMES = ("PLANNER_NO_PRUNE", "PLANNER_DISABLE", "PLANNER_DUMP")
_KEYS = tuple(map(os.environ.encodekey, _NAMES))


def raw_switches() -> Hashable:
    """Changes whenever a switch does. It is read on every call of a step."""
    # An unset name costs `os.environ.get` an exception, which is a tenth of a tiny step.
    get = os.environ._data.get  # type: ignore[attr-defined]
    return get(_KEYS[0]), get(_KEYS[1]), get(_KEYS[2])


def read_switches(prune: bool | None) -> Switches:
    """`prune`, unless None, overrides `PLANNER_NO_PRUNE`."""
    no_prune, disable, dump = (os.environ.get(name, "").strip() for name in _NAMES)
    if no_prune.lower() not in _OFF + _ON:
        raise PlanError(
            f"PLANNER_NO_PRUNE={no_prune!r} means nothing. "
            "Set it to 1 or true to turn pruning off; to 0, false or nothing to leave it on."
        )
    names = [] if disable.lower() in _OFF else disable.lower().replace(",", " ").split()
    for name in names:
        if name not in PASS_NAMES:
            raise PlanError(
                f"PLANNER_DISABLE names {name!r}, which is not one of the passes "
                f"({', '.join(PASS_NAMES)}){did_you_mean(name, PASS_NAMES)}"
            )
    if prune is None:
        prune = no_prune.lower() in _OFF
    folder = None if dump.lower() in _OFF else Path(dump).expanduser()
    return Switches(frozenset(names if prune else PASS_NAMES), folder)
