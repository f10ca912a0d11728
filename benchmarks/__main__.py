"""Time one training step of each row, for the planner and its peers.

Where JAX has a GPU, the rows sized for one run there by default; all others run on the CPU.
Every contender's loss and gradients are checked against partitioned JAX's ("jax") first. A step's
time is the median over rounds in which the contenders take turns. Working memory is XLA's
temporaries; peak resident memory is the whole process's during the timed steps. The floor is the
plan's operations at the rate of a large matmul. The tables go to standard output as Markdown.
"""

import argparse
import sys
from collections.abc import Sequence
from functools import partial

from benchmarks import machine, report
from benchmarks.arguments import positive, program
from benchmarks.contender import CONTENDERS
from benchmarks.gpu_race import race_on_gpu
from benchmarks.race import Settings, race
from benchmarks.rows import ROWS


def parse(argv: Sequence[str] | None) -> tuple[list[str], Settings]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "rows",
        nargs="*",
        metavar="row",
        help=f"any of {', '.join(ROWS)} (default: the device's)",
    )
    add("--contenders", default=",".join(CONTENDERS), help="comma-separated (default: %(default)s)")
    add("--batch", type=positive, help="examples a step, in place of each row's own")
    add("--length", type=positive, help="tokens a sequence, in place of each text row's own")
    add("--budget", help="the planner's memory_budget: bytes, or a size such as 512MiB")
    add(
        "--rounds", type=positive, default=Settings.rounds, help="turns each (default: %(default)s)"
    )
    python = partial(add, type=program, default=sys.executable, metavar="PATH")
    python("--torch-python", help="the Python that has PyTorch")
    python("--frameworks-python", help="the Python that has Flax, Equinox and KerasHub")
    add("--rows-at-once", type=positive, default=1, help="on a GPU, rows that compile together")
    options = parser.parse_args(argv)

    contenders = list(dict.fromkeys(options.contenders.split(",")))
    for kind, given, known in (("row", options.rows, ROWS), ("contender", contenders, CONTENDERS)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"no {kind} is called {unknown[0]!r}; choose from {', '.join(known)}")

    at_hand = machine.device()
    rows = list(dict.fromkeys(options.rows)) or [r for r in ROWS if ROWS[r].device == at_hand]
    if others := [row for row in rows if ROWS[row].device != ROWS[rows[0]].device]:
        parser.error(f"{rows[0]!r} and {others[0]!r} are for different devices; run them apart")

    budget = options.budget
    settings = Settings(
        contenders=contenders,
        batch=options.batch,
        length=options.length,
        budget=int(budget) if budget and budget.isdecimal() else budget,
        rounds=options.rounds,
        torch_python=options.torch_python,
        frameworks_python=options.frameworks_python,
        device=at_hand if ROWS[rows[0]].device == at_hand else "cpu",
        rows_at_once=options.rows_at_once,
    )
    return rows, settings


def main(argv: Sequence[str] | None = None) -> int:
    rows, settings = parse(argv)
    if settings.device == "gpu":
        results = race_on_gpu(rows, settings)
    else:
        results = {row: race(row, settings) for row in rows}
    rate = machine.matmul_rate(settings.device)
    description = machine.description(settings.device)
    print(f"{description}; a large matmul runs at {rate / 1e9:,.0f} GFLOP/s.\n")
    print(report.render(results, rate))
    return 1 if report.failures(results) else 0


if __name__ == "__main__":
    sys.exit(main())
