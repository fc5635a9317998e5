"""Tests the mask generation and validation that are fused into kernels to save launches."""

import dataclasses
import importlib
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import regkernels as rk

from ..support.tensors import make_random_tensor, parametrize, to_layout

dropblock = importlib.import_module("regkernels.ops.dropblock")


@pytest.fixture
def tiny_chunks():
    dropblock._compute_kernel_geometry.cache_clear()
    with mock.patch.object(dropblock, "_MIN_CHUNK_WORDS", 2):
        yield
    dropblock._compute_kernel_geometry.cache_clear()


def check_dropblock(backend, shape, block_size, layout, p, exact_rate=False):
    x = to_layout(make_random_tensor(shape, device=backend.device), layout)
    actual = rk.dropblock(x, p, block_size, exact_rate=exact_rate, key=backend.key())
    rate = p.cpu().double() if torch.is_tensor(p) else p
    expected = rk.reference.dropblock(
        x.cpu(), rate, block_size, backend.key().cpu(), False, exact_rate
    )
    assert torch.equal(actual.cpu() == 0, expected == 0)
    torch.testing.assert_close(actual.cpu(), expected)


@parametrize("layout", ["contiguous", "channels_last"])
def test_dropblock_matches_reference_across_chunk_boundaries(backend, tiny_chunks, layout):
    dims = st.lists(st.tuples(st.integers(1, 12), st.integers(1, 10)), min_size=1, max_size=3)

    @settings(max_examples=4 if backend.interpreted else 25)
    @given(st.integers(1, 3), st.integers(1, 3), dims, st.sampled_from([0.1, 0.5]))
    def check(batch_size, channels, dims, p):
        extents, block_size = zip(*dims, strict=True)
        check_dropblock(backend, (batch_size, channels, *extents), block_size, layout, p)

    check()
    check_dropblock(backend, (2, 3, 9, 11), (3, 2), layout, 0.3)


@parametrize("layout", ["contiguous", "channels_last"])
def test_dropblock_window_spanning_several_tiles(backend, layout):
    """The blocks are so tall that the halo has more words than a thread block has threads."""
    check_dropblock(backend, (1, 4, 70, 640), (30, 9), layout, 0.4)


@parametrize("p", [0.0, 1e-3, 0.3, 0.999, 1.0, 7.0, float("nan")])
@parametrize("dtype", [torch.float32, torch.float64])
def test_dropblock_exact_rate_with_tensor_p(backend, p, dtype):
    rate = torch.tensor(p, dtype=dtype, device=backend.device)
    check_dropblock(backend, (2, 3, 21, 20), (9, 10), "contiguous", rate, exact_rate=True)


@pytest.mark.parametrize(
    "shape, shared_dims",
    [
        ((3, 5, 7, 7), (2, 3)),  # packs that span rows with a mask stride of 0
        ((3, 4, 13), (1,)),  # packs that span rows with a mask stride of 1
        ((3, 4, 16), (1,)),
        ((2, 3, 8), (0, 2)),
        ((3, 5, 3), (1,)),  # rows shorter than a pack
    ],
    ids=str,
)
@parametrize("layout", ["contiguous", "reversed"])
def test_shared_dims_mask_matches_reference(backend, shape, shared_dims, layout):
    x = to_layout(make_random_tensor(shape, device=backend.device), layout)
    actual = rk.dropout(x, 0.5, shared_dims=shared_dims, key=backend.key())
    with rk.use_backend("reference"):
        assert torch.equal(actual, rk.dropout(x, 0.5, shared_dims=shared_dims, key=backend.key()))


MIXING_OPS = [rk.mixup, pytest.param(rk.cutmix, marks=pytest.mark.gpu_kernels("triton"))]


@pytest.mark.parametrize("mix", MIXING_OPS)
@parametrize("lam", [None, 0.25, "scalar", "strided", "float64", "bfloat16"])
def test_fixed_perm_and_lam_are_copied(backend, mix, lam):
    x, weights = (
        make_random_tensor((5, 1, 4, 4), device=backend.device),
        torch.arange(10.0, device=backend.device) / 16,
    )
    lam_variants = {
        "scalar": weights[3],
        "strided": weights[::2],
        "float64": weights[:5].double(),
        "bfloat16": weights[:5].bfloat16(),
    }
    perm = torch.tensor([3, 9, 0, 9, 4, 9, 1, 9, 2, 9], device=backend.device)[::2]
    actual = mix(x, perm=perm, lam=lam_variants.get(lam, lam), key=backend.key())
    with rk.use_backend("reference"):
        torch.testing.assert_close(
            actual, mix(x, perm=perm, lam=lam_variants.get(lam, lam), key=backend.key())
        )
    assert torch.equal(actual.perm, perm) and actual.perm.data_ptr() != perm.data_ptr()


@pytest.fixture
def device_assertions(backend):
    if backend.device == "cuda":
        pytest.skip("a device assertion invalidates the CUDA context; see test_gpu_runtime.py")
    if not backend.interpreted:
        yield
        return
    from triton.runtime.interpreter import interpreter_builder as builder

    with mock.patch.object(
        builder,
        "options",
        dataclasses.replace(builder.options, debug=True, sanitize_overflow=False),
    ):
        yield


@pytest.mark.parametrize("mix", MIXING_OPS)
@pytest.mark.parametrize(
    "name, values",
    [("perm", v) for v in ([0, 0, 1], [0, 1, 3], [-1, 0, 1], [2**40, 0, 1])]
    + [("lam", v) for v in ([0.5, 1.5, 0.5], [0.5, 0.5, -1e-9], [float("nan"), 0.0, 1.0])],
    ids=str,
)
def test_sampler_rejects_invalid_perm_and_lam(backend, device_assertions, mix, name, values):
    with pytest.raises(Exception, match=f"{name} must (.* each index|be between 0 and 1)"):
        mix(torch.ones(3, 1, 4, 4), key=backend.key(), **{name: torch.tensor(values)})


@pytest.mark.parametrize("mix", MIXING_OPS)
def test_perm_above_kernel_ranking_limit_is_validated(backend, device_assertions, mix):
    x, perm = torch.ones(5000, 0, 1, 1), torch.arange(5000).roll(1)
    assert torch.equal(mix(x, perm=perm).perm, perm)
    with pytest.raises(ValueError, match="perm must contain"):
        mix(x, perm=perm.clamp(min=1), key=backend.key())
