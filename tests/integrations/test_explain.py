import copy
import random as python_random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as imported_attention

import regkernels as rk
from regkernels.integrations.functional_wrappers import UNSUPPORTED_RATE

from ..support.tensors import make_random_tensor

timm = pytest.importorskip("timm")

X = make_random_tensor((4, 32, 64))


def get_rows(model, *args):
    return [
        (call.where, call.what, call.rate, call.elements, call.ours, call.advice)
        for call in rk.explain(model, *args).calls
    ]


@pytest.mark.oldest_torch
def test_transformer_layer_before_and_after_enable(capsys):
    layer = torch.nn.TransformerEncoderLayer(64, 2, 128, 0.25, batch_first=True).eval()
    calls = [
        ("self_attn", "scaled_dot_product_attention", 0.25, 4 * 2 * 32 * 32),
        ("dropout1", "dropout", 0.25, X.numel()),
        ("dropout", "dropout", 0.25, 2 * X.numel()),
        ("dropout2", "dropout", 0.25, X.numel()),
    ]
    before = rk.explain(layer, X)
    assert capsys.readouterr().out == f"{before}\n"
    assert [call[:4] for call in before.calls] == calls
    assert not any(call.ours for call in before.calls)
    assert all(call.advice.startswith("rk.enable()") for call in before.calls)
    assert [call.saved_bytes for call in before.calls[1:]] == [4 * call[3] for call in calls[1:]]
    rk.enable()
    try:
        after = rk.explain(layer, X)
    finally:
        rk.disable()
    assert after.calls == [(*call, 0, True, "") for call in calls]
    assert after.saved_bytes < before.saved_bytes - 4 * sum(call[3] for call in calls)


def test_stochastic_depth_before_and_after_convert():
    block = timm.models.vision_transformer.Block(64, 2, drop_path=0.5)
    model = torch.nn.Sequential(block, timm.layers.DropPath(0.25))
    skip_advice = "rk.convert(model, skip_dropped=True)"
    assert get_rows(model, X) == [
        ("0.drop_path1", "drop_path", 0.5, X.numel(), False, skip_advice),
        ("0.drop_path2", "drop_path", 0.5, X.numel(), False, skip_advice),
        ("1", "drop_path", 0.25, X.numel(), False, "rk.convert(model)"),
    ]
    assert get_rows(rk.convert(model, skip_dropped=True), X) == [
        *[("0", "Block", 0.5, X.numel(), True, "")] * 2,
        ("1", "DropPath", 0.25, X.numel(), True, ""),
    ]


class MixedRandomCalls(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(64, 64, 2, dropout=0.125)

    def forward(self, x):
        x = self.lstm(x)[0]
        x = imported_attention(x, x, x, None, 0.25) + torch.randn(64)
        x = torch.nn.functional.dropout(x, torch.tensor(0.5))
        return rk.dropout(x, 0.75, key=rk.new_key(0))


def test_functional_calls_are_listed(enabled):
    assert get_rows(MixedRandomCalls(), X) == [
        ("lstm", "lstm", 0.125, X.numel(), False, ""),
        (
            "the model",
            "scaled_dot_product_attention",
            0.25,
            4 * 32 * 32,
            False,
            f"rk.enable(), before importing {__name__}",
        ),
        ("the model", "randn", None, 64, False, ""),
        ("the model", "dropout", 0.5, X.numel(), False, f"none: {UNSUPPORTED_RATE}"),
        ("the model", "dropout", 0.75, X.numel(), True, ""),
    ]


class StatefulModel(torch.nn.Module):
    def __init__(self, should_raise):
        super().__init__()
        self.norm, self.embedding = (
            torch.nn.BatchNorm1d(32),
            torch.nn.Embedding(4, 64, max_norm=0.1),
        )
        self.register_buffer("steps", torch.zeros(()))
        self.call_count, self.should_raise = 0, should_raise

    def forward(self, x):
        self.call_count += 1
        self.steps = self.steps + python_random.random()
        output = self.norm(torch.dropout_(x, 0.5, True)) + self.embedding(torch.tensor(1))
        if self.should_raise:
            raise KeyError
        return output


@pytest.mark.parametrize("should_raise", [False, True])
def test_model_inputs_and_generators_are_restored(should_raise):
    model, x = StatefulModel(should_raise).eval(), X.clone()
    state = copy.deepcopy(model.state_dict())
    torch_rng_state, python_rng_state = torch.get_rng_state(), python_random.getstate()
    with torch.no_grad():
        if should_raise:
            with pytest.raises(KeyError):
                rk.explain(model, x)
        else:
            assert len(rk.explain(model, x=x).calls) == 1
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.call_count == 0 and torch.equal(x, X)
    assert not any(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), torch_rng_state)
    assert python_random.getstate() == python_rng_state


def test_compiled_deterministic_and_lazy_models():
    assert len(rk.explain(torch.compile(torch.nn.Dropout()), X).calls) == 1
    assert str(rk.explain(torch.nn.Identity(), X)).startswith("Random calls: 0")
    with pytest.raises(ValueError, match="lazy"):
        rk.explain(torch.nn.LazyLinear(2), X)
