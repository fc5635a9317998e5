"""Properties that every op must have, parametrized over the table in support/cases.py."""

import gc

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.multiprocessing.reductions import StorageWeakRef
from torch.profiler import ProfilerActivity, profile

import regkernels as rk

from ..support.cases import compute_output_and_gradients, parametrize_cases
from ..support.replayed_calls import WARMUP_CALLS
from ..support.tensors import WRITABLE_LAYOUTS, parametrize, to_layout

in_place_cases = parametrize_cases(lambda case: case.in_place)
p_cases = parametrize_cases(lambda case: case.takes_p)


@parametrize_cases()
def test_gradients_match_finite_differences(backend, case):
    key, inputs = backend.key(), case.make_inputs(torch.float64, backend.device)
    assert gradcheck(lambda *inputs: case.call(*inputs, key=key), inputs, fast_mode=True)
    assert gradgradcheck(lambda *inputs: case.call(*inputs, key=key), inputs, fast_mode=True)


@parametrize_cases()
def test_forward_mode_and_batched_gradients(case):
    key = rk.new_key(0)
    assert gradcheck(
        lambda *inputs: case.call(*inputs, key=key),
        case.make_inputs(torch.float64),
        check_forward_ad=True,
        check_batched_grad=True,
        fast_mode=True,
    )


@parametrize_cases()
@pytest.mark.native
def test_results_do_not_depend_on_threads(case, set_threads):
    shapes = [(*(size * 5 + 1 for size in shape),) for shape in case.shapes]
    inputs, key, results = case.make_inputs(shapes=shapes), rk.new_key(0), []
    for threads in 1, 2, 5:
        set_threads(threads)
        results.append(compute_output_and_gradients(lambda *x: case.call(*x, key=key), inputs))
    # The results of PyTorch's matmul and reductions do depend on the thread count.
    tolerances = {} if case.is_product else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(results[1:], results[:1] * 2, **tolerances)


@pytest.fixture
def _disable_garbage_collector():
    gc.disable()
    yield
    gc.enable()


@parametrize_cases()
@pytest.mark.usefixtures("_disable_garbage_collector")
def test_no_cache_keeps_a_tensor_alive(backend, case):
    # No other test has these shapes, so the first call fills every cache.
    shapes = [[size + 1 for size in shape] for shape in case.shapes]

    def run():
        inputs = case.make_inputs(device=backend.device, shapes=shapes)
        tensors = [*inputs, *compute_output_and_gradients(case.call, inputs)]
        return [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]

    references = [run() for _ in range(1 if backend.interpreted else WARMUP_CALLS)]
    if backend.interpreted:
        gc.collect(0)  # The interpreter has reference cycles.
    assert all(reference.expired() for call in references for reference in call)


# The sizes that an op rejects when they are 0: the class count, and the pooled dimensions.
REQUIRED_SIZES = {"cross_entropy": {24}, "fractional_pool": {6, 8}, "stochastic_pool": {6, 8}}


@parametrize_cases()
def test_zero_size_dimension_matches_the_reference_or_raises(backend, case):
    key = backend.key()

    def run(inputs):
        return compute_output_and_gradients(lambda *inputs: case.call(*inputs, key=key), inputs)

    # Dimensions of equal size are set to 0 together, so that the inputs remain compatible.
    for zeroed_size in sorted(set().union(*case.shapes)):
        shapes = [[size * (size != zeroed_size) for size in shape] for shape in case.shapes]
        inputs = case.make_inputs(device=backend.device, shapes=shapes)
        if zeroed_size in REQUIRED_SIZES.get(case.name, ()):
            with pytest.raises(ValueError, match=r"must .* got .*\b0\b"):
                run(inputs)
            continue
        actual = run(inputs)
        with rk.use_backend("reference"):
            torch.testing.assert_close(actual, run(inputs))


