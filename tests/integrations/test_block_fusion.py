"""`convert` fuses dropout with its neighbors in real models, and preserves their behavior."""

import copy
import functools
import inspect
import operator
import pickle
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import regkernels as rk

from ..support.tensors import make_random_tensor
from . import models
from .fusion_checks import assert_same_step, count_fusions, create_converted_copy, run_step
from .models import PADDING, TOKENS, transformers
from .seeding import call_seeded

pytestmark = pytest.mark.usefixtures("enabled")


def make_distilbert():
    config = transformers.DistilBertConfig(
        vocab_size=40, dim=16, n_layers=2, n_heads=2, hidden_dim=32
    )
    return transformers.DistilBertModel(config), {"input_ids": TOKENS, "attention_mask": PADDING}


def make_vit():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "patch_size": 4}
    config = transformers.ViTConfig(
        image_size=8, num_hidden_layers=2, hidden_dropout_prob=0.1, **sizes
    )
    return transformers.ViTModel(config), {"pixel_values": make_random_tensor((2, 3, 8, 8))}


def make_encoder_layer(**options):
    layer = nn.TransformerEncoderLayer(16, 2, 32, **options)
    return layer, {"src": make_random_tensor((3, 5, 16))}


def make_decoder_layer(**options):
    inputs = {"tgt": make_random_tensor((3, 5, 16)), "memory": make_random_tensor((3, 5, 16))}
    return nn.TransformerDecoderLayer(16, 2, 32, **options), inputs


class Case(NamedTuple):
    build: Callable
    fusions: dict

    def create(self, device="cpu"):
        """Returns the model, and a function that computes a model's output."""
        model, inputs = self.build()
        inputs = {k: v.to(device) if torch.is_tensor(v) else v for k, v in inputs.items()}

        def compute_output(model):
            output = model(**inputs)
            return output if torch.is_tensor(output) else output.last_hidden_state

        return model.to(device).train(), compute_output


CASES = {
    "bert": Case(models.make_bert, {"norm": 4}),
    "distilbert": Case(make_distilbert, {"norm": 2}),
    "gpt2": Case(models.make_gpt2, {"norm": 2, "add": 2}),
    "t5": Case(models.make_t5, {"add": 5, "activation": 2}),
    "bart": Case(models.make_bart, {"norm": 10, "activation": 4}),
    "vit": Case(make_vit, {"norm": 2, "add": 2}),
    "encoder": Case(make_encoder_layer, {"norm": 2, "activation": 1}),
    "encoder_batch_first": Case(
        functools.partial(make_encoder_layer, batch_first=True, activation="gelu"),
        {"norm": 2, "activation": 1},
    ),
    "encoder_norm_first": Case(
        functools.partial(make_encoder_layer, batch_first=True, norm_first=True, bias=False),
        {"norm": 1, "add": 1, "activation": 1},
    ),
    "decoder": Case(make_decoder_layer, {"norm": 3, "activation": 1}),
}
ENCODER = CASES["encoder_batch_first"]
parametrize_cases = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
parametrize_main_cases = pytest.mark.parametrize(
    "case", [CASES["gpt2"], CASES["bart"], ENCODER], ids=["gpt2", "bart", "encoder"]
)


@pytest.fixture
def fusions(monkeypatch):
    return count_fusions(monkeypatch)


@parametrize_cases
def test_values_and_gradients_match_unconverted_model(case, device, fusions):
    model, compute_output = case.create(device)
    converted = create_converted_copy(model)
    assert_same_step(converted, model, compute_output)
    assert fusions == case.fusions
    assert list(converted.state_dict()) == list(model.state_dict())
    assert torch.equal(compute_output(converted.eval()), compute_output(model.eval()))


