"""The Triton attention kernels: on a GPU if there is one, and otherwise in the interpreter."""

import math
from unittest import mock

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

import regkernels as rk
from regkernels.ops import attention, attention_gpu
from regkernels.reference.attention import expand_attention_factors, sample_attention_factors

from ..support import backends
from ..support.tensors import make_random_tensor, parametrize

HALF_DTYPES = torch.float16, torch.bfloat16


@pytest.fixture(params=backends.TRITON)
def backend(request):
    with request.param.activate() as active:
        yield active


def make_inputs(backend, heads=(2, 2), lengths=(70, 90), widths=(16, 16), dtype=torch.float16):
    """In a transformer's layout, with the length outside the heads."""
    sizes = zip(heads[:1] + heads[1:] * 2, lengths + lengths[1:], widths[:1] + widths, strict=True)
    return [
        make_random_tensor((2, length, head_count, width), dtype, backend.device, seed).transpose(
            1, 2
        )
        for seed, (head_count, length, width) in enumerate(sizes)
    ]


def attend_unfused(query, key, value, mask, keep, p, scale):
    """PyTorch's ops in the inputs' own dtype, with a given dropout mask."""
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        is_boolean = mask.dtype == torch.bool
        scores = scores.masked_fill(~mask, -math.inf) if is_boolean else scores + mask
    is_hidden = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(is_hidden, 0).softmax(-1).masked_fill(is_hidden, 0)
    return (weights * keep / (1 - p)).to(value.dtype) @ value


def run_with_gradients(function, tensors):
    tensors = [t.detach().requires_grad_() for t in tensors]
    out = function(*tensors)
    grad_output = make_random_tensor(out.shape, torch.bfloat16, out.device, seed=9).to(out.dtype)
    return [out, *torch.autograd.grad(out, tensors, grad_output)]


def assert_matches_float64(backend, tensors, mask=None, dense_mask=None, keyed=False, **options):
    """FlashAttention's rule: the error against float64 is at most twice that of PyTorch's unfused
    ops in the same dtype, plus one rounding, since backward reads the rounded output. A fourth
    tensor is a bias that requires grad."""
    p, key = 0.3, backend.key()
    shape = (*tensors[0].shape[:3], tensors[1].shape[2])
    if keyed:
        keep = rk.reference.dropout_mask(shape, p, key)
    else:
        keep = expand_attention_factors(sample_attention_factors(key, shape), shape, p)
    dense_mask = mask if dense_mask is None else dense_mask

    def run_fused(query, keys, value, bias=mask):
        with mock.patch.object(attention, "resolve_key", return_value=key):
            return rk.scaled_dot_product_attention(
                query, keys, value, bias, p, dropout_key=key if keyed else None, **options
            )

    def run_unfused(query, keys, value, bias=dense_mask):
        return attend_unfused(query, keys, value, bias, keep, p, options.get("scale"))

    actual = run_with_gradients(run_fused, tensors)
    baseline = run_with_gradients(run_unfused, tensors)
    exact = run_with_gradients(run_unfused, [t.double() for t in tensors])
    for index, (result, unfused, expected) in enumerate(zip(actual, baseline, exact, strict=True)):
        assert (result.shape, result.dtype) == (unfused.shape, unfused.dtype)
        rounding = torch.finfo(result.dtype).eps / 2 * expected.abs().max()
        allowed = 2 * (unfused - expected).abs().max() + rounding
        if result.dtype == torch.float32:
            allowed = 2e-5 * max(1.0, expected.abs().max())
        elif backend.interpreted and result.dtype == torch.bfloat16:
            allowed *= 2  # the interpreter truncates to bfloat16, where a GPU rounds
        error = (result - expected).abs().max()
        assert error <= allowed, f"result {index} has error {error}, more than {allowed}"
    return actual


def parametrize_sample(name, values, sample):
    """The interpreter runs the `sample` in `make test`, and the rest in `make test-slow`."""
    marks = () if torch.cuda.is_available() else pytest.mark.slow
    params = [pytest.param(v, id=str(v), marks=() if v in sample else marks) for v in values]
    return pytest.mark.parametrize(name, params)


@parametrize("dtype", (*HALF_DTYPES, torch.float32))
@parametrize("keyed", [False, True])
def test_dtypes_with_both_dropout_masks(backend, dtype, keyed):
    assert_matches_float64(
        backend, make_inputs(backend, (1, 1), (35, 45), dtype=dtype), keyed=keyed
    )


@parametrize_sample(
    "widths", [(1, 1), (32, 32), (64, 64), (80, 80), (96, 40), (128, 128), (256, 256)], [(96, 40)]
)
def test_head_widths(backend, widths):
    assert_matches_float64(backend, make_inputs(backend, (1, 1), (40, 72), widths))


