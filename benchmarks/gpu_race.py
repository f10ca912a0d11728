"""Run rows on a GPU, whose memory has no room for contenders to take turns.

They compile side by side. Then each has the card alone for all its rounds, and ends.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from benchmarks.contender import WIDE
from benchmarks.race import Race, Result, Settings, progress


class GpuRace(Race):
    def compile_all(self) -> None:
        # No two programs agree closely in bfloat16, so the wider type is always needed.
        self.results = {WIDE: Result(), **self.results}
        self.load_all()
        self.for_each(self.results, self.start_preparing)
        self.for_each(self.results, lambda name: self.workers[name].answer())
        progress(f"{self.row}: compiled")

    def run_each(self) -> dict[str, Result]:
        for name in self.results:
            self.for_each([name], self.run_alone)
            if name in self.workers:
                self.workers[name].close()
        return self.shown_results()

    def run_alone(self, name: str) -> None:
        if name == WIDE:
            self.workers[name].ask("first_step")
            return
        self.first_step(name)
        for _ in range(self.settings.rounds if name in self.entered else 0):
            self.take_turn(name)
        if seconds := self.results[name].step_seconds:
            progress(f"{self.row}: {name} takes {1e3 * seconds:.1f} ms")


def race_on_gpu(rows: Sequence[str], settings: Settings) -> dict[str, dict[str, Result]]:
    results: dict[str, dict[str, Result]] = {}
    for start in range(0, len(rows), settings.rows_at_once):
        with ExitStack() as cleanup:
            group = rows[start : start + settings.rows_at_once]
            races = [GpuRace(row, settings, cleanup) for row in group]
            with ThreadPoolExecutor(len(races)) as threads:
                list(threads.map(GpuRace.compile_all, races))
            results |= {race.row: race.run_each() for race in races}
    return results