@parametrize_cases
def test_autocast_keeps_dtypes(case, device, fusions):
    model, compute_output = case.create(device)
    converted = create_converted_copy(model)
    dtypes = {model: [], converted: []}
    for root, recorded in dtypes.items():
        for layer in filter(lambda module: type(module) is nn.Linear, root.modules()):
            layer.register_forward_pre_hook(lambda _, args, r=recorded: r.append(args[0].dtype))
    # The fused kernels round once where the separate ones round twice, to 8 bits.
    assert_same_step(
        converted, model, torch.autocast(device, torch.bfloat16)(compute_output), 2**-4
    )
    assert dtypes[converted] == dtypes[model]
    assert fusions == case.fusions


@pytest.mark.gpu_kernels("triton")
@pytest.mark.parametrize("name", ["encoder_batch_first", "encoder_norm_first"])
def test_backends_write_unfused_dtype_and_layout(backend, name, fusions):
    model, compute_output = CASES[name].create(backend.device)
    model.self_attn.dropout = 0.0  # Not every backend has attention.
    compute_output = torch.autocast(torch.device(backend.device).type, torch.float16)(
        compute_output
    )
    assert_same_step(create_converted_copy(model), model, compute_output, 2**-7)
    assert fusions == CASES[name].fusions


@parametrize_main_cases
@pytest.mark.parametrize("register", ["forward_hook", "forward_pre_hook", "full_backward_pre_hook"])
def test_hooks_on_any_child_fire(case, register):
    model, compute_output = case.create()
    converted = create_converted_copy(model)
    leaf_types = nn.Dropout, nn.LayerNorm, transformers.activations.GELUActivation
    names = [
        name
        for name, module in model.named_modules()
        if (isinstance(module, leaf_types) or name.endswith(("attn", "mlp"))) and ".1." not in name
    ]
    for name in names:
        calls = {model: [], converted: []}
        handles = [
            getattr(root.get_submodule(name), f"register_{register}")(
                lambda _, *values, recorded=recorded: recorded.append(values)
            )
            for root, recorded in calls.items()
        ]
        assert_same_step(converted, model, compute_output)
        torch.testing.assert_close(calls[converted], calls[model], atol=1e-4, rtol=1e-4)
        for handle in handles:
            handle.remove()


def test_global_hooks_fire():
    model, compute_output = ENCODER.create()
    converted, called = create_converted_copy(model), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: called.append(module)):
        compute_output(converted)
    assert set(converted.children()) <= set(called)


@pytest.mark.parametrize("p", [0.0, 0.5, 1.0])
@parametrize_main_cases
def test_later_rates_take_effect(case, p):
    model, compute_output = case.create()
    converted = create_converted_copy(model)
    for module in (*model.modules(), *converted.modules()):
        for name in ("p", "activation_dropout"):
            if name in vars(module):
                setattr(module, name, p)
    assert_same_step(converted, model, compute_output)


@parametrize_main_cases
def test_schedule_controls_fused_rates(case, fusions):
    model, compute_output = case.create()
    rk.convert(model)
    expected = call_seeded(compute_output, model)
    fusions.clear()
    scheduler = rk.nn.RateScheduler(model, 2)
    assert torch.equal(compute_output(model), compute_output(model))
    assert not fusions
    scheduler.step()
    scheduler.step()
    assert torch.equal(call_seeded(compute_output, model), expected)
    assert fusions == case.fusions
    restored = pickle.loads(pickle.dumps(model))
    assert torch.equal(call_seeded(compute_output, restored), expected)


def test_replaced_children_and_methods_take_effect(monkeypatch):
    model, compute_output = ENCODER.create()
    converted = create_converted_copy(model)
    for layer in model, converted:
        layer.norm1, layer.dropout2, layer.activation = nn.Tanh(), nn.Identity(), torch.sigmoid
        layer.dropout1.eval()
    assert_same_step(converted, model, compute_output)
    monkeypatch.setattr(nn.TransformerEncoderLayer, "_ff_block", lambda self, x: x.cos())
    assert_same_step(converted, model, compute_output)
    monkeypatch.setattr(nn.TransformerEncoderLayer, "forward", lambda self, src: self.linear1(src))
    assert_same_step(converted, model, compute_output)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_reproduces_gradients(use_reentrant, fusions):
    layer = rk.convert(CASES["encoder_norm_first"].create()[0])
    x = make_random_tensor((3, 5, 16)).requires_grad_()
    expected = run_step(layer, lambda layer: layer(x))
    actual = run_step(layer, lambda layer: checkpoint(layer, x, use_reentrant=use_reentrant))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert fusions["norm"] == 3


