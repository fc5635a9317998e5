import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import regkernels as rk
from regkernels._dispatch.operator import OVERLOAD_NAME
from regkernels.ops.sample_batch import (
    BatchConfig,
    MixingConfig,
    MoveConfig,
    sample_batch_parameters,
)

from ..support.tensors import (
    assert_rate,
    assert_rounded_once,
    make_random_tensor,
    parametrize,
    to_layout,
)

pytestmark = pytest.mark.gpu_kernels("triton")

MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)
ALL_STAGES = {
    "padding": 3,
    "flip": 0.5,
    "quarter_turns": True,
    "cutout": 5,
    "holes": 2,
    "mixup_alpha": 1.0,
}
FORMATS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}


def apply_stages_separately(x, key, memory_format, mean=MEAN, std=STD, **stages):
    """Applies PyTorch's pad, flip and rot90, and then the separate regkernels ops, in float64."""
    padding = stages.get("padding", 0)
    moving = [stages.get(n, 0) for n in ("padding", "flip", "quarter_turns")]
    moves = sample_batch_parameters(
        key, x.shape, BatchConfig(moving=MoveConfig(*map(float, moving)))
    ).moves
    images = []
    for image, (shift_y, shift_x, flip, turns) in zip(
        F.pad(x, [padding] * 4), moves.tolist(), strict=True
    ):
        image = image.narrow(1, padding + shift_y, x.shape[2]).narrow(
            2, padding + shift_x, x.shape[3]
        )
        images.append((image.flip(2) if flip else image).rot90(turns, (1, 2)))
    y = torch.stack(images).double() / (255 if x.dtype == torch.uint8 else 1)
    mean, std = (torch.tensor(values, dtype=torch.float64).view(-1, 1, 1) for values in (mean, std))
    y = ((y - mean) / std).contiguous(memory_format=memory_format)
    if "cutout" in stages:
        y = rk.cutout(y, stages["cutout"], stages.get("holes", 1), key=key)
    elif "erase_prob" in stages:
        y = rk.random_erase(y, stages["erase_prob"], fill=stages["fill"], key=key)
    options = {"per_sample": stages.get("per_sample", False), "key": key}
    if "mixup_alpha" in stages:
        return rk.mixup(y, stages["mixup_alpha"], **options)
    if "cutmix_alpha" in stages:
        return rk.cutmix(y, stages["cutmix_alpha"], **options)
    return rk.nn.Mixup().eval()(y)


def assert_matches_separate_stages(
    backend, x, memory_format, dtype=torch.float32, mean=MEAN, std=STD, **stages
):
    augment = rk.nn.BatchAugment(mean, std, dtype=dtype, memory_format=memory_format, **stages)
    out, perm, lam = augment(x, key=backend.key())
    with rk.use_backend("reference"):
        expected = apply_stages_separately(
            x.cpu(), backend.key().cpu(), memory_format, mean, std, **stages
        )
    assert out.dtype == dtype and out.is_contiguous(memory_format=memory_format)
    torch.testing.assert_close((perm.cpu(), lam.cpu()), expected[1:])
    # Bounds the magnitude of each term of a normalized pixel, and of the noise.
    magnitude_bound = (
        x.float().abs().max().cpu() / (255 if x.dtype == torch.uint8 else 1) + 0.5
    ) / 0.2
    assert_rounded_once(backend, out, expected.x, magnitude_bound.double().expand(out.shape))


@parametrize("source", ["contiguous", "channels_last", "every_other"])
@parametrize("target", FORMATS)
@parametrize("size", [7, 19])
@pytest.mark.parametrize(
    "stages",
    [
        {},
        ALL_STAGES,
        {
            "padding": 30,
            "flip": 0.5,
            "erase_prob": 0.8,
            "fill": "normal",
            "mixup_alpha": 0.5,
            "per_sample": True,
        },
        {
            "padding": 1,
            "flip": 0.5,
            "erase_prob": 1.0,
            "fill": (1, 2, 3),
            "cutmix_alpha": 1.0,
            "per_sample": True,
        },
    ],
    ids=["plain", "everything", "noise_and_mixup", "fill_and_cutmix"],
)
def test_matches_separate_stages(backend, source, target, size, stages):
    x = to_layout(make_random_tensor((7, 3, size, size), torch.uint8, backend.device), source)
    assert_matches_separate_stages(backend, x, FORMATS[target], **stages)


@parametrize("input_dtype", [torch.uint8, torch.float16, torch.float32, torch.float64])
@parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_dtypes(backend, input_dtype, dtype):
    assert_matches_separate_stages(
        backend,
        make_random_tensor((5, 3, 9, 9), input_dtype, backend.device),
        torch.channels_last,
        dtype,
        **ALL_STAGES,
    )


