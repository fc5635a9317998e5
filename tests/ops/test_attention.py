import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

import regkernels as rk
from bench.timing import measure_saved_bytes
from regkernels.backends import cpu_attention

from ..support.cases import compute_output_and_gradients
from ..support.tensors import (
    FLOAT_DTYPES,
    assert_as_accurate_as_pytorch,
    make_random_tensor,
    parametrize,
)

pytestmark = pytest.mark.gpu_kernels()


def make_inputs(leading=(2, 4), queries=19, keys=23, dtype=torch.float32, key_leading=None):
    key_leading = leading if key_leading is None else key_leading
    shapes = (*leading, queries, 8), (*key_leading, keys, 8), (*key_leading, keys, 5)
    return [make_random_tensor(shape, dtype, seed=seed) for seed, shape in enumerate(shapes)]


def assert_matches_pytorch(backend, tensors, mask=None, **options):
    key = backend.key()

    def run_composition(query, keys, value, bias=mask):
        # PyTorch's own attention weights, obtained by passing the identity as values.
        identity = torch.eye(keys.shape[-2], dtype=query.dtype).expand(*keys.shape[:-1], -1)
        bias = bias.to(query.dtype) if bias is not None and bias.is_floating_point() else bias
        weights = F.scaled_dot_product_attention(query, keys, identity, bias, **options)
        if options.get("enable_gqa"):
            value = value.repeat_interleave(query.shape[-3] // value.shape[-3], dim=-3)
        return rk.reference.dropout(weights.contiguous(), 0.3, key) @ value

    def run_fused(query, keys, value, bias=mask):
        return rk.scaled_dot_product_attention(
            query, keys, value, bias, 0.3, dropout_key=key, **options
        )

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_as_accurate_as_pytorch(backend, run_fused, run_composition, tensors)


@pytest.fixture(params=[2**30, 150, 1], ids=["one_tile", "some_heads", "one_head"])
def tile_sizes(request):
    rows = 2**10 if request.param == 2**30 else 7
    with mock.patch.multiple(
        cpu_attention, _SCORES_PER_THREAD=request.param * 2, _QUERIES=rows, _CAUSAL_QUERIES=rows
    ):
        yield


@parametrize("dtype", FLOAT_DTYPES)
def test_dtypes(backend, tile_sizes, dtype):
    assert_matches_pytorch(backend, make_inputs(dtype=dtype))


@parametrize("lengths", [(19, 23), (23, 19), (2, 40), (32, 32)])
def test_causal(backend, tile_sizes, lengths):
    assert_matches_pytorch(
        backend, make_inputs((2, 3), *lengths, torch.float64), is_causal=True, scale=0.7
    )


@parametrize("shape", [(19, 23), (2, 1, 1, 23), (1, 4, 19, 23), (2, 4, 19, 1)])
def test_learned_bias(backend, tile_sizes, shape):
    tensors = make_inputs(dtype=torch.float64)
    bias = make_random_tensor(shape, torch.float64, seed=5)
    # A bias that is constant along the keys has a gradient of zero, so no relative error exists.
    assert_matches_pytorch(backend, tensors, bias.float()) if shape[
        -1
    ] == 1 else assert_matches_pytorch(backend, [*tensors, bias])


@parametrize("as_float", [False, True])
def test_fully_masked_rows_give_zeros(backend, tile_sizes, as_float):
    mask = make_random_tensor((2, 1, 19, 23)) > 0
    mask[:, :, 4] = False
    mask = torch.where(mask, 0.0, -math.inf).double() if as_float else mask
    tensors = [t.requires_grad_() for t in make_inputs(dtype=torch.float64)]
    if not as_float:
        assert_matches_pytorch(backend, tensors, mask)
    out = rk.scaled_dot_product_attention(*tensors, mask, 0.3)
    assert not out[:, :, 4].any()
    assert all(g.isfinite().all() for g in torch.autograd.grad(out.sum(), tensors))


@pytest.mark.parametrize(
    "leading, key_leading",
    [((), ()), ((3,), (3,)), ((2, 2, 3), (2, 2, 3)), ((2, 4), (1, 1))],
    ids=str,
)
def test_leading_dimensions(backend, leading, key_leading):
    assert_matches_pytorch(
        backend, make_inputs(leading, dtype=torch.float64, key_leading=key_leading)
    )


def test_grouped_queries(backend):
    assert_matches_pytorch(
        backend, make_inputs((2, 6), dtype=torch.float64, key_leading=(2, 2)), enable_gqa=True
    )


def test_long_rows_in_transformer_layout(backend):
    tensors = [
        t.transpose(1, 2).contiguous().transpose(1, 2) for t in make_inputs((1, 2), 300, 2100)
    ]
    assert_matches_pytorch(backend, tensors)
    assert rk.scaled_dot_product_attention(*tensors, dropout_p=0.1).transpose(1, 2).is_contiguous()


@parametrize("sizes", [((0, 2), 3, 4), ((2, 2), 0, 4), ((2, 2), 3, 0)])
def test_empty(sizes):
    tensors = make_inputs(*sizes)
    out = rk.scaled_dot_product_attention(*tensors, dropout_p=0.1)
    assert out.shape == (*tensors[0].shape[:-1], 5) and not out.any()


def test_memory_is_linear_in_the_length(set_threads):
    set_threads(2)
    tensors = [t.requires_grad_() for t in make_inputs((1, 1), 4096, 4096)]
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        saved = measure_saved_bytes(
            lambda: rk.scaled_dot_product_attention(*tensors, dropout_p=0.1).sum().backward()
        )
    assert saved == sum(t.nbytes for t in tensors)
    assert max(event.self_cpu_memory_usage for event in trace.events()) <= 4096 * 256 * 4


@parametrize("trained_index", range(4))
def test_frozen_input_does_not_change_other_gradients(trained_index):
    shapes, key = [(2, 4, 3, 8), (2, 2, 9, 8), (2, 2, 9, 8), (3, 9)], rk.new_key(0)

    def compute_gradient(trained_indices):
        inputs = [
            make_random_tensor(shape, seed=i).requires_grad_(i in trained_indices)
            for i, shape in enumerate(shapes)
        ]
        out = rk.scaled_dot_product_attention(*inputs, 0.3, enable_gqa=True, dropout_key=key)
        return torch.autograd.grad(out.sin().sum(), inputs[trained_index])[0]

    assert torch.equal(compute_gradient([trained_index]), compute_gradient(range(4)))


@parametrize("is_boolean", [False, True])
def test_cpu_skips_trailing_padding(is_boolean, set_threads):
    """Each sample is one tile. The samples have all, some, one and none of their keys."""
    set_threads(1)
    inputs = [make_random_tensor((4, 4, 200, 8), seed=seed).requires_grad_() for seed in range(3)]
    mask = torch.arange(200) < torch.tensor([200, 77, 1, 0]).view(4, 1, 1, 1)
    if not is_boolean:
        mask = make_random_tensor((4, 1, 200, 200)).masked_fill(~mask, -torch.inf)
        inputs.append(mask.requires_grad_())

    def attend(query, key, value, mask=mask):
        return rk.scaled_dot_product_attention(
            query, key, value, mask, 0.3, dropout_key=rk.new_key(0)
        )

    with rk.use_backend("reference"):
        expected = compute_output_and_gradients(attend, inputs)
    with torch.no_grad():
        inputs[2][1, :, 77:] = torch.nan  # A product with a weight of 0 would be NaN.
    torch.testing.assert_close(compute_output_and_gradients(attend, inputs), expected)
