"""A replayed call must be indistinguishable from the same call in Python."""

import contextlib
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import regkernels as rk
from regkernels._dispatch.replay import replay_calls
from regkernels._utils.call_recorder import record_call

from ..support.cases import parametrize_cases
from ..support.replayed_calls import (
    CALLS,
    ROWS,
    WARMUP_CALLS,
    Call,
    assert_identical,
    disable_replay,
    forbid_python_dispatch,
    run_call,
    warm_up,
)
from ..support.tensors import parametrize

pytestmark = pytest.mark.oldest_torch

DROPOUT, LOSS = CALLS["dropout"], CALLS["loss"]


def assert_replay_matches_python(call, **options):
    with call.activate(options.get("device", "cpu")):
        warm_up(call, **options)
        for seed, p in (1, 0.3), (2, 0.7):
            with disable_replay():
                expected = run_call(call, seed, p, **options)
            with forbid_python_dispatch():
                assert_identical(run_call(call, seed, p, **options), expected)


def assert_matches_python(call, p=0.5, **options):
    """Covers the calls before the recording, the recording, and the calls after it."""
    with disable_replay():
        expected = run_call(call, 1, p, **options)
    for _ in range(WARMUP_CALLS + 1):
        assert_identical(run_call(call, 1, p, **options), expected)


@parametrize("name", CALLS)
@parametrize("mode", ["grad", "no_grad", "autocast"])
def test_replay_matches_python(device, name, mode):
    call, device_type = CALLS[name], torch.device(device).type
    with torch.autocast(device_type, torch.bfloat16, enabled=mode == "autocast"):
        if (mode, device_type) == ("autocast", "cpu") and "attention" in name:
            with call.activate():  # It disables autocast for its matmuls, so it runs in Python.
                assert_matches_python(call)
        else:
            assert_replay_matches_python(call, device=device, requires_grad=mode != "no_grad")


@parametrize_cases()
@parametrize("inplace", [False, True])
def test_every_op_matches_python_with_new_inputs_and_rate(device, case, inplace):
    def call_op(p, x, *other_inputs):
        options = {"p": p} if case.takes_p else {}
        options |= {"inplace": True} if inplace and case.in_place else {}
        return case.call(x * 1, *other_inputs, **options)

    call = Call(call_op, case.shapes)
    warm_up(call, device=device)
    with disable_replay():
        expected = run_call(call, 1, 0.6, device=device)
    assert_identical(run_call(call, 1, 0.6, device=device), expected)


def test_invalid_permutation_after_recording_does_not_advance_the_generator():
    x, perm = torch.ones(3, 2), torch.arange(3)
    for _ in range(WARMUP_CALLS):
        rk.mixup(x, perm=perm)
    state = torch.get_rng_state()
    with pytest.raises(ValueError, match="perm must"):
        rk.mixup(x, perm=perm * 0)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@parametrize("name", ["cuda", "triton"])
def test_replay_uses_the_current_stream_and_is_capturable(name):
    with rk.use_backend(name):
        assert_replay_matches_python(DROPOUT, device="cuda")
        x, stream = torch.zeros(2**20, device="cuda"), torch.cuda.Stream()
        for _ in range(WARMUP_CALLS):
            rk.dropout(x, 0.5)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream), forbid_python_dispatch():
            torch.cuda._sleep(10**8)
            y = rk.dropout(x.fill_(1), 0.5)
        torch.cuda.synchronize()
        assert y.max() == 2
        with ThreadPoolExecutor(1) as pool, forbid_python_dispatch():
            assert pool.submit(rk.dropout, x, 0.5).result().max() == 2
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = rk.dropout(x, 0.5)
        graph.replay()
        first = y.clone()
        graph.replay()
        assert not torch.equal(first, y)


@parametrize("p", [0.0, 1.0, 1, torch.tensor(0.25), torch.full((16,), 0.25)])
def test_other_rates_have_their_own_plans(p):
    warm_up(DROPOUT)
    assert_matches_python(DROPOUT, p)


def test_invalid_arguments_raise_after_recording():
    warm_up(DROPOUT)
    for p in -0.1, 1.5, float("nan"):
        with pytest.raises(ValueError, match="p must"):
            run_call(DROPOUT, 0, p)
    warm_up(CALLS["inplace"])
    leaf, state = torch.ones(ROWS, requires_grad=True), torch.get_rng_state()
    with pytest.raises(ValueError, match="leaf"):
        rk.dropout(leaf, 0.5, inplace=True)
    assert leaf.eq(1).all() and torch.equal(torch.get_rng_state(), state)


def test_inplace_replay_increments_the_version():
    x = torch.ones(ROWS)
    for count in range(1, WARMUP_CALLS + 2):
        assert rk.dropout(x, 0.5, inplace=True) is x and x._version == count


def test_inplace_add_copies_an_overlapping_residual():
    call = Call(lambda p, x, y: rk.dropout_add(x * 1, y.mT, p, inplace=True), ((8, 8),) * 2)
    warm_up(call)
    overlapping = Call(lambda p, x: rk.dropout_add(y := x * 1, y.mT, p, inplace=True), ((8, 8),))
    assert_matches_python(overlapping)


def test_rate_that_is_the_same_object_as_a_constant():
    labels, smoothing = torch.arange(4), 0.3
    options = {"perm": labels.flip(0), "label_smoothing": smoothing}
    call = Call(lambda p, x: rk.cross_entropy(x, labels, lam=p, **options), LOSS.shapes)
    for _ in range(WARMUP_CALLS):
        run_call(call, 0, smoothing)
    assert_matches_python(call, 0.6)


