from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.profiler import ProfilerActivity, profile

import regkernels as rk
from regkernels.backends import cpu_kernels
from regkernels.ops import dropout_linear
from regkernels.ops.dropout_linear import MAX_FUSED_OUT_FEATURES
from regkernels.reference import stream

from ..support.backends import Backend
from ..support.cases import compute_output_and_gradients
from ..support.tensors import (
    FLOAT_DTYPES,
    LAYOUTS,
    assert_rounded_once,
    copy_with_strides_of,
    make_random_tensor,
    parametrize,
    to_layout,
)

pytestmark = pytest.mark.gpu_kernels("triton")

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
# The dtypes of x and of the weight. The fused kernels do not support the last two pairs.
DTYPES = [(dtype, dtype) for dtype in FLOAT_DTYPES]
DTYPES += [(BF16, FP32), (FP16, FP32), (FP32, BF16), (FP32, FP16)]
DTYPES += [(FP16, BF16), (FP32, FP64)]
UNFUSED_OUT_FEATURES = MAX_FUSED_OUT_FEATURES + 1


def make_small_integers(shape, dtype, device, seed):
    return (make_random_tensor(shape, seed=seed) * 2).round().to(device, dtype)


def make_operands(
    backend, shape, out_features, dtypes=(FP32, FP32), make_tensor=make_random_tensor
):
    shapes = shape, (out_features, shape[-1]), (out_features,)
    return [
        make_tensor(shape, dtypes[seed > 0], backend.device, seed)
        for seed, shape in enumerate(shapes)
    ]


def compute_expected(x, weight, bias, grad, factors):
    """Returns the output and the three gradients from closed-form expressions."""
    dropped, rows = x * factors, grad.reshape(-1, grad.shape[-1])
    grad_weight = rows.t() @ dropped.reshape(len(rows), x.shape[-1])
    return [dropped @ weight.t() + bias, (grad @ weight) * factors, grad_weight, rows.sum(dim=0)]


def run_and_get_operands(backend, inputs, p, make_tensor=make_random_tensor):
    """Returns the op's output and gradients, and the float64 arguments for `compute_expected`."""
    key, inputs = backend.key(), [tensor.detach().requires_grad_() for tensor in inputs]
    x, weight, bias = inputs
    out = rk.dropout_linear(x, weight, bias, p, key=key)
    grad = to_layout(make_tensor(out.shape, out.dtype, out.device, 9), "reversed")
    results = [out, *torch.autograd.grad(out, inputs, grad)]
    assert out.is_contiguous() and out.dtype == weight.dtype
    factors = rk.reference.dropout(
        copy_with_strides_of(torch.ones(x.shape, dtype=FP64), x), p, key.cpu()
    )
    operands = [t.detach().cpu().double() for t in (x.to(weight.dtype), weight, bias, grad)]
    return results, [*operands, factors]


def assert_exact(backend, inputs):
    """Small integers and a scale of 2 avoid rounding, so one wrong mask bit fails the test."""
    results, operands = run_and_get_operands(backend, inputs, 0.5, make_small_integers)
    for actual, expected in zip(results, compute_expected(*operands), strict=True):
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=0)


@parametrize("out_features", [1, 8, 16, 17, 40, MAX_FUSED_OUT_FEATURES, UNFUSED_OUT_FEATURES])
@parametrize(
    "shape", [(5,), (1, 1), (70, 3), (3, 11, 72), (34, 131), (3, 1032), (9, 1101), (330, 16)]
)
def test_mask_equals_dropout_for_every_size(backend, shape, out_features):
    assert_exact(
        backend, make_operands(backend, shape, out_features, make_tensor=make_small_integers)
    )


@parametrize("out_features", [3, UNFUSED_OUT_FEATURES])
@parametrize("layout", [*LAYOUTS, "sequence_first"])
@parametrize("width", [24, 13])
def test_mask_equals_dropout_for_every_layout(backend, layout, out_features, width):
    x, weight, bias = make_operands(
        backend, (3, 2, 5, width), out_features, (BF16, FP32), make_small_integers
    )
    if layout == "sequence_first":
        x = x.permute(2, 0, 1, 3)
    else:
        x, weight, bias = (to_layout(tensor, layout) for tensor in (x, weight, bias))
    assert_exact(backend, [x.float() if layout == "reversed" else x, weight, bias])


