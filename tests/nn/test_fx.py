import copy
import pickle

import pytest
import torch

import regkernels as rk

from ..support.tensors import make_random_tensor

timm = pytest.importorskip("timm")
store = pytest.importorskip("tests.stored.store")
create_layers, compute_outputs = store.create_layers, store.compute_outputs
feature_extraction = pytest.importorskip("torchvision.models.feature_extraction")


class Wrapper(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, other=None):
        return self.layer(x) if other is None else self.layer(x, other)


@pytest.mark.filterwarnings("ignore")
def test_each_layer_is_one_node_that_follows_training_mode():
    for layer, *inputs in create_layers():
        if type(layer).__module__.startswith((rk.compat.__name__, rk.augment.__name__)):
            continue
        concrete = {"other": None} if len(inputs) == 1 else {}
        traced = torch.fx.symbolic_trace(Wrapper(copy.deepcopy(layer).eval()), concrete)
        if len(inputs) == 2:
            traced = pickle.loads(pickle.dumps(traced))
        if not hasattr(layer, "layer4"):
            torch.testing.assert_close(
                compute_outputs(traced, inputs), compute_outputs(layer, inputs)
            )


class DoubledDropout(rk.nn.Dropout):
    def forward(self, x):
        return 2 * super().forward(x)


def create_layer_with_hook():
    layer = rk.nn.Dropout()
    layer.register_forward_hook(lambda layer, inputs, out: out + 1)
    return layer


@pytest.mark.parametrize(
    "model",
    [
        rk.nn.Dropout(),
        DoubledDropout(),
        torch.nn.Sequential(DoubledDropout()),
        torch.nn.Sequential(create_layer_with_hook()),
    ],
    ids=["root", "subclass_as_root", "subclass", "hooked"],
)
def test_roots_subclasses_and_hooks(model):
    inputs = [make_random_tensor((8, 8))]
    torch.testing.assert_close(
        compute_outputs(torch.fx.symbolic_trace(model), inputs), compute_outputs(model, inputs)
    )


def test_feature_extraction():
    model = timm.create_model("test_convnext", drop_rate=0.5, drop_path_rate=0.5)
    nodes = {"head.drop": "dropped", "head.fc": "logits"}
    images, expected = (
        make_random_tensor((4, 3, 32, 32)),
        compute_outputs(model, [make_random_tensor((4, 3, 32, 32))])[0],
    )
    extractor = feature_extraction.create_feature_extractor(
        rk.convert(model, skip_dropped=True), nodes
    )
    evaluated, trained = compute_outputs(extractor, [images])
    assert torch.equal(evaluated["logits"], expected)
    assert evaluated["dropped"].all() and not trained["dropped"].all()
