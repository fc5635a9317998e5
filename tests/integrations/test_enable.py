import functools
import inspect
import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.checkpoint import checkpoint

import regkernels as rk
from bench.timing import measure_saved_bytes
from regkernels.integrations.function_patching import get_unpatched_function

from ..pytorch.test_distributed import torchrun
from ..support.graphs import get_backward_node_names
from ..support.tensors import make_random_tensor, parametrize
from . import models
from .seeding import call_seeded

# A function's name, an input shape, and the dimensions that share a mask value.
DROPOUT_CASES = [
    ("dropout", (64, 64), ()),
    ("dropout1d", (64, 64), (1,)),
    ("dropout1d", (8, 8, 64), (2,)),
    ("dropout2d", (8, 8, 8, 8), (2, 3)),
    ("dropout3d", (64, 4, 4, 4), (1, 2, 3)),
    ("dropout3d", (8, 8, 4, 4, 4), (2, 3, 4)),
    ("alpha_dropout", (64, 64), ()),
    ("feature_alpha_dropout", (8, 8, 64), (2,)),
]
ATTENTION = "scaled_dot_product_attention"
ORIGINALS = {
    name: get_unpatched_function(getattr(F, name))
    for name in (*(row[0] for row in DROPOUT_CASES), ATTENTION)
}
IMPORTED_DROPOUT = F.dropout
X, HEADS = make_random_tensor((64, 64)), make_random_tensor((2, 4, 32, 16))


