"""What the figures were measured on."""

import os
import platform
import re
from pathlib import Path

import jax
import numpy as np

from examples.timing import mean_seconds

MATMUL_SIZE = 2048


def description() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}, JAX {jax.__version__}"
    )


def matmul_rate() -> float:
    """The best operations a second that a large float32 matmul reaches on the CPU."""
    matrix = jax.device_put(np.ones((MATMUL_SIZE, MATMUL_SIZE), np.float32), jax.devices("cpu")[0])
    best = min(mean_seconds(lambda: (matrix @ matrix).block_until_ready()) for _ in range(10))
    return 2 * MATMUL_SIZE**3 / best
