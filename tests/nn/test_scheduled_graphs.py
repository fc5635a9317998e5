"""Compiled graphs and CUDA graphs follow a RateScheduler."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import regkernels as rk
from regkernels.nn import scheduled_rate

from ..support.tensors import make_random_tensor, parametrize

pytestmark = pytest.mark.oldest_torch


@pytest.fixture
def counter():
    torch.compiler.reset()
    return CompileCounterWithBackend("eager")


@contextlib.contextmanager
def set_enabled(is_enabled):
    if is_enabled:
        rk.enable()
    try:
        yield
    finally:
        rk.disable()


def call_seeded(function, *args):
    torch.manual_seed(3)
    return function(*args)


class FunctionalDropout(nn.Module):
    """Uses its rates in the ways that model code does. On ones, a kept output is 1 / (1 - p)."""

    def __init__(self):
        super().__init__()
        self.dropout, self.attention_dropout = 0.5, 0.5
        self.attention = nn.MultiheadAttention(1, 1, 0.5, bias=False, batch_first=True)
        for weight in self.attention.parameters():
            nn.init.ones_(weight)

    def forward(self, x):
        tokens = x.reshape(-1, 1, 1)
        return [
            F.dropout(x, p=self.dropout, training=self.training) if self.dropout > 0 else x,
            rk.dropout(x, self.dropout),
            rk.dropout_add(x, 0 * x, self.dropout),
            F.dropout2d(x, self.dropout) if self.dropout else x,
            F.scaled_dot_product_attention(tokens, tokens, tokens, None, self.attention_dropout),
            self.attention(tokens, tokens, tokens, need_weights=False)[0],
            self.attention(tokens, tokens, tokens, need_weights=True)[0],
        ]


def assert_follows_schedule(run, scheduler):
    for p in 0.0, 0.125, 0.25, 0.375, 0.5:
        for out in run():
            assert out.unique().tolist() == pytest.approx([0, 1 / (1 - p)] if p else [1])
        scheduler.step()


@parametrize("is_enabled", [False, True])
def test_functional_rates_compile_once(counter, is_enabled):
    model, x = FunctionalDropout(), torch.ones(16, 8, 1, 2)
    scheduler = rk.nn.RateScheduler(model, 4)
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    with set_enabled(is_enabled):
        assert_follows_schedule(lambda: compiled(x), scheduler)
    assert counter.frame_count == 1


@parametrize("is_enabled", [False, True])
def test_capture_path_reads_rates_from_tensors(monkeypatch, is_enabled):
    """During capture, float(rate) raises, so this passes only if every op gets a tensor."""
    monkeypatch.setattr(scheduled_rate, "is_capturing_cuda_graph", lambda: True)
    monkeypatch.setattr(scheduled_rate.ScheduleFactor, "get_tensor", lambda factor: factor.tensor)
    model, lstm = FunctionalDropout(), nn.LSTM(2, 2, 2, dropout=0.5)
    scheduler = rk.nn.RateScheduler([model, lstm], 4)
    with set_enabled(is_enabled):
        assert_follows_schedule(lambda: model(torch.ones(16, 8, 1, 2)), scheduler)
    with pytest.raises(RuntimeError, match="CUDA graph cannot follow"):
        lstm(torch.ones(3, 2))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")
def test_cuda_graph_follows_schedule():
    class Model(FunctionalDropout):
        def forward(self, x):
            return [*super().forward(x), self.layer(x), self.residual(x) - x]

    model, x = Model(), torch.ones(256, 2, 1, 2, device="cuda")
    model.layer, model.residual = rk.nn.Dropout(0.5), rk.nn.StochasticResidual(nn.Identity(), 0.5)
    scheduler = rk.nn.RateScheduler(model, 4)
    model.cuda()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), torch.no_grad():
        model(x)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph), torch.no_grad():
        outputs = model(x)
    assert_follows_schedule(lambda: graph.replay() or outputs, scheduler)


def test_layers_compile_once_and_match_eager(counter):
    timm = pytest.importorskip("timm")
    model = nn.Sequential(
        rk.nn.DropBlock2d(0.25, 3),
        rk.nn.DropPath(0.2),
        rk.nn.AlphaDropout(0.2),
        rk.nn.DropoutLinear(9, 9, p=0.3),
        rk.nn.WeightDrop(nn.Linear(9, 9)),
        rk.convert(timm.layers.DropBlock2d(0.1, 3)),
    )
    compiled, x = (
        torch.compile(model, backend=counter, fullgraph=True),
        make_random_tensor((4, 4, 9, 9)),
    )
    compiled(x)  # a scheduler that is created later must take effect
    scheduler = rk.nn.RateScheduler(model, 4)
    for _ in range(4):
        scheduler.step()
        torch.testing.assert_close(call_seeded(compiled, x), call_seeded(model, x))
    assert counter.frame_count == 2


def test_scheduled_bert_compiles_once_and_saves_no_attention_weights(counter):
    model, inputs = pytest.importorskip("tests.integrations.models").make_bert(0.5)
    inputs = {"input_ids": inputs["input_ids"].repeat(1, 8)}
    expected = rk.convert(model).eval()(**inputs)[0]
    with set_enabled(True):
        unscheduled_bytes = rk.explain(model, **inputs).saved_bytes
        scheduler = rk.nn.RateScheduler(model.train(), 4)
        compiled = torch.compile(model, backend=counter, fullgraph=True)
        for step in range(4):
            assert torch.allclose(compiled(**inputs)[0], expected, atol=1e-4) == (step == 0)
            scheduler.step()
        assert rk.explain(model, **inputs).saved_bytes == unscheduled_bytes
    assert counter.frame_count == 1


def test_skipping_follows_schedule_with_at_most_four_graphs(counter):
    block, x, batch_sizes = rk.nn.StochasticResidual(nn.Identity(), 0.5), torch.ones(40), []
    block.branch.register_forward_hook(lambda _, inputs, out: batch_sizes.append(len(out)))
    scheduler = rk.nn.RateScheduler(block, 20)
    compiled = torch.compile(block, backend=counter, fullgraph=True)
    for step in range(21):
        batch_sizes.clear()
        actual, expected = call_seeded(compiled, x), call_seeded(block, x)
        bound = max(bound for bound in (0, 10, 18, 20) if bound <= step)
        assert batch_sizes == [40 - bound, 40 - step]
        if bound:
            torch.testing.assert_close(actual, expected)
        else:  # the compiled graph masks each sample independently
            assert actual.max().item() == pytest.approx(expected.max().item())
        scheduler.step()
    assert counter.frame_count == 4


def test_skipping_with_a_fractional_count_matches_eager(counter):
    block, x = rk.nn.StochasticResidual(nn.Identity(), 0.9), torch.ones(5)
    scheduler = rk.nn.RateScheduler(block, schedule=lambda step: 0.5 + step / 50)
    compiled = torch.compile(block, backend=counter, fullgraph=True)
    for seed in range(19):
        results = [(torch.manual_seed(seed), call(x))[1] for call in (compiled, block)]
        torch.testing.assert_close(*results)
        scheduler.step()
