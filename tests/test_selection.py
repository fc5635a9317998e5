"""Backend selection for a GPU when some backends are unavailable."""

import contextlib
import types
import warnings
from unittest import mock

import pytest
import torch

from regkernels.backends import get_kernels, loading, selection

GPU = torch.device("cuda", 0)


WORKING_TRITON = types.SimpleNamespace(dropout=lambda *args: None)
NO_COMPILER = types.SimpleNamespace(
    dropout=mock.Mock(side_effect=RuntimeError("Failed to find C compiler.\nPlease specify via CC"))
)
WORKING_CUDA = types.SimpleNamespace(get_unavailable_reason=lambda index: "")
OLD_DRIVER = types.SimpleNamespace(
    get_unavailable_reason=lambda index: "CUDA error: the driver is too old"
)


@contextlib.contextmanager
def mock_backends(cuda, triton, capability=(9, 0)):
    caches = selection._get_default_name, selection._resolve_kernels, selection._probe_triton
    load_triton = {"side_effect" if isinstance(triton, Exception) else "return_value": triton}
    with (
        mock.patch.multiple(loading, load_cuda=lambda: cuda, load_triton=mock.Mock(**load_triton)),
        mock.patch.multiple(selection, _reported_reasons=set(), get_current_device_index=lambda: 0),
        mock.patch.multiple(
            torch.cuda, device=mock.MagicMock(), get_device_capability=lambda device: capability
        ),
        mock.patch.object(torch, "empty"),
        contextlib.ExitStack() as stack,
    ):
        for cache in caches:
            cache.cache_clear()
            stack.callback(cache.cache_clear)
        yield


@pytest.mark.parametrize(
    "environment, expected_with_cuda_kernel, expected_without_cuda_kernel, reason",
    [
        ((WORKING_CUDA, WORKING_TRITON), "cuda", "triton", None),
        ((None, WORKING_TRITON), "triton", "triton", None),
        ((OLD_DRIVER, WORKING_TRITON), "triton", "triton", "driver is too old"),
        ((WORKING_CUDA, NO_COMPILER), "cuda", "reference", "Failed to find C compiler.)"),
        ((None, NO_COMPILER), "reference", "reference", "Failed to find C compiler.)"),
        ((None, WORKING_TRITON, (6, 1)), "reference", "reference", "7.0 or higher, got 6.1"),
        ((None, ImportError("libtriton.so")), "reference", "reference", "libtriton.so"),
        ((None, None), "reference", "reference", "not installed"),
    ],
)
def test_unavailable_backend_falls_back_with_one_warning(
    environment, expected_with_cuda_kernel, expected_without_cuda_kernel, reason
):
    with mock_backends(*environment), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for kernel, expected in 2 * [
            ("dropout", expected_with_cuda_kernel),
            ("blend", expected_with_cuda_kernel),
            ("pool", expected_without_cuda_kernel),
        ]:
            kernels = get_kernels(GPU, kernel)
            expected_kernels = {
                "cuda": environment[0],
                "triton": environment[1],
                "reference": None,
            }[expected]
            assert (kernels and kernels._kernels) is expected_kernels
    assert [reason in str(warning.message) for warning in caught] == [True] * bool(reason)


def test_forced_backend_does_not_fall_back():
    with (
        mock_backends(WORKING_CUDA, NO_COMPILER),
        selection.use_backend("triton"),
        pytest.raises(RuntimeError, match=r"cannot run on cuda:0.*C compiler"),
    ):
        get_kernels(GPU, "dropout")
