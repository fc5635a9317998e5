// The vector primitives for AVX2 (with FMA and F16C). isa_portable.h documents them.
#pragma once

#include <immintrin.h>

namespace rk {

RK_INLINE VecU32 widen(const uint8_t* src) {
  return VecU32(_mm256_cvtepu8_epi32(_mm_loadu_si64(src)));
}
RK_INLINE VecU32 widen(const uint16_t* src) {
  return VecU32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)src)));
}
RK_INLINE __m128i pack_halves(VecU32 words) {
  return _mm_packus_epi32(_mm256_castsi256_si128(__m256i(words)),
                          _mm256_extracti128_si256(__m256i(words), 1));
}
RK_INLINE void narrow(uint8_t* dst, VecU32 words) {
  const __m128i halves = pack_halves(words);
  _mm_storeu_si64(dst, _mm_packus_epi16(halves, halves));
}
RK_INLINE void narrow_high(uint16_t* dst, VecU32 words) {
  _mm_storeu_si128((__m128i*)dst, pack_halves(words >> 16));
}

RK_INLINE VecF32 load(const Half* src) {
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)src));
}
RK_INLINE void store(Half* dst, VecF32 values) {
  _mm_storeu_si128((__m128i*)dst, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

// Each 64-bit lane has a counter word in its low half. The high halves are unspecified.
struct VectorArithmetic {
  using Word = VecU64;
  static constexpr int kCountersPerVector = 4;
  static constexpr int kVectorsInFlight = 4;

  static RK_INLINE Word make_counters(uint64_t group) { return group + get_lane_indices<VecU64>(); }
  static RK_INLINE Word multiply(Word word, uint32_t factor) {
    return Word(_mm256_mul_epu32(__m256i(word), _mm256_set1_epi64x(factor)));
  }
  static RK_INLINE Word get_low_word(Word product) { return product; }
  static RK_INLINE Word xor_high_word(Word product, Word word, uint32_t key) {
    return Word(_mm256_shuffle_epi32(__m256i(product), 0xB1)) ^ Word(VecU32(word) ^ key);
  }

  // Interleaves two words of each counter.
  static RK_INLINE __m256i interleave_words(Word even, Word odd) {
    return _mm256_blend_epi32(__m256i(even), __m256i(odd << 32), 0xAA);
  }

  static RK_INLINE void store_words(uint32_t* dst, const PhiloxWords<Word>& state) {
    const __m256i first = interleave_words(state.word[0], state.word[1]);
    const __m256i second = interleave_words(state.word[2], state.word[3]);
    const __m256i even = _mm256_unpacklo_epi64(first, second);
    const __m256i odd = _mm256_unpackhi_epi64(first, second);
    _mm256_storeu_si256((__m256i*)dst, _mm256_permute2x128_si256(even, odd, 0x20));
    _mm256_storeu_si256((__m256i*)(dst + 8), _mm256_permute2x128_si256(even, odd, 0x31));
  }

  // An element's value is its 16-bit half followed by the other half of the word, so the comparison
  // is done on the two halves.
  static RK_INLINE void store_keep_bits(char* bits, const PhiloxWords<Word>& state,
                                        uint32_t bound) {
    using Halves = uint16_t __attribute__((vector_size(kVectorBytes)));
    const auto compare_values = [bound](__m256i words) {
      const Halves upper_halves = Halves(words);
      const Halves lower_halves = Halves(VecU32(words) << 16 | VecU32(words) >> 16);
      const uint16_t high = bound >> 16, low = bound;
      return __m256i((upper_halves >= high) & ((upper_halves != high) | (lower_halves >= low)));
    };
    const __m256i first = interleave_words(state.word[0], state.word[1]);
    const __m256i second = interleave_words(state.word[2], state.word[3]);
    const int32_t keep_bits = _mm256_movemask_epi8(
        _mm256_packs_epi16(compare_values(_mm256_unpacklo_epi64(first, second)),
                           compare_values(_mm256_unpackhi_epi64(first, second))));
    std::memcpy(bits, &keep_bits, sizeof keep_bits);
  }
};

}  // namespace rk
