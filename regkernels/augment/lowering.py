"""Lowers a pipeline plan, for specific image sizes, to the tables that the kernels read.

While all samples have one size, they share each slot's options, and the kernels choose among those.
Otherwise the host makes the same choice, and the slot has one option for each sample.
"""

import array
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _image_lists
from .._utils.sized_cache import SizedCache
from .._utils.types import KeyWords
from ..ops.transform_params import Program
from ..reference import stream
from ..reference.transform_params import CONFIG_SIZE, VALUE_GROUPS, Floats, Size, Slot
from .chunks import SlotSizes, get_max_size, split_samples
from .passes import find_pass_starts
from .planning import BoundStage, PipelinePlan
from .random_sizes import HOST_VALUE_COUNT, HostSampledStage, RandomIoUCrop
from .stage import PixelStage, StepKind
from .templates import SlotSpec, StageTemplate, get_template

MAX_SLOTS = 1024

_SLOT_SHIFT, _VALUES_OFFSET = 44, 1 << 40  # partition the positions of the random stream
_HOST_VALUES_OFFSET = _VALUES_OFFSET + (VALUE_GROUPS - 1) * stream.GROUP_SIZE
_OUTPUT_SIZE_FIELDS = slice(CONFIG_SIZE + 2, CONFIG_SIZE + 4)  # in a packed Option
_OFFSET_STEPS = Slot(
    0, 0, 0, stream.GROUP_SIZE, stream.GROUP_SIZE, stream.GROUP_SIZE * VALUE_GROUPS
)


class HostInputs(NamedTuple):
    """What the host may need of one call. Each function is called only if a stage requires it."""

    sample_count: int
    get_key: Callable[[], KeyWords]
    find_boxes: "Callable[[LoweredPipeline], list[list[Floats]]]"  # after the stages lowered so far


class LoweredSlot(NamedTuple):
    spec: SlotSpec
    row: Slot  # that of the first sample
    option_stride: int  # from one sample's option to the next sample's; 0 if they share options
    output_sizes: SlotSizes


class _SharedOptions(NamedTuple):
    specs: tuple[SlotSpec, ...]
    options: Tensor
    output_sizes: list[Size]  # one per slot


_shared_options_cache: SizedCache[_SharedOptions] = SizedCache(max_bytes=8 << 20)


def _to_tensor(sizes: Sequence[tuple[int, int]]) -> Tensor:
    sides = array.array("d", itertools.chain.from_iterable(sizes))
    return torch.frombuffer(sides, dtype=torch.float64).view(-1, 2)


def _get_shared_options(template: StageTemplate, size: Size) -> _SharedOptions:
    if shared := _shared_options_cache.get_value((template, size)):
        return shared
    inputs = _to_tensor([size])
    specs, options = template.get_specs(inputs), template.compute_all_options(inputs)
    first_rows = list(itertools.accumulate([0, *(spec.option_count for spec in specs)]))[:-1]
    sizes = [Size(*map(int, options[row, _OUTPUT_SIZE_FIELDS].tolist())) for row in first_rows]
    shared = _SharedOptions(specs, options, sizes)
    _shared_options_cache.add_value((template, size), shared, options.nbytes)
    return shared


def _merge_equal_sizes(sizes: Tensor) -> SlotSizes:
    return Size(*map(int, sizes[0].tolist())) if torch.equal(sizes[1:], sizes[:-1]) else sizes


def _get_slot_offset(index: int) -> int:
    return stream.TRANSFORM_PARAMS + (index << _SLOT_SHIFT)


