"""timm's transforms, wrapped unchanged, against timm's own results on PIL images."""

import pickle
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import auto_augment, create_transform
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

import regkernels as rk
from regkernels import augment as A

from ..support.tensors import assert_rate
from .comparison import (
    MIN_P_VALUE,
    assert_same_outcomes,
    compute_min_p_value,
    extract_image_features,
    get_distinct,
    make_probe_image,
)
from .support import make_smooth_images

RECIPE = {
    "is_training": True,
    "auto_augment": "rand-m9-mstd0.5-inc1",
    "interpolation": "bicubic",
    "re_prob": 0.25,
    "re_mode": "pixel",
}
PROBE = make_probe_image(30, 40)
FILL = torch.tensor([1, 2, 3]).view(3, 1, 1)
NORMALIZED_LEVEL = 1 / (255 * 0.224)


@pytest.fixture(autouse=True)
def seed_timm():
    random.seed(0)
    np.random.seed(0)


def run_timm(transform, image, count):
    outputs = [transform(to_pil_image(image)) for _ in range(count)]
    return torch.stack([x if torch.is_tensor(x) else pil_to_tensor(x) for x in outputs])


def run_fused(transform, image, count):
    pipeline = A.Compose([transform])
    assert "Not fused" not in repr(pipeline)
    return pipeline(image.expand(count, -1, -1, -1), key=rk.new_key(0)).x


def compare_distributions(transform, original, resolution):
    actual = extract_image_features(run_fused(transform, PROBE, 3000).float())
    expected = extract_image_features(run_timm(original, PROBE, 600).float())
    return compute_min_p_value(actual, expected, resolution)


@pytest.mark.parametrize("magnitude", [3, 10])
@pytest.mark.parametrize("name", sorted(set(auto_augment.NAME_TO_OP) - {"GaussianBlurRand"}))
def test_operation_matches_timm_at_a_fixed_magnitude(name, magnitude):
    """The outcomes are the two signs."""
    hparams = {"translate_const": 7, "img_mean": (1, 2, 3), "interpolation": Image.BICUBIC}
    operation = auto_augment.AugmentOp(name, 1.0, magnitude, hparams)
    transform = auto_augment.RandAugment([operation], 1)
    image = make_smooth_images(3, 23, 37, dtype=torch.uint8, grid_size=12) // 4 * 3 + 20
    actual, expected = (get_distinct(run(transform, image, 16)) for run in (run_fused, run_timm))

    def is_close(a, e):
        errors = (a.int() - e.int()).abs()
        if name == "GaussianBlur":  # Pillow approximates it by box filters, with another border
            return errors[:, 6:-6, 6:-6].max() <= 4
        if name.startswith(("Rotate", "Shear", "Translate")):
            # Pillow extrapolates in the outer half of an edge pixel, where the kernels clamp.
            is_fill, is_actual_fill = ((x == FILL).all(dim=0, keepdim=True) for x in (e, a))
            is_edge = F.max_pool2d(F.pad(is_fill.float(), [1] * 4, value=1), 3, 1) > 0
            return torch.equal(is_fill, is_actual_fill) and (errors * ~is_edge).max() <= 1
        return errors.max() <= 2  # Pillow truncates after each step of a blend

    assert_same_outcomes(actual, expected, is_close)


def test_random_interpolation_matches_timm_away_from_the_edge():
    """The outcomes are two signs and two modes. A bilinear warp blends its edge with the fill."""
    transform = auto_augment.RandAugment([auto_augment.AugmentOp("Rotate", 1.0, 4)], 1)
    actual, expected = (
        get_distinct(run(transform, PROBE, 48)[..., 6:-6, 6:-6]) for run in (run_fused, run_timm)
    )
    assert len(actual) == len(expected) == 4
    assert_same_outcomes(actual, expected, lambda a, e: (a.int() - e.int()).abs().max() <= 1)


@pytest.mark.parametrize("name", ["SolarizeAdd", "SolarizeIncreasing", "ShearX", "Equalize"])
def test_operation_on_floats_matches_uint8(name):
    transform = auto_augment.RandAugment([auto_augment.AugmentOp(name, 1.0, 7)], 1)
    actual = 255 * run_fused(transform, PROBE / 255, 8).clamp(0, 1)
    torch.testing.assert_close(actual, run_fused(transform, PROBE, 8).float(), atol=0.51, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        RECIPE,
        RECIPE | {"auto_augment": "rand-m7-n3-mstd101-p0.8-mmax12", "interpolation": "random"},
        RECIPE | {"auto_augment": "v0-mstd0.5", "re_mode": "const", "re_prob": 0.9},
        RECIPE | {"auto_augment": "original"},
        RECIPE | {"auto_augment": "augmix-m8-w2"},
        RECIPE | {"auto_augment": "3a", "color_jitter": 0.3},
        {"is_training": True, "vflip": 0.3, "grayscale_prob": 0.2, "gaussian_blur_prob": 0.5},
    ],
    ids=lambda options: options.get("auto_augment", "color jitter"),
)
def test_training_distribution_matches_timm(options):
    transform = create_transform(24, **options)
    assert compare_distributions(transform, transform, 4 * NORMALIZED_LEVEL) > MIN_P_VALUE


