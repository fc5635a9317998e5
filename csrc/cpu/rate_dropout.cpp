// Dropout with a rate for each element: two reads and one write.
#include "cpu/map_tiles.h"
#include "cpu/random_values.h"
#include "cpu_kernels.h"

namespace rk {

void rate_dropout(Context context, Tensor out, Tensor x, Tensor rates, Key key,
                  const IntArray& order, int64_t offset) {
  const RandomValues random(key, offset);
  const Operand<float> rate_operand(rates, order);
  dispatch_float(x.dtype, [&](auto element) {
    using T = decltype(element);
    using C = Compute<T>;
    map_tiles<T>(context, out, x, order,
                 [&](int64_t first, int64_t count, const Prefetcher& prefetcher, auto apply) {
      float buffer[kMaskTileSize];
      uint32_t random_words[kMaskTileSize];
      C factors[kMaskTileSize];
      const float* p = rate_operand.read(first, count, buffer);
      for (int64_t processed = 0; processed < count; processed += kBatchBits) {
        prefetcher.prefetch_batch(processed);
        random.generate_uniform(random_words + processed, first + processed, kBatchBits);
      }
      for_each_vector<float>(count, [&](int64_t i, auto lanes) {
        const VecF32 rate = load(p + i, lanes), scaled = (rate < 1 ? rate : VecF32{}) * 0x1p32f;
        // round(p * 2^32) in float32, where values of 2^23 and above are already
        // integers.
        const VecU32 bound =
            __builtin_convertvector(scaled < 0x1p23f ? scaled + 0.5f : scaled, VecU32);
        VecU32 values;
        std::memcpy(&values, random_words + i, sizeof values);
        // A dropped element's rate becomes 1, which gives a factor of 0.
        const VecF32 effective_rate = values >= bound ? rate : splat<VecF32>(1);
        if constexpr (std::is_same_v<C, float>) {
          store(factors + i, effective_rate < 1 ? 1 / (1 - effective_rate) : VecF32{});
        } else {
          for (int lane = 0; lane < kLanes<float>; ++lane) {
            factors[i + lane] = effective_rate[lane] < 1 ? 1 / (1 - C(effective_rate[lane])) : 0;
          }
        }
      });
      apply([factors = +factors](Vector<T> values, int64_t i, auto lanes) {
        return values * load(factors + i, lanes);
      });
    });
  });
}

}  // namespace rk
