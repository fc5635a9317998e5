"""torchvision's calling convention: the result has the structure of the arguments."""

import pytest
import torch
from torch.utils._pytree import tree_flatten
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as TF

import regkernels as rk
from regkernels import augment as A

from .support import make_instances

GEOMETRY = [v2.Pad((-9, -4, -8, -5)), v2.RandomHorizontalFlip(1), v2.RandomInvert(1)]
ORIGINAL = v2.Compose([*GEOMETRY, v2.SanitizeBoundingBoxes()])


def make_sample(count, size):
    boxes, masks = make_instances(count, size)
    image = tv_tensors.Image(torch.randint(256, (3, *size), dtype=torch.uint8))
    target = {
        "boxes": boxes,
        "masks": masks,
        "semantic": tv_tensors.Mask(image[0] % 5),
        "points": tv_tensors.KeyPoints(torch.rand(4, 2) * 20, canvas_size=size),
        "labels": torch.arange(count),
        "area": torch.rand(count),
        "metadata": {"id": count, "name": "image.png", "size": size, "tags": []},
    }
    return image, target


def assert_same_structure(actual, expected):
    (actual_leaves, actual_spec), (expected_leaves, expected_spec) = map(
        tree_flatten, (actual, expected)
    )
    assert actual_spec == expected_spec
    for leaf, reference in zip(actual_leaves, expected_leaves, strict=True):
        assert type(leaf) is type(reference)
        if isinstance(leaf, torch.Tensor):
            assert vars(leaf) == vars(reference)
            torch.testing.assert_close(leaf.data, reference.data)
        else:
            assert leaf == reference


def test_detection_samples_match_torchvision():
    samples = [make_sample(20, (30, 40)), make_sample(0, (25, 22)), make_sample(5, (25, 22))]
    expected, pipeline = [ORIGINAL(*sample) for sample in samples], A.Compose(ORIGINAL)
    assert 0 < len(expected[0][1]["labels"]) < 20
    assert_same_structure(pipeline(*samples[0]), expected[0])
    assert_same_structure(pipeline(samples[0]), expected[0])
    assert_same_structure(next(iter(DataLoader(samples, 3, collate_fn=pipeline))), expected)
    assert_same_structure(pipeline(*zip(*samples, strict=True)), tuple(zip(*expected, strict=True)))
    merged, expected = ([{**target, "x": x} for x, target in rows] for rows in (samples, expected))
    assert_same_structure(pipeline(merged[0]), expected[0])
    assert_same_structure(pipeline(merged), expected)
    names = "x", "boxes", "labels", "masks"
    merged, expected = ({n: [row[n] for row in rows] for n in names} for rows in (merged, expected))
    assert_same_structure(pipeline(merged), expected)


def test_labels_getter_selects_several_tensors():
    def get_labels(sample):
        return sample[1]["labels"], sample[1]["area"], sample[1]["points"]

    image, target = make_sample(20, (30, 40))
    target["points"] = tv_tensors.KeyPoints(target["boxes"][:, :2], canvas_size=(30, 40))
    original = v2.Compose([*GEOMETRY, v2.SanitizeBoundingBoxes(labels_getter=get_labels)])
    expected = original(image, target)
    expected[1]["points"] = tv_tensors.KeyPoints(expected[1]["points"], canvas_size=(21, 23))
    assert_same_structure(A.Compose(original)(image, target), expected)


def test_positional_masks_equal_the_keyword(device):
    x, key = torch.rand(4, 3, 12, 15, device=device), rk.new_key(0, device=device)
    mask, labels = (x[:, 0] * 9).long(), torch.arange(4)
    pipeline = A.Compose([A.RandomResizedCrop(8), A.ColorJitter(0.3)])
    out = pipeline(x, mask=mask, key=key)
    assert_same_structure(pipeline(x, mask, labels, key=key), (out.x, out.mask, labels))
    assert_same_structure(pipeline(list(x), list(mask), key=key), (list(out.x), list(out.mask)))
    actual = pipeline({"mask": tv_tensors.Mask(mask), "image": tv_tensors.Image(x)}, key=key)
    expected = {"mask": tv_tensors.Mask(out.mask), "image": tv_tensors.Image(out.x)}
    assert_same_structure(actual, expected)
    first, second = pipeline(tv_tensors.Image(x), tv_tensors.Image(x.clone()))
    assert torch.equal(first, second)
    images, masks = A.Compose([A.CutMix()])(x, x[:, 0])
    assert torch.equal(images[:, 0], masks)


def test_as_a_datasets_transform():
    image = torch.randint(256, (3, 20, 30), dtype=torch.uint8)
    pil_image, pipeline = TF.to_pil_image(image), A.Compose(GEOMETRY)
    expected, mask = v2.Compose(GEOMETRY)(image, tv_tensors.Mask(image[0]))
    for value in pil_image, image.permute(1, 2, 0).numpy():
        assert_same_structure(pipeline(value), expected)
        assert_same_structure(pipeline(value, 7), (expected, 7))
        assert_same_structure(pipeline(value, TF.to_pil_image(image[0])), (expected, mask.data))


IMAGE, TARGET = make_sample(2, (20, 30))
GRAY = TF.to_pil_image(IMAGE[0])


@pytest.mark.parametrize(
    "stages, inputs, message",
    [
        ([], [{"name": "a"}], "must contain an image"),
        ([], [GRAY, GRAY], "can be a mask or an image"),
        ([], [IMAGE, tv_tensors.Image(IMAGE[:, 1:])], "paired_images= accepts another scale"),
        ([], [IMAGE, TARGET["boxes"], TARGET["boxes"]], "at most one BoundingBoxes"),
        ([], [[IMAGE, IMAGE], [TARGET, {}]], "must have the same keys"),
        ([A.SanitizeBoundingBoxes()], [IMAGE, {"boxes": TARGET["boxes"]}], "found no labels"),
        ([A.CutMix()], [[IMAGE, IMAGE], torch.arange(2)], "requires num_classes"),
        ([A.MixUp()], [[IMAGE, IMAGE], ["a", "b"]], "the images and one tensor of labels"),
    ],
)
def test_invalid_structures_raise(stages, inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        A.Compose(stages)(*inputs)


@pytest.mark.parametrize("is_one_hot", [False, True])
def test_mixing_returns_labels_that_match_the_images(is_one_hot):
    """Image i is filled with i, so a mixed image's mean is the expectation of its label."""
    labels, options = torch.arange(6), {} if is_one_hot else {"num_classes": 6}
    images = labels.float().view(6, 1, 1, 1).expand(6, 3, 8, 8)
    pipeline = A.Compose([v2.RandomChoice([v2.MixUp(**options), v2.CutMix(**options)])])
    for _ in range(6):
        x, targets = pipeline(images, torch.eye(6) if is_one_hot else labels)
        torch.testing.assert_close(x.mean(dim=(1, 2, 3)), targets @ labels.float())
        torch.testing.assert_close(targets.sum(dim=1), torch.ones(6))
