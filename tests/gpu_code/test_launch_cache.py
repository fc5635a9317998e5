"""Tests the cache that records a launcher once per signature and replays its launches."""

import importlib
import inspect
from unittest import mock

import pytest
import torch

import regkernels as rk
from regkernels._utils.types import KeyWords, Rate
from regkernels.backends import cpu_kernels, loading

from ..support.backends import CPU, TRITON, override_cpu_kernels
from ..support.cases import compute_output_and_gradients, parametrize_cases
from ..support.tensors import make_random_tensor, parametrize, to_layout

pytest.importorskip("triton")
launching = importlib.import_module("regkernels._triton.launching")

pytestmark = pytest.mark.oldest_torch
triton_only = pytest.mark.parametrize("backend", TRITON, indirect=True)


def make_counting_launcher(body=lambda out, x, p: None):
    """Returns a cached dropout launcher, and a list with one item per run of its Python body."""
    runs, dropout = [], inspect.unwrap(loading.load_triton().dropout)

    def launcher(out, x, key, p: Rate, offset):
        runs.append(None)
        body(out, x, p)
        dropout(out, x, key, p, (), (), offset, True)

    return launching.cache_launches(launcher), runs


def compute_expected(x, key_words, p, offset=0):
    key = torch.tensor(key_words[:2])
    kept = rk.reference.stream.generate_keep_mask(key, p, x.numel(), offset).view(x.shape)
    return (x.cpu() * kept / (1 - p)).to(x.device)


@triton_only
def test_replay_uses_new_tensors_keys_rates_and_offsets(backend):
    launcher, runs = make_counting_launcher()
    calls = [((1, 16), 0.5, 0), ((-(2**63), 2**31 + 5), 0.25, 2**40), ((-1, 0), 0.75, 8)]
    for seed, (key_words, p, offset) in enumerate(calls):
        x = make_random_tensor((64,), device=backend.device, seed=seed)
        out = torch.empty_like(x)
        launcher(out, x, KeyWords(*key_words, x.device), p, offset=offset)
        torch.testing.assert_close(out, compute_expected(x, key_words, p, offset))
    assert len(runs) == 1


@triton_only
def test_new_signature_creates_new_plan(backend):
    launcher, runs = make_counting_launcher()
    base = make_random_tensor((130,), device=backend.device)
    key_words = KeyWords(3, 4, base.device)
    inputs = [base[:64], base[1:65], base[:128:2], base[:32], base[:64].double()]
    for count, x in enumerate(inputs, 1):
        out = torch.empty_like(x)
        launcher(out, x, key_words, 0.5, 0)
        torch.testing.assert_close(out, compute_expected(x, key_words, 0.5))
        assert len(runs) == count
    x = base[:64].clone()
    launcher(x, x, key_words, 0.5, 0)
    torch.testing.assert_close(x, compute_expected(base[:64], key_words, 0.5))
    assert len(runs) == len(inputs) + 1


@triton_only
@pytest.mark.parametrize(
    "body",
    [
        lambda out, x, p: out.zero_(),
        lambda out, x, p: torch.cat([out, x]),
        lambda out, x, p: x[0],
        lambda out, x, p: 1 - p,
        lambda out, x, p: p == 0 or x.dim(),
    ],
    ids=["method", "function", "indexing", "arithmetic", "comparison"],
)
def test_value_dependent_launcher_is_not_cached(backend, body):
    launcher, runs = make_counting_launcher(body)
    x = make_random_tensor((8,), device=backend.device)
    out, key_words = torch.empty_like(x), KeyWords(3, 4, x.device)
    for p in 0.5, 0.25:
        launcher(out, x, key_words, p, 0)
        torch.testing.assert_close(out, compute_expected(x, key_words, p))
    assert len(runs) == 3  # includes the recording attempt


@parametrize_cases(lambda case: case.gpu_kernels)
def test_every_launcher_is_replayable(case):
    is_replayable = {}

    class Kernels:
        def __getattr__(self, name):
            launcher = inspect.unwrap(getattr(loading.load_triton(), name))

            def call(*args):
                is_replayable[name] = launching.record_launches(launcher, args) is not None
                getattr(cpu_kernels, name)(*args)

            return call

    with override_cpu_kernels(Kernels()):
        compute_output_and_gradients(case.call, case.make_inputs())
    assert is_replayable and all(is_replayable.values()), is_replayable


@parametrize("error", [TypeError, AttributeError, ValueError])
def test_launcher_errors_propagate_without_a_retry(error):
    side_effect = mock.Mock(side_effect=error("launcher bug"))
    with pytest.raises(error, match="launcher bug"):
        launching.cache_launches(lambda size: side_effect())(1)
    assert side_effect.call_count == 1


@parametrize("version", ["3.7.0", "3.60.1", "4.0.0+git1234"])
def test_untested_triton_versions_use_triton_dispatch(version):
    launcher = inspect.unwrap(loading.load_triton().dropout)
    with mock.patch("triton.__version__", version):
        assert launching.cache_launches(launcher) is launcher


def test_cache_evicts_oldest_plan():
    runs = []
    launcher = launching.cache_launches(lambda size: runs.append(size))
    with mock.patch.object(launching, "MAX_PLANS", 4):
        for size in 0, 1, 2, 3, 0, 4, 3, 0:
            launcher(size)
    assert runs == [0, 1, 2, 3, 4, 0]


@parametrize_cases(lambda case: case.gpu_kernels)
@parametrize("layout", ["expanded", "reversed"])
@pytest.mark.parametrize("backend", CPU, indirect=True)
def test_gradients_of_any_layout(backend, case, layout):
    """With `--triton-variants`, this also checks that Triton's front end accepts these layouts."""
    inputs = case.make_inputs(torch.float64)
    out = case.call(*inputs, key=backend.key())
    grad = to_layout(make_random_tensor(out.shape, out.dtype), layout)
    results = [
        torch.autograd.grad(out, inputs, grad_output, retain_graph=True)
        for grad_output in (grad, grad.contiguous())
    ]
    torch.testing.assert_close(*results)
