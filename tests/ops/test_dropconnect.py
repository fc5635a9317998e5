import math

import pytest
import torch

import regkernels as rk
from bench.timing import measure_saved_bytes
from regkernels.ops.dropconnect import DropConnectArgs, WeightMask, dropconnect_op
from regkernels.reference import stream

from ..support.backends import Backend
from ..support.tensors import (
    FLOAT_DTYPES,
    LAYOUTS,
    assert_matches_float64,
    assert_rate,
    assert_rounded_once,
    make_random_tensor,
    parametrize,
    to_layout,
)


def make_operands(backend, batch_size, in_features, out_features, dtype=torch.float32):
    shapes = (batch_size, in_features), (out_features, in_features), (out_features,)
    return [
        make_random_tensor(shape, dtype, backend.device, seed) for seed, shape in enumerate(shapes)
    ]


def assert_matches_reference(backend, tensors, p=0.3):
    key = backend.key()
    assert_matches_float64(
        backend,
        lambda x, weight, bias=None: rk.dropconnect(x, weight, bias, p, key=key),
        lambda x, weight, bias=None: rk.reference.dropconnect(x, weight, bias, p, key.cpu()),
        tensors,
        # Rounding errors in a sum of n terms grow as sqrt(n).
        steps=3 + math.sqrt(max(*tensors[0].shape, *tensors[1].shape)),
    )


@parametrize("dtype", FLOAT_DTYPES)
@parametrize("sizes", [(5, 64, 8), (3, 37, 7)])
def test_dtypes(backend, dtype, sizes):
    assert_matches_reference(backend, make_operands(backend, *sizes, dtype))


@parametrize("sizes", [(1, 1, 1), (2, 300, 35), (37, 8, 3), (0, 8, 3), (3, 0, 4), (3, 8, 0)])
def test_sizes(backend, sizes):
    assert_matches_reference(backend, make_operands(backend, *sizes))


@parametrize("layout", LAYOUTS)
def test_layouts(backend, layout):
    assert_matches_reference(
        backend, [to_layout(t, layout) for t in make_operands(backend, 3, 16, 5)]
    )


@parametrize("p", [0.5, 1.0])
def test_without_bias(backend, p):
    assert_matches_reference(backend, make_operands(backend, 3, 20, 5)[:2], p)


@parametrize("input_index", [0, 1, 2])
def test_single_input_requires_grad(backend, input_index):
    tensors = [t.requires_grad_() for t in make_operands(backend, 3, 20, 5)]
    expected = torch.autograd.grad(rk.dropconnect(*tensors, key=backend.key()).sum(), tensors)
    operands = [t if index == input_index else t.detach() for index, t in enumerate(tensors)]
    rk.dropconnect(*operands, key=backend.key()).sum().backward()
    assert torch.equal(tensors[input_index].grad, expected[input_index])


@parametrize("boundary", [2**31, 2**32, 2**35])
def test_positions_carry_across_large_boundaries(backend, boundary):
    key, offset = backend.key(), boundary - 200
    assert_matches_float64(
        backend,
        lambda x, weight: dropconnect_op(
            DropConnectArgs(x, weight, None, WeightMask(0.5, key, offset))
        ),
        lambda x, weight: rk.reference.dropconnect(x, weight, None, 0.5, key.cpu(), offset),
        make_operands(backend, 3, 80, 5, torch.float64)[:2],
        steps=12,
    )


@parametrize("p", [0.3, 1.0])
@parametrize("with_bias", [False, True])
def test_per_batch(backend, p, with_bias):
    key = backend.key()

    def compute_expected(x, weight, bias=None):
        out = x @ rk.reference.dropout(weight, p, key.cpu(), (), (), stream.CONNECTIONS).t()
        return out if bias is None else out + rk.reference.dropout(bias, p, key.cpu())

    x, weight, bias = make_operands(backend, 6, 20, 9)
    assert_matches_float64(
        backend,
        lambda x, weight, bias=None: rk.dropconnect(x, weight, bias, p, per_example=False, key=key),
        compute_expected,
        [x, to_layout(weight, "reversed"), bias][: 2 + with_bias],
        steps=8,
    )


@parametrize("p", [0.3, 0.5, 1.0])
def test_per_batch_does_not_round_bfloat16_weights(device, p):
    """With one input feature set in each sample, an output is one weight times the scale."""
    key, weight = rk.new_key(0, device=device), make_random_tensor((40, 16), torch.bfloat16, device)
    x = 3 * torch.eye(16, dtype=torch.bfloat16, device=device)
    masked = rk.reference.dropout(weight.float(), p, key, (), (), stream.CONNECTIONS)
    actual = rk.dropconnect(x, weight, p=p, per_example=False, key=key)
    assert_rounded_once(Backend("default", device), actual, 3 * masked.t().double())


@parametrize("per_example", [False, True])
def test_leading_axes_are_examples(device, per_example):
    x, weight = (
        make_random_tensor((2, 3, 16), device=device),
        make_random_tensor((5, 16), device=device),
    )
    options = {"per_example": per_example, "key": rk.new_key(0, device=device)}
    flat = rk.dropconnect(x.view(6, 16), weight, **options)
    assert torch.equal(rk.dropconnect(x, weight, **options), flat.view(2, 3, 5))
    torch.testing.assert_close(rk.dropconnect(x[0, 0], weight, **options), flat[0])


def test_dropped_infinity_gives_nan(backend):
    x, weight, _ = make_operands(backend, 16, 9, 6)
    weight[2, 8] = math.inf
    out = rk.dropconnect(x, weight)
    assert not out[:, 2].isfinite().any() and out[:, [0, 1, 3, 4, 5]].isfinite().all()


def test_weight_and_bias_masks_are_independent(device):
    batch_size, in_features, out_features, p = 4096, 7, 64, 0.3
    # With powers of two as weights, each output encodes its mask in binary.
    weight = 2.0 ** torch.arange(in_features + 1, device=device).expand(out_features, -1)
    out = rk.dropconnect(
        torch.ones(batch_size, in_features, device=device), weight[:, :-1], weight[:, -1], p
    )
    mask_bits = (out * (1 - p)).round().long()
    keep_mask = (
        (mask_bits[..., None] >> torch.arange(in_features + 1, device=device)) & 1
    ).double()
    assert_rate(keep_mask.mean(dim=(0, 1)), 1 - p, batch_size * out_features)
    for a, b in (
        (keep_mask[0::2], keep_mask[1::2]),
        (keep_mask[:, 0::2], keep_mask[:, 1::2]),
        (keep_mask[..., 0], keep_mask[..., -1]),
    ):
        assert_rate((a * b).mean().item(), (1 - p) ** 2, a.numel())


def test_saves_only_its_inputs(device):
    x, weight = (torch.ones(s, 64, device=device, requires_grad=True) for s in (32, 16))
    assert measure_saved_bytes(lambda: rk.dropconnect(x, weight)) == x.nbytes + weight.nbytes


@pytest.mark.parametrize("per_example", [False, True])
def test_autocast_casts_operands_as_for_linear(device, per_example):
    module = rk.nn.DropConnectLinear(16, 4, device=device, per_example=per_example)
    with torch.autocast(device, torch.bfloat16):
        out = module(torch.ones(3, 16, device=device))
    out.sum().backward()
    assert out.dtype == torch.bfloat16 and module.weight.grad.dtype == torch.float32
