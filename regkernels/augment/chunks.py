"""Splits a list of samples into chunks, each of which is one series of launches."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops.transform_params import Program
from ..reference.transform_params import Size

# Elastic fields and the GPU's intermediate images are padded to the largest size among a chunk's
# samples. A list is split where that would exceed both of these limits.
_MAX_PADDING_FACTOR = 4
_MAX_UNSPLIT_PIXELS = 2**22

SlotSizes = Size | Tensor  # the size of all samples, or float64[N, 2] on the host


def get_max_size(sizes: SlotSizes, samples: range) -> Size:
    if not isinstance(sizes, Tensor):
        return sizes
    return Size(*map(int, sizes[samples.start : samples.stop].amax(dim=0).tolist()))


def _get_padding_limit(pixel_count: float) -> float:
    return max(_MAX_PADDING_FACTOR * pixel_count, _MAX_UNSPLIT_PIXELS)


def _split_by_padding(sizes: Tensor, samples: range) -> list[range]:
    """Returns chunks whose padded buffers are proportional to the sum of their own sizes."""
    height, width = get_max_size(sizes, samples)
    sizes = sizes[samples.start : samples.stop]
    if len(samples) * height * width <= _get_padding_limit(sizes.prod(dim=1).sum().item()):
        return [samples]
    chunks, start, max_height, max_width, pixel_count = [], samples.start, 0, 0, 0
    for sample, (height, width) in enumerate(sizes.tolist(), start):
        max_height, max_width = max(max_height, height), max(max_width, width)
        pixel_count += height * width
        if (sample + 1 - start) * max_height * max_width > _get_padding_limit(pixel_count):
            chunks.append(range(start, sample))
            start, max_height, max_width, pixel_count = sample, height, width, height * width
    return [*chunks, range(start, samples.stop)]


def split_samples(
    buffer_sizes: Sequence[SlotSizes], output_sizes: SlotSizes | None, sample_count: int
) -> list[range]:
    """Returns chunks in which all `output_sizes` are equal, and buffers have bounded padding."""
    chunks = [range(sample_count)]
    if isinstance(output_sizes, Tensor):
        stops = output_sizes.unique_consecutive(dim=0, return_counts=True)[1].cumsum(0).tolist()
        chunks = list(map(range, [0, *stops], stops))
    if varying_sizes := [sizes for sizes in buffer_sizes if isinstance(sizes, Tensor)]:
        sizes = functools.reduce(torch.maximum, varying_sizes)
        chunks = [part for chunk in chunks for part in _split_by_padding(sizes, chunk)]
    return chunks


def get_chunk_samples(programs: Sequence[Program], program: Program, sample_count: int) -> range:
    """A pipeline's only program may have a single row of slots, which all samples share."""
    count = sample_count if len(programs) == 1 else len(program.slots)
    return range(program.first_sample, program.first_sample + count)
