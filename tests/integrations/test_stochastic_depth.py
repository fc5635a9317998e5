"""Stochastic depth in whole models, and in layers and blocks that `convert` has never seen."""

import copy
import functools
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import regkernels as rk

from ..support.tensors import assert_rate, make_random_tensor, parametrize

timm = pytest.importorskip("timm")
peft = pytest.importorskip("peft")
sweep = pytest.importorskip("tests.integrations.vision_sweep")

SIZES = {"img_size": 32, "num_classes": 3, "drop_path_rate": 0.5}
VIT_SIZES = {**SIZES, "embed_dim": 16, "depth": 2, "num_heads": 2}
TIMM_MODELS = {
    "eva02_tiny_patch14_224": {**VIT_SIZES, "patch_size": 8},
    "beit_base_patch16_224": VIT_SIZES,
    "swinv2_tiny_window8_256": {**SIZES, "embed_dim": 6, "depths": (2, 1), "window_size": 4},
}
IMAGES = make_random_tensor((5, 3, 32, 32), torch.float64)


def create_model(name, **options):
    if name in TIMM_MODELS:
        return sweep.prepare_model(timm.create_model(name, **TIMM_MODELS[name]).double())
    return sweep.prepare_model(sweep.create_transformers_model(name, **options)[0].double())


def record_batch_sizes(model):
    """Returns a list that receives the batch size of each layer norm's input."""
    batch_sizes = []
    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            module.register_forward_hook(lambda _, __, out: batch_sizes.append(len(out)))
    return batch_sizes


@parametrize("name", ["beit", "convnext", "swin", "dinov2", "dinov3_vit", *TIMM_MODELS])
def test_model_skips_samples_and_matches_original(name):
    original, report = create_model(name), []
    model = rk.convert(copy.deepcopy(original), skip_dropped=True, report=report.append)
    assert not [row for row in report if row.left_because]
    model = copy.deepcopy(pickle.loads(pickle.dumps(model)))
    batch_sizes = record_batch_sizes(model)
    sweep.assert_matches_original(model, original, IMAGES)
    assert min(batch_sizes) == 3
    rk.revert(model)
    assert list(map(type, model.modules())) == list(map(type, original.modules()))


@pytest.mark.slow
def test_no_family_is_converted_wrongly():
    assert not sweep.main([])


@pytest.mark.parametrize("converts_first", [False, True])
@pytest.mark.parametrize("use_dora", [False, True])
def test_vit_with_lora_skips_samples(converts_first, use_dora):
    def add_lora(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            r=2, target_modules=["qkv", "fc1"], init_lora_weights=False, use_dora=use_dora
        )
        return peft.get_peft_model(model, config)

    vit = timm.create_model("vit_tiny_patch16_224", **VIT_SIZES).double()
    original = add_lora(copy.deepcopy(vit))
    if converts_first:
        model = add_lora(rk.convert(vit, skip_dropped=True))
    else:
        model = rk.convert(add_lora(vit), skip_dropped=True)
    batch_sizes = record_batch_sizes(model)
    sweep.assert_matches_original(model, original, IMAGES)
    assert batch_sizes[-3:] == [3, 3, 5]


@parametrize("name", ["beit", "dinov2", "dinov3_vit", "swin", "swinv2"])
def test_requested_attention_weights_have_every_sample(name):
    original = create_model(name, attn_implementation="eager")
    model = rk.convert(copy.deepcopy(original), skip_dropped=True)
    expected = [x.shape for x in original(IMAGES, output_attentions=True).attentions]
    assert [x.shape for x in model(IMAGES, output_attentions=True).attentions] == expected
    model.config.output_attentions = True
    assert [x.shape for x in model(IMAGES).attentions] == expected


@pytest.mark.oldest_torch
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_model_matches_under_checkpointing_and_fullgraph_compile():
    torch.compiler.reset()
    model, results = rk.convert(create_model("dinov2"), skip_dropped=True), []
    for use_reentrant in None, None, True, False:
        call = model if results else torch.compile(model, backend="aot_eager", fullgraph=True)
        if use_reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        torch.manual_seed(0)
        model.zero_grad()
        call(IMAGES)[0].square().sum().backward()
        results.append([p.grad for p in model.encoder.parameters()])
    torch.testing.assert_close(results[1:], results[:1] * 3)


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.device_mesh.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_model_matches_under_ddp_and_fsdp(mesh):
    def shard_blocks(model):
        for module in *model.blocks, model:
            fully_shard(module, mesh=mesh)
        return model

    original, results = create_model("beit_base_patch16_224"), []
    convert = functools.partial(rk.convert, skip_dropped=True)
    for wrappers in (
        [convert],
        [convert, nn.parallel.DistributedDataParallel],
        [convert, shard_blocks],
        [shard_blocks, convert],
    ):
        model = functools.reduce(lambda model, wrap: wrap(model), wrappers, copy.deepcopy(original))
        for _ in range(2):  # DDP reports unused parameters in the second step.
            torch.manual_seed(0)
            model(IMAGES).square().sum().backward()
        grads = [parameter.grad for parameter in model.parameters()]
        results.append([g.full_tensor() if hasattr(g, "full_tensor") else g for g in grads])
    torch.testing.assert_close(results[1:], results[:1] * 3)


