// Samples a Gaussian with a mean and a variance for each element: two reads and one write.
#include "cpu/map_tiles.h"
#include "cpu/random_values.h"
#include "cpu_kernels.h"

namespace rk {

void gaussian_sample(Context context, Tensor out, Tensor x, Tensor variance, bool derivative,
                     Key key, const IntArray& order, int64_t offset) {
  const RandomValues random(key, offset);
  dispatch_float(x.dtype, [&](auto element) {
    using T = decltype(element);
    using V = Vector<T>;
    const Operand<T> variances(variance, order);
    map_tiles<T>(context, out, x, order,
                 [&](int64_t first, int64_t count, const Prefetcher& prefetcher, auto apply) {
      T buffer[kMaskTileSize];
      Compute<T> normals[kMaskTileSize];
      const T* variance_tile = variances.read(first, count, buffer);
      for (int64_t processed = 0; processed < count; processed += kBatchBits) {
        prefetcher.prefetch_batch(processed),
            Prefetcher::prefetch_batch_at(variance_tile + processed, sizeof(T));
        store_normals(normals + processed, 1, random, first + processed,
                      minimum<int64_t>(kBatchBits, count - processed));
      }
      apply([=, normals = +normals](V values, int64_t i, auto lanes) {
        const V variance_values = load(variance_tile + i, lanes), z = load(normals + i, lanes);
        const V std_values = map_lanes(variance_values <= 0 ? V{} : variance_values,
                                       [](auto value) { return std::sqrt(value); });
        if (!derivative) return values + z * std_values;
        return variance_values <= 0 ? V{} : values * z / (2 * std_values);
      });
    });
  });
}

}  // namespace rk
