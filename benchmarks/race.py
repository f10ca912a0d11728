"""Run one row: start its contenders, check their gradients, then time them in turn."""

import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace

from benchmarks.agreement import disagreement
from benchmarks.contender import (
    CONTENDERS,
    REFERENCE,
    TORCH_CONTENDERS,
    WIDE,
    Arrays,
    Job,
    load_arrays,
)
from benchmarks.rows import ROWS
from benchmarks.worker_process import ContenderError, WorkerProcess


@dataclass(frozen=True)
class Settings:
    contenders: Sequence[str] = CONTENDERS
    batch: int | None = None
    length: int | None = None
    budget: int | str | None = None
    rounds: int = 5
    torch_python: str = sys.executable
    frameworks_python: str = sys.executable
    device: str = "cpu"
    rows_at_once: int = 1


@dataclass
class Result:
    first_step_seconds: float | None = None
    temp_bytes: int | None = None
    flops: int | None = None
    resident_bytes: int | None = None
    turns: list[float] = field(default_factory=list)
    error: str | None = None

    @property
    def step_seconds(self) -> float | None:
        return statistics.median(self.turns) if self.turns else None


class Race:
    def __init__(self, row: str, settings: Settings, cleanup: ExitStack) -> None:
        self.row, self.settings, self.cleanup = row, settings, cleanup
        self.folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="benchmark-"))
        absent = [] if ROWS[row].has_hand_tuned else ["hand-tuned"]
        absent += TORCH_CONTENDERS if ROWS[row].is_from_framework else ()
        self.entered = [name for name in settings.contenders if name not in absent]
        # The reference takes its first step even when it is not timed.
        self.results = {name: Result() for name in (REFERENCE, *self.entered)}
        self.workers: dict[str, WorkerProcess] = {}
        is_apart = ROWS[row].is_from_framework
        self.jax_python = settings.frameworks_python if is_apart else sys.executable

    def run(self) -> dict[str, Result]:
        self.load_all()
        self.for_each(self.results, self.prepare_and_step)
        for _ in range(self.settings.rounds):
            self.for_each(self.entered, self.take_turn)
        return self.shown_results()

    def load_all(self) -> None:
        # Loading is not timed, so it overlaps; PyTorch's needs the files that the reference writes.
        self.load([name for name in self.results if name not in TORCH_CONTENDERS])
        self.load([name for name in self.results if name in TORCH_CONTENDERS])

    def shown_results(self) -> dict[str, Result]:
        shown = self.entered + [name for name in self.results if self.results[name].error]
        return {name: self.results[name] for name in shown}

    def for_each(self, names: Iterable[str], action: Callable[[str], object]) -> None:
        """Do something for each contender still in the race, and drop those for which it fails."""
        for name in [name for name in names if self.results[name].error is None]:
            try:
                action(name)
            except ContenderError as error:
                self.results[name] = Result(error=str(error))
                progress(f"{self.row}: {name} failed: {error}")

    def load(self, names: list[str]) -> None:
        self.for_each(names, self.start)
        self.for_each(names, lambda name: self.workers[name].answer())

    def start(self, name: str) -> None:
        self.require_reference()
        settings = self.settings
        job = Job(self.row, name, settings.batch, settings.length, self.folder, settings.device)
        python = settings.torch_python if name in TORCH_CONTENDERS else self.jax_python
        self.workers[name] = WorkerProcess(job, python)
        self.cleanup.callback(self.workers[name].close)

    def require_reference(self) -> None:
        if self.results[REFERENCE].error is not None:
            raise ContenderError(f"cannot be checked, since {REFERENCE} failed")

    def budget(self) -> int | str | None:
        divisor, reference = ROWS[self.row].budget_divisor, self.results[REFERENCE].temp_bytes
        if self.settings.budget is None and divisor and reference:
            return reference // divisor
        return self.settings.budget

    def prepare_and_step(self, name: str) -> None:
        self.start_preparing(name)
        self.workers[name].answer()
        self.first_step(name)

    def start_preparing(self, name: str) -> None:
        self.require_reference()
        self.workers[name].send("prepare", budget=self.budget() if name == "planner" else None)

    def first_step(self, name: str) -> None:
        self.require_reference()
        progress(f"{self.row}: first step of {name}")
        worker = self.workers[name]
        answer = worker.ask("first_step")
        reference = load_arrays(self.workers[REFERENCE].job.outputs_file)
        if problem := disagreement(
            load_arrays(worker.job.outputs_file), reference, self.in_wider_type
        ):
            raise ContenderError(f"wrong result: {problem}")
        self.results[name] = Result(**answer)

    def in_wider_type(self) -> Arrays:
        job = replace(self.workers[REFERENCE].job, contender=WIDE)
        if not job.outputs_file.exists():
            with closing(WorkerProcess(job, self.jax_python)) as worker:
                worker.answer()
                worker.ask("prepare", budget=None)
                worker.ask("first_step")
        return load_arrays(job.outputs_file)

    def take_turn(self, name: str) -> None:
        answer = self.workers[name].ask("take_turn")
        self.results[name].turns.append(answer["seconds"])
        self.results[name].resident_bytes = answer["resident_bytes"]


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def race(row: str, settings: Settings) -> dict[str, Result]:
    with ExitStack() as cleanup:
        return Race(row, settings, cleanup).run()