@parametrize("capability", [(7, 0), (7, 5), (8, 0), (9, 0)])
def test_fused_kernels_require_compute_capability_8(capability):
    with mock.patch("torch.cuda.get_device_capability", return_value=capability):
        supported = dropout_linear._supports_fused_matmul.__wrapped__(torch.device("cuda", 0))
    assert supported == (capability[0] >= 8 or bool(torch.version.hip))


def test_unsupported_device_uses_torch_matmul_with_the_same_mask(device):
    backend = Backend("default", device)
    inputs = [
        t.requires_grad_()
        for t in make_operands(backend, (9, 24), 8, make_tensor=make_small_integers)
    ]
    with mock.patch.object(dropout_linear, "_supports_fused_matmul", return_value=False):
        assert_exact(backend, inputs)
        with profile(activities=[ProfilerActivity.CPU]) as trace:
            rk.dropout_linear(*inputs).sum().backward()
    names = [event.name for event in trace.events()]
    assert (names.count("aten::addmm"), names.count("aten::mm")) == (1, 2)


@given(
    rows=st.integers(1, 300),
    width=st.integers(1, 2200),
    out_features=st.integers(1, MAX_FUSED_OUT_FEATURES),
    layout=st.sampled_from(["contiguous", "padded_rows", "odd_offset"]),
)
@pytest.mark.native
def test_arbitrary_sizes(rows, width, out_features, layout):
    backend = Backend("default")
    x, *weight_and_bias = make_operands(
        backend, (rows, width), out_features, make_tensor=make_small_integers
    )
    assert_exact(backend, [to_layout(x, layout), *weight_and_bias])


@pytest.mark.native
@parametrize("out_features", [1, 7, 16, 17, 40, MAX_FUSED_OUT_FEATURES])
@parametrize("shape", [(1, 1), (9, 3), (70, 33), (17, 131), (41, 1101)])
@parametrize("has_infinities", [False, True])
def test_bfloat16_operands_are_rounded_once(shape, out_features, has_infinities):
    """Each reduced dimension is odd in some case, and the float32 sums are exact."""
    backend = Backend("default")
    x, weight, bias = make_operands(backend, shape, out_features, (BF16, BF16), make_small_integers)
    if has_infinities:
        x[::4, -1] = weight[-1, 0] = torch.inf
    inputs = to_layout(x, "padded_rows"), weight, bias
    results, operands = run_and_get_operands(backend, inputs, 0.5, make_small_integers)
    expected = [tensor.bfloat16() for tensor in compute_expected(*operands)]
    torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
def test_positions_past_32_bits(device):
    rows, width, key = 2**22 + 5, 1027, rk.new_key(0, device=device)
    x = torch.ones(width, device=device).expand(rows, width)
    weight = make_small_integers((1, width), FP32, device, 0).requires_grad_()
    last = rk.dropout_linear(x, weight, key=key)[-1, 0]
    first, skipped = divmod((rows - 1) * width, stream.GROUP_SIZE)
    factors = (
        2.0
        * stream.generate_keep_mask(key, 0.5, skipped + width, first * stream.GROUP_SIZE)[skipped:]
    )
    assert last == weight[0] @ factors
    assert torch.equal(torch.autograd.grad(last, weight)[0][0], factors)


@parametrize("dtypes", DTYPES)
@parametrize("out_features", [12, UNFUSED_OUT_FEATURES])
def test_accuracy(backend, dtypes, out_features):
    rows, width = 150, 72
    inputs = make_operands(backend, (rows, width), out_features, dtypes)
    results, operands = run_and_get_operands(backend, inputs, 0.1)
    exact, sizes = (
        compute_expected(*operands),
        compute_expected(*(operand.abs() for operand in operands)),
    )
    # The unfused path also rounds the dropped input and the unmasked gradient of x.
    is_fused = (
        backend.name != "reference"
        and out_features != UNFUSED_OUT_FEATURES
        and dtypes in DTYPES[:-2]
    )
    unfused_error = 0 if is_fused else 2 * torch.finfo(dtypes[1]).eps
    for actual, expected, size, term_count in zip(
        results, exact, sizes, (width, out_features, rows, rows), strict=True
    ):
        compute_eps = torch.finfo(FP64 if actual.dtype == FP64 else FP32).eps
        assert_rounded_once(
            backend, actual, expected, size, term_count / 2 + 3 + unfused_error / compute_eps
        )


