"""The rk.compat classes pair samples as the originals do, and have the same distributions."""

import contextlib
import copy
import pickle
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch.utils._pytree import tree_flatten
from torch.utils.flop_counter import FlopCounterMode

import regkernels as rk

from ..support.tensors import assert_rate

timm_data = pytest.importorskip("timm.data")
v2 = pytest.importorskip("torchvision.transforms.v2")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")

TRIALS, SAMPLES = 1500, 4
TIMM_OPTIONS = {
    "mixup_alpha": 0.8,
    "cutmix_alpha": 1.0,
    "prob": 0.7,
    "switch_prob": 0.4,
    "label_smoothing": 0.0,
}


def collect_mixed_samples(mix):
    """Sample 0 is zeros and the others are ones, so its output shows the mixing weights."""
    x = torch.ones(SAMPLES, 1, 12, 16)
    x[0] = 0
    results = [mix(x.clone(), torch.arange(SAMPLES)) for _ in range(TRIALS)]
    images = torch.stack([r[0][0, 0] for r in results])
    targets = torch.stack([r[1] for r in results])
    torch.testing.assert_close(images.mean(dim=(1, 2)), 1 - targets[:, 0, 0])
    return images, targets


@pytest.mark.parametrize(
    "replacement, original",
    [
        *(
            (
                rk.compat.TimmMixup(**TIMM_OPTIONS, mode=mode, num_classes=SAMPLES),
                timm_data.Mixup(**TIMM_OPTIONS, mode=mode, num_classes=SAMPLES),
            )
            for mode in ("batch", "pair", "elem")
        ),
        (rk.compat.MixUp(alpha=0.4, num_classes=SAMPLES), v2.MixUp(alpha=0.4, num_classes=SAMPLES)),
        (
            rk.compat.CutMix(alpha=2.0, num_classes=SAMPLES),
            v2.CutMix(alpha=2.0, num_classes=SAMPLES),
        ),
    ],
    ids=["timm_batch", "timm_pair", "timm_elem", "MixUp", "CutMix"],
)
def test_distributions_match_the_originals(replacement, original):
    numpy.random.seed(0)
    (images, targets), (expected_images, expected_targets) = (
        collect_mixed_samples(replacement),
        collect_mixed_samples(original),
    )
    # Both use the same partners, and the same samples share a lam.
    assert torch.equal(targets.sum(dim=0) > 0, expected_targets.sum(dim=0) > 0)
    lams = [t.diagonal(dim1=1, dim2=2) for t in (targets, expected_targets)]
    assert torch.equal(*((lam == lam[:, :1]).all(dim=0) for lam in lams))
    # Compare the distribution of lam, which for CutMix depends on the box's area.
    assert stats.ks_2samp(*(lam[:, 0].round(decimals=4) for lam in lams)).pvalue > 1e-6
    # Compare the box positions, and the rate of unmixed batches.
    for event in lambda y: y == 1, lambda y: (y == 0).all(dim=(1, 2)):
        rates = [event(y).double().mean(dim=0) for y in (images, expected_images)]
        pooled = sum(rates) / 2
        assert_rate(pooled + rates[0] - rates[1], pooled, TRIALS / 2)


def test_uint8_and_odd_batch_sizes():
    x = torch.tensor([0, 100, 201], dtype=torch.uint8).view(3, 1, 1, 1)
    target = torch.tensor([0, 1, 2])
    out, soft_labels = rk.compat.MixUp(num_classes=3)((x, target))
    assert torch.equal(out.view(-1), (soft_labels @ x.view(-1).float()).round().byte())
    mix = rk.compat.TimmMixup(num_classes=3)
    mix.mixup_enabled = False
    out, soft_labels = mix(x, target)
    assert torch.equal(out, x)
    torch.testing.assert_close(soft_labels, torch.eye(3) * 0.9 + 0.1 / 3)


def make_indexed_batch(*shape):
    return torch.arange(4.0).view(4, *[1] * len(shape)).expand(4, *shape).contiguous()


@pytest.mark.parametrize("wrap", [tv_tensors.Video, torch.as_tensor])
def test_cutmix_on_video_uses_the_last_two_axes(wrap):
    video = wrap(make_indexed_batch(8, 3, 16, 16))
    for mix in rk.compat.CutMix(num_classes=4), rk.compat.TimmMixup(0, 1.0, num_classes=4):
        out, _ = mix(video, torch.arange(4))
        assert type(out) is type(video) and (out == out[:, :1, :1]).all() and (out != video).any()
        with pytest.raises(ValueError, match="spatial_dims"):
            mix(make_indexed_batch(3, 16), torch.arange(4))


