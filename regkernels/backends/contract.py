"""The signature of every kernel, grouped by the backends that implement it.

csrc/python/generate_bindings.py parses this file at build time, and generates the C++ declarations
and the pybind11 bindings from it. Its `CPP_TYPES` table lists the supported annotations.

Conventions:
- Outputs come first. regkernels/ops has validated every argument and allocated every output.
- `out` may be the same tensor as `x`. A gradient that is not needed is passed as an empty tensor.
- `order` lists the output's dimensions from outermost in memory to innermost.
- `offset` is the first position of the key's random stream that the kernel may use.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from .._utils.types import Activation, Key, Offset, Order, Rate, Strides

# Unlike a Rate, the tensor may be float32 or float64, with one element or one for each sample.
FloatOrTensor = float | Tensor

# The formatter would put each parameter on its own line.
# fmt: off


class CudaKernels(Protocol):
    """Kernels that every backend implements: CPU, CUDA and Triton."""

    def dropout(self, out: Tensor, x: Tensor, key: Key, p: Rate, order: Order,
                mask_strides: Strides, offset: Offset, rescale: bool) -> None:
        """out = x * mask, divided by 1 - p if `rescale` is set."""

    def sample_packed_mask(self, packed_mask: Tensor, scale: Tensor, key: Key, p: Rate, count: int,
                           offset: Offset, rescale: bool) -> None:
        """Writes the first `count` positions of the dropout mask in the layout of
        reference/packed_mask.py, and its scale as one float32 or float64."""

    def pack_block_mask(self, packed_mask: Tensor, keep_bits: Tensor, count: int) -> None:
        """Converts the `keep_bits` of sample_block_mask to the layout of
        reference/packed_mask.py."""

    def sample_block_mask(self, keep_bits: Tensor, drop_counts: Tensor, scratch: Tensor, key: Key,
                          p: FloatOrTensor, rate_multiplier: float, exact_rate: bool,
                          shape: Sequence[int], block_size: Sequence[int], channels_last: bool,
                          chunk_words: int, offset: Offset) -> None:
        """Writes the DropBlock mask for `shape` as int32 words, in contiguous or channels-last
        order. The seed rate is p * rate_multiplier or, with `exact_rate`, the rate that drops a
        fraction p of the elements.

        A GPU runs one thread block for each row of `scratch` (at most 128). The row stores
        `chunk_words` words, after a halo of the earlier words whose seeds can reach them.
        `drop_counts` is int64[128] and sums to the number of dropped elements. Each thread block
        writes its own entry, so the tensor needs no initialization."""

    def apply_block_mask(self, out: Tensor, x: Tensor, keep_bits: Tensor,
                         drop_counts: Tensor | None, count: int, order: Order,
                         mask_strides: Strides) -> None:
        """out = x * mask, times count / (count - drop_counts.sum()) if `drop_counts` is given."""

    def dropconnect(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, key: Key,
                    p: Rate, offset: Offset, bias_offset: Offset) -> None:
        """A linear layer with a weight mask for each sample. All matrices are contiguous."""

    def dropconnect_backward(self, grad_x: Tensor, grad_weight: Tensor, grad_output: Tensor,
                             x: Tensor, weight: Tensor, key: Key, p: Rate,
                             offset: Offset) -> None: ...

    def cutout(self, out: Tensor, x: Tensor, key: Key, hole_size: Sequence[int], hole_count: int,
               prob: float, fill: float, order: Order, offset: Offset) -> None:
        """Samples `hole_count` boxes for each sample, and sets their elements to `fill`."""

    def sample_mixup(self, perm: Tensor, lam: Tensor, key: Key, fixed_perm: Tensor | None,
                     fixed_lam: FloatOrTensor | None, alpha: float, per_sample: bool,
                     compute_ranks: bool, offset: Offset) -> None:
        """Validates and copies `fixed_perm` and `fixed_lam`, and samples whichever is None.
        Without `compute_ranks`, `perm` receives sort keys for the caller to rank, and the caller
        validates `fixed_perm`."""

    def blend(self, out: Tensor, x: Tensor, partner: Tensor, lam: Tensor, transposed: bool,
              order: Order) -> None:
        """out[i] = lam[i] * x[i] + (1 - lam[i]) * x[partner[i]]. With `transposed` (the backward
        pass), the second weight is 1 - lam[partner[i]]."""


class MultiTensorKernels(CudaKernels, Protocol):
    """Adds the kernels that only the CUDA backend implements, because Triton cannot index a table
    of addresses in its arguments. The lists are not empty, and their tensors are dense in any
    memory order, are on one device, and may differ in dtype."""

    def add_penalty_gradients(self, grads: Sequence[Tensor], weights: Sequence[Tensor], l1: float,
                              l2: float, scale: FloatOrTensor) -> None:
        """grad += scale * (l1 * sign(weight) + l2 * weight), for pairs with equal layouts."""

    def add_gradient_noise(self, grads: Sequence[Tensor], key: Key, std: Rate,
                           offsets: Sequence[int]) -> None:
        """grad += std * z, with the normals of `gaussian` at each gradient's offset."""


