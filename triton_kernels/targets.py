"""Dense targets for a mixed batch. Each program writes a block of classes in one row."""

import triton
import triton.language as tl
from torch import Tensor

from .launching import launch_kernel
from .mixup import load_partner
from .stream import to_float64
from .tiles import ceil_div

_BLOCK_SIZE = 1024


@triton.jit(do_not_specialize=["batch_size", "smoothing", "ignore_index"], debug=True)
def dense_targets_kernel(
    out_ptr: tl.tensor,
    target_ptr: tl.tensor,
    perm_ptr: tl.tensor,
    lam_ptr: tl.tensor,
    batch_size: tl.int64,
    class_count: tl.tensor,
    smoothing: tl.float64,
    ignore_index: tl.int64,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    blocks_per_row = (class_count + BLOCK_SIZE - 1) // BLOCK_SIZE
    sample = (tl.program_id(0) // blocks_per_row).to(tl.int64)
    first_column = (tl.program_id(0) % blocks_per_row).to(tl.int64) * BLOCK_SIZE
    column = first_column + tl.arange(0, BLOCK_SIZE)
    partner = load_partner(perm_ptr, sample, batch_size)
    label = tl.load(target_ptr + sample)
    partner_label = tl.load(target_ptr + partner)
    lam = tl.load(lam_ptr + sample)
    tl.device_assert(
        (label == ignore_index) | ((label >= 0) & (label < class_count)),
        "target must be at least 0 and below the number of classes",
    )
    weight = tl.where(label == ignore_index, 0.0, lam)
    partner_weight = tl.where(partner_label == ignore_index, 0.0, 1 - lam)
    confidence = (1 - to_float64(smoothing)).to(tl.float32)
    values = (weight + partner_weight) * (to_float64(smoothing) / class_count).to(tl.float32)
    values += tl.where(column == label, weight * confidence, 0.0)
    values += tl.where(column == partner_label, partner_weight * confidence, 0.0)
    tl.store(out_ptr + sample * class_count + column, values, column < class_count)


def mix_dense_targets(
    out: Tensor, target: Tensor, perm: Tensor, lam: Tensor, smoothing: float, ignore_index: int
) -> None:
    batch_size, class_count = out.shape
    if batch_size:
        args = out, target, perm, lam, batch_size, class_count, smoothing, ignore_index, _BLOCK_SIZE
        launch_kernel(
            dense_targets_kernel, (batch_size * ceil_div(class_count, _BLOCK_SIZE),), *args
        )
