"""WeightDrop with checkpointing, threads, weight norm and replaced forward methods."""

import copy
import functools
import threading

import pytest
import torch
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import regkernels as rk

from ..support.tensors import make_random_tensor, parametrize

pytestmark = pytest.mark.oldest_torch

X = make_random_tensor((3, 8))


def call_seeded(call, *args):
    torch.manual_seed(3)
    return call(*args)


class Checkpointed(torch.nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.inner, self.reentrant, self.call_count = torch.nn.Linear(8, 8), reentrant, 0

    def apply_layer(self, x):
        return self.inner(x).tanh()

    def forward(self, x):
        self.call_count += 1
        if self.reentrant is None:
            return self.apply_layer(self.apply_layer(x))
        for _ in range(2):
            x = checkpoint(self.apply_layer, x, use_reentrant=self.reentrant)
        return x


def compute_gradients(call, layer):
    layer.zero_grad()
    x = X.clone().requires_grad_()
    call_seeded(call, x).square().sum().backward()
    return [x.grad, *(parameter.grad for parameter in layer.parameters())]


@parametrize("reentrant", [False, True])
def test_module_that_uses_checkpointing(reentrant):
    layer = rk.nn.WeightDrop(Checkpointed(), "inner.weight")
    expected = compute_gradients(layer, layer)
    layer.module.reentrant = reentrant
    torch.testing.assert_close(compute_gradients(layer, layer), expected)
    assert layer.module.call_count == 2


def test_compiles_with_fullgraph():
    torch.compiler.reset()
    layer = rk.nn.WeightDrop(Checkpointed(False), "inner.weight")
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compute_gradients(compiled, layer), compute_gradients(layer, layer))


def test_concurrent_calls_leave_the_weight_unchanged():
    def read_weight_between_barriers(module, inputs):
        barrier.wait(10)
        observed_weights.append(layer.state_dict()["module.weight"])
        barrier.wait(10)

    layer = rk.nn.WeightDrop(torch.nn.Linear(8, 8))
    barrier, observed_weights = threading.Barrier(2), []
    weight = layer.module.weight
    layer.module.register_forward_pre_hook(read_weight_between_barriers)
    threads = [threading.Thread(target=layer, args=(X,)) for _ in range(2)]
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, threads))
    assert layer.module.weight is weight
    assert [torch.equal(observed, weight) for observed in observed_weights] == [True] * 2


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "apply_weight_norm", [torch.nn.utils.weight_norm, parametrizations.weight_norm]
)
@parametrize("module_name", ["linear", "gru"])
def test_weight_is_dropped_after_weight_norm(apply_weight_norm, module_name):
    plain, name = (
        (torch.nn.Linear(8, 8), "weight")
        if module_name == "linear"
        else (torch.nn.GRU(8, 8), "weight_hh_l0")
    )
    module = apply_weight_norm(copy.deepcopy(plain), name)
    layer, expected = rk.nn.WeightDrop(module), rk.nn.WeightDrop(plain)
    assert layer.names == (name,)
    outs = [call_seeded(wrapper, X)[0] for wrapper in (layer, expected)]
    torch.testing.assert_close(*outs)
    sum(outs).sum().backward()
    g, v = (p for n, p in module.named_parameters() if n.endswith(("_g", "_v")) or "original" in n)
    weight = g * v / v.norm(dim=1, keepdim=True)
    torch.testing.assert_close(
        (g.grad, v.grad), torch.autograd.grad(weight, (g, v), plain.get_parameter(name).grad)
    )
    torch.testing.assert_close(layer.eval()(X), plain(X))


def test_replaced_forward_is_rebound_or_raises():
    layer = rk.nn.WeightDrop(torch.nn.Linear(8, 8))
    expected, module = call_seeded(layer, X), layer.module
    module.forward = functools.partial(torch.nn.Linear.forward, module)
    assert torch.equal(call_seeded(layer, X), expected)
    module.forward = lambda x: torch.nn.Linear.forward(module, x)
    with pytest.raises(ValueError, match="bypass"):
        layer(X)


def test_attributes_set_later_take_effect_or_raise():
    layer = rk.nn.WeightDrop(torch.nn.Linear(8, 8))
    layer.names, layer.p = "bias", 1.0
    torch.testing.assert_close(layer(X), X @ layer.module.weight.t())
    layer.names = "kernel"
    with pytest.raises(AttributeError, match="kernel"):
        layer(X)
