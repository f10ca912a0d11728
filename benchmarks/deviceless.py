"""Compile the GPU's rows for an H100 with no GPU at hand, and compare their working memory.

It needs JAX's CUDA plugin (`pip install "jax[cuda13]"`). Nothing runs, so nothing is timed, and
products go to cuBLAS untuned.
"""

import argparse
import os
from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any

import jax
from jax.experimental import topologies

import planner
from benchmarks import rows
from benchmarks.markdown import figure, ratio, table
from benchmarks.race import progress
from benchmarks.report import MIB
from benchmarks.rows.row import as_shapes
from examples.partitioned import PartitionedStep

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 13 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  l2_cache_size: 52428800 device_memory_size: 84978434048 memory_bandwidth: 3352320000000
}
"""
BUDGET_DIVISOR = 4


def compare(name: str, device: Any) -> tuple[float, int, int, int]:
    """The share of operations left, and the bytes of JAX, the plan, and a plan under a budget."""
    row = as_shapes(lambda: rows.build(name), jax.sharding.SingleDeviceSharding(device))
    step = PartitionedStep(row.loss, row.params, row.trainable)
    plain = step.temp_bytes(*row.args)
    progress(f"{name}: JAX needs {figure(plain, MIB)} MiB")
    reports = []
    for budget in (None, plain // BUDGET_DIVISOR):
        options = {"trainable": row.trainable, "memory_budget": budget}
        reports.append(planner.compile(row.loss, row.params, *row.args, **options).report)
        progress(f"{name}: the plan needs {figure(reports[-1].temp_bytes, MIB)} MiB")
    pruned = next(cost.flops for cost in reports[0].passes if cost.name == "prune")
    return reports[0].flops / pruned, plain, reports[0].temp_bytes, reports[1].temp_bytes


def main(argv: Sequence[str] | None = None) -> None:
    known = [name for name, spec in rows.ROWS.items() if spec.device == "gpu"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.deviceless", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="row", help=f"any of {', '.join(known)}")
    names = parser.parse_args(argv).rows or known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"no row is called {unknown[0]!r}; choose from {', '.join(known)}")

    os.environ["XLA_FLAGS"] = "--xla_gpu_enable_triton_gemm=false --xla_gpu_autotune_level=0"
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_platforms", "cpu")
    card = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1")
    header = ["row", "operations", "JAX, MiB", "planner", "less by", "under a budget", "less by"]
    lines, savings = [], []
    for name in names:
        share, plain, *planned = compare(name, card.devices[0])
        savings.append([plain / nbytes for nbytes in planned])
        cells = (cell for n in planned for cell in (figure(n, MIB), ratio(plain / n)))
        lines.append([name, f"{share:.0%}", figure(plain, MIB), *cells])
    default, tight = (ratio(geometric_mean(column)) for column in zip(*savings, strict=True))
    print(table(header, [*lines, ["**geometric mean**", "", "", "", default, "", tight]]))


if __name__ == "__main__":
    main()
