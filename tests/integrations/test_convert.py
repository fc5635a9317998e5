import copy
import pickle
import subprocess
import sys

import pytest
import torch

import regkernels as rk
from regkernels.nn.base import DropLayer

from ..support.graphs import get_backward_node_names
from ..support.tensors import assert_rate, make_random_tensor, parametrize

torchvision = pytest.importorskip("torchvision")
timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")

IMAGES, TOKENS = make_random_tensor((2, 3, 64, 64)), torch.arange(24).view(2, 12)

MODELS = {
    "resnet50": (lambda: timm.create_model("resnet50", drop_rate=0.1, drop_path_rate=0.1), IMAGES),
    "vit": (
        lambda: timm.create_model(
            "vit_tiny_patch16_224", img_size=64, proj_drop_rate=0.1, drop_path_rate=0.1
        ),
        IMAGES,
    ),
    "efficientnet": (torchvision.models.efficientnet_b0, IMAGES),
    "bert": (
        lambda: transformers.BertModel(
            transformers.BertConfig(
                vocab_size=32, hidden_size=48, num_hidden_layers=2, intermediate_size=64
            )
        ),
        TOKENS,
    ),
    "gpt2": (
        lambda: transformers.GPT2Model(
            transformers.GPT2Config(vocab_size=32, n_embd=48, n_layer=2)
        ),
        TOKENS,
    ),
}


def compute_output(model, x):
    out = model(x)
    return out if torch.is_tensor(out) else out.last_hidden_state


@parametrize("name", MODELS)
def test_converted_model_keeps_eval_output_and_trains(name):
    create_model, x = MODELS[name]
    model, report = create_model().eval(), []
    expected, state_keys = compute_output(model, x), list(model.state_dict())
    assert rk.convert(model, report=report.append) is model
    assert all(row.left_because is None or "rk.enable()" in row.left_because for row in report)
    layer_names = {n for n, m in model.named_modules() if isinstance(m, DropLayer)}
    assert layer_names and layer_names <= {row.name for row in report if row.left_because is None}
    assert list(model.state_dict()) == state_keys and not any(m.training for m in model.modules())
    assert torch.equal(compute_output(pickle.loads(pickle.dumps(model)), x), expected)

    out = compute_output(model.train(), x)
    assert any(call.ours for call in rk.explain(model, x).calls)
    # These two models drop whole samples or drop in place, which creates other autograd nodes.
    if name not in ("resnet50", "efficientnet"):
        assert "DropoutBackward" in get_backward_node_names(out)
    out.square().mean().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


class TaggedDropout(torch.nn.Dropout):
    def tag(self):
        return "tagged"


class AlwaysActiveDropout(torch.nn.Dropout):
    def forward(self, x):
        return torch.nn.functional.dropout(x, self.p)


def test_convert_keeps_hooks_and_subclasses_and_skips_custom_forward():
    shared, calls, report = torch.nn.Dropout(0.3), [], []
    shared.register_forward_hook(lambda *_: calls.append(1))
    drop_path = timm.layers.DropPath(0.2).eval()
    model = torch.nn.Sequential(shared, shared, TaggedDropout(), drop_path, AlwaysActiveDropout())
    rk.convert(model, report=report.append)
    model(IMAGES)
    assert model[0] is model[1] is shared and type(shared) is rk.nn.Dropout
    assert shared.p == 0.3 and len(calls) == 2
    assert (
        isinstance(drop_path, timm.layers.DropPath)
        and drop_path.drop_prob == 0.2
        and not drop_path.training
    )
    for layer_copy in copy.deepcopy(model[2]), pickle.loads(pickle.dumps(model[2])):
        assert isinstance(layer_copy, rk.nn.Dropout) and layer_copy.tag() == "tagged"
    assert type(model[4]) is AlwaysActiveDropout
    assert [str(row) for row in report[3:]] == [
        "4 (AlwaysActiveDropout): not converted, because it overrides forward",
    ]
    rk.convert(model, report=report.append)
    assert len(report) == 4 + 1


def create_foreign_layers():
    return [
        torch.nn.Dropout(0.3),
        torch.nn.Dropout2d(0.3),
        torch.nn.AlphaDropout(0.3),
        torch.nn.FeatureAlphaDropout(0.3),
        TaggedDropout(),
        torchvision.ops.DropBlock2d(0.3, 3),
        torchvision.ops.StochasticDepth(0.3, "row"),
        timm.layers.DropPath(0.3),
        timm.layers.DropBlock2d(0.3, 3),
    ]


def test_revert_undoes_convert():
    model = torch.nn.Sequential(*create_foreign_layers(), rk.nn.Dropout())
    before = [(type(layer), set(vars(layer))) for layer in model]
    model = rk.revert(pickle.loads(pickle.dumps(rk.convert(model))))
    assert [(type(layer), set(vars(layer))) for layer in model] == before


