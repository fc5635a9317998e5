"""Patched modules and replicas under FSDP2, in a process group that contains only this process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations

import regkernels as rk

from ..support.graphs import get_backward_node_names
from ..support.tensors import make_random_tensor, parametrize

pytestmark = pytest.mark.oldest_torch


@pytest.fixture(scope="module")
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.device_mesh.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def compute_output_and_gradients(model, x):
    model.zero_grad()
    torch.manual_seed(0)
    out = model(x)
    out = out[0] if isinstance(out, tuple) else out
    out.square().sum().backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    return [out, *(g.full_tensor() if hasattr(g, "full_tensor") else g for g in gradients)]


WRAPPERS = {
    "linear": lambda: rk.nn.WeightDrop(nn.Linear(8, 8)),
    "lstm": lambda: rk.nn.WeightDrop(nn.LSTM(8, 8)),
    "child": lambda: rk.nn.WeightDrop(nn.Sequential(nn.Linear(8, 8), nn.Tanh()), "0.weight"),
    "weight_norm": lambda: rk.nn.WeightDrop(parametrizations.weight_norm(nn.Linear(8, 8))),
    "noise": lambda: rk.nn.WeightNoise(nn.Linear(8, 8), 0.5),
}


@parametrize("name", WRAPPERS)
def test_sampled_weights_of_a_sharded_module(mesh, name):
    model, x = WRAPPERS[name](), make_random_tensor((3, 8)).requires_grad_()
    expected = compute_output_and_gradients(copy.deepcopy(model), x)
    fully_shard(model.module, mesh=mesh)
    fully_shard(model, mesh=mesh)
    for _ in range(2):
        torch.testing.assert_close(compute_output_and_gradients(model, x), expected)


@parametrize("is_converted_first", [False, True])
def test_convert_and_revert_a_sharded_block(mesh, is_converted_first):
    block_class = pytest.importorskip("timm.models.vision_transformer").Block
    block, x = block_class(8, 2, drop_path=0.5), make_random_tensor((8, 3, 8))
    expected_original = compute_output_and_gradients(copy.deepcopy(block), x)
    converted = rk.convert(copy.deepcopy(block), skip_dropped=True)
    expected_converted = compute_output_and_gradients(converted, x)
    if is_converted_first:
        fully_shard(rk.convert(block, skip_dropped=True), mesh=mesh)
    else:
        rk.convert(fully_shard(block, mesh=mesh), skip_dropped=True)
    torch.testing.assert_close(compute_output_and_gradients(block, x), expected_converted)
    assert type(rk.revert(block)).__bases__ == (FSDPModule, block_class)
    torch.testing.assert_close(compute_output_and_gradients(block, x), expected_original)


@parametrize("use_dora", [False, True])
@parametrize("wrapping", ["ddp", "fsdp_blocks", "fsdp_adapter_children"])
def test_converted_lora(mesh, wrapping, use_dora):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=2, lora_dropout=0.5, target_modules=["0", "1"], init_lora_weights=False, use_dora=use_dora
    )
    layers = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model = rk.convert(peft.inject_adapter_in_model(config, layers)).double().requires_grad_()
    x = make_random_tensor((3, 8), torch.float64)
    expected = compute_output_and_gradients(copy.deepcopy(model), x)
    if wrapping == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        children = [layer.lora_B["default"] for layer in model] * (wrapping != "fsdp_blocks")
        for module in *children, *model, model:
            fully_shard(module, mesh=mesh)
    for _ in range(2):
        torch.testing.assert_close(compute_output_and_gradients(model, x), expected)


@parametrize("sharded_child", [None, "norm1", "linear2"])
@parametrize("is_converted_first", [False, True])
def test_fused_block_under_fsdp(mesh, is_converted_first, sharded_child):
    layer, x = nn.TransformerEncoderLayer(8, 2, 16), make_random_tensor((4, 3, 8))
    nn.init.normal_(layer.norm2.weight)
    expected = compute_output_and_gradients(rk.convert(copy.deepcopy(layer)), x)
    if is_converted_first:
        rk.convert(layer)
    if sharded_child:
        fully_shard(layer.get_submodule(sharded_child), mesh=mesh)
    rk.convert(fully_shard(layer, mesh=mesh))
    actual = compute_output_and_gradients(layer, x)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert "AddNormBackward" in get_backward_node_names(layer(x))
    assert type(rk.revert(layer)).__bases__ == (FSDPModule, nn.TransformerEncoderLayer)


def test_fused_block_under_ddp(mesh):
    layer, x = rk.convert(nn.TransformerEncoderLayer(8, 2, 16)), make_random_tensor((4, 3, 8))
    expected = compute_output_and_gradients(copy.deepcopy(layer), x)
    model = DistributedDataParallel(layer)
    for _ in range(2):
        torch.testing.assert_close(compute_output_and_gradients(model, x), expected)
