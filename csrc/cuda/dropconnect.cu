// DropConnect with a mask for each sample, generated inside the matrix product. The kernels are
// bound by Philox and not by memory: each step is one Philox call and eight multiply-adds. Partial
// sums are reduced in shared memory in a fixed order, so results are deterministic.
//
// Forward: kThreadsPerOutput threads split the inputs of one output, for kSamplesPerBlock samples.
// Backward: a thread computes eight columns of one gradient row, and kSlices threads split the sum.
#include "cuda/random_mask.cuh"

namespace rk {
namespace {

constexpr int kThreadsPerOutput = 8, kOutputsPerBlock = 32, kSamplesPerBlock = 4;
constexpr int kColumnPacks = 32, kSlices = 8;

// With kAligned, every row is a whole number of aligned packs.
template <bool kAligned, class T>
RK_DEVICE ComputePack<T> load_row_pack(const T* src, int64_t column, int64_t in_features) {
  if constexpr (kAligned)
    return widen(load_aligned(src));
  else
    return widen(load_unaligned(src, get_pack_length(column, in_features)));
}

template <class T>
bool has_aligned_rows(const Tensor& matrix) {
  return matrix.sizes[1] % kPackSize == 0 && is_pack_aligned(matrix.as<T>());
}

template <class T>
struct DropConnectArgs {
  T* out;
  const T *x, *weight, *bias;
  int64_t batch_size, out_features, in_features;
  FastDivisor output_blocks;
  RandomMaskSource source, bias_source;
};

// float64 would spill with the register limit of two blocks per multiprocessor.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kThreadsPerOutput* kOutputsPerBlock, sizeof(T) == 8 ? 1 : 2)
    dropconnect_kernel(const DropConnectArgs<T> args) {
  using C = Compute<T>;
  __shared__ C partial[kSamplesPerBlock][kOutputsPerBlock]
                      [kThreadsPerOutput + 1];  // padding avoids bank conflicts
  const int64_t first_sample = args.output_blocks.quotient(blockIdx.x) * kSamplesPerBlock;
  const int64_t first_output = args.output_blocks.remainder(blockIdx.x) * kOutputsPerBlock;
  const int64_t row_groups = ceil_div(args.in_features, kGroupSize);
  const auto mask = args.source.template resolve<C>();

  // Out-of-bounds threads recompute the last row, and their sums are not stored.
  const int64_t row = minimum(first_output + threadIdx.y, args.out_features - 1);
  C sums[kSamplesPerBlock] = {};
  for (int64_t group = threadIdx.x; group < row_groups; group += kThreadsPerOutput) {
    const int64_t column = group * kPackSize;
    const auto weights = load_row_pack<kAligned>(args.weight + row * args.in_features + column,
                                                 column, args.in_features);
    RK_UNROLL
    for (int i = 0; i < kSamplesPerBlock; ++i) {
      const int64_t sample = minimum(first_sample + i, args.batch_size - 1);
      const auto x_pack = load_row_pack<kAligned>(args.x + sample * args.in_features + column,
                                                  column, args.in_features);
      const auto random_group =
          mask.get_group((sample * args.out_features + row) * row_groups + group);
      RK_UNROLL
      for (int j = 0; j < kPackSize; ++j) {
        sums[i] += (random_group.is_kept(j) ? weights.values[j] : weights.values[j] * 0) *
                   x_pack.values[j];
      }
    }
  }
  RK_UNROLL
  for (int i = 0; i < kSamplesPerBlock; ++i) partial[i][threadIdx.y][threadIdx.x] = sums[i];
  __syncthreads();

  const int thread = threadIdx.y * kThreadsPerOutput + threadIdx.x;
  const int i = thread / kOutputsPerBlock, j = thread % kOutputsPerBlock;
  if (i >= kSamplesPerBlock || first_sample + i >= args.batch_size ||
      first_output + j >= args.out_features) {
    return;
  }
  C sum = 0;
  RK_UNROLL
  for (int lane = 0; lane < kThreadsPerOutput; ++lane) sum += partial[i][j][lane];
  const uint64_t index = (first_sample + i) * args.out_features + first_output + j;
  if (args.bias) {
    const uint32_t shifted_bits =
        args.bias_source.template resolve<C>().get_bits(index / kGroupSize) >> index % kGroupSize;
    sum += widen(args.bias[first_output + j]) * C(shifted_bits & 1);
  }
  args.out[index] = narrow<T>(sum * mask.scale);
}

// out[r] = scale * sum over t of mask[r, t] * grad_output[r, t] * other[t]. This is the input
// gradient if r indexes samples, and the weight gradient if r indexes output features.
template <class T>
struct DropConnectBackwardArgs {
  T* out;
  const T *grad_output, *other;
  int64_t term_count, in_features;
  int64_t row_stride, term_stride;  // of grad_output, and of the mask in rows
  FastDivisor column_blocks;
  RandomMaskSource source;
};

template <class T, bool kAligned>
__global__ void __launch_bounds__(kColumnPacks* kSlices, sizeof(T) == 8 ? 1 : 2)
    dropconnect_backward_kernel(const DropConnectBackwardArgs<T> args) {
  using C = Compute<T>;
  __shared__ C partial[kSlices][kPackSize][kColumnPacks + 4];  // padding avoids bank conflicts
  const int64_t row = args.column_blocks.quotient(blockIdx.x);
  const int64_t first_group = args.column_blocks.remainder(blockIdx.x) * kColumnPacks;
  const int64_t row_groups = ceil_div(args.in_features, kGroupSize);
  const int64_t group = first_group + threadIdx.x;
  const auto mask = args.source.template resolve<C>();

  C sums[kPackSize] = {};
  const int64_t term_count = group < row_groups ? args.term_count : 0;
#ifdef __CUDA_ARCH__
#pragma unroll 2
#endif
  for (int64_t term = threadIdx.y; term < term_count; term += kSlices) {
    const int64_t index = row * args.row_stride + term * args.term_stride;
    const C grad_value = widen(args.grad_output[index]);
    const auto others =
        load_row_pack<kAligned>(args.other + term * args.in_features + group * kPackSize,
                                group * kPackSize, args.in_features);
    const auto random_group = mask.get_group(index * row_groups + group);
    RK_UNROLL
    for (int j = 0; j < kPackSize; ++j) {
      sums[j] += (random_group.is_kept(j) ? grad_value : grad_value * 0) * others.values[j];
    }
  }
  RK_UNROLL
  for (int j = 0; j < kPackSize; ++j) partial[threadIdx.y][j][threadIdx.x] = sums[j];
  __syncthreads();

  static_assert(kSlices == kPackSize, "one thread for each column of the block");
  const int thread = threadIdx.y * kColumnPacks + threadIdx.x;
  const int64_t column = first_group * kPackSize + thread;
  if (column >= args.in_features) return;
  C sum = 0;
  RK_UNROLL
  for (int slice = 0; slice < kSlices; ++slice) {
    sum += partial[slice][thread % kPackSize][thread / kPackSize];
  }
  args.out[row * args.in_features + column] = narrow<T>(sum * mask.scale);
}

}  // namespace

void dropconnect(Context context, Tensor out, Tensor x, Tensor weight, OptionalTensor bias, Key key,
                 Probability p, int64_t offset, int64_t bias_offset) {
  if (out.numel() == 0) return;
  const int64_t batch_size = x.sizes[0], out_features = weight.sizes[0];
  const int64_t output_blocks = ceil_div(out_features, kOutputsPerBlock);
  dispatch_float(x.dtype, [&](auto element) {
    using T = decltype(element);
    const bool is_aligned = has_aligned_rows<T>(x) && has_aligned_rows<T>(weight);
    launch_kernel(context, is_aligned ? dropconnect_kernel<T, true> : dropconnect_kernel<T, false>,
                  ceil_div(batch_size, kSamplesPerBlock) * output_blocks,
                  dim3(kThreadsPerOutput, kOutputsPerBlock),
                  {out.as<T>(), x.as<T>(), weight.as<T>(), get_data_or_null<T>(bias), batch_size,
                   out_features, x.sizes[1], FastDivisor(output_blocks),
                   RandomMaskSource(key, p, offset), RandomMaskSource(key, p, bias_offset)});
  });
}

void dropconnect_backward(Context context, Tensor grad_x, Tensor grad_weight, Tensor grad_output,
                          Tensor x, Tensor weight, Key key, Probability p, int64_t offset) {
  const int64_t out_features = weight.sizes[0], in_features = weight.sizes[1];
  const int64_t column_blocks = ceil_div(in_features, kColumnPacks * kPackSize);
  const auto launch_gradient = [&](const Tensor& out, const Tensor& other, int64_t row_stride,
                                   int64_t term_stride) {
    if (out.numel() == 0) return;
    dispatch_float(x.dtype, [&](auto element) {
      using T = decltype(element);
      launch_kernel(
          context,
          has_aligned_rows<T>(other) ? dropconnect_backward_kernel<T, true>
                                     : dropconnect_backward_kernel<T, false>,
          out.sizes[0] * column_blocks, dim3(kColumnPacks, kSlices),
          {out.as<T>(), grad_output.as<T>(), other.as<T>(), other.sizes[0], in_features, row_stride,
           term_stride, FastDivisor(column_blocks), RandomMaskSource(key, p, offset)});
    });
  };
  launch_gradient(grad_x, weight, out_features, 1);
  launch_gradient(grad_weight, x, 1, out_features);
}

}  // namespace rk
