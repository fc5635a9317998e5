from unittest import mock

import pytest
import torch
from scipy import stats

import regkernels as rk
from bench.timing import measure_saved_bytes
from regkernels.backends import cpu_kernels
from regkernels.ops.mixup import BlendArgs, BlendParams, SampleMixupArgs, blend, sample_mixup

from ..support.backends import CPU
from ..support.tensors import (
    IMAGE_DTYPES,
    LAYOUTS,
    assert_matches_float64,
    assert_rate,
    make_random_tensor,
    parametrize,
    to_layout,
)


def assert_matches_float64_blend(backend, x, perm=None):
    sampled_perm, lam = rk.reference.mixup_parameters(backend.key().cpu(), x.shape[0], 1.0, True)
    perm = sampled_perm if perm is None else perm
    options = {"lam": lam.to(backend.device), "perm": perm.to(backend.device)}
    weight = lam.double().view(-1, *[1] * (x.dim() - 1))
    y = assert_matches_float64(
        backend,
        lambda x: rk.mixup(x, **options).x,
        lambda x: weight * x + (1 - weight) * x[perm],
        [x],
    )
    assert torch.equal(rk.mixup(x.clone(), inplace=True, **options).x, y)
    return y


@parametrize("dtype", IMAGE_DTYPES)
@parametrize("layout", LAYOUTS)
@parametrize("shape", [(3, 3, 7, 5), (5, 2, 6, 16)])
def test_layouts(backend, dtype, layout, shape):
    x = to_layout(make_random_tensor(shape, dtype, backend.device), layout)
    assert assert_matches_float64_blend(backend, x).stride() == torch.empty_like(x).stride()


@parametrize("shape", [(1,), (7,), (1, 9), (40, 3), (3, 40008), (2, 2, 2, 2, 2, 2), (0, 4), (4, 0)])
def test_shapes(backend, shape):
    assert_matches_float64_blend(backend, make_random_tensor(shape, device=backend.device))


@parametrize("dtype", [torch.float32, torch.uint8])
@pytest.mark.parametrize(
    "perm",
    [
        torch.arange(20),
        torch.arange(20).flip(0),
        torch.arange(20).roll(1),
        torch.arange(20).roll(-5),
    ],
    ids=["fixed_points", "pairs", "one_cycle", "cycles_of_four"],
)
def test_permutation_cycle_structures(backend, dtype, perm):
    assert_matches_float64_blend(backend, make_random_tensor((20, 24), dtype, backend.device), perm)


@parametrize("batch_size", [1, 5, 300, 4100, 20000])
@pytest.mark.parametrize("alpha, per_sample", [(1.0, False), (0.01, True), (50.0, True)])
def test_sampled_params_match_the_reference(backend, batch_size, alpha, per_sample):
    perm, lam = sample_mixup(SampleMixupArgs(backend.key(), batch_size, alpha, per_sample))
    expected = rk.reference.mixup_parameters(backend.key().cpu(), batch_size, alpha, per_sample)
    assert torch.equal(perm.cpu(), expected[0])
    torch.testing.assert_close(lam.cpu(), expected[1], rtol=2.0**-23, atol=2.0**-126)


@parametrize("alpha", [0.01, 0.2, 1.0, 2.0, 100.0])
def test_lam_is_beta_distributed(device, alpha):
    batch_size = 2**18
    lam = (
        rk.mixup(torch.zeros(batch_size, device=device), alpha, per_sample=True).lam.double().cpu()
    )
    assert ((lam >= 0) & (lam <= 1)).all()
    points = torch.tensor([1e-30, 1e-9, 0.01, 0.1, 0.3, 0.45, 0.5, 0.52, 0.8, 0.99]).double()
    expected = torch.from_numpy(stats.beta.cdf(points.numpy(), alpha, alpha))
    # Allow one extra sample, for the points at which the expected count is below one.
    observed = (lam[:, None] <= points).double().mean(dim=0)
    assert_rate(
        observed - (observed - expected).clamp(-1 / batch_size, 1 / batch_size),
        expected,
        batch_size,
    )


def test_permutation_is_uniform():
    trial_count = 12000
    codes = [
        rk.mixup(torch.zeros(4)).perm @ torch.tensor([64, 16, 4, 1]) for _ in range(trial_count)
    ]
    counts = torch.stack(codes).unique(return_counts=True)[1]
    assert len(counts) == 24
    assert_rate(counts / trial_count, 1 / 24, trial_count)


def test_matches_torchvision():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    x, target = make_random_tensor((6, 3, 8, 8)), torch.tensor([0, 3, 3, 9, 1, 4])
    with mock.patch.object(v2.MixUp, "make_params", return_value={"lam": 0.3}):
        expected = v2.MixUp(num_classes=10)(x, target)
    actual = rk.mixup(x, lam=0.3, perm=torch.arange(6).roll(1))
    torch.testing.assert_close(
        (actual.x, rk.mix_targets(target, actual.perm, actual.lam, 10)), expected
    )


