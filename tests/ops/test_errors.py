"""An invalid argument raises an error that names it, and modifies neither inputs nor the RNG."""

import math

import pytest
import torch

import regkernels as rk

X = torch.ones(3, 2, 4, 4)
W = torch.ones(5, 4)
PERM = torch.tensor([1, 2, 0])

INVALID_CALLS = [
    (TypeError, "x must be a tensor, got list", lambda x: rk.dropout([1.0])),
    (TypeError, "x must have one of the dtypes .* got torch.int64", lambda x: rk.dropout(x.long())),
    (TypeError, "x must have one of the dtypes", lambda x: rk.dropblock(x.byte(), 0.1, 2)),
    (TypeError, "x must be a dense strided", lambda x: rk.dropout(x.to_sparse())),
    (ValueError, "at most 12 dimensions, got 13", lambda x: rk.dropout(torch.ones([1] * 13))),
    (ValueError, "p must be between 0 and 1, got 1.5", lambda x: rk.dropout(x, 1.5, True, True)),
    (ValueError, "p must be between 0 and 1, got nan", lambda x: rk.dropout(x, math.nan)),
    (ValueError, "p must be between 0 and 1, got -1", lambda x: rk.dropout(x, -1, training=False)),
    (TypeError, "p must be a number, got '0.5'", lambda x: rk.dropout(x, "0.5")),
    (TypeError, "p must be a number, got True", lambda x: rk.dropout(x, True)),
    (
        ValueError,
        "p must not require grad",
        lambda x: rk.dropout(x, torch.ones(()).requires_grad_()),
    ),
    (ValueError, "p must have one element", lambda x: rk.dropblock(x, torch.ones(2), 2)),
    (
        ValueError,
        "shared_dims must be dimensions of a 4-D",
        lambda x: rk.dropout(x, shared_dims=(4,)),
    ),
    (ValueError, "shared_dims must not repeat", lambda x: rk.dropout(x, shared_dims=(3, -1))),
    (TypeError, "key must be a tensor, got int", lambda x: rk.dropout(x, key=3)),
    (
        TypeError,
        "key must have one of the dtypes int64",
        lambda x: rk.dropout(x, key=torch.ones(2)),
    ),
    (ValueError, r"key must have shape \(2,\)", lambda x: rk.dropout(x, inplace=True, key=PERM)),
    (
        ValueError,
        "key must be on the input's",
        lambda x: rk.dropout(x, key=rk.new_key(0, device="meta")),
    ),
    (ValueError, "shape must be at least 0, got -1", lambda x: rk.dropout_mask((-1,), 0.5)),
    (
        ValueError,
        "memory_format must be",
        lambda x: rk.dropout_mask((2,), 0.5, memory_format=torch.channels_last),
    ),
    (ValueError, "block_size must be at least 1, got 0", lambda x: rk.dropblock(x, 0.1, 0)),
    (TypeError, "block_size must be an integer, got 2.0", lambda x: rk.dropblock(x, 0.1, 2.0)),
    (ValueError, "block_size must be one integer or 2", lambda x: rk.dropblock(x, 0.1, (2, 2, 2))),
    (ValueError, "x must have dimensions N, C and 1 to 3", lambda x: rk.dropblock(W, 0.1, 2)),
    (ValueError, r"weight must have shape \(4, 4\)", lambda x: rk.dropconnect(x, W.t())),
    (
        TypeError,
        "weight must have one of the dtypes float32",
        lambda x: rk.dropconnect(x, W.half()),
    ),
    (ValueError, r"bias must have shape \(5,\)", lambda x: rk.dropconnect(x, W, W[0])),
    (ValueError, "size must be at least 1, got 0", lambda x: rk.cutout(x, 0)),
    (ValueError, "holes must be at most 1024", lambda x: rk.cutout(x, 2, holes=10**9)),
    (ValueError, "prob must be between 0 and 1", lambda x: rk.cutout(x, 2, inplace=True, prob=2)),
    (
        ValueError,
        "fill must be an integer from 0 to 255",
        lambda x: rk.cutout(x.byte(), 2, fill=0.5),
    ),
    (ValueError, "fill must fit torch.float16", lambda x: rk.cutout(x.half(), 2, fill=1e6)),
    (ValueError, "alpha must be positive and finite, got 0", lambda x: rk.mixup(x, 0)),
    (ValueError, "x must have a batch dimension", lambda x: rk.mixup(x.sum())),
    (ValueError, "lam must be between 0 and 1, got 2", lambda x: rk.mixup(x, lam=2)),
    (
        ValueError,
        "lam must be between 0 and 1, got 2",
        lambda x: rk.mixup(x, 1, True, lam=PERM * 1.0),
    ),
    (
        ValueError,
        "lam must not require grad",
        lambda x: rk.mixup(x, lam=torch.ones(3).requires_grad_()),
    ),
    (ValueError, "perm must .* exactly once, got 3", lambda x: rk.mixup(x, 1, True, perm=PERM + 1)),
    (
        ValueError,
        "perm must .* exactly once, got 0",
        lambda x: rk.mixup(x, 1, True, perm=PERM // 2),
    ),
    (ValueError, r"perm must have shape \(3,\)", lambda x: rk.mixup(x, perm=PERM[:2])),
    (
        ValueError,
        "target must be at least 0 .* got 2",
        lambda x: rk.mix_targets(PERM, PERM, 0.5, 2),
    ),
    (ValueError, "target must be integers of shape", lambda x: rk.mix_targets(W, PERM, 0.5, 2)),
    (ValueError, r"residual must have shape \(3, 2, 4, 4\)", lambda x: rk.dropout_add(x, W, 0.1)),
    (
        TypeError,
        "residual must be no wider",
        lambda x: rk.dropout_add(x.half(), x, 0.1, inplace=True),
    ),
    (ValueError, r"bias must have shape \(4,\)", lambda x: rk.dropout_add(x, x, 0.1, bias=W)),
    (
        ValueError,
        "activation must be one of",
        lambda x: rk.activation_dropout(x, 0.1, activation="tanh"),
    ),
    (ValueError, r"weight must have shape \(4,\)", lambda x: rk.dropout_add_rms_norm(x, x, W, 0.1)),
    (
        ValueError,
        "eps must be at least 0",
        lambda x: rk.dropout_add_rms_norm(x, x, None, 0.1, eps=-1),
    ),
    (
        ValueError,
        "dropout_p must be between",
        lambda x: rk.scaled_dot_product_attention(x, x, x, None, 2),
    ),
    (
        ValueError,
        "key must have query's width",
        lambda x: rk.scaled_dot_product_attention(x, W.t(), W, None, 0.1),
    ),
    (ValueError, "must broadcast", lambda x: rk.scaled_dot_product_attention(x, x, x, W, 0.1)),
    (
        ValueError,
        "attn_mask must be None",
        lambda x: rk.scaled_dot_product_attention(x, x, x, x, 0.1, True),
    ),
    (ValueError, r"mask must have shape \(3, 4, 4\)", lambda x: rk.cutmix(x, 1, True, mask=W)),
    (
        ValueError,
        "scale must be in ascending order",
        lambda x: rk.random_erase(x, scale=(0.5, 0.1)),
    ),
    (ValueError, "ratio must be positive", lambda x: rk.random_erase(x, ratio=(0, 1))),
    (
        ValueError,
        "fill must be one number or one for each of 2",
        lambda x: rk.random_erase(x, fill=(1, 2, 3)),
    ),
    (
        TypeError,
        "requires a floating-point input",
        lambda x: rk.random_erase(x.byte(), fill="normal"),
    ),
    (
        ValueError,
        "mean must be one number or one for each of 2",
        lambda x: rk.nn.BatchAugment((0, 0, 0), flip=0.5)(x),
    ),
    (ValueError, "std must be positive", lambda x: rk.nn.BatchAugment(std=0)),
    (ValueError, "x must be square", lambda x: rk.nn.BatchAugment(quarter_turns=True)(x[..., :3])),
    (
        ValueError,
        "x must not require grad",
        lambda x: rk.nn.BatchAugment()(x.clone().requires_grad_()),
    ),
    (ValueError, "target must be at least 0 .* got 4", lambda x: rk.cross_entropy(W[:3], PERM * 2)),
    (
        ValueError,
        "perm and lam must be given together",
        lambda x: rk.cross_entropy(W[:3], PERM, lam=0.5),
    ),
    (
        ValueError,
        "perm must .* exactly once, got -1",
        lambda x: rk.cross_entropy(W[:3], PERM, perm=PERM - 1, lam=0.5),
    ),
    (
        ValueError,
        "reduction must be one of",
        lambda x: rk.cross_entropy(W[:3], PERM, reduction="avg"),
    ),
    (ValueError, "p must be below 1", lambda x: rk.gaussian_dropout(x, 1.0)),
    (ValueError, "std must be at least 0", lambda x: rk.gaussian_noise(x, -1)),
    (ValueError, "p must broadcast", lambda x: rk.dropout(x, W, inplace=True)),
    (
        ValueError,
        "output_size must be at least 1, got 0",
        lambda x: rk.fractional_max_pool2d(x, 2, 0),
    ),
    (
        ValueError,
        "output_size must be at least 1",
        lambda x: rk.fractional_max_pool2d(x, 2, None, 0.1),
    ),
    (
        ValueError,
        "exactly one of output_size and",
        lambda x: rk.fractional_max_pool2d(x, 2, 2, 0.5),
    ),
    (ValueError, "must fit the input", lambda x: rk.fractional_max_pool2d(x, 2, 4)),
    (ValueError, "x must be at least kernel_size", lambda x: rk.stochastic_pool2d(x, 5)),
    (ValueError, "l1 must be at least 0", lambda x: rk.elastic_net([x], -1)),
    (ValueError, "params must contain at least one", lambda x: rk.elastic_net([], 1)),
    (TypeError, "seed must be an integer", lambda x: rk.new_key(0.5)),
    (ValueError, "seed must be None", lambda x: rk.new_key(1, generator=torch.Generator())),
    (ValueError, "name must be one of", lambda x: rk.use_backend("gpu").__enter__()),
]


@pytest.mark.parametrize(
    "error, message, call", INVALID_CALLS, ids=[row[1] for row in INVALID_CALLS]
)
def test_invalid_argument_raises(error, message, call):
    x, state = X.clone(), torch.get_rng_state()
    with pytest.raises(error, match=message):
        call(x)
    assert torch.equal(x, X) and x._version == 0
    assert torch.equal(torch.get_rng_state(), state)


def test_forced_backend_on_unsupported_device_raises():
    x = X.clone()
    with (
        rk.use_backend("cuda"),
        pytest.raises(RuntimeError, match="cuda backend cannot run on cpu"),
    ):
        rk.dropout(x, inplace=True)
    assert torch.equal(x, X) and x._version == 0
