"""Class patches combine with each other and with PyTorch's own class changes."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import regkernels as rk
from regkernels._patching.overrides import get_patches, patch_class, unpatch_class

from ..support.tensors import make_random_tensor


class AddOne(nn.Module):
    def forward(self, x):
        return super().forward(x) + 1


class Double(nn.Module):
    def forward(self, x):
        return super().forward(x) * 2


@pytest.mark.parametrize("first_removed", [AddOne, Double])
def test_patches_stack_and_are_removed_in_any_order(first_removed):
    module = nn.Identity()
    patch_class(module, AddOne)
    patch_class(module, Double)
    assert str(type(module)) == str(nn.Identity)
    for instance in module, copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert instance(3) == 8 and get_patches(instance) == [Double, AddOne]
    unpatch_class(module, first_removed)
    assert module(3) == (6 if first_removed is AddOne else 4)
    unpatch_class(module, *get_patches(module))
    assert type(module) is nn.Identity


@pytest.mark.parametrize("is_scheduled_first", [False, True])
def test_schedule_combines_with_a_parametrization(is_scheduled_first):
    layer = rk.nn.DropoutLinear(4, 4, p=0.5)
    if is_scheduled_first:
        scheduler = rk.nn.RateScheduler(layer, 2)
    parametrizations.weight_norm(layer)
    if not is_scheduled_first:
        scheduler = rk.nn.RateScheduler(layer, 2)
    scheduler.step()
    parametrize.remove_parametrizations(layer, "weight")
    assert layer.p == 0.25
    scheduler.remove()
    assert type(layer) is rk.nn.DropoutLinear


def test_script_error_names_revert():
    model = rk.convert(nn.Sequential(nn.Linear(4, 4), nn.Dropout())).eval()
    with pytest.raises(TypeError, match=r"rk\.revert"):
        torch.jit.script(model)
    x = make_random_tensor((2, 4))
    assert torch.equal(torch.jit.script(rk.revert(model))(x), model(x))
