import pytest
import torch

import regkernels as rk
from regkernels.ops.spec_augment import SampleSpansArgs, sample_spans
from regkernels.reference.spec_augment import SpanConfig, generate_span_boxes

from ..support.tensors import assert_rate

pytestmark = pytest.mark.gpu_kernels("triton")


def compute_coverage(extent, max_width):
    """Returns the probability that one mask covers each index."""
    probabilities = torch.zeros(extent)
    for width in range(max_width + 1):
        for start in range(extent - width + 1):
            probabilities[start : start + width] += 1 / (max_width + 1) / (extent - width + 1)
    return probabilities


def test_time_masks_are_uniform_within_each_length():
    lengths = torch.tensor([100, 10]).repeat(3000)
    options = {"time_masks": 1, "time_width": 20, "time_share": 0.7, "freq_masks": 0}
    masked = rk.spec_augment(torch.ones(6000, 2, 100), lengths=lengths, **options) == 0
    assert torch.equal(masked[:, 0], masked[:, 1]) and not masked[1::2, :, 10:].any()
    assert_rate(masked[::2, 0].float().mean(dim=0), compute_coverage(100, 20), 3000)
    assert_rate(masked[1::2, 0, :10].float().mean(dim=0), compute_coverage(10, 7), 3000)
    assert masked[::2, 0, [0, 99]].any(dim=0).all()


def test_frequency_masks_are_uniform_and_independent():
    masked = rk.spec_augment(torch.ones(4000, 12, 3), time_masks=0, freq_width=5) == 0
    assert (masked == masked[..., :1]).all()
    assert_rate(masked[..., 0].float().mean(dim=0), 1 - (1 - compute_coverage(12, 5)) ** 2, 4000)


def test_padding_is_unchanged_and_gradient_is_masked(backend):
    x = torch.ones(3, 4, 100, device=backend.device, requires_grad=True)
    lengths = torch.tensor([100, 10, 0], device=backend.device)
    out = rk.spec_augment(x, lengths=lengths, fill=-1.0, key=backend.key())
    assert (out[1, :, 10:] == 1).all() and (out[2] == 1).all() and (out[0] == -1).any()
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out.relu())
    with rk.use_backend("reference"):
        assert torch.equal(rk.spec_augment(x, lengths=lengths, fill=-1.0, key=backend.key()), out)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.uint8])
def test_mean_fill_is_each_samples_mean_over_its_valid_frames(backend, dtype):
    lengths = torch.tensor([900, 10, 0])
    x = (100 * torch.rand(3, 2, 8, 900) + torch.tensor([150, 0, 0]).view(3, 1, 1, 1)).to(dtype)
    x[1:, ..., 10:] = float("nan") if dtype.is_floating_point else 255
    options = {"lengths": lengths.to(backend.device), "freq_width": 3, "key": backend.key()}
    is_masked = rk.spec_augment(torch.ones(x.shape, device=backend.device), **options).cpu() == 0
    means = torch.stack([x[n, ..., :length].double().mean() for n, length in enumerate(lengths)])
    means = means if dtype.is_floating_point else means.round()
    expected = torch.where(is_masked, means.view(3, 1, 1, 1), x).to(dtype)
    out = rk.spec_augment(x.to(backend.device), fill="mean", **options)
    assert is_masked[0].any() and is_masked[1].any()
    torch.testing.assert_close(out.cpu(), expected, equal_nan=True)


def test_mean_fill_gradient_inplace_layout_and_compile():
    x, key = torch.randn(2, 9, 4, dtype=torch.float64).mT.requires_grad_(), rk.new_key(1)

    def augment(x, **options):
        return rk.spec_augment(x, time_width=3, freq_width=2, fill="mean", key=key, **options)

    expected = augment(x)
    assert not torch.equal(expected, x) and expected.stride() == x.stride()
    assert torch.autograd.gradcheck(lambda x: augment(x.clone(), inplace=True), x)
    assert torch.equal(augment(copy := x.clone(), inplace=True), expected) and copy.equal(expected)
    compiled = torch.compile(augment, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), expected)
    with pytest.raises(ValueError, match=r"fill must be .*mean.* got 'median'"):
        rk.nn.SpecAugment(fill="median")(x)


def test_layer_modes_and_invalid_lengths():
    layer, x = rk.nn.SpecAugment(inplace=True), torch.ones(2, 8, 9)
    with pytest.raises(ValueError, match=r"lengths must be .* got 10"):
        layer(x, torch.tensor([9, 10]))
    assert layer.eval()(x).all() and layer.train()(x) is x and not x.all()


@pytest.mark.parametrize("lengths", [None, [2**31 + 5, 0, 1, 10]])
def test_boxes_match_the_reference(backend, lengths):
    spans, frames = SpanConfig(40, 2**40, 700_000_000, 3, 27), 2**31 + 5
    lengths_tensor = None if lengths is None else torch.tensor(lengths, device=backend.device)
    boxes = sample_spans(SampleSpansArgs(backend.key(), lengths_tensor, 4, 13, frames, spans))
    expected = generate_span_boxes(
        backend.key().cpu(), torch.tensor(lengths or [frames] * 4), 13, spans
    )
    assert torch.equal(boxes.cpu(), expected)
