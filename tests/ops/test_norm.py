import pytest
import torch
import torch.nn.functional as F

import regkernels as rk
from bench.timing import measure_saved_bytes

from ..support.tensors import (
    FLOAT_DTYPES,
    LAYOUTS,
    assert_as_accurate_as_pytorch,
    make_random_tensor,
    parametrize,
    to_layout,
)

pytestmark = pytest.mark.gpu_kernels("triton")


def assert_matches_unfused(
    backend,
    shape,
    centered,
    dtype=torch.float32,
    residual_dtype=None,
    layout="contiguous",
    p=0.3,
    shift=0,
):
    key, width, device = backend.key(), shape[-1:], backend.device
    x = to_layout(make_random_tensor(shape, dtype, device), layout)
    residual = make_random_tensor(shape, residual_dtype or dtype, device, 1) + shift
    affine = [
        make_random_tensor(width, residual_dtype or dtype, device, seed)
        for seed in range(2, 3 + centered)
    ]
    fused = rk.dropout_add_layer_norm if centered else rk.dropout_add_rms_norm
    normed, rounded = fused(x, residual, *affine, p, eps=1e-3, key=key)
    assert (normed.dtype, rounded.dtype) == (dtype, residual_dtype or dtype)

    def compute_unfused(x, residual, *affine):
        summed = residual + rk.reference.dropout(x, p, key.cpu())
        # The op normalizes the sum after rounding it to the output dtype.
        stored = summed + (rounded.to(summed) - summed).detach()
        return (F.layer_norm if centered else F.rms_norm)(stored, width, *affine, eps=1e-3), summed

    assert_as_accurate_as_pytorch(
        backend,
        lambda *inputs: fused(*inputs, p, eps=1e-3, key=key),
        compute_unfused,
        [x, residual, *affine],
    )
    return normed


parametrize_norm_type = parametrize("centered", [True, False])


@parametrize_norm_type
@pytest.mark.parametrize(
    "dtype, residual_dtype",
    [*((dtype, None) for dtype in FLOAT_DTYPES), (torch.bfloat16, torch.float32)],
    ids=str,
)
@parametrize("shape", [(3, 7, 64), (19, 37)])
def test_dtypes(backend, centered, dtype, residual_dtype, shape):
    assert_matches_unfused(backend, shape, centered, dtype, residual_dtype)


@parametrize_norm_type
@parametrize("shape", [(24,), (40, 3), (3, 768), (5, 2047), (2, 12288), (2, 16390), (0, 8), (3, 0)])
def test_widths(backend, centered, shape):
    assert_matches_unfused(backend, shape, centered)


@parametrize("layout", LAYOUTS)
@parametrize("width", [16, 21])
def test_layouts(backend, layout, width):
    assert_matches_unfused(backend, (3, 5, width), True, layout=layout)


def test_permuted_leading_dimensions(backend):
    x, key = (
        make_random_tensor((6, 4, 24), device=backend.device).transpose(0, 1).requires_grad_(),
        backend.key(),
    )
    weight = make_random_tensor((24,), device=backend.device)
    normed, summed = rk.dropout_add_layer_norm(x, x.contiguous(), weight, None, 0.3, key=key)
    expected = F.layer_norm(x + rk.dropout(x, 0.3, key=key), [24], weight)
    assert normed.stride() == summed.stride() == x.stride()
    torch.testing.assert_close(normed, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), x) for out in (normed, expected)))


@parametrize_norm_type
def test_p_of_zero(backend, centered):
    assert_matches_unfused(backend, (5, 40), centered, p=0.0)


def test_large_mean_causes_no_cancellation_error(backend):
    assert_matches_unfused(backend, (64, 256), True, shift=1000)


def test_gradient_when_normed_output_is_unused(backend):
    x, key = make_random_tensor((4, 16), device=backend.device).requires_grad_(), backend.key()
    rk.dropout_add_layer_norm(x, x.detach(), None, None, 0.5, key=key)[1].sum().backward()
    assert torch.equal(x.grad, rk.dropout(torch.ones_like(x), 0.5, key=key))


def test_saves_the_sum_and_two_statistics_per_row(device):
    x, weight = torch.ones(8, 64, device=device, requires_grad=True), torch.ones(64, device=device)
    expected = x.nbytes + weight.nbytes + 8 * 8
    assert (
        measure_saved_bytes(lambda: rk.dropout_add_layer_norm(x, x, weight, weight, 0.1))
        == expected
    )


@pytest.mark.parametrize(
    "module, torch_module",
    [
        (rk.nn.DropoutAddLayerNorm(8), torch.nn.LayerNorm(8)),
        (rk.nn.DropoutAddRMSNorm(8), torch.nn.RMSNorm(8, 1e-6)),
    ],
)
def test_modules_load_pytorch_state_dicts(module, torch_module):
    torch.nn.init.normal_(torch_module.weight)
    module.load_state_dict(torch_module.state_dict())
    x = make_random_tensor((30, 8))
    torch.testing.assert_close(module.eval()(x, x), (torch_module(2 * x), 2 * x))
    normed, summed = module.train()(x, x)
    torch.testing.assert_close(normed, torch_module(summed))
    assert (summed == x).any()


def test_without_a_residual(backend):
    x, weight = (
        make_random_tensor(shape, device=backend.device).requires_grad_()
        for shape in ((5, 24), (24,))
    )
    dropped = rk.dropout(x, 0.3, key=backend.key())
    normed, summed = rk.dropout_add_layer_norm(x, None, weight, None, 0.3, key=backend.key())
    torch.testing.assert_close(
        *(
            (y, z, torch.autograd.grad((y * z.detach().sin() + z).sum(), [x, weight]))
            for y, z in ((normed, summed), (F.layer_norm(dropped, [24], weight), dropped))
        )
    )
    layer = rk.nn.DropoutAddRMSNorm(24, device=backend.device).eval()
    torch.testing.assert_close(layer(x)[0], F.rms_norm(x, [24], eps=1e-6))
