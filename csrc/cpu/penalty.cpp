// L1 and L2 penalties on one tensor: one read for both sums, and one pass for the gradient.
#include "cpu/math.h"
#include "cpu/tiles.h"
#include "cpu_kernels.h"

namespace rk {
namespace {

constexpr int kTileSize = 4096;

}  // namespace

// The tiles' sums are added in float64 in a fixed order, independent of the thread count.
void add_weight_sums(Context context, Tensor sums, Tensor weight, const IntArray& order) {
  std::vector<double> partials(2 * ceil_div(weight.numel(), kTileSize));
  dispatch_float(weight.dtype, [&](auto element) {
    using T = decltype(element);
    const Operand<T> weights(weight, order);
    for_each_tile(context, weight.numel(), kTileSize, [&](int64_t first, int64_t count) {
      T buffer[kTileSize];
      const T* src = weights.read(first, count, buffer);
      Vector<T> abs_sums{}, square_sums{};
      for_each_vector<T>(count, [&](int64_t i, auto lanes) {
        const auto values = load(src + i, lanes);
        abs_sums += abs_lanes(values);
        square_sums += values * values;
      });
      partials[first / kTileSize * 2] = sum_lanes(abs_sums);
      partials[first / kTileSize * 2 + 1] = sum_lanes(square_sums);
    });
  });
  for (size_t i = 0; i < partials.size(); ++i) sums.as<double>()[i % 2] += partials[i];
}

void compute_penalty_gradient(Context context, Tensor out, Tensor weight, double l1, double l2,
                              bool accumulate, const IntArray& order) {
  dispatch_float(weight.dtype, [&](auto element) {
    using T = decltype(element);
    const Operand<T> weights(weight, order), gradient(out, order);
    const auto l1_factor = splat<Vector<T>>(l1), l2_factor = splat<Vector<T>>(l2);
    for_each_tile(context, weight.numel(), kTileSize, [&](int64_t first, int64_t count) {
      T weight_buffer[kTileSize], buffer[kTileSize];
      const T* src = weights.read(first, count, weight_buffer);
      const T* old_gradient = accumulate ? gradient.read(first, count, buffer) : nullptr;
      gradient.write(first, count, buffer, [=](T* dst) {
        for_each_vector<T>(count, [=](int64_t i, auto lanes) {
          const auto values = load(src + i, lanes);
          auto result = values * l2_factor + (values > 0   ? l1_factor
                                              : values < 0 ? -l1_factor
                                                           : Vector<T>{});
          if (old_gradient) result += load(old_gradient + i, lanes);
          store(dst + i, result, lanes);
        });
      });
    });
  });
}

}  // namespace rk
