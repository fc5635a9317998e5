"""rk.convert on real peft. The reference is peft's own forward around rk.nn.Dropout, which
generates the same keys in the same order."""

import copy
import functools
import io
import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import regkernels as rk
from regkernels._dispatch.operator import OVERLOAD_NAME
from regkernels._patching.transforms import apply_transform
from regkernels.integrations.peft import FusedLora

from ..support.backends import ROOT
from ..support.tensors import make_random_tensor, parametrize

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")

TOKENS = torch.arange(48).view(4, 12) % 31


def create_lora_config(**options):
    defaults = {"r": 4, "lora_dropout": 0.25, "target_modules": "all-linear"}
    return peft.LoraConfig(**{**defaults, "init_lora_weights": False, **options})


def create_llama(dtype=torch.float32):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=31, num_hidden_layers=1, use_cache=False, **sizes)
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).to(dtype)


def create_peft_model(base=None, **options):
    return peft.get_peft_model(
        create_llama() if base is None else base, create_lora_config(**options)
    ).train()


def convert_dropout_only(model):
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout):
            apply_transform(name, module)
    return model


def create_fused_and_reference(create_model=create_peft_model):
    return rk.convert(create_model()), convert_dropout_only(create_model())


def run_step(model, **options):
    torch.manual_seed(1)
    model.zero_grad()
    out = model(TOKENS, labels=TOKENS, **options)
    if out.loss.requires_grad:
        out.loss.backward()
    gradients = {name: w.grad for name, w in model.named_parameters() if w.grad is not None}
    return {"logits": out.logits.detach(), **gradients}


def assert_same_step(fused_model, reference_model, tolerance=1e-5):
    """`tolerance` is relative to each tensor's norm. A different mask gives about 0.5."""
    actual, expected = run_step(fused_model), run_step(reference_model)
    assert len(actual) == len(expected) > 1
    for actual_tensor, expected_tensor in zip(actual.values(), expected.values(), strict=True):
        assert actual_tensor.dtype == expected_tensor.dtype
        error = (actual_tensor.double() - expected_tensor.double()).norm()
        assert error <= tolerance * expected_tensor.double().norm()


def get_random_calls(model):
    return rk.explain(model, TOKENS).calls


def get_lora_conversions(model):
    conversions = []
    rk.convert(model, report=conversions.append)
    return [conversion for conversion in conversions if conversion.kind.startswith("lora.")]


def get_first_adapter(model):
    return model.base_model.model.model.layers[0].self_attn.q_proj


def freeze_down_projections(model):
    for name, parameter in model.named_parameters():
        if "lora_A" in name:
            parameter.requires_grad_(False)
    return model


@parametrize(
    "options",
    [
        {},
        {"r": 80},
        {"use_rslora": True, "r": 3, "lora_alpha": 2},
        {"lora_bias": True},
        {"use_dora": True},
    ],
)
@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
def test_training_step_matches_peft(options):
    fused_model, reference_model = create_fused_and_reference(lambda: create_peft_model(**options))
    calls = get_random_calls(fused_model)
    assert len(calls) == 7 and not any("lora_dropout" in call.where for call in calls)
    assert_same_step(fused_model, reference_model)


def test_adapter_saves_only_its_input_and_low_rank_activation():
    calls = get_random_calls(rk.convert(create_peft_model()))
    assert {call.saved_bytes for call in calls} == {TOKENS.numel() * 4 * 4}


@parametrize("compiled", [False, True])
def test_frozen_down_projection_saves_no_input(compiled):
    def create_model():
        torch.manual_seed(0)
        model = create_peft_model(nn.Sequential(nn.Linear(32, 8)), target_modules=["0"])
        return freeze_down_projections(model).base_model.model[0]

    x, saved_shapes, results = make_random_tensor((50, 32)).requires_grad_(), [], []

    def record_saved(tensor):
        saved_shapes.append(tensor.shape)
        return tensor

    fused_layer, reference_layer = create_fused_and_reference(create_model)
    if compiled:
        torch.compiler.reset()
        fused_layer.compile(backend="aot_eager", fullgraph=True)
    for layer in reference_layer, fused_layer:
        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(record_saved, lambda tensor: tensor):
            out = layer(x)
        results.append([out, *torch.autograd.grad(out, (x, layer.lora_B["default"].weight), out)])
    torch.testing.assert_close(*results)
    assert (50, 4) in saved_shapes and x.shape not in saved_shapes


