"""Backward uses the forward pass's mask under recomputation and concurrent use of the RNG."""

import contextlib
import functools
import threading

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._higher_order_ops import map as map_op
from torch._higher_order_ops import scan
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import regkernels as rk

from ..support.cases import parametrize_cases
from ..support.tensors import parametrize


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()


def dropout_block(x):
    """At x = 0, the gradient is twice the output if both use the same mask."""
    return rk.dropout(x.exp(), 0.5).square()


def assert_backward_uses_forward_mask(function, device="cpu"):
    x = torch.zeros(8, 64, device=device, requires_grad=True)
    out = function(x)
    out.sum().backward()
    assert 0 < out.count_nonzero() < out.numel()
    torch.testing.assert_close(x.grad, 2 * out)
    return out


def wrap_in_checkpoint(function, reentrant=False):
    return functools.partial(checkpoint, function, use_reentrant=reentrant)


@contextlib.contextmanager
def use_rng_in_background_thread():
    stop = threading.Event()

    def sample():
        while not stop.is_set():
            torch.rand(64)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@parametrize("budget", [0.0, 0.5, 1.0])
@parametrize("inner_checkpoint", [False, True])
def test_compiled_backward_has_no_rng_op(budget, inner_checkpoint):
    """The mask then depends neither on other threads nor on the compiler's CUDA generators."""
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    backend = aot_autograd(
        fw_compiler=record_graph, partition_fn=min_cut_rematerialization_partition
    )
    with torch._functorch.config.patch(activation_memory_budget=budget):
        function = wrap_in_checkpoint(dropout_block) if inner_checkpoint else dropout_block
        compiled = torch.compile(function, backend=backend, fullgraph=True)
        assert_backward_uses_forward_mask(compiled)
    forward, backward = graphs
    assert "aten.randint" in forward and "rng" not in forward
    assert "aten.randint" not in backward and "rng" not in backward
    with use_rng_in_background_thread():
        for _ in range(30):
            assert_backward_uses_forward_mask(compiled)


@parametrize("budget", [0.0, 1.0])
@parametrize("reentrant", [False, True])
def test_checkpoint_around_compiled_code(device, budget, reentrant):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        compiled = torch.compile(
            wrap_in_checkpoint(dropout_block), backend="aot_eager", fullgraph=True
        )
        masks = []
        for _ in range(2):
            torch.manual_seed(3)
            masks.append(
                assert_backward_uses_forward_mask(wrap_in_checkpoint(compiled, reentrant), device)
            )
    assert torch.equal(*masks)


@pytest.mark.skipif(
    not hasattr(torch.autograd.graph, "region_activation_memory_budget"),
    reason="requires a newer torch",
)
def test_region_memory_budget():
    def compile_with_budget(budget):
        def function(x):
            with torch.autograd.graph.region_activation_memory_budget(budget):
                return dropout_block(x)

        torch.compiler.reset()
        return torch.compile(function, backend="aot_eager", fullgraph=True)

    assert_backward_uses_forward_mask(compile_with_budget(1e-6))
    with pytest.raises(Exception, match="memory budget of 0 cannot save an RNG key"):
        assert_backward_uses_forward_mask(compile_with_budget(0.0))


def run_in_cond(x):
    return torch.cond(x.sum() == 0, dropout_block, lambda x: dropout_block(x) * 1, (x,))


@parametrize("compiler", [None, "aot_eager"])
@pytest.mark.parametrize(
    "function",
    [run_in_cond, lambda x: torch.cond(x.sum() == 0, run_in_cond, dropout_block, (x,))],
    ids=["cond", "nested"],
)
def test_cond(function, compiler):
    function = torch.compile(function, backend=compiler, fullgraph=True) if compiler else function
    assert not torch.equal(
        assert_backward_uses_forward_mask(function), assert_backward_uses_forward_mask(function)
    )


def run_in_while_loop(x):
    start = torch.zeros((), dtype=torch.int64), x
    return torch.while_loop(lambda i, x: i < 1, lambda i, x: (i + 1, dropout_block(x)), start)[1]


LOOPS = {
    "map": lambda x: map_op(dropout_block, x),
    "scan": lambda x: scan(lambda carry, row: (carry + 1, dropout_block(row)), torch.zeros(1), x)[
        1
    ],
    "while_loop": run_in_while_loop,
}


@parametrize("compiler", [None, "aot_eager"])
@parametrize("loop", LOOPS)
def test_loop_preserves_masks_or_raises(loop, compiler):
    if loop == "scan" and compiler and torch.__version__ < "2.12":
        pytest.skip("PyTorch cannot compile this scan with its own dropout either")
    function = LOOPS[loop]
    function = torch.compile(function, backend=compiler, fullgraph=True) if compiler else function
    with torch.no_grad():
        assert len(function(torch.zeros(8, 64)).unique(dim=0)) == 8
    # scan saves its body's keys. The other loops rerun the body in backward.
    expect_error = pytest.raises(RuntimeError, match="runs its body again")
    with contextlib.nullcontext() if loop == "scan" else expect_error:
        assert_backward_uses_forward_mask(function)


def test_loop_accepts_external_keys():
    keys = torch.stack([rk.new_key() for _ in range(8)])
    assert_backward_uses_forward_mask(
        lambda x: map_op(lambda pair: rk.dropout(pair[0].exp(), key=pair[1]).square(), (x, keys))
    )


def test_nested_compile_region():
    region = torch.compiler.nested_compile_region(dropout_block)
    compiled = torch.compile(lambda x: torch.cat([region(x[:4]), region(x[4:])]), fullgraph=True)
    assert not torch.equal(*assert_backward_uses_forward_mask(compiled).chunk(2))


@parametrize_cases()
def test_compiled_autograd_after_eager_forward(case):
    inputs = case.make_inputs()
    out = case.call(*inputs)
    expected = torch.autograd.grad(out.sum(), inputs, retain_graph=True)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        out.sum().backward()
    torch.testing.assert_close([x.grad for x in inputs], expected)


@parametrize("reentrant", [False, True])
def test_checkpoint_with_dispatch_mode_only_in_forward(device, reentrant):
    def run_with_dispatch_mode(x):
        with FlopCounterMode(display=False):
            return wrap_in_checkpoint(dropout_block, reentrant)(x)

    assert_backward_uses_forward_mask(run_with_dispatch_mode, device)


@parametrize("reentrant", [False, True])
def test_custom_generator_inside_a_checkpoint_raises(reentrant):
    def make_block(generator):
        return lambda x: rk.dropout(x.exp(), key=rk.new_key(generator=generator)).square()

    assert_backward_uses_forward_mask(
        wrap_in_checkpoint(make_block(torch.default_generator), reentrant)
    )
    with pytest.raises(RuntimeError, match="checkpointing does not restore"):
        assert_backward_uses_forward_mask(
            wrap_in_checkpoint(make_block(torch.Generator()), reentrant)
        )
