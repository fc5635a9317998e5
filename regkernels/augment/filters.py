"""Gaussian blur and Gaussian noise, which accept any number of channels."""

from collections.abc import Sequence
from dataclasses import dataclass

from .._utils.checks import check_finite, check_interval, check_nonnegative, check_positive
from ..reference.transform_params import SEED_BITS, Op, Option, Size
from .arguments import parse_size
from .colors import ColorStage
from .stage import PixelFormat, PixelStage, Range, Step, StepKind, make_option, make_step


def make_blur_options(
    size: Size, sigma: float | Range, radii: tuple[int, int]
) -> tuple[Option, Option]:
    """Returns the options of two consecutive slots. `radii` is (y, x)."""
    if radii[0] >= size.height or radii[1] >= size.width:
        raise ValueError(
            f"GaussianBlur's kernel_size must be less than twice the image's sides, {tuple(size)},"
            f" got a height and width of {tuple(2 * radius + 1 for radius in radii)}"
        )
    return make_option(Op.BLUR, size, sigma, radii[0], 0), make_option(
        Op.BLUR, size, 0, radii[1], 1
    )


@dataclass(frozen=True)
class GaussianBlur(PixelStage):
    """Blurs with a Gaussian whose `sigma` is one number, or uniform in a range for each sample.

    `kernel_size` is one odd integer, or (width, height). The borders are reflected.
    """

    kernel_size: int | Sequence[int]
    sigma: float | Sequence[float] = (0.1, 2.0)

    def _validate_fields(self) -> None:
        sides = tuple(parse_size("kernel_size", self.kernel_size))
        if not all(side % 2 for side in sides):
            raise ValueError(f"kernel_size must be odd, got {self.kernel_size}")
        self._set_fields(kernel_size=sides, sigma=self._get_sigma_range())

    def _get_sigma_range(self) -> Range:
        sigmas = self.sigma if isinstance(self.sigma, tuple) else (self.sigma,)
        return check_interval("sigma", sigmas * 2 if len(sigmas) == 1 else sigmas, check_positive)

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        width, height = parse_size("kernel_size", self.kernel_size)
        options = make_blur_options(size, self._get_sigma_range(), (height // 2, width // 2))
        return tuple(make_step(StepKind.EXCLUSIVE, option) for option in options)


@dataclass(frozen=True)
class GaussianNoise(ColorStage):
    """Adds independent normal noise to every value. `mean` and `sigma` are fractions of white.

    With `clip`, the result is clamped to the range from black to white. An integer output is always
    clamped, and as in torchvision its noise is truncated toward zero.
    """

    requires_gray_or_rgb = False
    mean: float = 0.0
    sigma: float = 0.1
    clip: bool = True

    def _validate_fields(self) -> None:
        mean, sigma = check_finite("mean", self.mean), check_nonnegative("sigma", self.sigma)
        self._set_fields(mean=mean, sigma=sigma, clip=bool(self.clip))

    def _build_steps(self, size: Size, pixel_format: PixelFormat) -> tuple[Step, ...]:
        max_value, is_integer = pixel_format.max_value, not pixel_format.dtype.is_floating_point
        # The kernels store a gray image in three equal channels if another stage has three.
        flags = self.clip or is_integer, is_integer, pixel_format.channel_count == 1
        key_ranges = [(0.0, 2.0**SEED_BITS)] * 3
        values = self.mean * max_value, self.sigma * max_value, *map(float, flags)
        return (make_step(StepKind.POINTWISE, make_option(Op.NOISE, size, *values, *key_ranges)),)
