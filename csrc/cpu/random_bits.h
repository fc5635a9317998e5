// The random stream as packed keep bits, with 64 positions per word.
#pragma once

#include "core/rate.h"
#include "cpu/prefetch.h"
#include "cpu/vector.h"

namespace rk {

constexpr int kWordBits = 64;
constexpr int kGroupsPerWord = kWordBits / kGroupSize;
constexpr int kBatchWords = kBatchBits / kWordBits;

// Returns the 64 bits that start at bit `shift` of the 128-bit value high:low.
RK_INLINE uint64_t funnel_shift(uint64_t low, uint64_t high, int shift) {
  return low >> shift | high << 1 << (kWordBits - 1 - shift);
}

// Runs Philox on kVectorsInFlight vectors of counters. Vector i starts at get_first_group(i).
template <class GetGroup>
RK_INLINE void generate_lanes(
    const RandomStream& stream, GetGroup get_first_group,
    PhiloxWords<VectorArithmetic::Word> (&states)[VectorArithmetic::kVectorsInFlight]) {
  using Word = VectorArithmetic::Word;
  RK_UNROLL
  for (int i = 0; i < VectorArithmetic::kVectorsInFlight; ++i) {
    const auto groups = VectorArithmetic::make_counters(stream.first_group + get_first_group(i));
    states[i] = {{Word(Word{} + stream.sequence), Word(groups),
                  Word(Word{} + (stream.sequence >> 32)), Word(groups >> 32)}};
  }
  philox<VectorArithmetic>(states, stream.seed);
}

class RandomBits {
 public:
  RandomBits(const Key& key, int64_t offset, double p) : stream_(key, offset), threshold_(p) {}

  // Word i receives the 64 positions that start at group `first + i * step`.
  RK_INLINE void generate_batch(uint64_t* words, uint64_t first, uint64_t step) const {
    constexpr int kCountersPerVector = VectorArithmetic::kCountersPerVector,
                  kVectorsInFlight = VectorArithmetic::kVectorsInFlight;
    constexpr int kVectorsPerWord = kGroupsPerWord / kCountersPerVector;
    for (int start = 0; start < kBatchWords * kVectorsPerWord; start += kVectorsInFlight) {
      PhiloxWords<VectorArithmetic::Word> states[kVectorsInFlight];
      generate_lanes(stream_, [&](int i) {
        return first + (start + i) / kVectorsPerWord * step +
               (start + i) % kVectorsPerWord * kCountersPerVector;
      }, states);
      RK_UNROLL
      for (int i = 0; i < kVectorsInFlight; ++i) {
        VectorArithmetic::store_keep_bits(
            reinterpret_cast<char*>(words) + (start + i) * kCountersPerVector, states[i],
            threshold_.bound);
      }
    }
    if (__builtin_expect(!threshold_.keeps_any, 0)) std::memset(words, 0, kBatchBits / 8);
  }

  // `first` must be a multiple of kGroupSize, and `words` must have room for a whole number of
  // batches. Calls before_batch(positions processed) before each batch.
  template <class Callback>
  RK_INLINE void generate_with_callback(uint64_t* __restrict words, int64_t first, int64_t count,
                                        Callback before_batch) const {
    const RandomBits local = *this;  // a copy, which the stores cannot alias
    for (uint64_t processed = 0; int64_t(processed) < count; processed += kBatchBits) {
      before_batch(processed);
      local.generate_batch(words + processed / kWordBits, (first + processed) / kGroupSize,
                           kGroupsPerWord);
    }
  }

  // Generates bits while prefetching. Position `first` corresponds to the prefetcher's index
  // `element`.
  void generate(uint64_t* words, int64_t first, int64_t count, const Prefetcher& = Prefetcher(),
                int64_t element = 0) const;

 private:
  RandomStream stream_;
  KeepThreshold threshold_;
};

// Returns the bits for the vector that starts at `index`, which is a multiple of kLanes<T>.
template <class T>
RK_INLINE uint32_t get_lane_bits(const void* words, uint64_t index) {
  std::conditional_t<(kLanes<T> > 8), uint16_t, uint8_t> bits;
  std::memcpy(&bits, static_cast<const char*>(words) + index / 8, sizeof bits);
  return kLanes<T> >= 8 ? bits : bits >> index % 8;
}

}  // namespace rk
