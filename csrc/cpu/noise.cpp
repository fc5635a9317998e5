// Alpha dropout and Gaussian noise: one read and one write per element.
#include "cpu/map_tiles.h"
#include "cpu/random_values.h"
#include "cpu_kernels.h"

namespace rk {
namespace {

// The negated limit of SELU at -infinity.
constexpr double kSaturation = 1.7580993408473766;

}  // namespace

void alpha_dropout(Context context, Tensor out, Tensor x, bool shifted, Key key, Probability p,
                   const IntArray& order, const IntArray& mask_strides, int64_t offset) {
  const double rate = p.get();
  const Mask mask(context, x, order, mask_strides, key, offset, rate);
  const double scale = KeepThreshold(rate).keeps_any
                           ? 1 / std::sqrt((kSaturation * kSaturation * rate + 1) * (1 - rate))
                           : 0;
  const double shift = shifted ? kSaturation * scale : 0;
  dispatch_float(x.dtype, [&](auto element) {
    using T = decltype(element);
    const auto scales = splat<Vector<T>>(scale), kept_shift = splat<Vector<T>>(shift * rate);
    const auto dropped_shift = splat<Vector<T>>(shift * (rate - 1));
    map_tiles<T>(context, out, x, order,
                 [&](int64_t first, int64_t count, const Prefetcher& prefetcher, auto apply) {
      TileBits bits;
      const uint64_t* keep_bits = mask.get_tile_bits(first, count, bits, prefetcher);
      apply([=](Vector<T> values, int64_t i, auto) {
        const uint32_t lane_mask = get_lane_bits<T>(keep_bits, i);
        return values * select_lanes(lane_mask, scales) +
               (select_lanes(lane_mask, kept_shift) + select_lanes(~lane_mask, dropped_shift));
      });
    });
  });
}

void gaussian(Context context, Tensor out, Tensor x, Key key, Probability std, bool multiply,
              const IntArray& order, int64_t offset) {
  const RandomValues random(key, offset);
  dispatch_float(x.dtype, [&](auto element) {
    using T = decltype(element);
    const Compute<T> noise_scale = std.get_unclamped();
    map_tiles<T>(context, out, x, order,
                 [&](int64_t first, int64_t count, const Prefetcher& prefetcher, auto apply) {
      Compute<T> normals[kMaskTileSize];
      for (int64_t processed = 0; processed < count; processed += kBatchBits) {
        prefetcher.prefetch_batch(processed);
        store_normals(normals + processed, 1, random, first + processed,
                      minimum<int64_t>(kBatchBits, count - processed));
      }
      apply([=, normals = +normals](Vector<T> values, int64_t i, auto lanes) {
        const auto noise = load(normals + i, lanes) * noise_scale;
        return multiply ? values * (1 + noise) : values + noise;
      });
    });
  });
}

}  // namespace rk
