"""Workloads of `dropout_linear`. The memory-bound baseline is `F.linear` with no dropout."""

import torch
import torch.nn.functional as F
from torch import Tensor

import regkernels as rk

from .workload import Function, Workload, sample_sequence_shapes


def _create_module(x: Tensor, weight: Tensor) -> Function:
    module = rk.nn.DropoutLinear(x.shape[-1], len(weight), bias=False, p=0.1)
    del module.weight
    vars(module)["weight"] = weight
    return lambda x, weight: module(x)


def _define_workload(name: str, out_features: int, float32_weight: bool = False) -> Workload:
    def create_inputs(shape: tuple[int, ...], create_tensor: Function) -> list[Tensor]:
        weight = create_tensor((out_features, shape[-1]))
        return [create_tensor(shape), weight.float() if float32_weight else weight]

    return Workload(
        name,
        (8, 512, 768),
        (2, 8, 64),
        lambda x, weight: rk.dropout_linear(x, weight, p=0.1),
        {"torch": lambda x, weight: F.linear(F.dropout(x.to(weight.dtype), 0.1), weight)},
        sample_sequence_shapes,
        create_module=_create_module,
        create_inputs=create_inputs,
        memory_bound_baseline=lambda x, weight: F.linear(x.to(weight.dtype), weight),
        is_memory_bound=False,
        dtypes=(torch.bfloat16,) if float32_weight else (torch.float32, torch.bfloat16),
        layouts=("strided",),
        large_batch_factor=3,
        has_other_inputs=out_features == 16 and not float32_weight,
    )


WORKLOADS = [
    _define_workload("dropout_linear", 16),
    _define_workload("dropout_linear_mixed", 16, float32_weight=True),
    _define_workload("dropout_linear_wide", 256),
]
