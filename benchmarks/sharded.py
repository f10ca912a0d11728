"""Times rows of the benchmark with their batch split over virtual CPU devices."""

import argparse
from dataclasses import replace
from typing import Any

import jax

from benchmarks import rows
from benchmarks.agreement import disagreement
from benchmarks.arguments import positive
from benchmarks.jax_contenders import PlainJax, Planned
from examples.partitioned import PartitionedStep
from examples.timing import seconds_in_turn
from planner.report.table import format_bytes
from planner.sharding.traffic import collectives


def data_parallel(row: rows.Row) -> rows.Row:
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    params = jax.device_put(row.params, jax.NamedSharding(mesh, jax.P()))
    return replace(
        row, params=params, args=jax.device_put(row.args, jax.NamedSharding(mesh, jax.P("data")))
    )


def race(name: str, batch: int | None, length: int | None, rounds: int) -> list[str]:
    """A line of the table for partitioned JAX, and one for the planner."""
    row = rows.build(name, batch=batch, length=length)
    plain = data_parallel(row.with_whole_leaves() if row.with_whole_leaves else row)
    step = PartitionedStep(plain.loss, plain.params, plain.trainable)
    operands = step.trainable, step.frozen, *plain.args
    reference, planned = PlainJax(step.jitted, *operands), Planned(data_parallel(row), prune=True)
    planned.prepare(None)
    if fault := disagreement(planned.outputs(planned.step()), reference.outputs(reference.step())):
        raise SystemExit(f"On {name}, the planner differs from JAX: {fault}.")
    seconds = seconds_in_turn({"jax": reference.step, "planner": planned.step}, rounds=rounds)
    programs: dict[str, Any] = {
        "jax": step.jitted.lower(*operands).compile(),
        "planner": planned.plan.compiled,
    }
    return [
        f"| {name} | {who} | {1000 * seconds[who]:.0f} | {seconds['jax'] / seconds[who]:.2f}x "
        f"| {format_bytes(compiled.memory_analysis().temp_size_in_bytes)} "
        f"| {format_bytes(sum(each.bytes_sent for each in collectives(compiled)))} |"
        for who, compiled in programs.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=list(rows.ROWS), default=["encoder-top"])
    parser.add_argument("--devices", type=positive, default=4)
    parser.add_argument("--batch", type=positive, help="instead of each row's own")
    parser.add_argument("--length", type=positive, help="instead of each row's own")
    parser.add_argument("--rounds", type=positive, default=9)
    options = parser.parse_args()
    for name in options.rows:
        if (options.batch or rows.ROWS[name].batch) % options.devices:
            parser.error(f"{options.devices} devices do not divide {name}'s batch; give --batch")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", options.devices)
    print("| row | step | ms | speed | working memory a device | sent a device |")
    print("| --- " * 6 + "|")
    for name in options.rows:
        print(*race(name, options.batch, options.length, options.rounds), sep="\n", flush=True)


if __name__ == "__main__":
    main()