class LoweredPipeline:
    """The slots and options of a pipeline, on the host. `lower_pipeline` adds the `programs`."""

    def __init__(self, plan: PipelinePlan, sizes: Sequence[tuple[int, int]]) -> None:
        self.slots: list[LoweredSlot] = []
        self.stage_ends: list[int] = []  # the slot count at the start, and after each pixel stage
        self.sizes: SlotSizes = _to_tensor(sizes) if len(sizes) > 1 else Size(*sizes[0])
        self.programs: tuple[Program, ...] = ()  # one per chunk of consecutive samples
        self._plan, self._row_count, self._option_count = plan, len(sizes), 0
        self._option_tables: list[Tensor] = []
        self._used_move_names = {""}

    @property
    def is_ragged(self) -> bool:
        """Whether the samples have different sizes after the last stage."""
        return isinstance(self.sizes, Tensor)

    @property
    def filling_stages(self) -> tuple[tuple[int, PixelStage], ...]:
        """(slot index, stage) for each slot that can write a fill."""
        stages = enumerate(slot.spec.filling_stage for slot in self.slots)
        return tuple((index, stage) for index, stage in stages if stage)

    def list_output_sizes(self, sample_count: int) -> list[Size]:
        if isinstance(self.sizes, Tensor):
            return list(map(Size._make, self.sizes.long().tolist()))
        return [self.sizes] * sample_count

    def _assign_offsets(self, specs: Sequence[SlotSpec]) -> list[tuple[int, int, int]]:
        """Returns the placement, choice and values offsets for the next slots."""
        offsets = []
        for index, spec in enumerate(specs, start=len(self.slots)):
            placement_offset = slot_offset = _get_slot_offset(index)
            choice_offset = _get_slot_offset(index - spec.choice_distance)
            if spec.move_name not in self._used_move_names:
                self._used_move_names.add(spec.move_name)
                placement_offset = choice_offset = stream.SHIFT_AND_FLIP
            offsets.append((placement_offset, choice_offset, slot_offset + _VALUES_OFFSET))
        return offsets

    def _add_shared_slots(self, template: StageTemplate, size: Size) -> None:
        specs, options, sizes = _get_shared_options(template, size)
        for spec, offsets, size in zip(specs, self._assign_offsets(specs), sizes, strict=True):
            row = Slot(self._option_count, spec.option_count, False, *offsets)
            self.slots.append(LoweredSlot(spec, row, 0, size))
            self.sizes, self._option_count = size, self._option_count + spec.option_count
        self._option_tables.append(options)

    def _add_per_sample_slots(
        self, template: StageTemplate, inputs: Tensor, host: HostInputs | None
    ) -> None:
        if not (specs := template.get_specs(inputs)):
            return
        offsets, key = self._assign_offsets(specs), None
        if any(spec.option_count > 1 for spec in specs):
            assert host is not None
            key = host.get_key()
        options = template.compute_chosen_options(inputs, [row[1] for row in offsets], key)
        sizes: list[Any] = list(options[..., _OUTPUT_SIZE_FIELDS].unbind(1))
        sizes[-1] = _merge_equal_sizes(sizes[-1])
        for index, spec in enumerate(specs):
            row = Slot(self._option_count + index, 1, False, *offsets[index])
            self.slots.append(LoweredSlot(spec, row, len(specs), sizes[index]))
        self.sizes, self._row_count = sizes[-1], len(inputs)
        self._option_count += len(inputs) * len(specs)
        self._option_tables.append(options.flatten(0, 1))

    def _sample_host_inputs(self, stage: HostSampledStage, host: HostInputs) -> Tensor:
        """Returns float64[N, 2 + HOST_VALUE_COUNT]: the arguments of `stage.lower_sample`."""
        sizes = self.sizes if isinstance(self.sizes, Tensor) else _to_tensor([self.sizes])
        sizes = sizes.expand(host.sample_count, 2)
        values = sizes.new_empty((host.sample_count, HOST_VALUE_COUNT))
        offset = _get_slot_offset(len(self.slots)) + _HOST_VALUES_OFFSET
        _image_lists.generate_uniforms(values, host.get_key(), offset, VALUE_GROUPS)
        if isinstance(stage, RandomIoUCrop):
            rows = zip(sizes.long().tolist(), host.find_boxes(self), values.tolist(), strict=True)
            crops = [
                stage.sample_crop(Size(*size), boxes, uniforms) for size, boxes, uniforms in rows
            ]
            values = values.new_tensor(crops)
        return torch.cat([sizes, values], dim=1)

    def add_stage(self, bound: BoundStage | None, host: HostInputs | None) -> None:
        template = get_template(bound, self._plan.channel_count)
        if bound and isinstance(bound.stage, HostSampledStage) and host and host.sample_count:
            self._add_per_sample_slots(template, self._sample_host_inputs(bound.stage, host), host)
        elif isinstance(self.sizes, Tensor):
            self._add_per_sample_slots(template, self.sizes, host)
        elif not (bound and isinstance(bound.stage, HostSampledStage)):
            self._add_shared_slots(template, self.sizes)
        self.stage_ends.append(len(self.slots))

    def _build_slot_table(self, starts: Sequence[bool]) -> Tensor:
        """Returns int64[N or 1, slots, fields], with the stream offsets of the first sample."""
        fields, stride_fields = array.array("q"), [0] * (len(Slot._fields) - 1)
        for (_, row, _, _), starts_pass in zip(self.slots, starts, strict=True):
            fields.extend((row.first_option, row.option_count, starts_pass, *row[3:]))
        for slot in self.slots:
            fields.extend((slot.option_stride, *stride_fields))
        first_row, strides = torch.frombuffer(fields, dtype=torch.int64).view(2, -1)
        samples = torch.arange(self._row_count, device="cpu")
        table = torch.addcmul(first_row, samples[:, None], strides)
        return table.view(self._row_count, len(self.slots), -1)

    def build_programs(
        self, to_device: Callable[[Tensor], Tensor], *, for_points: bool = False
    ) -> tuple[Program, ...]:
        """With `for_points`, every slot is a pass, so that the sampled parameters have each slot's
        own matrix. Such programs sample the same values, and must not be rendered."""
        kinds = [slot.spec.kind for slot in self.slots]
        starts = (
            [index > 0 for index in range(len(kinds))] if for_points else find_pass_starts(kinds)
        )
        sizes = [slot.output_sizes for slot in self.slots]
        pass_sizes = list(itertools.compress(sizes, [*starts[1:], True]))
        elastic_slot = kinds.index(StepKind.ELASTIC) if StepKind.ELASTIC in kinds else 0
        field_sizes = sizes[elastic_slot] if elastic_slot else Size(0, 0)
        if for_points:
            pass_sizes = [Size(1, 1)] * len(kinds)
        exact_sizes = None if for_points else self.sizes
        chunks = split_samples([*pass_sizes[:-1], field_sizes], exact_sizes, self._row_count)
        options, table = to_device(torch.cat(self._option_tables)), self._build_slot_table(starts)
        if len(chunks) > 1:
            # The kernels count samples from the start of a chunk.
            first_samples = table.new_tensor([chunk.start for chunk in chunks for _ in chunk])
            table += first_samples[:, None, None] * table.new_tensor(_OFFSET_STEPS)
        table = to_device(table)
        return tuple(
            Program(
                options=options,
                slots=table[chunk.start : chunk.stop] if len(chunks) > 1 else table,
                pass_sizes=tuple(get_max_size(sizes, chunk) for sizes in pass_sizes),
                elastic_slot=elastic_slot,
                field_size=get_max_size(field_sizes, chunk),
                first_sample=chunk.start,
                mixes_chains=self._plan.mixes_chains,
            )
            for chunk in chunks
        )


def lower_pipeline(
    plan: PipelinePlan,
    sizes: Sequence[tuple[int, int]],
    to_device: Callable[[Tensor], Tensor],
    host: HostInputs | None = None,
) -> LoweredPipeline:
    """`sizes` has one size per sample, or a single size for all samples."""
    lowered = LoweredPipeline(plan, sizes)
    for bound in (None, *plan.pixel_stages):
        lowered.add_stage(bound, host)
    if (slot_count := len(lowered.slots)) > MAX_SLOTS:
        raise ValueError(f"stages must lower to at most {MAX_SLOTS} steps, got {slot_count}")
    lowered.programs = lowered.build_programs(to_device)
    return lowered
