import math

import pytest
import torch
import torch.nn.functional as F

import regkernels as rk
from bench.timing import measure_saved_bytes

from ..support.tensors import (
    FLOAT_DTYPES,
    LAYOUTS,
    assert_as_accurate_as_pytorch,
    make_random_tensor,
    parametrize,
    to_layout,
)

pytestmark = pytest.mark.gpu_kernels("triton")


def assert_matches_pytorch(
    backend, logits, mixed=True, weighted=False, ignored=False, soft=False, **options
):
    batch_size, num_classes, *spatial_shape = logits.shape
    perm, lam = rk.reference.mixup_parameters(rk.new_key(0), batch_size, 1.0, True)
    target = torch.randint(num_classes, (batch_size, *spatial_shape))
    weight = make_random_tensor((num_classes,)).abs() if weighted else None
    if ignored:
        target[1] = -100
    if soft:
        target = to_layout(
            make_random_tensor(logits.shape, logits.dtype, seed=3).softmax(dim=1), "reversed"
        )
        lam = (lam * 8).round() / 8

    def to_device(tensor):
        return None if tensor is None else tensor.to(backend.device)

    def compute_pytorch_loss(logits):
        dense_target, weights = target, None if weight is None else weight.to(logits.dtype)
        if soft:
            dense_target = target.to(logits.dtype)
        elif mixed:
            dense_target = F.one_hot(target, num_classes).movedim(-1, 1)
        if mixed:
            sample_lam = lam.to(logits.dtype).view(-1, *[1] * (logits.dim() - 1))
            dense_target = sample_lam * dense_target + (1 - sample_lam) * dense_target[perm]
        loss = F.cross_entropy(logits, dense_target, weights, **options)
        if mixed and weighted and not soft and options.get("reduction", "mean") == "mean":
            return loss / (dense_target.movedim(1, -1) @ weights).mean()
        return loss

    mixing = {"perm": to_device(perm), "lam": to_device(lam)} if mixed else {}
    assert_as_accurate_as_pytorch(
        backend,
        lambda logits: rk.cross_entropy(
            logits, to_device(target), weight=to_device(weight), **mixing, **options
        ),
        compute_pytorch_loss,
        [logits],
    )


@parametrize("reduction", ["mean", "sum", "none"])
@parametrize("label_smoothing", [0.0, 0.1, 1.0])
@parametrize("weighted", [False, True])
@parametrize("mixed", [False, True])
def test_matches_pytorch(backend, reduction, label_smoothing, weighted, mixed):
    logits = 3 * make_random_tensor((9, 37), torch.float64, backend.device)
    assert_matches_pytorch(
        backend,
        logits,
        mixed,
        weighted,
        not mixed,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )


@parametrize("dtype", FLOAT_DTYPES)
@parametrize("shape", [(6, 1000), (3, 5001), (300, 2), (2, 29, 7, 5)])
def test_dtypes(backend, dtype, shape):
    assert_matches_pytorch(
        backend,
        3 * make_random_tensor(shape, dtype, backend.device),
        reduction="none",
        label_smoothing=0.1,
    )


@parametrize("layout", LAYOUTS)
@parametrize("shape", [(6, 21), (3, 2601), (70, 53), (3, 5, 4, 6), (2, 30, 3, 1, 2)])
@parametrize("soft", [False, True])
def test_layouts(backend, layout, shape, soft):
    logits = to_layout(make_random_tensor(shape, torch.float64, backend.device), layout)
    assert_matches_pytorch(backend, logits, weighted=True, soft=soft, label_smoothing=0.2)


@parametrize("dtype", FLOAT_DTYPES[:3])
@parametrize("layout", ["contiguous", "channels_last", "every_other"])
@parametrize("soft", [False, True])
def test_pixels_and_probabilities(backend, dtype, layout, soft):
    logits = to_layout(make_random_tensor((3, 21, 9, 11), dtype, backend.device), layout)
    assert_matches_pytorch(
        backend, logits, mixed=False, ignored=not soft, soft=soft, reduction="none"
    )


