"""The CUDA backend's single-launch updates equal the updates of one tensor at a time."""

import pytest
import torch

import regkernels as rk
from regkernels.ops.gradient_noise import add_gradient_noise_
from regkernels.ops.multi_tensor import get_dense_gradients
from regkernels.ops.penalty import add_penalty_gradient_
from regkernels.reference import stream

from ..support.backends import CUDA, load_host_grid
from ..support.tensors import (
    FLOAT_DTYPES,
    assert_rounded_once,
    make_random_tensor,
    parametrize,
    to_layout,
)

pytestmark = pytest.mark.parametrize("backend", CUDA, indirect=True)

L1, L2, STD = 0.25, 0.5, 0.75
# (shape, layout): no element, partial and whole thread blocks, and an address that is unaligned
TENSORS = [
    ((), "contiguous"),
    ((0,), "contiguous"),
    ((9001,), "contiguous"),
    ((4096,), "contiguous"),
    ((4099,), "odd_offset"),
    ((4, 3, 5, 5), "channels_last"),
    ((7, 1, 9), "reversed"),
]


def make_weight(shape, layout, dtype, device, seed=0):
    weight = to_layout(make_random_tensor(shape, dtype, device, seed), layout)
    weight.grad = to_layout(make_random_tensor(shape, dtype, device, seed + 1000), layout)
    return weight


def make_weights(device):
    return [make_weight(*tensor, dtype, device) for tensor in TENSORS for dtype in FLOAT_DTYPES]


def assert_adds_penalty(backend, weights, update, scale=1):
    originals = [weight.grad.double().clone() for weight in weights]
    update()
    for weight, original in zip(weights, originals, strict=True):
        term = scale * (L1 * weight.double().sign() + L2 * weight.double())
        assert_rounded_once(backend, weight.grad, original + term, original.abs() + term.abs())


def assert_adds_noise(backend, weights, update):
    originals = [weight.grad.clone() for weight in weights]
    update()
    offset = int(stream.GRADIENT_NOISE)
    for weight, original in zip(weights, originals, strict=True):
        order = sorted(range(weight.dim()), key=weight.grad.stride, reverse=True)
        expected = rk.reference.gaussian(
            original.cpu().double(), backend.key().cpu(), STD, False, tuple(order), offset
        )
        # Normals are float32 for every dtype, and their magnitude is below 7.
        magnitude = original.abs().double().cpu() + 7 * STD
        actual = weight.grad.float() if weight.dtype == torch.float64 else weight.grad
        assert_rounded_once(backend, actual, expected, magnitude)
        offset += (weight.numel() + 3) // 4 * 8


@parametrize("scale", [None, 4.0])
def test_penalty_skips_tied_and_unused_parameters(backend, scale):
    weights, unused = make_weights(backend.device), torch.ones(3, device=backend.device)
    weights[8][::3] = 0
    params = [unused, *weights, weights[9]]
    assert len(get_dense_gradients(params).grads) == len(weights)
    loss_scale = scale and torch.tensor([scale], device=backend.device)
    assert_adds_penalty(
        backend,
        weights,
        lambda: add_penalty_gradient_(iter(params), L1, L2, loss_scale),
        scale or 1,
    )
    assert unused.grad is None


@parametrize("is_tensor_std", [False, True])
def test_noise_equals_the_reference_stream(backend, is_tensor_std):
    weights = make_weights(backend.device)
    std = torch.tensor(STD, device=backend.device) if is_tensor_std else STD
    params = [torch.ones(3, device=backend.device), *weights, weights[9]]
    assert_adds_noise(backend, weights, lambda: add_gradient_noise_(params, std, backend.key()))


@pytest.mark.parametrize("tensor_count, launch_count", [(161, 1), (167, 1), (340, 3)])
def test_long_lists(backend, tensor_count, launch_count):
    weights = [
        make_weight((1 + index % 7,), "contiguous", torch.float32, backend.device, index)
        for index in range(tensor_count)
    ]
    count_launches = load_host_grid().grids_launched if backend.device == "cpu" else None
    initial_count = count_launches and count_launches()
    assert_adds_penalty(backend, weights, lambda: rk.elastic_net_grad_(weights, L1, L2))
    assert_adds_noise(
        backend, weights, lambda: rk.gradient_noise_(weights, 0, STD**2, key=backend.key())
    )
    assert all(weight.grad._version == 2 for weight in weights)
    if count_launches:
        assert count_launches() - initial_count == 2 * launch_count


def test_unsupported_layouts_are_updated_one_at_a_time(backend):
    weight = make_weight((6, 4), "contiguous", torch.float32, backend.device)
    assert get_dense_gradients([weight])
    weight.grad = to_layout(weight.grad, "reversed")
    strided = make_weight((6, 4), "every_other", torch.float32, backend.device)
    for weights in [weight], [strided]:
        assert get_dense_gradients(weights) is None
        assert_adds_penalty(backend, weights, lambda w=weights: rk.elastic_net_grad_(w, L1, L2))


def test_shared_gradient_is_not_updated_in_one_launch(backend):
    first, second = (make_weight((6,), "contiguous", torch.float32, backend.device) for _ in "ab")
    assert get_dense_gradients([first, second])
    second.grad = first.grad
    assert get_dense_gradients([first, second]) is None


def test_invalid_parameter_changes_nothing(backend):
    weight = make_weight((6,), "contiguous", torch.float32, backend.device)
    expected = weight.grad.clone()
    with pytest.raises(TypeError, match="params must be a tensor, got int"):
        rk.elastic_net_grad_([weight, 3], L1, L2)
    with pytest.raises(TypeError, match="params must be a tensor, got int"):
        rk.gradient_noise_([weight, 3], 0)
    assert torch.equal(weight.grad, expected)
