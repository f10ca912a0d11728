"""The package works away from the checkout, with only the dependencies that it declares."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

USE = """
import importlib, importlib.metadata, pkgutil, sys
import ir, planner

assert all(package.__file__.startswith(sys.prefix) for package in (ir, planner))
assert importlib.metadata.version("backward-planner")
for module in pkgutil.walk_packages(planner.__path__, "planner."):
    importlib.import_module(module.name)
params = {"a": 2.0, "b": 3.0}
plan = planner.compile(lambda p: p["a"] * p["b"], params, trainable="a")
assert plan(params) == (6, {"a": 3, "b": None})
print(plan)
"""


def run(*command, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


@pytest.fixture
def python(tmp_path):
    """The interpreter of an empty environment."""
    venv.create(tmp_path / "environment", with_pip=True)
    yield tmp_path / "environment" / ("Scripts" if os.name == "nt" else "bin") / "python"
    shutil.rmtree(tmp_path / "environment")  # pytest would keep it, and it is large


@pytest.mark.heavy
def test_a_wheel(python, tmp_path):
    run(python, "-m", "pip", "wheel", "--no-deps", ROOT, folder=tmp_path)
    (wheel,) = tmp_path.glob("backward_planner-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        files = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert {name.split("/")[0] for name in files} == {"ir", "planner"}
    assert {"ir/py.typed", "planner/py.typed"} <= files
    run(python, "-m", "pip", "install", wheel, folder=tmp_path)
    assert "unpruned" in run(python, "-c", USE, folder=tmp_path)


@pytest.mark.heavy
def test_a_git_url(python, tmp_path):
    run(python, "-m", "pip", "install", f"git+{ROOT.as_uri()}", folder=tmp_path)
    assert "unpruned" in run(python, "-c", USE, folder=tmp_path)


def test_importing_the_planner_imports_no_extra():
    modules = run(sys.executable, "-c", "import planner, sys; print(*sys.modules)", folder=ROOT)
    extras = {"equinox", "flax", "huggingface_hub", "tokenizers", "torch", "transformers"}
    assert extras.isdisjoint(modules.split())
