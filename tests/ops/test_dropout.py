import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import regkernels as rk
from bench.timing import measure_saved_bytes

from ..support.tensors import (
    FLOAT_DTYPES,
    LAYOUTS,
    assert_matches_float64,
    assert_rate,
    assert_rounded_once,
    make_random_tensor,
    parametrize,
    to_layout,
)


def assert_matches_reference(backend, x, p=0.3, shared_dims=()):
    key = backend.key()
    return assert_matches_float64(
        backend,
        lambda x: rk.dropout(x, p, shared_dims=shared_dims, key=key),
        lambda x: rk.reference.dropout(x, p, key.cpu(), shared_dims),
        [x],
    )


@parametrize("dtype", FLOAT_DTYPES)
@parametrize("layout", LAYOUTS)
@parametrize("shape", [(3, 5, 7, 11), (2, 8, 5, 16)])
def test_layouts(backend, dtype, layout, shape):
    x = to_layout(make_random_tensor(shape, dtype, backend.device), layout)
    assert assert_matches_reference(backend, x).stride() == torch.empty_like(x).stride()


@parametrize("dtype", FLOAT_DTYPES[:2])
@parametrize(
    "shape", [(), (0,), (2, 0, 3), (1,), (7,), (8,), (65,), (1023,), (4096,), (4104,), (70001,)]
)
def test_sizes(backend, dtype, shape):
    assert_matches_reference(backend, make_random_tensor(shape, dtype, backend.device))


@parametrize("layout", ["contiguous", "channels_last", "every_other"])
@parametrize("shared_dims", [(2, 3), (1,), (0,), (1, 2, 3), (0, 2), (3,), (0, 1, 2, 3)])
@parametrize("shape", [(5, 3, 7, 7), (3, 16, 9, 8)])
def test_shared_dims(backend, layout, shared_dims, shape):
    assert_matches_reference(
        backend,
        to_layout(make_random_tensor(shape, device=backend.device), layout),
        0.4,
        shared_dims,
    )


