import pytest
import torch

import regkernels as rk

from ..support.tensors import (
    FLOAT_DTYPES,
    assert_rate,
    assert_rounded_once,
    make_random_tensor,
    parametrize,
    to_layout,
)

pytestmark = pytest.mark.gpu_kernels("triton")

L1, L2 = 0.25, 0.5


def make_parameters(device, dtypes=FLOAT_DTYPES[:3]):
    tensors = [
        make_random_tensor(shape, dtype, device)
        for dtype in dtypes
        for shape in ((), (0,), (70001,))
    ]
    tensors.append(to_layout(make_random_tensor((4, 3, 5, 5), device=device), "channels_last"))
    tensors.append(to_layout(make_random_tensor((9, 7), device=device).relu(), "every_other"))
    return [tensor.requires_grad_() for tensor in tensors]


def compute_exact_gradient(weight):
    return L1 * weight.double().sign() + L2 * weight.double()


@parametrize("dtypes", [FLOAT_DTYPES[:3], FLOAT_DTYPES])
def test_value_and_gradients(backend, dtypes):
    weights, frozen = (
        make_parameters(backend.device, dtypes),
        make_random_tensor((50,), device=backend.device),
    )
    value = rk.elastic_net(iter([*weights, frozen, weights[2]]), L1, L2)
    expected = sum(
        L1 * w.double().abs().sum() + L2 / 2 * w.double().square().sum() for w in [*weights, frozen]
    )
    assert value.dtype == (torch.float64 if torch.float64 in dtypes else torch.float32)
    torch.testing.assert_close(value.double(), expected, rtol=1e-5, atol=0)
    (4 * value).backward()
    for weight in weights:
        assert_rounded_once(backend, weight.grad, 4 * compute_exact_gradient(weight))


@pytest.mark.parametrize("l1, l2", [(0.1, 0), (0, 0.1), (0, 0), (0.1, 0.2)])
def test_derivatives(backend, l1, l2):
    weights = [
        make_random_tensor(shape, torch.float64, backend.device).requires_grad_()
        for shape in ((3,), (2, 2))
    ]
    assert torch.autograd.gradcheck(
        lambda *w: rk.elastic_net(w, l1, l2), weights, check_forward_ad=True
    )
    assert torch.autograd.gradgradcheck(lambda *w: rk.elastic_net(w, l1, l2), weights)


def test_float16_neither_overflows_nor_underflows(backend):
    weight = torch.full(
        (1000,), 300.0, dtype=torch.float16, device=backend.device, requires_grad=True
    )
    value = rk.elastic_net(weight, l2=1e-10)
    (value * 2.0**16).backward()
    assert value.item() == pytest.approx(1e-10 / 2 * 9e7)
    assert weight.grad[0].item() == pytest.approx(300 * 1e-10 * 2**16, rel=2.0**-10)


def test_compile_and_func():
    weights = [
        make_random_tensor((5,)).requires_grad_(),
        make_random_tensor((2, 3), seed=1).requires_grad_(),
    ]
    torch.compiler.reset()
    penalty = torch.compile(
        lambda w: rk.elastic_net([*w, w[0]], L1, L2), backend="aot_eager", fullgraph=True
    )
    expected = [compute_exact_gradient(weight).float() for weight in weights]
    torch.testing.assert_close(torch.autograd.grad(penalty(weights), weights), expected)
    torch.testing.assert_close(
        torch.func.grad(lambda w: rk.elastic_net(w, L1, L2))(weights), expected
    )


def test_elastic_net_grad_accumulates_in_place(backend):
    *weights, unused = make_parameters(backend.device, FLOAT_DTYPES[:1])
    for weight in weights:
        weight.grad = torch.ones(weight.shape, device=backend.device)
    rk.elastic_net_grad_([*weights, unused, weights[2]], L1, L2)
    assert unused.grad is None
    for weight in weights:
        assert not weight.grad.requires_grad
        assert_rounded_once(
            backend,
            weight.grad,
            1 + compute_exact_gradient(weight),
            1 + compute_exact_gradient(weight).abs(),
        )


def test_gradient_noise(device):
    weights = [torch.zeros(2**17 + 1, device=device, requires_grad=True) for _ in range(3)]

    def sample_noise(step, key=None):
        for weight in weights[:2]:
            weight.grad = torch.zeros_like(weight)
        rk.gradient_noise_([*weights, weights[0]], step, eta=0.3, gamma=0.5, key=key)
        return [weight.grad for weight in weights[:2]]

    first, second = sample_noise(8)
    std = (0.3 / 3) ** 0.5
    assert weights[2].grad is None
    assert_rate((first > std).double().mean().item(), 0.158655254, len(first))
    assert_rate(((first > 0) & (second > 0)).double().mean().item(), 0.25, len(first))
    torch.testing.assert_close(
        sample_noise(1, rk.new_key(1)), sample_noise(1, rk.new_key(1)), rtol=0, atol=0
    )
