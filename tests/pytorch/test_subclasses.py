"""An op either preserves a tensor subclass's semantics or raises an error."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing._internal.two_tensor import TwoTensor

import regkernels as rk

from ..support.cases import compute_output_and_gradients, parametrize_cases
from ..support.tensors import make_random_tensor, parametrize

KEY = rk.new_key(0)


class PlainSubclass(torch.Tensor):
    pass


class NegatingTensor(torch.Tensor):
    """Negates the results of F.linear and attention, so its storage does not determine them."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        out = super().__torch_function__(function, types, args, kwargs)
        return -out if function in (F.linear, F.scaled_dot_product_attention) else out


@parametrize("lengths", [(5, 5), (3, 7)])
@pytest.mark.parametrize("bias", [causal_upper_left, causal_lower_right])
def test_causal_bias_matches_dense_mask(bias, lengths):
    query, keys = (make_random_tensor((2, 2, length, 4), seed=length) for length in lengths)
    mask = torch.ones(lengths, dtype=torch.bool).tril(
        (lengths[1] - lengths[0]) * (bias is causal_lower_right)
    )

    def compute_attention(mask, p):
        return rk.scaled_dot_product_attention(query, keys, keys, mask, p, dropout_key=KEY)

    torch.testing.assert_close(compute_attention(bias(*lengths), 0.3), compute_attention(mask, 0.3))
    expected = F.scaled_dot_product_attention(query, keys, keys, bias(*lengths))
    for p in 1e-12, torch.tensor(0.0):
        torch.testing.assert_close(compute_attention(bias(*lengths), p), expected)
    with pytest.raises(ValueError, match="attn_mask must be for lengths"):
        compute_attention(bias(9, 9), 0.3)


@parametrize_cases()
def test_causal_bias_as_another_argument_raises(case):
    for index in range(min(len(case.shapes), 3)):
        inputs = case.make_inputs()
        inputs[index] = causal_upper_left(4, 4)
        with pytest.raises((TypeError, ValueError), match=r"CausalBias|subclass"):
            case.call(*inputs, key=KEY)


def test_attention_override_of_subclass_is_called():
    x = make_random_tensor((1, 2, 4, 4))
    out = rk.scaled_dot_product_attention(x, x, x.as_subclass(NegatingTensor), dropout_p=1e-12)
    torch.testing.assert_close(
        out.as_subclass(torch.Tensor), -F.scaled_dot_product_attention(x, x, x)
    )
    with pytest.raises(ValueError, match="dropout_key must be None for a tensor subclass"):
        rk.scaled_dot_product_attention(
            x, x, x.as_subclass(NegatingTensor), None, 0.1, dropout_key=KEY
        )


def test_weight_that_overrides_linear_raises():
    with pytest.raises(TypeError, match="weight must be a plain tensor, got a NegatingTensor"):
        rk.dropconnect(torch.ones(2, 4), torch.ones(3, 4).as_subclass(NegatingTensor))


@parametrize_cases()
def test_plain_subclass_type_is_preserved(case):
    def call(x, *rest):
        out = case.call(x.as_subclass(PlainSubclass), *rest, key=KEY)
        assert type(out) is PlainSubclass
        return out.as_subclass(torch.Tensor)

    expected = compute_output_and_gradients(lambda *x: case.call(*x, key=KEY), case.make_inputs())
    torch.testing.assert_close(compute_output_and_gradients(call, case.make_inputs()), expected)


@parametrize_cases()
def test_wrapper_subclass_applies_op_to_inner_tensors(case):
    inputs = case.make_inputs(grad=False)
    out = case.call(*(TwoTensor(x, 2 * x) for x in inputs), key=KEY)
    torch.testing.assert_close(out.a, case.call(*inputs, key=KEY))
    torch.testing.assert_close(out.b, case.call(*(2 * x for x in inputs), key=KEY))