def test_dora_saves_less_than_peft_without_dropout():
    fused_model, plain = (create_peft_model(lora_dropout=p, use_dora=True) for p in (0.1, 0.0))
    saved = [rk.explain(model, TOKENS).saved_bytes for model in (rk.convert(fused_model), plain)]
    assert saved[0] < saved[1]


@pytest.mark.parametrize(
    "autocast, dtype", [(False, torch.bfloat16), (True, torch.bfloat16), (True, torch.float32)]
)
@parametrize("use_dora", [False, True])
def test_mixed_precision(autocast, dtype, use_dora):
    """Against the same step in float32, the error is at most twice peft's."""
    fused_model, reference_model = create_fused_and_reference(
        lambda: create_peft_model(create_llama(dtype), use_dora=use_dora)
    )
    exact = run_step(copy.deepcopy(reference_model).float())
    with torch.autocast("cpu", enabled=autocast):
        actual, peft_result = run_step(fused_model), run_step(reference_model)
    for name, expected_tensor in exact.items():
        assert actual[name].dtype == peft_result[name].dtype
        peft_error = (peft_result[name] - expected_tensor).norm()
        assert (actual[name] - expected_tensor).norm() <= 2 * peft_error


@parametrize("options", [{}, {"bias": "all"}, {"use_dora": True}])
def test_gpt2_transposed_layers(options):
    def create_model():
        rates = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        config = transformers.GPT2Config(vocab_size=31, n_embd=16, n_layer=1, n_head=2, **rates)
        torch.manual_seed(0)
        return create_peft_model(
            transformers.GPT2LMHeadModel(config), fan_in_fan_out=True, **options
        )

    assert_same_step(*create_fused_and_reference(create_model))


def test_saved_memory_is_below_peft_without_dropout():
    fused_model, plain = (
        create_peft_model(create_llama(torch.bfloat16), lora_dropout=p) for p in (0.1, 0.0)
    )
    saved = [rk.explain(model, TOKENS).saved_bytes for model in (rk.convert(fused_model), plain)]
    assert saved[0] < 0.7 * saved[1]


@parametrize("second", [{}, {"lora_dropout": 0.0}, {"use_dora": True}])
def test_adapters_added_later_and_used_together(second):
    models = create_fused_and_reference()
    for model in models:
        torch.manual_seed(2)
        model.add_adapter(
            "second", create_lora_config(r=2, target_modules=["q_proj", "lm_head"], **second)
        )
        convert_dropout_only(model).base_model.set_adapter(["default", "second"])
    assert_same_step(*models)
    for model in models:
        model.set_adapter("second")
    assert_same_step(*models)


