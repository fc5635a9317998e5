"""Test inputs in every dtype and memory layout, and accuracy assertions."""

import pytest
import torch

FLOAT_DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
IMAGE_DTYPES = [*FLOAT_DTYPES, torch.uint8]


def parametrize(name, values):
    """`pytest.mark.parametrize` for one parameter, with readable ids."""

    def format_id(value):
        # A function's repr has its address, which differs between xdist workers.
        return str(getattr(value, "__name__", value)).removeprefix("torch.").replace(" ", "")

    return pytest.mark.parametrize(name, values, ids=format_id)


def make_random_tensor(shape, dtype=torch.float32, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    if dtype == torch.uint8:
        return torch.randint(1, 256, shape, generator=generator, dtype=dtype).to(device)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(device, dtype)


def _copy_in_order(x, order):
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def _copy_with_padding(x, step, extra):
    padded = x.new_zeros((*x.shape[:-1], x.shape[-1] * step + extra))
    return padded[..., : x.shape[-1] * step : step].copy_(x)


LAYOUTS = {
    "contiguous": lambda x: x.clone(),
    "channels_last": lambda x: _copy_in_order(x, [0, *range(2, x.dim()), 1][: x.dim()]),
    "reversed": lambda x: _copy_in_order(x, list(range(x.dim()))[::-1]),
    "odd_offset": lambda x: x.new_zeros(x.numel() + 1)[1:].view(x.shape).copy_(x),
    "padded_rows": lambda x: _copy_with_padding(x, 1, 16),
    "every_other": lambda x: _copy_with_padding(x, 2, 1),
    "expanded": lambda x: x[:1].clone().expand(x.shape),
}
WRITABLE_LAYOUTS = [name for name in LAYOUTS if name != "expanded"]


def to_layout(x, layout):
    return LAYOUTS[layout](x)


def assert_rounded_once(backend, actual, exact, magnitude=None, steps=3):
    """Asserts that `actual` is within `steps` float32 operations and one rounding of `exact`.

    `exact` is a float64 result. If terms can cancel, `magnitude` is the sum of their absolute
    values.
    """
    assert actual.shape == exact.shape
    dtype, actual, exact = actual.dtype, actual.detach().cpu().double(), exact.detach().cpu()
    magnitude = exact.abs() if magnitude is None else magnitude.detach().cpu()
    compute_eps = torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32).eps
    if dtype == torch.uint8:
        rounding = 0.5
    else:
        info = torch.finfo(dtype)
        # Triton's interpreter truncates to bf16 where a GPU rounds.
        ulps = 1.0 if backend.interpreted and dtype == torch.bfloat16 else 0.5
        binade = 2.0 ** exact.abs().clamp(min=info.tiny).log2().floor()
        rounding = ulps * info.eps * binade
    error = (actual - exact).abs()
    exceeds_tolerance = ~(error <= rounding + steps * compute_eps * magnitude)
    assert not exceeds_tolerance.any(), (
        f"{int(exceeds_tolerance.sum())} of {exceeds_tolerance.numel()} elements exceed the"
        f" tolerance; first at {exceeds_tolerance.nonzero()[0].tolist()}:"
        f" {actual[exceeds_tolerance][0].item()}, expected {exact[exceeds_tolerance][0].item()}"
    )


def assert_matches_float64(backend, op, exact_op, inputs, magnitude_op=None, steps=3):
    """Compares `op(*inputs)` and its gradients with `exact_op` on float64 copies on the CPU.

    The output gradient may have different strides than the output. `magnitude_op`, applied to
    absolute values, bounds the terms of every sum; it defaults to `exact_op`.
    """

    def run(function, tensors, grad):
        tensors = [t.detach().requires_grad_(grad is not None) for t in tensors]
        out = function(*tensors)
        return [out, *(torch.autograd.grad(out, tensors, grad.to(out)) if grad is not None else ())]

    originals = [t.clone() for t in inputs]
    inputs_float64 = [copy_with_strides_of(t.cpu().double(), t) for t in inputs]
    grad = None
    if inputs[0].is_floating_point():
        grad = make_random_tensor(exact_op(*inputs_float64).shape, inputs[0].dtype, seed=99)
        grad = to_layout(grad, "reversed" if grad.numel() % 2 else "contiguous")
    exact = run(exact_op, inputs_float64, grad)
    bounds = run(
        magnitude_op or exact_op,
        [copy_with_strides_of(t.abs(), t) for t in inputs_float64],
        grad if grad is None else grad.abs(),
    )
    actual = run(op, inputs, grad)
    for result, expected, bound in zip(actual, exact, bounds, strict=True):
        assert_rounded_once(backend, result, expected, bound.abs(), steps)
    assert all(torch.equal(t, b) for t, b in zip(inputs, originals, strict=True))
    return actual[0]


def copy_with_strides_of(values, like):
    """Copies `values` to a tensor with the strides of `like`, so that both get the same mask."""
    storage_size = 1 + sum(
        (size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True)
    )
    out = values.new_zeros(max(storage_size, 0) if like.numel() else 0).as_strided(
        like.shape, like.stride()
    )
    unique_elements = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in like.stride())
    out[unique_elements] = values[unique_elements]
    return out


def assert_rate(observed, expected, trials, sigmas=5.0):
    """Asserts that a binomial rate is within `sigmas` standard deviations of `expected`.

    The default has a false positive rate of 1 in 1.7 million.
    """
    bound = sigmas * (expected * (1 - expected) / trials) ** 0.5
    assert torch.as_tensor(abs(observed - expected) <= bound + 1e-12).all(), (observed, expected)


def assert_as_accurate_as_pytorch(backend, op, composition, inputs):
    """Compares the errors against float64 of `op` and of its unfused `composition`.

    For each output and gradient, the maximum error must be at most twice that of `composition` in
    float32 rounded once, plus two float32 roundings. Both functions return a tensor or a tuple;
    `composition` runs on the CPU.
    """

    def run(function, tensors, dtypes=None):
        tensors = [t.detach().requires_grad_() for t in tensors]
        outputs = function(*tensors)
        outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
        dtypes = dtypes or [out.dtype for out in outputs]
        grads = [
            make_random_tensor(out.shape, dtypes[i], seed=90 + i).to(out)
            for i, out in enumerate(outputs)
        ]
        return outputs + list(torch.autograd.grad(outputs, tensors, grads, materialize_grads=True))

    actual = run(op, inputs)
    dtypes = [result.dtype for result in actual]
    exact, float32_results = (
        run(composition, [copy_with_strides_of(t.cpu().to(dtype), t) for t in inputs], dtypes)
        for dtype in (torch.float64, torch.float32)
    )
    for index, (result, expected, float32_result) in enumerate(
        zip(actual, exact, float32_results, strict=True)
    ):
        assert result.shape == expected.shape
        if result.numel() == 0:
            continue
        max_magnitude = expected.abs().max()
        if inputs[0].dtype == torch.float64:
            tolerance = 2.0**-44 * max_magnitude
        else:
            baseline_error = (float32_result.to(result.dtype).double() - expected).abs().max()
            tolerance = 2 * baseline_error + 2 * torch.finfo(torch.float32).eps * max_magnitude
            if backend.interpreted and result.dtype == torch.bfloat16:
                tolerance += torch.finfo(result.dtype).eps * max_magnitude
        error = (result.cpu().double() - expected).abs().max()
        assert error <= tolerance, f"result {index} has error {error}, tolerance {tolerance}"
