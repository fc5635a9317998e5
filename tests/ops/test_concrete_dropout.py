import math

import pytest
import torch

import regkernels as rk
from bench.timing import measure_saved_bytes

from ..support.tensors import (
    FLOAT_DTYPES,
    LAYOUTS,
    assert_rate,
    make_random_tensor,
    parametrize,
    to_layout,
)

pytestmark = pytest.mark.gpu_kernels("triton")


def compute_paper_formula(x, logit, key, order):
    """Evaluates the paper's formula in float64, with its definitions of p and u."""
    values = rk.reference.stream.generate_uniform_values(key.cpu(), x.numel(), 0)
    u = torch.empty_permuted(x.shape, order, dtype=torch.float64)
    u.as_strided([x.numel()], [1]).copy_(1 - ((values >> 9).double() + 0.5) / 2**23)
    p = logit.sigmoid()
    dropped = torch.sigmoid((p.log() - (1 - p).log() + u.log() - (1 - u).log()) / 0.1)
    return x * (1 - dropped) / (1 - p)


def assert_matches_paper(backend, x, logit_shape):
    key, logit = backend.key(), make_random_tensor(logit_shape, device=backend.device, seed=1)
    inputs = [x.requires_grad_(), logit.requires_grad_()]
    exact_inputs = [t.detach().cpu().double().requires_grad_() for t in inputs]
    out = rk.concrete_dropout(*inputs, key=key)
    exact = compute_paper_formula(*exact_inputs, key, out.dim_order())
    grad = to_layout(make_random_tensor(x.shape, x.dtype, seed=2), "reversed")
    results = out, *torch.autograd.grad(out, inputs, grad.to(x.device))
    expected = exact, *torch.autograd.grad(exact, exact_inputs, grad.double())
    for actual, value in zip(results, expected, strict=True):
        # The float32 noise has an error of about 2^-22, which a temperature of 0.1 multiplies by
        # 10.
        bound = (torch.finfo(actual.dtype).eps + 10 * 2.0**-22) * value.abs().max()
        if value.numel() < x.numel():  # a reduction, which sums these errors
            bound += 100 * 2.0**-22 * (x.numel() / value.numel()) ** 0.5
        assert (actual.detach().cpu() - value).abs().max() <= bound


@parametrize("dtype", FLOAT_DTYPES)
@parametrize("shapes", [((3, 2501), ()), ((21, 520), (520,)), ((300, 7), (7,))])
def test_output_and_gradients_match_the_paper(backend, dtype, shapes):
    assert_matches_paper(backend, make_random_tensor(shapes[0], dtype, backend.device), shapes[1])


@parametrize("layout", LAYOUTS)
@parametrize("logit_shape", [(1,), (5, 1, 1), (3, 1, 1, 7)])
def test_layouts(backend, layout, logit_shape):
    assert_matches_paper(
        backend,
        to_layout(make_random_tensor((3, 5, 4, 7), device=backend.device), layout),
        logit_shape,
    )


def test_low_temperature_equals_dropout(backend):
    x, key = torch.ones(4, 6, 50, device=backend.device), backend.key()
    logit = torch.tensor(0.25, device=backend.device).logit()
    for shared_dims in (), (2,):
        torch.testing.assert_close(
            rk.concrete_dropout(x, logit, temperature=1e-7, shared_dims=shared_dims, key=key),
            rk.dropout(x, 0.25, shared_dims=shared_dims, key=key),
        )


def test_saves_input_and_no_mask():
    x, logit = torch.ones(64, 1024, requires_grad=True), torch.zeros((), requires_grad=True)
    assert x.nbytes <= measure_saved_bytes(lambda: rk.concrete_dropout(x, logit)) <= x.nbytes + 4096


@parametrize("per_feature", [False, True])
def test_channel_dropout_rate_and_penalty(per_feature):
    layer = rk.nn.ConcreteDropout(3, 0.25, per_feature=per_feature, channels=True)
    out, weight = layer(torch.ones(4000, 3, 2, 2)), torch.ones(2, 3, 1, 1)
    assert (out == out[..., :1, :1]).all()
    assert_rate((out < 0.5 / 0.75).float().mean().item(), 0.25, 12000)
    assert layer.penalty().item() == pytest.approx(-1.68701, abs=1e-5)
    assert layer.penalty(weight, 0.5, 2).item() == pytest.approx(4 - 2 * 1.68701, abs=1e-4)
    assert layer.eval()(weight) is weight


@pytest.mark.parametrize(
    "make_layer",
    [
        lambda: rk.nn.ConcreteDropout(8, dtype=torch.bfloat16),
        lambda: rk.nn.ConcreteDropout(8).double().half(),
        lambda: torch.nn.Sequential(rk.nn.ConcreteDropout(8)).to(torch.bfloat16)[0],
    ],
    ids=["constructor", "half", "parent_to"],
)
def test_16_bit_layer_learns_its_rate(make_layer):
    layer, x = make_layer(), torch.ones(4, 8, dtype=torch.bfloat16)
    optimizer = torch.optim.Adam(layer.parameters(), 1e-3)
    for _ in range(20):
        optimizer.zero_grad()
        layer.penalty().backward()
        optimizer.step()
    # Adam moves a parameter with a constant gradient by the learning rate in each step.
    assert layer.logit.item() == pytest.approx(math.log(0.1 / 0.9) + 0.02, abs=1e-4)
    assert layer(x).dtype == x.dtype
    assert layer.bfloat16().logit.grad.dtype == torch.float32
    assert layer.double().logit.dtype == torch.float64


def test_learns_a_low_rate_for_the_used_feature():
    layer = rk.nn.ConcreteDropout(2, 0.3, per_feature=True)
    optimizer = torch.optim.Adam(layer.parameters(), 0.1)
    for _ in range(150):
        optimizer.zero_grad()
        error = (layer(torch.ones(64, 2))[:, 0] - 1).square().mean()
        (error + layer.penalty(entropy_scale=0.1)).backward()
        optimizer.step()
    assert layer.p[0] < 0.05 and layer.p[1].item() == pytest.approx(0.5, abs=0.01)


def test_invalid_arguments_raise():
    x = torch.ones(2, 3)
    for call, message in [
        (lambda: rk.concrete_dropout(x, torch.ones(2)), "logit must broadcast"),
        (lambda: rk.concrete_dropout(x, x, shared_dims=(0,)), "must not vary"),
        (lambda: rk.concrete_dropout(x, x, temperature=0), "temperature must be positive"),
        (lambda: rk.nn.ConcreteDropout(2)(x), "must have 2 features"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
