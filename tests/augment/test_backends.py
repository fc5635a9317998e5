"""Every backend gives the reference's results for a key."""

import hashlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import regkernels as rk
from regkernels import augment as A

from ..support.tensors import to_layout
from .support import (
    TO_FLOAT,
    assert_close_except_outliers,
    make_smooth_images,
    sample_transform_params,
    to_interleaved,
)

pytestmark = pytest.mark.gpu_kernels("triton")

CROP, FILL = A.RandomResizedCrop((10, 19)), (0.1, 0.2, 0.3)
AFFINE = A.RandomAffine(30, (0.1, 0.2), (0.4, 1.2), (-10, 10, -5, 5), "bilinear", FILL)
# Together these cover every instruction, filter and border mode.
PIPELINES = {
    "jitter": [TO_FLOAT, CROP, AFFINE, A.ColorJitter(0.4, 0.4, 0.4, 0.2), A.RandomVerticalFlip()],
    "uint8": [A.Resize((9, 9), "bicubic"), A.RandomQuarterTurns(), A.Cutout(4), A.CutMix()],
    "folded": [TO_FLOAT, A.RandomRotation(40), A.RandomPerspective(p=0.8), A.Resize((9, 12))],
    "elastic": [TO_FLOAT, A.ElasticTransform(20, 2), A.RandomCrop(14, 3, True, 0, "reflect")],
    "filters": [
        A.Resize((9, 12), "random"),
        A.RandomRotation(40, "bicubic", fill=9),
        A.GaussianNoise(),
        A.GaussianBlur((5, 7)),
        A.RandomChannelPermutation(),
    ],
}
LONG_PIPELINES = {
    "elastic last": [
        TO_FLOAT,
        CROP,
        A.Pad(7, padding_mode="symmetric"),
        A.ElasticTransform(40, (6, 1)),
    ],
    "policy": [CROP, A.RandAugment(6), TO_FLOAT, A.RandomErasing(1, value="random"), A.MixUp()],
    "other policies": [CROP, A.AutoAugment("cifar10", "bilinear", 9), A.TrivialAugmentWide()],
    "views": [TO_FLOAT, A.RandomPhotometricDistort(), A.GaussianBlur(17), CROP, A.GaussianNoise()],
    "color first": [A.ColorJitter(0, 0.5), A.RandomEqualize(), A.Resize((7, 33), "nearest")],
}
COLOR_STAGES = [
    A.RandomEqualize(1),
    A.RandomAutocontrast(1),
    A.RandomAdjustSharpness(2, 1),
    A.RandomChoice([A.RandomInvert(1), A.RandomPosterize(3, 1)]),
]


def assert_matches_reference(backend, stages, images, mask=None):
    def to_device(batch):
        is_list = isinstance(batch, list)
        return [x.to(backend.device) for x in batch] if is_list else batch.to(backend.device)

    pipeline, key = A.Compose(stages, mask_fill=100), backend.key()
    actual = pipeline(to_device(images), mask=None if mask is None else to_device(mask), key=key)
    with rk.use_backend("reference"):
        expected = pipeline(images, mask=mask, key=key.cpu())
    atol = {torch.uint8: 1, torch.float32: 1e-4}.get(expected.x.dtype, 2**-7)
    assert_close_except_outliers(actual.x, expected.x, atol, max_outlier_fraction=0.003)
    assert actual.x.stride() == expected.x.stride()
    assert torch.equal(actual.perm.cpu(), expected.perm)
    torch.testing.assert_close(actual.lam.cpu(), expected.lam)
    if mask is not None:
        assert_close_except_outliers(actual.mask, expected.mask, 0, max_outlier_fraction=0.003)


