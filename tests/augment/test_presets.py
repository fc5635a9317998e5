"""torchvision's reference presets and SimCLR's and DINO's views, wrapped unchanged."""

import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as TF

import regkernels as rk
from bench import presets
from regkernels import augment as A

from .comparison import (
    MIN_P_VALUE,
    assert_same_outcomes,
    compute_min_p_value,
    extract_image_features,
    get_distinct,
    make_probe_image,
)

HEIGHT, WIDTH = 30, 40
IMAGE = make_probe_image(HEIGHT, WIDTH)
BOXES = torch.tensor([[2.0, 3, 30, 26], [24, 2, 14, 10], [12, 11, 9, 12]])  # XYWH
LEVEL, NORMALIZED_LEVEL = 1 / 255, 1 / (255 * min(presets.STD))
CENTRAL_CROP = {"size": 24, "scale": (2, 2)}  # no attempt fits
DINO_VIEWS = ["first global", "second global", "local"]


def make_instance_masks():
    masks = torch.zeros(len(BOXES), HEIGHT, WIDTH, dtype=torch.uint8)
    for mask, (x, y, width, height) in zip(masks, BOXES.int().tolist(), strict=True):
        mask[y : y + height, x : x + width] = 1
    return masks


SEGMENTATION_MASK = tv_tensors.Mask(make_instance_masks().sum(dim=0, dtype=torch.uint8))
DETECTION_TARGET = {
    "boxes": tv_tensors.BoundingBoxes(BOXES, format="XYWH", canvas_size=(HEIGHT, WIDTH)),
    "labels": torch.tensor([1, 2, 4]),
    "masks": tv_tensors.Mask(make_instance_masks()),
    "image_id": 7,
}


def run_both(preset, target, count, expected_count):
    """Returns two lists of (image, target): from the fused pipeline, and from the original."""
    pipeline, image = A.Compose(preset), tv_tensors.Image(IMAGE)
    assert "Not fused" not in repr(pipeline)
    if target is None:
        actual = pipeline([image] * count, key=rk.new_key(0)).x
        expected = [preset(image) for _ in range(expected_count)]
        return actual.as_subclass(torch.Tensor), torch.stack(expected).as_subclass(torch.Tensor)
    images, targets = pipeline([image] * count, [target] * count, key=rk.new_key(0))
    expected = [preset(image, target) for _ in range(expected_count)]
    return list(zip(images, targets, strict=True)), expected


def create_crop(view):
    scale = (0.05, 0.4) if view == "local" else (0.4, 1.0)
    return v2.RandomResizedCrop(24, scale, interpolation=presets.BICUBIC)


IMAGE_PRESETS = {
    **{
        type(policy).__name__: presets.create_classification(policy, v2.RandomResizedCrop(24))
        for policy in (
            v2.RandAugment(interpolation=presets.BILINEAR),
            v2.TrivialAugmentWide(interpolation=presets.BILINEAR),
            v2.AutoAugment(interpolation=presets.BILINEAR),
            v2.AugMix(interpolation=presets.BILINEAR),
        )
    },
    "SimCLR": presets.create_simclr(v2.RandomResizedCrop(24)),
    **{f"DINO {view}": presets.create_dino(view, create_crop(view)) for view in DINO_VIEWS},
}


@pytest.mark.parametrize("name", IMAGE_PRESETS)
def test_image_preset_distribution_matches(name):
    actual, expected = map(extract_image_features, run_both(IMAGE_PRESETS[name], None, 2000, 300))
    assert compute_min_p_value(actual, expected, 4 * NORMALIZED_LEVEL) > MIN_P_VALUE


FIXED_VIEW = {
    "crop": v2.RandomResizedCrop(**CENTRAL_CROP),
    "jitter": v2.ColorJitter(brightness=(0.6, 0.6), contrast=(1.3, 1.3)),
    "blur": v2.GaussianBlur(13, 1.7),
}
FIXED_IMAGE_PRESETS = {
    "classification": presets.create_classification(
        v2.RandAugment(1, interpolation=v2.InterpolationMode.NEAREST),
        v2.RandomResizedCrop(**CENTRAL_CROP),
        flip_prob=1,
        erase_prob=0,
    ),
    "validation": v2.Compose(
        [
            v2.Resize(26),
            v2.CenterCrop(24),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(presets.MEAN, presets.STD),
            v2.ToPureTensor(),
        ]
    ),
    "SimCLR": presets.create_simclr(**FIXED_VIEW),
    "DINO": presets.create_dino("first global", **FIXED_VIEW),
}


