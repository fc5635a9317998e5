// Overlaps memory accesses with Philox: each batch of random bits prefetches the elements that it
// will mask.
#pragma once

#include "core/portable.h"

namespace rk {

// The number of positions generated together, to hide the latency of Philox's multiplications.
constexpr int kBatchBits = 256;

// Prefetches from arrays whose element i corresponds to mask position i.
class Prefetcher {
 public:
  // Null arrays are skipped.
  template <class... T>
  explicit Prefetcher(const T*... arrays) {
    static_assert(sizeof...(T) <= kMaxArrays);
    ((arrays ? void(arrays_[count_++] = {reinterpret_cast<const char*>(arrays), sizeof(T)})
             : void()),
     ...);
  }

  RK_INLINE void prefetch_batch(int64_t position) const {
    for (int i = 0; i < count_; ++i) {
      prefetch_batch_at(arrays_[i].data + position * arrays_[i].element_size,
                        arrays_[i].element_size);
    }
  }

  static RK_INLINE void prefetch_batch_at(const void* elements, int64_t element_size) {
    const char* bytes = static_cast<const char*>(elements);
    for (; element_size > 0; --element_size, bytes += kBatchBits) {
      RK_UNROLL
      for (int line = 0; line < kBatchBits; line += 64) __builtin_prefetch(bytes + line);
    }
  }

 private:
  static constexpr int kMaxArrays = 4;
  struct Array {
    const char* data;
    int64_t element_size;
  };

  Array arrays_[kMaxArrays];
  int count_ = 0;
};

}  // namespace rk
