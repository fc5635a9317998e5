"""Stages whose output size the host samples."""

import math

import pytest
import torch
from torchvision.transforms import v2

import regkernels as rk
from regkernels import augment as A

from .support import make_boxes

pytestmark = pytest.mark.gpu_kernels("triton")

SAMPLE_COUNT = 600


def compute_ks_statistic(a, b):
    values = torch.cat([a, b])
    return ((a[:, None] <= values).float() - (b[:, None] <= values).float()).mean(0).abs().max()


@pytest.mark.parametrize(
    "transform",
    [
        v2.RandomResize(6, 14),
        v2.ScaleJitter((30, 12), (0.3, 2.0)),
        v2.RandomShortestSize([8, 11, 11, 19], 25),
        v2.RandomZoomOut(side_range=(1.2, 3.0), p=0.7),
        v2.RandomIoUCrop(sampler_options=[0.0, 0.2, 0.4, 1.0], trials=5),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_distribution_matches_torchvision(transform):
    image, boxes = torch.zeros(1, 20, 30), make_boxes(3, (20, 30))
    boxes.copy_(torch.tensor([[2, 3, 14, 15], [12, 1, 29, 9], [20, 12, 24, 19]]))
    out = A.Compose([transform])([image] * SAMPLE_COUNT, boxes=[boxes] * SAMPLE_COUNT)
    actual, expected = (
        torch.tensor([[*x.shape[1:], *moved.data.flatten().tolist()] for x, moved in pairs])
        for pairs in (
            zip(out.x, out.boxes, strict=True),
            [transform(image, boxes) for _ in range(SAMPLE_COUNT)],
        )
    )
    bound = math.sqrt(math.log(2 / 1e-5) / SAMPLE_COUNT)  # two-sample KS at significance 1e-5
    for a, b in zip(actual.T, expected.T, strict=True):
        assert compute_ks_statistic((a + 0.01).floor(), (b + 0.01).floor()) < bound


def test_pixels_match_torchvision_at_the_sampled_parameters(backend):
    images = [torch.rand(3, *size, device=backend.device) for size in [(9, 12), (13, 7)]]
    for stage in A.RandomResize(5, 9), A.ScaleJitter((9, 9), (0.5, 1)), A.RandomShortestSize(5, 8):
        out = A.Compose([stage])(images, key=backend.key())
        for image, actual in zip(images, out.x, strict=True):
            torch.testing.assert_close(actual, v2.functional.resize(image, actual.shape[1:]))
    pipeline = A.Compose([A.RandomZoomOut(0, (1, 2), 1), A.RandomIoUCrop(sampler_options=[0])])
    boxes, origins = [torch.tensor([[1.0, 1, 6, 8]])] * 2, [torch.zeros(1, 2)] * 2
    out = pipeline(images, boxes=boxes, keypoints=origins, key=backend.key())
    for image, actual, origin in zip(images, out.x, out.keypoints, strict=True):
        left, top = (-origin[0]).long().tolist()
        margins = [-left, actual.shape[2] + left - image.shape[2]]
        margins += [-top, actual.shape[1] + top - image.shape[1]]
        assert torch.equal(actual, torch.nn.functional.pad(image, margins))


def test_later_stages_see_the_sampled_size(device):
    x, key = torch.rand(5, 3, 20, 30, device=device), rk.new_key(0, device=device)
    stages = [A.RandomResize(8, 30), A.ColorJitter(0.4, 0.4), A.RandomHorizontalFlip()]
    resized = A.Compose(stages, memory_format=torch.channels_last)(x, key=key).x
    cropped = A.Compose([*stages, A.CenterCrop(16)])(list(x), key=key).x
    assert len({image.shape for image in resized}) > 1
    expected = [v2.functional.center_crop(image, 16) for image in resized]
    torch.testing.assert_close(cropped, torch.stack(expected))


def test_iou_crop_terminates_if_no_crop_qualifies():
    x, boxes = torch.rand(2, 1, 30, 30), [torch.tensor([[0.0, 0, 1, 1]]), torch.zeros(0, 4)]
    out = A.Compose([A.RandomIoUCrop(sampler_options=[0.9], trials=2)])(x, boxes=boxes)
    torch.testing.assert_close((out.x, out.boxes), (x, boxes))


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: [A.RandomResize(9, 9)], "max_size must be at least 10"),
        (lambda: [A.RandomShortestSize([])], "min_size must have at least one"),
        (lambda: [A.RandomZoomOut(side_range=(0.5, 2))], "side_range must be at least 1"),
        (lambda: [A.RandomIoUCrop(max_scale=1.5)], "max_scale"),
        (lambda: [A.RandomApply([A.RandomZoomOut()])], "must not contain RandomZoomOut"),
        (lambda: [A.RandomResize(4, 90), A.Cutout(2)], "one size to erase or mix"),
    ],
)
def test_invalid_stages_raise(build, message):
    with pytest.raises(ValueError, match=message):
        A.Compose(build())(torch.zeros(4, 1, 8, 8))