def test_result_is_independent_of_thread_count(set_threads):
    logits, target = make_random_tensor((70001, 3)), torch.randint(3, (70001,))
    losses = [set_threads(count) or rk.cross_entropy(logits, target) for count in (1, 2)]
    assert torch.equal(*losses)
    torch.testing.assert_close(losses[0], F.cross_entropy(logits, target))


def test_unbatched_logits_and_narrow_labels(backend):
    logits = make_random_tensor((5,), device=backend.device)
    for target in torch.tensor(3), torch.tensor([3]), torch.full((5,), 0.2):
        for reduction in "none", "mean":
            torch.testing.assert_close(
                rk.cross_entropy(logits, target.to(backend.device), reduction=reduction).cpu(),
                F.cross_entropy(logits.cpu(), target, reduction=reduction),
            )
    logits, mask = (
        make_random_tensor((2, 4, 3, 3), device=backend.device),
        torch.randint(4, (2, 3, 3)),
    )
    mask = mask.to(backend.device).mT
    expected = F.cross_entropy(logits, mask)
    torch.testing.assert_close(rk.cross_entropy(logits, mask.byte()), expected)


def test_probabilities_get_a_gradient(backend):
    inputs = [
        make_random_tensor((3, 4), torch.float64, backend.device, s).requires_grad_()
        for s in (0, 1)
    ]
    assert torch.autograd.gradcheck(
        lambda x, t: rk.cross_entropy(x, t.softmax(dim=1), label_smoothing=0.1), inputs
    )


def test_accepts_targets_from_cutmix_and_timm_mixup():
    logits, mask = make_random_tensor((4, 3, 8, 8)), torch.randint(3, (4, 8, 8))
    mixed_mask = rk.cutmix(logits, mask=mask).mask
    torch.testing.assert_close(
        rk.cross_entropy(logits, mixed_mask), F.cross_entropy(logits, mixed_mask)
    )
    _, soft = rk.compat.TimmMixup(num_classes=3)(logits, mask[:, 0, 0])
    rows = logits[..., 0, 0]
    torch.testing.assert_close(rk.cross_entropy(rows, soft), F.cross_entropy(rows, soft))


@parametrize("dtype", FLOAT_DTYPES)
@parametrize("num_classes", [4, 1024])
def test_logits_at_dtype_minimum(backend, dtype, num_classes):
    logits = torch.full(
        (1, num_classes), torch.finfo(dtype).min, dtype=dtype, device=backend.device
    )
    target = torch.tensor([2], device=backend.device)
    loss = rk.cross_entropy(logits.requires_grad_(), target)
    loss.backward()
    assert loss.item() == pytest.approx(math.log(num_classes))
    torch.testing.assert_close(
        logits.grad, (1 / num_classes - F.one_hot(target, num_classes)).to(dtype)
    )


def test_with_class_weights_lam_1_is_the_unmixed_loss(backend):
    logits, weight = make_random_tensor((4, 4)), torch.tensor([1.0, 10, 10, 10])
    target, perm = torch.arange(4), torch.arange(4).flip(0)
    expected = F.cross_entropy(logits, target, weight)
    logits, weight, target, perm = (t.to(backend.device) for t in (logits, weight, target, perm))
    actual = rk.cross_entropy(logits, target, perm=perm, lam=1.0, weight=weight)
    torch.testing.assert_close(actual.cpu(), expected)


def test_all_labels_ignored(backend):
    logits = make_random_tensor((2, 3), device=backend.device).requires_grad_()
    loss = rk.cross_entropy(logits, torch.full((2,), -100, device=backend.device))
    loss.backward()
    assert loss.isnan() and not logits.grad.any()


