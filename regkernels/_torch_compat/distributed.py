"""Private PyTorch API: FSDP2's parameters, and the planner of `torch.distributed.checkpoint`."""

import functools
from typing import Any

from torch import Tensor

from .resolver import uses_private_api


@uses_private_api("a loss term on parameters that FSDP2 shards with reshard_after_forward=<int>")
def _find_sharded_parameter(tensor: Tensor) -> Tensor:
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    for reference in list(_module_state_mapping.values()):
        if not isinstance(state := reference(), FSDPState):
            continue
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for group in filter(None, groups):
            for parameter in group.fsdp_params:
                if getattr(parameter, "_sharded_post_forward_param", None) is tensor:
                    return parameter.sharded_param
    return tensor


def get_optimized_parameter(dtensor: Any) -> Any:
    """Returns the parameter that an optimizer updates, for one that was read from a module.

    With `reshard_after_forward=<int>`, FSDP2 replaces each parameter between forward and backward
    by a temporary copy, and discards that copy's gradient.
    """
    # Only those copies are on an unnamed 2-D mesh: fully_shard requires names for HSDP.
    mesh = dtensor.device_mesh
    is_candidate = mesh.ndim == 2 and mesh.mesh_dim_names is None
    return _find_sharded_parameter(dtensor) if is_candidate else dtensor


@functools.cache
@uses_private_api("regularize(noise=) under torch.distributed")
def register_optional_checkpoint_keys(*names: str) -> None:
    """Lets a strict `torch.distributed.checkpoint.load` accept a checkpoint that lacks the entries
    whose last path component is in `names`. Those entries keep their values.

    The loader has no such option for single entries, and calls no hook of the optimizer.
    """
    from torch.distributed.checkpoint import default_planner

    create_plan = default_planner.create_default_local_load_plan

    @functools.wraps(create_plan)
    def create_lenient_plan(state_dict: Any, metadata: Any, *args: Any, **kwargs: Any) -> Any:
        entries = {
            path: value
            for path, value in state_dict.items()
            if path in metadata.state_dict_metadata or str(path).rpartition(".")[2] not in names
        }
        return create_plan(entries, metadata, *args, **kwargs)

    default_planner.create_default_local_load_plan = create_lenient_plan
