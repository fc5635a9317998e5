"""Tensors whose indices or offsets exceed 2^31 and 2^32."""

import gc
import mmap
from unittest import mock

import pytest
import torch

import regkernels as rk
from regkernels.reference import stream

from ..support.backends import configure_host_grid
from ..support.cases import parametrize_cases
from ..support.tensors import parametrize

TAIL_SIZE = 4096


@pytest.fixture(autouse=True)
def _release_memory(backend):
    yield
    # The interpreter's reference cycles keep mappings alive. Adjacent ones merge, and fork fails
    # once a mapping is larger than the machine's memory.
    if backend.interpreted:
        gc.collect()
    torch.cuda.empty_cache()


def allocate_lazily(count, dtype, device):
    """Uses mmap on the CPU, because ASan takes seconds to set up gigabytes from malloc."""
    if device != "cpu":
        return torch.empty(count, dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE), dtype=dtype)


@parametrize_cases(lambda case: case.in_place)
@parametrize("strided_dim", [0, 2])
def test_offsets_past_2_to_the_32(backend, case, strided_dim):
    """Uses a small view that spans 8 GB. Only the pages of its elements are ever accessed."""
    x, *other_inputs = case.make_inputs(torch.bfloat16, backend.device, grad=False)
    compact = x.movedim(strided_dim, 0).contiguous()
    step = 2**32 // (len(compact) - 1) + 8
    storage = allocate_lazily(step * len(compact), x.dtype, backend.device)
    strided = (
        storage.as_strided(compact.shape, (step, *compact.stride()[1:]))
        .copy_(compact)
        .movedim(0, strided_dim)
    )
    expected = case.call(compact.movedim(0, strided_dim), *other_inputs, key=backend.key())
    assert torch.equal(case.call(strided, *other_inputs, key=backend.key()), expected)
    assert torch.equal(case.call(strided, *other_inputs, key=backend.key(), inplace=True), expected)


def compute_expected_tail(key, count):
    first_position = (count - TAIL_SIZE) // 8 * 8
    return stream.generate_keep_mask(key.cpu(), 0.5, count - first_position, first_position)[
        -TAIL_SIZE:
    ]


@pytest.fixture
def run_only_last_blocks(backend):
    """Makes the GPU emulators run only the last blocks of a grid, which would take hours."""
    if backend.name == "host_cuda":
        configure_host_grid(last_blocks=8)
        yield
    elif backend.interpreted:
        from triton.runtime import interpreter

        def truncate_range(*bounds):
            steps = range(*bounds)
            return steps[-8:] if len(steps) > 2**16 else steps

        with mock.patch.object(interpreter, "range", truncate_range, create=True):
            yield
    elif backend.device == "cuda":
        yield
    else:
        pytest.skip("the CPU kernels cannot skip blocks; the slow test covers them")


@parametrize("count", [2**31 + 2**14, 2**32 + 2**14 + 3])
@pytest.mark.xdist_group("large")
def test_mask_at_the_end_of_a_large_tensor(backend, run_only_last_blocks, count):
    x = allocate_lazily(count, torch.float16, backend.device)
    x[-TAIL_SIZE:] = 1
    rk.dropout(x, 0.5, inplace=True, key=backend.key())
    assert torch.equal(x[-TAIL_SIZE:].cpu(), compute_expected_tail(backend.key(), count) * 2.0)


@pytest.fixture
def fast_backend(backend):
    if backend.name in ("reference", "baseline", "avx2") or backend.interpreted:
        pytest.skip("too slow for billions of elements, or shares another backend's indexing")
    return backend


@pytest.mark.slow
def test_dropout_on_more_than_2_to_the_32_elements(fast_backend):
    x = torch.ones(2**32 + 2**14, dtype=torch.bfloat16, device=fast_backend.device)
    rk.dropout(x, 0.5, inplace=True, key=fast_backend.key())
    for end in TAIL_SIZE, 2**31 + TAIL_SIZE // 2, len(x):
        assert torch.equal(
            x[end - TAIL_SIZE : end].cpu() != 0, compute_expected_tail(fast_backend.key(), end)
        )
    assert not torch.equal(x[:TAIL_SIZE], x[2**32 : 2**32 + TAIL_SIZE])


@pytest.mark.slow
def test_dropblock_on_more_than_2_to_the_31_elements(fast_backend):
    key, length = fast_backend.key(), 2**15
    x = torch.ones(2**8 + 1, 2**8, length, dtype=torch.bfloat16, device=fast_backend.device)
    rk.dropblock(x, 0.2, 4, inplace=True, key=key)
    seed_count = length - 3
    first_position = (x.numel() // length - 8) * seed_count
    keep_mask = stream.generate_keep_mask(
        key.cpu(),
        0.2 * (length / (4 * seed_count)),
        8 * seed_count,
        stream.BLOCK_SEEDS + first_position,
    )
    expected = (
        torch.nn.functional.pad(keep_mask.view(8, seed_count), (3, 3), value=True)
        .unfold(1, 4, 1)
        .all(2)
    )
    assert torch.equal(x[-1, -8:].cpu() != 0, expected)
    assert abs(x[-1].float().mean().item() - 1) < 0.01


@pytest.mark.slow
def test_cutout_and_mixup_on_more_than_2_to_the_32_elements(fast_backend):
    key, length = fast_backend.key(), 2**31 + 2**14
    x = torch.empty(2, 1, length, dtype=torch.uint8, device=fast_backend.device)
    x[0], x[1] = 40, 200
    perm = torch.tensor([1, 0], device=x.device)
    x = rk.mixup(x, lam=0.25, perm=perm).x
    rk.mixup(x, lam=0.25, perm=perm, inplace=True)
    assert [(int(sample.min()), int(sample.max())) for sample in x] == [(100, 100), (140, 140)]
    x = rk.cutout(x, 2**30, spatial_dims=1, key=key)
    boxes = rk.reference.cutout_boxes(key.cpu(), 2, 1, [length], [2**30], 1.0).view(2, 2)
    for sample, (low, high) in zip(x[:, 0], boxes.tolist(), strict=True):
        assert sample[low:high].max() == 0 and sample.count_nonzero() == length - (high - low)
