import copy
import pickle

import pytest
import torch

import regkernels as rk
from regkernels.nn.base import DropLayer

from ..support.graphs import get_backward_node_names
from ..support.tensors import make_random_tensor

torchvision = pytest.importorskip("torchvision")
timm = pytest.importorskip("timm")

IMAGES = make_random_tensor((2, 3, 64, 64))


@pytest.mark.parametrize(
    "create_model, per_block, depths",
    [(torchvision.models.resnet50, 4, (6, 3)), (lambda: timm.create_model("resnet18"), 3, (2, 2))],
    ids=["torchvision_resnet50", "timm_resnet18"],
)
def test_add_dropblock(create_model, per_block, depths):
    model = create_model().eval()
    expected, state_keys = model(IMAGES), list(model.state_dict())
    model = pickle.loads(pickle.dumps(rk.nn.add_dropblock(model, p=0.2)))
    assert list(model.state_dict()) == state_keys and torch.equal(model(IMAGES), expected)
    layers = [
        (name[:6], m.p, m.block_size)
        for name, m in model.named_modules()
        if isinstance(m, DropLayer)
    ]
    assert (
        layers
        == [("layer3", 0.05, 7)] * per_block * depths[0]
        + [("layer4", 0.2, 7)] * per_block * depths[1]
    )
    out = model.train()(IMAGES)
    names, block_count = get_backward_node_names(out), sum(depths)
    assert names.count("FusedDropBlockBackward") == len(layers) - 2 * block_count
    assert names.count("DropBlockAddReluBackward") == block_count
    assert "ApplyBlockMaskBackward" not in names
    out.sum().backward()
    with pytest.raises(ValueError, match="already"):
        rk.nn.add_dropblock(model)
    with pytest.raises(TypeError, match="ResNet"):
        rk.nn.add_dropblock(torch.nn.Linear(2, 2))


def create_quantizable_resnet(**options):
    blocks = torchvision.models.quantization.resnet
    model = blocks.QuantizableResNet(blocks.QuantizableBasicBlock, (1, 1, 1, 2), num_classes=2)
    return rk.nn.add_dropblock(model, **options)


def count_dropblock_calls(model):
    out = model(IMAGES)
    out.sum().backward()
    return get_backward_node_names(out).count("ApplyBlockMaskBackward")


def test_every_layer_runs_after_the_norms_are_replaced():
    model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(create_quantizable_resnet())
    assert count_dropblock_calls(model) == 9


@pytest.mark.filterwarnings("ignore")
def test_fuse_model():
    model = create_quantizable_resnet().eval()
    fused, for_training = copy.deepcopy(model), copy.deepcopy(model).train()
    fused.fuse_model()
    assert not any(isinstance(m, torch.nn.BatchNorm2d) for m in fused.modules())
    torch.testing.assert_close(fused(IMAGES), model(IMAGES))
    for_training.fuse_model(is_qat=True)
    assert count_dropblock_calls(for_training) == 9


@pytest.mark.oldest_torch
def test_block_compiles_with_fullgraph_and_replica_uses_its_own_children():
    torch.compiler.reset()
    block, x = (
        create_quantizable_resnet(p=0.5, block_size=2).layer4[1],
        make_random_tensor((2, 512, 3, 3)),
    )
    compiled, results = torch.compile(block, backend="eager", fullgraph=True), []
    for call in block, block.forward, compiled:
        torch.manual_seed(0)
        results.append(call(x))
    torch.testing.assert_close(results[1:], results[:1] * 2)
    replica = block._replicate_for_data_parallel()
    replica.add_relu = torch.nn.Module()
    replica.add_relu.add_relu = lambda *_: "replica output"
    assert replica(x) == "replica output"


BLOCKS = {
    "torchvision_basic": lambda: torchvision.models.resnet.BasicBlock(8, 8),
    "torchvision_bottleneck": lambda: torchvision.models.resnet.Bottleneck(
        8, 4, 2, torch.nn.Conv2d(8, 16, 1, 2)
    ),
    "timm_bottleneck": lambda: timm.models.resnet.Bottleneck(8, 2),
    "timm_se_and_drop_path": lambda: timm.models.resnet.BasicBlock(
        8, 8, attn_layer="se", drop_path=timm.layers.DropPath(0.3)
    ),
    "timm_silu": lambda: timm.models.resnet.BasicBlock(8, 8, act_layer=torch.nn.SiLU),
}


def create_block(name, **options):
    model = torch.nn.Module()
    model.layer3, model.layer4 = (torch.nn.Sequential(BLOCKS[name]()) for _ in range(2))
    return rk.nn.add_dropblock(model, 0.3, 3, **options).layer4[0]


def run_with_gradients(call, block, x):
    torch.manual_seed(0)
    out = call(x)
    return out, *torch.autograd.grad(out.square().sum(), [x, *block.parameters()])


@pytest.mark.parametrize("name", BLOCKS)
def test_fused_block_matches_separate_layers(device, name):
    block, hook_calls = create_block(name).to(device, torch.float64), []
    x = make_random_tensor((4, 8, 8, 8), torch.float64, device).requires_grad_()
    fused = run_with_gradients(block, block, x)
    checkpointed = run_with_gradients(
        lambda x: torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False), block, x
    )
    assert "FusedDropBlockBackward" in get_backward_node_names(fused[0])
    block.dropblocks["bn1"].register_forward_hook(lambda *_: hook_calls.append("bn1"))
    separate = run_with_gradients(block, block, x)
    assert "FusedDropBlockBackward" not in get_backward_node_names(separate[0])
    assert hook_calls == ["bn1"]
    torch.testing.assert_close([fused, checkpointed], [separate, separate])


def test_hook_on_relu_fires_and_rates_set_later_take_effect():
    block, hook_calls = create_block("torchvision_basic").double(), []
    x = make_random_tensor((4, 8, 8, 8), torch.float64).requires_grad_()
    expected = run_with_gradients(block, block, x)
    with block.relu.register_forward_hook(lambda *_: hook_calls.append("relu")):
        torch.testing.assert_close(run_with_gradients(block, block, x), expected)
    assert len(hook_calls) == 2
    rk.nn.RateScheduler(block, 3)
    assert torch.equal(block(x), torchvision.models.resnet.BasicBlock.forward(block, x))


def test_converted_torchvision_layers_are_fused():
    block = rk.convert(create_block("timm_bottleneck", layer=torchvision.ops.DropBlock2d))
    out = block(make_random_tensor((4, 8, 8, 8)))
    assert "DropBlockAddReluBackward" in get_backward_node_names(out)
