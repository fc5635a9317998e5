// A dropout mask that is generated in registers: a Source for masked_scale.cuh.
#pragma once

#include "cuda/pack.cuh"

namespace rk {

// nvcc 13 compiles ScalarArithmetic's product to a multiplication and an addition of 0.
struct DeviceArithmetic : ScalarArithmetic {
#ifdef __CUDA_ARCH__
  static RK_DEVICE uint64_t multiply(Word word, uint32_t factor) {
    uint64_t product;
    asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(word), "r"(factor));
    return product;
  }
#endif
};

// Returns stream.generate(group), in two thirds of the instructions.
RK_DEVICE PhiloxWords<uint32_t> generate_group(const RandomStream& stream, uint64_t group) {
  group += stream.first_group;
  PhiloxWords<uint32_t> state[1] = {{{uint32_t(stream.sequence), uint32_t(group),
                                      uint32_t(stream.sequence >> 32), uint32_t(group >> 32)}}};
  philox<DeviceArithmetic>(state, stream.seed);
  return state[0];
}

struct RandomGroup {
  PhiloxWords<uint32_t> words;
  uint32_t bound;
  RK_DEVICE bool is_kept(int element) const { return get_group_value(words, element) >= bound; }
};

// If p is 1, every element is kept and the scale is 0.
template <class C>
struct RandomMask {
  RandomStream stream;
  uint32_t bound;
  C scale;

  RK_DEVICE C get_scale() const { return scale; }
  RK_DEVICE RandomGroup get_group(uint64_t index) const {
    return {generate_group(stream, index), bound};
  }
  RK_DEVICE uint32_t get_bits(uint64_t index) const {
    return compare_group_values(generate_group(stream, index), bound);
  }
};

class RandomMaskSource {
 public:
  // A `p` passed by value is converted once on the host, because float64 is slow on most GPUs.
  RandomMaskSource(const Key& key, Probability p, int64_t offset, bool rescale = true)
      : key_(key),
        offset_(offset),
        p_(p),
        rescale_(rescale),
        bound_(KeepThreshold(p.value).bound),
        scale_(get_dropout_scale<float>(p.value, rescale)) {}

  template <class C>
  RK_DEVICE RandomMask<C> resolve() const {
    const RandomStream stream(key_, offset_);
    if (std::is_same_v<C, float> && !p_.device_value) return {stream, bound_, scale_};
    const double p = p_.get();
    return {stream, KeepThreshold(p).bound, get_dropout_scale<C>(p, rescale_)};
  }

 private:
  Key key_;
  int64_t offset_;
  Probability p_;
  bool rescale_;
  uint32_t bound_;
  float scale_;
};

}  // namespace rk
