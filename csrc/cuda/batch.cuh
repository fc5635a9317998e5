// The launch geometry of kernels that process each sample of a batch independently. A block covers
// a chunk of one sample's packs, or several whole samples if they are small. Consecutive blocks
// cover the same chunk of consecutive samples, so a second read of a sample hits in L2.
#pragma once

#include "cuda/pack.cuh"

namespace rk {

constexpr int kBatchThreads = 256;

template <class T, class Layout>
struct BatchOperand {
  T* data;
  int64_t stride;
  Layout layout;

  explicit BatchOperand(const BatchView<T>& view)
      : data(view.data), stride(view.stride), layout(view.offset_calc) {}

  RK_DEVICE Pack<T> read(int64_t sample, int64_t first, int count) const {
    return load<T>(data + sample * stride, layout, first, count);
  }
  RK_DEVICE void write(int64_t sample, int64_t first, int count, const Pack<T>& pack) const {
    store(data + sample * stride, layout, first, count, pack);
  }
};

struct BatchGrid {
  int64_t sample_count, width;
  int threads_per_sample = 1;
  int packs_per_thread;
  FastDivisor sample_blocks;

  BatchGrid(const Tensor& batch, int packs_per_thread)
      : sample_count(batch.sizes[0]),
        width(batch.numel() / sample_count),
        packs_per_thread(packs_per_thread) {
    while (threads_per_sample < kBatchThreads &&
           int64_t(threads_per_sample) * packs_per_thread * kPackSize < width)
      threads_per_sample *= 2;
    sample_blocks = FastDivisor(ceil_div(sample_count, kBatchThreads / threads_per_sample));
  }

  dim3 get_block_dim() const {
    return dim3(threads_per_sample, kBatchThreads / threads_per_sample);
  }
  int64_t get_block_count() const {
    return sample_blocks.value() *
           ceil_div(width, threads_per_sample * packs_per_thread * kPackSize);
  }

  // Both indices may be out of bounds, so the caller must check them.
  RK_DEVICE int64_t get_sample_index() const {
    return sample_blocks.remainder(blockIdx.x) * blockDim.y + threadIdx.y;
  }
  RK_DEVICE int64_t get_first_element(int pack = 0) const {
    const int64_t chunk = sample_blocks.quotient(blockIdx.x);
    return (chunk * (packs_per_thread * threads_per_sample) +
            (pack * threads_per_sample + threadIdx.x)) *
           kPackSize;
  }
};

template <class T, class Layout>
constexpr int kBatchPacks = std::is_same_v<Layout, Dense> ? minimum(2, kDensePacks<T>) : 1;

// Calls body(out, x) with BatchOperands of the tensor's element type, using the Dense layout if
// possible.
template <class Body>
void dispatch_batch(const Tensor& out, const Tensor& x, const IntArray& order, Body body) {
  if (x.numel() == 0) return;
  dispatch_float_or_byte(x.dtype, [&](auto element) {
    using T = decltype(element);
    const BatchView<T> dst(out, order), src(x, order);
    const auto is_dense = [&](const BatchView<T>& batch) {
      return Dense::is_applicable(batch.data, batch.offset_calc, x.numel() / x.sizes[0]) &&
             batch.stride % kPackSize == 0;
    };
    if (is_dense(dst) && is_dense(src)) {
      body(BatchOperand<T, Dense>(dst), BatchOperand<T, Dense>(src));
    } else {
      body(BatchOperand<T, OffsetCalculator>(dst), BatchOperand<T, OffsetCalculator>(src));
    }
  });
}

}  // namespace rk
