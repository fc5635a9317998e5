"""The labels that padding, erasing and dtype conversions write to a segmentation mask."""

import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

import regkernels as rk
from regkernels import augment as A

pytestmark = pytest.mark.gpu_kernels("triton")

IMAGES, SEVENS = torch.full((2, 3, 6, 8), 9, dtype=torch.uint8), torch.full((2, 6, 8), 7)


def get_labels(transform, mask, device="cpu"):
    return transform(IMAGES.to(device), mask=mask.to(device)).mask.unique().tolist()


@pytest.mark.parametrize(
    "make_transform",
    [
        lambda **options: A.Compose([v2.RandomErasing(1.0)], **options),
        lambda **options: A.Compose([A.Cutout(3), A.CutMix()], **options),
        lambda **options: rk.nn.BatchAugment(erase_prob=1.0, **options),
    ],
    ids=["RandomErasing", "Cutout", "BatchAugment"],
)
def test_erasing_writes_mask_only_with_mask_fill(backend, make_transform):
    assert get_labels(make_transform(), SEVENS, backend.device) == [7]
    assert get_labels(make_transform(mask_fill=0), SEVENS, backend.device) == [0, 7]


@pytest.mark.parametrize(
    "stages",
    [
        [v2.Pad(2, fill=255)],
        [v2.Pad(1, fill={tv_tensors.Image: (1, 2, 3), "others": 255})],
        [v2.RandomApply([v2.RandomRotation((90, 90), fill=100)], 1.0)],
        [v2.Pad(1, fill=1), v2.RandomInvert(1), v2.Pad((2, 0), fill=2), v2.CenterCrop(14)],
    ],
    ids=["Pad", "dictionary", "nested", "three_fills"],
)
def test_stage_fill_applies_to_mask_as_in_torchvision(backend, stages):
    mask = torch.randint(3, 90, SEVENS.shape)
    _, expected = v2.Compose(stages)(tv_tensors.Image(IMAGES), tv_tensors.Mask(mask))
    actual = A.Compose(stages)(IMAGES.to(backend.device), mask=mask.to(backend.device)).mask
    assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize(
    "stage",
    [
        A.RandomCrop(12, pad_if_needed=True, fill=255),
        A.RandomAffine((40, 50), fill=255),
        A.RandomPerspective(1.0, 1.0, fill=255),
        A.ElasticTransform(fill=255),
        A.RandAugment(16, 20, fill=255),
    ],
    ids=lambda stage: stage.name,
)
def test_mask_fill_overrides_the_stage_fill(stage):
    assert get_labels(A.Compose([stage]), SEVENS) == [7, 255]
    assert get_labels(A.Compose([stage], mask_fill=-1), SEVENS) == [-1, 7]


def test_several_fills_follow_cutmix_on_a_list(device):
    stages = [
        A.Pad(2, 200),
        A.Resize((9, 9), "nearest"),
        A.RandomRotation(45, fill=201),
        A.CutMix(),
    ]
    masks = [torch.randint(200, (5 + index, 7), device=device) for index in range(6)]
    out = A.Compose(stages)([mask[None].byte() for mask in masks], mask=masks)
    assert torch.equal(out.x[:, 0].long(), out.mask) and (out.lam < 1).any()


@pytest.mark.parametrize("fill", [(1, 2, 3), 0.5])
def test_stage_fill_that_is_not_a_label_requires_mask_fill(fill):
    with pytest.raises(ValueError, match="mask_fill must be given, because Pad's fill"):
        get_labels(A.Compose([A.ToDtype(torch.float32), A.Pad(1, fill)]), SEVENS)


def test_mask_fill_has_the_output_dtype(backend):
    def make_pipeline(mask_dtype, mask_fill=-100):
        stages = [A.Pad(1), A.ToDtype(torch.float32, True, mask_dtype)]
        return A.Compose(stages, mask_fill=mask_fill)

    assert get_labels(make_pipeline(torch.int64), SEVENS.byte(), backend.device) == [-100, 7]
    for pipeline in make_pipeline(torch.uint8), make_pipeline(torch.bfloat16, 257):
        with pytest.raises(ValueError, match="mask_fill must be representable"):
            get_labels(pipeline, SEVENS, backend.device)


def test_mask_passed_as_images_raises():
    image, mask = tv_tensors.Image(IMAGES[0, :1]), tv_tensors.Mask(IMAGES[:, :1])
    pipeline = A.Compose([A.Resize(4)])
    for call in (
        lambda: pipeline(mask),
        lambda: pipeline((image, tv_tensors.Mask(mask[0]))),
        lambda: pipeline((image, tv_tensors.Mask(SEVENS[0]))),
        lambda: rk.nn.BatchAugment()(mask),
        lambda: rk.compat.TimmMixup()(mask, torch.arange(2)),
    ):
        with pytest.raises(TypeError, match="mask="):
            call()


def test_mask_without_channels(backend):
    mask = torch.zeros(2, 0, 6, 8, device=backend.device)
    out = A.Compose([A.Pad(1)])(IMAGES.to(backend.device), mask=mask)
    assert out.mask.shape == (2, 0, 8, 10)