@parametrize("out_features", [4, UNFUSED_OUT_FEATURES])
@parametrize("input_index", [0, 1, 2])
def test_single_input_requires_grad(backend, out_features, input_index):
    inputs = make_operands(backend, (70, 24), out_features, make_tensor=make_small_integers)
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]

    def function(*inputs):
        return rk.dropout_linear(*inputs, key=backend.key())

    expected = compute_output_and_gradients(function, leaves)[1 + input_index]
    _, actual = compute_output_and_gradients(
        lambda leaf: function(*inputs[:input_index], leaf, *inputs[input_index + 1 :]),
        [leaves[input_index]],
    )
    assert torch.equal(actual, expected)


@parametrize("out_features", [3, UNFUSED_OUT_FEATURES])
@parametrize("order", [(1, 0, 2), (0, 2, 1)])
def test_first_and_second_derivatives_of_permuted_input(out_features, order):
    x, weight, _ = make_operands(Backend("default"), (3, 3, 3), out_features, (FP64, FP64))

    def function(x, weight):
        return rk.dropout_linear(x.permute(order), weight, p=0.3, key=rk.new_key(0))

    inputs = x.requires_grad_(), weight.requires_grad_()
    assert gradcheck(function, inputs, fast_mode=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


@parametrize("sizes", [(0, 8, 4), (3, 0, 4), (3, 8, 0)])
def test_empty_operands(backend, sizes):
    rows, width, out_features = sizes
    inputs = [t.requires_grad_() for t in make_operands(backend, (2, rows, width), out_features)]
    torch.testing.assert_close(
        compute_output_and_gradients(rk.dropout_linear, inputs),
        compute_output_and_gradients(F.linear, inputs),
    )


@parametrize("p", [0.5, 1.0])
@parametrize("input_index", [0, 1])
def test_nan_and_infinity_propagate_as_in_unfused_ops(backend, p, input_index):
    inputs, key = make_operands(backend, (5, 21), 3, make_tensor=make_small_integers), backend.key()
    inputs[input_index][1, 4], inputs[input_index][2, 20] = torch.nan, torch.inf
    inputs = [tensor.requires_grad_() for tensor in inputs]
    actual = compute_output_and_gradients(lambda *t: rk.dropout_linear(*t, p, key=key), inputs)
    expected = compute_output_and_gradients(
        lambda x, *weight_and_bias: F.linear(rk.dropout(x, p, key=key), *weight_and_bias), inputs
    )
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.native
@parametrize("shape", [(700, 200), (140, 2100)])
def test_results_do_not_depend_on_threads(shape, set_threads):
    inputs, results = (
        [t.requires_grad_() for t in make_operands(Backend("default"), shape, 8)[:2]],
        [],
    )
    for threads in 1, 2, 5:
        set_threads(threads)
        results.append(
            compute_output_and_gradients(
                lambda *t: rk.dropout_linear(*t, key=rk.new_key(0)), inputs
            )
        )
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@parametrize("out_features", [16, UNFUSED_OUT_FEATURES])
@parametrize("compiled", [False, True])
@parametrize("autocast", [False, True])
def test_layers_share_one_saved_input(out_features, compiled, autocast):
    x = make_random_tensor((256, 8), FP32 if autocast else BF16).requires_grad_()
    weights, saved = (
        [make_random_tensor((out_features, 8), seed=i).requires_grad_() for i in range(3)],
        set(),
    )

    def function(x):
        return sum(rk.dropout_linear(x, weight) for weight in weights)

    def record_saved(tensor):
        if tensor.numel() > weights[0].numel():
            saved.add(tensor.data_ptr())
        return tensor

    torch.compiler.reset()
    call = torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function
    with (
        torch.autograd.graph.saved_tensors_hooks(record_saved, lambda tensor: tensor),
        torch.autocast("cpu", enabled=autocast),
    ):
        call(x)
    assert saved == {x.data_ptr()}


@parametrize("view", ["contiguous", "sequence_first", "padded_rows"])
def test_fused_kernel_does_not_allocate_the_dropped_input(view):
    x, weight = (
        make_random_tensor((8, 64, 512), BF16),
        make_random_tensor((16, 512)).requires_grad_(),
    )
    if view != "contiguous":
        x = x.transpose(0, 1) if view == "sequence_first" else to_layout(x, "padded_rows")
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        rk.dropout_linear(x, weight).sum().backward()
    assert max(event.self_cpu_memory_usage for event in trace.events()) <= x.nbytes // 4


@parametrize("out_features", [4, UNFUSED_OUT_FEATURES])
def test_autocast_around_backward_has_no_effect(out_features):
    inputs = [t.requires_grad_() for t in make_operands(Backend("default"), (9, 24), out_features)]
    out = rk.dropout_linear(*inputs)
    expected = torch.autograd.grad(out, inputs, out, retain_graph=True)
    with torch.autocast("cpu"):
        actual = torch.autograd.grad(out, inputs, out)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_default_generator_gives_the_dropout_mask():
    module, x = rk.nn.DropoutLinear(24, 5, p=0.25), make_random_tensor((7, 24))
    torch.manual_seed(3)
    expected = F.linear(rk.dropout(x, 0.25), module.weight, module.bias)
    torch.manual_seed(3)
    torch.testing.assert_close(module(x), expected)


def test_module_equals_linear_in_eval():
    module, linear, x = (
        rk.nn.DropoutLinear(24, 5).eval(),
        torch.nn.Linear(24, 5),
        make_random_tensor((7, 24)),
    )
    module.load_state_dict(linear.state_dict())
    assert torch.equal(module(x.bfloat16()), linear(x.bfloat16().float()))
    assert repr(module) == "DropoutLinear(in_features=24, out_features=5, bias=True, p=0.5)"


def test_exports_as_aten_ops():
    graph = torch.export.export(rk.nn.DropoutLinear(8, 2), (torch.ones(3, 8),)).graph
    assert {"aten.dropout.default", "aten.linear.default"} <= {str(n.target) for n in graph.nodes}


X, W = torch.ones(3, 8), torch.ones(2, 8)


@pytest.mark.parametrize(
    "error, message, call",
    [
        (TypeError, "x must have one of the dtypes", lambda: rk.dropout_linear(X.long(), W)),
        (TypeError, "weight must be a tensor", lambda: rk.dropout_linear(X, None)),
        (ValueError, "at least one dimension", lambda: rk.dropout_linear(X[0, 0], W)),
        (ValueError, r"shape \(out_features, in_features\)", lambda: rk.dropout_linear(X, W[0])),
        (ValueError, r"weight must have shape \(8, 8\)", lambda: rk.dropout_linear(X, W.t())),
        (ValueError, "input's device", lambda: rk.dropout_linear(X, W.to("meta"))),
        (ValueError, r"bias must have shape \(2,\)", lambda: rk.dropout_linear(X, W, W[0])),
        (TypeError, "bias must have one of", lambda: rk.dropout_linear(X, W, W[:, 0].half())),
        (ValueError, "between 0 and 1", lambda: rk.dropout_linear(X, W, p=1.5, training=False)),
        (ValueError, "p must have one element", lambda: rk.dropout_linear(X, W, p=W[0])),
        (ValueError, "key must have shape", lambda: rk.dropout_linear(X, W, key=W[0].long())),
        (ValueError, "between 0 and 1", lambda: rk.nn.DropoutLinear(8, 2, p=-0.1)),
    ],
)
def test_invalid_input_raises_without_advancing_the_generator(error, message, call):
    state = torch.get_rng_state()
    with pytest.raises(error, match=message):
        call()
    assert torch.equal(torch.get_rng_state(), state)


def test_cpu_kernel_rejects_too_many_out_features():
    out, weight = torch.empty(3, UNFUSED_OUT_FEATURES), torch.ones(UNFUSED_OUT_FEATURES, 8)
    with pytest.raises(ValueError, match="too many rows"):
        cpu_kernels.dropout_linear(out, out, X, weight, None, rk.new_key(0), 0.5, 0)
