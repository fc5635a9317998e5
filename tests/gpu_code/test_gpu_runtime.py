"""Tests of streams, CUDA graphs, synchronization and devices, which require a GPU."""

import subprocess
import sys

import pytest
import torch

import regkernels as rk

from ..support.cases import compute_output_and_gradients, parametrize_cases

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU"),
]


@pytest.fixture(params=["cuda", "triton"], autouse=True)
def gpu_backend(request):
    with rk.use_backend(request.param):
        yield request.param


def run_forward_backward(case, inputs, **options):
    out = case.call(*inputs, **options)
    return [out.detach(), *torch.autograd.grad(out, inputs, torch.ones_like(out))]


@parametrize_cases()
def test_no_op_synchronizes(case):
    inputs = case.make_inputs(device="cuda")
    variants = [{}, {"p": torch.tensor(0.3, device="cuda")}] if case.takes_p else [{}]
    for options in variants:
        expected = run_forward_backward(case, inputs, key=rk.new_key(1, device="cuda"), **options)
        torch.cuda.set_sync_debug_mode("error")
        try:
            run_forward_backward(case, inputs, **options)
            actual = run_forward_backward(case, inputs, key=rk.new_key(1, device="cuda"), **options)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@parametrize_cases()
def test_kernels_run_on_the_current_stream(case):
    inputs, key = case.make_inputs(device="cuda"), rk.new_key(1, device="cuda")
    expected = run_forward_backward(case, inputs, key=key)
    delayed = [torch.zeros_like(x) for x in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would run before the copies, and read zeros.
        torch.cuda._sleep(50_000_000)
        delayed = [
            zeros.copy_(x.detach()).requires_grad_()
            for zeros, x in zip(delayed, inputs, strict=True)
        ]
        actual = run_forward_backward(case, delayed, key=key)
    torch.cuda.synchronize()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def capture_graph(function):
    side_stream = torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side_stream):
        results = function()

    def replay():
        graph.replay()
        return [result.clone() for result in results]

    return replay


@parametrize_cases()
def test_graph_replays_use_new_masks(case):
    inputs = case.make_inputs(device="cuda")
    replay = capture_graph(lambda: run_forward_backward(case, inputs))
    assert len({str(replay()[0].tolist()) for _ in range(6)}) > 1


@parametrize_cases()
def test_graph_replay_reads_current_key_and_p(case):
    inputs, key = case.make_inputs(device="cuda"), rk.new_key(1, device="cuda")
    options = {"p": torch.tensor(0.1, device="cuda")} if case.takes_p else {}
    replay = capture_graph(lambda: run_forward_backward(case, inputs, key=key, **options))
    key += 1
    for p in options.values():
        p.fill_(0.4)
    torch.testing.assert_close(replay(), run_forward_backward(case, inputs, key=key, **options))


@parametrize_cases()
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="requires two GPUs")
def test_op_runs_on_device_of_input(case):
    results = [
        compute_output_and_gradients(
            lambda *x: case.call(*x, key=rk.new_key(1, device=x[0].device)),
            case.make_inputs(device=device),
        )
        for device in ("cuda:0", "cuda:1")
    ]
    assert torch.cuda.current_device() == 0 and results[1][0].device.index == 1
    torch.testing.assert_close(*results, check_device=False)


def test_invalid_perm_triggers_device_assertion(gpu_backend):
    # The assertion invalidates the CUDA context, so it runs in a subprocess.
    program = f"""
import torch, regkernels as rk
with rk.use_backend("{gpu_backend}"):
    rk.mixup(torch.ones(2, 8, device="cuda"), perm=torch.tensor([0, 5], device="cuda")).x.cpu()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode != 0 and "assert" in result.stderr.lower()
