"""dropout_add, activation_dropout, and DropBlock with ReLU and a residual."""

import math

import pytest
import torch

import regkernels as rk
from bench.timing import measure_saved_bytes
from regkernels.reference.activations import ACTIVATIONS

from ..support.tensors import (
    FLOAT_DTYPES,
    LAYOUTS,
    assert_as_accurate_as_pytorch,
    assert_matches_float64,
    make_random_tensor,
    parametrize,
    to_layout,
)

pytestmark = pytest.mark.gpu_kernels("triton")


def assert_dropout_add_matches_reference(backend, x, residual, shared_dims=()):
    key = backend.key()
    return assert_matches_float64(
        backend,
        lambda x, r: rk.dropout_add(x, r, 0.3, shared_dims=shared_dims, key=key),
        lambda x, r: r + rk.reference.dropout(x, 0.3, key.cpu(), shared_dims),
        [x, residual],
    )


@parametrize("dtype", FLOAT_DTYPES)
@parametrize("layout", LAYOUTS)
def test_dropout_add_uses_the_memory_order_of_x(backend, dtype, layout):
    x, residual = (
        make_random_tensor((3, 5, 7, 8), dtype, backend.device, seed) for seed in range(2)
    )
    x = to_layout(x, layout)
    assert (
        assert_dropout_add_matches_reference(backend, x, residual).stride()
        == torch.empty_like(x).stride()
    )
    assert_dropout_add_matches_reference(backend, residual, x)


@parametrize("dtype", [torch.bfloat16, torch.float16])
@parametrize("shape", [(), (0, 3), (5, 7), (3, 4099)])
def test_a_float32_residual_gives_float32(backend, dtype, shape):
    x, residual = (
        make_random_tensor(shape, dtype, backend.device),
        make_random_tensor(shape, device=backend.device, seed=1),
    )
    key = backend.key()
    out = rk.dropout_add(x.requires_grad_(), residual, 0.3, key=key)
    torch.testing.assert_close(out, residual + rk.dropout(x.float(), 0.3, key=key))
    out.backward(residual)
    torch.testing.assert_close(x.grad, rk.dropout(residual, 0.3, key=key).to(dtype))


def test_stochastic_depth_with_residual(backend):
    assert_dropout_add_matches_reference(
        backend,
        *(make_random_tensor((9, 5, 7), device=backend.device, seed=s) for s in range(2)),
        (1, 2),
    )


@parametrize("layout", ["contiguous", "channels_last"])
@parametrize("bias_dtype", [torch.float32, torch.bfloat16])
@parametrize("p", [0.0, 0.3])
def test_bias(backend, layout, bias_dtype, p):
    x, residual = (
        make_random_tensor((3, 700, 9), device=backend.device, seed=seed) for seed in range(2)
    )
    bias, key = (
        to_layout(make_random_tensor((9,), bias_dtype, backend.device), "every_other"),
        backend.key(),
    )
    assert_as_accurate_as_pytorch(
        backend,
        lambda x, r, b: rk.dropout_add(x, r, p, bias=b, key=key),
        lambda x, r, b: r + rk.reference.dropout(x + b, p, key.cpu()),
        [to_layout(x, layout), residual, bias],
    )


def test_in_place_with_aliased_inputs(backend):
    x, key = make_random_tensor((70, 70), device=backend.device), backend.key()
    expected = rk.dropout_add(x, x.t(), 0.3, bias=x[0], key=key)
    assert torch.equal(rk.dropout_add(x, x.t(), 0.3, inplace=True, bias=x[0], key=key), expected)


@parametrize("activation", ACTIVATIONS)
@parametrize("dtype", FLOAT_DTYPES)
@parametrize("layout", ["contiguous", "channels_last", "padded_rows"])
def test_activations(backend, activation, dtype, layout):
    x, key = (
        to_layout(3 * make_random_tensor((4, 9, 131), dtype, backend.device), layout),
        backend.key(),
    )
    bias = make_random_tensor((131,), dtype, backend.device, seed=1)
    assert_as_accurate_as_pytorch(
        backend,
        # grad_bias is PyTorch's sum of grad_x, which test_bias covers.
        lambda x: rk.activation_dropout(x, 0.3, activation=activation, bias=bias, key=key),
        lambda x: rk.reference.dropout(ACTIVATIONS[activation](x + bias.to(x)), 0.3, key.cpu()),
        [x],
    )


