import copy
import pickle

import pytest
import torch

import regkernels as rk

from ..support.tensors import make_random_tensor, parametrize

IMAGES = (4, 4, 6, 6)

# A module, an input's shape, and the equivalent function call in training mode.
LAYERS = [
    (rk.nn.Dropout(0.3, shared_dims=(1,)), IMAGES, lambda x: rk.dropout(x, 0.3, shared_dims=(1,))),
    (rk.nn.Dropout(0.3, inplace=True), IMAGES, lambda x: rk.dropout(x, 0.3)),
    (rk.nn.Dropout1d(), (4, 5, 6), lambda x: rk.dropout(x, shared_dims=(2,))),
    (rk.nn.Dropout1d(), (9, 6), lambda x: rk.dropout(x, shared_dims=(1,))),
    (rk.nn.Dropout2d(), IMAGES, lambda x: rk.dropout(x, shared_dims=(2, 3))),
    (rk.nn.Dropout3d(), (3, *IMAGES), lambda x: rk.dropout(x, shared_dims=(2, 3, 4))),
    (rk.nn.Dropout3d(), IMAGES, lambda x: rk.dropout(x, shared_dims=(1, 2, 3))),
    (rk.nn.LockedDropout(), (5, 3, 8), lambda x: rk.dropout(x, shared_dims=(0,))),
    (rk.nn.LockedDropout(batch_first=True), (5, 3, 8), lambda x: rk.dropout(x, shared_dims=(1,))),
    (rk.nn.StochasticDepth(0.5, "row"), (16, 3), lambda x: rk.stochastic_depth(x, 0.5)),
    (
        rk.nn.StochasticDepth(0.5, "batch"),
        (16, 3),
        lambda x: rk.stochastic_depth(x, 0.5, per_sample=False),
    ),
    (rk.nn.DropPath(0.5), (16, 3), lambda x: rk.stochastic_depth(x, 0.5)),
    (rk.nn.DropPath(0.5, scale_by_keep=False), (16, 3), lambda x: rk.stochastic_depth(x, 0.5) / 2),
    (rk.nn.DropBlock1d(0.3, 3), (4, 4, 20), lambda x: rk.dropblock(x, 0.3, 3)),
    (
        rk.nn.DropBlock2d(0.3, 3, exact_rate=True),
        IMAGES,
        lambda x: rk.dropblock(x, 0.3, 3, exact_rate=True),
    ),
    (
        rk.nn.DropBlock3d(0.3, 2, share_channels=True),
        (3, *IMAGES),
        lambda x: rk.dropblock(x, 0.3, 2, share_channels=True),
    ),
    (rk.nn.Cutout(3, 2, 0.5, prob=0.7), IMAGES, lambda x: rk.cutout(x, 3, 2, 0.5, prob=0.7)),
    (rk.nn.CutMix(0.4, per_sample=True), IMAGES, lambda x: rk.cutmix(x, 0.4, per_sample=True)),
    (
        rk.nn.RandomErasing(0.9, fill="normal"),
        IMAGES,
        lambda x: rk.random_erase(x, 0.9, fill="normal"),
    ),
    (rk.nn.AlphaDropout(0.2), IMAGES, lambda x: rk.alpha_dropout(x, 0.2)),
    (
        rk.nn.FeatureAlphaDropout(0.2),
        IMAGES,
        lambda x: rk.alpha_dropout(x, 0.2, shared_dims=(2, 3)),
    ),
    (rk.nn.GaussianDropout(0.2), IMAGES, lambda x: rk.gaussian_dropout(x, 0.2)),
    (rk.nn.GaussianNoise(0.2), IMAGES, lambda x: rk.gaussian_noise(x, 0.2)),
    (rk.nn.Mixup(0.4, per_sample=True), IMAGES, lambda x: rk.mixup(x, 0.4, per_sample=True)),
]
over_layers = pytest.mark.parametrize(
    "layer, shape, call", LAYERS, ids=[repr(row[0]) for row in LAYERS]
)


def call_seeded(function, *args):
    torch.manual_seed(3)
    return function(*args)


@over_layers
def test_layer_and_its_copies_match_the_function(layer, shape, call):
    expected = call_seeded(call, make_random_tensor(shape))
    compiled = torch.compile(copy.deepcopy(layer), backend="eager", fullgraph=True)
    torch.compiler.reset()
    for layer_copy in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), compiled:
        torch.testing.assert_close(
            call_seeded(layer_copy, make_random_tensor(shape)), expected, rtol=0, atol=0
        )


@over_layers
def test_layer_is_identity_in_eval_mode(layer, shape, call):
    x, layer = make_random_tensor(shape), copy.deepcopy(layer).eval()
    out = layer(x)
    if isinstance(out, rk.Mixed):
        assert out.perm.tolist() == list(range(len(x))) and (out.lam == 1).all()
        out = out.x
    assert out is x and not layer.state_dict()


