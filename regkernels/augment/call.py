"""One call of a pipeline: validates its inputs, lowers the stages, and assembles the results."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch.keys import resolve_key
from .._utils.layout import get_memory_order
from .._utils.sized_cache import SizedCache
from .._utils.types import Key, KeyWords
from ..ops.samples import copy_to_device
from ..reference.transform_params import Floats, Size
from . import annotations, inputs, masks, paired, planning, tracking
from .execution import CallPlan, PipelineOutputs, execute
from .format_stages import RGB, SanitizeBoundingBoxes
from .geometry import Geometry, sample_geometry
from .inputs import Batch, ValidatedBatch
from .lowering import HostInputs, LoweredPipeline, lower_pipeline
from .planning import PipelinePlan
from .random_sizes import HostSampledStage, RandomIoUCrop
from .stage import Stage

_CPU = torch.device("cpu")

_uniform_size_cache: SizedCache[LoweredPipeline] = SizedCache(max_bytes=16 << 20)
# A CUDA graph reads a program's tables at every replay, so they must outlive the cache's entry.
_captured_pipelines: dict[int, LoweredPipeline] = {}


class Augmented(NamedTuple):
    """The result of a pipeline with boxes, keypoints or paired images. Absent targets are None.

    Images and masks are batches, or lists if their shapes can differ between samples.
    """

    x: Any
    perm: Tensor
    lam: Tensor
    mask: Any = None
    boxes: list[Tensor] | None = None
    keypoints: list[Tensor] | None = None
    paired_images: Any = None
    labels: list[Any] | None = None
    box_indices: list[Tensor] | None = None  # of each output box among its sample's input boxes


class CallOptions(NamedTuple):
    stages: tuple[Stage, ...]
    mask_fill: float | None
    paired_fill: float | None
    memory_format: torch.memory_format


class LazyKey:
    """Generates the key on first use, so that most invalid calls raise before the RNG advances."""

    __slots__ = ("_key", "_words", "is_given")

    def __init__(self, key: Tensor | None) -> None:
        self._key: Key | None = key
        self._words: KeyWords | None = None
        self.is_given = key is not None

    def get_key(self, device: torch.device) -> Key:
        self._key = resolve_key(self._key, device)
        return self._key

    def get_words(self, device: torch.device) -> KeyWords:
        """Returns the key of `device` as host integers. A key on a GPU is read back, once."""
        if self._words is None:
            key = self.get_key(device)
            seed, sequence = key.tolist() if isinstance(key, Tensor) else key[:2]
            self._words = KeyWords(seed, sequence, _CPU)
        return self._words


def _restore_parts(
    batch: ValidatedBatch, parts: list[Tensor], is_mask: bool = False, as_list: bool = False
) -> Any:
    """Views the outputs of `execute` with the input's dimensions and `tv_tensors` class."""
    leading_shape, views = batch.leading_shapes[0], []
    for part in parts:
        if is_mask and len(leading_shape) > 1:
            views.append(part.unflatten(1, leading_shape))
        elif len(leading_shape) > 1:
            views.append(part.unflatten(0, (len(part) // leading_shape[0], leading_shape[0])))
        else:
            views.append(part if leading_shape else part.squeeze(1))
    if len(views) == 1 and not as_list:
        return batch.restore_class(views[0])
    return [batch.restore_class(sample) for view in views for sample in view.unbind()]


class PipelineCall:
    """The constructor validates the inputs. `targets` has the keyword arguments that were given."""

    def __init__(
        self, options: CallOptions, images: Batch, targets: Mapping[str, Any], key: LazyKey
    ) -> None:
        self.options, self.targets, self.key = options, targets, key
        self.to_rgb = RGB in map(type, options.stages)
        self.images = inputs.validate_images(images, self.to_rgb)
        self.x = self.images.samples.first
        self.device, self.is_batch = self.x.device, isinstance(self.images.samples.items, Tensor)
        self.boxes = self.keypoints = None
        if "boxes" in targets:
            self.boxes = annotations.validate_boxes(targets["boxes"], self.images)
        if "keypoints" in targets:
            self.keypoints = annotations.validate_keypoints(targets["keypoints"], self.images)
        if "labels" in targets:
            annotations.check_labels(targets["labels"], self.boxes)

    def _plan_pipeline(self) -> PipelinePlan:
        memory_format = self.options.memory_format
        channels_last = memory_format == torch.channels_last or (
            memory_format == torch.preserve_format
            and self.is_batch
            and get_memory_order(self.x)[-1:] == (2,)
        )
        dtype, channel_count = self.x.dtype, self.x.shape[-3]
        return planning.plan_pipeline(self.options.stages, dtype, channel_count, channels_last)

    def _get_key_on(self, device: torch.device) -> Key:
        if device == self.device:
            return self.key.get_key(device)
        return self.key.get_words(self.device)._replace(device=device)

    def _sample_geometry(self, lowered: LoweredPipeline, device: torch.device) -> Geometry:
        is_random = len(lowered.slots) > 1
        key = self._get_key_on(device) if is_random else KeyWords(0, 0, device)
        return sample_geometry(lowered, key, self.images.sample_count)

    def _find_boxes(self, lowered: LoweredPipeline) -> list[list[Floats]]:
        assert self.boxes is not None
        boxes = self.boxes._replace(
            values=self.boxes.values.cpu(), samples=self.boxes.samples.cpu()
        )
        geometry = self._sample_geometry(lowered, _CPU)
        tracked = tracking.track_boxes(boxes, self.options.stages, lowered, geometry)
        return tracking.list_kept_boxes(boxes, tracked)

    def _lower_pipeline(self, plan: PipelinePlan) -> LoweredPipeline:
        sizes, device = self.images.sizes, self.device
        cache_key = plan, sizes[0], device
        lowered = _uniform_size_cache.get_value(cache_key) if len(sizes) == 1 else None
        if lowered is None and (len(sizes) > 1 or _has_stage(plan, HostSampledStage)):
            if self.boxes is None and _has_stage(plan, RandomIoUCrop):
                raise ValueError("RandomIoUCrop requires boxes, got None")
            get_key = functools.partial(self.key.get_words, device)
            host = HostInputs(self.images.sample_count, get_key, self._find_boxes)
            return lower_pipeline(
                plan, sizes, functools.partial(copy_to_device, device=device), host
            )
        if lowered is None:
            # The copies are synchronous, so that any stream can use the tables afterwards.
            with torch.inference_mode(False):
                lowered = lower_pipeline(plan, sizes, lambda table: table.to(device))
            byte_count = 2 * lowered.programs[0].options.nbytes  # the host keeps its tables
            _uniform_size_cache.add_value(cache_key, lowered, byte_count)
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            _captured_pipelines[id(lowered)] = lowered
        return lowered

    def _check_targets(self, plan: PipelinePlan, mask: ValidatedBatch | None) -> None:
        if self.targets and plan.untracked_stage:
            raise ValueError(
                f"{next(iter(self.targets))} is not supported with {plan.untracked_stage}, which"
                " blends images with different geometries"
            )
        if not (mixing := plan.batch_config.mixing):
            return
        for name in "boxes", "keypoints":
            if name in self.targets:
                raise ValueError(f"{name} is not supported with MixUp or CutMix")
        if mask and 0 < mixing.cutmix_prob < 1:
            raise ValueError(
                "mask is not supported with a random choice of MixUp or CutMix, because lam weights"
                " the mask's loss after MixUp but not after CutMix; use one of the two"
            )
        if mask and len(mask.leading_shapes) > 1:
            raise ValueError(
                "mask must have one instance count for MixUp or CutMix, got"
                f" {mask.leading_shapes[0][0]} and {mask.leading_shapes[1][0]}"
            )

    def _check_ragged_output(
        self, plan: PipelinePlan, lowered: LoweredPipeline, is_list: bool
    ) -> None:
        needs_batch = plan.batch_config.erasing or plan.batch_config.mixing
        accepts_list = is_list or self.boxes or self.keypoints or _has_stage(plan, HostSampledStage)
        if needs_batch or not accepts_list:
            sizes = sorted(lowered.list_output_sizes(self.images.sample_count))
            purpose = " to erase or mix" if needs_batch else ""
            raise ValueError(
                f"stages must transform all images to one size{purpose}, got {tuple(sizes[0])} and"
                f" {tuple(sizes[-1])}: add a crop, or a resize to a height and width"
            )

    def _plan_paired_images(self, plan: PipelinePlan) -> tuple[ValidatedBatch, paired.PairedPlan]:
        batch, scale = inputs.validate_paired_images(
            self.targets["paired_images"], self.images, self.to_rgb
        )
        y, fill = batch.samples.first, self.options.paired_fill
        if y.dtype == torch.float64:
            raise TypeError("paired_images must not be float64: convert it to float32")
        if fill is None and (y.dtype, y.shape[-3]) != (self.x.dtype, self.x.shape[-3]):
            fill = 0.0
        if fill is not None and not masks.is_representable(fill, y.dtype):
            raise ValueError(f"paired_fill must be representable in {y.dtype}, got {fill}")
        conversions = paired.plan_conversions(self.options.stages, plan, y.dtype, y.shape[-3])
        return batch, paired.PairedPlan(conversions, scale, fill)

    def _plan_call(self, returns_lists: bool) -> tuple[CallPlan, LoweredPipeline | None]:
        plan, stages, moves = self._plan_pipeline(), self.options.stages, None
        if self.is_batch and self.x.dtype != torch.uint16:
            moves = planning.match_moves(plan.pixel_stages, Size(*self.images.sizes[0]))
        if moves is None and self.x.dtype == torch.float64:
            raise TypeError(
                "images must be uint8, float16, bfloat16 or float32, got float64, which is"
                " supported only for a batch and the stages of rk.nn.BatchAugment"
            )
        if moves and not self.targets:
            return CallPlan(plan, self.images, moves), None
        mask = paired_images = mask_and_plan = None
        if "mask" in self.targets:
            mask = inputs.validate_masks(self.targets["mask"], self.images)
        if "paired_images" in self.targets:
            paired_images = self._plan_paired_images(plan)
        self._check_targets(plan, mask)
        lowered = self._lower_pipeline(plan)
        if lowered.is_ragged:
            self._check_ragged_output(plan, lowered, returns_lists)
        if paired_images:
            paired.check_scale(stages, lowered.programs, paired_images[1].scale)
        if mask:
            fill, dtype = self.options.mask_fill, mask.samples.base.dtype
            mask_and_plan = mask, masks.plan_mask(stages, lowered.filling_stages, fill, dtype)
        arguments = lowered.programs, lowered.is_ragged, mask_and_plan, paired_images
        return CallPlan(plan, self.images, moves, *arguments), lowered

    def _has_instances(self, mask: ValidatedBatch) -> bool:
        """Returns whether the output is a list even if this call's instance counts are equal."""
        if self.boxes is None or len(mask.leading_shapes[0]) != 1:
            return False
        is_filtered = any(isinstance(stage, SanitizeBoundingBoxes) for stage in self.options.stages)
        return is_filtered or isinstance(mask.samples.items, list)

    def _collect_outputs(self, call: CallPlan, outputs: PipelineOutputs) -> Augmented:
        mask = paired_images = None
        if call.mask:
            mask = _restore_parts(
                call.mask[0], outputs.masks, True, self._has_instances(call.mask[0])
            )
        if call.paired_images:
            paired_images = _restore_parts(call.paired_images[0], outputs.paired_images)
        x, params = _restore_parts(self.images, outputs.images), outputs.batch_params
        return Augmented(x, params.perm, params.lam, mask, paired_images=paired_images)

    def _add_annotations(self, result: Augmented, lowered: LoweredPipeline) -> Augmented:
        stages, sizes = self.options.stages, lowered.list_output_sizes(self.images.sample_count)
        get_geometry = functools.cache(functools.partial(self._sample_geometry, lowered))
        if self.keypoints:
            geometry = get_geometry(self.keypoints.values.device)
            points = tracking.track_keypoints(self.keypoints, stages, lowered, geometry, sizes)
            result = result._replace(keypoints=points)
        if self.boxes is None:
            return result
        geometry = get_geometry(self.boxes.values.device)
        tracked = tracking.track_boxes(self.boxes, stages, lowered, geometry)
        boxes, box_indices = tracking.split_boxes(self.boxes, tracked, sizes)
        labels = list(self.targets["labels"]) if "labels" in self.targets else None
        for sample, (indices, item) in enumerate(zip(box_indices, self.boxes.items, strict=True)):
            if len(indices) == len(item):
                continue
            if labels:
                labels[sample] = annotations.select_rows(labels[sample], indices)
            for values in result.mask, result.keypoints:
                if isinstance(values, list) and values[sample].shape[:-2] == item.shape[:1]:
                    values[sample] = annotations.select_rows(values[sample], indices)
        return result._replace(boxes=boxes, labels=labels, box_indices=box_indices)

    def run_stages(self, returns_lists: bool = False) -> Augmented:
        """With `returns_lists`, the caller accepts outputs of different sizes from any pipeline."""
        call, lowered = self._plan_call(returns_lists)
        plan = call.pipeline
        is_random = plan.pixel_stages or plan.batch_config.erasing or plan.batch_config.mixing
        needs_key = is_random or self.key.is_given
        key = self.key.get_key(self.device) if needs_key else KeyWords(0, 0, self.device)
        result = self._collect_outputs(call, execute(call, key))
        if lowered and (self.boxes or self.keypoints):
            return self._add_annotations(result, lowered)
        return result


def _has_stage(plan: PipelinePlan, stage_class: type[Stage]) -> bool:
    return any(isinstance(bound.stage, stage_class) for bound in plan.pixel_stages)
