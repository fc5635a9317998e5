"""AugMix, which blends an image with several augmented versions of it."""

import functools
import itertools
from dataclasses import dataclass

import torch

from .._utils.checks import check_integer, check_positive
from .._utils.plan_cache import MAX_PLANS
from ..reference.transform_params import Op, Size
from .arguments import Fill, Interpolation
from .policies import BLEND_OPS, MAX_OPS, OPERATIONS, MaxMagnitudes, PolicyStage
from .stage import PixelFormat, Step, StepKind, make_option, make_step

_MAX_SEVERITY = 10
_QUANTILE_COUNT = 256


@functools.lru_cache(maxsize=MAX_PLANS)
def _compute_beta_quantiles(a: float, b: float) -> tuple[float, ...]:
    """Returns the _QUANTILE_COUNT + 1 bounds of equiprobable intervals of Beta(a, b).

    It integrates over the logit, whose density is bounded for any `a` and `b`, on a grid that is
    finest at the mode.
    """
    grid = torch.linspace(-16, 16, 2**14 + 1, dtype=torch.float64, device="cpu")
    logits = grid.new_tensor(a / b).log() + grid.sinh() * min((1 / a + 1 / b) ** 0.5, 1)
    log_sigmoid = torch.nn.functional.logsigmoid
    log_masses = a * log_sigmoid(logits) + b * log_sigmoid(-logits) + grid.cosh().log()
    levels = grid.new_tensor(range(1, _QUANTILE_COUNT)) / _QUANTILE_COUNT
    indices = torch.searchsorted(log_masses.softmax(dim=0).cumsum(dim=0), levels)
    return 0.0, *logits[indices].sigmoid().tolist(), 1.0


def _make_blend_step(op: Op, size: Size, a: float, b: float) -> Step:
    """The weight follows Beta(a, b), with a CDF that is linear between the quantiles."""
    intervals = itertools.pairwise(_compute_beta_quantiles(a, b)) if b else [(1.0, 1.0)]
    return make_step(StepKind.POINTWISE, *(make_option(op, size, bounds) for bounds in intervals))


def _build_chain(step: Step, depth: int) -> list[Step]:
    if depth > 0:
        return [step] * depth
    second = (option._replace(probability=2 / 3, skip_count=1) for option in step.options)
    third = (option._replace(probability=1 / 2) for option in step.options)
    return [step, make_step(step.kind, *second), make_step(step.kind, *third)]


def build_mixture_steps(
    step: Step, size: Size, width: int, depth: int, alpha: float
) -> tuple[Step, ...]:
    """Mixes `width` chains that repeat `step`. Blending chain i into the mean of the earlier ones,
    with an independent weight from Beta(alpha, i * alpha), gives Dirichlet weights."""
    chain = _build_chain(step, depth)
    steps = [make_step(StepKind.POINTWISE, make_option(Op.SAVE_IMAGE, size))]
    for index in range(width):
        steps += [*chain, _make_blend_step(Op.END_CHAIN, size, alpha, index * alpha)]
    return *steps, _make_blend_step(Op.BLEND_CHAINS, size, alpha, alpha)


@dataclass(frozen=True)
class AugMix(PolicyStage):
    """Blends the image with `mixture_width` chains of random operations (Hendrycks et al. 2020).

    A chain has `chain_depth` operations, or one to three if that is not positive. The chains have
    Dirichlet(`alpha`) weights, and the image has a Beta(`alpha`, `alpha`) weight against their
    mean. Without `all_ops`, brightness, color, contrast and sharpness are excluded. The result has
    no single geometry, so masks and other targets are not supported.
    """

    max_magnitudes = MaxMagnitudes(0.3, None, 30, 0.9, 4, side_fraction=1 / 3, max_bits=4)
    mixes_chains = True
    severity: int = 3
    mixture_width: int = 3
    chain_depth: int = -1
    alpha: float = 1.0
    all_ops: bool = True
    interpolation: Interpolation = "bilinear"
    fill: Fill = None

    def _validate_fields(self) -> None:
        super()._validate_fields()
        check_integer("severity", self.severity, 1, _MAX_SEVERITY)
        check_integer("mixture_width", self.mixture_width, 1, MAX_OPS)
        check_integer("chain_depth", self.chain_depth, None, MAX_OPS)
        self._set_fields(alpha=check_positive("alpha", self.alpha), all_ops=bool(self.all_ops))

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        excluded = ("Identity", *(() if self.all_ops else BLEND_OPS))
        names = [name for name in OPERATIONS if name not in excluded]
        levels = [index / (_MAX_SEVERITY - 1) for index in range(self.severity)]
        step = self._build_choice_step(levels, size, pixel_format, names)
        return build_mixture_steps(step, size, self.mixture_width, self.chain_depth, self.alpha)
