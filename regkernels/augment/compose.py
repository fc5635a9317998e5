"""`Compose`, which runs an entire input pipeline on a batch in one call."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

from .._utils.checks import check_choice
from ..ops.augment import MEMORY_FORMATS
from ..ops.cutmix import MixedWithMask
from ..ops.mixup import Mixed
from . import masks, planning, structures
from .call import Augmented, CallOptions, LazyKey, PipelineCall
from .conversion import convert_pipeline
from .inputs import Batch
from .unfused import apply_unfused, format_pipeline


class Compose:
    """Runs `stages`, from `rk.augment`, torchvision or timm, on a batch in one call.

    Call it with images N, C, H, W or videos N, T, C, H, W, or with a list of samples of any sizes:
    tensors, PIL images, or NumPy arrays H, W or H, W, C. Each sample gets its own random
    parameters, which the frames of a video share. It returns `Mixed(x, perm, lam)`, `MixedWithMask`
    if `mask` is the only target, and otherwise `Augmented`, which has a field for each target.

    - `mask`, H, W or K, H, W per sample, gets the geometry by nearest neighbor, and CutMix's box. K
      may differ between samples. `mask_fill` marks where the image is padded or erased. Without it,
      as in torchvision, padding writes the stage's `fill` and erasing leaves the mask unchanged. A
      `tv_tensors.Mask` entry in one stage's `fill` dictionary applies to all stages' padding.
    - `boxes` and `keypoints` have one `tv_tensors.BoundingBoxes` or `KeyPoints` per sample, or a
      tensor K, 4 in XYXY format or K, ..., 2. Keypoints are never clamped. `labels` has one tensor
      per sample, or a tuple or dictionary of tensors, which `SanitizeBoundingBoxes` filters.
    - `paired_images` have the images' sizes times one integer. They get the same geometry,
      interpolated, the same mixing, and `ToDtype` if they are integers; no color stage, `Normalize`
      or erasing. Padding writes `paired_fill`: by default the stage's `fill` if they have the
      images' dtype and channels, and otherwise 0.

    In torchvision's convention, `pipeline(images, targets)` or a call with dictionaries of
    `tv_tensors`, for one sample or many, returns the same structure.

    The result is in `memory_format`; by default a batch keeps its format and a list is contiguous.
    If the output sizes differ, `x` is a list; that requires boxes, keypoints, a stage with a random
    size, or torchvision's convention. There is no eval mode: build a second pipeline for that.

    >>> from regkernels import augment as A
    >>> stages = [A.RandomResizedCrop(32), A.RandomHorizontalFlip(), A.RandAugment()]
    >>> pipeline = A.Compose([*stages, A.ToDtype(torch.float32, True), A.Normalize(0.5, 0.25)])
    >>> images = [torch.zeros(3, 50, 40, dtype=torch.uint8), torch.zeros(3, 9, 70).byte()]
    >>> pipeline(images).x.shape
    torch.Size([2, 3, 32, 32])
    >>> boxes = [torch.tensor([[0.0, 5.0, 10.0, 20.0]]), torch.zeros(0, 4)]
    >>> A.Compose([A.RandomHorizontalFlip(1)])(images, boxes=boxes).boxes[0].tolist()
    [[30.0, 5.0, 40.0, 20.0]]
    """

    __slots__ = ("_format_index", "_stages", "_unfused", "mask_fill", "paired_fill")

    def __init__(
        self,
        stages: Sequence[object],
        *,
        mask_fill: float | None = None,
        paired_fill: float | None = None,
        memory_format: torch.memory_format = torch.preserve_format,
    ) -> None:
        self.mask_fill, self.memory_format = masks.check_mask_fill(mask_fill), memory_format
        self.paired_fill = masks.check_mask_fill(paired_fill, "paired_fill")
        self.stages = stages

    @property
    def stages(self) -> Sequence[object]:
        """A tuple of the leading transforms that are not fused, and then `rk.augment` stages."""
        return (*self._unfused, *self._stages)

    @stages.setter
    def stages(self, value: Sequence[object]) -> None:
        unfused, stages, labels = convert_pipeline(value)
        planning.check_stage_order(stages, labels)
        masks.get_explicit_fill(stages, masks.check_mask_fill(self.mask_fill))
        self._unfused, self._stages = unfused, stages

    @property
    def memory_format(self) -> torch.memory_format:
        return MEMORY_FORMATS[self._format_index]

    @memory_format.setter
    def memory_format(self, value: torch.memory_format) -> None:
        check_choice("memory_format", value, MEMORY_FORMATS)
        self._format_index = MEMORY_FORMATS.index(value)

    def __repr__(self) -> str:
        return format_pipeline(self._unfused, self._stages)

    @overload
    def __call__(self, images: Batch, *, mask: None = ..., key: Tensor | None = ...) -> Mixed: ...

    @overload
    def __call__(
        self, images: Batch, *, mask: Tensor | Sequence[Any], key: Tensor | None = ...
    ) -> MixedWithMask: ...

    @overload
    def __call__(self, images: Batch, *inputs: Any, **targets: Any) -> Any: ...

    def __call__(
        self,
        images: Batch,
        *inputs: Any,
        mask: Batch | None = None,
        boxes: Sequence[Tensor] | None = None,
        keypoints: Sequence[Tensor] | None = None,
        paired_images: Batch | None = None,
        labels: Sequence[Any] | None = None,
        key: Tensor | None = None,
    ) -> Any:
        arguments = {
            "mask": mask,
            "boxes": boxes,
            "keypoints": keypoints,
            "paired_images": paired_images,
            "labels": labels,
        }
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._run_eagerly)(images, inputs, arguments, key)
        return self._run_eagerly(images, inputs, arguments, key)

    def _create_call(self, images: Batch, targets: dict[str, Any], key: LazyKey) -> PipelineCall:
        if self._unfused:
            images, targets = apply_unfused(self._unfused, images, targets)
        mask_fill = masks.check_mask_fill(self.mask_fill)
        paired_fill = masks.check_mask_fill(self.paired_fill, "paired_fill")
        options = CallOptions(self._stages, mask_fill, paired_fill, self.memory_format)
        return PipelineCall(options, images, targets, key)

    def _transform_structure(self, inputs: Sequence[Any], key: LazyKey) -> Any:
        results: list[Augmented] = []

        def run_stages(images: Batch, targets: dict[str, Any]) -> Augmented:
            if results and self._unfused:
                raise ValueError(
                    "a sample must have at most one image, mask and set of keypoints if the"
                    " pipeline starts with transforms that are not fused"
                )
            results.append(self._create_call(images, targets, key).run_stages(returns_lists=True))
            return results[-1]

        return structures.transform_structure(run_stages, self._stages, inputs)

    def _run_eagerly(
        self, images: Batch, inputs: Sequence[Any], arguments: dict[str, Any], key: Tensor | None
    ) -> Any:
        targets = {name: value for name, value in arguments.items() if value is not None}
        if inputs or structures.is_structure(images):
            if targets:
                raise TypeError(
                    f"{next(iter(targets))}= requires a batch or a list of images as the only"
                    f" positional argument, got {[type(x).__name__ for x in (images, *inputs)]}"
                )
            return self._transform_structure((images, *inputs), LazyKey(key))
        result = self._create_call(images, targets, LazyKey(key)).run_stages()
        if not targets:
            return Mixed(*result[:3])
        return MixedWithMask(*result[:4]) if targets.keys() == {"mask"} else result
