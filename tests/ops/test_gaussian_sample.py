import copy
import pickle

import pytest
import torch

import regkernels as rk
from bench.timing import measure_saved_bytes
from examples import pruning

from ..support.tensors import (
    FLOAT_DTYPES,
    LAYOUTS,
    assert_rounded_once,
    make_random_tensor,
    parametrize,
    to_layout,
)

pytestmark = pytest.mark.gpu_kernels("triton")

SAMPLE_COUNT = 20000


@parametrize("dtype", FLOAT_DTYPES)
@parametrize("layout", LAYOUTS)
def test_values_and_gradients(backend, dtype, layout):
    mean = to_layout(
        make_random_tensor((3, 5, 11, 17), dtype, backend.device), layout
    ).requires_grad_()
    variance = make_random_tensor(mean.shape, dtype, backend.device, 1).relu().requires_grad_()
    out = rk.gaussian_sample(mean, variance, key=backend.key())
    grad = make_random_tensor(mean.shape, dtype, backend.device, 2)
    grad_mean, grad_variance = torch.autograd.grad(out, [mean, variance], grad)
    z = rk.gaussian_noise(torch.zeros_like(out, dtype=torch.float64), 1.0, key=backend.key())
    std = variance.double().sqrt()
    magnitude = mean.abs() + (z * std).abs()
    assert_rounded_once(backend, out, mean + z * std, magnitude)
    assert_rounded_once(backend, grad_variance, (grad * z / (2 * std)).where(variance > 0, 0))
    assert torch.equal(grad_mean, grad)


def test_saves_only_the_variance():
    mean, variance = (torch.ones(999, requires_grad=True) for _ in range(2))
    assert measure_saved_bytes(lambda: rk.gaussian_sample(mean, variance)) == variance.nbytes


def assert_same_moments(actual, expected):
    """Allows five standard errors of the difference. Neither sample has heavier tails than a
    Gaussian."""
    variance = expected.var(dim=0)
    assert ((actual - expected).mean(dim=0).abs() <= 5 * (2 * variance / SAMPLE_COUNT).sqrt()).all()
    assert ((actual.var(dim=0) / variance - 1).abs() <= 5 * (4 / SAMPLE_COUNT) ** 0.5).all()


def test_fast_dropout_matches_the_moments_of_dropout():
    layer, x = (
        rk.nn.FastDropoutLinear(16, 3, p=0.3),
        make_random_tensor((16,)).expand(SAMPLE_COUNT, 16),
    )
    assert_same_moments(layer(x), layer.eval()(rk.dropout(x, 0.3)))


@parametrize("layer_type", ["linear", "convolution"])
def test_variational_layers_have_the_moments_of_noisy_weights(layer_type):
    layer, x = rk.nn.VariationalLinear(6, 2), make_random_tensor((6,))
    if layer_type == "convolution":
        layer, x = rk.nn.VariationalConv2d(2, 2, 3, 2, 1, groups=2), make_random_tensor((2, 3, 3))
    torch.nn.init.normal_(layer.log_variance, -2)
    weights = (
        layer.weight
        + torch.randn(SAMPLE_COUNT, *layer.weight.shape) * (layer.log_variance / 2).exp()
    )
    actual = layer(x.expand(SAMPLE_COUNT, *x.shape))
    layer.eval().threshold = torch.inf
    call = torch.vmap(lambda weight: torch.func.functional_call(layer, {"weight": weight}, x))
    assert_same_moments(actual, call(weights))


def test_kl_matches_numerical_integration_and_eval_prunes():
    layer, noise = rk.nn.VariationalLinear(1, 1, bias=False), torch.linspace(0, 1, 10**5)[1:-1]
    torch.nn.init.ones_(layer.weight)
    for log_alpha in -4.0, 0.0, 4.0:
        torch.nn.init.constant_(layer.log_variance, log_alpha)
        noisy_weights = 1 + torch.special.ndtri(noise) * torch.e ** (log_alpha / 2)
        exact = noisy_weights.abs().log().mean() - log_alpha / 2 + 0.63518  # (gamma + log 2) / 2
        assert layer.kl().item() == pytest.approx(exact.item(), abs=0.01)  # the fit's stated error
        assert layer.eval()(torch.ones(1)).item() == (log_alpha < 3)


@parametrize("dtype", [torch.float16, torch.bfloat16])
@parametrize("layer_type", ["FastDropoutLinear", "VariationalLinear"])
def test_autocast_with_large_and_zero_inputs(dtype, layer_type):
    layer, x = (
        getattr(rk.nn, layer_type)(4, 3),
        torch.tensor([[300.0] * 4, [0.0] * 4]).requires_grad_(),
    )
    with torch.autocast("cpu", dtype):
        out = layer(x)
    out.float().sum().backward()
    assert out.dtype == dtype
    assert all(t.isfinite().all() for t in (out, x.grad, *(w.grad for w in layer.parameters())))


@parametrize("padded", [False, True])
@parametrize("origin", ["constructor", "deepcopy", "pickle_without_hook"])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_transformer_fast_path_does_not_bypass_pruning(padded, origin):
    linear = rk.nn.VariationalLinear(8, 16)
    torch.nn.init.constant_(linear.log_variance[::2], 5.0)
    if origin == "pickle_without_hook":  # as 0.2.0 stored it
        linear._forward_pre_hooks.clear()
        linear = pickle.loads(pickle.dumps(linear))
    elif origin == "deepcopy":
        linear = copy.deepcopy(linear)
    assert len(linear._forward_pre_hooks) == 1
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder, x = torch.nn.TransformerEncoder(layer, 1).eval(), make_random_tensor((2, 5, 8))
    encoder.layers[0].linear1 = linear.eval()
    # With a padding mask, the encoder passes nested tensors to its layers.
    is_padding = torch.arange(5) >= torch.tensor([[5], [3 if padded else 5]])
    options = {"src_key_padding_mask": is_padding} if padded else {}
    expected = encoder(x, **options)  # grad mode disables the fast path
    with torch.no_grad():
        torch.testing.assert_close(encoder(x, **options)[~is_padding], expected[~is_padding])


@parametrize("layer_name", ["VariationalLinear", "VariationalConv2d"])
def test_bfloat16_layer_learns_its_variances(layer_name):
    layer = getattr(rk.nn, layer_name)(2, 2, 1).bfloat16()
    optimizer = torch.optim.Adam([layer.log_variance], 1e-3)
    layer.kl().backward()
    optimizer.step()
    torch.testing.assert_close(layer.log_variance, torch.full(layer.weight.shape, -10 + 1e-3))
    x = torch.ones(2, 2, 2, 2, dtype=torch.bfloat16)
    assert layer.weight.dtype == layer(x).dtype == layer.eval()(x).dtype == torch.bfloat16


@pytest.mark.slow
def test_the_example_prunes_most_weights():
    dense, sparse = (
        pruning.train_model(torch.nn.Linear),
        pruning.train_model(rk.nn.VariationalLinear),
    )
    assert sparse.kept < 0.2 and sparse.accuracy > dense.accuracy - 0.03
