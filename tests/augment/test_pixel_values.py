"""Pixel values on every backend for floats outside [0, 1], NaN, one channel and uint8 resizes."""

import pytest
import torch
from torchvision.transforms import v2

from regkernels import augment as A

pytestmark = pytest.mark.gpu_kernels("triton")


def run_pipeline(backend, stages, x):
    return A.Compose(stages)(x.to(backend.device)).x.cpu()


@pytest.mark.parametrize("stage", [v2.Grayscale(), v2.Grayscale(3), v2.RandomGrayscale(1)], ids=str)
def test_grayscale_does_not_clamp(backend, stage):
    x = torch.rand(1, 3, 4, 5) * 300 - 45
    torch.testing.assert_close(run_pipeline(backend, [stage], x), stage(x), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
def test_color_jitter_clamps_floats_as_in_torchvision(backend, name):
    x, stage = torch.rand(1, 3, 4, 5) * 3 - 1, v2.ColorJitter(**{name: (0.7, 0.7)})
    torch.testing.assert_close(run_pipeline(backend, [stage], x), stage(x))


def test_grayscale_accepts_unscaled_conversion(backend):
    stages, x = [v2.ToDtype(torch.float32), v2.Grayscale()], torch.randint(256, (1, 3, 4, 5)).byte()
    torch.testing.assert_close(run_pipeline(backend, stages, x), v2.Compose(stages)(x))


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # from Triton's interpreter
@pytest.mark.parametrize(
    "stage",
    [
        v2.ColorJitter(brightness=(1.4, 1.4)),
        v2.ColorJitter(contrast=(0.5, 0.5)),
        v2.ColorJitter(saturation=(0.3, 0.3)),
        v2.ColorJitter(hue=(0.1, 0.1)),
        v2.Grayscale(3),
        v2.RandomAdjustSharpness(2, 1),
        v2.RandomAutocontrast(1),
        v2.RandomPosterize(3, 1),
        v2.RandomSolarize(0.5, 1),
    ],
    ids=str,
)
def test_nan_propagates_as_in_torchvision(backend, stage):
    x = torch.rand(3, 3, 7, 9)
    x[0, 0, 3, 4] = x[1, 2, 2, 5] = torch.nan  # the third sample must stay finite
    actual = run_pipeline(backend, [stage], x)
    torch.testing.assert_close(actual, stage(x), rtol=0, atol=2e-5, equal_nan=True)


def test_equalize_and_resize_keep_nan_local(backend):
    x = torch.rand(1, 1, 16, 16)
    x[..., 3, 4] = torch.nan
    assert torch.equal(run_pipeline(backend, [v2.RandomEqualize(1)], x).isnan(), x.isnan())
    resize = v2.Resize((8, 8))
    is_nan = run_pipeline(backend, [resize], x).isnan()
    assert is_nan[resize(x).isnan()].all()
    # At the border the CPU filter has extra taps of weight 0, so allow one more output pixel.
    assert not is_nan[..., 4:, :].any() and not is_nan[..., 4:].any()


@pytest.mark.parametrize("output_channels", [1, 3])
def test_contrast_of_one_channel_uses_its_mean(backend, output_channels):
    stages = [v2.ColorJitter(contrast=(0.5, 0.5)), v2.Grayscale(output_channels)]
    actual = run_pipeline(backend, stages, torch.tensor([[[[0.6, 1.0]]]]))
    expected = torch.tensor([0.7, 0.9]).expand(1, output_channels, 1, 2)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("size", [(11, 30), (25, 9)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_uint8_resize_rounds_the_float_result(backend, interpolation, size):
    """Black and white noise maximizes the cubic filter's overshoot."""
    x = torch.randint(2, (1, 3, 17, 21)).byte() * 255
    resize = v2.Resize(size, v2.InterpolationMode(interpolation))
    error = run_pipeline(backend, [resize], x) - resize(x.double()).clamp(0, 255)
    assert error.abs().max() <= 0.5 + 255 * 2e-5


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
def test_nan_fill_marks_only_the_filled_pixels(backend, interpolation):
    x = torch.rand(1, 5, 9, 11, device=backend.device)

    def apply_with_fill(fill):
        stages = [A.Pad(1, fill=fill), A.RandomRotation((20, 20), interpolation, fill=fill)]
        return A.Compose(stages[interpolation == "bicubic" :])(x).x

    actual, with_zero, with_large = map(apply_with_fill, (float("nan"), 0, 1000))
    is_filled = with_zero != with_large
    assert 0.1 < is_filled.float().mean() < 0.6 and torch.equal(actual.isnan(), is_filled)
    assert torch.equal(actual[~is_filled], with_zero[~is_filled])


def test_nan_fill_requires_a_floating_point_image():
    with pytest.raises(ValueError, match=r"fill must be from 0 to 255 for uint8, got \(nan,\)"):
        A.Compose([A.Pad(1, fill=float("nan"))])(torch.zeros(1, 3, 8, 8, dtype=torch.uint8))