@pytest.mark.parametrize(
    "name, std",
    [("Rotate", 2), ("TranslateXRel", 101), ("SolarizeIncreasing", 2), ("Brightness", 101)],
)
def test_magnitude_distribution_matches_timm(name, std):
    def create(magnitude):
        config = f"rand-m{magnitude}-n1-p1-mstd{std}"
        return auto_augment.rand_augment_transform(config, transforms=[name])

    assert compare_distributions(create(8), create(8), 2) > MIN_P_VALUE
    assert compare_distributions(create(4), create(8), 2) < MIN_P_VALUE


def test_magnitude_is_clipped_at_its_maximum():
    """Posterize keeps no bits only at magnitude 10, two standard deviations above the mean."""
    config, names = "rand-m9-mstd0.5-n1-p1", ["PosterizeIncreasing"]
    transform = auto_augment.rand_augment_transform(config, transforms=names)
    out = run_fused(transform, torch.full((3, 1, 1), 255, dtype=torch.uint8), 10_000)
    assert_rate((out[:, 0] == 0).float().mean(), 0.02275, 10_000)


def test_erasing_matches_timm():
    transform = create_transform(24, **RECIPE | {"re_prob": 0.7}).transforms[-1]
    x = torch.full((3, 20, 28), 9.0)
    expected = torch.stack([transform(x.clone()) for _ in range(1000)])
    actual = run_fused(transform, x, 3000)
    profiles = [
        torch.cat([(out != 9).any(dim).sum(-1) for dim in (-1, -2)], dim=1).float()
        for out in (actual, expected)
    ]
    assert compute_min_p_value(*profiles, 0) > MIN_P_VALUE
    noise = actual[actual != 9]
    assert (
        abs(noise.mean()) < 5 / len(noise) ** 0.5 and abs(noise.std() - 1) < 5 / len(noise) ** 0.5
    )


@pytest.mark.parametrize(
    "size, options",
    [
        (24, {"interpolation": "bicubic"}),
        (24, {"crop_mode": "squash", "crop_border_pixels": 3}),
        (25, {"crop_mode": "border", "crop_pct": 0.9}),
        ((3, 18, 27), {}),
        (24, {"use_prefetcher": True}),
        (24, {"is_training": True, "no_aug": True}),
    ],
    ids=str,
)
def test_evaluation_matches_timm(size, options):
    transform = create_transform(size, **options)
    images = [to_pil_image(make_probe_image(*shape)) for shape in [(45, 70), (61, 38), (20, 21)]]
    expected = torch.stack([transform(image) for image in images])
    # Pillow rounds after each axis of a resize.
    atol = 1 if expected.dtype == torch.uint8 else 1.01 * NORMALIZED_LEVEL
    torch.testing.assert_close(A.Compose(transform)(images).x, expected, atol=atol, rtol=0)


@pytest.mark.gpu_kernels("triton")
def test_recipe_agrees_across_backends_and_pickles(backend):
    pipeline = A.Compose(create_transform(12, **RECIPE | {"interpolation": "random"}))
    images = [make_probe_image(15 + n, 20) for n in range(6)]
    actual = pickle.loads(pickle.dumps(pipeline))(
        [image.to(backend.device) for image in images], key=backend.key()
    ).x
    with rk.use_backend("reference"):
        expected = pipeline(images, key=backend.key().cpu()).x
    errors = (actual.cpu() - expected).abs()
    assert (errors > 1.01 * NORMALIZED_LEVEL).float().mean() < 0.005  # ties at thresholds


@pytest.mark.parametrize(
    "options, message",
    [
        ({"auto_augment": "rand-tweights"}, r"stages\[2\] \(timm.*RandAugment\).* choice_weights"),
        ({"re_mode": "rand"}, r"stages\[5\] \(timm.*RandomErasing\).* got 'rand'"),
    ],
)
def test_unsupported_option_names_the_stage_and_index(options, message):
    with pytest.raises(ValueError, match=message):
        A.Compose(create_transform(24, **RECIPE | options))
