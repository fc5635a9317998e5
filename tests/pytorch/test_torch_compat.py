"""Tests the assumptions that `_torch_compat` makes. test_keys.py covers those about Dynamo."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.flop_counter import FlopCounterMode

import regkernels as rk
from regkernels._torch_compat.compiler import is_graph_input
from regkernels._torch_compat.modes import (
    is_capturing_graph,
    is_exporting,
    is_forward_ad_enabled,
    is_intercepted,
)
from regkernels._torch_compat.modules import has_hooks
from regkernels._torch_compat.resolver import PrivateAPIError, uses_private_api
from regkernels._torch_compat.tensors import (
    assert_async,
    foreach_add_,
    foreach_mul,
    foreach_mul_,
    foreach_norm,
    foreach_sign,
    get_current_device_index,
    get_eager_apply,
    get_view_base,
    overrides_torch_function,
    parse_causal_bias,
    storages_overlap,
)

from ..support.backends import ROOT
from ..support.tensors import parametrize
from .test_export import FunctionModule
from .test_subclasses import NegatingTensor, PlainSubclass

X = torch.ones(2)


def make_context_runner(context):
    def run(function):
        with context():
            return function(X)

    return run


# Each value is a runner and the expected results of PREDICATES inside it.
PREDICATES = is_intercepted, is_capturing_graph, is_exporting, is_forward_ad_enabled
MODES = {
    "eager": (lambda f: f(X), (False, False, False, False)),
    "default_device": (
        make_context_runner(lambda: torch.device("cpu")),
        (False, False, False, False),
    ),
    "mode": (
        make_context_runner(lambda: FlopCounterMode(display=False)),
        (True, False, False, False),
    ),
    "forward_ad": (make_context_runner(forward_ad.dual_level), (True, False, False, True)),
    "fake": (make_context_runner(FakeTensorMode), (True, True, False, False)),
    "vmap": (lambda f: torch.vmap(f)(X), (True, True, False, False)),
    "make_fx": (lambda f: make_fx(f)(X), (True, True, False, False)),
    "pre_dispatch": (lambda f: make_fx(f, pre_dispatch=True)(X), (True, True, False, False)),
    "export": (lambda f: torch.export.export(FunctionModule(f), (X,)), (True, True, True, False)),
    "trace": (lambda f: torch.jit.trace(f, X, check_trace=False), (True, True, True, False)),
}


@parametrize("mode", MODES)
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_predicates_detect_the_active_mode(mode):
    (run, expected), results = MODES[mode], []

    def function(x):
        results.append(tuple(predicate() for predicate in PREDICATES))
        return x

    run(function)
    assert results[0] == expected


def test_compiling_is_not_exporting():
    compiled = torch.compile(lambda x: x + is_exporting(), backend="eager", fullgraph=True)
    assert torch.equal(compiled(X), X)


def test_is_graph_input():
    def function(x):
        return x + is_graph_input(x), x + is_graph_input(x * 2)

    of_input, of_intermediate = torch.compile(function, backend="eager", fullgraph=True)(X)
    assert torch.equal(of_input, X + 1) and torch.equal(of_intermediate, X)


def test_dispatch_modes_are_thread_local():
    with FlopCounterMode(display=False), ThreadPoolExecutor(1) as pool:
        assert not pool.submit(is_intercepted).result()


def test_view_base_and_storage_overlap():
    x = torch.ones(8)
    assert get_view_base(x[2:]) is x and get_view_base(x) is None
    assert storages_overlap(x[:4], x[2:]) and not storages_overlap(x, x.clone())


def test_assert_async_reports_its_message():
    with pytest.raises(RuntimeError, match="custom message"):
        assert_async(torch.tensor(False), "custom message")


def test_foreach_ops():
    tensors = [torch.tensor([3.0, -4.0])]
    foreach_add_(tensors, foreach_sign(tensors), alpha=3)
    foreach_mul_(tensors, torch.tensor(2.0))
    assert foreach_mul(tensors, 0.5)[0].tolist() == [6, -7]
    assert foreach_norm(tensors, 1, dtype=torch.float64)[0] == 26


def test_eager_apply_records_the_backward():
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, factor: x * factor)
        backward = staticmethod(lambda ctx, grad: (grad * 3, None))

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(get_eager_apply(Triple)(x, 3), x) == (3,)


@parametrize("hook_type", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_has_hooks_detects_every_hook_type(hook_type):
    module = torch.nn.Identity()
    with getattr(module, f"register_{hook_type}_hook")(print):
        assert has_hooks(module)
    assert not has_hooks(module)


def test_subclass_detection():
    plain = X, torch.nn.Parameter(X), X.as_subclass(PlainSubclass), FakeTensorMode().from_tensor(X)
    assert not any(map(overrides_torch_function, plain))
    assert overrides_torch_function(X.as_subclass(NegatingTensor))
    assert parse_causal_bias(causal_upper_left(3, 5)) == (3, 5, 0)
    assert parse_causal_bias(causal_lower_right(3, 5)) == (3, 5, 2)
    assert parse_causal_bias(X) is None


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_current_device_index():
    assert get_current_device_index() == torch.cuda.current_device()


def test_private_api_is_named_only_in_torch_compat():
    pattern = re.compile(r"\btorch(\.\w+)*\._(?!_)\w+|from torch[\w.]* import .*\b_(?!_)\w")
    sources = [*(ROOT / rk.__name__).glob("**/*.py"), *(ROOT / "triton_kernels").glob("*.py")]
    directories = {path.parent.name for path in sources if pattern.search(path.read_text())}
    assert directories == {"_torch_compat"}


def test_missing_private_api_disables_only_its_feature():
    command = [sys.executable, "-m", f"{__package__}.missing_private_api"]
    subprocess.run(command, cwd=ROOT, check=True)


def test_missing_private_attribute_names_the_feature():
    get_hooks = uses_private_api("convert")(lambda module: module._removed_hooks)
    with pytest.raises(PrivateAPIError, match=r"convert requires a private API .*_removed_hooks"):
        get_hooks(torch.nn.Identity())
