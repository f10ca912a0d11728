import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import jax
from flax import nnx
from tests.frameworks.common import assert_same
from tests.frameworks.test_nnx import X, Net, trainer_of

def trained(mesh):
    trainer = trainer_of(Net(), mesh=mesh)
    trainer.step(X)
    trainer.set_trainable("head")
    trainer.fit((X,), batch_size=4, epochs=2)
    assert "Cached:" in str(trainer.plan)
    return jax.device_get(nnx.state(trainer.params, nnx.Not(nnx.RngKey)))

assert_same(trained(jax.make_mesh((2,), ("data",))), trained(None))
"""


@pytest.mark.heavy
def test_a_model_with_state_trains_on_two_devices_as_on_one():
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    devices = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=Path(__file__).parents[2],
        env=os.environ | devices,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]
