// The vector primitives for AVX-512 (F, BW, DQ, VL). isa_portable.h documents them.
#pragma once

#include <immintrin.h>

namespace rk {

RK_INLINE VecU32 widen(const uint8_t* src) {
  return VecU32(_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)src)));
}
RK_INLINE VecU32 widen(const uint16_t* src) {
  return VecU32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)src)));
}
RK_INLINE void narrow(uint8_t* dst, VecU32 words) {
  _mm_storeu_si128((__m128i*)dst, _mm512_cvtepi32_epi8(__m512i(words)));
}
RK_INLINE void narrow_high(uint16_t* dst, VecU32 words) {
  const VecU32 odd_halves = (get_lane_indices<VecU32>() * 4 + 1) * 0x10001 + 0x20000;
  const __m512i packed = _mm512_permutexvar_epi16(__m512i(odd_halves), __m512i(words));
  _mm256_storeu_si256((__m256i*)dst, _mm512_castsi512_si256(packed));
}

RK_INLINE VecF32 load(const Half* src) {
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)src));
}
RK_INLINE void store(Half* dst, VecF32 values) {
  _mm256_storeu_si256((__m256i*)dst, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

template <int kSize>
RK_INLINE void load_padded(void* dst, const void* src, int bytes) {
  const uint64_t byte_mask = _bzhi_u64(~0ull, bytes);
  if constexpr (kSize == 64) _mm512_storeu_si512(dst, _mm512_maskz_loadu_epi8(byte_mask, src));
  if constexpr (kSize == 32) _mm256_storeu_epi8(dst, _mm256_maskz_loadu_epi8(byte_mask, src));
  if constexpr (kSize == 16) _mm_storeu_epi8(dst, _mm_maskz_loadu_epi8(byte_mask, src));
}
template <int kSize>
RK_INLINE void store_partial(void* dst, const void* src, int bytes) {
  const uint64_t byte_mask = _bzhi_u64(~0ull, bytes);
  if constexpr (kSize == 64) _mm512_mask_storeu_epi8(dst, byte_mask, _mm512_loadu_si512(src));
  if constexpr (kSize == 32) _mm256_mask_storeu_epi8(dst, byte_mask, _mm256_loadu_epi8(src));
  if constexpr (kSize == 16) _mm_mask_storeu_epi8(dst, byte_mask, _mm_loadu_epi8(src));
}

RK_INLINE VecF32 select_lanes(uint32_t bits, VecF32 values) {
  return _mm512_maskz_mov_ps(bits, values);
}
RK_INLINE VecF64 select_lanes(uint32_t bits, VecF64 values) {
  return _mm512_maskz_mov_pd(bits, values);
}

// Each 64-bit lane has a counter word in its low half. The high halves are unspecified.
struct VectorArithmetic {
  using Word = VecU64;
  static constexpr int kCountersPerVector = 8;
  static constexpr int kVectorsInFlight = 4;

  // This order makes unpacking within 128-bit lanes produce the groups in sequence.
  static RK_INLINE Word make_counters(uint64_t group) {
    return group + VecU64{0, 4, 1, 5, 2, 6, 3, 7};
  }
  static RK_INLINE Word multiply(Word word, uint32_t factor) {
    return Word(_mm512_mul_epu32(__m512i(word), _mm512_set1_epi64(factor)));
  }
  static RK_INLINE Word get_low_word(Word product) { return product; }
  static RK_INLINE Word xor_high_word(Word product, Word word, uint32_t key) {
    const __m512i high = _mm512_shuffle_epi32(__m512i(product), _MM_PERM_CDAB);
    return Word(_mm512_ternarylogic_epi32(high, __m512i(word), _mm512_set1_epi32(key), 0x96));
  }

  // Interleaves two words of each counter.
  static RK_INLINE __m512i interleave_words(Word even, Word odd) {
    return _mm512_mask_shuffle_epi32(__m512i(even), 0xAAAA, __m512i(odd), _MM_PERM_CDAB);
  }

  static RK_INLINE void store_words(uint32_t* dst, const PhiloxWords<Word>& state) {
    const __m512i first = interleave_words(state.word[0], state.word[1]);
    const __m512i second = interleave_words(state.word[2], state.word[3]);
    _mm512_storeu_si512(dst, _mm512_unpacklo_epi64(first, second));
    _mm512_storeu_si512(dst + 16, _mm512_unpackhi_epi64(first, second));
  }

  // An element's value is its 16-bit half followed by the other half of the word, so the comparison
  // is done on the two halves.
  static RK_INLINE void store_keep_bits(char* bits, const PhiloxWords<Word>& state,
                                        uint32_t bound) {
    const auto compare_values = [bound](char* dst, __m512i upper_halves) {
      const __m512i high = _mm512_set1_epi16(bound >> 16), low = _mm512_set1_epi16(bound);
      const __mmask32 low_keep_bits =
          _mm512_cmpge_epu16_mask(_mm512_rol_epi32(upper_halves, 16), low);
      const __mmask32 keep_bits =
          _kor_mask32(_mm512_cmpgt_epu16_mask(upper_halves, high),
                      _mm512_mask_cmpeq_epu16_mask(low_keep_bits, upper_halves, high));
      // Without the asm, GCC merges these stores into a vector store through the integer registers.
      asm("kmovd %1, %0" : "=m"(*reinterpret_cast<char (*)[4]>(dst)) : "k"(keep_bits));
    };
    const __m512i first = interleave_words(state.word[0], state.word[1]);
    const __m512i second = interleave_words(state.word[2], state.word[3]);
    compare_values(bits, _mm512_unpacklo_epi64(first, second));
    compare_values(bits + 4, _mm512_unpackhi_epi64(first, second));
  }
};

}  // namespace rk