@pytest.mark.parametrize(
    "target, perm, lam, message",
    [
        ([0, 3], [1, 0], [0.5, 0.5], "target must be"),
        ([0, -1], [1, 0], [1.0, 1.0], "target must be"),
        ([0, 1], [1, 1], [0.5, 0.5], "perm must .* exactly once"),
        ([0, 1], [0, 2], [0.5, 0.5], "perm must .* exactly once"),
        ([0, 1], [1, 0], [0.5, 1.5], "lam must be"),
    ],
)
def test_kernels_check_values(backend, target, perm, lam, message):
    if backend.device != "cpu":
        pytest.skip("a device assertion would invalidate the CUDA context")
    target, perm, lam = map(torch.tensor, (target, perm, lam))
    if backend.interpreted:  # Triton's interpreter skips device assertions.
        assert rk.cross_entropy(torch.zeros(2, 3), target, perm=perm, lam=lam).isnan()
        return
    with pytest.raises(ValueError, match=message):
        rk.cross_entropy(torch.zeros(2, 3), target, perm=perm, lam=lam)


def test_dense_targets_with_an_ignored_label():
    target, perm, logits = torch.tensor([1, -100]), torch.tensor([1, 0]), make_random_tensor((2, 4))
    assert rk.mix_targets(target, perm, 0.75, 4).tolist() == [[0, 0.75, 0, 0], [0, 0.25, 0, 0]]
    torch.testing.assert_close(
        F.cross_entropy(logits, rk.mix_targets(target, perm, 0.75, 4, 0.1), reduction="sum"),
        rk.cross_entropy(logits, target, perm=perm, lam=0.75, label_smoothing=0.1),
    )


def test_large_common_offset_causes_no_cancellation(backend):
    assert_matches_pytorch(
        backend,
        make_random_tensor((8, 300), device=backend.device) + 1e4,
        reduction="none",
        label_smoothing=0.1,
    )


def test_ignored_label_does_not_remove_partner_loss(backend):
    logits = make_random_tensor((3, 5), device=backend.device)
    target, perm = (
        torch.tensor(values, device=backend.device) for values in ([2, -100, 4], [1, 2, 0])
    )
    own_loss, partner_loss = (
        F.cross_entropy(logits, t, reduction="sum", label_smoothing=0.1)
        for t in (target, target[perm])
    )
    actual = rk.cross_entropy(logits, target, perm=perm, lam=0.75, label_smoothing=0.1)
    torch.testing.assert_close(actual, (0.75 * own_loss + 0.25 * partner_loss) / 2)


def test_nan_in_ignored_row_does_not_propagate(backend):
    logits = make_random_tensor((3, 5), device=backend.device)
    logits[1] = math.nan
    target = torch.tensor([2, 7, 4], device=backend.device)
    loss = rk.nn.CrossEntropyLoss(ignore_index=7, label_smoothing=0.1)(
        logits.requires_grad_(), target
    )
    loss.backward()
    torch.testing.assert_close(loss, F.cross_entropy(logits[::2], target[::2], label_smoothing=0.1))
    assert not logits.grad[1].any()


def test_masked_classes(backend):
    logits = make_random_tensor((4, 3000), device=backend.device)
    logits[:, :2500] = -math.inf
    target = torch.arange(2600, 2604, device=backend.device)
    results = [f(logits.requires_grad_(), target) for f in (rk.cross_entropy, F.cross_entropy)]
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, logits)) for loss in results))


def test_50000_float16_logits(backend):
    logits = (make_random_tensor((2, 50000), torch.float16, backend.device) * 9000).clamp(
        -60000, 60000
    )
    before = logits.clone()
    assert_matches_pytorch(backend, logits, label_smoothing=0.1, reduction="sum")
    assert torch.equal(logits, before)


def test_empty_batch(backend):
    logits, target = (
        torch.empty(0, 3, device=backend.device),
        torch.empty(0, dtype=torch.int64, device=backend.device),
    )
    assert (
        rk.cross_entropy(logits, target, reduction="sum") == 0
        and rk.cross_entropy(logits, target).isnan()
    )


def test_saves_only_logits_and_row_statistics(device):
    logits, target = (
        torch.ones(8, 500, device=device, requires_grad=True),
        torch.arange(8, device=device),
    )
    assert (
        measure_saved_bytes(lambda: rk.cross_entropy(logits, target, reduction="none"))
        == logits.nbytes + 8 * 16 + 4
    )
