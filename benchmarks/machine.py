"""What the figures were measured on."""

import os
import platform
import re
from pathlib import Path

import jax
import jax.numpy as jnp

from examples.timing import mean_seconds

MATMULS = {"cpu": (2048, jnp.float32), "gpu": (8192, jnp.bfloat16)}


def device() -> str:
    """The kind that JAX would use. This process then takes no more of a GPU than it needs."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return "gpu" if jax.default_backend() == "gpu" else "cpu"


def description(device: str = "cpu") -> str:
    card = f"{jax.devices()[0].device_kind}, " if device == "gpu" else ""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return (
        f"{card}{model[1] if model else platform.machine()}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}, JAX {jax.__version__}"
    )


def matmul_rate(device: str = "cpu") -> float:
    """The best operations a second that a large matmul reaches, in the rows' own type."""
    size, dtype = MATMULS[device]
    with jax.default_device(jax.devices(device)[0]):
        matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
        best = min(mean_seconds(lambda: (matrix @ matrix).block_until_ready()) for _ in range(10))
    return 2 * size**3 / best
