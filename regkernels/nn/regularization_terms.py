"""Support for loss terms that are computed from parameters outside `forward`."""

from torch import Tensor

from .._torch_compat.distributed import get_optimized_parameter
from .._utils.checks import is_dtensor


def gather_if_sharded(tensor: Tensor) -> Tensor:
    """Returns a DTensor's full value as a plain tensor, which can be added to a local loss.

    FSDP2 exposes parameters as DTensors outside `forward`. The gradient reaches each rank's shard
    unscaled, which is correct because every rank adds the same term and FSDP2 averages gradients.
    """
    return get_optimized_parameter(tensor).full_tensor() if is_dtensor(tensor) else tensor


def match_grad_placements(parameter: Tensor) -> Tensor:
    """Returns `parameter` such that a DTensor's gradient has the parameter's placements.

    DTensor may otherwise return any placements, and FSDP2 accumulates into the local shard of
    `parameter.grad` without checking them.
    """
    if not is_dtensor(parameter):
        return parameter
    optimized = get_optimized_parameter(parameter)
    return optimized.redistribute(placements=optimized.placements)