def make_variable_size_batch(backend):
    sizes = [(17, 22), (13, 9)] + [(20, 70), (61, 48), (33, 33)] * (not backend.interpreted)
    images = [make_smooth_images(3, *size, dtype=torch.uint8) for size in sizes]
    images[1] = to_interleaved(images[1])
    return images, [(image[0] // 16).long() for image in images]


def skip_unless_native(backend):
    if backend.interpreted or backend.name == "reference":
        pytest.skip("too slow for the interpreter, and trivial for the reference")


@pytest.mark.parametrize("name", PIPELINES)
def test_list_with_masks(backend, name):
    assert_matches_reference(backend, PIPELINES[name], *make_variable_size_batch(backend))


@pytest.mark.parametrize("name", LONG_PIPELINES)
def test_long_pipelines(backend, name):
    skip_unless_native(backend)
    assert_matches_reference(backend, LONG_PIPELINES[name], *make_variable_size_batch(backend))


@pytest.mark.slow
@pytest.mark.parametrize("name", LONG_PIPELINES)
def test_long_pipelines_on_every_backend(backend, name):
    assert_matches_reference(backend, LONG_PIPELINES[name], *make_variable_size_batch(backend))


@pytest.mark.oldest_torch
def test_statistics_cover_the_entire_frame(backend):
    assert_matches_reference(
        backend, [*COLOR_STAGES, A.Grayscale()], make_smooth_images(1, 3, 17, 19, dtype=torch.uint8)
    )


@pytest.mark.oldest_torch
def test_channels_last_output(backend):
    stages = [A.Resize((5, 6)), A.ToDtype(torch.bfloat16, True), A.Normalize(FILL, 1)]
    assert_matches_reference(
        backend, stages, to_interleaved(make_smooth_images(1, 3, 6, 7, dtype=torch.uint8))
    )


@pytest.mark.parametrize("channels", [1, 3])
def test_augmix(backend, channels):
    is_small = backend.interpreted
    stages = [CROP, A.AugMix(9, 2, 1) if is_small else A.AugMix(9), A.RandomVerticalFlip()]
    x = make_smooth_images(2 if is_small else 12, channels, 20, 20)
    assert_matches_reference(backend, stages, x)


def test_videos(backend):
    stages = [A.RandomRotation(30), A.GaussianNoise(), A.Cutout(3), A.MixUp(), TO_FLOAT]
    assert_matches_reference(backend, stages, make_smooth_images(2, 2, 5, 6, 7, dtype=torch.uint8))


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "every_other", "odd_offset"])
@pytest.mark.parametrize(
    "dtype, mask_dtype",
    [
        (torch.uint8, torch.uint8),
        (torch.float32, torch.int32),
        (torch.bfloat16, torch.float16),
        (torch.float16, torch.float64),
    ],
    ids=str,
)
def test_dtypes_and_layouts(backend, dtype, mask_dtype, layout):
    skip_unless_native(backend)
    x, mask = (
        make_smooth_images(3, 3, 21, 40, dtype=dtype),
        torch.randint(9, (3, 2, 21, 40)).to(mask_dtype),
    )
    assert_matches_reference(
        backend, [CROP, A.RandomHorizontalFlip()], to_layout(x, layout), to_layout(mask, layout)
    )


@pytest.mark.parametrize("channels", [1, 2, 4, 7])
def test_channel_counts(backend, channels):
    skip_unless_native(backend)
    color_stages = [A.ColorJitter(0.3, 0.3, 0.3, 0.3), *COLOR_STAGES, A.Grayscale(3)] * (
        channels == 1
    )
    stages = [CROP, A.RandomRotation(60, "bilinear", fill=0.5), *color_stages]
    assert_matches_reference(
        backend, stages, to_interleaved(make_smooth_images(2, channels, 30, 30))
    )


SIDES = st.sampled_from([1, 2, 3, 7, 8, 9, 15, 16, 17, 33, 70])


def test_arbitrary_sizes(backend):
    skip_unless_native(backend)

    @given(SIDES, SIDES, SIDES, SIDES, st.booleans(), st.sampled_from(["bilinear", "bicubic"]))
    def check_sizes(height, width, out_height, out_width, is_interleaved, mode):
        x = make_smooth_images(2, 3, height, width)
        crop = A.RandomResizedCrop((out_height, out_width), interpolation=mode)
        warps = [AFFINE, A.ElasticTransform(9, 2), A.RandomPerspective(1.0), *COLOR_STAGES[1:3]]
        warps += [A.RandomRotation(30, "bicubic"), A.GaussianNoise()]
        warps += [A.GaussianBlur((min(2 * out_width - 1, 9), min(2 * out_height - 1, 9)))]
        for stages in [crop, A.RandomVerticalFlip()], [crop, *warps]:
            assert_matches_reference(backend, stages, to_interleaved(x) if is_interleaved else x)

    check_sizes()


@pytest.mark.parametrize(
    "stage",
    [
        A.RandomAffine(1e30, scale=(1e-30, 1e-20), shear=(90, 90, 90, 90)),
        A.RandomAffine(0, scale=(1e20, 1e30), interpolation="bilinear"),
        A.RandomRotation(90, center=(1e30, -1e30)),
        A.RandomAffine(90, scale=(1e-30, 1e30), interpolation="bicubic"),
        A.ElasticTransform(1e30, 128),
    ],
)
def test_extreme_warps_read_in_bounds(backend, stage):
    skip_unless_native(backend)
    x = torch.ones(3, 3, 20, 33, device=backend.device)
    out = A.Compose([stage, A.Resize((5, 5))])(x, mask=x[:, 0].long())
    assert ((out.x >= 0) & (out.x <= 1.001)).all() and set(out.mask.unique().tolist()) <= {0, 1}


def test_empty_batch(backend):
    x = torch.zeros(0, 3, 20, 20, dtype=torch.uint8)
    out = A.Compose(PIPELINES["uint8"])(x.to(backend.device), mask=x[:, 0].to(backend.device))
    assert (out.x.shape, out.mask.shape, out.lam.shape) == ((0, 3, 9, 9), (0, 9, 9), (0,))


def test_sampled_parameters_are_stable_for_a_key(backend):
    stages = [CROP, A.RandomHorizontalFlip(), AFFINE, A.ColorJitter(0.4, hue=0.1), A.RandAugment(1)]
    instructions, passes, _ = sample_transform_params(stages, (50, 60), 40, backend.key())
    values = torch.where(instructions[..., :1] > 0, instructions[..., 9:12], 0)
    parameters = [
        instructions[..., 0].tolist(),
        passes[..., 6:10].tolist(),
        (values * 7).int().tolist(),
    ]
    text = str([torch.tensor(values).int().tolist() for values in parameters])
    assert hashlib.sha256(text.encode()).hexdigest()[:12] == "5a71b97bfbf9"
