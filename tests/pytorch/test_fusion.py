"""Inductor fuses the application of a mask into the kernels of adjacent ops."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

import regkernels as rk
from bench import traffic

from ..support.cases import compute_output_and_gradients, parametrize_cases
from ..support.tensors import LAYOUTS, make_random_tensor, parametrize, to_layout

KEY = rk.new_key(5)
MASKS = {
    "dropout": lambda x, key=None: rk.dropout(x, 0.3, key=key),
    "channels": lambda x, key=None: rk.dropout(x, 0.3, shared_dims=(2, 3), key=key),
    "pixels": lambda x, key=None: rk.dropout(x, 0.3, shared_dims=(1,), key=key),
    "depth": lambda x, key=None: rk.stochastic_depth(x, 0.3, key=key),
    "add": lambda x, key=None: rk.dropout_add(x, x, 0.3, key=key),
    "activation": lambda x, key=None: rk.activation_dropout(x, 0.3, activation="relu", key=key),
    "alpha": lambda x, key=None: rk.alpha_dropout(x, 0.3, key=key),
    "dropblock": lambda x, key=None: rk.dropblock(x, 0.3, 2, key=key),
    "cutout": lambda x, key=None: rk.cutout(x, 3, key=key),
    "mixup": lambda x, key=None: rk.mixup(x, key=key).x,
}


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()
    with traffic.force_gpu_fusion():
        yield


def apply_all_masks(x):
    return [mask(x, KEY) for mask in MASKS.values()]


@parametrize("layout", [name for name in LAYOUTS if name not in ("odd_offset", "padded_rows")])
def test_compiled_values_and_strides_match_eager(layout):
    """The output's memory order determines the next layer's mask."""
    x = to_layout(make_random_tensor((3, 2, 5, 7)), layout)
    compiled = torch.compile(apply_all_masks, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), apply_all_masks(x), check_stride=True)


@parametrize_cases(
    lambda case: re.search("(^|shared_|ion_|alpha_)dropout($|_add)|block|depth|cutout", case.name)
)
def test_one_graph_supports_all_sizes_and_rates(case):
    def function(p, *inputs):
        return case.call(*inputs, key=KEY, **({"p": p} if case.takes_p else {}))

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for factor, p in (3, 0.125), (5, 0.5), (7, 0.75):
            shapes = [[size * factor for size in shape] for shape in case.shapes]
            inputs = case.make_inputs(torch.float64, shapes=shapes)
            results = [
                compute_output_and_gradients(functools.partial(f, p), inputs)
                for f in (compiled, function)
            ]
            torch.testing.assert_close(*results)


@parametrize("shape", [(), (1,), (9,), (0, 3), (3, 0), (8, 1, 1)])
def test_empty_and_tiny_shapes(shape):
    x, function = make_random_tensor(shape), functools.partial(MASKS["dropout"], key=KEY)
    assert torch.equal(torch.compile(function, backend="aot_eager", fullgraph=True)(x), function(x))


def test_inductor_with_dynamic_shapes(device):
    def function(x):
        return F.layer_norm(x + rk.dropout(x, 0.3, key=KEY.to(device)), x.shape[-1:])

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in (3, 7, 20), (8, 16, 64), (5, 2, 33), (2, 3, 9):
            x = make_random_tensor(shape, device=device).requires_grad_()
            results = [(out := f(x), *torch.autograd.grad(out, x, x)) for f in (compiled, function)]
            torch.testing.assert_close(*results)


@parametrize("name", MASKS)
def test_fused_mask_adds_no_memory_pass_on_gpu(name):
    """A separate kernel would add a read and a write of x, in forward and in backward."""
    x = make_random_tensor((16, 8, 16, 16)).requires_grad_(name != "mixup")
    plain = traffic.measure_traffic(lambda x: (x + 1).sin(), x, "cuda")
    masked = traffic.measure_traffic(lambda x: MASKS[name](x + 1).sin(), x, "cuda")
    assert "@triton.jit" in masked.code
    # Inductor counts the read of Mixup's second sample, although it hits the cache.
    assert masked.moved_bytes - plain.moved_bytes < x.nbytes * (0.25 + (name == "mixup"))


def test_every_mask_of_a_deep_model_is_saved_as_bits():
    def model(x, drop):
        for _ in range(3):
            x = drop(F.gelu(x @ weight))
        return x

    x, weight = (
        make_random_tensor((8, 32, 64)).requires_grad_(),
        make_random_tensor((64, 64)).requires_grad_(),
    )
    plain, fused, pytorch = (
        traffic.measure_traffic(functools.partial(model, drop=drop), x, "cuda")
        for drop in (lambda x: x, rk.dropout, F.dropout)
    )
    assert fused.saved_bytes - plain.saved_bytes == 3 * (x.numel() // 8 + 4)
    assert fused.moved_bytes < pytorch.moved_bytes


@parametrize("budget", [0.0, 1.0])
@parametrize("checkpoint_outside", [False, True])
def test_enable_with_checkpoints(budget, checkpoint_outside):
    def block(x):
        return F.dropout(F.dropout(x.exp(), 0.3).square(), 0.3)

    def wrap_in_checkpoint(function):
        return functools.partial(checkpoint, function, use_reentrant=False)

    def compile_function(function):
        return torch.compile(function, backend="aot_eager", fullgraph=True)

    function = (
        wrap_in_checkpoint(compile_function(block))
        if checkpoint_outside
        else compile_function(wrap_in_checkpoint(block))
    )
    x = torch.zeros(16, 64, requires_grad=True)
    rk.enable()
    try:
        with torch._functorch.config.patch(activation_memory_budget=budget), profile() as trace:
            out = function(x)
            out.sum().backward()
    finally:
        rk.disable()
    assert any(event.name == "regkernels::sample_packed_mask" for event in trace.events())
    torch.testing.assert_close(x.grad, 2 * out)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_each_replay_under_reduce_overhead_has_a_new_mask():
    compiled = torch.compile(lambda x: rk.dropout(x.exp()), mode="reduce-overhead", fullgraph=True)
    counters, masks = torch._dynamo.utils.counters["inductor"], set()
    counters.clear()
    for _ in range(6):
        x = torch.zeros(64, 64, device="cuda", requires_grad=True)
        out = compiled(x)
        masks.add(str(out.tolist()))
        expected = out.detach().clone()
        out.sum().backward()
        assert torch.equal(x.grad, expected)
    assert len(masks) == 6 and not counters["cudagraph_skips"]


def test_gpu_graph_has_no_host_ops():
    """A CPU tensor or a host read would prevent CUDA graph capture."""
    code = traffic.measure_traffic(
        lambda x: sum(mask(x) for mask in MASKS.values()), make_random_tensor((8, 2, 8, 8)), "cuda"
    ).code
    assert not any(word in code for word in ("strided_cpu(", "cpp_fused", ".item()", "'cpu'"))
