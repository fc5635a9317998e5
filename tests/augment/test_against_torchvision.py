"""Compares each stage's output with torchvision's, at fixed or recovered parameters."""

import itertools

import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as TF

import regkernels as rk
from regkernels import augment as A
from regkernels.augment import policies
from regkernels.augment.stage import PixelStage, StepKind, make_step
from regkernels.reference.render import unpack_sample
from regkernels.reference.transform_params import CONFIG_SIZE

from .support import (
    TO_FLOAT,
    assert_close_except_outliers,
    make_smooth_images,
    sample_transform_params,
)

BILINEAR, BICUBIC = v2.InterpolationMode.BILINEAR, v2.InterpolationMode.BICUBIC
EXACT = v2.InterpolationMode.NEAREST_EXACT
SHEARED = {"degrees": (20, 20), "scale": (1.2, 1.2), "shear": (10, 10, -7, -7)}

# These transforms are deterministic, so torchvision's output is the expected value.
DETERMINISTIC_STAGES = [
    v2.Resize((11, 50)),
    v2.Resize((4, 5)),
    v2.Resize((11, 50), antialias=False),
    v2.Resize((11, 50), BICUBIC),
    v2.Resize((11, 50), EXACT),
    v2.Resize(10),
    v2.Resize(20, max_size=25),
    v2.Resize(None, max_size=20),
    v2.CenterCrop((10, 12)),
    v2.CenterCrop((30, 12)),
    v2.RandomCrop((26, 43), padding=(1, 2, 5, 1), fill=1),
    *(v2.Pad((3, 1, 0, 6), padding_mode=mode) for mode in ("edge", "reflect", "symmetric")),
    v2.Pad((2, 3), fill=(0, 1, 0)),
    v2.RandomResizedCrop(9, scale=(2, 2)),  # no attempt fits
    v2.RandomHorizontalFlip(1),
    v2.RandomVerticalFlip(1),
    v2.RandomRotation((25, 25), fill=1),
    v2.RandomRotation((-100, -100), center=[5, 9]),
    v2.RandomAffine(**SHEARED),
    v2.RandomAffine(**SHEARED, center=[3, 4], fill=(1, 0, 1)),
    v2.ColorJitter(brightness=(1.4, 1.4)),
    v2.ColorJitter(contrast=(1.6, 1.6)),
    v2.ColorJitter(saturation=(0.3, 0.3)),
    *(v2.ColorJitter(hue=(hue_shift, hue_shift)) for hue_shift in (-0.5, 0.13)),
    v2.Grayscale(),
    v2.Grayscale(3),
    v2.RandomGrayscale(1),
    v2.RandomInvert(1),
    v2.RandomSolarize(1, 1),
    v2.RandomPosterize(3, 1),
    v2.RandomAutocontrast(1),
    v2.RandomEqualize(1),
    v2.RandomAdjustSharpness(1.9, 1),
    v2.GaussianBlur(23, 2),
    v2.GaussianBlur((9, 3), 0.7),
    v2.GaussianBlur((1, 45), 30),
    v2.GaussianNoise(0.3, 0),
    v2.RandomPhotometricDistort(p=0),
    v2.RandomApply([v2.RandomInvert(1), v2.RandomHorizontalFlip(1)], 1),
    v2.RandomApply([v2.RandomInvert(1), v2.RandomHorizontalFlip(1)], 0),
    v2.RandomChoice([v2.RandomInvert(1), v2.RandomEqualize(1), v2.Identity()], [0, 1, 0]),
]
STAGE_SEQUENCES = {
    "validation": [v2.Resize(16), v2.CenterCrop(14), v2.Normalize((0.4, 0.5, 0.6), (0.2,) * 3)],
    "a crop's edge bounds the filter": [v2.CenterCrop(14), v2.Resize(5), v2.RandomVerticalFlip(1)],
    "downscale then upscale": [v2.Resize((4, 4)), v2.Resize((30, 30))],
    "the fill is not color-adjusted": [v2.RandomInvert(1), v2.RandomRotation((31, 31), fill=0.2)],
    "the fill is color-adjusted": [v2.RandomRotation((31, 31), fill=0.2), v2.RandomInvert(1)],
    "contrast uses the mean before the crop": [
        v2.ColorJitter(contrast=(0.2, 0.2)),
        v2.CenterCrop(5),
    ],
    "a fill after Normalize": [v2.Normalize((0.4, 0.5, 0.6), (0.2,) * 3), v2.Pad(2, fill=-1)],
    "two fills": [v2.Pad(2, fill=1), v2.RandomAffine(**SHEARED, fill=0.5), v2.Pad(1)],
    "a flip after sharpness": [v2.RandomAdjustSharpness(2, 1), v2.RandomHorizontalFlip(1)],
    "blur between a flip and a crop": [
        v2.RandomVerticalFlip(1),
        v2.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.4)),
        v2.GaussianBlur(5, 1),
        v2.CenterCrop(9),
    ],
    "cubic after a warp": [v2.RandomRotation((31, 31)), v2.Resize((40, 9), BICUBIC)],
}


