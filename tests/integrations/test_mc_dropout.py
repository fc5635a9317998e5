import copy
import random as python_random
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import regkernels as rk

from ..support.tensors import make_random_tensor, parametrize
from . import models
from .seeding import call_seeded

timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")

pytestmark = pytest.mark.filterwarnings("error:mc_dropout")

ONES = torch.ones(2, 8, 64)


def assert_matches_training(model, reference_model, run_model):
    """With one seed, equal outputs show that every dropout call of training is active."""
    reference_model.load_state_dict(model.state_dict())
    before = [(type(module), module.training) for module in model.eval().modules()]
    with rk.mc_dropout(model):
        outputs = [call_seeded(run_model, model) for _ in range(2)]
    expected = call_seeded(run_model, reference_model.train())
    assert all(torch.equal(output, expected) for output in outputs)
    assert [(type(module), module.training) for module in model.modules()] == before


@parametrize("name", ["bert", "gpt2", "llama", "t5", "bart", "whisper"])
def test_transformers_models_match_training_without_layer_drop(name):
    make_model = getattr(models, f"make_{name}")
    options = {"encoder_layerdrop": 0.9, "decoder_layerdrop": 0.9}
    model, inputs = make_model(**options) if name in ("bart", "whisper") else make_model()
    assert_matches_training(
        model, make_model()[0], lambda m: models.compute_hidden_states(m, inputs)
    )


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
def test_eager_attention_and_gradient_checkpointing_match_training():
    model, inputs = models.make_bert(attn_implementation="eager")
    model.gradient_checkpointing_enable()
    assert_matches_training(
        model, copy.deepcopy(model), lambda m: models.compute_hidden_states(m, inputs)
    )


@parametrize("use_kernels", [False, True])
def test_vit_matches_training_without_patch_drop(request, device, use_kernels):
    def make_model(**options):
        rates = dict.fromkeys(("drop_rate", "pos_drop_rate", "proj_drop_rate"), 0.1)
        model = timm.models.VisionTransformer(
            8, 4, embed_dim=8, depth=2, num_heads=2, attn_drop_rate=0.1, **rates, **options
        )
        return model.to(device)

    if use_kernels:
        request.getfixturevalue("enabled")
    x = make_random_tensor((4, 3, 8, 8), device=device)
    model = make_model(drop_path_rate=0.5, patch_drop_rate=0.5)
    assert_matches_training(model, make_model(drop_path_rate=0.5), lambda m: m(x))


def test_functional_head_is_active_and_batch_norm_is_in_eval():
    model, x = timm.create_model("test_resnet", drop_rate=0.5), make_random_tensor((2, 3, 32, 32))
    with rk.mc_dropout(model):
        features = model.forward_features(x)
        assert not torch.equal(model.forward_head(features), model.forward_head(features))
        assert not torch.equal(model(x), model(x))
    assert model.bn1.num_batches_tracked == 0 and model.training


def test_attention_dropout_in_a_helper_function_is_active():
    swin = torchvision.models.swin_transformer
    model = swin.ShiftedWindowAttention(8, [2, 2], [0, 0], 2, attention_dropout=0.5)
    with rk.mc_dropout(model):
        assert not torch.equal(
            model(make_random_tensor((1, 4, 4, 8))), model(make_random_tensor((1, 4, 4, 8)))
        )


class BaseModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stored_function, self.layer = F.dropout, torch.nn.Dropout()
        self.head = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(64, 2))
        self.register_buffer("running_mean", torch.zeros(8))
        self.register_buffer("running_var", torch.ones(8))
        self.head_output, self.history = None, []

    def replace_backdrop(self, x):
        self.history.append(x)
        return x * 0

    def get_rate(self):
        return 0.5 if self.training else 0.0


def make_model(body):
    """Builds a model with no source file, whose forward runs `body` and returns `x`."""
    namespace = {"F": F, "rk": rk, "timm": timm, "torch": torch, "random": python_random}
    exec("def forward(self, x):\n" + textwrap.indent(body + "\nreturn x", "    "), namespace)
    return type("Model", (BaseModel,), {"forward": namespace["forward"]})()


