"""Which attention calls run the Triton kernels, directly and under `rk.enable()`."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

import regkernels as rk
from regkernels.backends import attention_config
from regkernels.ops import attention, attention_routing

from ..support import backends
from ..support.tensors import make_random_tensor

on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def kernel_calls():
    with mock.patch.object(attention, "gpu_attention_op", wraps=attention.gpu_attention_op) as spy:
        yield spy


@pytest.fixture
def enabled():
    rk.enable()
    yield
    rk.disable()


def get_reason(architecture, shape, dtype=torch.bfloat16, has_fused_kernel=True):
    query = torch.empty((), dtype=dtype).expand(shape)
    config = {
        "sm_90": {"none 64": {"min_faster_size": 2**24}, "none 32": {"min_faster_size": None}}
    }
    with (
        mock.patch.dict(attention_config.CONFIG, config),
        mock.patch.multiple(
            attention_routing,
            _get_usable_architecture=lambda device: architecture,
            _has_fused_pytorch_kernel=lambda *args: has_fused_kernel,
        ),
    ):
        return attention_routing.get_pytorch_reason(query, query, query, None, 0.1, False, False)


def test_kernel_runs_only_where_it_was_measured_faster():
    assert get_reason(90, (8, 8, 512, 64)) is None
    assert "faster below 16,777,216" in get_reason(90, (7, 8, 512, 64))
    assert "not measured faster" in get_reason(90, (8, 8, 512, 32))
    assert "not measured faster" in get_reason(90, (8, 8, 512, 64), torch.float32)
    assert "sm_86" in get_reason(86, (8, 8, 512, 64))


def test_kernel_runs_where_pytorch_would_store_the_weights_if_it_can():
    assert get_reason(86, (1, 1, 8, 20), has_fused_kernel=False) is None
    assert "widths up to 256" in get_reason(86, (1, 1, 8, 264), has_fused_kernel=False)
    assert "float64" in get_reason(86, (1, 1, 8, 16), torch.float64, has_fused_kernel=False)
    assert "compute capability 8.0" in get_reason(0, (1, 1, 8, 16), has_fused_kernel=False)


@pytest.mark.parametrize("backend", backends.TRITON, indirect=True)
def test_enable_reaches_transformer_layers(backend, enabled, kernel_calls):
    layer = torch.nn.TransformerEncoderLayer(32, 2, 16, 0.1, device=backend.device)
    x = make_random_tensor((9, 2, 32), device=backend.device)
    padding = torch.arange(9, device=backend.device).expand(2, 9) > 6
    layer(x, src_key_padding_mask=padding).square().sum().backward()
    assert kernel_calls.call_count == 1
    assert all(weight.grad.isfinite().all() for weight in layer.parameters())
    layer.eval()(x)
    assert kernel_calls.call_count == 1


@pytest.mark.gpu
@on_gpu
def test_small_call_runs_pytorchs_kernel_and_explain_says_why(enabled):
    class Attention(torch.nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)

    x, results = make_random_tensor((1, 2, 16, 64), torch.bfloat16, "cuda"), []
    (call,) = rk.explain(Attention(), x).calls
    assert not call.ours and ("faster below" in call.advice or "not measured" in call.advice)
    rk.disable()
    for function in rk.scaled_dot_product_attention, F.scaled_dot_product_attention:
        torch.manual_seed(0)
        results.append(function(x, x, x, dropout_p=0.1))
    assert torch.equal(*results)


@pytest.mark.gpu
@on_gpu
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_enable_takes_two_launches_in_each_pass(enabled, is_compiled, has_bias):
    """A permuted bias, as T5 has, would make PyTorch store the weights."""
    if not has_bias and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the kernel is not measured on this GPU")
    x = make_random_tensor((32, 12, 512, 64), torch.bfloat16, "cuda").requires_grad_()
    bias = (
        make_random_tensor((1, 512, 512, 12), torch.bfloat16, "cuda").requires_grad_()
        if has_bias
        else None
    )

    def attend(x, bias):
        bias = None if bias is None else bias.permute(0, 3, 1, 2)
        return F.scaled_dot_product_attention(x, x, x, bias, 0.1)

    function = torch.compile(attend, fullgraph=True) if is_compiled else attend
    function(x, bias).backward(x)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        function(x, bias).backward(x)
        torch.cuda.synchronize()
    names = [event.name for event in trace.events() if event.name.endswith("_kernel")]
    assert [name for name in names if "attention" in name] == [
        "prepare_attention_kernel",
        "attention_forward_kernel",
        "attention_grad_query_kernel",
        "attention_grad_key_value_kernel",
    ]


@pytest.mark.gpu
@on_gpu
def test_cuda_graph_samples_new_masks_and_reads_the_rate():
    zeros, p = torch.zeros(1, 4, 64, 64, device="cuda").half(), torch.tensor(0.5, device="cuda")
    identity = torch.eye(64, device="cuda").half().repeat(1, 4, 1, 1).requires_grad_()
    mask = torch.ones(64, 64, dtype=torch.bool, device="cuda")

    def run_step():
        weights = rk.scaled_dot_product_attention(zeros, zeros, identity, mask, p)
        return weights.detach(), torch.autograd.grad(weights, identity, identity)[0]

    run_step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        weights, grad_value = run_step()
    dropped = []
    for rate in 0.5, 0.5, 0.0:
        p.fill_(rate)
        graph.replay()
        torch.testing.assert_close(grad_value, weights.mT)
        dropped.append(weights == 0)
    assert not torch.equal(dropped[0], dropped[1]) and not dropped[2].any()