@parametrize("use_dora", [False, True])
def test_disabled_merged_and_eval_results_are_bitwise_equal_to_peft(use_dora):
    def generate_results(model):
        with model.disable_adapter():
            yield run_step(model)
        model.merge_adapter()
        yield run_step(model)
        model.unmerge_adapter()
        yield run_step(model.eval())
        if not use_dora:
            yield run_step(model, adapter_names=["default", "__base__"] * 2)
        yield run_step(model.merge_and_unload())

    actual, expected = (
        list(generate_results(rk.convert(create_peft_model(use_dora=use_dora)))),
        list(generate_results(create_peft_model(use_dora=use_dora))),
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_save_pretrained_loads_in_plain_peft(tmp_path):
    model = rk.convert(create_peft_model())
    assert model.state_dict().keys() == create_peft_model().state_dict().keys()
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(create_llama(), tmp_path)
    assert torch.equal(loaded(TOKENS).logits, model.eval()(TOKENS).logits)


def test_copies_stay_converted_and_revert_undoes_it():
    model, file = rk.convert(create_peft_model()), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for other in copy.deepcopy(model), torch.load(file, weights_only=False):
        assert sum(isinstance(module, FusedLora) for module in other.modules()) == 7
        assert_same_step(other, model, 0)
    assert not get_lora_conversions(model)
    classes = [
        [type(module) for module in m.modules()] for m in (rk.revert(model), create_peft_model())
    ]
    assert classes[0] == classes[1]


@parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model = rk.convert(create_peft_model())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    assert_same_step(model, rk.convert(create_peft_model()), 0)


@pytest.mark.parametrize("checkpointed, use_dora", [(False, False), (True, False), (False, True)])
def test_compile(checkpointed, use_dora):
    fused_model, reference_model = create_fused_and_reference(
        lambda: create_peft_model(target_modules=["up_proj", "down_proj"], use_dora=use_dora)
    )
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    mlp = fused_model.base_model.model.model.layers[0].mlp
    inner = functools.partial(checkpoint, mlp.forward, use_reentrant=False)
    torch.compiler.reset()
    mlp.forward = torch.compile(
        inner if checkpointed else mlp.forward, backend=backend, fullgraph=True
    )
    assert_same_step(fused_model, reference_model)
    call_count = "".join(graphs).count(f"regkernels.dropout_linear.{OVERLOAD_NAME}(")
    assert call_count == (4 if use_dora else 2)


@parametrize("bits", [4, 8])
@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
def test_quantized_base(bits, tmp_path):
    pytest.importorskip("bitsandbytes")
    create_llama().save_pretrained(tmp_path)

    def create_model():
        config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
        base = transformers.LlamaForCausalLM.from_pretrained(
            tmp_path, quantization_config=config, device_map="cpu"
        )
        torch.manual_seed(0)
        return create_peft_model(base)

    fused_model, reference_model = create_model(), convert_dropout_only(create_model())
    class_name = "lora.Linear4bit" if bits == 4 else "lora.Linear8bitLt"
    assert [conversion[1:] for conversion in get_lora_conversions(fused_model)] == [
        (class_name, None)
    ] * 7
    # An 8-bit layer rounds its input to float16, and then to steps of 1/127 of a row's largest.
    assert_same_step(fused_model, reference_model, 1e-5 if bits == 4 else 1 / 127)


def test_adapter_hooks_receive_the_dropped_input():
    fused_model, reference_model = create_fused_and_reference()
    hook_inputs = []
    for model in fused_model, reference_model:
        linear = get_first_adapter(model).lora_A["default"]
        linear.register_forward_pre_hook(lambda module, inputs: hook_inputs.append(inputs[0]))
    assert_same_step(fused_model, reference_model)
    assert torch.equal(*hook_inputs) and not hook_inputs[0].all()


@parametrize("use_dora", [False, True])
@parametrize("child", ["base_layer", "lora_B.default", "lora_dropout.default"])
def test_child_hooks_receive_unmodified_outputs(use_dora, child):
    models = create_fused_and_reference(lambda: create_peft_model(use_dora=use_dora))
    hook_outputs = [], []
    for model, outputs in zip(models, hook_outputs, strict=True):
        get_first_adapter(model).get_submodule(child).register_forward_hook(
            lambda module, inputs, output, outputs=outputs: outputs.append(output)
        )
    assert_same_step(*models)
    assert hook_outputs[0]
    torch.testing.assert_close(*hook_outputs)


def test_global_hooks_observe_every_child():
    model = rk.convert(create_peft_model())
    layer, called = get_first_adapter(model), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: called.append(module)):
        layer(make_random_tensor((2, 64)))
    adapter = [children["default"] for children in (layer.lora_dropout, layer.lora_A, layer.lora_B)]
    assert called == [layer.base_layer, *adapter, layer]


def test_per_sample_gradients_with_torch_func():
    layers = [get_first_adapter(model) for model in create_fused_and_reference()]
    x, results = make_random_tensor((3, 5, 64)), []
    for layer in layers:
        torch.manual_seed(1)
        compute_grad = torch.func.grad(lambda x, layer=layer: layer(x).square().sum())
        results.append(torch.vmap(compute_grad, randomness="same")(x))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@parametrize("p", [0.0, 0.6])
@parametrize("use_dora", [False, True])
def test_rate_changed_after_conversion(p, use_dora):
    models = create_fused_and_reference(lambda: create_peft_model(use_dora=use_dora))
    for model in models:
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = p
    assert_same_step(*models)


