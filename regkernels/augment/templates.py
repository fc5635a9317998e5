"""Computes a stage's options for any image sizes, from symbolic traces of its `lower` method.

Running `lower` in Python takes from 10 microseconds to many milliseconds per size. A few traces
cover all sizes, and a native loop evaluates them.
"""

import array
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _image_lists
from .._utils.types import KeyWords
from ..reference.transform_params import OPTION_SIZE, Op, Size, is_geometric
from .arguments import MAX_SIDE
from .planning import BoundStage
from .random_sizes import HostSampledStage
from .stage import PixelStage, Step, StepKind, make_option, make_step
from .symbolic import Symbol, Tracer

MAX_FRAME_ELEMENTS = 2**28
_MAX_TEMPLATES = 128
_MAX_TRACES = 64  # per template
_UNUSED_KEY = KeyWords(0, 0, torch.device("cpu"))


class SlotSpec(NamedTuple):
    """The properties of a `Step` that do not depend on the input size."""

    kind: StepKind
    option_count: int
    choice_distance: int
    move_name: str
    filling_stage: PixelStage | None
    geometric_ops: frozenset[Op]


class StageTrace(NamedTuple):
    instructions: Tensor  # float64[count, 3]: an `Opcode` and its two operands
    constants: Tensor  # float64[options, OPTION_SIZE]
    sources: Tensor  # int32, same shape: the instruction that computes a field, or -1 if constant


def _check_size(name: str, size: Size, channel_count: int) -> None:
    height, width = size
    is_valid = 1 <= height <= MAX_SIDE and 1 <= width <= MAX_SIDE
    if not is_valid or channel_count * height * width > MAX_FRAME_ELEMENTS:
        raise ValueError(
            f"{name} must have sides from 1 to {MAX_SIDE} and at most {MAX_FRAME_ELEMENTS}"
            f" elements, got {(channel_count, *size)}"
        )


def _get_slot_spec(step: Step) -> SlotSpec:
    ops = frozenset(filter(is_geometric, {option.config.op for option in step.options}))
    return SlotSpec(
        step.kind, len(step.options), step.choice_distance, step.move_name, step.filling_stage, ops
    )


def _pack_trace(tracer: Tracer, steps: Sequence[Step]) -> StageTrace:
    fields: list[Any] = []
    for step in steps:
        for (op, size, filter, border, fill), p, skip_count, output_size, low, high in step.options:
            fields += op, *size, filter, border, *fill, p, skip_count, *output_size, *low, *high
    constants = array.array("d", [0 if type(field) is Symbol else field for field in fields])
    sources = array.array("i", [field.index if type(field) is Symbol else -1 for field in fields])
    return StageTrace(
        torch.tensor(list(tracer.instructions), dtype=torch.float64, device="cpu"),
        torch.frombuffer(constants or array.array("d", [0]), dtype=torch.float64),
        torch.frombuffer(sources or array.array("i", [0]), dtype=torch.int32),
    )


class StageTemplate:
    """The traces of one stage. An input is (height, width), and a `HostSampledStage`'s values."""

    def __init__(self, bound: BoundStage | None, channel_count: int) -> None:
        """None gives the no-op that starts a program, so that its first pass reads the input."""
        self._bound, self._channel_count = bound, channel_count
        self._traces: tuple[StageTrace, ...] = ()  # replaced as a whole, so threads need no lock
        self._specs: tuple[SlotSpec, ...] | None = None

    def _lower_stage(self, size: Size, values: Sequence[float]) -> tuple[Step, ...]:
        if self._bound is None:
            _check_size("an image", size, self._channel_count)
            return (make_step(StepKind.GUARD, make_option(Op.IDENTITY, size)),)
        stage, pixel_format = self._bound
        if isinstance(stage, HostSampledStage):
            steps = stage.lower_sample(size, pixel_format, values)
        else:
            steps = stage.lower(size, pixel_format)
        if steps:
            _check_size(f"the output of {stage.name}", steps[-1].output_size, self._channel_count)
        return steps

    def _add_trace(self, example: Tensor) -> StageTrace:
        tracer, (height, width, *values) = Tracer(), example.tolist()
        symbols: list[Any] = [
            tracer.add_input(*item) for item in enumerate([int(height), int(width), *values])
        ]
        steps = self._lower_stage(Size(*symbols[:2]), symbols[2:])
        specs, trace = tuple(map(_get_slot_spec, steps)), _pack_trace(tracer, steps)
        counts = [[spec.option_count for spec in other] for other in (specs, self._specs or specs)]
        assert counts[0] == counts[1], "the numbers of options must not depend on the size"
        self._specs, self._traces = self._specs or specs, (*self._traces[1 - _MAX_TRACES :], trace)
        return trace

    def get_specs(self, inputs: Tensor) -> tuple[SlotSpec, ...]:
        """Returns one spec per slot. `inputs` provides the example if there is no trace yet."""
        if self._specs is None:
            self._add_trace(inputs[0])
        return self._specs or ()

    def _evaluate_traces(self, inputs: Tensor, selections: Tensor, key: KeyWords) -> Tensor:
        out = inputs.new_empty((len(inputs), len(selections), OPTION_SIZE))
        remaining, traces = list(range(len(inputs))), iter(self._traces)
        while remaining:
            trace = next(traces, None) or self._add_trace(inputs[remaining[0]])
            remaining = _image_lists.evaluate_options(
                out, remaining, inputs, selections, key, *trace
            )
        return out

    def compute_all_options(self, inputs: Tensor) -> Tensor:
        """Returns float64[options, OPTION_SIZE], slot after slot, for a single row of `inputs`."""
        option_count = sum(spec.option_count for spec in self.get_specs(inputs))
        selections = inputs.new_ones((option_count, 3), dtype=torch.int64)
        selections[:, 0] = torch.arange(option_count, device="cpu")
        return self._evaluate_traces(inputs, selections, _UNUSED_KEY)[0]

    def compute_chosen_options(
        self, inputs: Tensor, choice_offsets: Sequence[int], key: KeyWords | None
    ) -> Tensor:
        """Returns float64[N, slots, OPTION_SIZE]: the option that the kernels would choose in each
        slot. `key` may be None if every slot has one option."""
        selections, first_option = array.array("q"), 0
        for spec, offset in zip(self.get_specs(inputs), choice_offsets, strict=True):
            selections.extend((first_option, spec.option_count, offset))
            first_option += spec.option_count
        table = torch.frombuffer(selections, dtype=torch.int64).view(-1, 3)
        return self._evaluate_traces(inputs, table, key or _UNUSED_KEY)


get_template = functools.lru_cache(maxsize=_MAX_TEMPLATES)(StageTemplate)
