// Mixup's random parameters and weights.
#pragma once

#include <cmath>

#include "core/philox.h"
#include "core/scalar_array.h"

namespace rk {

// Samples Beta(alpha, alpha) from two words without rejection. regkernels/reference/mixup.py has
// the derivation.
RK_INLINE float sample_symmetric_beta(const PhiloxWords<uint32_t>& words, double alpha) {
  const double half_turns = 2 * to_unit_interval(words.word[1]);
#ifdef __CUDA_ARCH__
  const double cosine = cospi(half_turns);  // the range reduction of cos() uses local memory
#else
  const double cosine = cos(half_turns * M_PI);
#endif
  const double odds = (exp(-log(to_unit_interval(words.word[0])) / alpha) - 1) * cosine * cosine;
  const double tail = 0.5 / ((1 + odds) * (1 + 1 / sqrt(1 + 1 / odds)));
  return float(cosine < 0 ? tail : 1 - tail);
}

// perm[i] is the rank of sample i's sort key. Ties are broken by index.
RK_INLINE int64_t get_sort_key(const PhiloxWords<uint32_t>& words) {
  return int64_t(words.word[2] >> 1) << 32 | words.word[3];
}

// The `perm` and `lam` that the user passed, which replace the sampled values.
struct FixedMixupParams {
  const int64_t* perm;
  int64_t perm_stride;
  bool has_lam;
  ScalarArray lam;

  FixedMixupParams(const OptionalTensor& perm, const std::optional<ScalarOrTensor>& lam)
      : perm(get_data_or_null<int64_t>(perm)),
        perm_stride(perm ? perm->strides[0] : 0),
        has_lam(lam.has_value()),
        lam(lam ? ScalarArray(*lam) : ScalarArray()) {}

  RK_INLINE int64_t get_partner(int64_t sample) const { return perm[sample * perm_stride]; }
  RK_INLINE bool is_lam_valid(int64_t sample) const { return lam[sample] >= 0 && lam[sample] <= 1; }
};

// out[i] = self_weight * x[i] + partner_weight * x[partner[i]]. `transposed` gives the weights of
// the backward pass. Kernels skip a term whose weight is 0, because 0 * infinity is NaN.
template <class C>
struct BlendWeights {
  C self_weight, partner_weight;

  RK_INLINE BlendWeights(const float* lam, int64_t sample, int64_t partner, bool transposed)
      : self_weight(lam[sample]), partner_weight(1 - C(lam[transposed ? partner : sample])) {}
};

}  // namespace rk
