"""Argument records, the plan cache and backend selection."""

import threading
from typing import NamedTuple

import numpy
import pytest
import torch
from torch import Tensor

import regkernels as rk
from regkernels import backends
from regkernels._dispatch import operator, schema
from regkernels._signature import extract_tensors, get_requires_grad_if_plain, signature
from regkernels._utils import plan_cache
from regkernels._utils.types import Key, KeyWords, Order, Rate, Sizes
from regkernels.backends import selection
from regkernels.backends.contract import CpuKernels, CudaKernels

from ..support.cases import compute_output_and_gradients, parametrize_cases


class Pair(NamedTuple):
    low: float
    high: float


class Inner(NamedTuple):
    p: Rate
    key: Key | None
    sizes: Sizes


class Outer(NamedTuple):
    x: Tensor
    inner: Inner
    pair: Pair | None
    order: Order


X = torch.ones(3, 4)
RECORD = Outer(X, Inner(0.25, KeyWords(-5, 6, X.device), (3, 4)), Pair(0.0, 1.0), (1, 0))


def test_schema_is_derived_from_record():
    fields = schema.get_fields(Outer, {})
    expected = "Tensor x, Tensor p, Tensor? key, SymInt[] sizes, float[]? pair, int[] order"
    assert schema.format_parameters(fields) == expected
    restored = schema.unflatten(Outer, fields, iter(schema.flatten(RECORD, fields, X.device)))
    assert restored.inner.key.tolist() == [-5, 6] and restored.inner.p == 0.25
    assert restored.x is X and restored.pair.high == 1 and restored.order == (1, 0)
    with pytest.raises(TypeError, match=r"Outer\.x must have a type that torch.library supports"):
        schema.get_fields(Outer, {"x": dict})


def test_take_tensors_and_put_tensors_round_trip():
    record, tensors = RECORD._replace(inner=Inner(X[0], None, ())), []
    stripped = extract_tensors(record, tensors)
    assert stripped.x is stripped.inner.p is ... and record.x is X and len(tensors) == 2
    restored = schema.put_tensors(stripped, tensors)
    assert restored.x is X and restored.inner.p is record.inner.p and restored.pair is record.pair


def test_signature_depends_on_metadata_only():
    tensors = [X, X.t(), X[:2], X.double(), X.long(), X.int(), X.clone().requires_grad_()]
    others = [1, 1.0, True, None, "1", (1,), ((1,),), (1, 1), -0.0, 0.0, torch.half, X.device]
    signatures = [signature((value,)) for value in tensors + others]
    assert None not in signatures and len(set(signatures)) == len(signatures)
    assert signature((torch.zeros(3, 4),)) == signatures[0]
    recursive_list = []
    recursive_list.append(recursive_list)
    for value in numpy.int64(1), 2**70, object(), recursive_list:
        assert signature((value,)) is None


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_without_plain_storage_are_detected():
    non_plain_tensors = [
        X.as_subclass(type("Other", (Tensor,), {})),
        X.to_sparse(),
        X.to("meta"),
        torch.nested.nested_tensor([X]),
        torch.complex(X, X).conj().imag,
        torch._efficientzerotensor(3),
    ]
    for tensor in non_plain_tensors:
        assert signature((tensor,)) is None and get_requires_grad_if_plain((1, (tensor,))) is None
    assert get_requires_grad_if_plain((X, X[:0])) is False
    assert get_requires_grad_if_plain((X, (torch.nn.Parameter(X),))) is True


def test_plan_cache_hits_and_evicts():
    misses = []
    plan = plan_cache.cache_by_signature(lambda x: misses.append(x.shape) or x.shape)
    assert plan(X) == plan(X + 1) == (3, 4) and len(misses) == 1
    for size in range(plan_cache.MAX_PLANS):
        plan(torch.empty(size))
    plan(X)
    assert len(misses) == plan_cache.MAX_PLANS + 2


@parametrize_cases()
def test_op_launches_only_kernels_of_its_backend(case, monkeypatch):
    """One kernel's name selects the CUDA backend, which must then have all of the op's kernels."""
    launched = set()

    class Recorder:
        def __init__(self, required_kernel):
            self.required_kernel = required_kernel

        def __getattr__(self, name):
            launched.add((self.required_kernel, name))
            return getattr(backends.cpu_kernels, name)

    monkeypatch.setattr(operator, "get_kernels", lambda device, kernel: Recorder(kernel))
    compute_output_and_gradients(case.call, case.make_inputs())
    assert launched
    for required_kernel, name in launched:
        assert hasattr(CpuKernels, required_kernel)
        assert hasattr(CudaKernels, name) or not hasattr(CudaKernels, required_kernel)
    on_cuda = all(hasattr(CudaKernels, required_kernel) for required_kernel, _ in launched)
    assert on_cuda == ("cuda" in case.gpu_kernels)


def test_use_backend_blocks_overlap_across_threads():
    second_entered, first_exited, cpu = threading.Event(), threading.Event(), torch.device("cpu")

    def run_second_block():
        with rk.use_backend("cpu"):
            second_entered.set()
            first_exited.wait(60)

    thread = threading.Thread(target=run_second_block)
    with rk.use_backend("reference"):
        thread.start()
        second_entered.wait(60)
    assert backends.get_backend_name(cpu) == "cpu"
    first_exited.set()
    thread.join()
    assert selection._forced is None