class Kernels(CudaKernels, Protocol):
    """Adds the kernels that the CPU and Triton backends implement."""

    def apply_fused_dropout(self, out: Tensor, x: Tensor, bias: Tensor | None,
                            factor: Tensor | None, residual: Tensor | None, activation: Activation,
                            derivative: bool, key: Key, p: Rate, order: Order,
                            mask_strides: Strides, offset: Offset, rescale: bool) -> None:
        """out = residual + mask * factor * f(x + bias), where f is the activation or its
        `derivative`. `bias` spans the last dimension. `factor` and `residual` have the dtype of
        `out`. So does `x`, except that without an activation one of `x` and `out` may be float32
        and the other a 16-bit type."""

    def apply_fused_block_mask(self, out: Tensor, x: Tensor, bias: Tensor | None,
                               factor: Tensor | None, residual: Tensor | None,
                               activation: Activation, derivative: bool, keep_bits: Tensor,
                               drop_counts: Tensor | None, count: int, order: Order,
                               mask_strides: Strides) -> None:
        """The same as apply_fused_dropout, with the mask arguments of apply_block_mask."""

    def dropblock_add_relu(self, out: Tensor, residual_out: Tensor | None, x: Tensor, other: Tensor,
                           keep_bits: Tensor, drop_counts: Tensor, residual_keep_bits: Tensor,
                           residual_drop_counts: Tensor, count: int, order: Order,
                           mask_strides: Strides) -> None:
        """out = relu(mask * x + residual_mask * other), with masks as in apply_block_mask. With
        `residual_out` (the backward pass), `x` is the gradient and `other` the forward result, and
        the outputs are the two inputs' gradients. Outputs are dense in `order`."""

    def sample_selection(self, indices: Tensor, rows: Tensor, weights: Tensor, permutation: Tensor,
                         key: Key, p: Rate, rescale: bool, offset: Offset) -> None:
        """Selects permutation[:len(indices)], as specified in reference/skipping.py."""

    def gather_samples(self, out: Tensor, x: Tensor, indices: Tensor, weights: Tensor | None,
                       order: Order) -> None:
        """out[i] = x[indices[i]] * weights[i]. `out` is dense in `order`, which starts with the
        batch dimension. It may have a 16-bit type if `x` is float32."""

    def add_samples(self, out: Tensor, residual: Tensor | None, update: Tensor,
                    scale: Tensor | None, rows: Tensor, weights: Tensor | None,
                    order: Order) -> None:
        """out[n] = residual[n], plus update[i] * scale * weights[i] unless i = rows[n] is -1.
        `scale` spans the innermost dimension of `order`. It and `weights` are in the compute dtype.
        `update` may have a 16-bit type if `out` is float32."""

    def add_samples_backward(self, grad_update: Tensor, partials: Tensor, grad_output: Tensor,
                             update: Tensor, scale: Tensor, indices: Tensor,
                             weights: Tensor) -> None:
        """The backward pass of add_samples with a `scale`, for dense tensors in one memory order.
        `partials` [chunks, len(scale)] receives the gradient of `scale` from each chunk of rows."""

    def dropout_linear(self, out: Tensor, partials: Tensor, x: Tensor, weight: Tensor,
                       bias: Tensor | None, key: Key, p: Rate, offset: Offset) -> None:
        """out = dropout(x) @ weight.T + bias, for at most 64 output features and no empty operand.
        `x` is a matrix with any row stride, and its mask is row-major. It is rounded to the dtype
        of `weight`; one of the two may be float32 and the other a 16-bit type. `partials` is a
        GPU's split-K workspace of shape [chunks, out.numel()], in the compute dtype."""

    def dropout_linear_backward(self, grad_x: Tensor, grad_weight: Tensor, partials: Tensor,
                                grad_output: Tensor, x: Tensor, weight: Tensor, key: Key, p: Rate,
                                offset: Offset) -> None:
        """`partials` is a workspace of shape [chunks, grad_weight.numel()], in the compute dtype,
        for the partial sum of each chunk of rows."""

    def add_norm(self, normed: Tensor, summed: Tensor, stats: Tensor, x: Tensor, residual: Tensor,
                 weight: Tensor, bias: Tensor | None, key: Key | None, p: Rate, eps: float,
                 centered: bool, order: Order, offset: Offset) -> None:
        """summed = residual + dropout(x), and `normed` is its norm over the last dimension, which
        is innermost in `order`. `stats` is [rows, 2]: the mean (0 unless `centered`) and the
        reciprocal standard deviation. If `key` is None, nothing is dropped. `normed` has the dtype
        of `x` or of `summed`. Both outputs have contiguous rows, which can be in any order."""

    def add_norm_backward(self, grad_x: Tensor, grad_residual: Tensor, partials: Tensor,
                          grad_normed: Tensor, grad_summed: Tensor | None, summed: Tensor,
                          stats: Tensor, weight: Tensor, key: Key | None, p: Rate, centered: bool,
                          order: Order, offset: Offset) -> None:
        """`partials` is [chunks, 2, width]: the weight and bias gradients of each chunk of rows."""

    def sample_batch(self, perm: Tensor, lam: Tensor, weights: Tensor, mix_boxes: Tensor,
                     holes: Tensor, spatial_params: Tensor, key: Key, fixed_perm: Tensor | None,
                     fixed_lam: FloatOrTensor | None, extents: Sequence[int],
                     mixing_config: Sequence[float], per_sample: bool,
                     erasing_config: Sequence[float], hole_size: Sequence[int],
                     spatial_config: Sequence[float], compute_ranks: bool,
                     offsets: Sequence[int]) -> None:
        """Samples all parameters of a batch augmentation, as specified in
        reference/sample_batch.py. The outputs of a disabled stage are empty. `offsets` are those
        of Mixup, CutMix, Cutout, erasing and the spatial transforms. See sample_mixup for
        `fixed_perm`, `fixed_lam` and `compute_ranks`."""

    def sample_erase_regions(self, boxes: Tensor, key: Key, extents: Sequence[int],
                             erasing_config: Sequence[float], offset: Offset) -> None:
        """Samples one erasing box for each sample, with the same result as sample_batch."""

    def sample_spec_augment_boxes(self, boxes: Tensor, key: Key, lengths: Tensor | None, bins: int,
                                  frames: int, time_masks: int, time_width: int,
                                  time_billionths: int, freq_width: int, offset: Offset) -> None:
        """Samples SpecAugment's boxes, as specified in reference/spec_augment.py. The first
        `time_masks` boxes of each sample mask time. `lengths` is contiguous int64."""

    def mix_dense_targets(self, out: Tensor, target: Tensor, perm: Tensor, lam: Tensor,
                          smoothing: float, ignore_index: int) -> None:
        """Validates contiguous int64 labels, and mixes them into float32 [N, classes]."""

    def paste_boxes(self, out: Tensor, x: Tensor, source: Tensor, partner: Tensor, boxes: Tensor,
                    order: Order) -> None:
        """Copies `x`, with source[partner[n]] in the box of sample n. In place, `source` is `x`."""

    def erase_boxes(self, out: Tensor, x: Tensor, boxes: Tensor, fills: Sequence[float],
                    key: Key | None, order: Order, offset: Offset) -> None:
        """Fills boxes with a value for each channel, or with standard normals if `key` is given."""

    def augment(self, out: Tensor, x: Tensor, perm: Tensor, weights: Tensor, mix_boxes: Tensor,
                holes: Tensor, spatial_params: Tensor, key: Key | None, scales: Sequence[float],
                shifts: Sequence[float], fills: Sequence[float], channels_last: bool,
                offset: Offset) -> None:
        """Crops, flips, rotates, normalizes (x * scales + shifts), erases and mixes a batch
        [N, C, H, W]. `out` is contiguous or channels-last. An empty parameter disables its stage.
        If N exceeds len(perm), each sample is N / len(perm) consecutive frames."""

    def sample_pipeline_params(self, instructions: Tensor, passes: Tensor, fields: Tensor,
                               statistics: Tensor, options: Tensor, slots: Tensor, key: Key,
                               elastic_slot: int, offset: Offset, perm: Tensor, lam: Tensor,
                               weights: Tensor, mix_boxes: Tensor, holes: Tensor, moves: Tensor,
                               extents: Sequence[int], mixing: Sequence[float], per_sample: bool,
                               erasing: Sequence[float], sides: Sequence[int],
                               offsets: Sequence[int]) -> None:
        """Samples the parameters of an input pipeline, as specified in
        reference/transform_params.py. `elastic_slot` is 0 if there is no elastic stage, and
        `offset` is that of the elastic noise. A GPU also zeroes `statistics`. Unless `perm` is
        empty, the same launch performs sample_batch without spatial transforms."""

    def render(self, out: Tensor, x: Tensor, layout_table: Tensor | None, channels: int,
               instructions: Tensor, passes: Tensor, fields: Tensor, scratch: Tensor,
               statistics: Tensor, rounds_to_uint8: bool, scales: Sequence[float],
               shifts: Sequence[float]) -> None:
        """Applies the sampled pipeline to a batch [N, T, C, H, W] or, with `layout_table`, to a
        list of images. `out` receives the leading channels, rounded if `rounds_to_uint8` is set,
        and then times `scales` plus `shifts` unless those are empty. Only a GPU supports a
        non-contiguous `out`, and uses `scratch` and `statistics` between passes."""

    def render_mask(self, out: Tensor, mask: Tensor, layout_table: Tensor | None,
                    instructions: Tensor, passes: Tensor, fields: Tensor, perm: Tensor,
                    mix_boxes: Tensor, holes: Tensor, fill: int, element_bytes: int) -> None:
        """Applies the pipeline's geometry to single-frame integer masks, then writes `fill` in
        `holes`, then pastes the CutMix box."""

    def cross_entropy(self, losses: Tensor, stats: Tensor, partials: Tensor, logits: Tensor,
                      target: Tensor, perm: Tensor | None, lam: Rate, lams: Tensor | None,
                      weight: Tensor | None, smoothing: float, ignore_index: int,
                      mean: bool) -> None:
        """`logits` is [N, C, d1...]. `target` is contiguous int64 [N, d1...], or probabilities with
        the shape of `logits`. `lams`, float32 [N], overrides `lam`. `losses` is [N, d1...], or a
        scalar for the sum or `mean`. `stats` is saved for backward, and `partials` is a GPU's
        workspace. The kernel validates the indices in `target` and `perm`."""

    def cross_entropy_backward(self, out: Tensor, grad_output: Tensor, stats: Tensor,
                               logits: Tensor, target: Tensor, perm: Tensor | None, lam: Rate,
                               lams: Tensor | None, weight: Tensor | None, smoothing: float,
                               ignore_index: int) -> None: ...

    def alpha_dropout(self, out: Tensor, x: Tensor, shifted: bool, key: Key, p: Rate, order: Order,
                      mask_strides: Strides, offset: Offset) -> None:
        """Without `shifted` (the backward pass), computes only the term that is linear in `x`."""

    def gaussian(self, out: Tensor, x: Tensor, key: Key, std: Rate, multiply: bool, order: Order,
                 offset: Offset) -> None:
        """x * (1 + std * z) if `multiply` is set, else x + std * z, for standard normals z."""

    def gaussian_sample(self, out: Tensor, x: Tensor, variance: Tensor, derivative: bool, key: Key,
                        order: Order, offset: Offset) -> None:
        """x + z * sqrt(variance), or `x` times its `derivative` with respect to `variance`."""

    def concrete_dropout(self, out: Tensor, partials: Tensor | None, x: Tensor,
                         grad_output: Tensor | None, logits: Tensor, key: Key, temperature: float,
                         order: Order, offset: Offset) -> None:
        """`logits` repeats along `x`. It is in the compute dtype, and its length is a multiple of
        8. With `grad_output`, `out` is the gradient of `x`, and `partials` [chunks, len(logits)]
        receives the gradient of `logits` from each chunk of repeats."""

    def rate_dropout(self, out: Tensor, x: Tensor, rates: Tensor, key: Key, order: Order,
                     offset: Offset) -> None:
        """Dropout with a float32 rate in [0, 1] for each element of `x`."""

    def pool(self, out: Tensor, indices: Tensor, x: Tensor, key: Key | None, samples: Tensor | None,
             window: Sequence[int], strides: Sequence[int], offset: Offset) -> None:
        """Pools [N, C, D, H, W]: stochastic pooling if `strides` is given, else fractional max
        pooling with windows from `samples` [N * C, 3] or from `key`. `indices` is contiguous, and
        receives each output's index in its window, or the window size if none was selected."""

    def unpool(self, out: Tensor, grad_output: Tensor, indices: Tensor, key: Key | None,
               samples: Tensor | None, window: Sequence[int], strides: Sequence[int],
               offset: Offset) -> None:
        """The backward pass of pooling."""


