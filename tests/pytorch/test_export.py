"""A call without a key exports as the ATen op, which export tools can disable for inference."""

import pytest
import torch

import regkernels as rk

from ..support.tensors import make_random_tensor, parametrize

CALLS = {
    "dropout": (lambda x: rk.dropout(x, 0.3), "dropout"),
    "in_place": (lambda x: rk.dropout(x * 1, 0.3, inplace=True), "dropout_"),
    "channels": (lambda x: rk.dropout(x, 0.3, shared_dims=(3, 2)), "feature_dropout"),
    "depth": (lambda x: rk.stochastic_depth(x, 0.3), "dropout"),
    "alpha": (lambda x: rk.alpha_dropout(x, 0.3), "alpha_dropout"),
    "feature_alpha": (rk.nn.FeatureAlphaDropout(0.3).forward, "feature_alpha_dropout"),
    "add": (lambda x: rk.dropout_add(x, x, 0.3, bias=x[0, 0, 0]), "dropout"),
    "activation": (lambda x: rk.activation_dropout(x, 0.3), "dropout"),
    "norm": (lambda x: rk.dropout_add_layer_norm(x, x, None, None, 0.3)[0], "dropout"),
    "weights": (lambda x: rk.dropconnect(x, x[0, 0], p=0.3, per_example=False), "dropout"),
    "attention": (
        lambda x: rk.scaled_dot_product_attention(x, x, x, None, 0.3),
        "scaled_dot_product_attention",
    ),
    "pool": (lambda x: rk.fractional_max_pool2d(x, 2, 4), "fractional_max_pool2d"),
}


class FunctionModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@parametrize("name", CALLS)
@parametrize("strict", [False, True])
def test_exports_as_aten_op_with_same_distribution(name, strict):
    (function, op), x = CALLS[name], make_random_tensor((16, 4, 6, 8)).abs() + 1
    program = torch.export.export(FunctionModule(function), (x,), strict=strict)
    targets = [str(node.target) for node in program.graph.nodes]
    assert f"aten.{op}.default" in targets and len(targets) < 30
    sample_count, exported = 200, program.module()
    eager_moments, exported_moments = (
        torch.stack([call(x).square().mean() for _ in range(sample_count)])
        for call in (function, exported)
    )
    # Five standard errors, plus float32 rounding for LayerNorm, whose mean square is constant.
    bound = 5 * ((eager_moments.var() + exported_moments.var()) / sample_count).sqrt() + 1e-6
    assert (eager_moments.mean() - exported_moments.mean()).abs() <= bound


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*deprecated")
def test_traced_call_samples_new_masks():
    x = torch.ones(256)
    traced = torch.jit.trace(lambda x: rk.dropout(x, 0.3), x, check_trace=False)
    assert "aten::dropout" in str(traced.graph) and not torch.equal(traced(x), traced(x))
