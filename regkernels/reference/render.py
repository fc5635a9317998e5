"""Applies one sample's transform parameters. Values stay in the input's units."""

import math
from collections.abc import Sequence
from typing import Final, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import stream
from .transform_params import (
    BLUR_SIGMAS,
    FILL_COUNT,
    NOISE_PLANES,
    SEED_BITS,
    SIDE_BITS,
    Border,
    Filter,
    Floats,
    Instruction,
    Op,
    PassParams,
    Size,
    TransformParams,
    get_max_value,
    is_geometric,
    unpack_instruction,
    unpack_pass_params,
)

# Added to a coordinate before it is rounded down, so that rounding errors cannot decide a tie.
TIE_BREAK: Final = 2.0**-10


class SampleParams(NamedTuple):
    instructions: list[Instruction]
    passes: list[PassParams]
    field: Tensor

    def get_instructions(self, pass_params: PassParams) -> list[Instruction]:
        return self.instructions[pass_params.first_slot : pass_params.end_slot]


def unpack_sample(params: TransformParams, sample: int) -> SampleParams:
    return SampleParams(
        list(map(unpack_instruction, params.instructions[sample].tolist())),
        list(map(unpack_pass_params, params.passes[sample].tolist())),
        params.fields[sample],
    )


class Points(NamedTuple):
    x: Tensor
    y: Tensor

    def transform(self, m: Floats) -> "Points":
        return Points(m[0] * self.x + m[1] * self.y + m[2], m[3] * self.x + m[4] * self.y + m[5])


class WarpedPoints(NamedTuple):
    points: Points  # coordinates in the resampled image
    coverage: Tensor  # the weight of the image; the remainder is fill
    fill_sum: Tensor  # [FILL_COUNT, H, W]: the weighted sum of the fills


def _get_pixel_centers(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device, dtype=torch.float32) + 0.5


def _make_grid(size: Size, device: torch.device) -> Points:
    y, x = torch.meshgrid(*(_get_pixel_centers(side, device) for side in size), indexing="ij")
    return Points(x, y)


def _clamp_nan_to_low(values: Tensor, low: float, high: float) -> Tensor:
    return values.nan_to_num(low).clamp(low, high)


def _to_nearest_index(coordinates: Tensor, low: int, high: int) -> Tensor:
    return _clamp_nan_to_low(coordinates + TIE_BREAK, low, high - 1).long()


def _resample_dim(image: Tensor, dim: int, centers: Tensor, step: float, filter: Filter) -> Tensor:
    """Omits the taps outside the image, and renormalizes the other weights to a sum of 1."""
    size = image.shape[dim]
    if filter <= Filter.NEAREST:
        return image.index_select(dim, _to_nearest_index(centers, 0, size))
    radius = max(abs(step), 1) if filter >= Filter.TENT else 1
    distance = (_get_pixel_centers(size, image.device) - centers[:, None]).abs() / radius
    weights = (1 - distance).clamp(min=0)
    if filter == Filter.CUBIC:  # Keys's kernel, with a = -1/2
        outer_lobe = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
        weights = torch.where(
            distance < 1,
            (1.5 * distance - 2.5) * distance * distance + 1,
            outer_lobe * (distance < 2),
        )
    weights = weights / weights.sum(dim=1, keepdim=True)
    # A dense matrix product would spread a NaN over the whole axis through its zero weights.
    taps = weights.abs().topk(int(weights.count_nonzero(dim=1).max()), dim=1).indices
    tap_weights = weights.gather(1, taps)
    products = image.movedim(dim, -1)[..., taps] * tap_weights
    return torch.where(tap_weights != 0, products, 0).sum(dim=-1).movedim(-1, dim)


def _resample(image: Tensor, pass_params: PassParams) -> Tensor:
    (a, b, x, c, d, y), (top, left, bottom, right) = pass_params.matrix, pass_params.window
    image, is_transposed = image[..., top:bottom, left:right], a == 0
    row_count, column_count = (
        reversed(pass_params.resampled_size) if is_transposed else pass_params.resampled_size
    )
    for dim, count, origin, step in (
        (-2, row_count, y - top, c + d),
        (-1, column_count, x - left, a + b),
    ):
        centers = origin + step * _get_pixel_centers(count, image.device)
        image = _resample_dim(image, dim, centers, step, pass_params.filter)
    return image.mT if is_transposed else image


