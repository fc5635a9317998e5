"""Each stage's output on a probe image has the same distribution as torchvision's."""

import pytest
import torch
from scipy import stats
from torchvision.transforms import v2

import regkernels as rk
from regkernels import augment as A
from regkernels.reference.render import unpack_sample
from regkernels.reference.transform_params import Op

from ..support.tensors import assert_rate
from .support import sample_transform_params

HEIGHT, WIDTH, EXPECTED_SAMPLE_COUNT, ACTUAL_SAMPLE_COUNT = 20, 28, 400, 4000
MIN_P_VALUE = 1e-5  # there are about 300 comparisons


def make_probe_image():
    """Red and green encode a pixel's source coordinates. Blue distinguishes it from the fill."""
    y, x = torch.meshgrid(
        torch.linspace(0.2, 0.7, HEIGHT), torch.linspace(0.1, 0.9, WIDTH), indexing="ij"
    )
    return torch.stack([x, y, 0.55 + 0.1 * (9 * x).sin()])


def extract_features(images):
    """Quantizes the features, so that rounding errors do not split a point mass."""
    height, width = images.shape[-2:]
    pixels = [images[..., row, column] for row, column in [(height // 2, width // 3), (-6, -8)]]
    covered = (images[:, 2:] > 0.3).float().mean(dim=(2, 3))
    return (torch.cat([*pixels, covered], dim=1) * 97.3 + 0.37).floor()


@pytest.mark.parametrize(
    "transform",
    [
        v2.RandomResizedCrop(12),
        v2.RandomResizedCrop(12, scale=(0.7, 1), ratio=(0.3, 1.2)),  # most attempts fail
        v2.RandomCrop(12, padding=(1, 2, 5, 3)),
        v2.RandomCrop((25, 12), pad_if_needed=True),
        v2.RandomHorizontalFlip(0.2),
        v2.RandomVerticalFlip(0.7),
        v2.RandomRotation((-20, 70)),
        v2.RandomAffine(0, translate=(0.3, 0.1)),
        v2.RandomAffine((0, 40), scale=(0.6, 1.3), shear=(-5, 30, -20, 0)),
        v2.RandomPerspective(0.6, 0.8, v2.InterpolationMode.NEAREST),
        v2.ElasticTransform((30, 12), 2, v2.InterpolationMode.NEAREST),
        v2.ColorJitter(0.5, 0.3, 0.8, 0.2),
        v2.RandomGrayscale(0.4),
        v2.RandomChannelPermutation(),
        v2.RandomPhotometricDistort(hue=(-0.2, 0.2), p=0.4),
        v2.AugMix(),
        v2.AugMix(9, 2, 1, 0.5, all_ops=False),
        v2.TrivialAugmentWide(),
        v2.RandAugment(3, 17),
        v2.AutoAugment(v2.AutoAugmentPolicy.SVHN),
        v2.RandomApply([v2.RandomInvert(), v2.RandomApply([v2.RandomRotation(90)])], 0.6),
        v2.RandomChoice([v2.RandomInvert(1), v2.Identity(), v2.RandomVerticalFlip(1)], [1, 2, 3]),
        v2.RandomApply([v2.RandomErasing(0.9)], 0.7),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_stage_distribution_matches_torchvision(transform):
    x = make_probe_image()
    expected = extract_features(torch.stack([transform(x) for _ in range(EXPECTED_SAMPLE_COUNT)]))
    actual = extract_features(
        A.Compose([transform])(x.expand(ACTUAL_SAMPLE_COUNT, -1, -1, -1), key=rk.new_key(0)).x
    )
    assert actual.std(dim=0).max() > 0
    assert stats.ks_2samp(actual, expected, method="asymp").pvalue.min() > MIN_P_VALUE


def test_crop_ratio_is_log_uniform():
    params = sample_transform_params(
        [A.RandomResizedCrop(8, (0.04, 0.04), (1, 4))], (256, 256), 2000
    )
    windows = [unpack_sample(params, sample).passes[0].window for sample in range(2000)]
    ratios = torch.tensor([(w.right - w.left) / (w.bottom - w.top) for w in windows])
    # The median's standard error is 1 / (2 sqrt(n) f), with the density f = 1 / (2 log 4) there.
    assert abs(ratios.median() - 2) < 4 * 0.031


@pytest.mark.parametrize("size, sigma", [((64, 256), 2.0), ((40, 40), 0.0)])
def test_elastic_displacement_is_isotropic_in_pixels(size, sigma):
    fields = sample_transform_params([A.ElasticTransform(50, sigma)], size, 16).fields[
        ..., 8:-8, 8 : size[1] - 8
    ]
    blur = 1 / (2 * torch.pi**0.5 * sigma) if sigma else 1
    expected = torch.full((2,), 25 * 3**-0.5 * blur)
    torch.testing.assert_close(fields.std(dim=(0, 2, 3)), expected, rtol=0.04, atol=0)
    assert abs(torch.corrcoef(fields.transpose(0, 1).flatten(1))[0, 1]) < 0.06


def test_stages_and_steps_are_independent():
    stages = [A.RandomInvert(), A.RandomInvert(), A.RandAugment(2)]
    ops = sample_transform_params(stages, (8, 8), 4000).instructions[:, 1:, 0]
    assert_rate((ops[:, 0] == ops[:, 1]).float().mean(), 0.5, 4000)
    assert_rate((ops[:, 2:] == Op.AFFINE).all(dim=1).float().mean(), (5 / 14) ** 2, 4000)
    x = torch.arange(2.0).expand(4000, 1, 1, 2)
    assert_rate(A.Compose([A.RandomHorizontalFlip()] * 2)(x).x[..., 0].mean(), 0.5, 4000)


def test_random_choice_converts_to_mixup_or_cutmix():
    choice = v2.RandomApply([v2.RandomChoice([v2.CutMix(alpha=2), v2.MixUp(alpha=3)], [1, 3])], 0.8)
    assert A.Compose([choice]).stages == (A.MixUpOrCutMix(3.0, 2.0, 0.25, p=0.8),)
