import os

import jax
import pytest

# Several workers share a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if jax.default_backend() == "gpu":  # Its default, TF32, would fail the float32 tolerances.
    jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(autouse=True)
def no_switches(monkeypatch):
    """The switches of whoever runs the tests must not reach them."""
    for name in [name for name in os.environ if name.startswith("PLANNER_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def quick_compiles():
    """Tiny programs spend their time in LLVM's optimiser, which no result here depends on."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
