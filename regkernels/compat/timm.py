"""timm's Mixup and CutMix."""

import functools
import sys
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.utils.data import default_collate

from .._dispatch.keys import resolve_key
from .._dispatch.value_checks import MixingOverrides
from .._utils.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_choice,
    check_fraction,
    check_integer,
    check_interval,
    check_shape_and_device,
    check_tensor,
    to_python_value,
)
from .._utils.types import Key
from ..ops.cross_entropy import mix_targets
from ..ops.mixup import SampleMixupArgs, sample_mixup
from ..ops.sample_batch import (
    BatchConfig,
    MixingConfig,
    make_mixing_config,
    sample_batch_parameters,
)
from .mixing import MixParams, get_sampling_shape, mix_images, uses_cutmix


def _find_cutmix_samples(
    key: Key, shape: Sequence[int], mixing: MixingConfig, per_sample: bool
) -> Tensor:
    """Returns bool[N]. A CutMix box can be empty, so this uses the blend weights at lam = 0."""
    is_mixed, is_mixup = (
        sample_batch_parameters(
            key, shape, BatchConfig(config, per_sample), MixingOverrides(lam=0.0)
        ).weights
        == 0
        for config in (mixing._replace(cutmix_prob=0.0), mixing)
    )
    return is_mixed & ~is_mixup


def _sample_minmax_boxes(
    fractions: Sequence[float], extents: Sequence[int], count: int, device: torch.device
) -> Tensor:
    """Samples boxes inside the image, with each side a uniform fraction of its axis."""
    ranges = []
    for extent in extents:
        min_side, max_side = (int(extent * fraction) for fraction in fractions)
        side = torch.randint(min_side, max(max_side, min_side + 1), (count,), device=device)
        low = torch.randint(2**62, (count,), device=device) % (extent - side + 1)
        ranges.append(torch.stack([low, low + side], dim=1))
    return torch.stack(ranges, dim=2)[:, None]


