"""The CPU's paths for passes that only resample, pad, crop and flip, against the reference."""

import pytest
import torch

import regkernels as rk
from regkernels import augment as A

from .support import TO_FLOAT, assert_close_except_outliers, make_smooth_images, to_interleaved

pytestmark = pytest.mark.gpu_kernels("triton")

FLIPS = [A.RandomHorizontalFlip(), A.RandomVerticalFlip()]
PIPELINES = {
    "one fill": [A.Resize(26), *FLIPS, A.RandomCrop(29, 9, fill=(1, 2, 3)), *FLIPS],
    "two equal fills": [A.Pad(3, 7), *FLIPS, A.RandomCrop((9, 21), 5, fill=7), TO_FLOAT],
    "two different fills": [A.Pad(3, 7), A.RandomCrop((19, 21), 5, fill=9)],
    "crops inside the padding": [A.RandomCrop(4, 14, fill=7), A.Cutout(2), A.CutMix()],
    "reflection": [A.RandomCrop(12, 4, padding_mode="reflect")],
    "after a color pass": [A.RandomInvert(), A.Resize(33), A.RandomCrop(35, 6), A.CutMix()],
    "cubic overshoot": [TO_FLOAT, A.Resize(31, "bicubic"), A.RandomCrop(30, 3, fill=2)],
    "diagonal affine": [A.CenterCrop(13), A.RandomAffine(0, (0.4, 0.4), (0.5, 2))],
}


@pytest.mark.parametrize("name", PIPELINES)
def test_image_and_mask_match_the_reference(backend, name):
    images = [
        make_smooth_images(3, 13 + n % 3, 19, dtype=torch.uint8, grid_size=9) for n in range(12)
    ]
    images[::2] = map(to_interleaved, images[::2])
    masks = [image[:2].short() for image in images]
    pipeline = A.Compose(PIPELINES[name], mask_fill=-1)
    inputs = ([item.to(backend.device) for item in items] for items in (images, masks))
    actual = pipeline(next(inputs), mask=next(inputs), key=backend.key())
    with rk.use_backend("reference"):
        expected = pipeline(images, mask=masks, key=backend.key().cpu())
    atol = 1 if expected.x.dtype == torch.uint8 else 1e-5
    assert_close_except_outliers(actual.x, expected.x, atol)
    assert torch.equal(actual.mask.cpu(), expected.mask)
