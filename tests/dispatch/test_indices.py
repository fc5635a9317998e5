"""Tests the CPU index validation kernel on every instruction set. Ops use only the widest one."""

import pytest
import torch

from regkernels.backends import loading

pytestmark = pytest.mark.native


@pytest.fixture(params=loading.get_supported_instruction_sets())
def copy_indices(request):
    def copy(indices, ignore_index=None, is_permutation=False):
        strided = torch.tensor(indices, dtype=torch.int64).repeat_interleave(2)[::2]
        out = torch.empty(len(indices), dtype=torch.int64)
        kernels = loading.load_cpu(request.param)
        kernels.copy_valid_indices(out, strided, 3, ignore_index, is_permutation, "invalid index")
        return out.tolist()

    return copy


@pytest.mark.parametrize(
    ("indices", "options"),
    [
        ([], {}),
        ([2, 2, 0], {}),
        ([2, 0, 1], {"is_permutation": True}),
        ([1, -100], {"ignore_index": -100}),
    ],
)
def test_valid_indices_are_copied(copy_indices, indices, options):
    assert copy_indices(indices, **options) == indices


@pytest.mark.parametrize(
    ("indices", "options"),
    [
        ([0, 3], {}),
        ([0, -1], {}),
        ([1, 0, 1], {"is_permutation": True}),
        ([-100, -99], {"ignore_index": -100}),
    ],
)
def test_error_reports_first_invalid_index(copy_indices, indices, options):
    with pytest.raises(ValueError, match=f"invalid index, got {indices[-1]}$"):
        copy_indices(indices, **options)
