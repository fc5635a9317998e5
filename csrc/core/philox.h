// The random stream: Philox4x32-10 (Salmon et al. 2011), as specified in
// regkernels/reference/stream.py. It must not change, because stored keys must reproduce their
// masks.
#pragma once

#include "core/portable.h"

namespace rk {

// The number of stream positions that one Philox call generates.
constexpr int kGroupSize = 8;

template <class Word>
struct PhiloxWords {
  Word word[4];
};

struct ScalarArithmetic {
  using Word = uint32_t;
  static RK_INLINE uint64_t multiply(Word word, uint32_t factor) { return uint64_t(word) * factor; }
  static RK_INLINE Word get_low_word(uint64_t product) { return Word(product); }
  static RK_INLINE Word xor_high_word(uint64_t product, Word word, uint32_t key) {
    return Word(product >> 32) ^ word ^ key;
  }
};

// Advances kWidth independent counters round by round, so that their latencies overlap.
template <class Arithmetic, int kWidth>
RK_INLINE void philox(PhiloxWords<typename Arithmetic::Word> (&states)[kWidth], uint64_t seed) {
  uint32_t key0 = uint32_t(seed), key1 = uint32_t(seed >> 32);
  RK_UNROLL
  for (int round = 0; round < 10; ++round) {
    RK_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      auto& word = states[i].word;
      const auto product0 = Arithmetic::multiply(word[0], 0xD2511F53);
      const auto product1 = Arithmetic::multiply(word[2], 0xCD9E8D57);
      word[0] = Arithmetic::xor_high_word(product1, word[1], key0);
      word[2] = Arithmetic::xor_high_word(product0, word[3], key1);
      word[1] = Arithmetic::get_low_word(product1);
      word[3] = Arithmetic::get_low_word(product0);
    }
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
}

// A key passed by value, or as a pointer to an int64 [2] tensor on the device.
struct Key {
  int64_t seed, sequence;
  const int64_t* device_words;
};

// A key's random stream, starting at position `offset`, which is a multiple of kGroupSize.
struct RandomStream {
  uint64_t seed;
  uint64_t sequence;
  uint64_t first_group;

  RK_INLINE RandomStream(const Key& key, int64_t offset)
      : seed(key.device_words ? key.device_words[0] : key.seed),
        sequence(key.device_words ? key.device_words[1] : key.sequence),
        first_group(uint64_t(offset) / kGroupSize) {}

  RK_INLINE PhiloxWords<uint32_t> generate(uint64_t group) const {
    group += first_group;
    // The group index is in the two counter words that the first round does not multiply, so that
    // round's products are the same for every call.
    PhiloxWords<uint32_t> state[1] = {
        {{uint32_t(sequence), uint32_t(group), uint32_t(sequence >> 32), uint32_t(group >> 32)}}};
    philox<ScalarArithmetic>(state, seed);
    return state[0];
  }
};

// Returns a uniform 32-bit value for one element of a group. Each word is used for two elements,
// and is rotated by 16 bits for the even one.
RK_INLINE uint32_t get_group_value(const PhiloxWords<uint32_t>& words, int element) {
  const uint32_t word = words.word[element / 2];
  return element % 2 ? word : (word << 16 | word >> 16);
}

// Bit i of the result is set if the value of element i is at least `bound`.
RK_INLINE uint32_t compare_group_values(const PhiloxWords<uint32_t>& words, uint32_t bound) {
  uint32_t bits = 0;
  RK_UNROLL
  for (int element = 0; element < kGroupSize; ++element) {
    bits |= uint32_t(get_group_value(words, element) >= bound) << element;
  }
  return bits;
}

// Maps a word to the open interval (0, 1).
RK_INLINE double to_unit_interval(uint32_t word) { return (word + 0.5) * 0x1p-32; }

// Maps a word to [0, bound), for bound < 2^63.
RK_INLINE int64_t to_uniform_index(uint32_t word, int64_t bound) {
  return word * uint64_t(bound >> 32) + (word * uint64_t(uint32_t(bound)) >> 32);
}

}  // namespace rk