@parametrize("shape", [(2, 3, 130, 70), (3, 1, 28, 28), (3, 5, 6, 20), (1, 3, 1, 1)])
@parametrize("layout", FORMATS)
def test_shapes(backend, shape, layout):
    x = to_layout(make_random_tensor(shape, torch.uint8, backend.device), layout)
    stages = {"padding": 2, "flip": 0.5, "cutout": 40, "cutmix_alpha": 4.0}
    assert_matches_separate_stages(backend, x, FORMATS[layout], mean=(0.5,), std=(0.2,), **stages)


def test_empty_batch(backend):
    out = rk.nn.BatchAugment(**ALL_STAGES)(torch.empty(0, 3, 8, 8, device=backend.device))
    assert [tuple(part.shape) for part in out] == [(0, 3, 8, 8), (0,), (0,)]


@parametrize("layout", FORMATS)
def test_eval_only_normalizes_and_keeps_layout(device, layout):
    x, state = (
        to_layout(make_random_tensor((4, 3, 8, 6), torch.uint8, device), layout),
        torch.get_rng_state(),
    )
    out, perm, lam = rk.nn.BatchAugment(0.5, 0.25, **ALL_STAGES).eval()(x)
    torch.testing.assert_close(out, (x / 255 - 0.5) / 0.25, check_stride=True)
    assert (
        perm.tolist() == [0, 1, 2, 3]
        and (lam == 1).all()
        and torch.equal(torch.get_rng_state(), state)
    )


def test_sampled_parameter_frequencies(device):
    sample_count = 2**15
    config = BatchConfig(
        MixingConfig(1.0, 1.0, 0.7, 0.25), per_sample=True, moving=MoveConfig(2.0, 0.3, 1.0)
    )
    params = sample_batch_parameters(
        rk.new_key(0, device=device), (sample_count, 3, 999, 999), config
    )
    assert params.perm.sort().values.tolist() == list(range(sample_count))
    blended, pasted = params.weights < 1, params.mix_boxes.flatten(1).any(dim=1)
    events = [
        (blended, 0.7 * 0.75),
        (pasted, 0.7 * 0.25),
        (blended & pasted, 0.0),
        (params.moves[:, 2] == 1, 0.3),
    ]
    events += [(params.moves[:, axis] == shift, 0.2) for axis in (0, 1) for shift in range(-2, 3)]
    events += [(params.moves[:, 3] == turns, 0.25) for turns in range(4)]
    for occurred, probability in events:
        assert_rate(occurred.double().mean().item(), probability, sample_count)


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def test_dispatches_two_ops():
    x, key = make_random_tensor((4, 3, 8, 8), torch.uint8), rk.new_key()
    with OpRecorder() as recorder:
        rk.nn.BatchAugment(**ALL_STAGES)(x, key=key)
    assert [op.name() for op, _ in recorder.calls] == [
        f"regkernels::sample_batch.{OVERLOAD_NAME}",
        f"regkernels::augment.{OVERLOAD_NAME}",
    ]
    for op, args in recorder.calls:
        torch.library.opcheck(op, args)


def test_results_are_reproducible_across_copies_threads_and_compile(set_threads):
    augment = rk.nn.BatchAugment(MEAN, STD, **ALL_STAGES)
    x = make_random_tensor((40, 3, 64, 64), torch.uint8)
    key = rk.new_key(0)
    expected = augment(x, key=key)
    torch.compiler.reset()
    set_threads(3)
    for variant in (
        copy.deepcopy(augment),
        pickle.loads(pickle.dumps(augment)),
        torch.compile(augment, fullgraph=True),
    ):
        torch.testing.assert_close(variant(x, key=key), expected, rtol=0, atol=0)


@pytest.mark.oldest_torch
@pytest.mark.parametrize(
    "layer",
    [
        rk.nn.BatchAugment(MEAN, STD, erase_prob=0.7, flip=0.5, mixup_alpha=1.0),
        rk.nn.BatchAugment(erase_prob=0.7, fill="normal", cutmix_alpha=1.0),
        rk.nn.RandomErasing(),
    ],
    ids=["constant", "noise", "RandomErasing"],
)
def test_erasing_compiles_with_dynamic_shapes(device, layer):
    torch.compiler.reset()
    compiled = torch.compile(layer, dynamic=True, fullgraph=True, backend="aot_eager")
    for shape in (8, 3, 9, 10), (7, 3, 12, 11):
        x = torch.rand(shape, device=device)
        if isinstance(layer, rk.nn.BatchAugment):
            key = rk.new_key(0, device=device)
            torch.testing.assert_close(compiled(x, key=key), layer(x, key=key))
        else:
            out = compiled(x)
            assert (out == 0).any() and torch.equal(out, x * (out != 0))


def test_in_collate_fn():
    augment = rk.nn.BatchAugment(**ALL_STAGES)
    images = [make_random_tensor((3, 8, 8), torch.uint8)] * 8
    first, second = DataLoader(
        images,
        4,
        num_workers=2,
        collate_fn=lambda b: augment(torch.stack(b)),
        multiprocessing_context="fork",
    )
    assert isinstance(first, rk.Mixed) and not torch.equal(first.x, second.x)