@parametrize_main_cases
def test_fullgraph_compile_matches_model_with_converted_layers(case):
    model, compute_output = case.create()
    converted = create_converted_copy(model)
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            rk.convert(layer)
    torch.compiler.reset()
    for root in model, converted:
        root.compile(fullgraph=True, backend="eager")
    assert_same_step(converted, model, compute_output)


@parametrize_main_cases
def test_copies_stay_fused_and_revert_restores_classes(case, fusions):
    model, compute_output = case.create()
    converted = create_converted_copy(model)
    for duplicate in copy.deepcopy(converted), pickle.loads(pickle.dumps(converted)):
        fusions.clear()
        assert_same_step(duplicate, model, compute_output)
        assert fusions == case.fusions
        for module, original in zip(duplicate.modules(), model.modules(), strict=True):
            assert inspect.signature(module.forward).parameters.keys() == (
                inspect.signature(original.forward).parameters.keys()
            ) or isinstance(module, nn.Dropout)
        rk.revert(duplicate)
        assert list(map(type, duplicate.modules())) == list(map(type, model.modules()))


def test_blocks_are_reported_once():
    model, first, second = models.make_bert()[0], [], []
    rk.convert(rk.convert(model, report=first.append), report=second.append)
    assert ("encoder.layer.0.output", "BertOutput", None) in first
    assert all(entry.left_because for entry in second)


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_saved_bytes_are_at_most_those_without_dropout(activation):
    def count_saved_bytes(layer):
        sizes = {}

        def record_size(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        layer.self_attn.dropout = 0.0
        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            layer(make_random_tensor((3, 5, 16)))
        return sum(sizes.values())

    fused = rk.convert(nn.TransformerEncoderLayer(16, 2, 32, 0.1, activation))
    stock = nn.TransformerEncoderLayer(16, 2, 32, 0.0, activation)
    assert count_saved_bytes(fused) <= count_saved_bytes(stock)


@parametrize_main_cases
def test_explain_lists_fused_calls(case):
    model, inputs = case.build()
    expected = rk.explain(model, **inputs).calls
    actual = rk.explain(rk.convert(model), **inputs).calls
    describe = operator.attrgetter("rate", "elements", "ours")
    assert list(map(describe, actual)) == list(map(describe, expected))


@parametrize_main_cases
def test_mc_dropout_matches_unconverted_model(case):
    model, compute_output = case.create()
    outputs = []
    for root in model.eval(), create_converted_copy(model):
        with rk.mc_dropout(root), torch.no_grad():
            outputs.append(call_seeded(compute_output, root))
    torch.testing.assert_close(*outputs)
    assert not torch.allclose(outputs[0], compute_output(model))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("is_converted_first", [False, True])
def test_scripted_children_are_called(is_converted_first):
    model, compute_output = ENCODER.create()
    converted = create_converted_copy(model) if is_converted_first else copy.deepcopy(model)
    converted.norm1 = torch.jit.script(converted.norm1)
    converted.activation = torch.jit.script(nn.GELU())
    assert_same_step(rk.convert(converted), model, compute_output)


@pytest.mark.parametrize("strict", [False, True])
def test_export_contains_only_pytorch_ops(strict):
    layer, inputs = ENCODER.build()
    program = torch.export.export(rk.convert(layer), (), inputs, strict=strict)
    targets = [str(node.target) for node in program.graph.nodes]
    assert targets.count("aten.dropout.default") == 3
    assert not any("regkernels" in target for target in targets)
