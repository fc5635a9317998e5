import pytest
import torch

from regkernels.ops import skipping
from regkernels.reference import mixup_parameters
from regkernels.reference import skipping as reference

from ..support.graphs import get_backward_node_names
from ..support.tensors import assert_matches_float64, make_random_tensor, parametrize, to_layout

pytestmark = [pytest.mark.oldest_torch, pytest.mark.gpu_kernels("triton")]


def choose_samples(backend, batch_size, p, count, seed=0, dtype=torch.float32):
    x = torch.empty(batch_size, dtype=dtype, device=backend.device)
    return skipping.choose_samples(x, p, count, True, backend.key(seed))


@pytest.mark.parametrize(
    "batch_size, p, count", [(10, 0.7, 3), (7, 0.5, 4), (7, 0.5, 6), (3, 1.0, 1), (300, 0.301, 210)]
)
def test_selection_matches_reference(backend, batch_size, p, count):
    for seed in range(4):
        rate = torch.tensor(p, dtype=torch.float64, device=backend.device) if seed % 2 else p
        indices, rows, weights = choose_samples(backend, batch_size, rate, count, seed)
        key = backend.key(seed).cpu()
        permutation, _ = mixup_parameters(key, batch_size, 1.0)
        expected = reference.sample_selection(permutation, key, p, count, True, torch.empty(0))
        for actual, expected_tensor in zip((indices, rows, weights), expected, strict=True):
            assert torch.equal(actual.cpu(), expected_tensor)
        assert indices.tolist() == sorted(permutation[:count].tolist())
        assert rows[indices].tolist() == list(range(count)) and (rows >= 0).sum() == count


@pytest.mark.parametrize(
    "shape, layout, dtype, residual_dtype, scale_dim",
    [
        ((5, 3, 16), "contiguous", torch.bfloat16, torch.float32, None),
        ((5, 3, 7), "odd_offset", torch.float16, torch.float16, None),
        ((5, 6, 3, 3), "every_other", torch.float64, torch.float64, None),
        ((5, 4, 8), "reversed", torch.float32, torch.float32, None),
        ((5,), "contiguous", torch.float32, torch.float32, None),
        ((5, 136, 6, 6), "channels_last", torch.bfloat16, torch.float32, 1),
        ((5, 9, 7), "padded_rows", torch.float32, torch.float32, -1),
        ((5, 9, 7), "contiguous", torch.float64, torch.float64, -1),
        ((5, 6, 3, 3), "contiguous", torch.float32, torch.float32, 1),
    ],
    ids=str,
)
def test_add_matches_float64(backend, shape, layout, dtype, residual_dtype, scale_dim):
    selection = choose_samples(backend, 5, 0.5, 3, dtype=residual_dtype)
    indices, weights = selection.indices.cpu(), selection.weights.cpu().double()
    inputs = [
        to_layout(make_random_tensor(shape, residual_dtype, backend.device), layout),
        to_layout(make_random_tensor((3, *shape[1:]), dtype, backend.device, 1), layout),
    ]
    if scale_dim is not None:
        inputs.append(make_random_tensor((shape[scale_dim],), residual_dtype, backend.device, 2))

    def add_samples(residual, update, scale=None):
        return skipping.add_samples(residual, update, selection, scale, scale_dim)

    def add_exactly(residual, update, scale=None):
        if scale is not None:
            update = (update.movedim(scale_dim, -1) * scale).movedim(-1, scale_dim)
        return residual.index_add(0, indices, (update.movedim(0, -1) * weights).movedim(-1, 0))

    # The gradient of the scale is a sum with one term per row.
    steps = 3 if scale_dim is None else 3 + inputs[1].numel() // shape[scale_dim]
    out = assert_matches_float64(backend, add_samples, add_exactly, inputs, steps=steps)
    assert out.dtype == residual_dtype
    assert layout != "channels_last" or out.is_contiguous(memory_format=torch.channels_last)


@parametrize("layout", ["contiguous", "channels_last", "reversed", "expanded"])
def test_gather_and_fork_match_indexing(backend, layout):
    selection = choose_samples(backend, 6, 0.5, 3)
    x = to_layout(make_random_tensor((6, 8, 3, 5), device=backend.device), layout).requires_grad_()
    results = []
    for alias, selected in (
        (x, x[selection.indices]),
        (x, skipping.gather_samples(x, selection)),
        skipping.fork_samples(x, selection),
    ):
        loss = alias.square().sum() + selected.square().sum()
        results.append((selected, *torch.autograd.grad(loss, x)))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_double_backward_and_one_node_per_kernel():
    x, scale = (
        make_random_tensor(shape, torch.float64).requires_grad_() for shape in [(4, 3), (3,)]
    )
    selection = skipping.choose_samples(x, 0.5, 2, True)

    def run_block(x, scale=None):
        residual, selected = skipping.fork_samples(x, selection)
        return skipping.add_samples(residual, selected.sin(), selection, scale)

    assert torch.autograd.gradgradcheck(run_block, (x,))
    assert torch.autograd.gradgradcheck(run_block, (x, scale))
    names = set(get_backward_node_names(run_block(x, scale))) - {"torch::autograd::AccumulateGrad"}
    assert names == {"AddSamplesBackward", "SinBackward0", "ForkSamplesBackward"}


def test_registered_ops_pass_opcheck():
    x, scale = (make_random_tensor(shape).requires_grad_() for shape in [(4, 3), (3,)])
    selection, update = skipping.choose_samples(x, 0.5, 2, True), x[:2].detach().requires_grad_()
    other_args = *selection, True, [], torch.float32
    torch.library.opcheck(skipping.gather_samples_op.registered, (x, *other_args))
    torch.library.opcheck(skipping.add_samples_op.registered, (update, x, scale, *other_args))