@pytest.mark.parametrize(
    "layer, call",
    [
        (rk.nn.DropoutAdd(0.3), lambda x, r: rk.dropout_add(x, r, 0.3)),
        (
            rk.nn.ActivationDropout(0.3, "silu"),
            lambda x: rk.activation_dropout(x, 0.3, activation="silu"),
        ),
        (
            rk.nn.FractionalMaxPool2d(2, output_ratio=0.5),
            lambda x: rk.fractional_max_pool2d(x, 2, 3),
        ),
        (
            rk.nn.FractionalMaxPool3d(2, 3, return_indices=True),
            lambda x: rk.fractional_max_pool3d(x, 2, 3, None, True),
        ),
        (rk.nn.StochasticPool2d(3, 2), lambda x: rk.stochastic_pool2d(x, 3, 2)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_layers_that_are_not_identity_in_eval_match_the_function(layer, call):
    inputs = [make_random_tensor(IMAGES, seed=seed) for seed in range(call.__code__.co_argcount)]
    layer_copy = pickle.loads(pickle.dumps(layer))
    torch.testing.assert_close(
        call_seeded(layer_copy, *inputs), call_seeded(call, *inputs), rtol=0, atol=0
    )


def test_dropout2d_rejects_3d_input():
    with pytest.raises(ValueError, match="N, C and 2 spatial, got 3"):
        rk.nn.Dropout2d()(torch.ones(3, 4, 4))


def test_dropconnect_linear_matches_linear_in_eval_mode():
    linear, layer, x = (
        torch.nn.Linear(8, 4),
        rk.nn.DropConnectLinear(8, 4, p=0.2),
        make_random_tensor((5, 8)),
    )
    layer.load_state_dict(linear.state_dict())
    assert torch.equal(
        call_seeded(layer, x), call_seeded(rk.dropconnect, x, linear.weight, linear.bias, 0.2)
    )
    assert torch.equal(pickle.loads(pickle.dumps(layer)).eval()(x), linear(x))


def test_sampled_inference_matches_the_first_two_moments():
    sample_count = 4000
    layer = rk.nn.DropConnectLinear(
        16, 3, p=0.3, activation=torch.square, inference_samples=sample_count
    )
    x = make_random_tensor((1, 16))
    trained = layer(x.expand(2**17, 16))
    # Both estimate the second moment; a Gaussian's square varies by at most twice its mean squared.
    bound = 5 * (2 / sample_count + 2 / 2**17) ** 0.5 * trained.mean(dim=0)
    assert ((layer.eval()(x)[0] - trained.mean(dim=0)).abs() < bound).all()


WRAPPED_MODULES = {
    "linear": (lambda: torch.nn.Linear(8, 16), lambda: make_random_tensor((3, 8))),
    "conv": (lambda: torch.nn.Conv2d(4, 4, 3), lambda: make_random_tensor((2, 4, 5, 5))),
    "embedding": (lambda: torch.nn.Embedding(9, 8), lambda: torch.arange(9)),
    "lstm": (
        lambda: torch.nn.LSTM(4, 8, 2, bidirectional=True),
        lambda: make_random_tensor((5, 2, 4)),
    ),
    "gru": (lambda: torch.nn.GRU(4, 8), lambda: make_random_tensor((5, 2, 4))),
}


@parametrize("module_name", WRAPPED_MODULES)
def test_weight_drop(device, module_name):
    def compute_output(module):
        out = module(x)
        return out[0] if isinstance(out, tuple) else out

    inner, x = (create().to(device) for create in WRAPPED_MODULES[module_name])
    unmasked, masked, layer = (
        copy.deepcopy(inner),
        copy.deepcopy(inner),
        rk.nn.WeightDrop(inner, p=0.5),
    )
    torch.manual_seed(3)
    factors = {name: rk.dropout(torch.ones_like(inner.get_parameter(name))) for name in layer.names}
    for name, factor in factors.items():
        masked.get_parameter(name).data.mul_(factor)

    out, expected = call_seeded(compute_output, layer), compute_output(masked)
    torch.testing.assert_close(out, expected)
    (out.sum() + expected.sum()).backward()
    for name, parameter in inner.named_parameters():
        torch.testing.assert_close(
            parameter.grad, masked.get_parameter(name).grad * factors.get(name, 1)
        )
    for layer_copy in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        torch.testing.assert_close(call_seeded(compute_output, layer_copy), expected)
    torch.testing.assert_close(compute_output(layer.eval()), compute_output(unmasked))


def test_weight_drop_rejects_unknown_names_and_sparse_embeddings():
    with pytest.raises(ValueError, match="names must be among"):
        rk.nn.WeightDrop(torch.nn.Linear(2, 2), "kernel")
    with pytest.raises(ValueError, match="sparse"):
        rk.nn.WeightDrop(torch.nn.Embedding(2, 2, sparse=True))


def test_mc_dropout_samples_with_batch_norm_in_eval():
    encoder = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(5), rk.nn.Cutout(2), encoder).eval()
    model[0].train()
    flags, x = [module.training for module in model.modules()], make_random_tensor((3, 5, 8))
    with rk.mc_dropout(model), torch.no_grad():
        assert not model[1].training and not torch.equal(model(x), model(x))
    assert model[0].num_batches_tracked == 0
    assert [module.training for module in model.modules()] == flags


def test_transformer_fast_path_does_not_bypass_dropconnect_activation():
    encoder, x = (
        torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        make_random_tensor((3, 5, 8)),
    )
    encoder.linear1 = rk.nn.DropConnectLinear(8, 16, activation=torch.square)
    expected = encoder.eval()(x)
    with torch.no_grad():
        torch.testing.assert_close(encoder(x), expected)
