// Lane permutations of float vectors.
#pragma once

#include <utility>

#include "cpu/vector.h"

namespace rk {

constexpr int kFloatLanes = kLanes<float>;

// Lane i of the result is lane kSourceLane[i] of the concatenation of `a` and `b`.
template <int... kSourceLane>
RK_INLINE VecF32 shuffle(VecF32 a, VecF32 b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSourceLane...);
#else
  return __builtin_shuffle(a, b, VecI32{kSourceLane...});
#endif
}

// Interleaves runs of kRunLength lanes from `a` and `b`, starting at lane kFirstLane of each.
template <int kRunLength, int kFirstLane, int... kLane>
RK_INLINE VecF32 interleave(VecF32 a, VecF32 b, std::integer_sequence<int, kLane...>) {
  return shuffle<(kFirstLane + kLane / (2 * kRunLength) * kRunLength + kLane % kRunLength +
                  kLane / kRunLength % 2 * kFloatLanes)...>(a, b);
}

template <int... kIndex, int... kLane>
RK_INLINE VecF32 shuffle_quads(VecF32 a, VecF32 b, std::integer_sequence<int, kLane...>) {
  constexpr int kIndices[] = {kIndex...};
  return shuffle<(kLane / 4 * 4 + kIndices[kLane % 4] % 4 +
                  kIndices[kLane % 4] / 4 * kFloatLanes)...>(a, b);
}

// Shuffles each quad, a group of four lanes. Indices 0 to 3 select from `a`, and 4 to 7 from `b`.
template <int... kIndex>
RK_INLINE VecF32 shuffle_quads(VecF32 a, VecF32 b) {
  return shuffle_quads<kIndex...>(a, b, std::make_integer_sequence<int, kFloatLanes>());
}

// Loads quad i from get_address(i).
template <class GetAddress>
RK_INLINE VecF32 load_quads(GetAddress get_address) {
#ifdef __AVX2__
  const auto load_pair = [&](int quad) RK_INLINE_LAMBDA {
    const __m256 low = _mm256_castps128_ps256(_mm_loadu_ps(get_address(quad)));
    return _mm256_insertf128_ps(low, _mm_loadu_ps(get_address(quad + 1)), 1);
  };
#endif
#if defined(__AVX512BW__)
  return _mm512_insertf32x8(_mm512_castps256_ps512(load_pair(0)), load_pair(2), 1);
#elif defined(__AVX2__)
  return load_pair(0);
#else
  return load(get_address(0));
#endif
}

// Treats each vector as kSize runs of lanes, and swaps run j of vector i with run i of vector j.
template <int kSize>
RK_INLINE void transpose_block(VecF32 (&block)[kSize]) {
  constexpr auto kAllLanes = std::make_integer_sequence<int, kFloatLanes>();
  RK_UNROLL
  for (int round = 0; round < __builtin_ctz(kSize); ++round) {
    VecF32 next[kSize];
    RK_UNROLL
    for (int i = 0; i < kSize / 2; ++i) {
      const VecF32 a = block[i], b = block[i + kSize / 2];
      next[2 * i] = interleave<kFloatLanes / kSize, 0>(a, b, kAllLanes);
      next[2 * i + 1] = interleave<kFloatLanes / kSize, kFloatLanes / 2>(a, b, kAllLanes);
    }
    RK_UNROLL
    for (int i = 0; i < kSize; ++i) block[i] = next[i];
  }
}

#if defined(__AVX2__) && !defined(__AVX512BW__)
// AVX2 has no interleave across its 128-bit halves. This takes 24 shuffles, and the template 48.
RK_INLINE void transpose_block(VecF32 (&block)[8]) {
  VecF32 pairs[8], quads[8];
  RK_UNROLL
  for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(block[i], block[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(block[i], block[i + 1]);
  }
  RK_UNROLL
  for (int i = 0; i < 8; i += 2) {
    const int first = i / 4 * 4 + i / 2 % 2;
    quads[i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
    quads[i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xEE);
  }
  RK_UNROLL
  for (int i = 0; i < 4; ++i) {
    block[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    block[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}
#endif

}  // namespace rk