class CpuKernels(Kernels, Protocol):
    """Adds the kernels that only the CPU backend implements."""

    def softmax_dropout(self, scores: Tensor, grad_output: Tensor | None, key: Key, p: Rate,
                        first_head: int, first_query: int, query_length: int, key_length: int,
                        causal: bool, offset: Offset) -> None:
        """Overwrites a tile of attention scores [heads, queries, keys] with
        dropout(softmax(scores)), and `grad_output` with the gradient of the scores. The tile starts
        at `first_head` and `first_query` of a mask [any, query_length, key_length]."""

    def copy_valid_indices(self, out: Tensor, indices: Tensor, bound: int, ignore_index: int | None,
                           distinct: bool, message: str) -> None:
        """Copies int64 indices. Raises ValueError with `message` for the first that is outside
        [0, bound) and is not `ignore_index` or, if `distinct` is set, that is repeated."""

    def add_weight_sums(self, sums: Tensor, weight: Tensor, order: Order) -> None:
        """Adds sum(|weight|) and sum(weight ** 2) to the float64 [2] tensor `sums`."""

    def compute_penalty_gradient(self, out: Tensor, weight: Tensor, l1: float, l2: float,
                                 accumulate: bool, order: Order) -> None:
        """Writes l1 * sign(weight) + l2 * weight to `out`, or adds it if `accumulate` is set."""


