"""The BatchAugment module, which augments a batch in one pass."""

from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor

from .. import augment
from .._utils.checks import check_choice, to_python_value
from ..augment.masks import check_mask_fill
from ..ops.augment import MEMORY_FORMATS, BatchAugmentOptions, batch_augment
from ..ops.cutmix import MixedWithMask
from ..ops.erase import Fill
from ..ops.mixup import Mixed
from ..ops.sample_batch import BatchConfig


class BatchAugment(torch.nn.Module):
    """Augments images N, C, H, W with one read and one write. Every stage is optional; in order:

    1. a random crop of the same size, from the image with `padding` zeros around it
    2. a horizontal flip, with probability `flip`
    3. 0 to 3 `quarter_turns`, uniformly (square images only)
    4. `(x - mean) / std`, with uint8 first divided by 255
    5. Cutout of side `cutout` with `holes`, or else random erasing, with probability `erase_prob`
       (by default 1 for Cutout, 0 for erasing), filled with `fill` as in `rk.random_erase`
    6. with probability `mix_prob`, Mixup or CutMix, for the batch or `per_sample`. An alpha of 0
       disables its method; if both are enabled, CutMix is chosen with probability `switch_prob`.

    Returns `Mixed(x, perm, lam)` in `dtype` and `memory_format`. In eval mode it only normalizes
    and converts. It is equivalent to the `rk.augment.Compose` that `pipeline()` returns, and treats
    `mask` and `mask_fill` in the same way: without `mask_fill`, padding writes 0 to the mask and
    erasing leaves it unchanged.

    >>> augment = rk.nn.BatchAugment(0.5, 0.25, padding=4, flip=0.5, cutout=8, mixup_alpha=0.2)
    >>> x, perm, lam = augment(torch.zeros(16, 3, 32, 32, dtype=torch.uint8))
    >>> x.dtype, lam.shape
    (torch.float32, torch.Size([16]))
    """

    mask_fill: float | None = None  # the default for layers that 0.1.0 pickled

    def __init__(
        self,
        mean: float | Sequence[float] = 0.0,
        std: float | Sequence[float] = 1.0,
        *,
        padding: int = 0,
        flip: float = 0.0,
        quarter_turns: bool = False,
        cutout: int | Sequence[int] | None = None,
        holes: int = 1,
        erase_prob: float | None = None,
        erase_scale: tuple[float, float] = (0.02, 1 / 3),
        erase_ratio: tuple[float, float] = (0.3, 3.3),
        fill: Fill = 0.0,
        mixup_alpha: float = 0.0,
        cutmix_alpha: float = 0.0,
        mix_prob: float = 1.0,
        switch_prob: float = 0.5,
        per_sample: bool = False,
        dtype: torch.dtype = torch.float32,
        memory_format: torch.memory_format = torch.preserve_format,
        mask_fill: float | None = None,
    ) -> None:
        super().__init__()
        self.mean, self.std = mean, std
        self.padding, self.flip, self.quarter_turns = padding, flip, quarter_turns
        self.cutout, self.holes, self.fill = cutout, holes, fill
        self.erase_prob, self.erase_scale, self.erase_ratio = erase_prob, erase_scale, erase_ratio
        self.mixup_alpha, self.cutmix_alpha = mixup_alpha, cutmix_alpha
        self.mix_prob, self.switch_prob, self.per_sample = mix_prob, switch_prob, per_sample
        self.dtype, self.memory_format = dtype, memory_format
        self.mask_fill = check_mask_fill(mask_fill)
        # Tensors and arrays would prevent plan caching, and break a compiled graph.
        for name in BatchAugmentOptions._fields:
            setattr(self, name, to_python_value(name, getattr(self, name)))
        self._get_options().get_batch_config()
        self.mean, self.std, fills = self._get_options().get_channel_values(None)
        self.fill = fills or fill

    @property
    def memory_format(self) -> torch.memory_format:
        return MEMORY_FORMATS[self.format_index]

    @memory_format.setter
    def memory_format(self, value: torch.memory_format) -> None:
        check_choice("memory_format", value, MEMORY_FORMATS)
        self.format_index = MEMORY_FORMATS.index(value)

    def _get_options(self) -> BatchAugmentOptions:
        """Reads the attributes on every call, so that assignments to them take effect."""
        return BatchAugmentOptions(*[getattr(self, name) for name in BatchAugmentOptions._fields])

    def pipeline(self) -> augment.Compose:
        """Returns a `Compose` that gives the same results for a key, in the current mode."""
        config = self._get_options().get_batch_config() if self.training else BatchConfig()
        stages: list[object] = []
        if config.moving:
            stages += (
                augment.RandomCrop(None, self.padding),
                augment.RandomHorizontalFlip(self.flip),
            )
            stages += [augment.RandomQuarterTurns()] * bool(self.quarter_turns)
        stages += augment.ToDtype(self.dtype, scale=True), augment.Normalize(self.mean, self.std)
        if config.erasing:
            p = config.erasing.prob
            value = self._get_options().get_channel_values(None)[-1] or "random"
            stages.append(
                augment.Cutout(config.sides, config.holes, value, p)
                if config.sides
                else augment.RandomErasing(p, self.erase_scale, self.erase_ratio, value)
            )
        if config.mixing:
            mixing_options = self.mixup_alpha, self.cutmix_alpha, self.switch_prob
            stages.append(
                augment.MixUpOrCutMix(*mixing_options, p=self.mix_prob, per_sample=self.per_sample)
            )
        return augment.Compose(stages, mask_fill=self.mask_fill, memory_format=self.memory_format)

    @overload
    def forward(self, x: Tensor, *, mask: None = ..., key: Tensor | None = ...) -> Mixed: ...

    @overload
    def forward(self, x: Tensor, *, mask: Tensor, key: Tensor | None = ...) -> MixedWithMask: ...

    def forward(
        self, x: Tensor, *, mask: Tensor | None = None, key: Tensor | None = None
    ) -> Mixed | MixedWithMask:
        if mask is not None:
            return self.pipeline()(x, mask=mask, key=key)
        # Unlike Compose, the direct call supports torch.compile and torch.export.
        return batch_augment(x, self._get_options(), self.training, key)

    def extra_repr(self) -> str:
        config = self._get_options().get_batch_config()
        enabled_by_name = {
            "moving": config.moving,
            "cutout": config.sides,
            "erasing": config.erasing,
            "mixing": config.mixing,
        }
        return ", ".join(
            [
                f"mean={self.mean}, std={self.std}",
                *(name for name, is_enabled in enabled_by_name.items() if is_enabled),
            ]
        )
