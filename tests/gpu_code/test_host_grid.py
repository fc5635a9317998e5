"""The CUDA grid emulator in tests/host_cuda detects the bugs that it is designed to detect."""

import ctypes

import pytest
import torch

from ..support.backends import configure_host_grid, load_host_grid


def launch_kernel(name, *args, seed=1):
    configure_host_grid(seed)
    function = getattr(load_host_grid(), name)
    function.restype = ctypes.c_char_p
    error_message = function(
        *(ctypes.c_void_p(a.data_ptr()) if torch.is_tensor(a) else a for a in args)
    )
    return error_message and error_message.decode()


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("barrier", [True, False])
def test_missing_barrier_gives_wrong_result(seed, barrier):
    x = torch.arange(64.0) + 1000 * (2 * seed + barrier + 1)
    expected = x.flip(0)
    assert launch_kernel("reverse", x, barrier, 64, seed=seed) is None
    assert torch.equal(x, expected) == barrier


def test_divergent_barrier_is_an_error():
    assert "barrier" in launch_kernel("reverse", torch.zeros(64), True, 32)


def test_misaligned_vector_access_is_an_error():
    x = torch.zeros(32)
    assert launch_kernel("copy_pack", x) is None
    assert launch_kernel("copy_pack", x[1:]) == "misaligned address"


@pytest.mark.parametrize(
    "launch_config, error_message",
    [
        ((2, 2, 1024, 48 << 10, 4096), None),
        ((1, 1, 1025, 0, 8), "invalid block size"),
        ((0, 1, 32, 0, 8), "invalid grid size"),
        ((1, 65536, 32, 0, 8), "invalid grid size"),
        ((1, 1, 32, (48 << 10) + 1, 8), "too much shared memory"),
        ((1, 1, 32, 0, 4097), "kernel arguments are too large"),
    ],
)
def test_launch_limits_are_enforced(launch_config, error_message):
    assert launch_kernel("launch_empty", *launch_config) == error_message


@pytest.mark.parametrize("seed", [0, 1])
def test_block_order_is_random_if_seeded(seed):
    record = torch.zeros(21, dtype=torch.int32)
    launch_kernel("record_order", record, 20, seed=seed)
    order = record[1:].tolist()
    assert sorted(order) == list(range(20)) and (order != sorted(order)) == bool(seed)