@given(data=st.data(), shape=st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_arbitrary_strided_view(backend, data, shape):
    steps = [data.draw(st.integers(1, 2)) for _ in shape]
    base = make_random_tensor(
        [size * step for size, step in zip(shape, steps, strict=True)], device=backend.device
    )
    x = base[tuple(slice(step - 1, None, step) for step in steps)]
    x = x.permute(data.draw(st.permutations(range(len(shape)))))
    assert_matches_reference(
        backend, x, 0.5, tuple(data.draw(st.sets(st.integers(0, len(shape) - 1))))
    )


@parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_rounded_to_nearest(backend, dtype):
    if backend.interpreted and dtype == torch.bfloat16:
        pytest.skip("the interpreter truncates to bf16")
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    keep_mask = rk.reference.dropout_mask(x.shape, 0.2, backend.key().cpu())
    expected = (x.float() * (keep_mask * 1.25)).to(dtype)
    actual = rk.dropout(x.to(backend.device), 0.2, key=backend.key()).cpu()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@parametrize("shared_dims", [(), (-1, 2)])
def test_dropout_mask_equals_the_applied_mask(backend, memory_format, shared_dims):
    x = torch.ones(3, 5, 6, 7, device=backend.device).contiguous(memory_format=memory_format)
    options = {"shared_dims": shared_dims, "key": backend.key()}
    mask = rk.dropout_mask(x.shape, 0.3, memory_format=memory_format, **options)
    assert mask.dtype == torch.bool and mask.stride() == x.stride()
    assert torch.equal(mask, rk.dropout(x, 0.3, **options) != 0)


def test_an_expanded_gradient_gets_the_forward_mask(backend):
    x = to_layout(torch.ones(3, 5, 6, 7, device=backend.device), "channels_last").requires_grad_()
    y = rk.dropout(x, 0.3)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_p_of_one_drops_everything(backend):
    x = torch.ones(100, device=backend.device)
    assert torch.equal(rk.dropout(x, 1.0), torch.zeros_like(x))
    assert not rk.dropout_mask((100,), 1.0, device=backend.device).any()
    assert rk.dropout_mask((100,), 0.0, device=backend.device).all()


def test_dropped_nan_and_infinity_give_nan(backend):
    x = torch.tensor([math.nan, math.inf] * 32, device=backend.device)
    keep_mask = rk.dropout_mask(x.shape, 0.5, key=backend.key())
    assert rk.dropout(x, 0.5, key=backend.key())[~keep_mask].isnan().all()


@pytest.mark.parametrize("given_p, p", [(-1.0, 0.0), (math.nan, 0.0), (0.25, 0.25), (7.0, 1.0)])
def test_a_tensor_p_is_clamped(backend, given_p, p):
    x, key = make_random_tensor((100,), device=backend.device), backend.key()
    actual = rk.dropout(x, torch.tensor(given_p, device=backend.device), key=key)
    assert_rounded_once(backend, actual, rk.reference.dropout(x.cpu().double(), p, key.cpu()))


def test_bf16_has_no_bias(device):
    x = (make_random_tensor((2**22,)).abs() + 0.5).to(device, torch.bfloat16)
    y = rk.dropout(x, 0.1)
    ratio = y.double().sum() / x[y != 0].double().sum()
    # Rounding the scale to bfloat16 would give an error of 1.6e-3.
    assert abs(ratio * 0.9 - 1) < 2e-4


def test_shared_rate(device):
    keep_mask = rk.dropout_mask((512, 512, 3), 0.2, shared_dims=(2,), device=device)
    assert torch.equal(keep_mask.all(dim=2), keep_mask.any(dim=2))
    assert_rate(1 - keep_mask.double().mean().item(), 0.2, 512 * 512)


def test_saves_no_tensor(device):
    x = torch.ones(64, 1024, device=device, requires_grad=True)
    assert measure_saved_bytes(lambda: rk.dropout(x)) == 0


@parametrize("shape", [(5, 3, 9, 11), (3, 24, 13, 7), (40, 2, 4, 4), (2, 63, 6, 6)])
@parametrize("layout", ["contiguous", "channels_last"])
def test_channels_last_channel_dropout_with_either_grad_layout(backend, shape, layout):
    key = backend.key()
    x = to_layout(
        make_random_tensor(shape, device=backend.device), "channels_last"
    ).requires_grad_()
    grad = to_layout(make_random_tensor(shape, device=backend.device, seed=1), layout)
    out = rk.dropout(x, 0.5, shared_dims=(2, 3), key=key)
    (grad_x,) = torch.autograd.grad(out, x, grad)
    factors = 2 * rk.reference.dropout_mask(shape, 0.5, key, (2, 3))
    assert torch.equal(out, x * factors) and torch.equal(grad_x, grad * factors)
    assert grad_x.stride() == grad.stride()


@parametrize("layout", LAYOUTS)
@parametrize("shared_dims", [(2, 3), (1, 2, 3), (0, 1, 2, 3), (0, 2, 3)])
@parametrize("p", [0.3, 1.0])
def test_shared_mask_does_not_depend_on_requires_grad(layout, shared_dims, p):
    """If the input requires grad, `torch.mul` may apply the mask instead of the kernel."""
    x, key = to_layout(make_random_tensor((5, 16, 9, 8)), layout), rk.new_key(0)
    leaf = x.detach().requires_grad_()
    call = functools.partial(rk.dropout, p=p, shared_dims=shared_dims, key=key)
    out, expected = call(leaf), call(x)
    assert torch.equal(out, expected) and out.stride() == expected.stride()
    assert torch.equal(torch.autograd.grad(out, leaf, x)[0], expected)
    assert measure_saved_bytes(lambda: call(leaf)) <= x.nbytes / 64
    with torch.autocast("cpu"):
        recomputed = checkpoint(call, leaf, use_reentrant=False)
    assert torch.equal(torch.autograd.grad(recomputed, leaf, x)[0], expected)


def test_shared_mask_under_vmap_over_keys():
    x, keys = torch.ones(9, 64, requires_grad=True), torch.arange(6).view(3, 2)
    drop = functools.partial(rk.stochastic_depth, x, 0.5)
    outputs = torch.vmap(lambda key: drop(key=key))(keys)
    assert torch.equal(outputs, torch.stack([drop(key=key) for key in keys]))
