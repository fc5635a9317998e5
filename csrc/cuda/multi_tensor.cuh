// Updates a list of dense tensors in place, in one launch for each dtype and kMaxSegments tensors.
//
// The tensors' addresses are kernel arguments, so there is no copy to the device, and a CUDA graph
// can capture the launch. Each thread block finds its tensor by binary search, and each thread
// processes kPacksPerThread packs of at least 16 bytes that are one block width apart.
#pragma once

#include "cuda/pack.cuh"
#include "cuda_kernels.h"

namespace rk {

constexpr int kListThreads = 128, kPacksPerThread = 4;
constexpr int kMaxSegments = 167;  // kernel arguments are limited to 4 KB
constexpr int64_t kMaxSegmentSize = 1 << 30;

// One Philox call gives four normals.
template <class T>
constexpr int kListPackSize = maximum(4, kVectorSize<T>);

template <class T>
constexpr int kListBlockSize = kListThreads * kPacksPerThread * kListPackSize<T>;

// A tensor, or a part of a large one. An Operand is the update's other input for this segment.
template <class T, class Operand>
struct Segment {
  T* data;
  Operand operand;
  int32_t size;
  uint32_t first_block;
};

template <class T, class Update>
struct UpdateListArgs {
  Update update;
  int segment_count;
  Segment<T, typename Update::Operand> segments[kMaxSegments];
};

// Accesses a thread block's elements: with vectors if the block is full and aligned.
template <class T, bool kVectorized>
struct BlockAccess {
  static constexpr int kSize = kListPackSize<T>;
  int segment_size;

  RK_DEVICE Pack<T, kSize> load(const T* data, int index) const {
    if constexpr (kVectorized)
      return load_aligned<kSize>(data + index);
    else
      return load_unaligned<kSize>(data + index, segment_size - index);
  }

  RK_DEVICE void store(T* data, int index, const Pack<T, kSize>& pack) const {
    if constexpr (kVectorized)
      store_aligned(data + index, pack);
    else
      store_unaligned(data + index, pack, segment_size - index);
  }
};

// An Update has is_aligned(operand), fetch(operand, access, index), which returns a pack's other
// input, and resolve(), which returns a function (values, input) that modifies a ComputePack.
template <int kPackCount, class T, class Update, class Access>
RK_DEVICE void update_packs(const Update& update, T* data, typename Update::Operand operand,
                            Access access, int first) {
  constexpr int kStep = kListThreads * kListPackSize<T>;
  Pack<T, kListPackSize<T>> packs[kPackCount];
  decltype(update.fetch(operand, access, 0)) inputs[kPackCount];
  RK_UNROLL
  for (int i = 0; i < kPackCount; ++i) {
    packs[i] = access.load(data, first + i * kStep);
    inputs[i] = update.fetch(operand, access, first + i * kStep);
  }
  const auto apply = update.resolve();
  RK_UNROLL
  for (int i = 0; i < kPackCount; ++i) {
    auto values = widen(packs[i]);
    apply(values, inputs[i]);
    access.store(data, first + i * kStep, narrow(values));
  }
}

template <class T, class Update>
__global__ void __launch_bounds__(kListThreads)
    update_list_kernel(const __grid_constant__ UpdateListArgs<T, Update> args) {
  int index = 0;
  RK_UNROLL
  for (int step = 128; step > 0; step /= 2) {
    const int next = minimum(index + step, args.segment_count - 1);
    if (args.segments[next].first_block <= blockIdx.x) index = next;
  }
  const auto segment = args.segments[index];
  const int block_first = (blockIdx.x - segment.first_block) * kListBlockSize<T>;
  const int block_end = minimum(block_first + kListBlockSize<T>, segment.size);
  const int first = block_first + threadIdx.x * kListPackSize<T>;
  if (block_end - block_first == kListBlockSize<T> && is_pack_aligned(segment.data) &&
      Update::is_aligned(segment.operand)) {
    return update_packs<kPacksPerThread>(args.update, segment.data, segment.operand,
                                         BlockAccess<T, true>{segment.size}, first);
  }
  RK_NO_UNROLL
  for (int start = first; start < block_end; start += kListThreads * kListPackSize<T>) {
    update_packs<1>(args.update, segment.data, segment.operand, BlockAccess<T, false>{segment.size},
                    start);
  }
}

// Applies `update` to the tensors of `dtype`. get_operand(tensor index, first element) returns a
// segment's Operand.
template <class T, class Update, class GetOperand>
void update_tensors(Context context, const std::vector<Tensor>& tensors, DType dtype,
                    const Update& update, GetOperand get_operand) {
  UpdateListArgs<T, Update> args = {update, 0, {}};
  static_assert(sizeof args <= 4096);
  uint32_t block_count = 0;
  const auto flush = [&] {
    launch_kernel(context, update_list_kernel<T, Update>, block_count, kListThreads, args);
    args.segment_count = block_count = 0;
  };
  for (size_t index = 0; index < tensors.size(); ++index) {
    const int64_t count = tensors[index].dtype == dtype ? tensors[index].numel() : 0;
    for (int64_t first = 0; first < count; first += kMaxSegmentSize) {
      const int32_t size = minimum(count - first, kMaxSegmentSize);
      args.segments[args.segment_count++] = {tensors[index].as<T>() + first,
                                             get_operand(index, first), size, block_count};
      block_count += ceil_div(size, kListBlockSize<T>);
      if (args.segment_count == kMaxSegments) flush();
    }
  }
  flush();
}

// Calls body(element, dtype) for each floating-point dtype.
template <class Body>
void for_each_float_dtype(Body body) {
  for (const DType dtype : {DType::kHalf, DType::kBFloat16, DType::kFloat, DType::kDouble}) {
    dispatch_float(dtype, [&](auto element) { body(element, dtype); });
  }
}

}  // namespace rk
