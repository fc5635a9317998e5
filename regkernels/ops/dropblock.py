"""DropBlock: one op generates the mask as bits, and a second applies it in forward and backward."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import reference
from .._dispatch.keys import Device, resolve_key, resolve_key_on_device
from .._dispatch.operator import Grads, InplaceOperator, NeedsInputGrad, Operator
from .._dispatch.replay import replay_calls
from .._dispatch.sharding import DropoutOptions, support_dtensor
from .._utils.call_recorder import prevent_replay
from .._utils.checks import (
    check_per_axis,
    check_probability,
    check_shape_argument,
    check_tensor,
    check_writable,
    copy_rate,
    count_spatial_dims,
    is_zero_rate,
)
from .._utils.layout import (
    CONTIGUOUS,
    DENSE,
    empty_in_order,
    flatten,
    get_channels_last_order,
    get_mask_strides,
    get_memory_order,
    unflatten,
)
from .._utils.plan_cache import cache_by_signature
from .._utils.types import Activation, Key, Order, Rate, Size, Sizes, Strides, to_key_tensor
from ..backends import Kernels
from ..reference import bits, stream
from ..reference.dropblock import compute_seed_rate, fit_block, scale_by_mask
from ..reference.dropout import MaskSelector, make_selector
from .dropout import make_expanded_ones
from .fused_dropout import (
    FusedDropoutArgs,
    FusedDropoutOperator,
    FusedDropoutSaved,
    apply_without_dropout,
    get_result_dtype,
    prepare_residual,
)
from .packed_mask import make_packed_block_mask

# Partial counts of dropped positions, as in the kernels: about one per H100 SM.
_PARTIAL_COUNTS = 128
_MIN_CHUNK_WORDS = 1024


class BlockGeometry(NamedTuple):
    """The geometry of a mask. Its bits are in the memory order `_get_bit_order(order)`."""

    shape: Sizes
    block: Sizes
    order: Order
    exact_rate: bool


def _get_bit_order(order: Order) -> Order:
    """Returns channels-last or contiguous, the two orders that the mask kernel supports."""
    return order if order == get_channels_last_order(len(order)) else CONTIGUOUS


class _KernelGeometry(NamedTuple):
    """Derived arguments of the mask kernel. The kernel contract describes them."""

    block_size: tuple[int, ...]
    channels_last: bool
    gamma_per_p: float
    chunk_words: int
    scratch_shape: tuple[int, int]


@functools.lru_cache(maxsize=256)
def _compute_kernel_geometry(blocks: BlockGeometry) -> _KernelGeometry:
    spatial_shape, order = blocks.shape[2:], _get_bit_order(blocks.order)
    block_size, seed_shape = fit_block(spatial_shape, blocks.block)
    strides = get_mask_strides(blocks.shape, order)[2:]
    halo_bits = sum((side - 1) * stride for side, stride in zip(block_size, strides, strict=True))
    total_words, halo_words = bits.count_words(math.prod(blocks.shape)), bits.count_words(halo_bits)
    # A chunk recomputes the `halo_words` before it, so this bounds the overhead at one half.
    chunk_words = max(-(-total_words // _PARTIAL_COUNTS), _MIN_CHUNK_WORDS, halo_words)
    chunk_words = min(chunk_words, total_words)
    chunk_count = -(-total_words // chunk_words)
    scratch_shape = chunk_count, chunk_words + halo_words * (chunk_count > 1)
    gamma_per_p = math.prod(spatial_shape) / (math.prod(block_size) * math.prod(seed_shape))
    return _KernelGeometry(tuple(block_size), bool(order), gamma_per_p, chunk_words, scratch_shape)


@functools.lru_cache(maxsize=256)
def _compute_exact_gamma(p: float, spatial_shape: tuple[int, ...], block: tuple[int, ...]) -> float:
    rate = stream.clamp_probability(p, torch.device("cpu"))
    return compute_seed_rate(rate, spatial_shape, block, exact_rate=True).clamp(max=1).item()


class SampleBlockMaskArgs(NamedTuple):
    key: Key
    p: Rate
    blocks: BlockGeometry


class BlockMaskOutput(NamedTuple):
    words: Tensor
    dropped_counts: Tensor  # int64[128]: partial counts of the dropped positions


class _SampleBlockMask(Operator[SampleBlockMaskArgs, BlockMaskOutput]):
    name = "sample_block_mask"

    def allocate(self, args: SampleBlockMaskArgs) -> BlockMaskOutput:
        total_words, device = bits.count_words(math.prod(args.blocks.shape)), args.key.device
        words = torch.empty(total_words, dtype=torch.int32, device=device)
        return BlockMaskOutput(
            words, torch.empty(_PARTIAL_COUNTS, dtype=torch.int64, device=device)
        )

    def launch(self, kernels: Kernels, out: BlockMaskOutput, args: SampleBlockMaskArgs) -> None:
        (words, dropped_counts), (key, p, blocks) = out, args
        if words.numel() == 0:
            dropped_counts.zero_()
            return
        block_size, channels_last, gamma_per_p, chunk_words, scratch_shape = (
            _compute_kernel_geometry(blocks)
        )
        solve_gamma = blocks.exact_rate
        # Solve for gamma on the host, where it is cached.
        if solve_gamma and not isinstance(p, Tensor):
            prevent_replay("gamma is computed from p")
            p = _compute_exact_gamma(p, blocks.shape[2:], block_size)
            gamma_per_p, solve_gamma = 1.0, False
        kernels.sample_block_mask(
            words,
            dropped_counts,
            words.new_empty(scratch_shape),
            key,
            p,
            gamma_per_p,
            solve_gamma,
            blocks.shape,
            block_size,
            channels_last,
            chunk_words,
            stream.BLOCK_SEEDS,
        )

    def compute_reference(self, args: SampleBlockMaskArgs) -> BlockMaskOutput:
        key, p, blocks = args
        keep_mask = reference.dropblock_mask(
            blocks.shape, p, blocks.block, to_key_tensor(key), blocks.exact_rate
        )
        dropped_counts = torch.nn.functional.pad((~keep_mask).sum()[None], (0, _PARTIAL_COUNTS - 1))
        return BlockMaskOutput(
            bits.pack(flatten(keep_mask, _get_bit_order(blocks.order))), dropped_counts
        )


def _prepare_rate(p: Rate, device: torch.device) -> Rate:
    """Returns `p` for the mask kernel. Backward does not read `p`, so it is copied only if its
    device or dtype must change."""
    if isinstance(p, Tensor) and p.device == device and p.dtype in (torch.float32, torch.float64):
        return p.reshape(())
    return copy_rate(p, device)


def _get_mask_shape(shape: Sequence[int], share_channels: bool) -> tuple[int, ...]:
    return (shape[0], 1, *shape[2:]) if share_channels else tuple(shape)


class BlockMask(NamedTuple):
    """A bit mask, with the scale `position_count / (position_count - sum(dropped_counts))`.

    The scale is 1 if `dropped_counts` is None.
    """

    words: Tensor
    dropped_counts: Tensor | None
    position_count: Size
    order: Order
    share_channels: bool

    def apply(self, x: Tensor) -> Tensor:
        return apply_block_mask(ApplyBlockMaskArgs(x, self))

    def apply_reference(self, x: Tensor) -> Tensor:
        shape = _get_mask_shape(x.shape, self.share_channels)
        flat_mask = bits.unpack(self.words, math.prod(shape))
        keep_mask = unflatten(flat_mask, shape, _get_bit_order(self.order))
        return self._mask_and_scale(x, make_selector(keep_mask))

    def apply_fusible(self, x: Tensor) -> Tensor:
        shape = _get_mask_shape(x.shape, self.share_channels)
        packed_mask = make_packed_block_mask(self.words, shape, _get_bit_order(self.order))
        return self._mask_and_scale(x, packed_mask.select)

    def _mask_and_scale(self, x: Tensor, select: MaskSelector) -> Tensor:
        dropped_count = None if self.dropped_counts is None else self.dropped_counts.sum()
        return scale_by_mask(x, select, self.position_count, dropped_count)

    def get_strides(self, x: Tensor) -> Strides:
        if not (self.order or self.share_channels):
            return DENSE
        shared_dims = (1,) if self.share_channels else ()
        return get_mask_strides(x.shape, _get_bit_order(self.order), shared_dims)


class ApplyBlockMaskArgs(NamedTuple):
    x: Tensor
    mask: BlockMask


class _ApplyBlockMask(InplaceOperator[ApplyBlockMaskArgs, BlockMask]):
    name = "apply_block_mask"

    def allocate(self, args: ApplyBlockMaskArgs) -> Tensor:
        return empty_in_order(args.x, args.mask.order)

    def launch(self, kernels: Kernels, out: Tensor, args: ApplyBlockMaskArgs) -> None:
        x, mask = args
        kernels.apply_block_mask(
            out,
            x,
            mask.words,
            mask.dropped_counts,
            mask.position_count,
            mask.order,
            mask.get_strides(x),
        )

    def compute_reference(self, args: ApplyBlockMaskArgs) -> Tensor:
        return args.mask.apply_reference(args.x)

    def compute_fusible(self, args: ApplyBlockMaskArgs) -> Tensor | None:
        return args.mask.apply_fusible(args.x) if args.x.is_floating_point() else None

    def get_saved_state(self, args: ApplyBlockMaskArgs, out: Tensor) -> BlockMask:
        return args.mask

    def backward(
        self, saved: BlockMask, grad_output: Tensor, needs_input_grad: NeedsInputGrad
    ) -> Grads:
        return (self(ApplyBlockMaskArgs(grad_output, saved)),)


class _FusedDropBlock(FusedDropoutOperator):
    name = "apply_fused_block_mask"
    field_types = {"mask": BlockMask}  # noqa: RUF012

    def launch(self, kernels: Kernels, out: Tensor, args: FusedDropoutArgs) -> None:
        x, mask = args.x, args.mask
        assert isinstance(mask, BlockMask)
        kernels.apply_fused_block_mask(
            out,
            x,
            args.bias,
            args.factor,
            args.residual,
            args.activation,
            args.use_derivative,
            mask.words,
            mask.dropped_counts,
            mask.position_count,
            mask.order,
            mask.get_strides(x),
        )

    def get_saved_state(self, args: FusedDropoutArgs, out: Tensor) -> FusedDropoutSaved:
        # The output is positive exactly where both ReLU and the mask pass the gradient. Saving it
        # instead of x takes no memory, because the next layer saves it too.
        saves_output = args.activation == "relu" and args.residual is None
        return super().get_saved_state(args._replace(x=out) if saves_output else args, out)


sample_block_mask = _SampleBlockMask()
apply_block_mask = _ApplyBlockMask()
fused_dropblock_op = _FusedDropBlock()


class _Options(NamedTuple):
    block_size: int | Sequence[int]
    share_channels: bool
    exact_rate: bool
    relu: bool


class _Plan(NamedTuple):
    blocks: BlockGeometry
    dtype: torch.dtype


@cache_by_signature
def _make_plan(x: Tensor, residual: Tensor | None, options: _Options, inplace: bool) -> _Plan:
    check_tensor("x", x)
    block = check_per_axis("block_size", options.block_size, count_spatial_dims("x", x.shape))
    shape = _get_mask_shape(x.shape, options.share_channels)
    dtype = (
        x.dtype
        if residual is None
        else get_result_dtype(x, residual, not (inplace or options.relu))
    )
    return _Plan(BlockGeometry(shape, block, get_memory_order(x), options.exact_rate), dtype)


def _sample_mask(blocks: BlockGeometry, p: Rate, key: Key, share_channels: bool) -> BlockMask:
    output = sample_block_mask(SampleBlockMaskArgs(key, _prepare_rate(p, key.device), blocks))
    return BlockMask(*output, math.prod(blocks.shape), blocks.order, share_channels)


@replay_calls("p")
def sample_dropblock_mask(
    x: Tensor, p: Rate, block_size: int | Sequence[int], share_channels: bool, exact_rate: bool
) -> BlockMask:
    """Samples the mask that `dropblock` would apply to the plain tensor `x` in training."""
    options = _Options(block_size, bool(share_channels), bool(exact_rate), False)
    blocks, p = _make_plan(x, None, options, False).blocks, check_probability(p)
    return _sample_mask(blocks, p, resolve_key(None, x.device), options.share_channels)


@support_dtensor
def _dropblock(
    x: Tensor, request: DropoutOptions, residual: Tensor | None, options: _Options
) -> Tensor:
    shards, inplace = request.shards, request.inplace
    if shards and any(dim is not None and dim >= 2 for dim in shards.sharded_dims):
        raise ValueError(
            f"x must not be a DTensor split along a spatial axis, got {shards.placements}"
        )
    (blocks, dtype), p = _make_plan(x, residual, options, inplace), check_probability(request.p)
    activation: Activation = "relu" if options.relu else "none"
    if residual is not None:
        residual = prepare_residual(residual, x, dtype, inplace)
        if options.relu and inplace and x.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "inplace=True cannot be combined with both relu and residual: backward needs x"
            )
    if not request.training or is_zero_rate(p):
        return apply_without_dropout(x, None, residual, activation, inplace)
    if inplace:
        check_writable(x)
    mask = _sample_mask(blocks, p, resolve_key(request.key, x.device), options.share_channels)
    if shards:
        assert mask.dropped_counts is not None
        mask = mask._replace(
            dropped_counts=shards.sum_over_shards(mask.dropped_counts),
            position_count=math.prod(_get_mask_shape(shards.x.shape, options.share_channels)),
        )
    if options.relu or residual is not None:
        return fused_dropblock_op.apply(
            FusedDropoutArgs(x, None, residual, mask, activation, dtype), inplace
        )
    return apply_block_mask.apply(ApplyBlockMaskArgs(x, mask), inplace)


@replay_calls("p")
def dropblock(
    x: Tensor,
    p: float | Tensor,
    block_size: int | Sequence[int],
    training: bool = True,
    inplace: bool = False,
    *,
    share_channels: bool = False,
    exact_rate: bool = False,
    relu: bool = False,
    residual: Tensor | None = None,
    key: Tensor | None = None,
) -> Tensor:
    """DropBlock (Ghiasi et al. 2018) on an input with dimensions N, C and 1 to 3 spatial axes.

    Each position at which a whole block fits is a seed with the paper's probability `gamma = p *
    prod(size) / (prod(block) * prod(size - block + 1))`, and the output is `x * mask * mask.numel()
    / mask.sum()`. Blocks overlap, so this gamma drops less than `p`; `exact_rate=True` solves for
    the gamma that drops `p`. Backward saves one bit per element. `relu` and `residual` compute
    `residual + dropblock(relu(x))` in the same pass.

    >>> y = rk.dropblock(torch.ones(8, 16, 14, 14), 0.1, block_size=7)
    >>> round(y.mean().item(), 4)
    1.0
    """
    request = DropoutOptions(p, training, inplace, (1,) if share_channels else (), key)
    options = _Options(block_size, bool(share_channels), bool(exact_rate), bool(relu))
    return _dropblock(x, request, residual, options)


def dropblock_mask(
    shape: Sequence[int],
    p: float | Tensor,
    block_size: int | Sequence[int],
    *,
    share_channels: bool = False,
    exact_rate: bool = False,
    device: Device = None,
    key: Tensor | None = None,
) -> Tensor:
    """Returns the mask that `dropblock` applies to a tensor of this shape: True where kept.

    >>> rk.dropblock_mask((1, 1, 8), 0.0, block_size=3).all().item()
    True
    """
    shape, p = check_shape_argument(shape), check_probability(p)
    block = check_per_axis("block_size", block_size, count_spatial_dims("shape", shape))
    resolved_key = resolve_key_on_device(key, device, is_random=not is_zero_rate(p))
    blocks = BlockGeometry(
        _get_mask_shape(shape, share_channels), block, CONTIGUOUS, bool(exact_rate)
    )
    words, _ = sample_block_mask(
        SampleBlockMaskArgs(resolved_key, _prepare_rate(p, resolved_key.device), blocks)
    )
    mask = BlockMask(words, None, 1, CONTIGUOUS, bool(share_channels))
    return mask.apply(make_expanded_ones(shape, resolved_key.device)).view(torch.bool)
