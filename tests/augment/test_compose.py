"""Tests of Compose's public behavior."""

import collections
import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from timm.data.auto_augment import RandAugment
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

import regkernels as rk
from bench import pipelines
from examples import segmentation
from regkernels import augment as A

from .support import TO_FLOAT, make_smooth_images, sample_transform_params, to_interleaved

NORMALIZE = A.Normalize((0.5, 0.4, 0.3), (0.2, 0.25, 0.3))
CLASSIFICATION_STAGES = [
    A.RandomResizedCrop(16),
    A.RandomHorizontalFlip(),
    A.TrivialAugmentWide(),
    TO_FLOAT,
    NORMALIZE,
]
UINT8_BATCH = torch.zeros(2, 3, 8, 9, dtype=torch.uint8)


def make_shift_stage(pixels, **options):
    return A.Pad((pixels, 0, -pixels, 0), **options)


def test_coordinates_are_never_in_half_precision(device):
    x = (torch.arange(600, device=device) % 2).bfloat16().expand(1, 1, 4, 600)
    for stages in [make_shift_stage(1)], [make_shift_stage(1), A.RandomRotation(0, "bilinear")]:
        assert torch.equal(A.Compose(stages)(x).x[..., 1:], x[..., :-1])


def test_fill_has_no_border_artifact(device):
    x = torch.full((1, 3, 20, 30), 0.6, device=device)
    out = A.Compose([A.RandomRotation((25, 25), "bilinear", fill=0.6)])(x).x
    torch.testing.assert_close(out, x, rtol=0, atol=1e-6)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_image_and_mask_stay_aligned(device, mode):
    row = torch.arange(9, device=device).view(1, 1, 9)
    out = A.Compose([A.Resize((1, 3), mode, antialias=False)])(row[None].float(), mask=row)
    assert out.x.flatten().tolist() == out.mask.flatten().tolist() == [1, 4, 7]


def test_elastic_with_small_image_and_zero_alpha(device):
    x = torch.rand(2, 3, 8, 8, device=device)
    moved = A.Compose([A.ElasticTransform(sigma=5)])(x).x
    assert moved.isfinite().all() and not torch.equal(moved, x)
    assert torch.equal(A.Compose([A.ElasticTransform(alpha=0)])(x).x, x)


@pytest.mark.parametrize(
    "pipeline",
    [
        A.Compose([make_shift_stage(2, fill=0.5)], mask_fill=255),
        A.Compose([v2.Pad((2, 0, -2, 0), fill={tv_tensors.Mask: 255, "others": 0.5})]),
    ],
)
def test_mask_keeps_its_dtype_and_has_a_separate_fill(device, pipeline):
    x, mask = torch.ones(1, 1, 1, 4).bfloat16(), torch.tensor([[[0, 7, 7, 300]]])
    out = pipeline(x.to(device), mask=mask.to(device))
    assert (out.mask.tolist(), out.mask.dtype) == ([[[255, 255, 0, 7]]], torch.int64)
    assert (out.x.flatten().tolist(), out.x.dtype) == ([0.5, 0.5, 1, 1], torch.bfloat16)


def test_mask_follows_geometry_erasing_and_cutmix(device):
    stages = [
        A.RandomResizedCrop((20, 24), interpolation="nearest"),
        A.RandomAffine(30, (0.2, 0.2), fill=255),
        A.ElasticTransform(interpolation="nearest", fill=255),
        A.RandomVerticalFlip(),
        A.Cutout(6, holes=2, value=255),
        A.CutMix(per_sample=True),
    ]
    mask = torch.randint(200, (9, 31, 40), device=device)
    out = A.Compose(stages, mask_fill=255)(mask[:, None].byte(), mask=mask)
    assert torch.equal(out.x[:, 0].long(), out.mask) and (out.lam < 1).any()


def test_autocontrast_preserves_constant_image():
    x = torch.full((4, 3, 50, 50), 0.6)
    out = A.Compose([A.RandomResizedCrop(17), A.RandomAutocontrast(1)])(x).x
    torch.testing.assert_close(out, torch.full_like(out, 0.6))


def test_frames_share_their_parameters_and_partners(device):
    stages = [*CLASSIFICATION_STAGES, A.RandomErasing(1), A.CutMix(per_sample=True)]
    x, key = (
        make_smooth_images(5, 3, 3, 20, 30, dtype=torch.uint8).to(device),
        rk.new_key(0, device=device),
    )
    masks = x[:, :, 0].long()
    for pipeline in A.Compose(stages), A.Compose(stages[1:2] + stages[3:]):
        videos = pipeline(x, mask=masks, key=key)
        for frame in range(3):
            single_frame = pipeline(x[:, frame], mask=masks[:, frame], key=key)
            assert torch.equal(videos.x[:, frame], single_frame.x)
            assert torch.equal(videos.mask[:, frame], single_frame.mask)


