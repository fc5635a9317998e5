"""Boxes and keypoints follow the geometry, as in torchvision."""

import pytest
import torch
from torchvision import tv_tensors
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as TF

import regkernels as rk
from examples import detection
from regkernels import augment as A
from regkernels.augment import chunks

from .support import TO_FLOAT, make_boxes, make_instances

SIZES = [(40, 60), (51, 33), (40, 60)]
LAST_PIXEL = torch.tensor([0, 0, 1, 1])  # masks_to_boxes returns inclusive pixel indices
FIXED_TRANSFORMS = {
    "flips": [v2.RandomHorizontalFlip(1), v2.RandomVerticalFlip(1), v2.RandomHorizontalFlip(0)],
    "resize": [v2.Resize(25, max_size=35)],
    "crop_then_pad": [v2.CenterCrop((20, 24)), v2.Pad((3, 5, 7, 2))],
    "padded_crop": [v2.CenterCrop(57)],
    "central_resized_crop": [v2.RandomResizedCrop(16, (2, 3), (1, 1))],
    "rotations": [v2.RandomRotation((30, 30)), v2.RandomRotation((-20, -20), center=(9, 4))],
    "affine": [v2.RandomAffine((15, 15), scale=(1.3, 1.3), shear=(10, 10, -5, -5))],
    "across_passes": [v2.Resize((30, 50)), v2.RandomEqualize(1), v2.Resize(17, 3)],
    "random_sizes": [v2.RandomResize(30, 31), v2.RandomShortestSize([45], 60)],
    "scale_jitter": [v2.ScaleJitter((70, 50), (0.75, 0.75))],
    "sanitize": [v2.CenterCrop(18), v2.SanitizeBoundingBoxes(3, 20, None), v2.Resize(90)],
    "format": [v2.Pad(-6), v2.ClampBoundingBoxes("hard"), v2.ConvertBoundingBoxFormat("CXCYWH")],
}


