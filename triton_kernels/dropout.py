"""Dropout, as the fused kernel with no prologue or epilogue: one read and one write per element."""

from collections.abc import Sequence

from torch import Tensor

from regkernels._utils.types import Key, Rate

from .fused_dropout import apply_fused_dropout


def dropout(
    out: Tensor,
    x: Tensor,
    key: Key,
    p: Rate,
    order: Sequence[int],
    mask_strides: Sequence[int],
    offset: int,
    rescale: bool,
) -> None:
    apply_fused_dropout(
        out, x, None, None, None, "none", False, key, p, order, mask_strides, offset, rescale
    )
