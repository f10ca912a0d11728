"""Timing that stays fair on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Mapping


def mean_seconds(function: Callable[[], object], at_least: float = 0.0) -> float:
    """The mean time of a call, over one call or as many as fill `at_least` seconds."""
    calls, start = 0, time.perf_counter()
    while True:
        function()
        calls += 1
        if (elapsed := time.perf_counter() - start) >= at_least:
            return elapsed / calls


def seconds_in_turn(
    functions: Mapping[str, Callable[[], object]], *, rounds: int, at_least: float = 0.0
) -> dict[str, float]:
    """Each function's median time over rounds in which all take a turn, after one to warm up."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(1 + rounds):
        for name, function in functions.items():
            times[name].append(mean_seconds(function, at_least))
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