def assert_same_annotations(actual, expected):
    assert (type(actual), actual.dtype) == (type(expected), expected.dtype)
    assert vars(actual) == vars(expected) | {"canvas_size": tuple(expected.canvas_size)}
    torch.testing.assert_close(actual.data.cpu(), expected.data, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", FIXED_TRANSFORMS)
@pytest.mark.parametrize(
    "box_format, clamping_mode", [("XYXY", "soft"), ("XYWH", None), ("CXCYWH", "hard")]
)
def test_fixed_transforms_match_torchvision(device, name, box_format, clamping_mode):
    images = [torch.zeros(3, *size, dtype=torch.uint8) for size in SIZES]
    boxes = [
        make_boxes(n, size, box_format, clamping_mode)
        for n, size in zip([9, 6, 0], SIZES, strict=True)
    ]
    points = [
        tv_tensors.KeyPoints(torch.rand(shape) * 70 - 5, canvas_size=size)
        for shape, size in zip([(7, 2), (0, 2), (2, 3, 2)], SIZES, strict=True)
    ]
    original = v2.Compose(FIXED_TRANSFORMS[name])
    out = A.Compose(original)(
        [image.to(device) for image in images],
        boxes=[item.to(device) for item in boxes],
        keypoints=points,
    )
    for sample, inputs in enumerate(zip(images, boxes, points, strict=True)):
        image, expected_boxes, expected_points = original(*inputs)
        assert out.x[sample].shape == image.shape
        assert_same_annotations(out.boxes[sample], expected_boxes)
        assert_same_annotations(out.keypoints[sample], expected_points)
        assert out.boxes[sample].device == out.x[0].device


def test_perspective_matches_torchvision():
    image, boxes = torch.zeros(1, 3, 40, 60), make_boxes(8, (40, 60))
    corners = [[0, 0], [59, 0], [59, 39], [0, 39]]
    out = A.Compose([A.RandomPerspective(0.6, 1)])(
        image, boxes=[boxes], keypoints=[torch.tensor(corners).float()]
    )
    endpoints = out.keypoints[0].round().long().tolist()
    assert endpoints != corners
    assert_same_annotations(out.boxes[0], TF.perspective(boxes, corners, endpoints))


RANDOM_STAGES = {
    "resized_crop": [A.RandomResizedCrop(48, (0.5, 1)), A.RandomQuarterTurns()],
    "moves": [A.RandomCrop(None, 5), A.RandomHorizontalFlip()],
    "warps": [A.RandomAffine(40, (0.1, 0.1), (0.8, 1.2), 10), A.RandomPerspective(0.3)],
    "elastic": [A.Pad(3), A.ElasticTransform(200, 8, "nearest"), A.RandomVerticalFlip()],
    "policy": [A.RandAugment(3), A.RandomChoice([A.RandomRotation(30), A.RandomInvert()])],
    "random_sizes": [A.RandomZoomOut(0, (1, 1.5)), A.ScaleJitter((50, 50), (0.8, 1.5))],
}


@pytest.mark.parametrize("name", RANDOM_STAGES)
@pytest.mark.parametrize("sizes", [[(48, 48)] * 6, [(48, 48), (60, 44)] * 3], ids=["batch", "list"])
def test_keypoints_stay_on_their_pixels(device, monkeypatch, name, sizes):
    """The mask contains each pixel's coordinates, so the output mask shows where it came from."""
    monkeypatch.setattr(chunks, "_MAX_UNSPLIT_PIXELS", 0)
    monkeypatch.setattr(chunks, "_MAX_PADDING_FACTOR", 1)
    grids = [torch.meshgrid(*map(torch.arange, size), indexing="ij") for size in sizes]
    masks = [torch.stack([x, y]).to(device) for y, x in grids]
    images = [torch.zeros(1, *size, device=device) for size in sizes]
    images = torch.stack(images) if len(set(sizes)) == 1 else images
    points = [14 + 20 * torch.rand(40, 2) for _ in sizes]
    out = A.Compose(RANDOM_STAGES[name], mask_fill=-1)(images, mask=masks, keypoints=points)
    errors = []
    for mask, before, after in zip(out.mask, points, out.keypoints, strict=True):
        is_inside = ((after >= 0) & (after < torch.tensor(mask.shape[:0:-1]))).all(dim=1)
        x, y = after[is_inside].long().T
        errors.append((mask.cpu()[:, y, x].T + 0.5 - before[is_inside]).abs().amax(dim=1))
    # Each nearest-neighbor lookup adds half a pixel, and a flip's convention adds one.
    assert len(torch.cat(errors)) > 150 and torch.cat(errors).max() < 2.6
    assert max((a - b).abs().max() for a, b in zip(points, out.keypoints, strict=True)) > 4


def test_sanitize_filters_labels_instance_masks_and_keypoints(device):
    counts, sizes = [12, 0, 7, 1], [(40, 60), (30, 30), (55, 35), (20, 20)]
    boxes, masks = zip(*map(make_instances, counts, sizes), strict=True)
    images = [torch.zeros(3, *size, dtype=torch.uint8, device=device) for size in sizes]
    stages = [A.RandomZoomOut(), A.RandomIoUCrop(sampler_options=[0]), A.RandomHorizontalFlip()]
    out = A.Compose([*stages, TO_FLOAT, A.SanitizeBoundingBoxes()])(
        images,
        mask=[mask.to(device) for mask in masks],
        boxes=boxes,
        keypoints=[item.data.view(-1, 2, 2) for item in boxes],
        labels=[{"class": 10 + torch.arange(n, device=device)} for n in counts],
        key=rk.new_key(1, device=device),
    )
    assert 0 < len(out.boxes[0]) < counts[0]
    for sample, indices in enumerate(out.box_indices):
        mask = out.mask[sample]
        assert type(mask) is tv_tensors.Mask and mask.shape[1:] == out.x[sample].shape[1:]
        assert torch.equal(out.labels[sample]["class"].cpu(), 10 + indices)
        assert out.keypoints[sample].shape == (len(indices), 2, 2)
        torch.testing.assert_close(masks_to_boxes(mask).cpu(), out.boxes[sample].data - LAST_PIXEL)


def test_box_at_the_edge_survives_a_resize():
    sizes = [(side, 3 * side + 1) for side in range(20, 60)]
    boxes = [torch.tensor([[0.0, 0, width, height]]) for height, width in sizes]
    pipeline = A.Compose([A.Resize((37, 91)), A.SanitizeBoundingBoxes()])
    out = pipeline([torch.zeros(1, *size) for size in sizes], boxes=boxes)
    torch.testing.assert_close(torch.cat(out.boxes), torch.tensor([[0.0, 0, 91, 37]] * 40))


def test_targets_change_neither_the_images_nor_the_inputs():
    x, key = torch.rand(3, 3, 20, 30), rk.new_key(0)
    boxes = [torch.tensor([[2, 3, 11, 17]]), torch.tensor([]), torch.ones(1, 4).half().numpy()]
    for stages in [], [A.RandomResizedCrop(9), A.ColorJitter(0.3, 0.3), A.RandomErasing()]:
        out = A.Compose([A.ClampBoundingBoxes(), *stages])(x, boxes=boxes, key=key)
        assert torch.equal(out.x, A.Compose(stages)(x, key=key).x)
        assert [item.dtype for item in out.boxes] == [torch.int64, torch.float32, torch.float16]
        assert (out.mask, out.keypoints, out.paired_images, out.labels) == (None,) * 4
        out.boxes[0].zero_()
    assert boxes[0].tolist() == [[2, 3, 11, 17]]


BOXES = [make_boxes(2, (8, 9))] * 2
ROTATED = tv_tensors.BoundingBoxes(torch.ones(1, 5), format="XYWHR", canvas_size=(8, 9))


@pytest.mark.parametrize(
    "stages, targets, message",
    [
        ([], {"boxes": BOXES[0]}, "boxes must be a list with one item per image"),
        ([], {"boxes": BOXES[:1]}, "boxes must have the images' 2 samples, got 1"),
        ([], {"boxes": [BOXES[0], make_boxes(1, (9, 8))]}, r"boxes\[1\].canvas_size must be"),
        ([], {"boxes": [BOXES[0], make_boxes(1, (8, 9), "XYWH")]}, "format of boxes must be equal"),
        ([], {"boxes": [ROTATED] * 2}, "format of boxes must be .*XYWHR"),
        ([], {"boxes": [torch.ones(4)] * 2}, r"must have shape \(K, 4\)"),
        ([], {"keypoints": BOXES}, "must be KeyPoints or a tensor"),
        ([], {"keypoints": [torch.ones(5, 3)] * 2}, r"must have shape \(K, ..., 2\)"),
        ([], {"labels": [torch.ones(2)] * 2}, "labels requires boxes"),
        ([], {"boxes": BOXES, "labels": [torch.ones(3)] * 2}, "one row for each of its 2 boxes"),
        ([A.CutMix()], {"boxes": BOXES}, "boxes is not supported with MixUp or CutMix"),
        ([A.RandomIoUCrop()], {}, "RandomIoUCrop requires boxes"),
    ],
)
def test_invalid_targets_raise_before_consuming_rng(stages, targets, message):
    state = torch.get_rng_state()
    with pytest.raises((TypeError, ValueError), match=message):
        A.Compose([A.RandomVerticalFlip(), *stages])(torch.zeros(2, 3, 8, 9), **targets)
    assert torch.equal(torch.get_rng_state(), state)


def test_detection_example_learns():
    assert detection.main(epochs=6) > 0.5
