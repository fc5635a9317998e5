// The random stream as uniform words and standard normals.
#pragma once

#include <algorithm>

#include "cpu/math.h"
#include "cpu/random_bits.h"

namespace rk {

class RandomValues {
 public:
  RandomValues(const Key& key, int64_t offset) : stream_(key, offset) {}

  // Writes the 32-bit values that dropout compares with its threshold, from position `first`.
  void generate_uniform(uint32_t* out, int64_t first, int64_t count) const;

  // Writes the four words of each group, from group `first`.
  void generate_groups(PhiloxWords<uint32_t>* out, int64_t first, int64_t count) const;

  void generate_normal(float* out, int64_t first, int64_t count) const;

 private:
  RandomStream stream_;
};

// Stores the standard normals of positions [first, first + count), `stride` elements apart.
template <class T>
void store_normals(T* dst, int64_t stride, const RandomValues& random, int64_t first,
                   int64_t count) {
  constexpr int kChunkSize = 512;
  for (int64_t processed = 0; processed < count; processed += kChunkSize) {
    const int64_t length = minimum<int64_t>(kChunkSize, count - processed);
    [[maybe_unused]] float normals[kChunkSize];
    T rounded[kChunkSize];
    T* target = stride == 1 ? dst + processed : rounded;
    if constexpr (std::is_same_v<T, float>) {
      random.generate_normal(target, first + processed, length);
    } else if constexpr (std::is_same_v<T, double>) {
      random.generate_normal(normals, first + processed, length);
      std::copy_n(normals, length, target);
    } else {
      random.generate_normal(normals, first + processed, length);
      convert(target, normals, length);
    }
    for (int64_t i = 0; stride != 1 && i < length; ++i) dst[(processed + i) * stride] = rounded[i];
  }
}

}  // namespace rk
