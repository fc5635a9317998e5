"""The launch grid of kernels that process each sample of a batch separately.

Each program processes one chunk of one sample. Consecutive programs take the same chunk of
consecutive samples, so the second read of a sample hits L2.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .launching import launch_kernel, mark_unspecialized
from .tiles import PACK, Operand, ceil_div, get_operand, get_packs_per_program, is_in_bounds

_WARP_SIZE = 32


def get_sample_dims(batch: Tensor, order: Sequence[int]) -> list[int]:
    """Returns the non-batch dimensions, outermost in memory first."""
    return [dim for dim in order or range(batch.dim()) if dim != 0]


def get_batch_operand(batch: Tensor, order: Sequence[int]) -> Operand | None:
    """Returns an operand whose linear index has the batch dimension outermost."""
    aligned = batch.numel() // batch.shape[0] % PACK == 0
    return get_operand(batch, (0, *get_sample_dims(batch, order)) if order else (), aligned)


def launch_per_sample(
    kernel: triton.JITFunction,
    out: Tensor,
    x: Tensor,
    order: Sequence[int],
    *args: object,
    max_packs: int = 0,
    is_ragged: bool = False,
    allow_single_warp: bool = False,
) -> None:
    """Launches kernel(out, x, batch_size, sample_numel, *args, BLOCK_PACKS, RAGGED).

    Each block size is a separate variant to compile, so there are only two: the default, and one
    warp for small samples if `allow_single_warp` is set.
    """
    batch_size = x.shape[0]
    sample_numel = x.numel() // batch_size
    ragged = is_ragged or sample_numel % PACK != 0
    block_packs = max_packs or get_packs_per_program(x)
    block_packs = (
        _WARP_SIZE if allow_single_warp and 2 * sample_numel <= block_packs * PACK else block_packs
    )
    launch_kernel(
        kernel,
        (batch_size * ceil_div(sample_numel, block_packs * PACK),),
        get_batch_operand(out, order), get_batch_operand(x, order),
        *mark_unspecialized((batch_size, sample_numel)), *args, block_packs, ragged,
        num_warps=min(4, block_packs // _WARP_SIZE),
    )  # fmt: skip


@triton.jit
def get_sample_tile(
    batch_size: tl.tensor, sample_numel: tl.tensor, BLOCK_PACKS: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tuple:
    """Returns this program's sample index, followed by its tile within that sample."""
    chunk = (tl.program_id(0) // batch_size).to(tl.int64)
    pack_start = (chunk * BLOCK_PACKS + tl.arange(0, BLOCK_PACKS)[:, None]) * 8
    lane = tl.arange(0, 8)[None, :]
    sample = (tl.program_id(0) % batch_size).to(tl.int64)
    return sample, pack_start, lane, is_in_bounds(pack_start, lane, sample_numel, RAGGED)
