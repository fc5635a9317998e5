"""AugMix's weights and operations. test_distributions.py compares its output with torchvision's."""

import pytest
import torch
from scipy import stats
from torchvision.transforms import v2

import regkernels as rk
from regkernels import augment as A
from regkernels.augment.augmix import _compute_beta_quantiles
from regkernels.reference.transform_params import CONFIG_SIZE, Op

from .support import make_smooth_images, sample_transform_params


def get_weights(instructions):
    """Returns the weight of each chain, and then that of the input image, for each sample."""
    is_blend = instructions[0, :, 0] >= Op.END_CHAIN
    blend_weights = instructions[:, is_blend, CONFIG_SIZE].double()
    weights = blend_weights.clone()
    for index in range(1, weights.shape[1]):
        weights[:, :index] *= 1 - blend_weights[:, index, None]
    return weights


@pytest.mark.parametrize("a, b", [(1, 1), (1, 2), (0.3, 0.9), (5, 75), (1e4, 1e4)])
def test_beta_quantiles(a, b):
    levels = stats.beta(a, b).cdf(_compute_beta_quantiles(a, b))
    assert abs(levels - torch.linspace(0, 1, len(levels)).numpy()).max() < 1e-3


@pytest.mark.parametrize("alpha", [0.4, 1, 5])
def test_weights_follow_dirichlet_and_beta_distributions(alpha):
    weights = get_weights(sample_transform_params([A.AugMix(alpha=alpha)], (8, 8), 2000)[0])
    assert stats.kstest(weights[:, 3], stats.beta(alpha, alpha).cdf).pvalue > 1e-4
    for chain_weight in (weights[:, :3] / weights[:, :3].sum(dim=1, keepdim=True)).T:
        assert stats.kstest(chain_weight, stats.beta(alpha, 2 * alpha).cdf).pvalue > 1e-4


def test_output_matches_torchvision_at_the_sampled_parameters():
    """At severity 1, four operations change the image, and the rest are the identity."""
    transform, x = v2.AugMix(severity=1), make_smooth_images(12, 3, 30, 30) * 0.8 + 0.1
    names = {Op.POSTERIZE: "Posterize", Op.AUTOCONTRAST: "AutoContrast", Op.EQUALIZE: "Equalize"}
    instructions = sample_transform_params([transform], (30, 30), len(x)).instructions
    actual = A.Compose([transform])(x, key=rk.new_key(0)).x
    for sample, weights in enumerate(get_weights(instructions)):
        images = [x[sample]]
        for op in instructions[sample, :, 0].tolist():
            if op == Op.END_CHAIN:
                images.append(x[sample])
            elif op == Op.SOLARIZE:
                images[-1] = v2.functional.solarize(images[-1], 1 - 1e-4)
            elif op in names:
                apply = transform._apply_image_or_video_transform
                images[-1] = apply(images[-1], names[op], 4, "bilinear", transform._fill)
        expected = sum(weight * image for weight, image in zip(weights, images, strict=True))
        assert (actual[sample] - expected).abs().median() < 1e-5
        assert (actual[sample] - expected).abs().mean() < 0.01


def test_chain_depth_is_uniform_from_one_to_three():
    instructions = sample_transform_params([A.AugMix(mixture_width=1)], (8, 8), 3000).instructions
    depths = (instructions[:, 2:5, 0] != Op.IDENTITY).sum(dim=1)
    assert (depths.bincount()[1:] - 1000).abs().max() < 4.5 * (3000 * 2 / 9) ** 0.5


def test_mask_raises():
    with pytest.raises(ValueError, match="mask is not supported with AugMix"):
        A.Compose([A.AugMix()])(torch.rand(1, 3, 8, 8), mask=torch.zeros(1, 8, 8))


def test_list_of_different_sizes_matches_the_reference():
    images = [make_smooth_images(3, 20 + index, 31 - 2 * index) for index in range(5)]
    pipeline, key = A.Compose([A.AugMix(), A.GaussianBlur(5), A.Resize((9, 9))]), rk.new_key(0)
    with rk.use_backend("reference"):
        expected = pipeline(images, key=key).x
    torch.testing.assert_close(pipeline(images, key=key).x, expected, rtol=0, atol=0.01)
