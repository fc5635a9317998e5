"""SpecAugment: one op samples the masks as boxes, and the random erasing op fills them."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._dispatch import value_checks
from .._dispatch.keys import resolve_key
from .._dispatch.operator import Operator
from .._dispatch.replay import replay_calls
from .._utils.checks import (
    IMAGE_DTYPES,
    INDEX_DTYPES,
    check_choice,
    check_fraction,
    check_integer,
    check_shape_and_device,
    check_tensor,
    check_writable,
)
from .._utils.layout import get_memory_order
from .._utils.plan_cache import cache_by_signature
from .._utils.types import Key, Size, to_key_tensor
from ..backends import Kernels
from ..reference import stream
from ..reference.spec_augment import SpanConfig, generate_span_boxes
from .cutout import MAX_HOLES, BoxRegion, check_fill, check_mask_fill
from .dropout import make_expanded_ones
from .erase import EraseBoxesArgs, erase_boxes


class SampleSpansArgs(NamedTuple):
    key: Key
    lengths: Tensor | None
    batch_size: Size
    bin_count: Size
    frame_count: Size
    config: SpanConfig


class _SampleSpans(Operator[SampleSpansArgs, Tensor]):
    name = "sample_spec_augment_boxes"

    def allocate(self, args: SampleSpansArgs) -> Tensor:
        mask_count = args.config.time_masks + args.config.freq_masks
        return torch.empty(
            args.batch_size, mask_count, 2, 2, dtype=torch.int64, device=args.key.device
        )

    def launch(self, kernels: Kernels, out: Tensor, args: SampleSpansArgs) -> None:
        key, lengths, _, bin_count, frame_count, config = args
        kernels.sample_spec_augment_boxes(
            out,
            key,
            lengths,
            bin_count,
            frame_count,
            config.time_masks,
            config.time_width,
            config.time_billionths,
            config.freq_width,
            stream.CUTOUT,
        )

    def compute_reference(self, args: SampleSpansArgs) -> Tensor:
        key, lengths = to_key_tensor(args.key), args.lengths
        lengths = key.new_full((args.batch_size,), args.frame_count) if lengths is None else lengths
        return generate_span_boxes(key, lengths, args.bin_count, args.config)


sample_spans = _SampleSpans()


class _Options(NamedTuple):
    time_masks: int
    time_width: int
    time_share: float
    freq_masks: int
    freq_width: int
    fill: float | str


class _Plan(NamedTuple):
    config: SpanConfig
    fill: float | None  # None for each sample's mean


@cache_by_signature
def _make_plan(x: Tensor, lengths: Tensor | None, options: _Options) -> _Plan:
    if check_tensor("x", x, IMAGE_DTYPES).dim() not in (3, 4):
        raise ValueError(f"x must be N, bins, frames or N, C, bins, frames, got {tuple(x.shape)}")
    if lengths is not None:
        check_shape_and_device("lengths", lengths, x.shape[:1], x.device, INDEX_DTYPES)
    config = SpanConfig(
        check_integer("time_masks", options.time_masks, 0, MAX_HOLES // 2),
        check_integer("time_width", options.time_width, 0),
        round(check_fraction("time_share", options.time_share) * 10**9),
        check_integer("freq_masks", options.freq_masks, 0, MAX_HOLES // 2),
        check_integer("freq_width", options.freq_width, 0),
    )
    check_mask_fill(x, options.fill)
    if isinstance(options.fill, str):
        check_choice("fill", options.fill, ("mean",))
        return _Plan(config, None)
    return _Plan(config, check_fill(options.fill, x.dtype))


def _compute_valid_means(batch: Tensor, lengths: Tensor | None) -> Tensor:
    """Returns N, 1, 1, 1. The padding is excluded by selection, because it can contain NaN."""
    _, channel_count, bin_count, frame_count = batch.shape
    frame_sums = batch.sum(dim=2, dtype=torch.promote_types(batch.dtype, torch.float32)).sum(dim=1)
    if lengths is None:
        frame_means = frame_sums.mean(dim=1)
    else:
        is_valid = torch.arange(frame_count, device=batch.device) < lengths[:, None]
        frame_means = torch.where(is_valid, frame_sums, 0).sum(dim=1) / lengths.clamp(min=1)
    means = (frame_means / (channel_count * bin_count))[:, None, None, None]
    return (means if batch.is_floating_point() else means.round()).to(batch.dtype)


def _fill_with_means(batch: Tensor, regions: BoxRegion, lengths: Tensor | None) -> Tensor:
    ones = make_expanded_ones((batch.shape[0], 1, *batch.shape[2:]), batch.device)
    is_kept = erase_boxes(EraseBoxesArgs(ones, regions)).bool()
    return torch.where(is_kept, batch, _compute_valid_means(batch, lengths))


@replay_calls()
def spec_augment(
    x: Tensor,
    *,
    time_masks: int = 2,
    time_width: int = 100,
    time_share: float = 1.0,
    freq_masks: int = 2,
    freq_width: int = 27,
    lengths: Tensor | None = None,
    fill: float | str = 0.0,
    inplace: bool = False,
    key: Tensor | None = None,
) -> Tensor:
    """SpecAugment (Park et al. 2019) on an input N, bins, frames or N, C, bins, frames.

    Each sample gets `freq_masks` masks of up to `freq_width` bins, and `time_masks` masks of up to
    `time_width` frames and up to the fraction `time_share` of its length. Widths and offsets are
    uniform. Frames at or beyond a sample's entry in `lengths` are padding and are not modified. The
    defaults are the paper's policy LD, without time warping. `fill` is a number, or "mean" for each
    sample's mean over its valid frames, through which the gradient also flows.

    >>> y = rk.spec_augment(torch.ones(2, 80, 300), lengths=torch.tensor([300, 120]))
    >>> y[1, :, 120:].all().item()
    True
    """
    plan = _make_plan(
        x, lengths, _Options(time_masks, time_width, time_share, freq_masks, freq_width, fill)
    )
    if inplace:
        check_writable(x)
    batch_size, (bin_count, frame_count) = x.shape[0], x.shape[-2:]
    lengths = None if lengths is None else value_checks.check_lengths(lengths, frame_count)
    sizes = batch_size, bin_count, frame_count
    boxes = sample_spans(SampleSpansArgs(resolve_key(key, x.device), lengths, *sizes, plan.config))
    batch = x if x.dim() == 4 else x[:, None]
    regions = BoxRegion(boxes, get_memory_order(batch))
    if plan.fill is None:
        out = _fill_with_means(batch, regions, lengths)
        out = batch.copy_(out) if inplace else out
    else:
        out = erase_boxes.apply(EraseBoxesArgs(batch, regions, (plan.fill,)), inplace)
    return x if inplace else out if x.dim() == 4 else out.squeeze(1)