@parametrize_sample("lengths", [(1, 2), (128, 256), (197, 197)], [(1, 2)])
@parametrize("keyed", [False, True])
def test_lengths(backend, lengths, keyed):
    inputs = make_inputs(backend, (1, 1), lengths, dtype=torch.float32 if keyed else torch.float16)
    assert_matches_float64(backend, inputs, keyed=keyed)


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@parametrize_sample(
    "lengths", [(65, 65), (129, 129), (300, 300), (70, 200), (200, 70)], [(70, 200), (200, 70)]
)
@parametrize("is_lower_right", [False, True])
def test_causal_alignments(backend, lengths, is_lower_right):
    visible = torch.ones(lengths, dtype=torch.bool, device=backend.device)
    visible = visible.tril((lengths[1] - lengths[0]) * is_lower_right)
    options = {"mask": causal_lower_right(*lengths)} if is_lower_right else {"is_causal": True}
    inputs = make_inputs(backend, (1, 1), lengths)
    assert_matches_float64(backend, inputs, dense_mask=visible, **options)


def make_mask(name, length=290):
    rows, columns = torch.arange(length)[:, None], torch.arange(length)
    limits = torch.tensor([length - 20, 70]).view(2, 1, 1, 1)
    return {
        "right_padding": (columns < limits).repeat(1, 1, length, 1),
        "left_padding": (columns >= length - limits).expand(2, 1, length, length),
        "causal_left_padding": (columns >= length - limits) & (columns <= rows),
        "window_with_sink": ((rows - columns).abs() < 40) | (columns < 2),
        "transposed_random": (make_random_tensor((length, length)) > 0).mT,
        "whole_rows": rows % 200 < 150,
        "nothing_visible": columns < limits - 100,
    }[name]


MASK_NAMES = (
    "right_padding",
    "left_padding",
    "causal_left_padding",
    "window_with_sink",
    "transposed_random",
    "whole_rows",
    "nothing_visible",
)


@parametrize_sample("name", MASK_NAMES, ["causal_left_padding"])
def test_boolean_masks(backend, name):
    mask = make_mask(name).to(backend.device)
    assert_matches_float64(backend, make_inputs(backend, (1, 1), (290, 290)), mask)


@parametrize_sample("name", MASK_NAMES, ["left_padding"])
def test_saved_tensors_match_the_reference(backend, name):
    mask = make_mask(name).to(backend.device)
    mask = mask[(None,) * (4 - mask.dim())].expand(-1, -1, -1, 290)
    inputs = make_inputs(backend, (1, 1), (290, 290))
    args = attention_gpu.GpuAttentionArgs(*inputs, None, mask, 0.3, backend.key(), True, "", None)
    actual = attention_gpu.gpu_attention_op(args)
    expected = attention_gpu.gpu_attention_op.compute_reference(args)
    assert torch.equal(actual.factors, expected.factors)
    assert torch.equal(actual.ranges, expected.ranges)
    torch.testing.assert_close(actual.statistics, expected.statistics, rtol=1e-5, atol=1e-5)


@parametrize("side", ["left", "right"])
def test_fully_masked_tiles_are_not_read(backend, side):
    query, key, value = make_inputs(backend, (1, 1), (20, 384))
    visible = torch.arange(384, device=backend.device) < 128
    visible = visible.flip(0) if side == "left" else visible
    key[:, :, ~visible] = value[:, :, ~visible] = math.nan
    results = run_with_gradients(
        lambda *tensors: rk.scaled_dot_product_attention(*tensors, visible, 0.3),
        [query, key, value],
    )
    assert all(result.isfinite().all() for result in results)


@parametrize_sample(
    "shape",
    [(2, 2, 70, 90), (1, 2, 70, 90), (2, 1, 70, 90), (70, 90), (2, 1, 1, 90), (90,)],
    [(2, 2, 70, 90), (2, 1, 1, 90)],
)
def test_bias_and_its_gradient(backend, shape):
    bias = make_random_tensor(shape, torch.float16, backend.device, seed=5)
    assert_matches_float64(backend, [*make_inputs(backend), bias])


def test_bias_in_the_layout_of_t5(backend):
    bias = make_random_tensor((64, 64, 2), torch.float16, backend.device, seed=5).permute(2, 0, 1)[
        None
    ]
    assert_matches_float64(backend, [*make_inputs(backend, lengths=(64, 64)), bias], scale=1.0)


@parametrize("fill", [-math.inf, torch.finfo(torch.float32).min])
def test_leading_keys_hidden_by_a_bias(backend, fill):
    bias = torch.zeros(3, 300, device=backend.device)
    bias[:, :256] = fill
    inputs = make_inputs(backend, lengths=(3, 300), widths=(8, 8), dtype=torch.float32)
    assert_matches_float64(backend, inputs, bias, keyed=True)


