"""Inputs from public bug reports, with the values that 0.2.0 gave on the CPU, on every backend.

The mask of `rk.new_key(0)` at p = 0.5 has the rows 1011, 1111, 1001, 0000, 0010 and 1101.
"""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

import regkernels as rk

from ..support import backends

FLOAT32_MIN = torch.finfo(torch.float32).min
UNMASKED = {"out": [16, 20], "query": [12, 10], "value": [1, 0.5, 1, 1]}


@pytest.fixture(params=[*backends.REFERENCE, backends.CPU[0], *backends.TRITON])
def backend(request):
    with request.param.activate() as active:
        yield active


def assert_results(backend, expected, inputs=(), **options):
    """By default: one head of width 1, two zero queries, keys 1 to 4, and values 4 to 16."""
    keys = torch.arange(1.0, 5).view(1, 1, 4, 1)
    tensors = {"query": torch.zeros(1, 1, 2, 1), "key": keys, "value": 4 * keys, **dict(inputs)}
    for name, tensor in tensors.items():
        tensors[name] = tensor.detach().to(backend.device).requires_grad_(name in expected)
    key = rk.new_key(0, device=backend.device)
    out = rk.scaled_dot_product_attention(**tensors, dropout_p=0.5, dropout_key=key, **options)
    out.sum().backward()
    for name, values in expected.items():
        actual = out if name == "out" else tensors[name].grad
        torch.testing.assert_close(actual.flatten().cpu(), torch.tensor(values).float(), msg=name)


def test_no_mask(backend):
    assert_results(backend, UNMASKED)


def test_row_hidden_by_a_boolean_mask(backend):
    expected = {"out": [0, 20], "query": [0, 10], "value": [0.5] * 4}
    assert_results(backend, expected, {"attn_mask": torch.tensor([[False] * 4, [True] * 4])})


def test_row_of_finfo_min_has_uniform_weights(backend):
    assert_results(backend, UNMASKED, {"attn_mask": torch.tensor([[FLOAT32_MIN] * 4, [0.0] * 4])})


@pytest.mark.parametrize(
    "row_count, grad_bias", [(2, [-2, -4, 2, 4, -3, -1, 1, 3]), (1, [-5, -5, 3, 7])]
)
def test_bias_gradient(backend, row_count, grad_bias):
    expected = {"out": [16, 20], "attn_mask": grad_bias}
    assert_results(backend, expected, {"attn_mask": torch.zeros(row_count, 4)})


def test_causal(backend):
    expected = {"out": [8, 12], "query": [0, 2], "value": [3, 1, 0, 0]}
    assert_results(backend, expected, is_causal=True)


def test_causal_lower_right(backend):
    expected = {"out": [32 / 3, 20], "query": [16 / 3, 10], "value": [7 / 6, 0.5, 7 / 6, 0.5]}
    assert_results(backend, expected, attn_mask=causal_lower_right(2, 4))


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
def test_causal_lower_right_with_more_queries_than_keys(backend):
    expected = {
        "out": [0, 0, 8, 0, 8, 14],
        "query": [0, 0, 0, 0, 8, 7],
        "value": [2.5, 0.5, 2 / 3, 0.5],
    }
    inputs = {"query": torch.zeros(1, 1, 6, 1)}
    assert_results(backend, expected, inputs, attn_mask=causal_lower_right(6, 4))


def test_grouped_heads_have_their_own_masks(backend):
    inputs = {
        "query": torch.zeros(1, 6, 1, 2),
        "key": torch.ones(1, 2, 4, 2),
        "value": torch.arange(4.0, 36, 4).view(1, 2, 4, 1),
    }
    expected = {"out": [16, 20, 10, 0, 14, 38], "value": [1.5, 0.5, 1, 1.5, 0.5, 0.5, 0.5, 0.5]}
    assert_results(backend, expected, inputs, enable_gqa=True)


def test_small_rate_is_not_quantized(device):
    """Identity values make the output the dropped weights. Widths above 256 take two calls."""
    zeros, key = torch.zeros(1, 16, 512, 16, device=device), rk.new_key(0, device=device)
    halves = torch.eye(512, device=device).expand(1, 16, -1, -1).split(256, -1)
    outputs = [
        rk.scaled_dot_product_attention(zeros, zeros, value, None, 0.001, dropout_key=key)
        for value in halves
    ]
    assert round((torch.cat(outputs, -1) == 0).double().mean().item(), 6) == 0.000991
