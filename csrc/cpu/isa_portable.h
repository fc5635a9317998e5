// The vector primitives in generic vector extensions, for baseline x86-64 and Arm.
#pragma once

namespace rk {

// Zero-extends one integer into each 32-bit lane.
template <class NarrowInt>
RK_INLINE VecU32 widen(const NarrowInt* src) {
  return VecU32{src[0], src[1], src[2], src[3]};
}

// Stores each lane as a byte. The values must be below 256.
RK_INLINE void narrow(uint8_t* dst, VecU32 words) {
  for (int lane = 0; lane < 4; ++lane) dst[lane] = words[lane];
}

// Stores the high half of each lane.
RK_INLINE void narrow_high(uint16_t* dst, VecU32 words) {
  for (int lane = 0; lane < 4; ++lane) dst[lane] = words[lane] >> 16;
}

RK_INLINE VecF32 load(const Half* src) {
  const VecU32 half = widen(reinterpret_cast<const uint16_t*>(src));
  const VecU32 magnitude = half & 0x7FFF;
  const VecU32 normal = (magnitude << 13) + ((127 - 15) << 23);
  const VecU32 subnormal = VecU32(__builtin_convertvector(VecI32(magnitude), VecF32) * 0x1p-24f);
  const VecU32 finite = magnitude < 0x0400 ? subnormal : normal;
  return VecF32((magnitude >= 0x7C00 ? normal | 0x7F800000 : finite) | (half & 0x8000) << 16);
}

RK_INLINE void store(Half* dst, VecF32 values) {
  const VecU32 magnitude = VecU32(values) & 0x7FFFFFFF;
  const VecU32 rounded = magnitude + 0xFFF + (magnitude >> 13 & 1);
  const VecU32 normal = (rounded >> 13) - ((127 - 15) << 10);
  // Floats near 0.5 have the spacing of float16 subnormals, so this addition rounds the value.
  const VecU32 subnormal = VecU32(VecF32(magnitude) + 0.5f) - 0x3F000000;
  VecU32 half = VecF32(magnitude) < 0x1p-14f ? subnormal : normal;
  half = VecF32(magnitude) >= 0x1p16f ? splat<VecU32>(0x7C00) : half;
  half = values != values ? splat<VecU32>(0x7E00) : half;
  narrow_high(reinterpret_cast<uint16_t*>(dst), half << 16 | (VecU32(values) & 0x80000000));
}

// Philox on kCountersPerVector counters per Word, with kVectorsInFlight Words advanced together.
struct VectorArithmetic : ScalarArithmetic {
  static constexpr int kCountersPerVector = 1;
  static constexpr int kVectorsInFlight = 2;

  // Returns the 64-bit counters of one Word, starting at `group`.
  static RK_INLINE uint64_t make_counters(uint64_t group) { return group; }

  // Stores the four words of each counter, in stream order.
  static RK_INLINE void store_words(uint32_t* dst, const PhiloxWords<Word>& state) {
    std::memcpy(dst, state.word, sizeof state.word);
  }

  // Stores a bit for each of the kCountersPerVector * kGroupSize elements, set if its value is at
  // least `bound`.
  static RK_INLINE void store_keep_bits(char* bits, const PhiloxWords<Word>& state,
                                        uint32_t bound) {
    *bits = compare_group_values(state, bound);
  }
};

}  // namespace rk