class TimmMixup:
    """`timm.data.Mixup`: `(x, target) -> (x, soft targets)`. Sample i's partner is N - 1 - i.

    >>> mix = rk.compat.TimmMixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=10)
    >>> mix(torch.ones(3, 3, 8, 8), torch.tensor([1, 2, 3]))[1].shape
    torch.Size([3, 10])
    """

    modes: ClassVar[tuple[str, ...]] = ("batch", "pair", "elem")
    cutmix_minmax: Sequence[float] | None = None
    correct_lam, multi_label = True, False

    def __init__(
        self,
        mixup_alpha: float = 1.0,
        cutmix_alpha: float = 0.0,
        cutmix_minmax: Sequence[float] | None = None,
        prob: float = 1.0,
        switch_prob: float = 0.5,
        mode: str = "batch",
        correct_lam: bool = True,
        label_smoothing: float = 0.1,
        num_classes: int = 1000,
        multi_label: bool = False,
    ) -> None:
        self.mixup_alpha = mixup_alpha
        self.cutmix_minmax = to_python_value("cutmix_minmax", cutmix_minmax)
        self.cutmix_alpha = cutmix_alpha if cutmix_minmax is None else 1.0
        self.mix_prob, self.switch_prob, self.mode = prob, switch_prob, mode
        self.correct_lam, self.multi_label = correct_lam, multi_label
        self.label_smoothing = check_fraction("label_smoothing", label_smoothing)
        self.num_classes = check_integer("num_classes", num_classes, 1)
        self.mixup_enabled = True  # timm's training script clears this for the last epochs
        self._get_mixing_config()

    def _get_mixing_config(self) -> MixingConfig:
        check_choice("mode", self.mode, self.modes)
        if self.cutmix_minmax is not None:
            check_interval("cutmix_minmax", self.cutmix_minmax, check_fraction)
        mixing = make_mixing_config(
            self.mixup_alpha, self.cutmix_alpha, self.mix_prob, self.switch_prob
        )
        if mixing is None:
            raise ValueError("mixup_alpha or cutmix_alpha must be positive, got 0 for both")
        return mixing

    def _sample_params(
        self, shape: Sequence[int], mixing: MixingConfig, device: torch.device
    ) -> MixParams:
        key, per_sample = resolve_key(None, device), self.mode != "batch"
        params = sample_batch_parameters(key, shape, BatchConfig(mixing, per_sample))
        lam, boxes = params.lam, params.mix_boxes
        if uses_cutmix(mixing) and (self.cutmix_minmax is not None or not self.correct_lam):
            is_cutmix = _find_cutmix_samples(key, shape, mixing, per_sample)
            if self.cutmix_minmax is None:
                args = SampleMixupArgs(
                    key, shape[0], mixing.cutmix_alpha, per_sample, MixingOverrides()
                )
                cutmix_lam = sample_mixup(args).lam
            else:
                count = shape[0] if per_sample else 1
                boxes = _sample_minmax_boxes(self.cutmix_minmax, shape[2:], count, device)
                boxes = boxes * is_cutmix.view(-1, 1, 1, 1)
                areas = boxes.diff(dim=2).prod(dim=3).view(-1)
                cutmix_lam = 1 - areas.float() / max(shape[2] * shape[3], 1)
            lam = torch.where(is_cutmix, cutmix_lam, lam)
        return MixParams(lam, params.weights, boxes)

    def _validate_target(self, target: Tensor, x: Tensor) -> Tensor:
        dtypes, sample_count = (*INDEX_DTYPES, *FLOAT_DTYPES, torch.bool), x.shape[0]
        check_tensor("target", target, dtypes)
        if self.multi_label or (target.dim() == 2 and target.shape[1] > 1):
            check_shape_and_device(
                "target", target, (sample_count, self.num_classes), x.device, dtypes
            )
            return target
        labels = target.long().flatten()
        check_shape_and_device("target", labels, (sample_count,), x.device, dtypes)
        return labels

    def __call__(self, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        mixing = self._get_mixing_config()
        shape, labels = get_sampling_shape(x, mixing), self._validate_target(target, x)
        indices = torch.arange(x.shape[0], device=x.device)
        if not self.mixup_enabled:
            return x, self._mix_targets(labels, indices, 1.0)
        perm, params = indices.flip(0), self._sample_params(shape, mixing, x.device)
        if self.mode == "pair":
            pair_indices = torch.minimum(indices, perm)
            params = MixParams(*(column[pair_indices] for column in params))
        return mix_images(x, perm, mixing, params), self._mix_targets(labels, perm, params.lam)

    def _mix_targets(self, labels: Tensor, perm: Tensor, lam: float | Tensor) -> Tensor:
        smoothing = self.label_smoothing
        if not self.multi_label:
            return mix_targets(labels, perm, lam, self.num_classes, smoothing)
        return mix_targets(labels, perm, lam, self.num_classes) * (1 - smoothing) + smoothing / 2


@functools.cache
def _make_timm_subclass(base_class: type, timm_class: type) -> type:
    return type(
        base_class.__name__,
        (base_class, timm_class),
        {"__module__": base_class.__module__, "_base_class": base_class},
    )


class FastCollateMixup(TimmMixup):
    """`timm.data.FastCollateMixup`: a loader's `collate_fn` for (uint8 image, label) samples.

    The mode "half" returns the first half of the batch, mixed with the second. Assignments to
    `mixup_enabled` also affect running workers, through shared memory.

    >>> collate = rk.compat.FastCollateMixup(mode="half", num_classes=10)
    >>> collate([(torch.ones(3, 8, 8).byte(), label) for label in range(4)])[0].shape
    torch.Size([2, 3, 8, 8])
    """

    modes = (*TimmMixup.modes, "half")

    def __new__(cls, *args: object, **kwargs: object) -> "FastCollateMixup":
        # timm's PrefetchLoader forwards `mixup_enabled` only to instances of timm's class.
        timm_class = getattr(sys.modules.get("timm.data.mixup"), "FastCollateMixup", object)
        base_class: type = cls
        return object.__new__(
            cls if issubclass(cls, timm_class) else _make_timm_subclass(base_class, timm_class)
        )

    def __reduce__(self) -> tuple[object, ...]:
        base_class = vars(type(self)).get("_base_class", type(self))
        return FastCollateMixup.__new__, (base_class,), vars(self)

    @property
    def mixup_enabled(self) -> bool:
        return bool(self._enabled)

    @mixup_enabled.setter
    def mixup_enabled(self, value: bool) -> None:
        if "_enabled" not in vars(self):
            self._enabled = torch.ones((), dtype=torch.bool, device="cpu").share_memory_()
        self._enabled.fill_(bool(value))

    def __call__(  # type: ignore[override]
        self, batch: Sequence[Sequence[object]], _: object = None
    ) -> tuple[Tensor, Tensor]:
        if len(batch) == 0:
            raise ValueError("batch must contain at least one sample, got 0")
        images = torch.stack([torch.as_tensor(sample[0]) for sample in batch])
        x, target = super().__call__(images, default_collate([sample[1] for sample in batch]))
        x = x if x.dtype == torch.uint8 else x.round().byte()
        output_count = (len(batch) + 1) // 2 if self.mode == "half" else len(batch)
        return x[:output_count], target[:output_count]
