import pytest
import torch

import regkernels as rk
from regkernels._utils.layout import get_memory_order
from regkernels.ops.sample_batch import (
    BatchConfig,
    ErasingConfig,
    MixingConfig,
    MoveConfig,
    make_erasing_config,
    sample_batch_parameters,
)

from ..support.tensors import (
    IMAGE_DTYPES,
    LAYOUTS,
    assert_matches_float64,
    assert_rate,
    make_random_tensor,
    parametrize,
    to_layout,
)

pytestmark = pytest.mark.gpu_kernels("triton")

SHAPES = [
    (5, 2, 100),
    (5, 2, 4, 5, 6),
    (3, 3, 120, 130),
    (4, 8, 3, 1),
    (1, 1, 1),
    (0, 3, 4, 4),
    (2, 3, 0, 4),
]


def sample_reference_params(backend, shape, **plan):
    with rk.use_backend("reference"):
        return sample_batch_parameters(backend.key().cpu(), shape, BatchConfig(**plan))


@parametrize("extents", [(100,), (32, 17), (9, 20, 31), (1, 7), (0, 4), (4, 300), (3, 90, 5)])
@pytest.mark.parametrize(
    "plan",
    [
        {
            "mixing": MixingConfig(0.8, 1.0, 0.7, 0.5),
            "per_sample": True,
            "moving": MoveConfig(4.0, 0.5, 1.0),
        },
        {
            "mixing": MixingConfig(1.0, 0.3, 1.0, 1.0),
            "holes": 1,
            "erasing": make_erasing_config(0.8, (0.02, 0.9), (0.3, 3.3)),
        },
        {
            "holes": 3,
            "erasing": ErasingConfig(0.6, 0, 0, 0, 0),
            "sides": 5,
            "moving": MoveConfig(0.0, 1.0, 0.0),
        },
    ],
    ids=["mix_and_move", "cutmix_and_erase", "cutout"],
)
def test_sampled_params_match_the_reference(backend, extents, plan):
    plan = {**plan, "sides": (5,) * len(extents)} if "sides" in plan else plan
    shape = (150, 3, *extents)
    actual = sample_batch_parameters(backend.key(), shape, BatchConfig(**plan))
    torch.testing.assert_close(
        actual, sample_reference_params(backend, shape, **plan), check_device=False
    )


def assert_cutmix_matches_reference(backend, x, per_sample=True):
    params = sample_reference_params(
        backend, x.shape, mixing=MixingConfig(1.0, 2.0, 1.0, 1.0), per_sample=per_sample
    )
    options = {"alpha": 2.0, "per_sample": per_sample, "key": backend.key()}
    options["spatial_dims"] = x.dim() - 2
    y = assert_matches_float64(
        backend,
        lambda x: rk.cutmix(x, **options).x,
        lambda x: rk.reference.paste(x, x, params.perm, params.mix_boxes),
        [x],
    )
    assert torch.equal(rk.cutmix(x.clone(), inplace=True, **options).x, y)
    return y


def assert_erase_matches_reference(backend, x, fill):
    erasing = make_erasing_config(0.9, (0.1, 0.5), (0.3, 3.3))
    boxes = sample_reference_params(backend, x.shape, holes=1, erasing=erasing).holes
    fills, key = ((), backend.key().cpu()) if fill == "normal" else (fill, None)
    expected = rk.reference.erase(x.cpu(), boxes, fills, key, get_memory_order(x))
    options = {"prob": 0.9, "scale": (0.1, 0.5), "fill": fill, "key": backend.key()}
    options["spatial_dims"] = x.dim() - 2
    y = rk.random_erase(x, **options)
    # Backends agree on normals up to float32 rounding, which can change the final rounding.
    tolerance = max(torch.finfo(x.dtype).eps, 2e-6) if fill == "normal" else 0
    torch.testing.assert_close(y.cpu(), expected, rtol=tolerance, atol=tolerance and 2e-6)
    assert torch.equal(rk.random_erase(x.clone(), inplace=True, **options), y)
    return y


@parametrize("dtype", IMAGE_DTYPES)
@parametrize("layout", LAYOUTS)
def test_layouts(backend, dtype, layout):
    x = to_layout(make_random_tensor((6, 3, 7, 8), dtype, backend.device), layout)
    assert assert_cutmix_matches_reference(backend, x).stride() == torch.empty_like(x).stride()
    for fill in [(7.0,), (1.0, 2.0, 3.0), "normal"][: 2 + dtype.is_floating_point]:
        assert (
            assert_erase_matches_reference(backend, x, fill).stride()
            == torch.empty_like(x).stride()
        )


@parametrize("layout", ["contiguous", "channels_last"])
@parametrize("shape", SHAPES)
def test_shapes(backend, layout, shape):
    x = to_layout(make_random_tensor(shape, device=backend.device), layout)
    assert_cutmix_matches_reference(backend, x, per_sample=layout == "contiguous")
    assert_erase_matches_reference(backend, x, "normal")


@parametrize("extents", [(50,), (12, 9), (6, 7, 8)])
def test_lam_equals_the_uncovered_fraction(backend, extents):
    sample_ids = torch.arange(40.0, device=backend.device).view(40, 1, *[1] * len(extents))
    mixed, _, lam = rk.cutmix(
        sample_ids.expand(40, 1, *extents),
        per_sample=True,
        spatial_dims=len(extents),
        perm=sample_ids.view(-1).long().roll(1),
    )
    torch.testing.assert_close((mixed == sample_ids).float().flatten(1).mean(dim=1), lam)


def test_lam_of_a_2x2_box_in_a_4x4_image(backend):
    lam = rk.cutmix(torch.ones(200, 1, 4, 4, device=backend.device), lam=0.75, per_sample=True).lam
    # The box is unclipped, clipped along one axis, or clipped along both.
    assert lam.unique().tolist() == [0.75, 0.875, 0.9375]


@parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.uint8, torch.bool])
@parametrize("inplace", [False, True])
def test_segmentation_mask_gets_the_same_boxes(backend, dtype, inplace):
    ids = torch.arange(6, device=backend.device).view(6, 1, 1).expand(6, 9, 10)
    # The bit pattern of -1 is a NaN in every floating-point dtype of the same size.
    values = torch.tensor([-1, 257, 0, -(2**40) + 1, 32767, 1], device=backend.device).to(dtype)
    mask = values[ids]
    mixed = rk.cutmix(ids[:, None].float(), inplace=inplace, per_sample=True, mask=mask)
    assert mixed.mask.dtype == dtype and (mixed.mask is mask) == inplace
    assert torch.equal(mixed.mask, values[mixed.x[:, 0].long()]) and (mixed.x[:, 0] != ids).any()


def test_erasing_noise_is_standard_normal(device):
    y = rk.random_erase(torch.full((512, 3, 32, 32), 99.0, device=device), 1.0, fill="normal")
    noise = y[y != 99]
    for point, probability in (-1.0, 0.158655254), (0.0, 0.5), (2.0, 0.977249868):
        assert_rate((noise < point).double().mean().item(), probability, noise.numel())


def test_per_pixel_erase_rate_matches_torchvision():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    trial_count, image, erase = 4000, torch.ones(1, 10, 14), v2.RandomErasing(0.7, (0.02, 1 / 3))
    expected = torch.stack([erase(image) for _ in range(trial_count)])
    actual = rk.random_erase(image.expand(trial_count, 1, 10, 14), 0.7)
    expected, actual = ((y == 0).double().mean(dim=0) for y in (expected, actual))
    pooled = (expected + actual) / 2
    assert_rate(pooled + actual - expected, pooled, trial_count / 2)
