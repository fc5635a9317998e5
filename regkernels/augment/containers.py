"""Container stages, which apply other stages at random."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .._utils.checks import check_fraction, check_nonnegative
from ..reference.transform_params import Op, Size
from .colors import Grayscale
from .conversion import convert_stages
from .postprocessing import CutMix, ErasingStage, MixingStage, MixUp, MixUpOrCutMix
from .stage import PixelFormat, PixelStage, Stage, Step, StepKind, make_option, make_step


def _make_guard(size: Size, probability: float, skip_count: int) -> Step:
    """Creates a step that skips the next `skip_count` steps with probability 1 - `probability`."""
    return make_step(
        StepKind.GUARD,
        make_option(Op.IDENTITY, size, probability=probability, skip_count=skip_count),
    )


class _ContainerStage(PixelStage):
    transforms: Sequence[object]

    def _get_children(self) -> tuple[Stage, ...]:
        return convert_stages(self.transforms, "transforms")

    def get_leaves(self) -> Iterable[Stage]:
        return [leaf for stage in self._get_children() for leaf in stage.get_leaves()]

    def simplify(self) -> Stage:
        for stage in self._get_children():
            if stage == Grayscale(1):
                raise ValueError(f"{self.name} must not contain Grayscale(1): use RandomGrayscale")
            if not isinstance(stage, PixelStage):
                raise ValueError(
                    f"{self.name} must not contain {stage.name}. It accepts geometric and color"
                    " stages; RandomApply also accepts a single erasing or mixing stage, and"
                    " RandomChoice accepts [MixUp, CutMix]"
                )
        return self

    def get_output_format(self, pixel_format: PixelFormat) -> PixelFormat:
        for stage in self._get_children():
            if stage.get_output_format(pixel_format) != pixel_format:
                raise ValueError(
                    f"{self.name} must not contain {stage.name}, which changes the channel count"
                )
        return pixel_format

    def _lower_branch(
        self, stages: Iterable[Stage], size: Size, pixel_format: PixelFormat
    ) -> list[Step]:
        steps: list[Step] = []
        for stage in stages:
            assert isinstance(stage, PixelStage)
            steps += stage.lower(size, pixel_format)
            if any(step.output_size != size for step in steps):
                raise ValueError(
                    f"{self.name} must not contain {stage.name}, which changes the size"
                )
        return steps


@dataclass(frozen=True)
class RandomApply(_ContainerStage):
    """Applies all of `transforms` with probability `p`."""

    transforms: Sequence[object]
    p: float = 0.5

    def _validate_fields(self) -> None:
        self._set_fields(transforms=self._get_children(), p=check_fraction("p", self.p))

    def simplify(self) -> Stage:
        match self._get_children():
            case [ErasingStage() | MixingStage() as child]:
                return dataclasses.replace(child, p=child.p * self.p)  # type: ignore[call-arg]
        return super().simplify()

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        steps = self._lower_branch(self._get_children(), size, pixel_format)
        return _make_guard(size, self.p, len(steps)), *steps


@dataclass(frozen=True)
class RandomChoice(_ContainerStage):
    """Applies one of `transforms`, with probabilities proportional to `p` (equal by default)."""

    transforms: Sequence[object]
    p: Sequence[float] | None = None

    def _validate_fields(self) -> None:
        self._get_children()
        # A nested Compose converts to several stages and a no-op to none, but each is one branch.
        branches = [convert_stages([transform]) for transform in self.transforms]
        children = tuple(
            branch[0] if len(branch) == 1 else RandomApply(branch, 1.0) for branch in branches
        )
        raw_weights = [1.0] * len(children) if self.p is None else self.p
        weights = tuple(check_nonnegative("p", weight) for weight in raw_weights)
        if len(weights) != len(children) or not sum(weights):
            raise ValueError(f"p must be {len(children)} weights that are not all 0, got {self.p}")
        self._set_fields(transforms=children, p=weights)

    def simplify(self) -> Stage:
        weights = self.p or ()
        match self._get_children():
            case [MixUp() as mixup, CutMix() as cutmix]:
                mixup_weight, cutmix_weight = weights
            case [CutMix() as cutmix, MixUp() as mixup]:
                cutmix_weight, mixup_weight = weights
            case _:
                return super().simplify()
        if mixup.per_sample != cutmix.per_sample:
            raise ValueError(
                f"per_sample must be equal for MixUp and CutMix in RandomChoice, got"
                f" {mixup.per_sample} and {cutmix.per_sample}"
            )
        mixing_weight = mixup_weight * mixup.p + cutmix_weight * cutmix.p
        switch_prob = cutmix_weight * cutmix.p / (mixing_weight or 1)
        probability = mixing_weight / sum(weights)
        return MixUpOrCutMix(
            mixup.alpha,
            cutmix.alpha,
            switch_prob,
            p=probability,
            per_sample=mixup.per_sample,
            num_classes=mixup.num_classes or cutmix.num_classes,
        )

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        """Builds an if/elif chain: each branch has a guard, and ends by skipping the later ones."""
        steps: tuple[Step, ...] = ()
        remaining_weight = 0.0
        for stage, weight in reversed(list(zip(self._get_children(), self.p or (), strict=True))):
            branch = [
                *self._lower_branch([stage], size, pixel_format),
                _make_guard(size, 0.0, len(steps)),
            ]
            remaining_weight += weight
            steps = (
                _make_guard(size, weight / (remaining_weight or 1), len(branch)),
                *branch,
                *steps,
            )
        return steps