@parametrize("has_bias", [False, True])
def test_grouped_heads(backend, has_bias):
    inputs = make_inputs(backend, (4, 2), (40, 50))
    bias = [make_random_tensor((4, 40, 50), torch.float16, backend.device, seed=5)] * has_bias
    assert_matches_float64(backend, inputs + bias, enable_gqa=True)


@parametrize("scale", [-0.5, 0.0])
def test_scale_that_is_not_positive(backend, scale):
    inputs = make_inputs(backend, (1, 1), (9, 20), dtype=torch.float32)
    mask = torch.arange(20, device=backend.device) < 15
    assert_matches_float64(backend, inputs, mask, scale=scale)


def test_packed_projection_is_not_copied(backend):
    packed = make_random_tensor((2, 40, 3, 2, 16), torch.float16, backend.device).requires_grad_()
    views, saved_pointers = packed.permute(2, 0, 3, 1, 4).unbind(), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved_pointers.append(tensor.data_ptr()) or tensor, lambda tensor: tensor
    ):
        out = rk.scaled_dot_product_attention(*views, dropout_p=0.3)
    assert saved_pointers[:3] == [view.data_ptr() for view in views]
    assert all(attention_gpu._make_loadable(view) is view for view in views)
    assert out.transpose(1, 2).is_contiguous()
    assert_matches_float64(backend, views)


@parametrize("p", [0.0, 0.3, 1.0])
def test_rate_in_a_tensor(backend, p):
    inputs = make_inputs(backend, (1, 1), (9, 20), dtype=torch.float32)
    key = backend.key()
    actual = run_with_gradients(
        lambda *t: rk.scaled_dot_product_attention(*t, None, torch.tensor(p), dropout_key=key),
        inputs,
    )
    expected = run_with_gradients(
        lambda *t: rk.reference.attention(*t, None, p, key, False, 0.25), inputs
    )
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-5)


def test_autocast_casts_inputs_and_bias(backend):
    inputs = make_inputs(backend, (1, 1), (9, 20), dtype=torch.float32)
    inputs.append(make_random_tensor((9, 20), torch.float32, backend.device))
    torch.manual_seed(0)
    with torch.autocast(backend.device, torch.float16):
        actual = rk.scaled_dot_product_attention(*inputs, 0.3)
    torch.manual_seed(0)
    assert torch.equal(actual, rk.scaled_dot_product_attention(*(t.half() for t in inputs), 0.3))


@parametrize("use_reentrant", [False, True])
def test_checkpointed_gradients_are_equal_to_the_bit(backend, use_reentrant):
    length = 100 if backend.interpreted else 600
    inputs = make_inputs(backend, (1, 1), (length, length))

    def attend(*tensors):
        return rk.scaled_dot_product_attention(*tensors, None, 0.2, True)

    def compute_gradients(function):
        torch.manual_seed(0)
        leaves = [t.detach().requires_grad_() for t in inputs]
        function(*leaves).float().square().sum().backward()
        return [leaf.grad for leaf in leaves]

    actual = compute_gradients(lambda *t: checkpoint(attend, *t, use_reentrant=use_reentrant))
    torch.testing.assert_close(actual, compute_gradients(attend), rtol=0, atol=0)


def test_second_derivative_uses_the_forward_mask(backend):
    query, key, value = make_inputs(backend, (1, 1), (5, 7), dtype=torch.float32)
    out = rk.scaled_dot_product_attention(query.requires_grad_(), key, value, None, 0.3)
    (first,) = torch.autograd.grad(out.sum(), query, retain_graph=True)
    (differentiable,) = torch.autograd.grad(out.sum(), query, create_graph=True)
    torch.testing.assert_close(differentiable, first, rtol=2e-5, atol=2e-5)
    assert torch.autograd.grad(differentiable.square().sum(), query)[0].any()


@pytest.mark.oldest_torch
def test_compiled_with_dynamic_lengths(backend):
    def attend(query, key, value, mask, dropout_key):
        return rk.scaled_dot_product_attention(
            query, key, value, mask, 0.3, dropout_key=dropout_key
        )

    compiler = "aot_eager" if backend.interpreted else "inductor"
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend=compiler)
    for length in 20, 37:
        inputs = make_inputs(backend, (3, 3), (length, length))
        rest = torch.arange(length, device=backend.device) < 15, backend.key()
        actual, expected = (
            run_with_gradients(lambda *t, f=function, rest=rest: f(*t, *rest), inputs)
            for function in (compiled, attend)
        )
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
