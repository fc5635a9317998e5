"""The command-line programs: the backend report, the demo and the benchmarks."""

import json
import re
import subprocess
import sys

import pytest
import torch.nn.functional as F

from bench import gpu_models, gpu_steps
from bench.measure import InputConfig, create_calls
from bench.workloads import WORKLOADS

from .support.backends import ROOT


def run_module(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout


def test_report_checks_backends():
    output = run_module("regkernels")
    assert "cpu    matches the reference" in output and "FAILED" not in output


def test_demo_reaches_90_percent_accuracy():
    output = run_module("examples.demo", "--epochs", 5, "--no-speed")
    assert float(re.search(r"test accuracy: ([\d.]+)%", output)[1]) > 90


def test_op_benchmark_writes_results(tmp_path):
    path = tmp_path / "bench.json"
    run_module("bench", "-k", "^dropout$", "--size", "small", "--rounds", 1, "--json", path)
    results = json.loads(path.read_text())
    assert [row["backward"] for row in results["rows"]] == [False, True]
    assert results["rows"][1]["saved_bytes"]["rk"] == 0
    assert results["environment"]["torch"]


def test_edge_case_benchmark_writes_results(tmp_path):
    path = tmp_path / "edge_cases.json"
    run_module("bench.edge_cases", "-k", "one image|4x4", "--rounds", 1, "--json", path)
    assert len(json.loads(path.read_text())["rows"]) == 4


@pytest.mark.parametrize("workload", [w for w in WORKLOADS if w.small_shape], ids=lambda w: w.name)
def test_workload_and_baselines_run(workload):
    config = InputConfig(workload.small_shape, dtype=workload.dtypes[0], backward=workload.backward)
    calls, errors = create_calls(workload, config)
    assert not errors
    for call in calls.values():
        assert call() is not None


def parse_dry_run_options():
    return gpu_steps.parse_options(["--dry-run", "--device", "cpu", "--rounds", "1"])


def measure_in_process(name):
    benchmark = gpu_steps.ModelBenchmark(name, parse_dry_run_options())
    benchmark.build_steps()
    benchmark.warm_up()
    return benchmark.measure_steps()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("bert", "vit_b") else pytest.mark.slow)
        for name in gpu_models.MODELS
    ],
)
def test_gpu_steps_measure_every_variant(name):
    original_dropout = F.dropout
    result = measure_in_process(name)
    assert not result["errors"], "\n".join(result["errors"].values())
    assert tuple(result["variants"]) == gpu_models.MODELS[name].variants
    assert all(row["launch_count"] > 0 and row["loss"] < 20 for row in result["variants"].values())
    assert F.dropout is original_dropout


def test_gpu_steps_continue_after_variant_fails(monkeypatch):
    def raise_error(model, **options):
        raise RuntimeError("conversion failed")

    monkeypatch.setattr(gpu_models.rk, "convert", raise_error)
    result = measure_in_process("encoder")
    assert list(result["variants"]) == ["none", "baseline"]
    assert "conversion failed" in result["errors"]["rk"]


def test_gpu_steps_continue_after_process_crashes():
    # An unknown model name raises KeyError in the worker process, which then exits.
    crashed, measured = gpu_steps.measure_models(["unknown", "encoder"], parse_dry_run_options())
    assert "exited with code 1" in crashed["errors"]["process"]
    assert list(measured["variants"]) == ["none", "baseline", "rk"] and not measured["errors"]


def test_gpu_step_targets_compare_last_variant():
    variants = {"none": {"ms": 100, "peak_mib": 50}, "rk": {"ms": 102, "peak_mib": 50}}
    variants["rk_skip"] = {"ms": 87, "peak_mib": 51}
    results = gpu_steps.check_targets({"model": "vit_b", "compiled": False, "variants": variants})
    assert results == {
        "ms: rk_skip / none = 0.870, target 0.88": True,
        "peak_mib: rk_skip / none = 1.020, target 1.0": False,
    }


def test_step_traffic_shows_the_fused_launches(tmp_path):
    pytest.importorskip("triton")
    path = tmp_path / "traffic.json"
    run_module("bench.step_traffic", "--dry-run", "--only", "encoder", "--json", path)
    (row,) = json.loads(path.read_text())["rows"]
    assert 0 < row["variants"]["rk"]["launch_count"] < row["variants"]["none"]["launch_count"]
