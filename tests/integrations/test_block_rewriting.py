"""Blocks are recognized by what they compute: each `forward` is fused correctly or left alone."""

import functools
import importlib.util
import pickle
import traceback

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import regkernels as rk

from ..support.tensors import make_random_tensor
from .fusion_checks import assert_same_step, count_fusions, create_converted_copy

pytestmark = pytest.mark.usefixtures("enabled")


def pass_through(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def double_result(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.drop, self.norm = nn.Linear(8, 8), nn.Dropout(0.3), nn.LayerNorm(8)
        self.rms_norm, self.wide_norm = nn.RMSNorm(8, eps=1e-5), nn.LayerNorm((4, 8))
        self.bare_norm = nn.LayerNorm(8, elementwise_affine=False)
        self.inplace_drop, self.channel_drop = nn.Dropout(0.3, inplace=True), nn.Dropout1d(0.3)
        self.inplace_relu, self.gelu = nn.ReLU(inplace=True), nn.GELU("tanh")
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        return x.sin()

    @pass_through
    def compute_branch(self, x):
        return self.drop(self.linear(x))

    @double_result
    def compute_doubled_branch(self, x):
        return self.drop(self.linear(x))

    def compute_pair(self, x):
        y = self.drop(self.linear(x))
        return y, x

    def compute_aliased_pair(self, x):
        y = self.drop(self.linear(x))
        return y, y

    def compute_recursively(self, x, depth):
        return x + self.compute_recursively(x, depth - 1) if depth else self.drop(x)


CASES = {}


def expect(**fusions):
    """Registers a `forward` for `Block`, and the kernels that one call of it must run."""

    def register(forward):
        CASES[forward.__name__] = type("Case", (Block,), {"forward": forward}), fusions

    return register


@expect(norm=1)
def apply_rms_norm(self, x):
    return self.rms_norm(self.drop(self.linear(x)) + x)


@expect(add=2)
def apply_unsupported_norms(self, x):
    x = self.wide_norm(x + self.drop(self.linear(x)))
    return self.bare_norm(x + self.drop(x))


@expect(norm=1)
def reuse_sum(self, x):
    y = x + F.dropout(self.linear(x), 0.2, self.training)
    alias = y
    y = alias * self.norm(y)
    return y * alias


@expect(add=1)
def modify_sum_before_norm(self, x):
    y = x + self.drop(self.linear(x))
    y[0] = 1
    return self.norm(y)


@expect()
def reuse_dropout(self, x):
    y = self.drop(self.linear(x))
    total = x + y
    return total * y


@expect()
def reuse_dropout_in_one_branch(self, x):
    y = self.drop(self.linear(x))
    total = x + y
    if x.ndim < 0:
        y = x
    return total * y


@expect()
def reuse_dropout_in_next_iteration(self, x):
    y = x
    for _ in range(2):
        x = x * y
        y = self.drop(self.linear(x))
        x = x + y
    return x


@expect()
def capture_dropout_in_closure(self, x):
    def scale(value):
        return value * y

    y = self.drop(self.linear(x))
    x = x + y
    return scale(x)


@expect()
def modify_input_before_add(self, x):
    hidden = self.linear(x)
    y = self.drop(hidden)
    return hidden.mul_(2) + y


@expect(add=1)
def modify_residual_before_norm(self, x):
    residual = x.clone()
    y = residual + self.drop(self.linear(x))
    residual.zero_()
    return self.norm(y)


@expect(add=1)
def add_two_dropouts(self, x):
    return self.drop(self.linear(x)) + self.drop(x)


@expect()
def broadcast_and_promote(self, x):
    y = x[:1] + self.drop(self.linear(x))
    y = self.drop(y) + 1
    return x.double() + self.drop(y)


@expect()
def add_to_transposed_residual(self, x):
    return x.mT.contiguous().mT + self.drop(self.linear(x))


@expect(add=1)
def normalize_outer_dimension(self, x):
    return self.norm(x + self.drop(self.linear(x).mT.contiguous().mT))


@expect()
def use_inplace_and_channel_layers(self, x):
    hidden = self.linear(x)
    y = x + self.inplace_drop(hidden)
    z = self.linear(x)
    return y + self.channel_drop(x) + hidden * self.drop(self.inplace_relu(z)) * z


@expect(activation=2)
def modify_activation_in_place(self, x):
    y = self.drop(F.relu(self.linear(x)))
    y += x
    return F.dropout(self.gelu(y), p=0.2, training=True)


@expect()
def disable_dropout(self, x):
    return x + F.dropout(F.silu(self.linear(x)), 0.5, training=False)


@expect(norm=3)
def run_loop(self, x):
    for _ in range(3):
        y = self.drop(self.linear(x))
        y = x + y
        x = self.norm(y)
        del y
    return x


@expect()
def bind_in_one_branch(self, x):
    if x.ndim < 0:
        y = self.drop(x)
    if x.ndim < 0:
        x = x + y
    return self.linear(x)


@expect(add=1)
def fuse_in_one_branch(self, x):
    y = self.drop(self.linear(x))
    if self.training:
        x = self.linear(x + y)
    return self.drop(x.sin())


@expect(add=2)
def call_methods(self, x):
    x = x + self.compute_branch(x)
    y, residual = self.compute_pair(x)
    return residual + y


@expect()
def call_methods_that_use_their_result(self, x):
    x = x + self.compute_doubled_branch(x)
    y, alias = self.compute_aliased_pair(x)
    x = x + y
    return x * alias


@expect()
def call_recursive_method(self, x):
    return self.compute_recursively(self.linear(x), 2)


@expect()
def read_locals(self, x):
    y = self.drop(self.linear(x))
    x = x + y
    return x * locals()["y"]


class Subclass(Block):
    @double_result
    def forward(self, x, scale=2, *, shift=1):
        return self.norm(super().forward(x) + self.drop(self.linear(x))) * scale + shift


CASES["use_super_defaults_and_decorator"] = Subclass, {"norm": 1}


@pytest.mark.parametrize("name", CASES)
def test_forward_is_preserved(name, monkeypatch):
    block_class, expected_fusions = CASES[name]
    block, fusions, x = block_class(), count_fusions(monkeypatch), make_random_tensor((2, 4, 8))
    assert_same_step(create_converted_copy(block), block, lambda block: block(x))
    assert fusions == expected_fusions


def get_skip_reason(block):
    report = []
    rk.convert(block, report=report.append)
    return report[0].left_because if report[0].name == "" else pytest.fail("no report")


SOURCE = """
import torch
class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = torch.nn.Dropout()
    def forward(self, x):
        return x + self.drop(x)
"""


def test_unfused_blocks_are_reported(tmp_path):
    assert get_skip_reason(CASES["reuse_dropout"][0]()).startswith("its dropout's result")
    assert "uses locals" in get_skip_reason(CASES["read_locals"][0]())

    block = Subclass()
    block.forward = functools.partial(Subclass.forward, block)
    assert get_skip_reason(block) == "its forward is replaced on the instance"

    exec(SOURCE, namespace := {"__name__": "generated"})
    assert get_skip_reason(namespace["Block"]()) == "the source of forward is not available"

    (path := tmp_path / "edited.py").write_text(SOURCE)
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text(SOURCE.replace("x + self", "2 * x + self"))
    assert get_skip_reason(module.Block()) == "the source of forward differs from the loaded code"


def test_traceback_shows_original_line():
    with pytest.raises(RuntimeError, match="cannot be multiplied") as error:
        rk.convert(Subclass())(torch.ones(2, 3))
    lines = [frame.line for frame in traceback.extract_tb(error.tb)]
    assert any(line.startswith("return self.norm(super().forward(x)") for line in lines)


def test_double_backward_matches_unconverted_block():
    block, x = CASES["reuse_sum"][0](), make_random_tensor((2, 4, 8)).requires_grad_()

    def compute_input_grad(block):
        return torch.autograd.grad(block(x).square().sum(), x, create_graph=True)[0]

    assert_same_step(create_converted_copy(block), block, compute_input_grad)


def test_sequential_fuses_activations(monkeypatch):
    layers = nn.Linear(8, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 8), nn.SiLU(), nn.Dropout()
    model, fusions, x = (
        nn.Sequential(*layers),
        count_fusions(monkeypatch),
        make_random_tensor((4, 8)),
    )
    converted = pickle.loads(pickle.dumps(create_converted_copy(model)))
    assert_same_step(converted, model, lambda model: model(x))
    assert fusions == {"activation": 2}
    for indices in slice(2), slice(1, None):
        assert_same_step(
            converted, model, lambda model, indices=indices: model[indices](x) * model[0](x)
        )
    for sequential in model, converted:
        sequential.insert(2, nn.Tanh())
    assert_same_step(converted, model, lambda model: model(x))


def test_symbolic_trace_records_every_child():
    graph = torch.fx.symbolic_trace(rk.convert(CASES["apply_rms_norm"][0]())).graph
    targets = [node.target for node in graph.nodes if node.op == "call_module"]
    assert targets == ["linear", "drop", "rms_norm"]
