// Converts a drop probability to an integer threshold and a scale.
#pragma once

#include "core/philox.h"

namespace rk {

// A probability passed by value, or as a pointer to a float64 on the device.
struct Probability {
  double value;
  const double* device_value;

  RK_INLINE double get_unclamped() const { return device_value ? *device_value : value; }

  // Returns the value clamped to [0, 1]. NaN gives 0.
  RK_INLINE double get() const {
    const double p = get_unclamped();
    return p > 0 ? minimum(p, 1.0) : 0.0;
  }
};

// A position is kept if its value is at least round(p * 2^32).
struct KeepThreshold {
  uint32_t bound;
  bool keeps_any;  // false if the bound is 2^32, which overflows uint32_t

  RK_INLINE explicit KeepThreshold(double p) {
    const uint64_t bound64 = uint64_t(p * 0x1p32 + 0.5);
    bound = uint32_t(bound64);
    keeps_any = (bound64 >> 32) == 0;
  }

  RK_INLINE bool is_kept(uint32_t value) const { return keeps_any && value >= bound; }

  RK_INLINE uint32_t get_keep_bits(const PhiloxWords<uint32_t>& words) const {
    return keeps_any ? compare_group_values(words, bound) : 0;
  }

  RK_INLINE bool is_kept(const RandomStream& stream, int64_t position) const {
    return get_keep_bits(stream.generate(uint64_t(position) / kGroupSize)) >>
               (position & (kGroupSize - 1)) &
           1;
  }
};

// Returns the factor for kept elements. It is 0 if nothing is kept, so a kernel that multiplies by
// it may ignore KeepThreshold::keeps_any.
template <class C>
RK_INLINE C get_dropout_scale(double p, bool rescale = true) {
  if (!KeepThreshold(p).keeps_any) return 0;
  return rescale ? C(1) / C(1 - p) : C(1);
}

// Returns the number of elements divided by the number kept, or 0 if none is kept.
template <class C>
RK_INLINE C get_dropblock_scale(int64_t count, int64_t drop_count) {
  return drop_count == count ? C(0) : C(count) / C(count - drop_count);
}

}  // namespace rk
