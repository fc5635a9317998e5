import pytest
import torch

import regkernels as rk
from regkernels.ops.dropblock_add import dropblock_add_relu

from ..support.tensors import assert_matches_float64, make_random_tensor, to_layout


@pytest.mark.oldest_torch
@pytest.mark.gpu_kernels("triton")
@pytest.mark.parametrize(
    "shape, dtype, layouts, share_channels",
    [
        ((3, 16, 7, 7), torch.bfloat16, ("channels_last", "channels_last"), False),
        ((3, 5, 6, 7), torch.float32, ("contiguous", "channels_last"), False),
        ((3, 5, 6, 7), torch.float64, ("reversed", "odd_offset"), False),
        ((3, 8, 6, 7), torch.float16, ("channels_last", "contiguous"), True),
    ],
    ids=str,
)
def test_matches_float64(backend, shape, dtype, layouts, share_channels):
    inputs = [
        to_layout(make_random_tensor(shape, dtype, backend.device, seed), layout)
        for seed, layout in enumerate(layouts)
    ]
    layer = rk.nn.DropBlock2d(0.3, 3, share_channels=share_channels)
    masks = [layer.sample_mask(inputs[0]) for _ in inputs]
    ones = torch.ones(shape, dtype=torch.float64, device=backend.device)
    factors = [mask.apply_reference(ones).cpu() for mask in masks]
    assert not torch.equal(*factors)

    def add_masked(x, residual):
        return x * factors[0] + residual * factors[1]

    assert_matches_float64(
        backend,
        lambda x, residual: dropblock_add_relu(x, residual, *masks),
        lambda x, residual: add_masked(x, residual).relu(),
        inputs,
        add_masked,
    )


def test_double_backward():
    x, residual = (make_random_tensor((1, 2, 3, 3), torch.float64, seed=seed) for seed in (0, 1))
    masks = [rk.nn.DropBlock2d(0.2, 2).sample_mask(x) for _ in range(2)]
    assert torch.autograd.gradgradcheck(
        lambda *inputs: dropblock_add_relu(*inputs, *masks),
        (x.requires_grad_(), residual.requires_grad_()),
    )