def describe_transform(transform):
    return str(transform).replace("\n", "")[:60]


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
@pytest.mark.parametrize("transform", DETERMINISTIC_STAGES, ids=describe_transform)
def test_stage_matches_torchvision(transform, dtype):
    x = make_smooth_images(2, 3, 23, 37, dtype=dtype, grid_size=9)
    # torchvision truncates bytes after each step of a blend, and a resize rounds between its axes.
    atol = 2 if dtype == torch.uint8 else 2e-5
    expected = transform(x)
    if isinstance(transform, v2.Resize) and dtype == torch.uint8:
        # torchvision's uint8 kernel also clamps between the axes, so compare with its float one.
        expected, atol = transform(x.float()).clamp(0, 255).round().byte(), 1
    # Only a nearest-neighbor warp can select another pixel because of rounding errors.
    is_warp = isinstance(transform, v2.RandomRotation | v2.RandomAffine)
    assert_close_except_outliers(A.Compose([transform])(x).x, expected, atol, 0.002 * is_warp)


@pytest.mark.parametrize("name", STAGE_SEQUENCES)
def test_stage_sequence_matches_torchvision(name):
    x = make_smooth_images(2, 3, 23, 37, grid_size=9)
    assert_close_except_outliers(
        A.Compose(STAGE_SEQUENCES[name])(x).x, v2.Compose(STAGE_SEQUENCES[name])(x), 2e-5, 0.003
    )


@pytest.mark.parametrize("size", [(12, 12), (60, 10), (90, 90)])
@pytest.mark.parametrize("angle", [20, 90])
def test_resize_after_warp_is_fused_and_antialiased(size, angle):
    stages = [v2.RandomRotation((angle, angle), BILINEAR), v2.CenterCrop(60), v2.Resize(size)]
    x = make_smooth_images(1, 3, 96, 96)
    assert sample_transform_params(stages, (96, 96), 1).passes.shape[1] == 1
    errors = A.Compose(stages)(x).x - v2.Compose(stages)(x)
    assert errors[..., 1:-1, 1:-1].abs().max() < 0.02
    noise = torch.rand(8, 3, 96, 96)
    assert 0.6 < A.Compose(stages)(noise).x.std() / v2.Compose(stages)(noise).std() < 1.35


def assert_equal_inside(actual, expected, x, warp):
    """Ignores the border with the fill, where torchvision's bilinear result is too dark."""
    inside = warp(torch.ones_like(x)) > 0.9999
    assert inside.float().mean() > 0.2
    torch.testing.assert_close(actual[inside], expected[inside], rtol=0, atol=1e-4)


def test_resized_crop_matches_torchvision_per_sample():
    x, key, stage = torch.rand(6, 3, 40, 50), rk.new_key(0), A.RandomResizedCrop((9, 30))
    params = sample_transform_params([stage], (40, 50), 6, key)
    for sample, actual in enumerate(A.Compose([stage])(x, key=key).x):
        top, left, bottom, right = unpack_sample(params, sample).passes[0].window
        expected = TF.resized_crop(x[sample], top, left, bottom - top, right - left, [9, 30])
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)


def test_bilinear_affine():
    x, stage = torch.rand(1, 3, 23, 37), v2.RandomAffine(**SHEARED, interpolation=BILINEAR)
    assert_equal_inside(A.Compose([stage])(x).x, stage(x), x, stage)


def test_perspective():
    x, key, stage = torch.rand(1, 3, 23, 37), rk.new_key(0), A.RandomPerspective(p=1)
    matrix = (
        sample_transform_params([stage], (23, 37), 1, key)
        .instructions[0, 1, CONFIG_SIZE:]
        .view(3, 3)
        .double()
    )
    starts = torch.tensor([[0, 0, 1], [36, 0, 1], [36, 22, 1], [0, 22, 1]]).double()
    ends = starts @ matrix.inverse().T
    ends = ends[:, :2] / ends[:, 2:]
    torch.testing.assert_close(ends, ends.round(), rtol=0, atol=1e-3)

    def warp(image):
        return TF.perspective(image, starts[:, :2].tolist(), ends.round().tolist())

    assert_equal_inside(A.Compose([stage])(x, key=key).x, warp(x), x, warp)


def test_elastic():
    x, key, stage = torch.rand(1, 3, 23, 37), rk.new_key(0), A.ElasticTransform(30, 3)
    pixels = sample_transform_params([stage], (23, 37), 1, key).fields[..., :37].permute(0, 2, 3, 1)

    def warp(image):
        return TF.elastic(image, pixels * 2 / torch.tensor([37, 23]))

    assert_equal_inside(A.Compose([stage])(x, key=key).x, warp(x), x, warp)


