"""Groups the steps of a pipeline into passes over the image."""

from collections.abc import Iterable

from .stage import StepKind

_COLOR_KINDS = {StepKind.POINTWISE, StepKind.REDUCTION, StepKind.EXCLUSIVE}
_RESIZE_KINDS = {StepKind.RESIZE, StepKind.CUBIC_RESIZE}
# A step starts a new pass if the current pass contains one of these kinds. A pass applies geometry
# before color, so a permutation is the only geometry that can follow a color step in it.
_CONFLICTING_KINDS = {
    StepKind.PERMUTATION: {StepKind.EXCLUSIVE},
    StepKind.WARP: _COLOR_KINDS,
    StepKind.ELASTIC: _COLOR_KINDS,
    StepKind.RESIZE: _COLOR_KINDS | _RESIZE_KINDS,
    StepKind.CUBIC_RESIZE: _COLOR_KINDS | _RESIZE_KINDS | {StepKind.WARP, StepKind.ELASTIC},
    StepKind.REDUCTION: set(StepKind),
    StepKind.EXCLUSIVE: set(StepKind),
}


def find_pass_starts(kinds: Iterable[StepKind]) -> list[bool]:
    kinds_in_pass: set[StepKind] = set()
    starts = []
    for kind in kinds:
        starts.append(not kinds_in_pass.isdisjoint(_CONFLICTING_KINDS.get(kind, ())))
        kinds_in_pass = {kind} if starts[-1] else kinds_in_pass | {kind}
    return starts