def test_mode_is_read_from_the_dropout_layer():
    fused_model, reference_model = create_fused_and_reference()
    with rk.mc_dropout(fused_model), rk.mc_dropout(reference_model):
        assert_same_step(fused_model, reference_model)
        assert not torch.equal(fused_model(TOKENS).logits, fused_model(TOKENS).logits)


def test_scheduled_adapters_stay_fused():
    models = create_fused_and_reference()
    for model in models:
        rk.nn.RateScheduler(model, 2).step()
    calls = {(call.what, call.rate) for call in get_random_calls(models[0])}
    assert calls == {("Linear", 0.125)}
    assert_same_step(*models)


def override_forward(model):
    model.base_model.model[0].forward = model.base_model.model[0].forward
    return model


def hook_base_layer(model):
    model.base_model.model[0].base_layer.register_forward_hook(lambda *_: None)
    return model


def replace_dropout(model):
    model.base_model.model[0].lora_dropout["default"] = nn.AlphaDropout(0.1)
    return model


@pytest.mark.parametrize(
    "base, options, modify, reason",
    [
        (nn.Linear, {"use_dora": True}, hook_base_layer, "'default' is a DoraLinearVariant"),
        (lambda *sizes: nn.Conv1d(*sizes, 1), {}, None, "not a dense or bitsandbytes"),
        (nn.Linear, {}, override_forward, "overrides forward"),
        (nn.Linear, {}, replace_dropout, "not an nn.Dropout"),
    ],
)
def test_unsupported_layers_are_reported(base, options, modify, reason):
    model = create_peft_model(nn.Sequential(base(8, 8)), target_modules=["0"], **options)
    (conversion,) = get_lora_conversions(modify(model) if modify else model)
    assert reason in conversion.left_because
    assert not any(isinstance(module, FusedLora) for module in model.modules())
    (call,) = rk.explain(model, make_random_tensor((2, 8, 8))).calls
    assert call.ours and "get_peft_model" not in str(call)


def test_explain_advises_converting_after_get_peft_model():
    model = create_peft_model(rk.convert(create_llama()))
    assert {call.advice for call in get_random_calls(model)} == {
        "rk.convert(model), after get_peft_model"
    }
    assert {(call.ours, call.advice) for call in get_random_calls(rk.convert(model))} == {
        (True, "")
    }


def test_peft_is_never_imported():
    sources = "".join(path.read_text() for path in (ROOT / "regkernels").rglob("*.py"))
    assert not re.search(r"^\s*(import|from) peft\b", sources, re.M)


@pytest.mark.slow
def test_fine_tuning_a_pretrained_model_matches_peft():
    """The model learns to capitalize held-out words, and reaches the same loss as with peft."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    words = sorted(w[1:] for w in tokenizer.get_vocab() if w[0] == "Ġ" and w[1:].isascii())
    words = [word for word in words if len(word) == 4 and word.isalpha() and word.islower()]
    order = torch.randperm(len(words), generator=torch.Generator().manual_seed(0))

    def compute_loss(model, indices):
        lines = [f"Shout {words[i]}: {words[i].upper()}!" for i in indices]
        batch = tokenizer(lines, padding=True, return_tensors="pt")
        return model(**batch, labels=batch.input_ids.where(batch.attention_mask == 1, -100)).loss

    def measure_held_out_losses(prepare):
        base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        torch.manual_seed(0)
        model = prepare(create_peft_model(base, r=16, lora_dropout=0.1, init_lora_weights=True))
        optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], 1e-3)
        before = compute_loss(model.eval(), order[:64]).item()
        for indices in order[64 : 64 + 30 * 8].split(8):
            optimizer.zero_grad()
            compute_loss(model.train(), indices).backward()
            optimizer.step()
        return before, compute_loss(model.eval(), order[:64]).item()

    initial_loss, fused_loss = measure_held_out_losses(rk.convert)
    _, peft_loss = measure_held_out_losses(lambda model: model)
    print(
        f"held-out loss: initial {initial_loss:.3f}, fused {fused_loss:.3f}, peft {peft_loss:.3f}"
    )
    assert fused_loss < initial_loss / 2
    assert abs(fused_loss - peft_loss) < 0.05 * (initial_loss - peft_loss)
