"""torchvision's v1 transforms, and transforms that have no stage."""

import pickle

import pytest
import torch
from PIL import ImageOps
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import regkernels as rk
from regkernels import augment as A
from regkernels.augment.conversion import convert_pipeline

BICUBIC = v1.InterpolationMode.BICUBIC

CONSTRUCTORS = {
    "AutoAugment": lambda T: T.AutoAugment(T.AutoAugmentPolicy.SVHN, fill=[1, 2, 3]),
    "CenterCrop": lambda T: T.CenterCrop(5),
    "ColorJitter": lambda T: T.ColorJitter(0.1, (0.5, 0.7), 0, 0.2),
    "Compose": lambda T: T.Compose([T.PILToTensor(), T.Compose([T.Grayscale(3)])]),
    "ConvertImageDtype": lambda T: T.ConvertImageDtype(torch.float16),
    "ElasticTransform": lambda T: T.ElasticTransform([3.0, 4.0], 2.0),
    "Normalize": lambda T: T.Normalize(torch.tensor([0.5, 0.25, 0]), [1, 2, 3]),
    "Pad": lambda T: T.Pad([1, 2, 3, 4], 7),
    "RandAugment": lambda T: T.RandAugment(3, 5),
    "RandomAdjustSharpness": lambda T: T.RandomAdjustSharpness(2, 0.3),
    "RandomAffine": lambda T: T.RandomAffine(5, (0.1, 0.2), (1, 2), 4, center=[1, 2]),
    "RandomApply": lambda T: T.RandomApply([T.RandomInvert(), T.RandomEqualize(0.1)], 0.3),
    "RandomChoice": lambda T: T.RandomChoice(
        [T.RandomAutocontrast(), T.Grayscale(3)], [0.25, 0.75]
    ),
    "RandomCrop": lambda T: T.RandomCrop(5, [1, 2, 3, 4], True, 9),
    "RandomCrop with one margin": lambda T: T.RandomCrop(5, 4, padding_mode="reflect"),
    "RandomErasing": lambda T: T.RandomErasing(0.3),
    "RandomErasing with noise": lambda T: T.RandomErasing(value="random"),
    "RandomHorizontalFlip": lambda T: T.RandomHorizontalFlip(0.2),
    "RandomPerspective": lambda T: T.RandomPerspective(0.3, 0.7),
    "RandomPosterize": lambda T: T.RandomPosterize(3),
    "RandomResizedCrop": lambda T: T.RandomResizedCrop(5, (0.2, 0.5), interpolation=BICUBIC),
    "RandomRotation": lambda T: T.RandomRotation((10, 20), fill=3),
    "RandomSolarize": lambda T: T.RandomSolarize(100),
    "RandomVerticalFlip": lambda T: T.RandomVerticalFlip(0.2),
    "Resize": lambda T: T.Resize(5, max_size=9),
    "TrivialAugmentWide": lambda T: T.TrivialAugmentWide(7),
}


@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_v1_transform_converts_like_its_v2_namesake(name):
    actual, expected = (convert_pipeline([CONSTRUCTORS[name](module)]) for module in (v1, v2))
    assert actual == expected and actual.stages and not actual.unfused


@pytest.mark.filterwarnings("ignore:The transform `ToTensor")
@pytest.mark.parametrize("module", [v1, v2], ids=["v1", "v2"])
def test_to_tensor_scales_uint8(module):
    x = torch.randint(256, (2, 3, 4, 5), dtype=torch.uint8)
    torch.testing.assert_close(A.Compose([module.ToTensor()])(x).x, x / 255)


IMAGES = torch.arange(2 * 3 * 6 * 8, dtype=torch.uint8).view(2, 3, 6, 8)


class DropFirstColumn(v2.Transform):
    def transform(self, item, params):
        height, width = v2.functional.get_size(item)
        return v2.functional.crop(item, 0, 1, height, width - 1)


def test_leading_unknown_transforms_run_on_each_image():
    images = [v2.functional.to_pil_image(image) for image in IMAGES]
    original = v1.Compose(
        [ImageOps.mirror, v1.PILToTensor(), DropFirstColumn(), v1.RandomVerticalFlip(1)]
    )
    expected, pipeline = torch.stack([original(image) for image in images]), A.Compose(original)
    assert repr(pipeline).splitlines()[1:-1] == [
        "    # Not fused: called on each image.",
        "    PIL.ImageOps.mirror,",
        "    torchvision.transforms.transforms.PILToTensor,",
        f"    {__name__}.DropFirstColumn,",
        "    # Fused.",
        "    RandomVerticalFlip(p=1.0),",
    ]
    for copy in (pipeline, A.Compose([pipeline]), pickle.loads(pickle.dumps(pipeline))):
        assert torch.equal(copy(images).x, expected)


def test_leading_transform_with_unsupported_arguments_runs_on_each_image():
    pipeline = A.Compose([v2.RandomRotation((90, 90), expand=True), A.RandomInvert(1)])
    assert torch.equal(pipeline(IMAGES).x, 255 - IMAGES.rot90(1, (2, 3)))


def test_leading_v2_transform_also_transforms_the_targets():
    pipeline = A.Compose([DropFirstColumn(), A.RandomHorizontalFlip(1)])
    boxes = tv_tensors.BoundingBoxes([[2.0, 1, 5, 4]], format="XYXY", canvas_size=(6, 8))
    out = pipeline(IMAGES, mask=IMAGES[:, 0].long(), boxes=[boxes] * 2)
    assert torch.equal(out.x, IMAGES[..., 1:].flip(-1)) and torch.equal(out.mask, out.x[:, 0])
    assert out.boxes[1].tolist() == [[3, 1, 6, 4]] and type(out.mask) is torch.Tensor
    images, masks = pipeline(list(IMAGES), [tv_tensors.Mask(image[0]) for image in IMAGES])
    assert torch.equal(torch.stack(images), out.x) and torch.equal(torch.stack(masks), out.mask)


@pytest.mark.parametrize(
    "transform, targets, message",
    [
        (torch.flipud, {"mask": IMAGES[:, 0]}, r"mask .* stages\[0\] \(torch.flipud\)"),
        (DropFirstColumn(), {"paired_images": IMAGES}, r"paired_images .* stages\[0\]"),
        (DropFirstColumn(), {"mask": IMAGES[:1, 0]}, "mask must have 2 samples, got 1"),
    ],
)
def test_target_that_cannot_follow_a_leading_transform_raises(transform, targets, message):
    with pytest.raises(ValueError, match=message):
        A.Compose([transform])(IMAGES, **targets, key=rk.new_key(0))


@pytest.mark.parametrize(
    "stages, message",
    [
        ([v2.Resize(3), torch.flipud], r"stages\[1\] \(torch.flipud\) is not supported"),
        ([v2.Resize(3), v1.Compose([v1.Pad(1), abs])], r"stages\[1\]\[1\] \(builtins.abs\)"),
        ([v2.Resize(3), v2.RandomApply([abs])], r"stages\[1\] .*transforms\[0\] \(builtins.abs"),
        ([v2.Resize(3), v2.RandomRotation(9, expand=True)], r"stages\[1\] .*expand must be False"),
        ([v2.RandomInvert], r"stages\[0\] .*RandomInvert.* callable instance"),
        ([abs, v2.ToImage(), A.MixUp(), A.Cutout(2)], r"stages\[3\] .* follow stages\[2\]"),
    ],
)
def test_error_names_the_stage_and_its_index(stages, message):
    with pytest.raises((TypeError, ValueError), match=message):
        A.Compose(stages)