@in_place_cases
@parametrize("layout", WRITABLE_LAYOUTS)
def test_in_place_equals_out_of_place(backend, case, layout):
    key, inputs = backend.key(), case.make_inputs(torch.bfloat16, backend.device)

    def run(x, *other_inputs, inplace):
        hidden = to_layout(x, layout)
        version = hidden._version
        out = case.call(hidden, *other_inputs, key=key, inplace=inplace)
        assert (out is hidden) == inplace and (hidden._version > version) == inplace
        return out

    expected = compute_output_and_gradients(lambda *x: run(*x, inplace=False), inputs)
    actual = compute_output_and_gradients(lambda *x: run(*x, inplace=True), inputs)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@in_place_cases
def test_in_place_writes_only_its_own_elements(backend, case):
    x, *other_inputs = case.make_inputs(device=backend.device, grad=False)
    view = to_layout(x, "every_other")
    case.call(view, *other_inputs, inplace=True)
    assert not view._base[..., 1::2].any()


@in_place_cases
def test_in_place_allocates_no_full_size_tensor(case):
    inputs = case.make_inputs(
        grad=False, shapes=[(8, 8, 64, 64)[-len(shape) :] for shape in case.shapes]
    )
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        case.call(*inputs, inplace=True)
    assert max(event.cpu_memory_usage for event in trace.events()) <= inputs[0].nbytes // 16


@in_place_cases
def test_in_place_increments_the_version_counter(case):
    x, *other_inputs = case.make_inputs(grad=False)
    weight = torch.ones_like(x, requires_grad=True)
    product = weight * x
    case.call(x, *other_inputs, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def clone_in_inference_mode(x):
    with torch.inference_mode():
        return x.clone()


@in_place_cases
@pytest.mark.parametrize(
    "make_input, error, message",
    [
        (lambda x: x, ValueError, "leaf"),
        (lambda x: x[:], ValueError, "leaf"),
        (lambda x: x.detach()[:1].expand(x.shape), ValueError, "share memory"),
        (lambda x: x.detach().as_strided(x.shape, [1] * x.dim()), ValueError, "share memory"),
        (clone_in_inference_mode, ValueError, "inference"),
        (lambda x: torch.stack([x, x]).unbind()[0], RuntimeError, "multiple views"),
    ],
    ids=["leaf", "view_of_leaf", "expanded", "overlapping", "inference", "unbound"],
)
def test_rejected_in_place_call_does_not_modify_the_input(case, make_input, error, message):
    x, *other_inputs = case.make_inputs()
    x = make_input(x)
    before = x.data.clone()
    with pytest.raises(error, match=message):
        case.call(x, *other_inputs, inplace=True)
    assert torch.equal(x.data, before)


@p_cases
@pytest.mark.parametrize("options", [{"p": 0.0}, {"p": 0}, {"training": False}], ids=str)
def test_disabled_op_does_not_advance_the_generator(case, options):
    inputs, state = case.make_inputs(torch.bfloat16), torch.get_rng_state()
    out = case.call(*inputs, **options)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(out, case.call(*inputs, p=0.0))
    if len(inputs) == 1 and case.is_linear:
        assert out is inputs[0]


@p_cases
def test_backward_uses_the_p_of_the_forward_pass(backend, case):
    key, inputs = backend.key(), case.make_inputs(torch.float64, backend.device)
    p = torch.tensor(0.3, dtype=torch.float64, device=backend.device)

    def run_and_update_p(*inputs):
        out = case.call(*inputs, p=p, key=key)
        p.fill_(0.9)
        return out

    expected = compute_output_and_gradients(lambda *x: case.call(*x, p=0.3, key=key), inputs)
    torch.testing.assert_close(compute_output_and_gradients(run_and_update_p, inputs), expected)


@parametrize_cases()
def test_negative_views_and_zero_tensors(case):
    (x, *other_inputs), key = case.make_inputs(), rk.new_key(0)
    negated = torch.complex(x, x).conj().imag
    assert negated.is_neg()
    assert torch.equal(
        case.call(negated, *other_inputs, key=key), case.call(-x, *other_inputs, key=key)
    )
    # The gradient of sgn is a zero tensor with no memory.
    case.call(x, *other_inputs).sgn().sum().backward()
    assert not x.grad.any()
