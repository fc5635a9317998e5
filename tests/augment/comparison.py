"""Compares a random pipeline with the original: by distribution, or by its set of outcomes."""

import torch
import torch.nn.functional as F
from scipy import stats

MIN_P_VALUE = 1e-6  # the tests make about 2,500 comparisons


def make_probe_image(height, width):
    """Red and green encode a pixel's coordinates. Blue has texture, which reveals sharpness."""
    y, x = torch.meshgrid(
        torch.linspace(0.15, 0.75, height), torch.linspace(0.1, 0.9, width), indexing="ij"
    )
    texture = (torch.arange(width) * 0.9).sin() * (torch.arange(height)[:, None] * 0.7).cos()
    return (255 * torch.stack([x, y, 0.55 + 0.25 * texture])).round().byte()


def extract_image_features(images):
    """Returns each image's 2x2 block means, and its mean absolute difference between rows."""
    blocks = F.adaptive_avg_pool2d(images, 2).flatten(-3)
    return torch.cat([blocks, 4 * images.diff(dim=-2).abs().mean(dim=(-2, -1))], dim=-1)


def compute_min_p_value(actual, expected, resolution):
    """Compares each column. Noise of scale `resolution` spreads the point masses, which rounding
    differences would otherwise separate."""
    generator = torch.Generator().manual_seed(0)
    actual, expected = (
        features + resolution * torch.randn(features.shape, generator=generator)
        for features in (actual, expected)
    )
    return stats.ks_2samp(actual, expected, method="asymp").pvalue.min()


def assert_same_outcomes(actual, expected, is_close):
    """Every item of each list must be close to an item of the other."""
    matches = torch.tensor([[bool(is_close(a, e)) for e in expected] for a in actual])
    assert matches.any(dim=1).all(), "an output is not a possible output of the original"
    assert matches.any(dim=0).all(), "an output of the original never occurs"


def get_distinct(tensors):
    return list({(tensor.shape, tensor.numpy().tobytes()): tensor for tensor in tensors}.values())
