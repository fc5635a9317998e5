"""DTensor support. An op runs on the local shard, with a key that is equal only across replicas."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Concatenate, NamedTuple, ParamSpec, cast

import torch
from torch import Tensor

from .._utils.checks import check_dims, is_dtensor, is_zero_rate
from .._utils.layout import get_mask_strides, get_memory_order
from .._utils.types import Key, Rate, to_key_tensor
from .keys import resolve_key

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement, Shard

Params = ParamSpec("Params")

# The shard index goes into the high bits of the key's sequence number, so that it does not collide
# with consecutive keys that a user creates by incrementing that number.
_SHARD_INDEX_SHIFT = 40


class DropoutOptions(NamedTuple):
    """The unvalidated arguments that all dropout variants have in common."""

    p: Rate
    training: bool
    inplace: bool
    shared_dims: Sequence[int]
    key: Key | None
    shards: "ShardLayout | None" = None


def _get_sharded_dim(placement: "Placement") -> int | None:
    return None if placement.is_replicate() else cast("Shard", placement).dim


class ShardLayout:
    """The distribution of a DTensor `x` in one call. Shards along `shared_dims` have equal masks,
    so they are treated as replicas."""

    def __init__(self, x: "DTensor", shared_dims: Sequence[int]) -> None:
        from torch.distributed.tensor import Replicate

        self.x, self.mesh = x, x.device_mesh
        self.placements = [Replicate() if p.is_partial() else p for p in x.placements]
        self.sharded_dims = [_get_sharded_dim(placement) for placement in self.placements]
        shared = check_dims("shared_dims", shared_dims, x.dim())
        # For each mesh dimension, whether the ranks along it have different masks.
        self._masks_differ = [dim is not None and dim not in shared for dim in self.sharded_dims]

    def _all_reduce(self, local: Tensor, is_reduced: Sequence[bool]) -> Tensor:
        """Sums `local` over the mesh dimensions for which `is_reduced` is True."""
        from torch.distributed.tensor import DTensor, Partial, Replicate

        placements = [Partial() if reduce else Replicate() for reduce in is_reduced]
        return DTensor.from_local(local, self.mesh, placements, run_check=False).full_tensor()

    def resolve_local_key(self, key: Key | None) -> Tensor:
        """Returns this rank's key. It communicates only if some ranks must have equal masks."""
        device = self.x.to_local().device
        key = to_key_tensor(resolve_key(key.full_tensor() if is_dtensor(key) else key, device))
        coordinate = self.mesh.get_coordinate() or [0] * self.mesh.ndim
        shard_index, is_first_replica, has_replicas = 0, True, []
        for mesh_dim, masks_differ in enumerate(self._masks_differ):
            has_replicas.append(not masks_differ and self.mesh.size(mesh_dim) > 1)
            if masks_differ:
                shard_index = shard_index * self.mesh.size(mesh_dim) + coordinate[mesh_dim]
            elif coordinate[mesh_dim]:
                is_first_replica = False
        if any(has_replicas):
            # Replicas may have different seeds, so all of them use the first replica's key.
            key = self._all_reduce(key * int(is_first_replica), has_replicas)
        return key ^ (torch.arange(2, device=device) * (shard_index << _SHARD_INDEX_SHIFT))

    def to_local(self, tensor: Tensor) -> Tensor:
        """Returns this rank's shard of a DTensor whose dimensions are the last ones of `x`."""
        from torch.distributed.tensor import Partial, Replicate, Shard

        if not is_dtensor(tensor):
            raise TypeError("every input must be a DTensor when x is one, got a plain tensor")
        leading_dim_count = self.x.dim() - tensor.dim()
        if not leading_dim_count:
            return tensor.redistribute(self.mesh, self.placements).to_local()
        placements = [
            Replicate()
            if dim is None or dim < leading_dim_count
            else Shard(dim - leading_dim_count)
            for dim in self.sharded_dims
        ]
        grad_placements = [
            Partial() if dim is not None and dim < leading_dim_count else placement
            for dim, placement in zip(self.sharded_dims, placements, strict=True)
        ]
        return tensor.redistribute(self.mesh, placements).to_local(grad_placements=grad_placements)

    def sum_over_shards(self, local: Tensor) -> Tensor:
        """Sums `local` over the shards that have different masks."""
        return self._all_reduce(local, self._masks_differ)

    def from_local(self, local: Tensor) -> Tensor:
        """Wraps this rank's output in a DTensor with the shape of `x`."""
        from torch.distributed.tensor import DTensor

        strides = get_mask_strides(self.x.shape, get_memory_order(local))
        return DTensor.from_local(
            local, self.mesh, self.placements, run_check=False, shape=self.x.shape, stride=strides
        )


def support_dtensor(
    function: Callable[Concatenate[Tensor, DropoutOptions, Params], Tensor],
) -> Callable[Concatenate[Tensor, DropoutOptions, Params], Tensor]:
    """Decorates `function(x, request, ...)` to accept DTensors, by calling it on local shards."""

    @functools.wraps(function)
    def run(
        x: Tensor, request: DropoutOptions, /, *args: Params.args, **kwargs: Params.kwargs
    ) -> Tensor:
        if type(x) is Tensor or not is_dtensor(x):
            return function(x, request, *args, **kwargs)
        p, layout = request.p, ShardLayout(x, request.shared_dims)
        if isinstance(p, Tensor) and p.numel() != 1:
            raise TypeError(f"p must be one rate when x is a DTensor, got shape {tuple(p.shape)}")
        is_random = request.training and not is_zero_rate(p)
        key = layout.resolve_local_key(request.key) if is_random else None
        local_request = DropoutOptions(p, request.training, False, request.shared_dims, key, layout)
        local_args = [layout.to_local(arg) if isinstance(arg, Tensor) else arg for arg in args]
        local_out = function(layout.to_local(x), local_request, *local_args, **kwargs)  # type: ignore[arg-type]
        out = layout.from_local(local_out)
        return x.copy_(out) if request.inplace else out

    return run