class _CountingFunctionMode(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


class _CountingDispatchMode(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


@parametrize("mode_class", [_CountingFunctionMode, _CountingDispatchMode])
def test_mode_observes_the_same_calls(mode_class):
    warm_up(DROPOUT)
    with disable_replay(), mode_class() as expected:
        run_call(DROPOUT, 0, 0.3)
    with mode_class() as actual:
        run_call(DROPOUT, 0, 0.3)
    assert actual.count == expected.count


CONTEXTS = {
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "reference": lambda: rk.use_backend("reference"),
    "autocast": lambda: torch.autocast("cpu"),
    "hooks": lambda: torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone),
    "anomaly": lambda: torch.autograd.set_detect_anomaly(True),
    "no_torch_function": torch._C.DisableTorchFunction,
}


@parametrize("name", CONTEXTS)
@parametrize("is_recorded_inside", [False, True])
def test_context_changes_between_calls(name, is_recorded_inside):
    contexts = [contextlib.nullcontext, CONTEXTS[name]]
    for context in reversed(contexts) if is_recorded_inside else contexts:
        with context():
            assert_matches_python(DROPOUT)
            assert_matches_python(LOSS)


def test_autocast_dtype_selects_the_plan():
    for dtype in torch.bfloat16, torch.float16, None:
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            assert_matches_python(CALLS["shared_dropconnect"])


def test_forced_backend_is_not_bypassed():
    warm_up(DROPOUT)
    with rk.use_backend("cuda"), pytest.raises(RuntimeError, match="cannot run"):
        run_call(DROPOUT, 0, 0.3)


class _Subclass(torch.Tensor):
    pass


@parametrize(
    "function",
    [
        lambda p, x: rk.dropout(x.as_subclass(_Subclass), p),
        lambda p, x: rk.dropout(torch._neg_view(x), p),
        lambda p, x: rk.dropout(x, p, key=rk.new_key()),
        lambda p, x: rk.dropout(x, p, training=False) * 1,
        lambda p, x: torch.func.jvp(lambda y: rk.dropout(y, p), (x,), (x,)),
        lambda p, x: torch.autograd.grad(rk.dropout(x, p), x, x * x, create_graph=True),
        lambda p, x: checkpoint(lambda y: LOSS.function(p, y[0].sin()), x, use_reentrant=False),
        lambda p, x: checkpoint(lambda y: rk.dropout(y, p).sin(), x, use_reentrant=False),
    ],
)
def test_other_features_after_recording(function):
    warm_up(DROPOUT)
    assert_matches_python(Call(function, (ROWS,)))


def test_modified_saved_tensor_raises():
    warm_up(LOSS)
    logits = LOSS.make_inputs(0)[0] * 1
    with forbid_python_dispatch():
        loss = LOSS.function(0.3, logits)
    logits.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_compiled_function_and_autograd_after_recording():
    warm_up(DROPOUT)
    (x,), key = DROPOUT.make_inputs(0), rk.new_key(0)
    compiled = torch.compile(rk.dropout, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x, 0.3, key=key), rk.dropout(x, 0.3, key=key))
    with forbid_python_dispatch():
        y = rk.dropout(x, 0.3)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        y.sum().backward()
    torch.testing.assert_close(x.grad * x, y)


def test_threads_share_plans():
    def check_calls(seed):
        x, key = torch.rand(2**12) + 1, rk.new_key(seed)
        expected = rk.reference.dropout(x, 0.5, key)
        return all(torch.equal(rk.dropout(x, 0.5, key=key), expected) for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(check_calls, range(8)))


def test_no_tensor_outlives_a_call():
    gc.disable()
    try:
        for _ in range(WARMUP_CALLS + 1):
            (x,) = LOSS.make_inputs(0)
            loss = LOSS.function(0.3, x)
            loss.backward()
            references = [weakref.ref(tensor) for tensor in (x, x.grad, loss)]
            del x, loss
            assert all(reference() is None for reference in references)
    finally:
        gc.enable()


def test_temporary_is_freed_after_its_last_use():
    references, live_counts = [], []

    def observe(x):
        live_counts.append(sum(reference() is not None for reference in references))
        references.append(weakref.ref(x))

    @replay_calls()
    def function(x):
        record_call(observe, x + 1)
        record_call(observe, x + 2)

    for _ in range(WARMUP_CALLS):
        function(torch.ones(1))
    assert live_counts == [0] * 2 * WARMUP_CALLS


OFFSET = torch.zeros(())


def _multiply_under_autocast(x):
    with torch.autocast("cpu"):
        return x[None] @ x[:, None]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * x.sum().item(), "float that may differ"),
        (lambda x: x.new_ones(len(x.nonzero())), "nonzero"),
        (lambda x: x.new_ones(len(x[x > 0])), "__getitem__"),
        (lambda x: x + OFFSET, "not among its arguments"),
        (lambda x: x * x.is_leaf, "bool that may differ"),
        (_multiply_under_autocast, "autocast"),
    ],
)
def test_call_with_hidden_inputs_is_rejected(function, reason):
    decorated = replay_calls()(function)
    for seed in range(WARMUP_CALLS + 2):
        x = torch.arange(16.0).sub(seed).relu()
        assert_identical([decorated(x)], [function(x)])
    assert reason in decorated.plan_cache.last_rejection
