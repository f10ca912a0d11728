"""The benchmark's handle on a worker."""

import json
import os
import subprocess
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.contender import Job

REPOSITORY = Path(__file__).parent.parent
EXIT_SECONDS = 10


class ContenderError(Exception):
    """A contender raised, died, or gave other gradients than the reference."""


class WorkerProcess:
    """Starts loading its job at once; `answer()` waits for that."""

    def __init__(self, job: Job, python: str) -> None:
        self.job = job
        environment = os.environ | {
            "JAX_PLATFORMS": "cuda" if job.device == "gpu" else "cpu",
            # Workers share a GPU, and plain JAX may need nearly all of it for its turn.
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.95",
            # A first step must not find an earlier run's compiled code.
            "JAX_ENABLE_COMPILATION_CACHE": "false",
            "TORCHINDUCTOR_CACHE_DIR": str(Path(job.folder, "inductor")),
            "KERAS_BACKEND": "jax",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "TRANSFORMERS_VERBOSITY": "error",
        }
        try:
            self.process = subprocess.Popen(
                [python, "-m", "benchmarks.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=REPOSITORY,
                env=environment,
                text=True,
            )
        except OSError as error:
            raise ContenderError(f"cannot run {python}: {error}") from error
        self.send("load", **asdict(job))

    def send(self, command: str, **arguments: Any) -> None:
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):  # `answer` reports a dead worker.
            print(json.dumps([command, arguments]), file=self.process.stdin, flush=True)

    def answer(self) -> dict[str, Any]:
        assert self.process.stdout is not None
        line = self.process.stdout.readline()
        if not line:
            raise ContenderError(f"the worker ended with status {self.process.wait()}")
        answer: dict[str, Any] = json.loads(line)
        if "error" in answer:
            raise ContenderError(answer["error"])
        return answer

    def ask(self, command: str, **arguments: Any) -> dict[str, Any]:
        self.send(command, **arguments)
        return self.answer()

    def close(self) -> None:
        """End the worker's input, so that it can stop its own compilers before it goes."""
        try:
            self.process.communicate(timeout=EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.communicate()
