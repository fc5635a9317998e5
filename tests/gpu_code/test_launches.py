"""Bounds the kernels, copies and memsets of a forward pass, using bench/launches.py's table."""

import json
import subprocess
import sys

import pytest

from bench.launches import CALLS, list_launches

from ..support.backends import ROOT, configure_host_grid, load_host_grid, load_test_module

pytestmark = pytest.mark.xdist_group("launches")


def parametrize_calls(predicate):
    calls = [call for call in CALLS if call.max_launches and predicate(call)]
    return pytest.mark.parametrize("call", calls, ids=lambda call: call.name)


def run_module(*arguments):
    pytest.importorskip("triton")
    subprocess.run([sys.executable, "-m", *map(str, arguments)], cwd=ROOT, check=True)


@pytest.fixture(scope="module")
def triton_counts(tmp_path_factory):
    path = tmp_path_factory.mktemp("launches") / "launches.json"
    run_module("bench.launches", "--rounds", 0, "--json", path)
    return {row["op"]: row["launches"] for row in json.loads(path.read_text())["rows"]}


@parametrize_calls(lambda call: True)
def test_triton_launch_count(triton_counts, call):
    launches = triton_counts[call.name]
    assert 0 < len(launches) <= call.max_launches, launches


@parametrize_calls(lambda call: call.has_cuda)
def test_cuda_launch_count(call):
    configure_host_grid()
    launches = list_launches(call, load_test_module("_cuda_host"), load_host_grid().grids_launched)
    assert 0 < len(launches) <= call.max_launches, launches


@pytest.mark.oldest_torch
def test_replay_passes_same_driver_arguments_as_triton():
    run_module("tests.gpu_code.replayed_launches")
