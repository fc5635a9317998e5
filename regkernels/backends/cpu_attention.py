"""Attention on the CPU, a tile of scores at a time: PyTorch's matrix products around one kernel.

Tensors are [batch, heads, length, width]; a group of query heads may share a head of keys and one
of values. A tile is some heads' scores for some queries against every key they can see, so memory
grows linearly with the length.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._utils.dtypes import get_compute_dtype
from .._utils.types import Key, Rate
from ..reference import stream
from .contract import CpuKernels

_SCORES_PER_THREAD = 3 * 2**17  # 1.5 MB
_QUERIES, _CAUSAL_QUERIES = 256, 128  # shorter tiles skip more of the hidden triangle
_MIN_QUERIES = 64  # for a matrix product to be efficient
_MIN_SCORES_TO_TRIM = 2**16  # fewer take less time than the search for padding

Heads = tuple[slice, slice]


class Gradients(NamedTuple):
    """Each is empty unless it is required."""

    query: Tensor
    keys: Tensor
    value: Tensor
    bias: Tensor


class TiledAttention:
    def __init__(
        self,
        kernels: CpuKernels,
        query: Tensor,
        keys: Tensor,
        value: Tensor,
        bias: Tensor | None,
        p: Rate,
        key: Key,
        causal: bool,
        scale: float,
    ) -> None:
        self.kernels, self.inputs, self.bias = kernels, (query, keys, value), bias
        self.random, self.causal, self.scale = (key, p), causal, scale
        self.batch, self.heads, self.queries, _ = query.shape
        self.keys, self.dtype = keys.shape[2], get_compute_dtype(query.dtype)
        self.rows = min(self.queries, _QUERIES)
        if causal:
            self.rows = min(self.rows, _CAUSAL_QUERIES, max(self.queries // 4, _MIN_QUERIES))
        max_scores = _SCORES_PER_THREAD * torch.get_num_threads()
        fitting_heads = max(max_scores // (self.rows * self.keys), 1)
        if fitting_heads > self.heads:  # several samples are copied together, which takes cache too
            fitting_heads = max(fitting_heads // 3, self.heads)
        self.heads_per_tile = min(fitting_heads, self.batch * self.heads)

    def _iterate_head_blocks(self) -> Iterator[Heads]:
        """Yields whole samples, or some heads of one sample, so that their masks are adjacent."""
        samples, heads = (
            max(self.heads_per_tile // self.heads, 1),
            min(self.heads_per_tile, self.heads),
        )
        for sample, head in itertools.product(
            range(0, self.batch, samples), range(0, self.heads, heads)
        ):
            yield slice(sample, sample + samples), slice(head, head + heads)

    def _count_unpadded_keys(self, heads: Heads) -> int:
        """Excludes the trailing keys that the bias hides from all of these heads' queries."""
        is_small = self.heads_per_tile * self.queries * self.keys < _MIN_SCORES_TO_TRIM
        if self.bias is None or is_small or self.bias.shape[3] != self.keys:
            return self.keys
        bias = self._slice_broadcast(self.bias, (*heads, slice(None), slice(None)))
        if not bias[..., -1].isneginf().all():
            return self.keys
        visible_indices = (bias.amax(dim=(0, 1, 2)) != -math.inf).nonzero()
        return int(visible_indices[-1]) + 1 if len(visible_indices) else 1

    def _iterate_query_blocks(self, heads: Heads) -> Iterator[tuple[slice, slice]]:
        """Yields a block of queries and the keys that are visible to it."""
        key_count = self._count_unpadded_keys(heads)
        for start in range(0, self.queries, self.rows):
            end = min(start + self.rows, self.queries)
            yield slice(start, end), slice(0, min(end, key_count) if self.causal else key_count)

    def _get_shared_heads(self, tensor: Tensor, heads: slice) -> Tensor:
        """The head of keys or values that each of these query heads uses."""
        return torch.arange(self.heads, device="cpu")[heads] // (self.heads // tensor.shape[1])

    def _gather_heads(self, tensor: Tensor, heads: Heads) -> Tensor:
        """Returns [heads, length, width]. bmm takes any row stride, so one sample needs no copy."""
        if tensor.shape[1] == self.heads:
            block = tensor[heads]
        else:
            block = tensor[heads[0]].index_select(1, self._get_shared_heads(tensor, heads[1]))
        block = block.to(self.dtype, memory_format=torch.contiguous_format).flatten(0, 1)
        has_rows = block.stride(2) == 1 and block.stride(1) >= block.shape[2]
        return block if has_rows else block.contiguous()

    def _scatter_heads(self, out: Tensor, sums: Tensor, heads: Heads) -> None:
        """Stores the gradient of keys or values. Shared heads add up."""
        if out.shape[1] == self.heads:
            out[heads] = self._split_heads(sums, heads)
        else:
            shared = self._get_shared_heads(out, heads[1])
            out[heads[0]].index_add_(1, shared, self._split_heads(sums, heads))

    def _get_accumulator(self, out: Tensor) -> Tensor:
        is_ungrouped = out.numel() == 0 or out.shape[1] == self.heads
        return out if is_ungrouped else torch.zeros_like(out, dtype=self.dtype)

    def _allocate_tile(self) -> Tensor:
        return self.inputs[0].new_empty(
            self.heads_per_tile * self.rows * self.keys, dtype=self.dtype
        )

    def _multiply_rows(
        self, buffer: Tensor, left: Tensor, right: Tensor, scale: float = 1.0
    ) -> Tensor:
        shape = (*left.shape[:2], right.shape[1])
        return (
            buffer[: shape[0] * shape[1] * shape[2]]
            .view(shape)
            .baddbmm_(left, right.mT, beta=0, alpha=scale)
        )

    @staticmethod
    def _add_product(sums: Tensor | None, left: Tensor, right: Tensor, scale: float) -> Tensor:
        """Adds to the first rows of `sums`, or allocates it if it is None."""
        if sums is None:
            sums = left.new_empty(*left.shape[:2], right.shape[2])
            return sums.baddbmm_(left, right, beta=0, alpha=scale)
        if left.shape[1] == sums.shape[1]:
            return sums.baddbmm_(left, right, alpha=scale)
        # Into a slice, PyTorch would multiply one head at a time.
        sums[:, : left.shape[1]].add_(torch.bmm(left, right), alpha=scale)
        return sums

    def _split_heads(self, tile: Tensor, heads: Heads) -> Tensor:
        return tile.unflatten(0, (len(range(self.batch)[heads[0]]), -1))

    @staticmethod
    def _slice_broadcast(broadcast: Tensor, index: tuple[slice, ...]) -> Tensor:
        return broadcast[
            tuple(slice(None) if n == 1 else i for n, i in zip(broadcast.shape, index, strict=True))
        ]

    def _apply_softmax_dropout(
        self, scores: Tensor, grad: Tensor | None, index: tuple[slice, ...]
    ) -> None:
        samples, heads, rows, _ = index
        if self.bias is not None:
            self._split_heads(scores, (samples, heads)).add_(
                self._slice_broadcast(self.bias, index)
            )
        mask_position = (
            samples.start * self.heads + heads.start,
            rows.start,
            self.queries,
            self.keys,
        )
        self.kernels.softmax_dropout(
            scores, grad, *self.random, *mask_position, self.causal, stream.DROPOUT
        )

    def forward(self, out: Tensor) -> None:
        buffer = self._allocate_tile()
        for heads in self._iterate_head_blocks():
            query, keys, value = (self._gather_heads(tensor, heads) for tensor in self.inputs)
            for rows, columns in self._iterate_query_blocks(heads):
                weights = self._multiply_rows(buffer, query[:, rows], keys[:, columns], self.scale)
                self._apply_softmax_dropout(weights, None, (*heads, rows, columns))
                out[(*heads, rows)] = self._split_heads(
                    torch.bmm(weights, value[:, columns]), heads
                )

    def backward(self, out: Gradients, grad: Tensor) -> None:
        buffers = self._allocate_tile(), self._allocate_tile()
        grad_keys, grad_value = self._get_accumulator(out.keys), self._get_accumulator(out.value)
        out.bias.zero_()
        for heads in self._iterate_head_blocks():
            query, keys, value, grad_output = (
                self._gather_heads(t, heads) for t in (*self.inputs, grad)
            )
            key_sums = value_sums = None
            # The last queries see the most keys, so their products can start the sums.
            for rows, columns in reversed(list(self._iterate_query_blocks(heads))):
                index = (*heads, rows, columns)
                weights = self._multiply_rows(
                    buffers[0], query[:, rows], keys[:, columns], self.scale
                )
                grad_scores = self._multiply_rows(
                    buffers[1], grad_output[:, rows], value[:, columns]
                )
                self._apply_softmax_dropout(weights, grad_scores, index)
                if out.value.numel():
                    value_sums = self._add_product(
                        value_sums, weights.mT, grad_output[:, rows], 1.0
                    )
                if out.keys.numel():
                    key_sums = self._add_product(
                        key_sums, grad_scores.mT, query[:, rows], self.scale
                    )
                if out.query.numel():
                    query_sums = self._add_product(None, grad_scores, keys[:, columns], self.scale)
                    out.query[(*heads, rows)] = self._split_heads(query_sums, heads)
                if out.bias.numel():
                    grad_bias = self._slice_broadcast(out.bias, index)
                    grad_bias.add_(
                        self._split_heads(grad_scores, heads).sum_to_size(grad_bias.shape)
                    )
            for total, sums in (grad_keys, key_sums), (grad_value, value_sums):
                if sums is None:
                    continue
                hidden_count = self.keys - sums.shape[1]
                self._scatter_heads(
                    total, pad(sums, (0, 0, 0, hidden_count)) if hidden_count else sums, heads
                )
        for result, total in (out.keys, grad_keys), (out.value, grad_value):
            if total is not result:
                result.copy_(total)