class TritonKernels(Kernels, Protocol):
    """Adds the kernels that only the Triton backend implements. No C++ is generated for these."""

    def prepare_attention(self, factors: Tensor | None, ranges: Tensor | None, mask: Tensor | None,
                          key: Key, row_count: int, column_count: int, offset: Offset) -> None:
        """Writes the factor mask's `factors` and the `ranges` of a boolean `mask`, as
        reference/attention.py specifies them."""

    def sample_attention_bits(self, bits: Tensor, key: Key, p: Rate, column_count: int,
                              offset: Offset) -> None:
        """Writes dropout's mask on the weights as int32 [batch, heads, words, rows]: a word has 32
        columns, lowest bit first."""

    def attention_forward(self, out: Tensor, statistics: Tensor, query: Tensor, key: Tensor,
                          value: Tensor, bias: Tensor | None, mask: Tensor | None,
                          ranges: Tensor | None, factors: Tensor | None, bits: Tensor | None,
                          p: Rate, diagonal: int | None, scale: float, tile: Sequence[int]) -> None:
        """Attention with the dropout mask of `factors` or `bits`. It takes at most one of `bias`,
        `mask` and `diagonal`, with which row i sees columns up to i + diagonal. `scale` is
        positive, and only `mask` may have a last stride other than 1."""

    def attention_backward(self, grad_query: Tensor, grad_key: Tensor, grad_value: Tensor,
                           grad_bias: Tensor | None, row_terms: Tensor, grad_output: Tensor,
                           out: Tensor, statistics: Tensor, query: Tensor, key: Tensor,
                           value: Tensor, bias: Tensor | None, mask: Tensor | None,
                           ranges: Tensor | None, factors: Tensor | None, bits: Tensor | None,
                           p: Rate, diagonal: int | None, scale: float, query_tile: Sequence[int],
                           key_value_tile: Sequence[int]) -> None:
        """The backward pass of attention_forward. `row_terms` is scratch, float32
        [batch, heads, 4, padded rows]."""
