"""Two processes on loopback train as one does, and survive a kill through their checkpoint."""

import contextlib
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.on_a_mesh.one_of_two import FIT, examples, make_trainer
from tests.training.toys import ROOT, assert_close

MOST_SECONDS = 180


@contextlib.contextmanager
def two_processes(folder, task):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # gRPC would send even loopback traffic to a proxy.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"JAX_NUM_CPU_DEVICES": "1", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    with contextlib.ExitStack() as stack:
        processes = []
        for number in range(2):
            command = ["-m", "tests.on_a_mesh.one_of_two", str(number), str(port), folder, task]
            process = subprocess.Popen(
                [sys.executable, *command],
                cwd=ROOT,
                env=environment,
                stdout=subprocess.PIPE,
                stderr=stack.enter_context(open(folder / f"{task}{number}.log", "w")),
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def logs(folder):
    return "\n".join(path.read_text()[-3000:] for path in sorted(folder.glob("*.log")))


@pytest.mark.heavy
def test_two_processes_match_one_and_resume_after_a_kill(tmp_path, quick_compiles):
    with two_processes(tmp_path, "start") as (survivor, victim):
        assert "saved\n" in victim.stdout and "saved\n" in survivor.stdout, logs(tmp_path)
        victim.kill()
        assert survivor.wait(MOST_SECONDS) != 0
    with two_processes(tmp_path, "resume") as processes:
        assert [process.wait(MOST_SECONDS) for process in processes] == [0, 0], logs(tmp_path)

    alone, restored = make_trainer(), make_trainer()
    for _ in range(2):
        alone.fit(examples(), **FIT)
    restored.restore(tmp_path / "second")
    assert restored.step_count == alone.step_count == 12
    assert_close((restored.params, restored.opt_state), (alone.params, alone.opt_state))
    for number in range(2):
        head = np.load(tmp_path / f"head{number}.npy")
        np.testing.assert_array_equal(head, restored.params["head"])
