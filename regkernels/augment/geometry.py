"""Maps points from a pipeline's input to its output, one slot at a time."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._utils.types import Key
from ..ops import transform_params
from ..ops.sample_batch import BatchConfig
from ..ops.samples import Samples, copy_to_device
from ..reference.transform_params import CONFIG_SIZE, Op
from .chunks import get_chunk_samples
from .lowering import LoweredPipeline

_PASS_OUTPUT_SIZE = slice(16, 18)  # in a packed PassParams
_ELASTIC_ITERATIONS = 8


def is_geometric_op(ops: Tensor) -> Tensor:
    return (ops >= Op.AXIS_ALIGNED) & (ops <= Op.ELASTIC)


class Geometry(NamedTuple):
    """The sampled transforms of each sample and slot. Coordinates are (x, y)."""

    matrices: Tensor  # float64[N, slots, 3, 3]: homographies from a slot's input to its output
    extents: Tensor  # float64[N, slots, 2]: the width and height of a slot's output
    is_elastic: Tensor  # bool[N, slots]
    fields: list[tuple[int, Tensor]]  # (first sample, float32[n, 2, H, W]) for each chunk

    def transform_points(self, slot: int, points: Tensor, samples: Tensor) -> Tensor:
        """`points` is float64[K, P, 2], and `samples` has the sample index of each of the K."""
        matrices = self.matrices[samples, slot]
        projected = torch.baddbmm(matrices[:, None, :, 2], points, matrices[..., :2].mT)
        return projected[..., :2] / projected[..., 2:]

    def _get_displacements(self, slot: int, points: Tensor, samples: Tensor) -> Tensor:
        last_pixel = self.extents[samples, slot, None] - 1
        x, y = points.nan_to_num().clamp(min=0).minimum(last_pixel).long().unbind(-1)
        displacements = torch.zeros_like(points)
        for first_sample, field in self.fields:
            indices = (samples - first_sample)[:, None]
            rows, columns = y.clamp(max=field.shape[2] - 1), x.clamp(max=field.shape[3] - 1)
            values = field[indices.clamp(0, len(field) - 1), :, rows, columns]
            displacements = torch.where(indices[..., None] >= 0, values, displacements)
        return torch.where(self.is_elastic[samples, slot, None, None], displacements, 0)

    def displace_points(self, slot: int, points: Tensor, samples: Tensor) -> Tensor:
        """Solves output + field(output) = `points` by fixed-point iteration."""
        output = points
        for _ in range(_ELASTIC_ITERATIONS):
            output = points - self._get_displacements(slot, output, samples)
        return output


def sample_geometry(lowered: LoweredPipeline, key: Key, sample_count: int) -> Geometry:
    """Samples on the key's device the same transforms as `lowered.programs` do."""
    to_device, chunks = functools.partial(copy_to_device, device=key.device), []
    programs = lowered.build_programs(to_device, for_points=True)
    for program in programs:
        count = len(get_chunk_samples(programs, program, sample_count))
        no_frames = Samples(program.options.new_empty((count, 0, 0, 0, 0)))
        params = transform_params.sample_params(program, key, no_frames, BatchConfig())
        chunks.append(params.transforms)
    instructions = torch.cat([chunk.instructions for chunk in chunks]).double()
    passes = torch.cat([chunk.passes for chunk in chunks]).double()
    # A slot's matrix is in its instruction if it is a warp, and otherwise folded into its pass.
    ops, folded = instructions[..., :1], F.pad(F.pad(passes[..., :6], (0, 2)), (0, 1), value=1.0)
    inverses = torch.where(is_geometric_op(ops), instructions[..., CONFIG_SIZE:], folded)
    rows = inverses.unflatten(-1, (3, 3))
    adjugates = torch.linalg.cross(rows.roll(-1, dims=-2), rows.roll(-2, dims=-2)).mT
    fields = [
        (program.first_sample, chunk.fields)
        for program, chunk in zip(programs, chunks, strict=True)
    ]
    extents = passes[..., _PASS_OUTPUT_SIZE].flip(-1)
    return Geometry(adjugates, extents, ops[..., 0] == Op.ELASTIC, fields)