def test_color_jitter_order_is_uniform():
    factors = {"brightness": 1.5, "contrast": 1.7, "saturation": 1.9, "hue": 0.2}
    stage = v2.ColorJitter(**{name: (value, value) for name, value in factors.items()})
    x, parameters = torch.rand(3, 4, 4), stage.make_params([])
    orders = map(torch.tensor, itertools.permutations(range(4)))
    expected = torch.stack([stage.transform(x, parameters | {"fn_idx": order}) for order in orders])
    actual = A.Compose([stage])(x.expand(2400, 3, 4, 4), key=rk.new_key(0)).x
    errors, order = (actual[:, None] - expected).abs().amax(dim=(2, 3, 4)).min(dim=1)
    assert errors.max() < 1e-5
    assert (order.bincount(minlength=24) - 100).abs().max() < 4.5 * 100**0.5


def test_photometric_distortion_matches_torchvision_in_every_order():
    transform = v2.RandomPhotometricDistort((1.3, 1.3), (1.7, 1.7), (1.9, 1.9), (0.2, 0.2), p=1)
    x, parameters = torch.rand(3, 4, 4), transform.make_params([torch.empty(3, 4, 4)])
    variants = [
        {"contrast_before": is_before, "channel_permutation": order}
        for is_before in (True, False)
        for order in itertools.permutations(range(3))
    ]
    expected = torch.stack([transform.transform(x, parameters | variant) for variant in variants])
    actual = A.Compose([transform])(x.expand(1200, 3, 4, 4), key=rk.new_key(0)).x
    errors, variant = (actual[:, None] - expected).abs().amax(dim=(2, 3, 4)).min(dim=1)
    assert errors.max() < 1e-5
    assert (variant.bincount(minlength=12) - 100).abs().max() < 4.5 * 100**0.5


class SinglePolicyOperation(PixelStage):
    __hash__, __eq__ = object.__hash__, object.__eq__

    def __init__(self, policy, name, level):
        self._set_fields(policy=policy, operation=name, level=level)

    def _build_steps(self, size, pixel_format):
        return (
            make_step(
                StepKind.EXCLUSIVE,
                self.policy._make_operation(self.operation, self.level, size, pixel_format),
            ),
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
@pytest.mark.parametrize(
    "policy, bins",
    [(v2.TrivialAugmentWide, 31), (v2.RandAugment, 31), (v2.AutoAugment, 10), (v2.AugMix, 10)],
)
def test_policy_operations_match_torchvision(policy, bins, dtype):
    """Uses bilinear interpolation: with nearest, these angles put entire rows on ties."""
    original, x = (
        policy(interpolation=BILINEAR),
        make_smooth_images(1, 3, 41, 51, dtype=dtype, grid_size=9),
    )
    (converted,), apply = A.Compose([original]).stages, original._apply_image_or_video_transform
    for name, (get_magnitudes, is_signed) in original._AUGMENTATION_SPACE.items():
        magnitudes = get_magnitudes(bins, 41, 51)
        for index, sign in (0, 1), (2, -1), (7, 1), (bins - 1, -1):
            magnitude = 0.0 if magnitudes is None else float(magnitudes[index]) * sign**is_signed
            expected = apply(x, name, magnitude, BILINEAR, original._fill)
            actual = A.Compose([SinglePolicyOperation(converted, name, sign * index / (bins - 1))])(
                x
            ).x
            assert_close_except_outliers(
                actual, expected, 2 if dtype == torch.uint8 else 2e-5, 0.002
            )


def test_policy_tables_match_torchvision():
    assert set(policies.OPERATIONS) == set(v2.RandAugment._AUGMENTATION_SPACE)
    for policy in v2.AutoAugmentPolicy:
        converted = [pair.split() for pair in policies._POLICIES[policy.value].split(",")]
        assert converted == [
            [f"{name}:{round(10 * p)}:{magnitude or 0}" for name, p, magnitude in pair]
            for pair in v2.AutoAugment(policy)._policies
        ]


@pytest.mark.parametrize("name", ["validation", "two fills", "the fill is not color-adjusted"])
def test_mask_uses_nearest_exact_interpolation(name):
    geometric = [stage for stage in STAGE_SEQUENCES[name] if not isinstance(stage, v2.Normalize)]
    x, mask = make_smooth_images(1, 3, 23, 37), torch.randint(1, 9, (1, 23, 37))
    expected = tv_tensors.Mask(mask.byte())
    for stage in geometric:
        if isinstance(stage, v2.Resize):
            resized = TF.resize(expected.as_subclass(torch.Tensor), stage.size, EXACT)
            expected = tv_tensors.Mask(resized)
        elif hasattr(stage, "fill"):
            transform = type(stage).__new__(type(stage))
            vars(transform).update(vars(stage), _fill={"others": 255})
            expected = transform(expected)
        else:
            expected = stage(expected)
    actual = A.Compose([TO_FLOAT, *geometric], mask_fill=255)(x, mask=mask).mask
    assert_close_except_outliers(actual, expected.as_subclass(torch.Tensor).long(), 0, 0.003)
