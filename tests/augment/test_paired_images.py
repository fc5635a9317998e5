"""Paired images get the images' geometry at their own scale, and none of the color stages."""

import math

import pytest
import torch
import torch.nn.functional as F
from torchvision.transforms import v2

import regkernels as rk
from regkernels import augment as A

from .support import TO_FLOAT, make_smooth_images

pytestmark = pytest.mark.gpu_kernels("triton")


def upsample_nearest(x, scale):
    return x.repeat_interleave(scale, -1).repeat_interleave(scale, -2)


@pytest.mark.parametrize("scale", [1, 3])
def test_pixel_aligned_stages_are_exact(backend, scale):
    if backend.interpreted and scale == 1:
        pytest.skip("one row is enough for the slow interpreter")
    stages = [
        A.RandomCrop(6, 2, padding_mode="symmetric"),
        A.RandomCrop(6, 1, fill=(9, 8, 7)),
        A.RandomHorizontalFlip(),
        A.RandomQuarterTurns(),
        A.CutMix(per_sample=True),
    ]
    images = [torch.randint(256, (3, 7 + n, 9), device=backend.device).byte() for n in range(3)]
    targets = [upsample_nearest(image, scale) for image in images]
    out = A.Compose(stages)(images, paired_images=targets, key=backend.key())
    assert torch.equal(out.paired_images, upsample_nearest(out.x, scale)) and (out.lam < 1).any()


def test_batch_augment_stages_and_mixup(device):
    x = torch.rand(8, 2, 3, 6, 6, device=device)
    stages = [A.RandomCrop(None, 2), A.RandomHorizontalFlip(), A.MixUp()]
    out = A.Compose(stages)(x, paired_images=upsample_nearest(x, 2))
    torch.testing.assert_close(out.paired_images, upsample_nearest(out.x, 2))


@pytest.mark.parametrize(
    "stage",
    [
        A.RandomResizedCrop(20, interpolation="bicubic"),
        A.RandomAffine(30, (0.2, 0.2), (0.8, 1.3), 10, "bilinear"),
        A.RandomPerspective(0.4, 1),
        A.ElasticTransform(80, 4),
        A.ScaleJitter((30, 30), (0.6, 1.4)),
    ],
    ids=lambda stage: stage.name,
)
def test_interpolated_geometry_is_aligned(device, stage):
    """Interpolation preserves a linear ramp, so each output shows its source coordinates."""

    def make_ramps(height, width, scale):
        axes = [(torch.arange(side * scale) + 0.5) / scale for side in (height, width)]
        return torch.stack(torch.meshgrid(*axes, indexing="ij")).to(device)

    sizes = [(30, 41), (37, 25)] * 2
    images, targets = ([make_ramps(*size, scale) for size in sizes] for scale in (1, 4))
    stages = [stage, A.CenterCrop(12)]
    out = A.Compose(stages, paired_fill=math.nan)(images, paired_images=targets)
    pooled = F.avg_pool2d(out.paired_images, 4)
    is_interior = (-F.max_pool2d(-pooled.nan_to_num(0), 3, 1, 1) > 2).all(dim=1, keepdim=True)
    errors = (pooled - out.x).abs().masked_select(is_interior)
    assert len(errors) > 600 and errors.quantile(0.95) < 0.1


def test_color_stages_normalize_and_erasing_are_omitted(device):
    x, key = make_smooth_images(6, 3, 20, 24, dtype=torch.uint8).to(device), rk.new_key(0)
    crop, flip = A.RandomResizedCrop(12), A.RandomHorizontalFlip()
    colors = [A.ColorJitter(0.5, 0.5, 0.5, 0.2), A.GaussianBlur(3), A.Grayscale(1)]
    stages = [crop, *colors, flip, TO_FLOAT, A.GaussianNoise(), A.Normalize(0.5, 0.2), A.Cutout(5)]
    out = A.Compose(stages)(x, paired_images=x, key=key.to(device))
    assert torch.equal(out.x, A.Compose(stages)(x, key=key.to(device)).x)
    expected = A.Compose([crop, flip, TO_FLOAT])(x, key=key.to(device)).x
    torch.testing.assert_close(out.paired_images, expected, rtol=0, atol=0.501 / 255)


def test_fixed_stages_match_torchvision_at_the_larger_scale():
    def make_stages(scale):
        return [v2.CenterCrop(16 * scale), v2.Resize(10 * scale), v2.Pad(2 * scale, 0.5)]

    x, targets = torch.rand(2, 3, 20, 30), torch.rand(2, 3, 40, 60)
    out = A.Compose(make_stages(1))(x, paired_images=targets)
    torch.testing.assert_close(out.paired_images, v2.Compose(make_stages(2))(targets))


@pytest.mark.parametrize("fill, expected", [(None, 0.0), (math.nan, math.nan)])
def test_depth_map_keeps_its_units_and_dtype(fill, expected):
    stages = [A.Pad((1, 0, 0, 0), (124, 116, 104)), A.ToDtype(torch.float16, True)]
    images, depths = [torch.zeros(3, 1, 2, dtype=torch.uint8)], [torch.tensor([[1e5, 3.25]])]
    out = A.Compose(stages, paired_fill=fill)(images, paired_images=depths).paired_images
    torch.testing.assert_close(out, torch.tensor([[[expected, 1e5, 3.25]]]), equal_nan=True)


@pytest.mark.parametrize(
    "stage, shape, message",
    [
        (A.Pad(1), (2, 3, 4, 5), r"sizes times one integer, got \(4, 5\) for image 0"),
        (A.Pad(1), (2, 3, 16, 30), "sizes times one integer"),
        (A.Pad(1), (1, 3, 8, 10), "paired_images must have the images' 2 samples"),
        (A.Pad(1, padding_mode="reflect"), (2, 3, 16, 20), 'must not be "reflect"'),
        (A.Resize((1, 9000)), (2, 3, 16, 20), "sides of at most 16384"),
    ],
)
def test_invalid_paired_images_raise(stage, shape, message):
    with pytest.raises(ValueError, match=message):
        A.Compose([stage])(torch.zeros(2, 3, 8, 10), paired_images=torch.zeros(shape))
