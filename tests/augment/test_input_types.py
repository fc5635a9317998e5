"""PIL images, NumPy arrays, mixed channel counts and instance masks as inputs."""

import math

import numpy
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as TF

import regkernels as rk
from regkernels import augment as A

from .support import TO_FLOAT, make_instances

pytestmark = pytest.mark.gpu_kernels("triton")

PIPELINE = A.Compose([A.RandomResizedCrop(8), A.ColorJitter(0.3, 0.3), TO_FLOAT])


def make_pil_image(mode, size=(11, 14)):
    image = TF.to_pil_image(torch.randint(256, (3, *size), dtype=torch.uint8))
    return image.convert(mode)


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "F"])
def test_pil_images_and_arrays_match_tensors(mode):
    images = [make_pil_image(mode), make_pil_image(mode, (9, 3))]
    pipeline, key = A.Compose([A.RandomResizedCrop(8)]), rk.new_key(0)
    expected = pipeline(list(map(TF.pil_to_tensor, images)), key=key).x
    read_only = list(map(numpy.asarray, images))
    reversed_strides = [array[::-1].copy()[::-1] for array in read_only]
    for inputs in images, read_only, reversed_strides, [images[0], read_only[1]]:
        assert torch.equal(pipeline(inputs, key=key).x, expected)


def test_array_batch_is_channels_last():
    batch, key = numpy.random.default_rng(0).random((2, 9, 12, 3)), rk.new_key(0)
    out = PIPELINE(batch, mask=batch[..., 0] > 0.5, key=key)
    x = torch.from_numpy(batch).permute(0, 3, 1, 2)
    torch.testing.assert_close(out, PIPELINE(x.float(), mask=x[:, 0] > 0.5, key=key))
    assert out.x.is_contiguous(memory_format=torch.channels_last)


def test_palette_is_applied_to_an_image_but_not_to_a_mask():
    image, bilevel = make_pil_image("P"), make_pil_image("1")
    out = A.Compose([])([image], mask=[image])
    assert torch.equal(out.x[0], TF.pil_to_tensor(image.convert("RGB")))
    assert torch.equal(out.mask, TF.pil_to_tensor(image))
    out = A.Compose([])([bilevel], mask=[bilevel])
    assert torch.equal(out.x[0], 255 * out.mask) and out.mask.max() == 1


def test_rgb_accepts_any_mix_of_modes():
    images = [make_pil_image(mode) for mode in ("L", "RGB", "CMYK", "P", "LA", "RGBA", "1")]
    pipeline, key = A.Compose([v2.RGB(), *PIPELINE.stages]), rk.new_key(0)
    expected = PIPELINE([image.convert("RGB") for image in images], key=key).x
    assert torch.equal(pipeline(images, key=key).x, expected)
    with pytest.raises(ValueError, match="add the RGB stage"):
        PIPELINE(images[:2])


def test_rgb_broadcasts_gray_tensors(backend):
    images = [torch.rand(count, 5, 6 + count, device=backend.device) for count in (1, 3, 1)]
    normalize = v2.Normalize((0.1, 0.2, 0.3), (1.0, 2.0, 3.0))
    for stages, inputs in [
        ([v2.RGB(), v2.CenterCrop(5), normalize], images),
        ([v2.RGB(), v2.CenterCrop(5), normalize], images[1:]),
        ([v2.RGB(), normalize], torch.stack(images[::2])),
        ([v2.Grayscale(), v2.RGB(), normalize], images[1:2]),
    ]:
        expected = torch.stack([v2.Compose(stages)(image) for image in inputs])
        torch.testing.assert_close(A.Compose(stages)(inputs).x, expected)


@pytest.mark.parametrize("dtype", ["<u2", ">u2"])
def test_uint16_inputs(dtype):
    array = numpy.random.default_rng(0).integers(2**16, size=(6, 7)).astype(dtype)
    expected = torch.from_numpy(array.astype("int64")).flip(1)
    flip, pads = A.RandomHorizontalFlip(1), [A.Pad(1, 1), A.Pad(1, 40000)]
    for inputs in [array], [Image.fromarray(array)], array[None, ..., None]:
        out = A.Compose([flip])(inputs, mask=[array], paired_images=inputs)
        for actual in out.x, out.mask, out.paired_images:
            assert actual.dtype == torch.uint16 and torch.equal(actual.long().squeeze(), expected)
        torch.testing.assert_close(A.Compose([flip, TO_FLOAT])(inputs).x[0, 0], expected / 65535)
    out = A.Compose(pads)([array], mask=[array])
    assert torch.equal(out.x[0].long(), out.mask.long())


def test_nan_fill_marks_images_and_float_masks():
    x = torch.ones(1, 1, 1, 2)
    out = A.Compose([A.Pad((1, 0, 0, 0), math.nan)])(x, mask=x[0], paired_images=x)
    for actual in out.x, out.mask, out.paired_images:
        torch.testing.assert_close(actual.flatten(), x.new_tensor([math.nan, 1, 1]), equal_nan=True)


def test_instance_masks_with_different_counts(backend):
    sizes, counts = [(9, 12), (14, 8), (9, 9)], [3, 0, 1]
    masks = [mask.to(backend.device) for _, mask in map(make_instances, counts, sizes)]
    images = [torch.zeros(1, *size, device=backend.device) for size in sizes]
    pipeline = A.Compose([A.RandomResizedCrop(7), A.RandomRotation(40), A.Cutout(3)], mask_fill=9)
    actual = pipeline(images, mask=masks, key=backend.key()).mask
    padded = [torch.cat([mask, mask.new_zeros(3 - len(mask), *mask.shape[1:])]) for mask in masks]
    expected = pipeline(images, mask=padded, key=backend.key()).mask
    for mask, reference, count in zip(actual, expected, counts, strict=True):
        assert type(mask) is tv_tensors.Mask and torch.equal(mask, reference[:count])
    with pytest.raises(ValueError, match="one instance count for MixUp or CutMix, got 3 and 0"):
        A.Compose([A.Resize((4, 4)), A.CutMix()])(images, mask=masks)


@pytest.mark.parametrize(
    "images, message",
    [
        (["image.png"], "must be tensors, NumPy arrays or PIL images, got str"),
        ([numpy.zeros((3, 70, 80), "uint8")], "A NumPy array is read as H, W or H, W, C"),
        ([numpy.zeros((7, 8), "int64")], "images must .* got torch.int64"),
    ],
)
def test_invalid_input_types_raise(images, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PIPELINE(images)