DROPOUT_ONLY = {
    "argument": "x = F.dropout(x, 0.5, self.training)",
    "guard": "if self.training:\n    p = 0.5\n    x = F.dropout(x, p)",
    "guard_and_argument": "if self.training:\n    x = F.dropout(x, 0.5, self.training)",
    "guarded_layer": "if self.training:\n    x = self.layer(x)",
    "residual": "y = x + 1\nif self.training:\n    y += F.dropout(x, 0.5)\nx = y",
    "residual_op": "if self.training:\n    x = x + rk.dropout(x, 0.5)",
    "early_return": "if not self.training:\n    return x\nx = F.dropout(x, 0.5)",
    "two_reads": "x = F.dropout(x, 0.5 if self.training else 0.0, self.training)",
    "rate_then_guard": "p = self.get_rate()\nif self.training and p:\n    x = F.dropout(x, p)",
    "attribute": "x = self.stored_function(x, 0.5, self.training)",
    "variable": "flag = self.training\nx = torch.dropout(x, 0.5, flag)",
    "in_place": "x = x + 1\nF.dropout(x, 0.5, self.training, inplace=True)",
    "helper_method": "x = F.scaled_dot_product_attention(x, x, x, None, self.get_rate())",
    "op": "x = rk.dropout(x, 0.5, self.training)",
    "drop_path": "x = timm.layers.drop_path(x, 0.5, self.training)",
    "unfused_attention": (
        "if not self.training:\n    return F.scaled_dot_product_attention(x, x, x)\n"
        "x = F.dropout((x @ x.mT / 8).softmax(-1), 0.5) @ x"
    ),
}


@pytest.mark.oldest_torch
@parametrize("case", DROPOUT_ONLY)
def test_conditions_that_only_control_dropout_are_true(case):
    model = make_model(DROPOUT_ONLY[case])
    assert_matches_training(model, copy.deepcopy(model), lambda m: m(ONES))


# Each body also controls something else, and must behave as `x = F.dropout(x, 0.5)` does.
DROPOUT = "x = F.dropout(x, 0.5, self.training)\n"
SHARED_FLAG = "flag = self.training\nx = F.dropout(x, 0.5, flag)\n"
MIXED_USES = {
    "training_method": DROPOUT + "if self.training:\n    x = self.replace_backdrop(x)",
    "auxiliary_output": DROPOUT + "if self.training:\n    return x, self.head(x)",
    "auxiliary_attribute": DROPOUT + "if self.training:\n    self.head_output = self.head(x)",
    "training_error": DROPOUT + "assert not self.training",
    "guard_and_output": "if self.training:\n    x = F.dropout(x)\nif self.training:\n    x = None",
    "torch_layer_drop": SHARED_FLAG + "if flag and torch.rand(()) < 1e-9:\n    x = x * 0",
    "python_layer_drop": SHARED_FLAG + "if flag:\n    self.history.append(random.random())",
    "batch_norm": SHARED_FLAG
    + "x = F.batch_norm(x, self.running_mean, self.running_var, training=flag, eps=1e-30)",
}


@parametrize("case", MIXED_USES)
def test_other_uses_of_the_flag_behave_as_in_eval(case):
    model, python_state = make_model(MIXED_USES[case]), python_random.getstate()
    expected, expected_state = call_seeded(F.dropout, ONES), torch.get_rng_state()
    with rk.mc_dropout(model), rk.mc_dropout(model):
        assert torch.equal(call_seeded(model, ONES), expected) and not model.training
    assert torch.equal(torch.get_rng_state(), expected_state)
    assert python_random.getstate() == python_state
    assert model.head_output is None and not model.history and not model.running_mean.any()


def test_dropout_that_is_inseparable_from_other_training_code_warns():
    model = make_model(DROPOUT + "if self.training:\n    x = F.dropout(x * 0, 0.5)")
    with pytest.warns(RuntimeWarning, match="also controls other"), rk.mc_dropout(model):
        assert model(ONES).unique().tolist() == [0, 2]


def test_branch_that_only_a_later_call_takes_is_active():
    model = make_model("if len(x) > 1:\n    x = F.dropout(x, 0.5, self.training)")
    with rk.mc_dropout(model):
        assert torch.equal(model(ONES[:1]), ONES[:1])
        assert model(ONES).unique().tolist() == [0, 2]


