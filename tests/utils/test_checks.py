"""Scalar and sequence arguments in the types that configuration systems and NumPy produce."""

from collections import UserList

import numpy as np
import pytest
import torch

import regkernels as rk
from regkernels._utils import checks

from ..support.cases import parametrize_cases
from ..support.tensors import parametrize

# Like Hydra's ListConfig, UserList is a Sequence that is neither a list nor a tuple.
SEQUENCE_TYPES = {"sequence": UserList, "array": np.array, "tensor": torch.tensor}
SCALAR_TYPES = {
    "numpy": lambda value: np.array(value)[()],
    "array": np.array,
    "tensor": torch.tensor,
}


def assert_identical(actual, expected):
    assert repr(actual) == repr(expected)  # This also compares the types of the elements.


@parametrize("type_name", SCALAR_TYPES)
def test_scalars_are_converted_to_python_numbers(type_name):
    convert = SCALAR_TYPES[type_name]
    assert_identical(checks.check_fraction("p", convert(0.25)), 0.25)
    assert_identical(checks.check_positive("alpha", convert(2)), 2.0)
    assert_identical(checks.check_integer("size", convert(3)), 3)
    assert_identical(checks.check_per_axis("size", convert(3), 2), (3, 3))
    assert_identical(checks.check_dims("dims", convert(-1), 3), (2,))
    for value in 2.0, True:
        with pytest.raises(TypeError, match="size must be an integer"):
            checks.check_integer("size", convert(value))


@parametrize("type_name", SEQUENCE_TYPES)
def test_sequences_are_converted_to_tuples(type_name):
    convert = SEQUENCE_TYPES[type_name]
    assert_identical(checks.check_per_axis("size", convert([3, 5]), 2), (3, 5))
    assert_identical(checks.check_shape_argument(convert([3, 0])), (3, 0))
    assert_identical(checks.check_dims("dims", convert([0, -1]), 3), (0, 2))
    assert_identical(checks.check_per_channel("mean", convert([0.5, 0.25]), 2), (0.5, 0.25))
    interval = checks.check_interval("scale", convert([0.25, 1]), checks.check_fraction)
    assert_identical(interval, (0.25, 1.0))


def test_invalid_conversions_raise():
    with pytest.raises(TypeError, match="scale must be a pair"):
        checks.check_interval("scale", b"\0\1", checks.check_fraction)
    with pytest.raises(TypeError, match="alpha must be a number"):
        checks.check_number("alpha", torch.ones(2))
    with pytest.raises(ValueError, match="alpha must not require grad"):
        checks.check_number("alpha", torch.ones((), requires_grad=True))


def test_plan_cache_does_not_reuse_the_value_of_a_tensor_argument():
    logits, target = torch.tensor([[2.0, 0.0]]), torch.tensor([0])
    for smoothing in 0.25, 0.5:
        actual = rk.cross_entropy(logits, target, label_smoothing=torch.tensor(smoothing))
        assert actual == rk.cross_entropy(logits, target, label_smoothing=smoothing)


X = torch.arange(192.0).view(4, 3, 4, 4)
# Each takes the functions that convert its scalar and its sequence arguments.
CALLS = {
    "dropout": lambda scalar, seq: rk.dropout(X, scalar(0.25), shared_dims=seq([2, 3])),
    "dropout_mask": lambda scalar, seq: rk.dropout_mask(seq([3, 40]), scalar(0.25)),
    "dropblock": lambda scalar, seq: rk.dropblock(X, scalar(0.25), seq([2, 3])),
    "cutout": lambda scalar, seq: rk.cutout(X, seq([2, 3]), holes=scalar(2), fill=scalar(0.5)),
    "erase": lambda scalar, seq: rk.random_erase(X, scalar(0.5), seq([0.125, 0.25])),
    "mixup": lambda scalar, seq: rk.mixup(X, scalar(0.5)).x,
    "pool": lambda scalar, seq: rk.fractional_max_pool2d(X, scalar(2), seq([2, 3])),
    "elastic_net": lambda scalar, seq: rk.elastic_net(X, scalar(0.5), scalar(1)),
    "batch_augment": lambda scalar, seq: rk.nn.BatchAugment(seq([1, 2, 3]), scalar(0.5))(X).x,
}


@parametrize("name", CALLS)
def test_ops_accept_converted_arguments(name):
    def call(scalar, seq):
        torch.manual_seed(0)
        return CALLS[name](scalar, seq)

    expected = call(lambda value: value, tuple)
    for scalar, seq in zip(SCALAR_TYPES.values(), SEQUENCE_TYPES.values(), strict=True):
        assert torch.equal(call(scalar, seq), expected)


@parametrize_cases()
def test_dimension_of_size_zero_works_or_raises_value_error(device, case):
    for zeroed_size in {size for shape in case.shapes for size in shape}:
        shapes = [[size * (size != zeroed_size) for size in shape] for shape in case.shapes]
        inputs = case.make_inputs(device=device, shapes=shapes)
        try:
            output = case.call(*inputs)
        except ValueError as error:
            assert " must " in str(error)
            continue
        gradients = torch.autograd.grad(output.sum(), inputs, materialize_grads=True)
        assert [gradient.shape for gradient in gradients] == [x.shape for x in inputs]
        assert all(gradient.isfinite().all() for gradient in gradients)
