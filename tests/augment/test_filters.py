"""Gaussian blur, Gaussian noise, and bicubic warps."""

import math

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as TF

import regkernels as rk
from regkernels import augment as A

from .support import TO_FLOAT, assert_close_except_outliers, make_smooth_images

MIN_P_VALUE = 1e-4


def apply_stages(stages, x):
    return A.Compose(stages)(x, key=rk.new_key(0, device=x.device)).x


@pytest.mark.gpu_kernels("triton")
def test_blur_of_an_impulse_has_reflected_borders(backend):
    x = torch.zeros(1, 1, 5, 6, device=backend.device)
    x[..., 1, 3] = 1
    side, center = 0.274069, 0.451863
    rows, columns = [2 * side, center, side, 0, 0], [0, 0, side, center, side, 0]
    expected = torch.tensor(rows).outer(torch.tensor(columns))
    torch.testing.assert_close(apply_stages([A.GaussianBlur(3, 1)], x)[0, 0].cpu(), expected)


def test_blur_has_one_uniform_sigma_per_sample():
    x = torch.zeros(2000, 2, 1, 7, 7)
    x[..., 3, 3] = 1
    out = apply_stages([v2.GaussianBlur(3, (0.3, 2))], x)
    assert torch.equal(out[:, 0], out[:, 1])
    torch.testing.assert_close(out, out.mT)
    sigmas = (-2 * (out[:, 0, 0, 3, 4] / out[:, 0, 0, 3, 3]).log()).rsqrt()
    assert stats.kstest(sigmas, stats.uniform(0.3, 1.7).cdf).pvalue > MIN_P_VALUE


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
@pytest.mark.parametrize("clip", [True, False])
def test_noise_distribution_matches_torchvision(dtype, clip):
    # Without `clip`, torchvision's uint8 result wraps around, so those values stay in range.
    level, sigma = (0.9, 0.1) if clip else (0.5, 0.005)
    x = TF.to_dtype(torch.full((4, 3, 40, 50), level), dtype, scale=True)
    transform = v2.GaussianNoise(0.003, sigma, clip)
    actual, expected = apply_stages([transform], x).flatten(), transform(x).flatten()
    assert stats.ks_2samp(actual, expected, method="asymp").pvalue > MIN_P_VALUE


def test_noise_is_independent_along_every_dimension():
    x = torch.zeros(6, 4, 5, 19, 21)
    noise = apply_stages([A.GaussianNoise(0, 1, clip=False)], x)
    assert noise.min() < -3 and noise.max() > 3
    for dim in range(5):
        products = (noise * noise.roll(1, dim)).flatten()
        assert products.mean().abs() < 4.5 / math.sqrt(len(products))
    twice = apply_stages([A.GaussianNoise(0, 1, clip=False)] * 2, x)
    assert twice.var().item() == pytest.approx(2, abs=4.5 * 2 * math.sqrt(2 / x.numel()))


def test_noise_keeps_a_gray_image_gray():
    out = apply_stages([A.GaussianNoise(), A.Grayscale(3)], torch.full((2, 1, 9, 9), 0.5))
    assert out.std() > 0.05 and torch.equal(out, out[:, :1].expand_as(out))


def test_integer_noise_saturates():
    x = torch.full((1, 1, 20, 20), 250, dtype=torch.uint8)
    assert apply_stages([A.GaussianNoise(clip=False), TO_FLOAT], x).aminmax().min > 0.5


@pytest.mark.parametrize("size", [(23, 37), (3, 1), (1, 9)])
def test_bicubic_rotation_matches_pillow(size):
    # Within half a pixel of the edge, only Pillow extrapolates. A repeated edge makes that exact.
    x = TF.pad(torch.randint(256, (1, 3, *size), dtype=torch.uint8), [1], padding_mode="edge")
    image = Image.fromarray(x[0].permute(1, 2, 0).numpy())
    rotated = image.rotate(25, Image.Resampling.BICUBIC, fillcolor=(1, 2, 3))
    expected = torch.from_numpy(np.array(rotated)).permute(2, 0, 1)[None]
    actual = apply_stages([A.RandomRotation((25, 25), "bicubic", fill=(1, 2, 3))], x)
    assert_close_except_outliers(actual, expected, 1)  # Pillow truncates


def test_random_interpolation_is_bilinear_or_bicubic():
    x = make_smooth_images(1, 3, 9, 9, grid_size=9)
    out = apply_stages([A.Resize((14, 14), "random")], x.expand(400, -1, -1, -1))
    is_bilinear, is_bicubic = (
        (out == apply_stages([A.Resize((14, 14), mode)], x)).flatten(1).all(dim=1)
        for mode in ("bilinear", "bicubic")
    )
    assert (is_bilinear != is_bicubic).all() and abs(is_bicubic.sum() - 200) < 45


@pytest.mark.parametrize(
    "make_stages, message",
    [
        (lambda: [A.GaussianBlur(4)], "kernel_size must be odd, got 4"),
        (lambda: [A.GaussianBlur(3, 0)], "sigma must be"),
        (lambda: [A.GaussianBlur((3, 17))], r"less than twice the image's sides, \(8, 9\)"),
        (lambda: [A.GaussianNoise(sigma=-1)], "sigma must be"),
        (lambda: [A.Normalize(0, 2), A.GaussianNoise()], "must not follow"),
        (lambda: [A.ElasticTransform(interpolation="bicubic")], "interpolation must be"),
    ],
)
def test_invalid_arguments_raise(make_stages, message):
    with pytest.raises(ValueError, match=message):
        apply_stages(make_stages(), torch.rand(1, 3, 8, 9))
