"""torch.compile and export, for every op in `CASES`."""

import functools
import re

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import regkernels as rk

from ..support.cases import compute_output_and_gradients, parametrize_cases
from ..support.tensors import parametrize, to_layout


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()


class RecordOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "regkernels":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


@parametrize_cases()
def test_opcheck(case):
    with RecordOps() as record:
        compute_output_and_gradients(case.call, case.make_inputs())
    assert record.calls
    for op, args in dict(reversed(record.calls)).items():
        first = (
            args[0]
            .detach()
            .requires_grad_(args[0].is_floating_point() and "require" not in op.name())
        )
        rest = [arg.detach() if torch.is_tensor(arg) else arg for arg in args[1:]]
        torch.library.opcheck(op, (first, *rest))


@parametrize_cases()
def test_inductor_matches_eager(device, case):
    key, inputs = rk.new_key(0, device=device), case.make_inputs(device=device)
    inputs[0] = to_layout(inputs[0], "channels_last")
    function = functools.partial(case.call, key=key)
    compiled = torch.compile(function, fullgraph=True)
    torch.testing.assert_close(
        compute_output_and_gradients(compiled, inputs),
        compute_output_and_gradients(function, inputs),
    )


@parametrize_cases()
def test_compiled_graph_calls_registered_op(case):
    counter = CompileCounterWithBackend("eager")
    torch.compile(case.call, backend=counter, fullgraph=True)(
        *case.make_inputs(), key=rk.new_key(0)
    )
    assert "regkernels" in counter.graphs[0].code


@parametrize_cases()
@parametrize("layout", ["contiguous", "reversed"])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_dynamic_shapes_compile_once(case, layout):
    function = functools.partial(case.call, key=rk.new_key(0))
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for factor in 3, 5:
        shapes = [[size * factor for size in shape] for shape in case.shapes]
        inputs = case.make_inputs(torch.float64, shapes=shapes)
        inputs[0] = to_layout(inputs[0].detach(), layout).requires_grad_()
        torch.testing.assert_close(
            compute_output_and_gradients(compiled, inputs),
            compute_output_and_gradients(function, inputs),
        )


def assert_gradient_uses_forward_key(function, case, inputs, keys):
    """`function` returns its output and the key that it generated."""
    out, key = function(*inputs)
    gradients = torch.autograd.grad(out, inputs, torch.ones_like(out))
    expected = case.call(*inputs, key=key).sin()
    torch.testing.assert_close(
        (out, *gradients), (expected, *torch.autograd.grad(expected.sum(), inputs))
    )
    keys.add(tuple(key.tolist()))


@parametrize_cases()
@parametrize("budget", [0.0, 0.5, 1.0])
def test_memory_budgets_keep_the_forward_mask(case, budget):
    def function(*inputs):
        key = rk.new_key()
        return case.call(*inputs, key=key).sin(), key

    keys = set()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
        for _ in range(2):
            assert_gradient_uses_forward_key(compiled, case, case.make_inputs(), keys)
    assert len(keys) == 2


@parametrize("budget", [0.0, 0.5, 1.0])
@parametrize("checkpointed", [False, True])
def test_inductor_saves_implicit_key(device, budget, checkpointed):
    def block(x):
        return rk.dropout(rk.dropout(x.exp(), 0.3).square(), 0.3)

    function = functools.partial(checkpoint, block, use_reentrant=False) if checkpointed else block
    x = torch.zeros(64, 64, device=device, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        out = torch.compile(function, fullgraph=True)(x)
        out.sum().backward()
    torch.testing.assert_close(x.grad, 2 * out)


@parametrize("budget", [0.0, 0.5])
def test_key_generated_outside_checkpoint(budget):
    def function(x):
        return checkpoint(rk.dropout, x.exp(), key=rk.new_key(), use_reentrant=False).square()

    x = torch.zeros(256, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        out = torch.compile(function, backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], 2 * out)


@parametrize_cases()
def test_two_calls_in_one_graph_get_two_masks(case):
    compiled = torch.compile(
        lambda *x: [case.call(*x) for _ in range(2)], backend="aot_eager", fullgraph=True
    )
    assert not all(torch.equal(*compiled(*case.make_inputs())) for _ in range(8))


def test_inductor_gives_two_calls_two_masks(device):
    compiled = torch.compile(lambda x: (rk.dropout(x), rk.dropout(x)), fullgraph=True)
    assert not torch.equal(*compiled(torch.ones(256, device=device, requires_grad=True)))


@parametrize_cases()
@parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_inference_graph_matches_eager(case, mode):
    compiled = torch.compile(case.call, backend="aot_eager", fullgraph=True)
    with mode():
        inputs, results = case.make_inputs(grad=False), []
        for call in compiled, case.call:
            torch.manual_seed(1)
            results.append(call(*inputs))
    torch.testing.assert_close(*results)


@parametrize("budget", [0.0, 1.0])
@parametrize("requires_grad", [False, True])
def test_inductor_on_augmented_images(device, budget, requires_grad):
    """The images do not require grad, but the weight's gradient depends on them."""
    augment = rk.nn.BatchAugment(padding=2, cutout=4, mixup_alpha=1.0)

    def function(images, weight):
        return (rk.dropout(augment(images).x) * weight).exp()

    images = torch.rand(4, 3, 8, 8, device=device)
    weight = torch.ones_like(images, requires_grad=requires_grad)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        compiled = torch.compile(function, fullgraph=True)
        out = compiled(images, weight)
        assert not torch.equal(out, compiled(images, weight))
    if requires_grad:
        torch.testing.assert_close(torch.autograd.grad(out.sum(), weight)[0], out * out.log())


@parametrize_cases(lambda case: case.in_place)
def test_inplace_on_graph_input(case):
    function = functools.partial(case.call, key=rk.new_key(0), inplace=True)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)

    def run(call, x, *rest):
        hidden = x.clone()
        call(hidden, *rest)
        return hidden

    results = [
        compute_output_and_gradients(functools.partial(run, f), case.make_inputs())
        for f in (compiled, function)
    ]
    torch.testing.assert_close(*results)