def get_result_or_error(layer, x):
    torch.manual_seed(0)
    try:
        out = layer(x)
    except (RuntimeError, ValueError, TypeError) as error:
        return repr(error)
    return repr([part.tolist() for part in out.unbind()] if out.is_nested else out)


UNSUPPORTED_INPUTS = {
    "nested": lambda x: torch.nested.as_nested_tensor([x[0], x[1, :1]]),
    "jagged": lambda x: torch.nested.as_nested_tensor([x[0], x[1, :1]], layout=torch.jagged),
    "sparse": torch.Tensor.to_sparse,
    "complex": lambda x: x * 1j,
    "quantized": lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
    "integer": torch.Tensor.long,
    "subclass": pytest.importorskip("torchvision.tv_tensors").Image,
}


@pytest.mark.filterwarnings("ignore")
@parametrize("input_type", UNSUPPORTED_INPUTS)
def test_unsupported_inputs_use_the_original_forward(input_type):
    x = UNSUPPORTED_INPUTS[input_type](make_random_tensor((2, 2, 3, 3)))
    for original in create_foreign_layers():
        converted = rk.convert(copy.deepcopy(original))
        for training in True, False:
            assert get_result_or_error(converted.train(training), x) == get_result_or_error(
                original.train(training), x
            )


@parametrize("strict", [False, True])
def test_export_matches_the_original(strict):
    def export_ops(model):
        graph = torch.export.export(model, (make_random_tensor((2, 2, 5, 5)),), strict=strict).graph
        return [node.target for node in graph.nodes if node.op == "call_function"]

    model = torch.nn.Sequential(*create_foreign_layers())
    expected = export_ops(model)
    assert export_ops(rk.convert(model)) == expected and torch.ops.aten.dropout.default in expected


@parametrize("with_noise", [False, True])
@parametrize("couple_channels", [False, True])
def test_timm_dropblock_options(with_noise, couple_channels):
    options = {"with_noise": with_noise, "couple_channels": couple_channels}
    layer = rk.convert(timm.layers.DropBlock2d(0.3, 3, inplace=True, **options))
    leaf = torch.ones(64, 4, 9, 9, requires_grad=True)
    x = leaf.clone()
    assert layer(x) is x
    x.sum().backward()
    dropped = leaf.grad == 0
    assert torch.equal(x[:, 0], x[:, 1]) == couple_channels
    torch.testing.assert_close(x[~dropped], leaf.grad[~dropped])
    if with_noise:
        assert (x[~dropped] == 1).all()
        assert abs(x[dropped].var() - 1) < 5 * (2 / dropped[:, 0].sum()) ** 0.5
    else:
        torch.testing.assert_close(x.mean(), torch.tensor(1.0))


@pytest.mark.filterwarnings("ignore:dropout[23]d")
@pytest.mark.parametrize(
    "layer, shape",
    [
        (torch.nn.Dropout1d(0.3), (2, 3)),
        (torch.nn.Dropout2d(0.3), (2, 2, 3)),
        (torch.nn.Dropout2d(0.3), (2, 3)),
        (torch.nn.Dropout3d(0.3), (2, 2, 3)),
        (torch.nn.Dropout3d(0.3), (2, 2, 1, 2, 2)),
        (torchvision.ops.DropBlock2d(0.3, 5), (1, 1, 3, 7)),
        (torchvision.ops.DropBlock3d(0.3, 3), (1, 1, 3, 4, 3)),
        (torchvision.ops.StochasticDepth(0.3, "batch"), (2, 3)),
        (timm.layers.DropPath(0.3, scale_by_keep=False), (2, 3)),
        (timm.layers.DropBlock2d(0.1, 3, scale_by_keep=False), (1, 2, 4, 5)),
        (timm.layers.DropBlock2d(0.1, 4, 0.5, False, False, False, False), (1, 2, 3, 6)),
    ],
    ids=str,
)
def test_convert_preserves_the_distribution(layer, shape):
    """Every pair of elements is dropped together as often as before, and kept values match."""
    trial_count, x = 2000, torch.ones(shape)
    original, converted = (
        torch.stack([m(x).view(-1) for _ in range(trial_count)])
        for m in (layer, rk.convert(copy.deepcopy(layer)))
    )
    joint_drop_rates = [
        (y == 0).double().t() @ (y == 0).double() / trial_count for y in (original, converted)
    ]
    pooled = sum(joint_drop_rates) / 2
    assert_rate(pooled + joint_drop_rates[0] - joint_drop_rates[1], pooled, trial_count / 2)
    torch.testing.assert_close(converted[converted > 0].min(), original[original > 0].min())


def test_optional_libraries_are_not_imported():
    program = """
import sys, torch, regkernels as rk
rk.convert(torch.nn.Dropout())(torch.ones(4))
assert not {"timm", "torchvision", "transformers", "triton"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