def test_sample_is_independent_of_batch_and_layout(device):
    images = [
        make_smooth_images(3, *size, dtype=torch.uint8).to(device)
        for size in [(20, 30), (41, 17)] * 2
    ]
    pipeline, key = A.Compose(CLASSIFICATION_STAGES), rk.new_key(0, device=device)
    batched = pipeline(images, key=key).x
    for sample, image in enumerate(images):
        for variant in image, to_interleaved(image), image.mT.contiguous().mT:
            assert torch.equal(
                pipeline(variant.expand(4, -1, -1, -1), key=key).x[sample], batched[sample]
            )


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding": 3, "flip": 0.5, "quarter_turns": True, "cutout": 5, "holes": 2, "fill": 1.0},
        {"flip": 0.3, "erase_prob": 0.7, "fill": "normal", "cutmix_alpha": 1.0, "per_sample": True},
        {"padding": 20, "mixup_alpha": 1.0, "memory_format": torch.channels_last},
    ],
)
def test_batch_augment_equals_its_pipeline(device, options, dtype):
    layer = rk.nn.BatchAugment(NORMALIZE.mean, NORMALIZE.std, **options)
    x, key = make_smooth_images(16, 3, 12, 12, dtype=dtype).to(device), rk.new_key(0, device=device)
    expected, with_mask = layer(x, key=key), layer(x, mask=x[:, 0], key=key)
    results = [layer.pipeline()(x, key=key), with_mask[:3]]
    if dtype != torch.float64:
        results.append(layer.pipeline()(list(x), key=key))  # uses the render kernel
    for actual in results:
        assert all(map(torch.equal, actual, expected))
    assert torch.equal(layer.eval()(x, mask=x[:, 0]).mask, x[:, 0])


def test_batch_augment_transforms_mask():
    layer = rk.nn.BatchAugment(
        0, 1 / 255, padding=3, flip=0.5, quarter_turns=True, cutout=4, mask_fill=0
    )
    mask = torch.randint(1, 200, (32, 9, 9))
    out = layer(mask[:, None].byte(), mask=mask)
    assert torch.equal(out.x[:, 0].round().long(), out.mask) and not torch.equal(out.mask, mask)


def test_erasing_and_mixing_before_the_conversion():
    x, key = make_smooth_images(6, 3, 9, 9, dtype=torch.uint8), rk.new_key(0)
    cut = rk.cutout(x, 4, fill=7, key=key)
    actual = A.Compose([A.Cutout(4, value=7), TO_FLOAT, NORMALIZE])(x, key=key).x
    torch.testing.assert_close(actual, A.Compose([TO_FLOAT, NORMALIZE])(cut).x)
    mixed = A.Compose([A.Cutout(4, value=7), A.MixUp()])(x, key=key).x
    assert torch.equal(mixed, rk.mixup(cut, key=key).x)


def test_output_does_not_alias_input():
    x = torch.rand(2, 3, 5, 5)
    out = A.Compose([])(x).x
    assert torch.equal(out, x) and out.data_ptr() != x.data_ptr()


def test_output_memory_format_and_class():
    x, pipeline = (
        to_interleaved(make_smooth_images(2, 3, 20, 20, dtype=torch.uint8)),
        A.Compose(CLASSIFICATION_STAGES),
    )
    assert pipeline(x).x.is_contiguous(memory_format=torch.channels_last)
    assert pipeline(list(x)).x.is_contiguous()
    pipeline.memory_format = torch.contiguous_format
    out = pipeline(tv_tensors.Image(x), mask=[tv_tensors.Mask(m) for m in x[:, 0] > 9])
    assert (type(out.x), type(out.mask)) == (tv_tensors.Image, tv_tensors.Mask)
    assert out.x.is_contiguous() and out.mask.dtype == torch.bool


