"""Workloads of the ops that multiply by a mask."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import regkernels as rk
from regkernels._utils.layout import CONTIGUOUS
from regkernels.ops.dropblock import BlockGeometry, SampleBlockMaskArgs, sample_block_mask

from .workload import (
    Function,
    Workload,
    import_lazily,
    sample_image_and_volume_shapes,
    sample_image_shapes,
    sample_sequence_shapes,
)

torchvision_ops = import_lazily("torchvision.ops")
timm_layers = import_lazily("timm.layers")


def apply_torchvision_dropblock(x: Tensor) -> Tensor:
    return (torchvision_ops.drop_block2d if x.dim() == 4 else torchvision_ops.drop_block3d)(
        x, 0.1, min(7, *x.shape[2:])
    )


def compute_mask_by_max_pool(x: Tensor) -> Tensor:
    """Computes DropBlock's mask for p=0.1 and block_size=7 with torchvision's algorithm."""
    *leading_shape, height, width = x.shape
    gamma = 0.1 * height * width / (49 * (height - 6) * (width - 6))
    seeds = x.new_empty((*leading_shape, height - 6, width - 6)).bernoulli_(gamma)
    return F.max_pool2d(F.pad(seeds, [6] * 4), 7, stride=1) == 0


def generate_random_bits(x: Tensor) -> Any:
    """Generates one bit per element without reading x, which isolates dropout's RNG cost."""
    blocks = BlockGeometry((1, 1, x.numel()), (1,), CONTIGUOUS, exact_rate=False)
    return sample_block_mask(SampleBlockMaskArgs(rk.new_key(device=x.device), 2.0**-32, blocks))


def apply_mask_and_bmm(x: Tensor, weight: Tensor) -> Tensor:
    if x.is_cpu and len(x) * weight.nbytes > 2**30:
        raise MemoryError("per-example masks would allocate several tensors of more than 1 GiB")
    mask = torch.empty((x.shape[0], *weight.shape), dtype=x.dtype, device=x.device).bernoulli_(0.5)
    return torch.bmm(mask * weight, x[:, :, None])[:, :, 0] / 0.5


def define_dropconnect_module(per_example: bool) -> Function:
    def create_module(x: Tensor, weight: Any) -> Function:
        module = rk.nn.DropConnectLinear(1, 1, bias=False, per_example=per_example)
        del module.weight
        vars(module)["weight"] = weight
        return lambda x, weight: module(x)

    return create_module


def select_by_rank(*modules: Function) -> Function:
    """Selects `modules[0]` for a 4-D input and `modules[1]` for a 5-D input."""
    return lambda x, *_: modules[x.dim() - 4]


LINEAR_OPTIONS: dict[str, Any] = {
    "shape": (128, 1024),
    "small_shape": (4, 32),
    "create_inputs": lambda shape, create_tensor: [
        create_tensor(shape),
        create_tensor((shape[1] // 2, shape[1])),
    ],
    "memory_bound_baseline": F.linear,
    "is_memory_bound": False,
    "layouts": ("strided",),
    "sample_shapes": lambda rng: [
        (rng.randint(20, 90), 2 * rng.randint(100, 400) + 1),
        (1, 8 * rng.randint(100, 300)),
    ],
}

WORKLOADS = [
    Workload(
        "dropout",
        (8, 512, 768),
        (2, 8, 64),
        lambda x: rk.dropout(x, 0.1),
        {"torch": lambda x: F.dropout(x, 0.1)},
        sample_sequence_shapes,
        create_module=lambda x: rk.nn.Dropout(0.1),
    ),
    Workload(
        "generator",
        (8, 512, 768),
        (2, 8, 64),
        generate_random_bits,
        {"torch": lambda x: torch.empty_like(x, dtype=torch.bool).bernoulli_(0.9)},
        sample_sequence_shapes,
        is_memory_bound=False,
        backward=False,
        dtypes=(torch.bfloat16,),
        supports_compile=False,
        has_other_inputs=False,
    ),
    Workload(
        "dropout_mask",
        (8, 512, 768),
        (2, 8, 64),
        lambda x: rk.dropout_mask(x.shape, 0.1, device=x.device),
        {"torch": lambda x: torch.empty_like(x, dtype=torch.bool).bernoulli_(0.9)},
        sample_sequence_shapes,
        is_memory_bound=False,
        backward=False,
        dtypes=(torch.float32,),
        layouts=(),
    ),
    Workload(
        "dropblock",
        (16, 1024, 14, 14),
        (2, 2, 14, 14),
        lambda x: rk.dropblock(x, 0.1, 7),
        {
            "torchvision": apply_torchvision_dropblock,
            "timm": lambda x: timm_layers.drop_block_2d(x, 0.1, 7, couple_channels=False),
        },
        sample_image_and_volume_shapes,
        create_module=select_by_rank(rk.nn.DropBlock2d(0.1, 7), rk.nn.DropBlock3d(0.1, 7)),
    ),
    Workload(
        "dropblock_mask",
        (16, 1024, 14, 14),
        (2, 2, 14, 14),
        lambda x: rk.dropblock_mask(x.shape, 0.1, 7, device=x.device),
        {"max pool": compute_mask_by_max_pool},
        sample_image_shapes,
        is_memory_bound=False,
        backward=False,
        dtypes=(torch.float32,),
        layouts=(),
    ),
    Workload(
        "dropblock_shared",
        (16, 1024, 14, 14),
        (2, 2, 14, 14),
        lambda x: rk.dropblock(x, 0.1, 7, share_channels=True),
        {"timm": lambda x: timm_layers.drop_block_2d(x, 0.1, 7)},
        sample_image_shapes,
        create_module=lambda x: rk.nn.DropBlock2d(0.1, 7, share_channels=True),
    ),
    Workload(
        "channel_dropout",
        (16, 1024, 14, 14),
        (2, 2, 14, 14),
        lambda x: rk.dropout(x, 0.1, shared_dims=(2, 3)),
        {"torch": lambda x: F.dropout2d(x, 0.1)},
        sample_image_shapes,
        create_module=lambda x: rk.nn.Dropout2d(0.1),
    ),
    Workload(
        "stochastic_depth",
        (8, 512, 768),
        (2, 8, 64),
        lambda x: rk.stochastic_depth(x, 0.1),
        {"timm": lambda x: timm_layers.drop_path(x, 0.1, True)},
        sample_sequence_shapes,
        create_module=lambda x: rk.nn.StochasticDepth(0.1, "row"),
    ),
    Workload(
        "dropconnect",
        function=rk.dropconnect,
        baselines={"mask and bmm": apply_mask_and_bmm},
        create_module=define_dropconnect_module(per_example=True),
        **LINEAR_OPTIONS,
    ),
    Workload(
        "dropconnect_per_batch",
        function=lambda x, weight: rk.dropconnect(x, weight, per_example=False),
        baselines={"torch": lambda x, weight: F.linear(x, F.dropout(weight))},
        create_module=define_dropconnect_module(per_example=False),
        **LINEAR_OPTIONS,
    ),
]
