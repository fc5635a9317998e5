// Dense targets for a mixed batch: fills each row with the smoothing term, and adds the weights of
// its two labels.
#include <algorithm>

#include "cpu/parallel.h"
#include "cpu_kernels.h"

namespace rk {

void mix_dense_targets(Context context, Tensor out, Tensor target, Tensor perm, Tensor lam,
                       double smoothing, int64_t ignore_index) {
  const int64_t sample_count = out.sizes[0];
  const int64_t class_count = out.sizes[1];
  const int64_t* labels = target.as<int64_t>();
  for (const int64_t* label = labels; label < labels + sample_count; ++label) {
    if (*label == ignore_index || (*label >= 0 && *label < class_count)) continue;
    throw std::invalid_argument("target must be at least 0 and below the number of classes, got " +
                                std::to_string(*label));
  }
  const float uniform = smoothing / class_count, confidence = 1 - smoothing;
  parallel_for(context, sample_count, class_count / 2 + 8, [=](int64_t begin, int64_t end) {
    for (int64_t sample = begin; sample < end; ++sample) {
      const int64_t label = labels[sample], partner_label = labels[perm.as<int64_t>()[sample]];
      const float self_weight = label == ignore_index ? 0 : lam.as<float>()[sample];
      const float partner_weight = partner_label == ignore_index ? 0 : 1 - lam.as<float>()[sample];
      float* row = out.as<float>() + sample * class_count;
      std::fill_n(row, class_count, (self_weight + partner_weight) * uniform);
      if (label != ignore_index) row[label] += self_weight * confidence;
      if (partner_label != ignore_index) row[partner_label] += partner_weight * confidence;
    }
  });
}

}  // namespace rk