def test_rates_and_hooks_that_are_added_later_take_effect():
    model, hook_sizes = rk.convert(create_model("dinov2"), skip_dropped=True), []
    block, x = model.encoder.layer[1], make_random_tensor((10, 4, 16), torch.float64)
    batch_sizes = record_batch_sizes(block)
    for block.drop_path.drop_prob in 0.0, 0.8:
        block(x)
    scheduler = rk.nn.RateScheduler(block, 2)
    for _ in range(2):
        block(x)
        scheduler.step()
    block.drop_path.register_forward_hook(lambda _, __, out: hook_sizes.append(len(out)))
    block(x)
    assert batch_sizes[::2] == [10, 2, 10, 6, 10] and hook_sizes == [10, 10]


class CopiedDropPath(nn.Module):
    def __init__(self, drop_prob=0.5):
        super().__init__()
        self.drop_prob = drop_prob

    def get_mask_shape(self, x):
        return len(x), *[1] * (x.dim() - 1)

    def forward(self, x):
        if not self.training:
            return x
        return x * (torch.rand(self.get_mask_shape(x)) >= self.drop_prob) / (1 - self.drop_prob)


class ChannelDropPath(CopiedDropPath):
    def get_mask_shape(self, x):
        return *x.shape[:2], *[1] * (x.dim() - 2)


class BatchDropPath(CopiedDropPath):
    def get_mask_shape(self, x):
        return ()


class AlwaysOnDropPath(CopiedDropPath):
    def forward(self, x):
        return CopiedDropPath(self.drop_prob)(x)


def test_layers_are_recognized_by_behavior():
    stateful = CopiedDropPath()
    stateful.step = 0
    classes = CopiedDropPath, ChannelDropPath, BatchDropPath, AlwaysOnDropPath
    layers, report = nn.Sequential(*(cls() for cls in classes), stateful), []
    rng_state = torch.get_rng_state()
    rk.convert(layers, report=report.append)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert [row.left_because for row in report] == [
        None,
        *["it does not drop and rescale whole samples at the rate drop_prob"] * 3,
        "its forward might depend on step",
    ]
    out = layers[0](torch.ones(4000, 2, requires_grad=True))
    assert out.unique().tolist() == [0, 2] and torch.equal(out[:, 0], out[:, 1])
    assert_rate((out == 0).double().mean(), 0.5, 4000)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear, self.depth = nn.LayerNorm(4), nn.Linear(4, 4), CopiedDropPath()

    def forward(self, x, gate=1.0):
        shortcut = x
        x = self.linear(self.norm(x))
        return self.linear(self.depth(x * gate) + shortcut)


class CenteringBlock(Block):
    def forward(self, x):
        return x + self.depth(self.norm(x - x.mean(0)))


class ReusingBlock(Block):
    def forward(self, x):
        y = self.norm(x)
        x = x + self.depth(y)
        return x * y


class EarlyBatchSizeBlock(Block):
    def forward(self, x):
        batch_size = len(x)
        x = self.linear(x)
        return x + self.depth(self.norm(x) * batch_size)


@pytest.mark.parametrize("gate_shape, batch_size", [((4,), 3), ((5, 1, 1, 1), 3), ((5, 1), 5)])
def test_unknown_block_is_recognized_by_its_forward(gate_shape, batch_size):
    """A tensor input that may or may not have one row per sample disables skipping."""
    original = Block().double()
    block = rk.convert(copy.deepcopy(original), skip_dropped=True)
    x, gate = (make_random_tensor(shape, torch.float64) for shape in [(5, 2, 5, 4), gate_shape])
    batch_sizes = record_batch_sizes(block)
    sweep.assert_matches_original(block, original, x, gate=gate)
    assert batch_sizes[-1] == batch_size


class ConditionalBlock(Block):
    """Its first add has no stochastic depth, and its branch may or may not assign `gate`."""

    def forward(self, x, gate=2.0):
        y = self.norm(x)
        if self.depth.drop_prob > 0.9:
            gate = 1.0
        x = x + self.linear(y)
        return x + self.depth(self.norm(x) * gate)


def test_conditionally_assigned_variable_keeps_its_value():
    original = ConditionalBlock().double()
    block = rk.convert(copy.deepcopy(original), skip_dropped=True)
    batch_sizes = record_batch_sizes(block)
    sweep.assert_matches_original(block, original, make_random_tensor((5, 4), torch.float64))
    assert batch_sizes[-2:] == [5, 3]


@pytest.mark.parametrize(
    "block_class, reason",
    [
        (CenteringBlock, "samples might interact in its forward"),
        (ReusingBlock, "its forward uses y outside the residual branch"),
        (EarlyBatchSizeBlock, "its forward has no residual + drop_path(branch(residual))"),
    ],
)
def test_changed_block_is_reported_and_unchanged(block_class, reason):
    report = []
    block = rk.convert(block_class(), skip_dropped=True, report=report.append)
    assert type(block) is block_class and report[0].left_because == reason