@parametrize("activation", ACTIVATIONS)
def test_activations_of_extreme_values(backend, activation):
    values = torch.tensor([-1e10, -200, -20, -0.0, 0, 1e-30, 20, 200, 1e10, math.nan]).repeat(8)
    x, exact = (
        values.to(backend.device, copy=True).requires_grad_(),
        values.double().requires_grad_(),
    )
    out = rk.activation_dropout(x, 0.5, activation=activation, key=backend.key())
    expected = rk.reference.dropout(ACTIVATIONS[activation](exact), 0.5, backend.key().cpu())
    (out.sum().cpu() + expected.sum()).backward()
    torch.testing.assert_close(
        (out.cpu(), x.grad.cpu()), (expected.float(), exact.grad.float()), equal_nan=True
    )


@parametrize("activation", ACTIVATIONS)
def test_second_derivatives(activation):
    inputs = [make_random_tensor(shape, torch.float64).requires_grad_() for shape in ((3, 5), (5,))]
    key = rk.new_key(0)
    assert torch.autograd.gradgradcheck(
        lambda x, b: rk.activation_dropout(x, 0.3, activation=activation, bias=b, key=key), inputs
    )


@parametrize("dtype", FLOAT_DTYPES[:2])
@parametrize("layout", ["contiguous", "channels_last"])
@parametrize("share_channels", [False, True])
@parametrize("with_residual", [False, True])
@parametrize("p", [0.0, 0.3])
def test_dropblock_with_relu(backend, dtype, layout, share_channels, with_residual, p):
    x, residual = (
        make_random_tensor((4, 5, 6, 7), dtype, backend.device, seed) for seed in range(2)
    )
    key = backend.key()

    def compute_unfused(x, residual=0):
        return residual + rk.reference.dropblock(x.relu(), p, (3, 3), key.cpu(), share_channels)

    assert_matches_float64(
        backend,
        lambda x, r=None: rk.dropblock(
            x, p, 3, share_channels=share_channels, relu=True, residual=r, key=key
        ),
        compute_unfused,
        [to_layout(x, layout), residual][: 1 + with_residual],
    )


def test_saved_bytes(device):
    x, residual = (torch.ones(8, 8, 8, 8, device=device, requires_grad=True) for _ in range(2))
    assert measure_saved_bytes(lambda: rk.dropout_add(x, residual, 0.1, bias=x[0, 0, 0])) == 0
    assert measure_saved_bytes(lambda: rk.activation_dropout(x, 0.1)) == x.nbytes
    mask_bytes = x.numel() // 8 + 128 * 8  # the mask bits and 128 partial counts
    assert measure_saved_bytes(lambda: rk.dropblock(x, 0.1, 3, residual=residual)) == mask_bytes
    # With ReLU the op saves its output, which the next op saves too.
    assert (
        measure_saved_bytes(lambda: rk.dropblock(x, 0.1, 3, relu=True).sin())
        == x.nbytes + mask_bytes
    )


@parametrize("op", ["dropout_add", "activation_dropout"])
@parametrize("create_graph", [False, True])
def test_float32_bias_gradient_is_summed_in_float32(device, op, create_graph):
    x, bias = torch.ones(4096, 8, device=device).half(), torch.zeros(8, device=device)
    options = {"p": 0.5, "bias": bias.requires_grad_(), "key": rk.new_key(0, device=device)}
    if op == "dropout_add":
        out = rk.dropout_add(x, torch.zeros_like(x), **options)
    else:
        out = rk.activation_dropout(x, activation="relu", **options)
    (grad,) = torch.autograd.grad(out, bias, torch.full_like(out, 32), create_graph=create_graph)
    assert torch.equal(grad, 32 * out.float().sum(dim=0))
