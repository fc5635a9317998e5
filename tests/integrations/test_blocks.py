import copy
import pickle

import pytest
import torch

import regkernels as rk

from ..support.tensors import assert_rate, make_random_tensor, parametrize

timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")

vit, convnext = timm.models.vision_transformer, timm.models.convnext
swin = torchvision.models.swin_transformer
TOKENS, MAPS, WINDOWS = (5, 8), (8, 4, 4), (4, 4, 8)
P = 0.3

BLOCKS = {
    "vit": (lambda: vit.Block(8, 2, drop_path=P, init_values=0.5), TOKENS),
    "vit_post_norm": (lambda: vit.ResPostBlock(8, 2, drop_path=P), TOKENS),
    "convnext": (lambda: convnext.ConvNeXtBlock(8, drop_path=P, ls_init_value=0.5), MAPS),
    "convnext_strided": (
        lambda: convnext.ConvNeXtBlock(
            8, 16, stride=2, conv_mlp=True, use_grn=True, ls_init_value=None, drop_path=P
        ),
        MAPS,
    ),
    "swin": (
        lambda: timm.models.swin_transformer.SwinTransformerBlock(
            8, (4, 4), 2, window_size=2, shift_size=1, drop_path=P
        ),
        WINDOWS,
    ),
    "vision_convnext": (lambda: torchvision.models.convnext.CNBlock(8, 0.5, P), MAPS),
    "vision_swin": (lambda: swin.SwinTransformerBlock(8, 2, [2, 2], [1, 1], 2, 0, 0, P), WINDOWS),
    "vision_swin_v2": (
        lambda: swin.SwinTransformerBlockV2(8, 2, [2, 2], [1, 1], 2, 0, 0, P),
        WINDOWS,
    ),
}


def run_with_keep_mask(block, keep_mask, *inputs):
    """Runs the original block so that sample i keeps branch j only if keep_mask[i, j] is 1."""
    columns = iter(keep_mask.t())

    def apply_keep_mask(layer, inputs, out):
        return inputs[0] * next(columns).view(-1, *[1] * (out.dim() - 1)) / (1 - P)

    layers = [m for name, m in block.named_children() if name.startswith(("drop_", "stoch"))]
    handles = [layer.register_forward_hook(apply_keep_mask) for layer in layers]
    out = block(*inputs)
    for handle in handles:
        handle.remove()
    return out


def infer_keep_mask(out, original, *inputs):
    options = torch.tensor([[1, 1], [0, 1], [1, 0], [0, 0]])
    candidates = [run_with_keep_mask(original, row.expand(len(out), 2), *inputs) for row in options]
    return options[(torch.stack(candidates) - out).flatten(2).abs().amax(dim=2).argmin(dim=0)]


@parametrize("name", BLOCKS)
def test_converted_block_matches_original_with_the_same_keep_mask(name):
    create_block, shape = BLOCKS[name]
    original, x, report = (
        create_block().double(),
        make_random_tensor((9, *shape), torch.float64).requires_grad_(),
        [],
    )
    block = rk.convert(copy.deepcopy(original), skip_dropped=True, report=report.append)
    assert all(row.left_because is None for row in report) and report[0].name == ""
    block, batch_sizes = pickle.loads(pickle.dumps(block)), []
    next(block.children()).register_forward_hook(
        lambda _, inputs, out: batch_sizes.append(len(out))
    )
    out = block(x)
    keep_mask = infer_keep_mask(out, original, x)
    assert batch_sizes == [7] and keep_mask[:, 0].sum() in (6, 7)
    expected = run_with_keep_mask(original, keep_mask, x)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(
        torch.autograd.grad(out.square().sum(), [x, *block.parameters()]),
        torch.autograd.grad(expected.square().sum(), [x, *original.parameters()]),
    )
    assert torch.equal(block.eval()(x), original.eval()(x))
    assert list(block.state_dict()) == list(original.state_dict())
    assert type(rk.revert(block)) is type(original)


@parametrize("name", ["vit", "vision_convnext"])
def test_scheduled_block_skips_samples(name):
    create_block, shape = BLOCKS[name]
    block, batch_sizes = rk.convert(create_block(), skip_dropped=True), []
    next(block.children()).register_forward_hook(lambda _, __, out: batch_sizes.append(len(out)))
    scheduler = rk.nn.RateScheduler(block, 3)
    for _ in range(4):
        block(make_random_tensor((10, *shape)))
        scheduler.step()
    assert batch_sizes == [10, 9, 8, 7]


def test_each_sample_keeps_its_attention_mask():
    original, x = BLOCKS["vit"][0](), make_random_tensor((8, *TOKENS))
    mask = make_random_tensor((8, 1, 5, 5), seed=1)
    out = rk.convert(copy.deepcopy(original), skip_dropped=True)(x, mask)
    keep_mask = infer_keep_mask(out, original, x, mask)
    torch.testing.assert_close(out, run_with_keep_mask(original, keep_mask, x, mask))


def test_branches_are_dropped_independently():
    original, x, trial_count = BLOCKS["vit"][0](), make_random_tensor((4, *TOKENS)), 500
    block = rk.convert(copy.deepcopy(original), skip_dropped=True)
    with torch.no_grad():
        out = torch.cat([block(x) for _ in range(trial_count)])
        dropped = 1.0 - infer_keep_mask(out, original, x.repeat(trial_count, 1, 1)).view(
            trial_count, 4, 2
        )
    assert_rate(dropped.mean(dim=0), P, trial_count)
    assert_rate(dropped.prod(dim=2).mean(dim=0), P * P, trial_count)


@parametrize("name", ["vit", "vision_convnext"])
def test_block_matches_under_fullgraph_compile_and_checkpointing(name):
    torch.compiler.reset()
    create_block, shape = BLOCKS[name]
    block, x = (
        rk.convert(create_block(), skip_dropped=True),
        make_random_tensor((8, *shape)).requires_grad_(),
    )
    results = []
    for call in (
        block,
        torch.compile(block, backend="aot_eager", fullgraph=True),
        lambda x: torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False),
    ):
        torch.manual_seed(0)
        results.append(torch.autograd.grad(call(x).square().sum(), x))
    torch.testing.assert_close(results[1:], results[:1] * 2)


@parametrize(
    "name", ["deit_tiny_distilled_patch16_224", "convnextv2_atto", "swin_tiny_patch4_window7_224"]
)
def test_all_blocks_of_a_model_are_converted(name):
    with torch.device("meta"):
        model, report = timm.create_model(name, drop_path_rate=0.1), []
    rk.convert(model, skip_dropped=True, report=report.append)
    assert sum("Block" in row.kind for row in report) == 11
    assert all(row.left_because is None for row in report)


def test_unsupported_blocks_are_reported_and_unchanged():
    class SubtractBatchMean(torch.nn.Module):
        def forward(self, x):
            return x - x.mean(dim=0)

    blocks = torch.nn.Sequential(
        convnext.ConvNeXtBlock(8, conv_mlp=True, norm_layer=torch.nn.BatchNorm2d, drop_path=P),
        vit.Block(8, 2, act_layer=SubtractBatchMean, drop_path=P),
    )
    classes, report = list(map(type, blocks)), []
    rk.convert(blocks, skip_dropped=True, report=report.append)
    assert list(map(type, blocks)) == classes
    assert [row.left_because for row in report if row.left_because] == [
        "samples interact in norm (BatchNorm2d)",
        "samples might interact in mlp.act (SubtractBatchMean)",
    ]