def _interpolate(image: Tensor, points: Points, is_bilinear: bool) -> Tensor:
    height, width = image.shape[-2:]
    if not is_bilinear:
        return image[
            ..., _to_nearest_index(points.y, 0, height), _to_nearest_index(points.x, 0, width)
        ]
    x = _clamp_nan_to_low(points.x - 0.5, 0, width - 1)
    y = _clamp_nan_to_low(points.y - 0.5, 0, height - 1)
    upper, lower = (
        image[..., row, x.long()].lerp(image[..., row, x.ceil().long()], x.frac())
        for row in (y.long(), y.ceil().long())
    )
    return upper.lerp(lower, y.frac())


def _get_cubic_taps(coordinates: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
    """Returns (index, weight) of four taps of Keys's kernel with a = -1, as in Pillow's warps."""
    position = _clamp_nan_to_low(coordinates - 0.5, 0, size - 1)
    t, u = position.frac(), 1 - position.frac()
    weights = -t * u * u, (t - 2) * t * t + 1, (u - 2) * u * u + 1, -u * t * t
    return [((position.long() + i).clamp(0, size - 1), w) for i, w in enumerate(weights, -1)]


def _interpolate_cubic(image: Tensor, points: Points) -> Tensor:
    rows, columns = map(_get_cubic_taps, (points.y, points.x), image.shape[-2:])
    products = [
        image[..., row, column] * (row_weight * column_weight)
        for row, row_weight in rows
        for column, column_weight in columns
    ]
    return torch.stack(products).sum(dim=0)


def _compute_coverage(coordinates: Tensor, size: int, is_bilinear: bool) -> Tensor:
    if is_bilinear:
        return _clamp_nan_to_low(torch.minimum(coordinates, size - coordinates) + 0.5, 0, 1)
    return ((coordinates + TIE_BREAK >= 0) & (coordinates + TIE_BREAK < size)).float()


def _apply_inverse_warps(
    points: Points, params: SampleParams, pass_params: PassParams, is_bilinear: bool
) -> WarpedPoints:
    """Maps output `points` to the resampled image, through the pass's warps in reverse order."""
    coverage, fill_sum = torch.ones_like(points.x), points.x.new_zeros(FILL_COUNT, 1, 1)
    for (op, (height, width), _, border, fill), m in reversed(params.get_instructions(pass_params)):
        if not is_geometric(op):
            continue
        x, y = points.transform(m)
        if op == Op.ELASTIC:
            shift_x, shift_y = _interpolate(
                params.field[:, :height, :width], points, is_bilinear=True
            )
            x, y = x + shift_x, y + shift_y
        elif op == Op.PERSPECTIVE:
            divisor = m[6] * points.x + m[7] * points.y + m[8]
            x, y = x / divisor, y / divisor
        if border == Border.FILL:
            step_coverage = _compute_coverage(x, width, is_bilinear)
            step_coverage *= _compute_coverage(y, height, is_bilinear)
            weight, fills = coverage * (1 - step_coverage), x.new_tensor(fill)[:, None, None]
            fill_sum = fill_sum + torch.where(weight > 0, weight * fills, 0)  # a fill may be NaN
            coverage = coverage * step_coverage
        elif border != Border.EDGE:
            inset = float(border == Border.REFLECT)
            x = x.maximum(inset - x).minimum(2 * width - inset - x)
            y = y.maximum(inset - y).minimum(2 * height - inset - y)
        points = Points(
            _clamp_nan_to_low(x, 0.5, width - 0.5), _clamp_nan_to_low(y, 0.5, height - 0.5)
        )
    return WarpedPoints(
        Points(points.x * pass_params.scale_x, points.y * pass_params.scale_y), coverage, fill_sum
    )


def _to_grayscale(image: Tensor) -> Tensor:
    red, green, blue = image.expand(-1, 3, -1, -1).split(1, dim=1)
    return 0.2989 * red + 0.587 * green + 0.114 * blue


def _adjust_hue(image: Tensor, hue_shift: float) -> Tensor:
    red, green, blue = image.split(1, dim=1)
    min_channel, max_channel = image.aminmax(dim=1, keepdim=True)
    chroma = torch.where(max_channel > min_channel, max_channel - min_channel, 1)
    hue = torch.where(max_channel == green, 2 + (blue - red) / chroma, 4 + (red - green) / chroma)
    hue = torch.where(max_channel == red, (green - blue) / chroma, hue)
    phase = (hue + 6 * hue_shift + image.new_tensor([5, 3, 1])[:, None, None]) % 6
    return max_channel - (max_channel - min_channel) * torch.minimum(phase, 4 - phase).clamp(0, 1)


def _equalize(levels: Tensor) -> Tensor:
    """As in Pillow, the highest nonempty bin is excluded from the pixel count."""
    flattened = levels.flatten(2)
    counts = flattened.new_zeros(*flattened.shape[:2], 256).scatter_add_(
        2, flattened, torch.ones_like(flattened)
    )
    cumulative = counts.cumsum(dim=2) - counts
    step = cumulative.gather(2, flattened.amax(dim=2, keepdim=True)) // 255
    equalized = ((cumulative.gather(2, flattened) + step // 2) // step.clamp(min=1)).clamp(max=255)
    return torch.where(step > 0, equalized, flattened).view_as(levels)


def _blur_interior(image: Tensor) -> Tensor:
    blurred = image.clone()
    if min(image.shape[-2:]) > 2:
        inner = blurred[..., 1:-1, 1:-1]
        inner.copy_((9 * F.avg_pool2d(image, 3, stride=1) + 4 * inner) / 13)
    return blurred


def _blur(image: Tensor, sigma: float, radius: float, axis: float) -> Tensor:
    radius, dim = int(min(radius, math.ceil(BLUR_SIGMAS * sigma))), int(axis) - 2
    offsets, last_index = (
        torch.arange(-radius, radius + 1, device=image.device),
        image.size(dim) - 1,
    )
    weights = (-0.5 * (offsets / sigma) ** 2).softmax(dim=0)
    indices = (torch.arange(last_index + 1, device=image.device)[:, None] + offsets).abs()
    taps = image.movedim(dim, -1)[..., indices.minimum(2 * last_index - indices)]
    return (taps * weights).sum(dim=-1).movedim(-1, dim)


def _add_noise(image: Tensor, values: Sequence[float], max_value: float) -> Tensor:
    mean, sigma, clamps, truncates, shares_channels, seed_low, seed_high, sequence = values[:8]
    seed = int(seed_low) + (int(seed_high) << SEED_BITS)
    key = torch.tensor([seed, int(sequence)], device=image.device)
    frame_count, channel_count, height, width = image.shape
    planes = [
        frame * NOISE_PLANES + (0 if shares_channels else channel)
        for frame in range(frame_count)
        for channel in range(channel_count)
    ]
    # Each group of eight positions gives four normals.
    normals = [stream.generate_normals(key, height * width, 2 * p << 2 * SIDE_BITS) for p in planes]
    noise = torch.stack(normals).view(image.shape) * sigma + mean
    image = image + (noise.clamp(-max_value, max_value).trunc() if truncates else noise)
    return image.clamp(0, max_value) if clamps else image


def _apply_color_op(image: Tensor, op: Op, values: Sequence[float], max_value: float) -> Tensor:
    amount = values[0]

    def blend_with(base: Tensor | float) -> Tensor:
        return (image * amount + base * (1 - amount)).clamp(0, max_value)

    match op:
        case Op.BRIGHTNESS:
            return blend_with(0.0)
        case Op.SATURATION:
            return blend_with(_to_grayscale(image))
        case Op.CONTRAST:
            luma = image[:, :1] if values[1] else _to_grayscale(image)
            return blend_with(luma.mean(dim=(2, 3), keepdim=True))
        case Op.GRAYSCALE:
            return _to_grayscale(image).expand_as(image)
        case Op.SHARPNESS:
            return blend_with(_blur_interior(image))
        case Op.HUE:
            return _adjust_hue(image, amount)
        case Op.SOLARIZE:
            return torch.where(image >= amount, max_value - image, image)
        case Op.SOLARIZE_ADD:
            return torch.where(image < amount, (image + values[1]).clamp(max=max_value), image)
        case Op.PERMUTE_CHANNELS:
            return image[:, [int(channel) for channel in values[:3]]]
        case Op.NOISE:
            return _add_noise(image, values, max_value)
        case Op.POSTERIZE | Op.EQUALIZE:
            scale, shift, size, last_bin = values[:4]
            levels = _clamp_nan_to_low(image * scale + shift, 0, last_bin).long()
            quantized = (levels if op == Op.POSTERIZE else _equalize(levels)).float() * size
            return torch.where(image.isnan(), image, quantized)
        case Op.AUTOCONTRAST:
            low, high = image.amin(dim=(2, 3), keepdim=True), image.amax(dim=(2, 3), keepdim=True)
            stretched = ((image - low) * (max_value / (high - low))).clamp(0, max_value)
            return torch.where(high - low <= amount, image, stretched)
    return image


def render(frames: Tensor, params: SampleParams) -> Tensor:
    """Renders one sample's `frames` T, C, H, W in float32."""
    image, max_value = frames.float(), get_max_value(frames.dtype)
    saved, chain_mean, sigma = image, image, 0.0
    for pass_params in params.passes:
        image, warped = _resample(image, pass_params), None
        if pass_params.warp_filter != Filter.NONE:
            is_bilinear = pass_params.warp_filter == Filter.LINEAR
            warped = _apply_inverse_warps(
                _make_grid(pass_params.output_size, image.device), params, pass_params, is_bilinear
            )
            if pass_params.warp_filter == Filter.CUBIC:
                image = _interpolate_cubic(image, warped.points)
            else:
                image = _interpolate(image, warped.points, is_bilinear)
        if max_value > 1 and Filter.CUBIC in (pass_params.filter, pass_params.warp_filter):
            image = image.clamp(0, max_value)
        if warped is not None:
            fills = warped.fill_sum[
                [min(channel, FILL_COUNT - 1) for channel in range(image.shape[1])]
            ]
            image = torch.where(warped.coverage > 0, image * warped.coverage, 0) + fills
        for config, values in params.get_instructions(pass_params):
            if config.op == Op.BLUR:
                sigma = sigma if values[2] else values[0]
                image = _blur(image, sigma, *values[1:3])
            elif config.op == Op.SAVE_IMAGE:
                saved = image
            elif config.op in (Op.END_CHAIN, Op.BLEND_CHAINS):
                weight = values[0]
                chain_mean = image if weight == 1 else chain_mean * (1 - weight) + image * weight
                image = saved if config.op == Op.END_CHAIN else chain_mean
            else:
                image = _apply_color_op(image, config.op, values, max_value)
    return image


def render_mask(mask: Tensor, params: SampleParams, fill: int) -> Tensor:
    """Renders one sample's `mask` K, H, W, with nearest-neighbor interpolation at every step."""
    points = _make_grid(params.passes[-1].output_size, mask.device)
    is_covered = torch.ones_like(points.x, dtype=torch.bool)
    for pass_params in reversed(params.passes):
        (x, y), coverage, _ = _apply_inverse_warps(points, params, pass_params, is_bilinear=False)
        (height, width), (top, left, bottom, right) = pass_params.resampled_size, pass_params.window
        x, y = Points(
            _to_nearest_index(x, 0, width) + 0.5, _to_nearest_index(y, 0, height) + 0.5
        ).transform(pass_params.matrix)
        points = Points(
            _to_nearest_index(x, left, right) + 0.5, _to_nearest_index(y, top, bottom) + 0.5
        )
        is_covered &= coverage > 0
    return torch.where(is_covered, mask[:, points.y.long(), points.x.long()], fill)