def test_import_does_not_patch_torch():
    program = """
import torch
before = dict(vars(torch.nn.functional))
import regkernels
assert dict(vars(torch.nn.functional)) == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_enable_and_disable_are_idempotent():
    rk.enable()
    wrapper = F.scaled_dot_product_attention
    rk.enable()
    assert F.scaled_dot_product_attention is wrapper is not ORIGINALS[ATTENTION]
    assert torch.equal(call_seeded(IMPORTED_DROPOUT, X), call_seeded(rk.dropout, X))
    rk.disable()
    assert F.scaled_dot_product_attention is ORIGINALS[ATTENTION]
    assert F.dropout.__code__ is ORIGINALS["dropout"].__code__
    assert inspect.signature(F.dropout) == inspect.signature(ORIGINALS["dropout"])
    args = HEADS, HEADS, HEADS, None, 0.5
    assert torch.equal(call_seeded(wrapper, *args), call_seeded(ORIGINALS[ATTENTION], *args))
    rk.disable()


def test_enable_wraps_another_librarys_replacement(monkeypatch):
    monkeypatch.setattr(F, "dropout", replacement := lambda *args: "replaced")
    rk.enable()
    try:
        assert F.dropout(X, 0.5, False) == "replaced"
        assert torch.equal(call_seeded(F.dropout, X), call_seeded(rk.dropout, X))
    finally:
        rk.disable()
    assert F.dropout is replacement


@pytest.mark.parametrize("name, shape, shared_dims", DROPOUT_CASES)
@parametrize("inplace", [False, True])
def test_each_dropout_function_uses_the_kernels(enabled, device, name, shape, shared_dims, inplace):
    x, function = make_random_tensor(shape, device=device), getattr(F, name)
    op = rk.alpha_dropout if "alpha" in name else rk.dropout
    expected = call_seeded(op, x, 0.3, shared_dims=shared_dims)
    output = call_seeded(function, x, 0.3, True, inplace)
    assert torch.equal(output, expected) and (output is x) == inplace
    assert inspect.signature(function) == inspect.signature(ORIGINALS[name])
    is_identity_by_default = torch.equal(function(input=x), x)
    assert is_identity_by_default == torch.equal(ORIGINALS[name](x), x)


@pytest.mark.parametrize("name, shape, shared_dims", DROPOUT_CASES)
def test_mask_sharing_and_values_match_pytorch(enabled, name, shape, shared_dims):
    functions = getattr(F, name), ORIGINALS[name]
    actual, expected = (function(torch.ones(shape), 0.3, True) for function in functions)
    torch.testing.assert_close(actual.unique(), expected.unique())
    for dim in range(len(shape)):
        assert (
            actual.diff(dim=dim).any() == expected.diff(dim=dim).any() == (dim not in shared_dims)
        )


def get_result_or_error(function, *args, **kwargs):
    try:
        output = call_seeded(function, *args, **kwargs)
    except Exception as error:
        return repr(error)
    return repr(output.values() if output.is_nested else output), type(output)


class TaggedTensor(torch.Tensor):
    pass


FALLBACK_CALLS = {
    "eval": lambda: ("dropout", X, 0.5, False),
    "zero": lambda: ("dropout", X, 0.0),
    "one": lambda: ("dropout", X, 1.0),
    "above_one": lambda: ("dropout", X, 1.5),
    "nan": lambda: ("dropout", X, float("nan")),
    "tensor_rate": lambda: ("dropout", X, torch.tensor(0.5)),
    "truthy": lambda: ("dropout", X, 0.5, 1),
    "list": lambda: ("dropout", [1.0]),
    "integers": lambda: ("dropout", X.long()),
    "complex": lambda: ("dropout", X * 1j),
    "subclass": lambda: ("dropout", X.as_subclass(TaggedTensor)),
    "jagged": lambda: ("dropout", torch.nested.nested_tensor([X, X[:3]], layout=torch.jagged)),
    "leaf_in_place": lambda: ("dropout", X.clone().requires_grad_(), 0.5, True, True),
    "overlap_in_place": lambda: ("dropout", torch.ones(1).expand(64, 64), 0.5, True, True),
    "rank": lambda: ("dropout1d", HEADS),
    "ambiguous_rank": lambda: ("dropout2d", HEADS[0]),
    "no_attention_dropout": lambda: (ATTENTION, HEADS, HEADS, HEADS),
    "attention_subclass": lambda: (
        ATTENTION,
        HEADS.as_subclass(TaggedTensor),
        HEADS,
        HEADS,
        None,
        0.1,
    ),
    "mask_and_causal": lambda: (ATTENTION, HEADS, HEADS, HEADS, X[:32, :32], 0.1, True),
    "mask_dtype": lambda: (ATTENTION, HEADS, HEADS, HEADS, X[:32, :32].half(), 0.1),
    "mask_shape": lambda: (ATTENTION, HEADS, HEADS, HEADS, X, 0.1),
    "dtypes": lambda: (ATTENTION, HEADS, HEADS.double(), HEADS, None, 0.1),
    "heads": lambda: (ATTENTION, HEADS, HEADS[:, :2], HEADS[:, :2], None, 0.1),
}


@pytest.mark.filterwarnings("ignore")
@parametrize("case", FALLBACK_CALLS)
def test_unsupported_calls_give_pytorchs_result_or_error(enabled, case):
    name, *args = FALLBACK_CALLS[case]()
    assert get_result_or_error(getattr(F, name), *args) == get_result_or_error(
        ORIGINALS[name], *FALLBACK_CALLS[case]()[1:]
    )


@pytest.mark.oldest_torch
@pytest.mark.parametrize("bias", [causal_upper_left, causal_lower_right])
@pytest.mark.filterwarnings("ignore")
def test_causal_bias_matches_its_materialized_mask(enabled, bias):
    query, mask = HEADS[:, :, :20], bias(20, 32)
    for p in 0.0, 0.2:
        expected = call_seeded(
            rk.scaled_dot_product_attention, query, HEADS, HEADS, mask._materialize(), p
        )
        for function in F.scaled_dot_product_attention, ORIGINALS[ATTENTION]:
            torch.testing.assert_close(
                call_seeded(function, query, HEADS, HEADS, mask, p), expected
            )


def test_size_thresholds_select_pytorch(enabled, monkeypatch):
    def uses_kernels(name, shape):
        x = torch.ones(shape)
        args = (x, x, x, None, 0.5) if name == ATTENTION else (x,)
        return not torch.equal(
            call_seeded(getattr(F, name), *args), call_seeded(ORIGINALS[name], *args)
        )

    monkeypatch.undo()
    assert uses_kernels("dropout", (2048,)) and not uses_kernels("dropout", (2047,))
    assert uses_kernels("dropout2d", (4, 512, 7, 7)) and not uses_kernels(
        "dropout2d", (4, 512, 28, 28)
    )
    assert uses_kernels(ATTENTION, (2, 4, 64, 8)) and not uses_kernels(ATTENTION, (2, 4, 32, 8))


def test_subclass_matches_functions_by_identity(enabled):
    class HandlingTensor(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is F.dropout or func is F.scaled_dot_product_attention:
                return "handled"
            return super().__torch_function__(func, types, args, kwargs)

    x = HEADS.as_subclass(HandlingTensor)
    assert F.dropout(x) == F.scaled_dot_product_attention(HEADS, x, x, dropout_p=0.1) == "handled"


def test_subclass_dispatch_tables_match_before_and_after_enable():
    def build_table():
        return {F.dropout: "handled", F.scaled_dot_product_attention: "handled"}

    class TableTensor(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return table.get(func) or super().__torch_function__(func, types, args, kwargs)

    def call_functions():
        return [F.dropout(x), F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)]

    table = build_table()
    x = HEADS.as_subclass(TableTensor)
    rk.enable()
    try:
        assert call_functions() == ["handled"] * 2
        table = build_table()
        assert call_functions() == ["handled"] * 2
    finally:
        rk.disable()
    assert call_functions() == ["handled"] * 2


@parametrize("value_width", [16, 8])
@parametrize("rank", [3, 4, 5])
def test_attention_output_has_pytorchs_strides(enabled, rank, value_width):
    query = make_random_tensor((*[2] * (rank - 3), 32, 4, 16)).transpose(-2, -3).requires_grad_()
    args = query, query, query[..., :value_width], None, 0.1
    output = F.scaled_dot_product_attention(*args)
    assert "AttentionBackward" in get_backward_node_names(output)
    assert output.stride() == ORIGINALS[ATTENTION](*args).stride()


@parametrize("mask_dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_attention_autocasts_a_float_mask(enabled, mask_dtype):
    query = HEADS.clone().requires_grad_()
    # Rounding to bfloat16 changes these values by up to 0.5, and so changes the weights.
    mask = (200 + make_random_tensor((32, 32))).to(mask_dtype)
    with torch.autocast("cpu", torch.bfloat16):
        actual = call_seeded(F.scaled_dot_product_attention, query, HEADS, HEADS, mask, 0.1)
    inputs = [tensor.bfloat16() for tensor in (HEADS, HEADS, HEADS, mask)]
    assert "AttentionBackward" in get_backward_node_names(actual)
    assert torch.equal(actual, call_seeded(rk.scaled_dot_product_attention, *inputs, 0.1))


def test_jagged_attention_returns_a_nested_tensor(enabled):
    rows = torch.nested.nested_tensor(
        [make_random_tensor((n, 2, 8)) for n in (3, 5)], layout=torch.jagged
    )
    heads = rows.transpose(1, 2)
    assert F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1).is_nested


def test_function_mode_does_not_change_the_implementation(enabled):
    with torch.device("cpu"):
        actual = call_seeded(F.dropout, X)
    assert torch.equal(actual, call_seeded(rk.dropout, X))


@parametrize("name", ["bert", "gpt2", "llama", "t5", "bart", "whisper"])
def test_transformers_models_use_the_kernels_and_save_no_masks(name):
    model, inputs = getattr(models, f"make_{name}")()
    expected = models.compute_hidden_states(model.eval(), inputs)
    eval_bytes = measure_saved_bytes(lambda: model(**inputs))
    rk.enable()
    try:
        assert torch.equal(models.compute_hidden_states(model, inputs), expected)
        calls = rk.explain(model, **inputs).calls
        assert len(calls) > 1 and all(call.ours for call in calls)
        # In T5, ReLU saves its output and the next layer saves the output of dropout.
        relu_output_bytes = 2 * models.TOKENS.numel() * 32 * 4 if name == "t5" else 0
        assert (
            measure_saved_bytes(lambda: model.train()(**inputs)) <= eval_bytes + relu_output_bytes
        )
    finally:
        rk.disable()


def test_padding_tokens_do_not_affect_the_output(enabled):
    model, inputs = models.make_bert()
    masked_inputs = {**inputs, "input_ids": inputs["input_ids"] * models.PADDING}
    outputs = [
        call_seeded(models.compute_hidden_states, model, x)[1, :11] for x in (inputs, masked_inputs)
    ]
    torch.testing.assert_close(*outputs)


def make_encoder_layer():
    return torch.nn.TransformerEncoderLayer(64, 2, 64, 0.2, batch_first=True)


SEQUENCES = make_random_tensor((2, 32, 64))


def compute_gradients(call, layer):
    layer.zero_grad()
    call_seeded(call, SEQUENCES.clone().requires_grad_()).mul(SEQUENCES).sum().backward()
    return [parameter.grad for parameter in layer.parameters()]


def test_eval_keeps_its_fast_path(enabled):
    layer = make_encoder_layer().eval()
    with torch.no_grad(), torch.profiler.profile() as profile:
        layer(SEQUENCES)
    assert "aten::_transformer_encoder_layer_fwd" in [event.name for event in profile.events()]


@parametrize("need_weights", [False, True])
def test_multi_head_attention(enabled, need_weights):
    layer = torch.nn.MultiheadAttention(64, 2, 0.2, batch_first=True)
    nodes = get_backward_node_names(layer(*[SEQUENCES] * 3, need_weights=need_weights)[0])
    assert ("DropoutBackward" if need_weights else "AttentionBackward") in nodes


@parametrize("reentrant", [False, True])
def test_checkpointing(enabled, reentrant):
    layer = make_encoder_layer()
    torch.testing.assert_close(
        compute_gradients(lambda x: checkpoint(layer, x, use_reentrant=reentrant), layer),
        compute_gradients(layer, layer),
    )


@pytest.mark.oldest_torch
@parametrize("starts_enabled", [False, True])
@parametrize("reentrant", [False, True])
@parametrize("variant", ["plain", "nested", "compiled", "other_thread"])
def test_checkpoint_recomputes_with_the_forward_implementation(starts_enabled, reentrant, variant):
    def apply_layer(x):
        return checkpoint(layer, x, use_reentrant=reentrant) if variant == "nested" else layer(x)

    def run_forward_and_toggle(x):
        function = functools.partial(checkpoint, apply_layer, x, use_reentrant=reentrant)
        with ThreadPoolExecutor(1) as pool:
            output = pool.submit(function).result() if variant == "other_thread" else function()
        (rk.disable if starts_enabled else rk.enable)()
        return output

    layer = make_encoder_layer()
    if variant == "compiled":
        torch.compiler.reset()
        layer.dropout = torch.compile(layer.dropout, backend="eager", fullgraph=True)
    try:
        if starts_enabled:
            rk.enable()
        expected = compute_gradients(layer, layer)
        torch.testing.assert_close(compute_gradients(run_forward_and_toggle, layer), expected)
        is_enabled = torch.equal(call_seeded(F.dropout, X), call_seeded(rk.dropout, X))
        is_installed = F.scaled_dot_product_attention is not ORIGINALS[ATTENTION]
        assert is_enabled == is_installed == (not starts_enabled)
    finally:
        rk.disable()


@pytest.mark.oldest_torch
def test_compiled_dropout_is_guarded_on_the_patched_code():
    torch.compiler.reset()
    compiled = torch.compile(lambda x: IMPORTED_DROPOUT(x), backend="eager", fullgraph=True)
    try:
        for toggle, expected_function in [(rk.disable, F.dropout), (rk.enable, rk.dropout)] * 2:
            toggle()
            assert torch.equal(call_seeded(compiled, X), call_seeded(expected_function, X))
    finally:
        rk.disable()


@pytest.mark.oldest_torch
def test_compiled_code_follows_enable_and_disable():
    def record_graph(graph, inputs):
        graphs.append(str(graph.print_readable(print_output=False)))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    layer, graphs = make_encoder_layer(), []
    compiled = torch.compile(layer, backend=record_graph, fullgraph=True)
    before = compute_gradients(compiled, layer)
    rk.enable()
    try:
        torch._dynamo.trace_rules.clear_lru_cache()  # init_process_group also clears it.
        expected = compute_gradients(layer, layer)
        torch.testing.assert_close(compute_gradients(compiled, layer), expected)
        actual = torch.compile(
            lambda x: checkpoint(layer, x, use_reentrant=False), backend="aot_eager", fullgraph=True
        )
        torch.testing.assert_close(compute_gradients(actual, layer), expected)
        torch.testing.assert_close(
            compute_gradients(lambda x: checkpoint(compiled, x, use_reentrant=False), layer),
            expected,
        )
    finally:
        rk.disable()
    torch.testing.assert_close(compute_gradients(compiled, layer), before)
    assert ["regkernels.attention" in graph for graph in graphs[:2]] == [False, True]


@pytest.mark.oldest_torch
@pytest.mark.filterwarnings("ignore")
def test_fallback_calls_compile_without_graph_breaks(enabled):
    def call(x):
        return F.dropout2d(x) + F.dropout(x, 0.5, False)

    torch.compiler.reset()
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(call_seeded(compiled, HEADS[0]), call_seeded(call, HEADS[0]))


@parametrize("strict", [False, True])
def test_export_gives_pytorchs_graph(strict):
    def export_ops():
        graph = torch.export.export(layer, (SEQUENCES,), strict=strict).graph
        return [node.target for node in graph.nodes if node.op == "call_function"]

    layer = make_encoder_layer()
    expected = export_ops()
    rk.enable()
    try:
        assert export_ops() == expected
    finally:
        rk.disable()


class FunctionalModel(torch.nn.Module):
    def forward(self, x):
        return F.dropout(F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), 0.1, self.training)


@pytest.mark.oldest_torch
@pytest.mark.filterwarnings("ignore")
@parametrize("method", ["script", "trace"])
def test_torchscript_uses_the_original_functions(method):
    model = torch.nn.Sequential(make_encoder_layer(), FunctionalModel())
    expected, serialized = call_seeded(model, SEQUENCES), io.BytesIO()
    rk.enable()
    try:
        scripted = (
            torch.jit.script(model)
            if method == "script"
            else torch.jit.trace(model, SEQUENCES, check_trace=False)
        )
        torch.jit.save(scripted, serialized)
        torch.testing.assert_close(call_seeded(scripted, SEQUENCES), expected)
    finally:
        rk.disable()


def test_fx_and_pickle(enabled):
    traced = torch.fx.symbolic_trace(FunctionalModel())
    targets = [node.target for node in traced.graph.nodes]
    assert targets[1:3] == [F.scaled_dot_product_attention, F.dropout]
    serialized = pickle.dumps((traced, F.dropout, F.scaled_dot_product_attention))
    assert b"regkernels" not in serialized
    rk.disable()
    traced, *functions = pickle.loads(serialized)
    assert functions[0] is F.dropout and functions[1] is ORIGINALS[ATTENTION]
    assert torch.equal(call_seeded(traced, HEADS), call_seeded(FunctionalModel(), HEADS))


@parametrize("stored_while_enabled", [False, True])
@parametrize("saved_while_enabled", [False, True])
def test_saving_a_model_that_stores_the_functions(stored_while_enabled, saved_while_enabled):
    names = "dropout", ATTENTION, "multi_head_attention_forward"
    model, buffer = torch.nn.Identity(), io.BytesIO()
    try:
        (rk.enable if stored_while_enabled else rk.disable)()
        model.functions = [getattr(F, name) for name in names]
        (rk.enable if saved_while_enabled else rk.disable)()
        torch.save(model, buffer)
    finally:
        rk.disable()
    assert b"regkernels" not in buffer.getvalue()
    loaded = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    assert loaded.functions == [getattr(F, name) for name in names]


def test_a_trainer_resumes_to_the_same_weights(enabled, tmp_path):
    pytest.importorskip("accelerate")
    transformers = models.transformers
    rows = [{"input_ids": row, "labels": row} for row in models.TOKENS.repeat(4, 1)]

    def run_trainer(**options):
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(models.make_gpt2()[0].config)
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=2,
            gradient_checkpointing=True,
            use_cpu=True,
            disable_tqdm=True,
            report_to=[],
        )
        transformers.Trainer(model, arguments, train_dataset=rows).train(**options)
        return model.state_dict()

    uninterrupted = run_trainer()
    resumed = run_trainer(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)


@pytest.mark.slow
def test_ddp_and_fsdp():
    torchrun(2, "tests.integrations.parallel_checks")


@pytest.mark.oldest_torch
def test_enabling_again_does_not_recompile():
    graphs, x = [], torch.randn(2, 4, 16)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    torch.compiler.reset()
    compiled = torch.compile(
        layer, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    for _ in range(3):
        for set_state in rk.enable, rk.disable:
            set_state()
            compiled(x)
    assert len(graphs) == 2