def test_invalid_perm_causes_no_out_of_bounds_access(backend):
    """On a GPU the assertion is a separate launch, so the kernel itself must stay in bounds."""
    if backend.name == "reference":
        pytest.skip("the reference uses PyTorch's own indexing")
    x, lam = torch.ones(4, 8, device=backend.device), torch.full((4,), 0.5, device=backend.device)
    for partners in [1, 2**40, -7, 0], [1, 2, 1, 2]:
        for inplace in False, True:
            arguments = BlendArgs(
                x, BlendParams(torch.tensor(partners, device=backend.device), lam, ())
            )
            if backend.name in ("baseline", "avx2", "avx512"):
                with pytest.raises(ValueError, match="permutation"):
                    blend.apply(arguments, inplace)
            else:
                assert torch.equal(blend.apply(arguments, inplace), torch.ones_like(x))


@parametrize("smoothing", [0.0, 0.1])
@parametrize("soft", [False, True])
def test_mix_targets(device, smoothing, soft):
    target = torch.tensor([257, 0, 299, 257], device=device)
    _, perm, lam = rk.mixup(torch.ones(4, 2, dtype=torch.bfloat16, device=device), per_sample=True)
    one_hot = torch.nn.functional.one_hot(target, 300).float()
    mixed = lam[:, None] * one_hot + (1 - lam[:, None]) * one_hot[perm]
    actual = rk.mix_targets(one_hot if soft else target, perm, lam, 300, smoothing)
    torch.testing.assert_close(actual, mixed * (1 - smoothing) + smoothing / 300)


def test_saves_only_perm_and_lam(device):
    x = torch.ones(8, 3, 64, 64, device=device, requires_grad=True)
    assert measure_saved_bytes(lambda: rk.mixup(x)) == 8 * (8 + 4)


@parametrize("inplace", [False, True])
def test_term_with_zero_weight_is_excluded(backend, inplace):
    """An infinity in a term with weight 0 affects neither the output nor the gradient."""
    x = make_random_tensor((3, 70), device=backend.device)
    x[0, :2], x[1, 1:3], x[2, 2:4] = torch.inf, -torch.inf, torch.inf
    perm = torch.tensor([1, 2, 0], device=backend.device)
    for lam, source in (1.0, torch.arange(3, device=perm.device)), (0.0, perm):
        leaf = x.clone().requires_grad_()
        mixed = rk.mixup(leaf.clone(), inplace=inplace, lam=lam, perm=perm).x
        assert torch.equal(mixed, x[source])
        assert torch.equal(torch.autograd.grad(mixed, leaf, x)[0][source], x)


@pytest.mark.parametrize("backend", CPU, indirect=True)
@parametrize("width", [1, 3, 100])
def test_small_samples_with_runs_of_equal_lam(backend, width):
    x, perm = make_random_tensor((3000, width)).requires_grad_(), torch.randperm(3000)
    lam = torch.tensor([0.25, 1.0, 0.0, 0.5]).repeat_interleave(torch.tensor([1500, 7, 1, 1492]))
    mixed = rk.mixup(x, lam=lam, perm=perm).x
    expected = lam[:, None] * x + (1 - lam[:, None]) * x[perm]
    torch.testing.assert_close(mixed, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, x) for y in (mixed, expected)))
    assert torch.equal(rk.mixup(x.detach().clone(), inplace=True, lam=lam, perm=perm).x, mixed)


def test_sort_keys_with_equal_high_bits_are_ranked_by_low_bits():
    batch_size, bits = 2**23, 23
    perm, lam, key = (
        torch.empty(batch_size, dtype=torch.int64),
        torch.empty(batch_size),
        rk.new_key(0),
    )
    sort_keys = torch.empty_like(perm)
    for out, ranks in (sort_keys, False), (perm, True):
        cpu_kernels.sample_mixup(out, lam, key, None, None, 1.0, False, ranks, 0)
    ordered = torch.full_like(sort_keys, -1).index_put_((perm,), sort_keys)
    assert (ordered >> bits - 1).diff().eq(0).sum() >= 8
    assert ordered[0] >= 0 and (ordered.diff() > 0).all()


@pytest.mark.gpu_kernels("triton")
@parametrize("class_count", [1, 5, 2500])
def test_mix_targets_of_every_backend(backend, class_count):
    target = torch.tensor([class_count - 1, -100, 0, class_count - 1, class_count // 2, -100])
    perm, lam = torch.tensor([3, 5, 1, 0, 2, 4]), torch.rand(6)
    rows = torch.nn.functional.one_hot(target.clamp(min=0), class_count) * 0.9 + 0.1 / class_count
    rows *= target[:, None] >= 0
    arguments = (tensor.to(backend.device) for tensor in (target.short(), perm, lam))
    torch.testing.assert_close(
        rk.mix_targets(*arguments, class_count, 0.1).cpu(),
        torch.lerp(rows[perm], rows, lam[:, None]),
    )
