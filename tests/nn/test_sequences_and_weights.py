import pytest
import torch
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

import regkernels as rk

from ..support.tensors import make_random_tensor, parametrize


@parametrize("dtype", [torch.float32, torch.bfloat16])
@parametrize("lengths", [[5, 3, 3, 1], [2, 5, 1, 4]])
def test_packed_sequence_gets_the_mask_of_its_padded_batch(dtype, lengths):
    layer, x, results = (
        rk.nn.LockedDropout(0.3),
        make_random_tensor((5, 4, 16), dtype).requires_grad_(),
        [],
    )

    def pack(padded):
        return rnn.pack_padded_sequence(padded, lengths, enforce_sorted=lengths[0] == 5)

    for call in lambda: layer(pack(x)), lambda: pack(layer(x)):
        torch.manual_seed(0)
        out = call()
        results.append([*out, torch.autograd.grad(out.data.square().sum(), x)])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert layer.eval()(out) is out


def test_weight_noise():
    linear, x = torch.nn.Linear(200, 100), torch.eye(200, requires_grad=True)
    layer, before = rk.nn.WeightNoise(linear, 0.5), linear.weight.clone()
    noisy = (checkpoint(layer, x, use_reentrant=False) - linear.bias).T
    assert (noisy - before).std().item() == pytest.approx(0.5, rel=5 / 200)
    noisy.sum().backward()
    torch.testing.assert_close(x.grad[0], noisy.sum(dim=0))
    assert (linear.weight.grad == 1).all() and torch.equal(linear.weight, before)
    assert torch.equal(layer.eval()(x), linear(x))
    with pytest.raises(ValueError, match="names must be given"):
        rk.nn.WeightNoise(torch.nn.utils.parametrizations.weight_norm(linear), 0.5)
