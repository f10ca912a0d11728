"""On the benchmark's rows, the planner agrees with each framework's own step, in less memory."""

import pytest

from benchmarks import jax_contenders
from benchmarks.agreement import disagreement
from benchmarks.contender import Job

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize(
    ("row", "library", "batch", "length"),
    [
        ("nnx-top", "flax.nnx", 16, 64),
        ("equinox-top", "equinox", 16, 64),
        ("keras-lora", "keras_hub", 4, 32),
        ("keras-mobilenet", "keras_hub", 8, None),
    ],
)
def test_a_row(row, library, batch, length, tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("PLANNER_DISABLE", "compact")  # It would double the time to compile.
    pytest.importorskip(library)
    outputs, memory = [], []
    for name in ("planner", "jax"):
        contender = jax_contenders.load(Job(row, name, batch, length, str(tmp_path)))
        contender.prepare(None)
        outputs.append(contender.outputs(contender.step()))
        memory.append(contender.costs()["temp_bytes"])
    assert disagreement(*outputs) is None
    assert 2 * memory[0] < memory[1]
