"""One contender on one row, in a process of its own so that its memory and first step are its own.

Each line of standard input is a JSON command, answered by one line of JSON.
"""

import json
import os
import sys
import time
import traceback
from typing import Any

from benchmarks import resident
from benchmarks.contender import TORCH_CONTENDERS, Contender, Job, save_arrays
from examples.timing import mean_seconds

SHORTEST_TURN_SECONDS = 0.2


class Commands:
    def load(self, **job: Any) -> dict[str, Any]:
        self.job = Job(**job)
        self.contender: Contender
        # Only one of the two frameworks need be installed for this Python.
        if self.job.contender in TORCH_CONTENDERS:
            from benchmarks.pytorch.contender import load

            self.contender = load(self.job)
        else:
            from benchmarks import jax_contenders

            self.contender = jax_contenders.load(self.job)
        return {}

    def prepare(self, budget: int | str | None) -> dict[str, Any]:
        start = time.perf_counter()
        self.contender.prepare(budget)
        if self.job.device == "gpu":
            self.contender.compile()
        self.preparing_seconds = time.perf_counter() - start
        return {}

    def first_step(self) -> dict[str, Any]:
        start = time.perf_counter()
        result = self.contender.step()
        seconds = time.perf_counter() - start + self.preparing_seconds
        save_arrays(self.job.outputs_file, self.contender.outputs(result))
        costs = self.contender.costs()
        del result
        # Converting a checkpoint can take more memory than a step does.
        self.peak_is_of_steps = resident.reset_peak()
        return {"first_step_seconds": seconds, **costs}

    def take_turn(self) -> dict[str, Any]:
        return {
            "seconds": mean_seconds(self.contender.step, SHORTEST_TURN_SECONDS),
            "resident_bytes": resident.peak_bytes() if self.peak_is_of_steps else None,
        }


def main() -> None:
    # Whatever a library prints goes to standard error, and cannot pass for an answer.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    commands = Commands()
    for line in sys.stdin:
        name, arguments = json.loads(line)
        try:
            answer = getattr(commands, name)(**arguments)
        except Exception as error:
            traceback.print_exc()
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