def test_torchvision_preset_converts():
    original = v2.Compose(
        [
            v2.ToImage(),
            v2.ToDtype(torch.uint8, scale=True),
            v2.RandomResizedCrop(16, interpolation=2),
            v2.Compose([v2.RandomHorizontalFlip(), v2.TrivialAugmentWide()]),
            v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True),
            v2.Normalize(NORMALIZE.mean, NORMALIZE.std),
            v2.RandomErasing(value="random"),
            v2.ToPureTensor(),
        ]
    )
    expected = (
        A.ToDtype(torch.uint8, True),
        *CLASSIFICATION_STAGES,
        A.RandomErasing(value="random"),
    )
    assert A.Compose(original).stages == A.Compose(original.transforms).stages == expected


def test_dtype_dictionary_converts_mask():
    dtypes = {tv_tensors.Image: torch.float16, tv_tensors.Mask: torch.int64, "others": None}
    out = A.Compose([v2.ToDtype(dtypes, scale=True)])(UINT8_BATCH + 255, mask=UINT8_BATCH[:, 0] + 7)
    assert (out.x.dtype, out.mask.dtype) == (torch.float16, torch.int64)
    assert (out.x == 1).all() and (out.mask == 7).all()


def test_batch_larger_than_in_kernel_sort_limit():
    x, key = torch.rand(4100, 1, 2, 2), rk.new_key(0)
    actual = A.Compose([A.RandomVerticalFlip(1), A.MixUp()])(x, key=key)
    torch.testing.assert_close(actual, rk.mixup(x.flip(2), key=key))


def test_pass_counts():
    geometry = [A.RandomRotation(9), A.RandomResizedCrop(9), A.RandomPerspective()]
    stages = [*geometry, A.ElasticTransform(), A.ColorJitter(0.1, hue=0.1), A.RandomVerticalFlip()]
    assert sample_transform_params(stages, (20, 20), 1).passes.shape[1] == 1
    stages[-2] = A.ColorJitter(0.1, 0.1, 0.1, 0.1)
    assert sample_transform_params(stages, (20, 20), 1).passes.shape[1] == 2


def test_attribute_assignment_takes_effect_or_raises():
    pipeline = A.Compose([A.RandomHorizontalFlip(1)])
    with pytest.raises(dataclasses.FrozenInstanceError):
        pipeline.stages[0].p = 0
    with pytest.raises(AttributeError):
        pipeline.transforms = []
    with pytest.raises(AttributeError):
        pipeline.stages.append(A.RandomVerticalFlip())
    pipeline.stages = [dataclasses.replace(pipeline.stages[0], p=0)]
    x = torch.rand(4, 1, 3, 3)
    assert torch.equal(pipeline(x).x, x)


def test_results_are_reproducible_across_copies_threads_and_compile(set_threads):
    pipeline = A.Compose([*CLASSIFICATION_STAGES, A.ElasticTransform(), A.MixUp()], mask_fill=9)
    x, key = make_smooth_images(9, 3, 40, 40, dtype=torch.uint8), rk.new_key(0)
    set_threads(1)
    expected = pipeline(x, key=key).x
    set_threads(3)
    compiled = torch.compile(lambda *args, **kwargs: pipeline(*args, **kwargs), backend="eager")
    for other in copy.deepcopy(pipeline), pickle.loads(pickle.dumps(pipeline)), compiled:
        assert torch.equal(other(x, key=key).x, expected)
    with ThreadPoolExecutor(3) as pool, torch.inference_mode(), torch.autocast("cpu"):
        results = [pipeline(x, key=key), *pool.map(lambda _: pipeline(x, key=key), range(6))]
    assert all(torch.equal(result.x, expected) for result in results)
    seeded = [(torch.manual_seed(3), pipeline(x).x, pipeline(x).x) for _ in range(2)]
    assert torch.equal(seeded[0][1], seeded[1][1]) and not torch.equal(*seeded[0][1:])


def test_as_collate_fn():
    images = [
        make_smooth_images(3, 20, 30, dtype=torch.uint8),
        make_smooth_images(3, 25, 18, dtype=torch.uint8),
    ] * 4
    loader = DataLoader(images, 2, num_workers=2, collate_fn=A.Compose(CLASSIFICATION_STAGES))
    batches = torch.stack([batch.x for _ in range(2) for batch in loader])
    assert batches.shape == (8, 2, 3, 16, 16) and len(batches.unique(dim=0)) == 8


