"""Ops and layers accept the argument types that configuration libraries and torchvision produce."""

from collections import UserList

import numpy as np
import pytest
import torch

import regkernels as rk

from ..support.tensors import make_random_tensor, parametrize

CONVERTERS = {
    "sequence": lambda value: UserList(value) if isinstance(value, tuple) else value,
    "numpy": lambda value: np.array(value)[()],
    "tensor": torch.tensor,
}
# Each row passes its arguments through `c`. All floats are exact in float32.
CALLS = {
    "dropout": lambda x, c: rk.dropout(x, c(0.25), shared_dims=c((2, 3))),
    "dropblock": lambda x, c: rk.dropblock(x, c(0.25), c((2, 3))),
    "dropout_mask": lambda x, c: rk.dropout_mask(c((4, 6)), c(0.25), shared_dims=c((1,))),
    "dropblock_mask": lambda x, c: rk.dropblock_mask(c((2, 2, 9)), c(0.25), c(3)),
    "gaussian_dropout": lambda x, c: rk.gaussian_dropout(x, c(0.5)),
    "gaussian_noise": lambda x, c: rk.gaussian_noise(x, c(2.0)),
    "concrete": lambda x, c: rk.concrete_dropout(x, x[0, 0, 0], temperature=c(0.5)),
    "norm": lambda x, c: rk.dropout_add_rms_norm(x, x, None, c(0.25), eps=c(0.125)),
    "cutout_1d": lambda x, c: rk.cutout(x[0], c((3,)), c(2), c(0.5), prob=c(0.75)),
    "mixup": lambda x, c: rk.mixup(x, c(0.5), lam=c(0.25)),
    "cutmix": lambda x, c: rk.cutmix(x, c(0.5), spatial_dims=c(2)),
    "fractional": lambda x, c: rk.fractional_max_pool2d(x, c((2, 2)), None, c((0.5, 0.75))),
    "stochastic": lambda x, c: rk.stochastic_pool2d(x, c((2, 3)), c(2)),
    "spec_augment": lambda x, c: rk.spec_augment(x, time_width=c(3), time_share=c(0.5)),
    "Cutout": lambda x, c: rk.nn.Cutout(c((2, 3)), c(2), c(0.5))(x),
    "SpecAugment": lambda x, c: rk.nn.SpecAugment(freq_width=c(2), fill=c(0.5))(x),
    "ConcreteDropout": lambda x, c: rk.nn.ConcreteDropout(c(8), c(0.25), per_feature=True)(x),
    "FastDropoutLinear": lambda x, c: rk.nn.FastDropoutLinear(8, 2, p=c(0.25))(x),
}


@parametrize("name", CALLS)
def test_converted_arguments_give_the_same_result(name):
    x, results = make_random_tensor((4, 3, 6, 8)), {}
    for label, convert in {"python": lambda value: value, **CONVERTERS}.items():
        torch.manual_seed(0)
        results[label] = CALLS[name](x, convert)
    torch.testing.assert_close(results, dict.fromkeys(results, results["python"]))


def test_segmentation_mask_never_gets_wrong_labels():
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    mask = tv_tensors.Mask(torch.tensor([7, 20]).byte().view(2, 1, 1, 1).repeat(1, 1, 8, 8))
    image = tv_tensors.Image(torch.ones(2, 1, 8, 8))
    for call, message in [
        (lambda: rk.mixup(mask), "mask=mask"),
        (lambda: rk.nn.Mixup()(mask), "mask=mask"),
        (lambda: rk.cutmix(mask, mask=image), "mask="),
        (lambda: rk.cutout(mask, 3), "fill must be an integer class index"),
        (lambda: rk.nn.Cutout(3)(mask), "fill must be an integer class index"),
        (lambda: rk.random_erase(mask), "fill must be an integer class index"),
        (lambda: rk.random_erase(tv_tensors.Mask(image), fill="normal"), "got 'normal'"),
        (lambda: rk.nn.RandomErasing()(mask), "fill must be an integer class index"),
        (lambda: rk.spec_augment(mask), "fill must be an integer class index"),
        (lambda: rk.spec_augment(mask, fill="mean"), "got 'mean'"),
        (lambda: rk.nn.SpecAugment()(mask), "fill must be an integer class index"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
    assert rk.cutout(mask, 3, fill=255).unique().tolist() == [7, 20, 255]
    assert rk.random_erase(mask, 1.0, fill=255).unique().tolist() == [7, 20, 255]
    assert set(rk.spec_augment(mask, fill=255).unique().tolist()) - {7, 20} == {255}
    assert rk.cutout(mask, 3, fill=0).unique().tolist() == [0, 7, 20]
    assert rk.cutmix(mask, lam=0.5, perm=torch.tensor([1, 0])).x.unique().tolist() == [7, 20]
