"""timm's random erasing."""

import math

import torch
from torch import Tensor

from .._dispatch.keys import resolve_key
from .._dispatch.operator import can_bypass_dispatcher
from .._utils import spatial
from .._utils.checks import (
    IMAGE_DTYPES,
    check_choice,
    check_integer,
    check_positive,
    check_tensor,
    check_writable,
)
from .._utils.layout import get_memory_order
from ..ops.cutmix import PasteBoxesArgs, PasteParams, paste_boxes
from ..ops.cutout import BoxRegion
from ..ops.erase import (
    EraseBoxesArgs,
    SampleErasingArgs,
    check_fills,
    erase_boxes,
    sample_erase_regions,
)
from ..ops.sample_batch import make_erasing_config

MAX_COUNT = 64


def _fill_boxes_with_colors(x: Tensor, boxes: Tensor, colors: Tensor) -> None:
    """Fills box k of sample n with `colors[n, k]`, in place."""
    # On the CPU, writing only the boxes is faster than a pass over the batch.
    if x.is_cpu and can_bypass_dispatcher(x):
        for sample, sample_boxes in enumerate(boxes.tolist()):
            for hole, ((top, left), (bottom, right)) in enumerate(sample_boxes):
                if top < bottom:
                    x[sample, :, top:bottom, left:right] = colors[sample, hole]
        return
    out, indices = x, torch.arange(x.shape[0], device=x.device)
    for hole in range(boxes.shape[1]):
        regions = BoxRegion(boxes[:, hole, None].contiguous(), get_memory_order(x))
        out = paste_boxes(
            PasteBoxesArgs(out, colors[:, hole].expand(x.shape), PasteParams(indices, regions))
        )
    x.copy_(out)


class RandomErasing:
    """`timm.data.random_erasing.RandomErasing`, in place on C, H, W or N, C, H, W.

    With `probability`, an image gets `min_count` to `max_count` boxes, each with its area divided
    by the count. `mode` fills them with "const" zeros, a "rand" color or "pixel" noise. The first
    of `num_splits` parts of a batch is not modified. `device` is unused, as in timm.

    >>> erase = rk.compat.RandomErasing(1.0, min_area=0.25, max_area=0.25, min_aspect=1.0)
    >>> erase(torch.ones(3, 8, 8)).mean()
    tensor(0.7500)
    """

    def __init__(
        self,
        probability: float = 0.5,
        min_area: float = 0.02,
        max_area: float = 1 / 3,
        min_aspect: float = 0.3,
        max_aspect: float | None = None,
        mode: str = "const",
        min_count: int = 1,
        max_count: int | None = None,
        num_splits: int = 0,
        device: object = None,
    ) -> None:
        aspects = sorted((min_aspect, max_aspect or 1 / check_positive("min_aspect", min_aspect)))
        config = make_erasing_config(probability, (min_area, max_area), aspects)
        self.probability = config.prob
        self.min_area, self.max_area = config.min_area_fraction, config.max_area_fraction
        self.log_aspect_ratio = config.min_log_ratio, config.max_log_ratio
        self.min_count, self.max_count = min_count, max_count or min_count
        self.mode, self.num_splits = mode.lower(), check_integer("num_splits", num_splits)
        self._get_count_range()

    def _get_count_range(self) -> range:
        check_choice("mode", self.mode or "const", ("const", "rand", "pixel"))
        min_count = check_integer("min_count", self.min_count, 1, MAX_COUNT)
        return range(
            min_count, check_integer("max_count", self.max_count, min_count, MAX_COUNT) + 1
        )

    def _sample_boxes(self, x: Tensor, counts: range) -> Tensor:
        sample_count, device = x.shape[0], x.device
        ratios = [math.exp(value) for value in self.log_aspect_ratio]
        config = make_erasing_config(self.probability, (self.min_area, self.max_area), ratios)

        def sample_boxes(count: int, prob: float) -> Tensor:
            fractions = config.min_area_fraction / count, config.max_area_fraction / count
            erasing = config._replace(
                prob=prob, min_area_fraction=fractions[0], max_area_fraction=fractions[1]
            )
            holes = sample_erase_regions(
                SampleErasingArgs(
                    resolve_key(None, device), sample_count * count, tuple(x.shape[2:]), erasing
                )
            )
            return holes.view(sample_count, count, 2, 2)

        if counts[-1] == 1:
            return sample_boxes(1, config.prob)
        box_counts = torch.randint(
            counts.start, counts.stop, (sample_count, 1, 1, 1), device=device
        )
        box_counts *= torch.rand(box_counts.shape, device=device) < config.prob
        boxes = box_counts.new_zeros((sample_count, counts[-1], 2, 2))
        for count in counts:
            boxes[:, :count] += sample_boxes(count, 1.0) * (box_counts == count)
        return boxes

    def __call__(self, input: Tensor) -> Tensor:
        counts, is_const = self._get_count_range(), self.mode in ("", "const")
        if check_tensor("input", input, IMAGE_DTYPES).dim() not in (3, 4):
            raise ValueError(f"input must be C, H, W or N, C, H, W, got {tuple(input.shape)}")
        fills = check_fills(0.0 if is_const else "normal", None, input.dtype)
        check_writable(input)
        x = input.as_subclass(Tensor) if spatial.get_tv_tensor_name(input) else input
        if x.dim() == 3:
            x = x[None]
        elif self.num_splits > 1:
            x = x[x.shape[0] // self.num_splits :]
        boxes = self._sample_boxes(x, counts)
        if self.mode == "rand":
            _fill_boxes_with_colors(
                x, boxes, x.new_empty((*boxes.shape[:2], x.shape[1], 1, 1)).normal_()
            )
        else:
            key = None if is_const else resolve_key(None, x.device)
            erase_boxes.apply(
                EraseBoxesArgs(x, BoxRegion(boxes, get_memory_order(x)), fills, key), inplace=True
            )
        return input

    def __repr__(self) -> str:
        counts = self.min_count, self.max_count
        return f"RandomErasing(probability={self.probability}, mode={self.mode!r}, counts={counts})"
