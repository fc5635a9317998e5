"""regkernels layers inside PyTorch's modules that read a child's weights instead of calling it."""

import copy

import pytest
import torch
from torch import nn

import regkernels as rk

from ..support.tensors import make_random_tensor, parametrize

LINEAR_LAYERS = {
    "DropoutLinear": lambda: rk.nn.DropoutLinear(8, 8),
    "DropConnectLinear": lambda: rk.nn.DropConnectLinear(8, 8),
    "FastDropoutLinear": lambda: rk.nn.FastDropoutLinear(8, 8),
    "VariationalLinear": lambda: rk.nn.VariationalLinear(8, 8),
    "WeightDrop": lambda: rk.nn.WeightDrop(nn.Linear(8, 8)),
    "WeightNoise": lambda: rk.nn.WeightNoise(nn.Linear(8, 8), 0.1),
}


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)


class ProjectingAttention(nn.MultiheadAttention):
    def forward(self, x):
        return self.out_proj(x)


@parametrize("name", LINEAR_LAYERS)
@parametrize("attention_class", [nn.MultiheadAttention, SelfAttention])
def test_output_projection_that_is_never_called_raises(name, attention_class):
    attention = attention_class(8, 2)
    original = attention.out_proj
    for assign in attention.__setattr__, attention.add_module, attention.set_submodule:
        with pytest.raises(TypeError, match=f"out_proj must be .* got {name}"):
            assign("out_proj", LINEAR_LAYERS[name]())
    assert attention.out_proj is original


def test_subclass_that_calls_its_output_projection_is_accepted():
    attention = ProjectingAttention(8, 2)
    attention.out_proj = rk.nn.DropoutLinear(8, 8, bias=False, p=1.0)
    assert not attention(torch.ones(3, 8)).any()


def test_weight_drop_around_attention_drops_the_output_projection():
    x = make_random_tensor((3, 8))
    attention = rk.nn.WeightDrop(nn.MultiheadAttention(8, 2), "out_proj.weight", p=1.0)
    assert not attention(x, x, x)[0].any() and attention.eval()(x, x, x)[0].all()


@parametrize("child", ["linear1", "linear2", "norm1", "self_attn"])
@parametrize("is_padded", [False, True])
@pytest.mark.oldest_torch
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_weight_drop_in_a_transformer_encoder(child, is_padded):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    plain = nn.TransformerEncoder(copy.deepcopy(layer), 2)
    name = "in_proj_weight" if child == "self_attn" else "weight"
    layer.set_submodule(child, rk.nn.WeightDrop(layer.get_submodule(child), name))
    model, x = nn.TransformerEncoder(layer, 2), make_random_tensor((2, 5, 8))
    mask = (
        {"src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]])} if is_padded else {}
    )
    assert not torch.allclose(model(x, **mask), plain(x, **mask))
    for is_grad_enabled in False, True:
        with torch.set_grad_enabled(is_grad_enabled):
            assert torch.equal(model.eval()(x, **mask), plain.eval()(x, **mask))


def test_sampled_weight_is_readable_only_in_eval():
    layer = rk.nn.WeightDrop(nn.Linear(8, 8))
    with pytest.raises(AttributeError, match="no attribute 'weight' in training"):
        _ = layer.weight
    assert layer.bias is layer.module.bias and layer.eval().weight is layer.module.weight
