"""The results as Markdown: every measurement, the planner's ratios, and the failures."""

from collections.abc import Callable
from statistics import geometric_mean

from benchmarks.contender import PEERS, REFERENCE
from benchmarks.markdown import figure, ratio, table
from benchmarks.race import Result
from benchmarks.rows import ROWS

RowResults = dict[str, Result]
MILLISECOND = 1e-3
MIB = 2**20


def measurements(results: dict[str, RowResults], matmul_rate: float) -> str:
    header = [
        "row",
        "contender",
        "step, ms",
        "floor, ms",
        "working, MiB",
        "peak resident, MiB",
        "first step, s",
    ]
    lines = []
    for row, by_contender in results.items():
        for name, result in by_contender.items():
            floor = result.flops / matmul_rate if name == "planner" and result.flops else None
            lines.append(
                [
                    row,
                    name,
                    "failed" if result.error else figure(result.step_seconds, MILLISECOND),
                    figure(floor, MILLISECOND),
                    figure(result.temp_bytes, MIB),
                    figure(result.resident_bytes, MIB),
                    figure(result.first_step_seconds),
                ]
            )
    return table(header, lines, text_columns=2)


def quotient(results: RowResults, measure: str, above: str, below: str) -> float | None:
    numerator, denominator = (getattr(results.get(name), measure, None) for name in (above, below))
    return numerator / denominator if numerator and denominator else None


def speed_over(results: RowResults, *others: str) -> float | None:
    """The planner's speed over that of the fastest of the others that were entered."""
    speeds = [
        quotient(results, "step_seconds", name, "planner") for name in others if name in results
    ]
    # With one of them failed, nobody knows which is the fastest.
    return min(filter(None, speeds)) if speeds and all(speeds) else None


RATIOS: dict[str, Callable[[RowResults], float | None]] = {
    "speed over fastest peer": lambda results: speed_over(results, *PEERS),
    "over jax": lambda results: speed_over(results, REFERENCE),
    "over hand-tuned": lambda results: speed_over(results, "hand-tuned"),
    "less memory than jax": lambda results: quotient(results, "temp_bytes", REFERENCE, "planner"),
    "first step over jax's": lambda results: quotient(
        results, "first_step_seconds", "planner", REFERENCE
    ),
}


def ratios(results: dict[str, RowResults]) -> str:
    values = {row: [compute(results[row]) for compute in RATIOS.values()] for row in results}
    counted = [row for row in values if ROWS[row].in_mean]
    lines = [[row, *map(ratio, values[row])] for row in counted]
    if counted:
        # A mean that left out a failed row would flatter, so there is none.
        columns = zip(*(values[row] for row in counted), strict=True)
        means = [geometric_mean(column) if all(column) else None for column in columns]
        device = ROWS[counted[0]].device
        total = sum(spec.in_mean and spec.device == device for spec in ROWS.values())
        lines.append([f"**geometric mean, {len(counted)} of {total} rows**", *map(ratio, means)])
    lines += [[row, *map(ratio, values[row])] for row in values if row not in counted]
    return table(["planner on", *RATIOS], lines)


def failures(results: dict[str, RowResults]) -> list[str]:
    return [
        f"- {name} failed on {row}: {' '.join(result.error.split())}"
        for row, by_contender in results.items()
        for name, result in by_contender.items()
        if result.error
    ]


def render(results: dict[str, RowResults], matmul_rate: float) -> str:
    sections = [measurements(results, matmul_rate)]
    entered = {name for by_contender in results.values() for name in by_contender}
    if "planner" in entered:
        peers = ", ".join(name for name in PEERS if name in entered) or "none"
        sections += [ratios(results), f"Peers in this run: {peers}."]
    if failed := failures(results):
        sections.append("\n".join(failed))
    return "\n\n".join(sections)
