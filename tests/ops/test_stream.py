"""The random stream: known-answer vectors, golden masks, rates and independence."""

import hashlib

import pytest
import torch

import regkernels as rk
from regkernels.ops.dropout import DropoutMask
from regkernels.reference import stream

from ..support.tensors import assert_rate, parametrize

# Random123's kat_vectors for philox4x32 with 10 rounds: counter, key, output.
KNOWN_ANSWERS = [
    ([0, 0, 0, 0], [0, 0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def words_to_int64(low, high):
    value = low | high << 32
    return value - 2**64 if value >= 2**63 else value


def compute_keep_mask(backend, key, p, count, offset):
    ones = torch.ones(count, device=backend.device)
    return (
        DropoutMask(p, key.to(backend.device), offset=offset, rescale=False)
        .apply(ones)
        .bool()
        .cpu()
    )


@pytest.mark.parametrize("counter, key, expected", KNOWN_ANSWERS)
def test_reference_gives_known_answers(counter, key, expected):
    words = stream.philox(list(torch.tensor(counter)), torch.tensor(words_to_int64(*key)))
    assert [int(word) for word in words] == expected


# The second vector is skipped: its counter exceeds the stream's 2^60 groups.
@pytest.mark.parametrize("counter, key, expected", KNOWN_ANSWERS[::2])
def test_mask_thresholds_match_known_answers(backend, counter, key, expected):
    key = torch.tensor([words_to_int64(*key), words_to_int64(counter[0], counter[2])])
    offset = words_to_int64(counter[1], counter[3]) * 8
    values = [v for word in expected for v in ((word >> 16 | word << 16) & 0xFFFFFFFF, word)]
    for value in values:
        for bound in value, value + 1:
            keep_mask = compute_keep_mask(backend, key, bound / 2**32, 8, offset)
            assert keep_mask.tolist() == [v >= bound for v in values]


@parametrize("boundary", [2**31, 2**32, 2**34, 2**35, 2**55])
def test_positions_carry_across_large_boundaries(backend, boundary):
    key, offset = backend.key().cpu(), boundary - 1000
    keep_mask = compute_keep_mask(backend, key, 0.5, 3000, offset)
    assert torch.equal(keep_mask, stream.generate_keep_mask(key, 0.5, 3000, offset))
    assert not torch.equal(keep_mask[1000:], compute_keep_mask(backend, key, 0.5, 2000, 0))


GOLDEN_DIGESTS = {
    "dropout": (lambda x, key: rk.dropout(x, 0.3, key=key) != 0, "54e3f6e1cc36"),
    "shared": (lambda x, key: rk.dropout(x, 0.3, shared_dims=(0, 2), key=key) != 0, "6e4a39c20f91"),
    "dropblock": (lambda x, key: rk.dropblock(x, 0.3, 3, key=key) != 0, "ccdd213484bb"),
    "exact": (
        lambda x, key: rk.dropblock(x, 0.3, 3, exact_rate=True, key=key) != 0,
        "c7738041554b",
    ),
    "dropconnect": (
        lambda x, key: rk.dropconnect(x, x[0, 0], x[0, 0, :, 0], key=key),
        "3a9d1b1b0509",
    ),
    "batch_dropconnect": (
        lambda x, key: rk.dropconnect(x, x[0, 0], x[0, 0, :, 0], per_example=False, key=key),
        "b22d344e32c8",
    ),
    "cutout": (lambda x, key: rk.cutout(x, 4, 2, prob=0.7, key=key), "edf2434b284f"),
    "perm": (lambda x, key: rk.mixup(x, key=key).perm, "c57a148953ba"),
    "lam": (lambda x, key: rk.mixup(x, 0.4, per_sample=True, key=key).lam * 1000, "58f5b0742eb5"),
}


def make_ramp(x):
    return x.flatten().cumsum(0).view(x.shape)


def apply_batch_augment(x, key):
    stages = {"padding": 2, "flip": 0.5, "quarter_turns": True, "erase_prob": 0.5}
    augment = rk.nn.BatchAugment(**stages, cutmix_alpha=1.0, mix_prob=0.7, per_sample=True)
    return augment(make_ramp(x)[..., :9], key=key).x


# Normals agree across backends to rounding, so only their integer parts are compared.
GOLDEN_DIGESTS_WITHOUT_CUDA = {
    "cutmix": (lambda x, key: rk.cutmix(make_ramp(x), per_sample=True, key=key).x, "de4e4239ae95"),
    "erase": (
        lambda x, key: rk.random_erase(x, 0.8, fill="normal", key=key).floor(),
        "37eaaa3be61d",
    ),
    "augment": (apply_batch_augment, "278b0297a604"),
    "gaussian": (lambda x, key: rk.gaussian_noise(x, 1.0, key=key).floor(), "3d1c95e1c16f"),
    "rates": (lambda x, key: rk.dropout(x, make_ramp(x) / 2048, key=key) != 0, "bf6867103bd3"),
    "fractional": (
        lambda x, key: rk.fractional_max_pool2d(make_ramp(x), 2, 6, key=key),
        "295f29fbf653",
    ),
    "stochastic": (lambda x, key: rk.stochastic_pool2d(make_ramp(x), 2, key=key), "b7705284c236"),
}


def compute_digest(call, device="cpu"):
    result = call(torch.ones(6, 2, 9, 11, device=device), rk.new_key(2027, device=device))
    return hashlib.sha256(str(result.long().tolist()).encode()).hexdigest()[:12]


@parametrize("name", GOLDEN_DIGESTS)
def test_stored_keys_reproduce_their_masks(backend, name):
    """A failure means that users' stored keys no longer reproduce their masks."""
    call, expected = GOLDEN_DIGESTS[name]
    assert compute_digest(call, backend.device) == expected


@pytest.mark.gpu_kernels("triton")
@parametrize("name", GOLDEN_DIGESTS_WITHOUT_CUDA)
def test_stored_keys_reproduce_other_random_parameters(backend, name):
    call, expected = GOLDEN_DIGESTS_WITHOUT_CUDA[name]
    assert compute_digest(call, backend.device) == expected


@parametrize("p", [1e-6, 0.001, 0.1, 0.5, 0.9, 1 - 1e-6])
def test_rate(device, p):
    trial_count = 2**26
    keep_mask = rk.dropout_mask((trial_count,), p, key=rk.new_key(1, device=device))
    assert_rate(1 - keep_mask.count_nonzero().item() / trial_count, p, trial_count)


@parametrize("p", [0.1, 0.5])
@parametrize("lag", [1, 2, 3, 7, 8, 64, 256, 768, 1024, 4096, 2**16])
def test_positions_are_independent(device, p, lag):
    """The lags pair positions within a word, group, vector, row and tile. Pairs are disjoint."""
    dropped = ~rk.dropout_mask((2**21 // lag, 2, lag), p, key=rk.new_key(2, device=device))
    both = dropped[:, 0] & dropped[:, 1]
    assert_rate(both.double().mean().item(), p * p, both.numel())


@pytest.mark.parametrize(
    "keys",
    [
        lambda: (None, None),
        lambda: (rk.new_key(0), rk.new_key(1)),
        lambda: (torch.tensor([5, 0]), torch.tensor([5, 1])),
    ],
    ids=["successive_calls", "adjacent_seeds", "adjacent_sequences"],
)
def test_calls_are_independent(keys):
    first, second = (rk.dropout_mask((2**21,), 0.5, key=key) for key in keys())
    assert_rate((first & second).double().mean().item(), 0.25, 2**21)


def test_ops_that_share_a_key_are_independent():
    key, shape = rk.new_key(3), (16, 16, 4096)
    both = rk.dropout_mask(shape, 0.5, key=key) & rk.dropblock_mask(shape, 0.5, 1, key=key)
    assert_rate(both.double().mean().item(), 0.25, both.numel())
