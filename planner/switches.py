"""The environment variables that change how a plan is made."""

import os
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
    "tile",
    "compact",
)

_OFF = ("", "0", "false")
_ON = ("1", "true")


@dataclass(frozen=True)
class Switches:
    disabled: frozenset[str] = frozenset()
    dump_folder: Path | None = None


def raw_switches() -> tuple[str, str, str]:
    get = os.environ.get
    return get("PLANNER_NO_PRUNE", ""), get("PLANNER_DISABLE", ""), get("PLANNER_DUMP", "")


def read_switches(prune: bool | None) -> Switches:
    """`prune`, unless None, overrides `PLANNER_NO_PRUNE`."""
    no_prune, disable, dump = (text.strip() for text in raw_switches())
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
