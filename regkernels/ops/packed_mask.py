"""Bit-packed masks for compiled graphs.

A kernel only generates the bits. Pointwise ops apply them, so Inductor fuses the mask into adjacent
ops and saves one bit per element for backward.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._dispatch.operator import Operator, register_composite_op
from .._torch_compat.compiler import recompute_in_backward
from .._utils.dtypes import get_compute_dtype
from .._utils.layout import unflatten
from .._utils.types import Key, Offset, Order, Rate, Size, to_key_tensor
from ..backends import Kernels
from ..reference import bits, packed_mask, stream
from ..reference.dropout import get_dropout_scale
from ..reference.packed_mask import PLANE_COUNT


class PlaneLayout(NamedTuple):
    """A mask viewed as a matrix. Each bit plane contains `height` consecutive rows."""

    row_count: Size
    column_count: Size
    height: Size

    def count_positions(self) -> int:
        return self.row_count * self.column_count

    def allocate_planes(self, device: torch.device) -> Tensor:
        return torch.empty((self.height, self.column_count), dtype=torch.uint8, device=device)

    def pack(self, flat_mask: Tensor) -> Tensor:
        """Packs a flattened boolean mask into bit planes."""
        planes = packed_mask.pack(flat_mask, self.height * self.column_count)
        return planes.view(self.height, self.column_count)


def compute_plane_layout(shape: Sequence[int], order: Order) -> PlaneLayout:
    """Splits `shape` into rows and columns between two dimensions, to avoid index division.

    The rows span the fewest outer dimensions whose product is a multiple of the plane count.
    """
    from torch.fx.experimental.symbolic_shapes import has_static_value, statically_known_true

    sizes, row_count = [shape[dim] for dim in order or range(len(shape))], 1
    while len(sizes) > 1 and not statically_known_true(row_count % PLANE_COUNT == 0):
        row_count = row_count * sizes.pop(0)
    if statically_known_true(row_count % PLANE_COUNT == 0):
        height = row_count // PLANE_COUNT
    elif has_static_value(row_count):
        height = row_count // PLANE_COUNT + 1
    else:  # a symbolic height that could be 1, or fit exactly, would add guards
        height = row_count // PLANE_COUNT + 2
    return PlaneLayout(row_count, math.prod(sizes), height)


class SamplePackedMaskArgs(NamedTuple):
    key: Key
    p: Rate
    layout: PlaneLayout
    offset: Size
    rescale: bool
    dtype: torch.dtype  # of the scale


class PackedMaskOutput(NamedTuple):
    planes: Tensor
    scale: Tensor  # computed once by the kernel, because float64 is slow on most GPUs


class _SamplePackedMask(Operator[SamplePackedMaskArgs, PackedMaskOutput]):
    name = "sample_packed_mask"

    def allocate(self, args: SamplePackedMaskArgs) -> PackedMaskOutput:
        device = args.key.device
        return PackedMaskOutput(
            args.layout.allocate_planes(device), torch.empty((), dtype=args.dtype, device=device)
        )

    def launch(self, kernels: Kernels, out: PackedMaskOutput, args: SamplePackedMaskArgs) -> None:
        count, offset = args.layout.count_positions(), Offset(args.offset)
        kernels.sample_packed_mask(
            out.planes, out.scale, args.key, args.p, count, offset, args.rescale
        )

    def compute_reference(self, args: SamplePackedMaskArgs) -> PackedMaskOutput:
        key = to_key_tensor(args.key)
        keep_mask = stream.generate_keep_mask(
            key, args.p, args.layout.count_positions(), args.offset
        )
        return PackedMaskOutput(
            args.layout.pack(keep_mask), get_dropout_scale(args.p, key.to(args.dtype), args.rescale)
        )


class PackBlockMaskArgs(NamedTuple):
    words: Tensor
    layout: PlaneLayout


class _PackBlockMask(Operator[PackBlockMaskArgs, Tensor]):
    name = "pack_block_mask"

    def allocate(self, args: PackBlockMaskArgs) -> Tensor:
        return args.layout.allocate_planes(args.words.device)

    def launch(self, kernels: Kernels, out: Tensor, args: PackBlockMaskArgs) -> None:
        kernels.pack_block_mask(out, args.words, args.layout.count_positions())

    def compute_reference(self, args: PackBlockMaskArgs) -> Tensor:
        return args.layout.pack(bits.unpack(args.words, args.layout.count_positions()))


sample_packed_mask = _SamplePackedMask()
pack_block_mask = _PackBlockMask()


@register_composite_op(
    "select_by_mask", "(Tensor planes, SymInt rows, Tensor if_kept, Tensor if_dropped) -> Tensor"
)
def _select_by_mask(packed: Tensor, row_count: int, if_kept: Tensor, if_dropped: Tensor) -> Tensor:
    """Selects by the unpacked mask, and marks the selection for recomputation in backward.

    Otherwise the partitioner saves the full-size result of every mask but the first, because masks
    share their constants and it does not recompute from distant nodes.
    """
    return recompute_in_backward(
        lambda: torch.where(packed_mask.unpack(packed, row_count), if_kept, if_dropped)
    )


class PackedMask(NamedTuple):
    """A mask of `shape` and memory `order`, stored as bit planes."""

    packed: Tensor
    row_count: int
    shape: Sequence[int]
    order: Order

    def select(self, if_kept: Tensor, if_dropped: Tensor) -> Tensor:
        selected = _select_by_mask(self.packed, self.row_count, if_kept, if_dropped)
        return unflatten(selected, self.shape, self.order)


def make_packed_dropout_mask(
    like: Tensor, shape: Sequence[int], order: Order, key: Key, p: Rate, offset: int, rescale: bool
) -> tuple[PackedMask, Tensor]:
    """Returns the packed dropout mask, and its scale in the compute dtype of `like`."""
    layout = compute_plane_layout(shape, order)
    output = sample_packed_mask(
        SamplePackedMaskArgs(key, p, layout, offset, rescale, get_compute_dtype(like.dtype))
    )
    return PackedMask(output.planes, layout.row_count, shape, order), output.scale


def make_packed_block_mask(words: Tensor, shape: Sequence[int], order: Order) -> PackedMask:
    """Converts a mask from the int32 words of reference/bits.py to bit planes."""
    layout = compute_plane_layout(shape, order)
    return PackedMask(
        pack_block_mask(PackBlockMaskArgs(words, layout)), layout.row_count, shape, order
    )
