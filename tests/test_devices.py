"""Runs the tests in `on_a_mesh`, in a process of their own: JAX counts its devices only once."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from planner.sharding.traffic import Collective, parse_collectives

FILES = sorted((Path(__file__).parent / "on_a_mesh").glob("check_*.py"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_on_four_devices(path, tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "--basetemp", tmp_path, path]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]


PROGRAM = """
%body (p: f32[8]) -> f32[8] {
  %p = f32[8]{0} parameter(0)
  ROOT %a = f32[8]{0} all-reduce(%p), replica_groups={{0,1},{2,3}}, to_apply=%add
}

ENTRY %main (x: f32[8]) -> f32[8] {
  %w = (f32[8]) while(%x), body=%body, backend_config={"known_trip_count":{"n":"3"}}
  %s = (bf16[2,4]{1,0}, bf16[8,4]{1,0}) all-gather-start(%y), replica_groups=[1,4]<=[4]
  %d = bf16[8,4]{1,0} all-gather-done(%s)
  %r = (f32[], /*index=1*/pred[4]) reduce-scatter(%u, %v), replica_groups=mesh['a'=2,'b'=2] {'b'}
  ROOT %c = f32[8]{0} collective-permute(%x), source_target_pairs={{0,1}}
}
"""


def test_collectives_are_read_with_their_groups_and_trips():
    found = parse_collectives(PROGRAM, device_count=4)
    assert found == [
        Collective("all-reduce", ((8,),), nbytes=32, devices=2, times=3),
        Collective("all-gather", ((8, 4),), nbytes=64, devices=4, times=1),
        Collective("reduce-scatter", ((), (4,)), nbytes=8, devices=2, times=1),
        Collective("collective-permute", ((8,),), nbytes=32, devices=4, times=1),
    ]
    assert [each.bytes_sent for each in found] == [96, 48, 8, 32]