@parametrize_cases(lambda case: case.takes_p)
@parametrize("as_tensor", [False, True])
def test_changing_p_does_not_recompile(case, as_tensor):
    key, inputs = rk.new_key(0), case.make_inputs()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        lambda p, *x: case.call(*x, p=p, key=key), backend=counter, fullgraph=True
    )
    for p in 0.125, 0.25, 0.375, 0.5, 0.625:
        out = compiled(torch.tensor(p) if as_tensor else p, *inputs)
        torch.testing.assert_close(out, case.call(*inputs, p=p, key=key))
    # A float is a constant in the first graph, and a graph input after its value changes.
    assert counter.frame_count == (1 if as_tensor else 2)


@parametrize_cases()
def test_func_grad_inside_compile(case):
    key, inputs = rk.new_key(0), case.make_inputs(grad=False)
    gradient = torch.func.grad(lambda *x: case.call(*x, key=key).sin().sum())
    compiled = torch.compile(gradient, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*inputs), gradient(*inputs))


@parametrize_cases()
@parametrize("tensor_type", ["meta", "fake"])
def test_tensors_without_data(case, tensor_type):
    def get_output_metadata(device):
        inputs = [torch.empty(shape, device=device) for shape in case.shapes]
        inputs = [x.requires_grad_() for x in (to_layout(inputs[0], "channels_last"), *inputs[1:])]
        out = case.call(*inputs)
        torch.autograd.grad(out, inputs, torch.empty_like(out))
        return out.shape, out.stride(), out.dtype

    expected = get_output_metadata("cpu")
    if tensor_type == "meta":
        assert get_output_metadata("meta") == expected
    else:
        with FakeTensorMode():
            assert get_output_metadata("cpu") == expected


class CaseModule(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.call = case.call

    def forward(self, key, *inputs):
        return self.call(*inputs, key=key)


@parametrize_cases()
@parametrize("strict", [False, True])
def test_exported_graph_has_no_custom_ops(case, strict):
    arguments = rk.new_key(0), *case.make_inputs(grad=False)
    program = torch.export.export(CaseModule(case), arguments, strict=strict)
    assert not any("regkernels" in str(node.target) for node in program.graph.nodes)
    torch.testing.assert_close(program.module()(*arguments), CaseModule(case)(*arguments))


def test_onnx_export_of_an_eval_model():
    pytest.importorskip("onnxscript")
    model = torch.nn.Sequential(
        rk.nn.Cutout(2),
        torch.nn.Conv2d(3, 4, 3),
        rk.nn.DropBlock2d(0.1, 3),
        rk.nn.Dropout2d(),
        rk.nn.StochasticDepth(0.1),
        torch.nn.Flatten(),
        rk.nn.Dropout(),
        rk.nn.DropConnectLinear(144, 2),
    ).eval()
    program = torch.onnx.export(model, (torch.ones(2, 3, 8, 8),), verbose=False)
    assert [node.op_type for node in program.model.graph] == ["Conv", "Reshape", "Gemm"]


def test_overload_names_contain_version():
    """Inductor's disk cache persists across upgrades, and its key includes the graph's code."""
    counter = CompileCounterWithBackend("eager")
    compiled = torch.compile(lambda x: rk.dropblock(x + 1, 0.1, 3), backend=counter, fullgraph=True)
    compiled(torch.ones(2, 3, 8, 8))
    overloads = re.findall(r"ops\.regkernels\.\w+(\.\w+)?", counter.graphs[0].code)
    assert len(overloads) >= 3 and set(overloads) == {".v" + rk.__version__.replace(".", "_")}