@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
def test_nested_outputs_match_torchvision(name):
    x, labels, extra = make_indexed_batch(3, 8, 8), torch.arange(4), torch.ones(4, 2)
    images = [tv_tensors.Image(x), tv_tensors.Image(x + 1)]
    for batch, options in [
        ((x, F.one_hot(labels), extra, "text"), {}),
        ([x, {"id": extra, "Labels": F.one_hot(labels).half()}], {}),
        ({"views": images, "plain": x, "class_label": labels}, {}),
        ({"x": x, "y": labels}, {"labels_getter": lambda batch: batch["y"]}),
    ]:
        (actual_leaves, actual_spec), (expected_leaves, expected_spec), (input_leaves, _) = (
            tree_flatten(
                getattr(module, name)(num_classes=4, **options)(batch) if module else batch
            )
            for module in (rk.compat, v2, None)
        )
        assert actual_spec == expected_spec
        for actual, expected, input_leaf in zip(
            actual_leaves, expected_leaves, input_leaves, strict=True
        ):
            assert type(actual) is type(expected) and (actual is input_leaf) == (
                expected is input_leaf
            )
            assert actual is input_leaf or (actual.shape, actual.dtype) == (
                expected.shape,
                expected.dtype,
            )
    (first, second), soft_labels = getattr(rk.compat, name)(num_classes=4)(images, labels)
    torch.testing.assert_close(first + 1, second)
    torch.testing.assert_close(first.mean(dim=(1, 2, 3)), soft_labels @ labels.float())
    with pytest.raises(ValueError, match="got Mask"):
        getattr(rk.compat, name)(num_classes=4)(x, labels, tv_tensors.Mask(x))


def test_multi_label_smoothing_and_an_infinite_partner():
    x, target = make_indexed_batch(1, 2, 2).log(), torch.tensor([[1, 1, 0, 0]] * 4)
    mix = rk.compat.TimmMixup(label_smoothing=0.2, num_classes=4, multi_label=True)
    torch.testing.assert_close(mix(x, target)[1][0], torch.tensor([0.9, 0.9, 0.1, 0.1]))
    mix.mixup_enabled = False
    assert torch.equal(mix(x, target)[0], x)
    mix.mixup_enabled, mix.mix_prob = True, 0.0
    assert torch.equal(mix(x, target)[0], x)


@pytest.mark.parametrize("options", [{"cutmix_minmax": (0.2, 0.8)}, {"correct_lam": False}])
def test_cutmix_minmax_and_uncorrected_lam(options):
    numpy.random.seed(0)
    x, results = torch.arange(2000.0).view(-1, 1, 1, 1).expand(-1, 1, 40, 48), []
    for transform_class in rk.compat.TimmMixup, timm_data.Mixup:
        mix = transform_class(**TIMM_OPTIONS, **options, mode="elem", num_classes=2000)
        out, soft_labels = mix(x.clone(), torch.arange(2000))
        lam, kept_fraction = soft_labels.diagonal(), (out == x).float().mean(dim=(1, 2, 3))
        results.append(torch.stack([lam, kept_fraction, kept_fraction - lam]).round(decimals=4))
    assert all(stats.ks_2samp(*pair).pvalue > 1e-6 for pair in zip(*results, strict=True))


@pytest.mark.parametrize("mode", ["batch", "pair", "elem", "half"])
def test_fast_collate(mode):
    batch = [(numpy.full((3, 8, 8), 60 * label, numpy.uint8), label) for label in range(4)]
    collate = rk.compat.FastCollateMixup(**TIMM_OPTIONS, mode=mode, num_classes=4)
    collate = pickle.loads(pickle.dumps(collate))
    expected = timm_data.FastCollateMixup(**TIMM_OPTIONS, mode=mode, num_classes=4)(
        copy.deepcopy(batch)
    )
    x, soft_labels = collate(batch)
    assert [(t.shape, t.dtype) for t in (x, soft_labels)] == [(t.shape, t.dtype) for t in expected]
    assert (
        x.float().mean(dim=(1, 2, 3)) - soft_labels @ torch.arange(4.0) * 60
    ).abs().max() <= 0.501


def test_timm_loader_disables_mixing_in_running_workers():
    data = [(torch.full((3, 4, 4), label, dtype=torch.uint8), label) for label in range(4)]
    collate = rk.compat.FastCollateMixup(8.0, label_smoothing=0.0, num_classes=4)
    options = {"collate_fn": collate, "num_workers": 1, "persistent_workers": True}
    loader = torch.utils.data.DataLoader(data, 4, **options)
    loader = timm_data.loader.PrefetchLoader(loader, device=torch.device("cpu"))
    assert [soft_labels.max() < 1 for _, soft_labels in loader] == [True]
    loader.mixup_enabled = False
    assert [torch.equal(soft_labels, torch.eye(4)) for _, soft_labels in loader] == [True]


@pytest.mark.parametrize("mode, max_count", [("const", 1), ("pixel", 3), ("rand", 3)])
def test_random_erasing_matches_timm(mode, max_count):
    random.seed(0)
    results = []
    for transform_class in rk.compat.RandomErasing, timm_data.random_erasing.RandomErasing:
        x = torch.full((1600, 2, 20, 24), 9.0)
        assert transform_class(0.7, mode=mode, max_count=max_count, num_splits=4)(x) is x
        assert (x[:400] == 9).all() and torch.equal(x[:, 0] == 9, x[:, 1] == 9)
        values = torch.tensor([len(image.unique()) for image in x[400:]])
        results.append([(x[400:] == 9).float().mean(dim=(1, 2, 3)), values, x[400:, 0, 10, 12]])
    assert all(stats.ks_2samp(*pair).pvalue > 1e-6 for pair in zip(*results, strict=True))


def test_random_colors_match_on_the_kernel_path():
    erase, results = rk.compat.RandomErasing(1.0, mode="rand", max_count=2), []
    for context in (
        contextlib.nullcontext(),
        FlopCounterMode(display=False),
    ):  # any mode disables the loop
        torch.manual_seed(0)
        with context:
            results.append(erase(make_indexed_batch(3, 9, 9)))
    assert torch.equal(*results)
