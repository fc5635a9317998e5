"""The base classes of pipeline stages, and the steps that a stage is lowered to."""

import dataclasses
import enum
from collections.abc import Iterable, Sequence
from typing import ClassVar, NamedTuple

import torch

from .._utils.checks import to_python_value
from ..reference import transform_params
from ..reference.transform_params import Border, Filter, Floats, Op, OpConfig, Option, Size

Range = tuple[float, float]


class PixelFormat(NamedTuple):
    """The meaning of pixel values at one position of a pipeline.

    The kernels compute in the input's units and apply `ToDtype` and `Normalize` last. The value
    that a stage logically receives is `value / divisors + shifts`.
    """

    max_value: int  # of the pipeline's input: 255 for uint8, 65535 for uint16, otherwise 1
    dtype: torch.dtype
    divisors: Floats  # one per channel
    shifts: Floats

    @property
    def channel_count(self) -> int:
        return len(self.divisors)

    def to_input_units(self, values: Sequence[float]) -> Floats:
        """Converts one value, or one per channel, to one value per channel in the input's units."""
        per_channel = tuple(values) * (self.channel_count // len(values))
        rows = zip(per_channel, self.shifts, self.divisors, strict=True)
        return tuple((value - shift) * divisor for value, shift, divisor in rows)


class Fills(NamedTuple):
    """The entries of a torchvision fill dictionary, which is keyed by `tv_tensors` type."""

    image: Floats
    mask: float | None
    others: Floats = (0.0,)


class StepKind(enum.Enum):
    """Determines whether a step can be fused into the preceding pass."""

    GUARD = enum.auto()  # skips the following steps with some probability
    PERMUTATION = enum.auto()  # only reorders pixels
    RESIZE = enum.auto()
    CUBIC_RESIZE = enum.auto()
    WARP = enum.auto()  # includes crops, which may pad
    ELASTIC = enum.auto()
    POINTWISE = enum.auto()
    REDUCTION = enum.auto()  # requires a statistic of its entire input
    EXCLUSIVE = enum.auto()  # reads neighboring pixels, or has options of several kinds


class Step(NamedTuple):
    """One slot of a program, for one input size."""

    kind: StepKind
    options: tuple[Option, ...]
    output_size: Size
    choice_distance: int = 0  # uses the same option index as the slot this many positions earlier
    move_name: str = ""  # the first step with each name uses BatchAugment's random numbers
    filling_stage: "PixelStage | None" = None  # the stage whose fill this step can write


def make_step(
    kind: StepKind, *options: Option, choice_distance: int = 0, move_name: str = ""
) -> Step:
    """Creates a step in which each sample selects one of `options` uniformly."""
    return Step(kind, options, options[0].output_size, choice_distance, move_name)


def make_option(
    op: Op,
    size: Size,
    *values: float | Range,
    output_size: Size | None = None,
    probability: float = 1.0,
    skip_count: int = 0,
    filter: Filter = Filter.NONE,
    border: Border = Border.EDGE,
    fill: Floats = (0.0,) * transform_params.FILL_COUNT,
) -> Option:
    """Each of `values`, which `Op` documents, is a constant or a range to sample uniformly."""
    ranges = [value if isinstance(value, tuple) else (value, value) for value in values]
    ranges += [(0.0, 0.0)] * (transform_params.VALUE_COUNT - len(ranges))
    low, high = zip(*ranges, strict=True)
    config = OpConfig(op, size, filter, border, fill)
    return Option(config, probability, skip_count, output_size or size, low, high)


@dataclasses.dataclass(frozen=True)
class Stage:
    """An immutable, hashable pipeline stage. `dataclasses.replace` creates a modified copy."""

    classes_by_name: ClassVar[dict[str, type["Stage"]]] = {}
    mixes_chains: ClassVar[bool] = False  # whether its steps include Op.SAVE_IMAGE

    def __init_subclass__(cls) -> None:
        Stage.classes_by_name.setdefault(cls.__name__, cls)

    def __post_init__(self) -> None:
        # Plans are cached by stage, so no field may keep a mutable list, array or tensor.
        for name, value in vars(self).items():
            if not isinstance(value, Fills):
                object.__setattr__(self, name, to_python_value(name, value))
        self._validate_fields()

    @classmethod
    def from_torchvision(cls, transform: object, **overrides: object) -> "Stage":
        names = [field.name for field in dataclasses.fields(cls) if hasattr(transform, field.name)]
        return cls(**{name: getattr(transform, name) for name in names} | overrides)

    @property
    def name(self) -> str:
        return type(self).__name__

    def simplify(self) -> "Stage":
        """Returns an equivalent stage that the kernels support, or raises ValueError."""
        return self

    def get_leaves(self) -> Iterable["Stage"]:
        """Returns this stage or, for a container, the stages nested in it."""
        return (self,)

    def get_output_format(self, pixel_format: PixelFormat) -> PixelFormat:
        """Returns the pixel format after this stage. Raises if `pixel_format` is unsupported."""
        return pixel_format

    def _validate_fields(self) -> None:
        """Checks the constructor's arguments and stores their canonical forms."""

    def _set_fields(self, **values: object) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)


class PixelStage(Stage):
    """A geometric or color stage, which is lowered to steps."""

    def get_fill(self) -> Floats | Fills | None:
        """Returns the fill for pixels outside the input, or None if the stage never fills."""
        return None

    def lower(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        steps = self._build_steps(size, pixel_format)
        if self.get_fill() is None:
            return steps
        return tuple(step._replace(filling_stage=self) for step in steps)

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        """The number and kinds of the steps must not depend on `size`."""
        raise NotImplementedError