class CustomFlip(v2.RandomHorizontalFlip):
    pass


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: [TO_FLOAT, v2.JPEG(50)], r"stages\[1\] \(torchvision.*\.JPEG\)"),
        (
            lambda: [TO_FLOAT, RandAugment([])],
            r"stages\[1\] \(timm.data.auto_augment.RandAugment\)",
        ),
        (lambda: [TO_FLOAT, CustomFlip()], r"test_compose.CustomFlip\) is not supported"),
        (lambda: [TO_FLOAT, torch.flip], r"torch.flip\) is not supported"),
        (lambda: iter([]), "must be a sequence"),
        (
            lambda: [TO_FLOAT, v2.RandomRotation(9, expand=True)],
            "RandomRotation's expand must be False",
        ),
        (lambda: [TO_FLOAT, v2.RandomAffine(9, interpolation=1)], "RandomAffine's interpolation"),
        (lambda: [A.Resize(9, "bicubic", antialias=False)], "Resize requires antialias"),
        (
            lambda: [NORMALIZE, A.RandomApply([A.RandAugment()])],
            "RandAugment.* must not follow .*Normalize",
        ),
        (
            lambda: [A.Cutout(2), A.RandomVerticalFlip()],
            "RandomVerticalFlip.* must not follow .*Cutout",
        ),
        (lambda: [A.MixUp(), A.Cutout(2)], r"stages\[1\] \(Cutout\) must not follow stages\[0\]"),
        (lambda: [A.MixUp(), A.CutMix()], "one mixing stage"),
        (lambda: [A.RandomErasing(value="random"), NORMALIZE], "Normalize.*RandomErasing"),
        (lambda: [A.ElasticTransform()] * 2, "one ElasticTransform"),
        (lambda: [A.RandomApply([NORMALIZE])], "RandomApply must not contain Normalize"),
        (lambda: [A.RandomApply([A.Grayscale()])], "RandomApply must not contain Grayscale"),
        (lambda: [A.RandomChoice([A.MixUp(), A.Cutout(2)])], "RandomChoice must not contain MixUp"),
        (lambda: [A.Pad(1, {tv_tensors.Mask: n}) for n in (1, 2)], "fills must all be equal"),
        (lambda: [A.RandomResizedCrop(2**14 + 1)], "size must be at most 16384"),
        (lambda: [A.ElasticTransform(sigma=200)], "sigma must be from 0 to 128"),
        (lambda: [A.ColorJitter(hue=0.7)], "hue must be between"),
        (lambda: [A.RandomAffine(float("nan"))], "degrees must be"),
        (lambda: [A.RandAugment(magnitude=31)], "magnitude must be at most 30"),
    ],
)
def test_unsupported_stages_raise(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        A.Compose(build())


@pytest.mark.parametrize(
    "stages, images, mask, message",
    [
        ([], [], None, "empty list"),
        ([], UINT8_BATCH[0], None, "pass a single sample in a list"),
        ([], tv_tensors.Video(UINT8_BATCH), None, "must be a batch"),
        ([], UINT8_BATCH.permute(0, 2, 3, 1), None, "For H, W, C use permute"),
        ([], [UINT8_BATCH[0], UINT8_BATCH[0].float()], None, "differ only in height and width"),
        ([], [UINT8_BATCH[0], UINT8_BATCH[0, :, 1:]], None, "to one size"),
        ([], [UINT8_BATCH[0, :, :0]], None, "sides from 1 to 16384"),
        ([], UINT8_BATCH.float().requires_grad_(), None, "must not require grad"),
        ([], UINT8_BATCH.to("meta"), None, "plain tensors"),
        (
            CLASSIFICATION_STAGES,
            UINT8_BATCH[..., :1].expand(2, 3, 8, 2**14 + 1),
            None,
            "sides from 1 to 16384",
        ),
        ([A.Resize(2**14)], UINT8_BATCH, None, "the output of Resize"),
        ([A.Resize(4)], UINT8_BATCH.double(), None, "float64"),
        ([A.RandomCrop(9)], UINT8_BATCH, None, "RandomCrop's size must not exceed"),
        ([A.Pad(8, padding_mode="reflect")], UINT8_BATCH, None, "Pad's padding is too large"),
        ([A.Pad(1, fill=300)], UINT8_BATCH, None, "from 0 to 255"),
        ([A.RandomQuarterTurns()], UINT8_BATCH, None, "requires square images"),
        ([A.RandomApply([A.Resize(4)])], UINT8_BATCH, None, "Resize, which changes the size"),
        ([A.ColorJitter(0.1)], UINT8_BATCH[:, :2], None, "1 or 3 channels"),
        ([A.ToDtype(torch.float32), A.RandomInvert()], UINT8_BATCH, None, "scale=True"),
        ([NORMALIZE], UINT8_BATCH, None, "Normalize requires a floating-point input"),
        ([A.ToDtype(torch.uint8)], UINT8_BATCH.float(), None, "requires a uint8 input"),
        ([], UINT8_BATCH, UINT8_BATCH[:, 0, 1:], "their sizes"),
        ([], UINT8_BATCH, UINT8_BATCH[:1, 0], "2 samples"),
        ([], UINT8_BATCH, UINT8_BATCH[:, 0].bool(), "mask_fill must be representable"),
        ([A.MixUpOrCutMix()], UINT8_BATCH, UINT8_BATCH[:, 0], "choice of MixUp or CutMix"),
    ],
)
def test_invalid_input_raises_before_consuming_rng(stages, images, mask, message):
    state = torch.get_rng_state()
    with pytest.raises((TypeError, ValueError), match=message):
        A.Compose(stages, mask_fill=255)(images, mask=mask)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "sequence, number",
    [(collections.UserList, numpy.float32), (numpy.array, numpy.float64), (torch.tensor,) * 2],
    ids=["sequence", "numpy", "tensor"],
)
def test_arguments_accept_sequences_arrays_and_tensors(sequence, number):
    def build_transforms(sequence, number):
        mean, scale, ratio = (
            sequence([0.5, 0.25, 0.75]),
            sequence([0.25, 0.5]),
            sequence([0.5, 2.0]),
        )
        stages = [
            A.Resize(sequence([12, 10])),
            A.RandomResizedCrop(sequence([8]), scale, ratio),
            A.RandomCrop(sequence([8, 8]), sequence([1, 2]), fill=mean),
            A.RandomAffine(ratio, scale, ratio, sequence([0, 1, 2, 3]), center=ratio),
            A.ElasticTransform(ratio, number(1.0)),
            A.RandomChoice([A.ColorJitter(ratio, number(0.5)), A.RandomInvert(number(0.5))], scale),
            A.Normalize(mean, mean),
            A.RandomErasing(number(0.5), scale, ratio, mean),
            A.MixUp(number(0.5), p=number(0.5)),
        ]
        erasing = {"erase_prob": number(0.5), "erase_scale": scale, "fill": mean}
        return (
            A.Compose(collections.UserList(stages), mask_fill=number(3.0)),
            A.Compose([v2.Normalize(mean, mean)]),
            rk.nn.BatchAugment(mean, mean, flip=number(0.5), mixup_alpha=number(0.5), **erasing),
            rk.nn.RandomErasing(number(0.5), scale, ratio, mean),
            rk.compat.RandomErasing(number(0.5), number(0.25), number(0.5), number(0.5)),
        )

    x, outputs = torch.rand(4, 3, 9, 9), []
    for transforms_ in build_transforms(sequence, number), build_transforms(tuple, float):
        torch.manual_seed(0)
        outputs.append([transform(x.clone()) for transform in transforms_])
    torch.testing.assert_close(*outputs, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(0, 3, 6, 6), (2, 0, 6, 6), (2, 3, 0, 6), (2, 3, 6, 0)], ids=str)
