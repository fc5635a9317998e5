"""uint16 images, which the kernels read without a conversion."""

import pytest
import torch
from torchvision.transforms import v2

import regkernels as rk
from regkernels import augment as A

from .support import TO_FLOAT, assert_close_except_outliers, make_smooth_images

pytestmark = pytest.mark.gpu_kernels("triton")

WHITE = 65535


def make_uint16_images():
    return (make_smooth_images(2, 3, 13, 19) * WHITE).round().to(torch.uint16)


def test_flip_keeps_every_value(backend):
    values = torch.tensor([0, 1, 255, 256, 40000, WHITE]).view(1, 1, 1, 6)
    x, flip = values.to(torch.uint16).to(backend.device), A.RandomHorizontalFlip(1)
    out = A.Compose([flip])(x).x
    assert out.dtype == torch.uint16 and torch.equal(out.cpu().long(), values.flip(-1))
    scaled = A.Compose([flip, TO_FLOAT])(list(x)).x.cpu()
    torch.testing.assert_close(scaled, values.flip(-1) / WHITE, rtol=2e-7, atol=0)


@pytest.mark.parametrize(
    "stage",
    [
        A.Resize((20, 9), "bicubic"),
        A.ColorJitter(0.5, 0.5, 0.5, 0.2),
        A.RandomInvert(1),
        A.RandomAutocontrast(1),
        A.GaussianBlur(5),
        A.GaussianNoise(),
        A.Cutout(4),
        A.MixUp(),
    ],
    ids=lambda stage: stage.name,
)
def test_result_is_the_rounded_float_result(stage):
    x, pipeline, key = make_uint16_images(), A.Compose([stage]), rk.new_key(0)
    expected = pipeline(x.float() / WHITE, key=key).x.clamp(0, 1) * WHITE
    actual = pipeline(x, key=key).x
    assert actual.dtype == torch.uint16
    # Noise is truncated toward zero, and everything else is rounded.
    assert_close_except_outliers(
        actual.float(), expected, 1.1 if stage.name == "GaussianNoise" else 0.6
    )


def test_contrast_matches_torchvision(backend):
    x, transform = make_uint16_images(), v2.ColorJitter(contrast=(1.5, 1.5))
    actual = A.Compose([transform, TO_FLOAT])(x.to(backend.device)).x.cpu()
    torch.testing.assert_close(actual, transform(x.float() / WHITE))


def test_thresholds_and_fills_are_in_uint16_units():
    x = make_uint16_images()
    values = x.long()
    for stage, expected in [
        (A.RandomSolarize(30000, 1), torch.where(values >= 30000, WHITE - values, values)),
        (A.RandomPosterize(3, 1), values & 0xE000),
        (A.Pad(1, fill=WHITE), torch.nn.functional.pad(values, (1, 1, 1, 1), value=WHITE)),
    ]:
        assert torch.equal(A.Compose([stage])(x).x.long(), expected)
    with pytest.raises(ValueError, match="fill must be from 0 to 65535 for uint16"):
        A.Compose([A.Pad(1, fill=-1)])(x)