def test_threads_and_replicas_are_active_and_copies_are_not():
    model = make_model(DROPOUT_ONLY["guard"])
    forward, attribute_names = type(model).forward, set(vars(model))
    with rk.mc_dropout(model), ThreadPoolExecutor(2) as pool:
        outputs = [*pool.map(model, [ONES] * 4), model._replicate_for_data_parallel()(ONES)]
        assert all(output.unique().tolist() == [0, 2] for output in outputs)
        assert torch.equal(copy.deepcopy(model)(ONES), ONES)
    assert type(model).forward is forward and set(vars(model)) == attribute_names
    assert "training" not in vars(torch.nn.Module)


def test_model_that_cannot_drop_raises():
    model, inputs = models.make_bert(0.0)
    with pytest.raises(RuntimeError, match="applied no dropout"), rk.mc_dropout(model):
        model(**inputs)
    assert model.training
    model = make_model("x = F.dropout(x, 0.0, self.training) + torch.rand(())")
    with pytest.raises(RuntimeError, match="applied no dropout"), rk.mc_dropout(model):
        model(ONES)


def test_scheduled_rate_of_zero_raises():
    model = torch.nn.Sequential(rk.nn.Dropout(0.5), rk.nn.DropPath(0.5))
    scheduler = rk.nn.RateScheduler(model, steps=4)
    with pytest.raises(RuntimeError, match="applied no dropout"), rk.mc_dropout(model):
        model(ONES)
    scheduler.step()
    with rk.mc_dropout(model):
        assert not torch.equal(model(ONES), ONES)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@parametrize("layer", ["script", "lstm", "attention"])
def test_dropout_inside_pytorchs_own_layers_is_active(layer):
    model = {
        "script": lambda: torch.nn.Sequential(torch.jit.script(torch.nn.Dropout())),
        "lstm": lambda: torch.nn.LSTM(64, 8, 2, dropout=0.5),
        "attention": lambda: torch.nn.MultiheadAttention(64, 2, 0.5, batch_first=True),
    }[layer]()
    inputs = [make_random_tensor((2, 8, 64))] * (3 if layer == "attention" else 1)
    with rk.mc_dropout(model), torch.inference_mode():
        assert not torch.equal(model(*inputs)[0], model(*inputs)[0])


@pytest.mark.oldest_torch
def test_compiled_model_is_active_only_inside_the_block():
    torch.compiler.reset()
    model = make_model(MIXED_USES["auxiliary_output"]).eval()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for target in model, compiled:
        assert torch.equal(compiled(ONES), ONES)
        with rk.mc_dropout(target):
            assert compiled(ONES).unique().tolist() == [0, 2]


def test_generation_matches_training_with_a_key_value_cache():
    def generate_logits(model):
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(models.TOKENS, **options).logits)

    model = models.transformers.BartForConditionalGeneration(models.make_bart(0.5)[0].config)
    assert_matches_training(model, copy.deepcopy(model), generate_logits)


class ScriptableModel(torch.nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training)


class DictOutputModel(torch.nn.Module):
    def forward(self, x, scale=None):
        return {"output": F.dropout(x, 0.5, self.training) * scale, "none": None}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_functional_dropout_in_torchscript_warns():
    model = torch.jit.script(torch.nn.Sequential(ScriptableModel()))
    with pytest.warns(RuntimeWarning, match="ScriptableModel"), rk.mc_dropout(model):
        pass


def test_hold_uses_one_subnetwork_across_batches():
    model, unique_rows = DictOutputModel(), []
    for _ in range(2):
        with rk.mc_dropout(model, hold=True):
            state = torch.get_rng_state()
            batches = [model(torch.ones(n, 64), scale=torch.ones(64))["output"] for n in (3, 1, 2)]
            assert torch.equal(torch.get_rng_state(), state)
        unique_rows.append(torch.cat(batches).unique(dim=0))
    assert unique_rows[0].shape == (1, 64) and not torch.equal(*unique_rows)
    assert "forward" not in vars(model)


def test_hold_with_the_batch_in_dimension_1():
    model, x = rk.convert(torch.nn.TransformerEncoderLayer(8, 2, 16, 0.3)), torch.randn(5, 4, 8)
    with rk.mc_dropout(model, hold=True, batch_dim=1), torch.no_grad():
        output = model(x)
        torch.testing.assert_close(model(x[:, [3, 0]]), output[:, [3, 0]])
    assert not torch.allclose(output, model.eval()(x))