def test_zero_size_input_returns_empty_output_or_names_the_shape(device, shape):
    x, labels = torch.zeros(shape, device=device), torch.zeros(shape[0], device=device).long()
    options = {"padding": 1, "flip": 0.5, "erase_prob": 1.0, "cutmix_alpha": 1.0}
    assert rk.random_erase(x, 1.0, fill="normal").shape == shape
    assert rk.compat.RandomErasing(1.0, mode="rand", max_count=2)(x).shape == shape
    assert rk.compat.CutMix(num_classes=2)(x, labels)[0].shape == shape
    assert rk.compat.TimmMixup(1.0, 1.0, (0.2, 0.8), num_classes=2)(x, labels)[0].shape == shape
    for transform in (
        rk.nn.BatchAugment(**options),
        A.Compose([A.RandomHorizontalFlip(), A.Cutout(2)]),
    ):
        if shape[1]:
            assert transform(x).x.shape == shape
        else:
            with pytest.raises(ValueError, match="1 to 64 channels"):
                transform(x)


def test_segmentation_example_learns():
    assert segmentation.main(epochs=5) > 0.95  # three quarters of the pixels are background


@pytest.mark.parametrize("pipeline", pipelines.PIPELINES, ids=lambda pipeline: pipeline.name)
def test_benchmark_pipelines_run(pipeline):
    images = pipelines.load_images(2, 40, 50)
    for call in pipelines.create_implementations(pipeline, 24).values():
        assert sorted(call(images).shape) == [2, 3, 24, 24]
