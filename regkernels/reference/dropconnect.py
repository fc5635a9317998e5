"""DropConnect (Wan et al. 2013), with a mask for each example."""

from torch import Tensor

from .._utils.dtypes import downcast, upcast
from . import stream
from .dropout import dropout_mask, get_dropout_scale


def dropconnect_mask(
    examples: int, weight: Tensor, p: float | Tensor, key: Tensor, offset: int = stream.CONNECTIONS
) -> Tensor:
    """Returns bool[examples, out_features, in_features]. Each row starts at a new Philox group."""
    out_features, in_features = weight.shape
    padded_row_size = (in_features + stream.GROUP_SIZE - 1) // stream.GROUP_SIZE * stream.GROUP_SIZE
    return dropout_mask((examples, out_features, padded_row_size), p, key, offset=offset)[
        ..., :in_features
    ]


def dropconnect(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    p: float | Tensor,
    key: Tensor,
    offset: int = stream.CONNECTIONS,
) -> Tensor:
    """`x` is [examples, in_features]. The bias uses the dropout mask of the output's shape."""
    keep_mask = dropconnect_mask(x.shape[0], weight, p, key, offset)
    out = (keep_mask * upcast(weight) * upcast(x)[:, None, :]).sum(dim=2)
    if bias is not None:
        out = out + dropout_mask(out.shape, p, key) * upcast(bias)
    return downcast(out * get_dropout_scale(p, x), x.dtype)


def compute_dropconnect_grads(
    grad_output: Tensor, x: Tensor, weight: Tensor, p: float | Tensor, key: Tensor, offset: int
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `x` and `weight`."""
    masked_grad = (
        dropconnect_mask(x.shape[0], weight, p, key, offset) * upcast(grad_output)[:, :, None]
    )
    scale = get_dropout_scale(p, x)
    return (
        downcast((masked_grad * upcast(weight)).sum(dim=1) * scale, x.dtype),
        downcast((masked_grad * upcast(x)[:, None, :]).sum(dim=0) * scale, x.dtype),
    )