@pytest.mark.parametrize("name", FIXED_IMAGE_PRESETS)
def test_image_preset_matches_at_fixed_parameters(name):
    """Only discrete choices remain, so the outputs can be enumerated."""
    actual, expected = map(get_distinct, run_both(FIXED_IMAGE_PRESETS[name], None, 1000, 500))

    def is_close(a, e):
        # torchvision rounds or truncates after each stage, which can also cross a threshold.
        return ((a - e).abs() > 4.01 * NORMALIZED_LEVEL).float().mean() < 0.03

    assert_same_outcomes(actual, expected, is_close)


def extract_segmentation_features(sample):
    image, mask = sample
    fractions = torch.stack([(mask == label).float().mean() for label in (0, 1, 2, 255)])
    return torch.cat([extract_image_features(image), 4 * fractions])


def test_segmentation_distribution_matches():
    results = run_both(presets.create_segmentation(15, 60, 28), SEGMENTATION_MASK, 1000, 400)
    actual, expected = (torch.stack(list(map(extract_segmentation_features, r))) for r in results)
    assert compute_min_p_value(actual, expected, 0.1) > MIN_P_VALUE


def resize_masks_exactly(monkeypatch):
    """torchvision resizes masks with "nearest", which is offset from the image by up to a pixel."""
    interpolate = torch.nn.functional.interpolate

    def interpolate_exactly(x, *, mode, **options):
        return interpolate(x, mode="nearest-exact" if mode == "nearest" else mode, **options)

    monkeypatch.setattr(TF._geometry, "interpolate", interpolate_exactly)


def get_distinct_samples(samples):
    return list({sample[0].numpy().tobytes(): sample for sample in samples}.values())


@pytest.mark.parametrize("size, crop_size", [(18, 26), (21, 27), (33, 44)])
def test_segmentation_matches_at_fixed_parameters(size, crop_size, monkeypatch):
    resize_masks_exactly(monkeypatch)
    preset = presets.create_segmentation(size, size + 1, crop_size)
    actual, expected = map(get_distinct_samples, run_both(preset, SEGMENTATION_MASK, 60, 60))

    def is_close(a, e):
        assert (a[1].dtype, a[1].shape) == (e[1].dtype, e[1].shape)
        return (a[0] - e[0]).abs().max() <= 1.01 * NORMALIZED_LEVEL and torch.equal(a[1], e[1])

    assert_same_outcomes(actual, expected, is_close)


def extract_detection_features(sample):
    """Lengths are in units of 30 pixels, so that one resolution suits every feature."""
    image, target = sample
    boxes, masks = target["boxes"].as_subclass(torch.Tensor), target["masks"].float()
    assert len(boxes) == len(masks) == len(target["labels"]) and target["image_id"] == 7
    counts = torch.tensor([*image.shape[-2:], 30 * target["labels"].sum(), masks.sum().sqrt()])
    return torch.cat([extract_image_features(image), counts / 30, boxes.sum(dim=0) / 30])


DETECTION_PRESETS = {
    "hflip": presets.create_detection(),
    "lsj": presets.create_lsj(48, (0.3, 2.0)),
    "multiscale": presets.create_multiscale((20, 28, 36, 44), 50),
    "ssd": presets.create_ssd(),
    "ssdlite": presets.create_detection(v2.RandomIoUCrop()),
}


@pytest.mark.parametrize("name", DETECTION_PRESETS)
def test_detection_distribution_matches(name):
    results = run_both(DETECTION_PRESETS[name], DETECTION_TARGET, 600, 250)
    actual, expected = (torch.stack(list(map(extract_detection_features, r))) for r in results)
    assert compute_min_p_value(actual, expected, 0.02) > MIN_P_VALUE


FIXED_DETECTION_PRESETS = {
    "hflip": presets.create_detection(),
    "lsj padded": presets.create_lsj(48, (0.67, 0.67)),
    "lsj cropped": presets.create_lsj(32, (1.125, 1.125)),
    "multiscale": presets.create_multiscale((18, 45), 56),
    "ssd": presets.create_ssd(
        v2.RandomPhotometricDistort(p=0),
        (1.04, 1.04),
        v2.RandomIoUCrop(0.95, 0.95, sampler_options=[0.0]),
    ),
}


@pytest.mark.parametrize("name", FIXED_DETECTION_PRESETS)
def test_detection_matches_at_fixed_parameters(name, monkeypatch):
    resize_masks_exactly(monkeypatch)
    results = run_both(FIXED_DETECTION_PRESETS[name], DETECTION_TARGET, 400, 300)

    def is_close(actual, expected):
        (image, target), (expected_image, expected_target) = actual, expected
        return (
            image.shape == expected_image.shape
            and (image - expected_image).abs().max() <= 1.01 * LEVEL
            and torch.equal(target["labels"], expected_target["labels"])
            and torch.equal(target["masks"], expected_target["masks"])
            and torch.allclose(target["boxes"], expected_target["boxes"], atol=1e-3)
        )

    assert_same_outcomes(*map(get_distinct_samples, results), is_close)
