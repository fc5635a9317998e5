// Bulk generation of keep bits, uniform words and standard normals.
#include "cpu/parallel.h"
#include "cpu/random_values.h"

namespace rk {
namespace {

constexpr int kCountersPerVector = VectorArithmetic::kCountersPerVector;
constexpr int kWords = VectorArithmetic::kVectorsInFlight * kCountersPerVector * 4;

// convert(values, words) turns kWords words into kValuesPerCounter values for each Philox counter.
template <int kValuesPerCounter, class Value, class Convert>
RK_INLINE void generate_values(const RandomStream stream, Value* out, int64_t first, int64_t count,
                               Convert convert) {
  constexpr int kValues = kWords / 4 * kValuesPerCounter;
  for (int64_t start = first - first % kValuesPerCounter; start < first + count; start += kValues) {
    PhiloxWords<VectorArithmetic::Word> states[VectorArithmetic::kVectorsInFlight];
    generate_lanes(stream, [=](int i) {
      return uint64_t(start) / kValuesPerCounter + i * kCountersPerVector;
    }, states);
    uint32_t words[kWords];
    RK_UNROLL
    for (int i = 0; i < VectorArithmetic::kVectorsInFlight; ++i) {
      VectorArithmetic::store_words(words + i * kCountersPerVector * 4, states[i]);
    }
    Value partial_batch[kValues];
    const bool is_full_batch = start >= first && start + kValues <= first + count;
    convert(is_full_batch ? out + (start - first) : partial_batch, words);
    if (is_full_batch) continue;
    const int64_t begin = maximum(start, first), end = minimum(start + kValues, first + count);
    std::copy(partial_batch + (begin - start), partial_batch + (end - start),
              out + (begin - first));
  }
}

}  // namespace

void RandomBits::generate(uint64_t* words, int64_t first, int64_t count,
                          const Prefetcher& prefetcher, int64_t element) const {
  generate_with_callback(words, first, count, [&](int64_t processed) RK_INLINE_LAMBDA {
    prefetcher.prefetch_batch(element + processed);
  });
}

void RandomValues::generate_uniform(uint32_t* out, int64_t first, int64_t count) const {
  generate_values<kGroupSize>(stream_, out, first, count,
                              [](uint32_t* values, const uint32_t* words) {
    for (int i = 0; i < kWords; ++i) {
      values[2 * i] = words[i] << 16 | words[i] >> 16;
      values[2 * i + 1] = words[i];
    }
  });
}

void RandomValues::generate_groups(PhiloxWords<uint32_t>* out, int64_t first, int64_t count) const {
  generate_values<1>(stream_, out, first, count,
                     [](PhiloxWords<uint32_t>* groups, const uint32_t* words) {
    std::memcpy(groups, words, kWords * sizeof *words);
  });
}

// Box-Muller: each pair of words gives a radius and an angle, and so two normals.
void RandomValues::generate_normal(float* out, int64_t first, int64_t count) const {
  generate_values<4>(stream_, out, first, count, [](float* values, const uint32_t* words) {
    constexpr uint64_t kLow = 0xFFFFFFFF;
    for (int i = 0; i < kWords; i += 2 * kLanes<float>) {
      VecU64 pairs[2];  // a single memcpy is split in halves, which stalls the loads with AVX2
      std::memcpy(&pairs[0], words + i, sizeof(VecU64));
      std::memcpy(&pairs[1], words + i + kLanes<float>, sizeof(VecU64));
      const VecU32 radius_bits = VecU32((pairs[0] & kLow) | pairs[1] << 32);
      const VecU32 angle_bits = VecU32(pairs[0] >> 32 | (pairs[1] & ~kLow));
      const VecF32 uniform = (__builtin_convertvector(radius_bits, VecF32) + 0.5f) * 0x1p-32f;
      const VecF32 radius = sqrt_lanes(-2 * log_positive(uniform));
      const VecU64 cosines = VecU64(radius * cos_turns(angle_bits));
      const VecU64 sines = VecU64(radius * cos_turns(angle_bits - (1u << 30)));
      store(values + i, VecF32((cosines & kLow) | sines << 32));
      store(values + i + kLanes<float>, VecF32(cosines >> 32 | (sines & ~kLow)));
    }
  });
}

}  // namespace rk
