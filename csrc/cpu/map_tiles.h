// An elementwise pass: the random values of a tile are generated into L1, and one loop applies
// them.
#pragma once

#include "cpu/masks.h"

namespace rk {

// prepare(first, count, prefetcher, apply) generates a tile's random values and calls
// apply(transform). That stores transform(vector of x, index in the tile, lanes) for each vector.
template <class T, int kUnroll = 1, class Prepare>
void map_tiles(Context context, const Tensor& out, const Tensor& x, const IntArray& order,
               Prepare prepare) {
  const Operand<T> output(out, order), input(x, order);
  for_each_tile(context, x.numel(), kMaskTileSize, [&](int64_t first, int64_t count) {
    T buffer[kMaskTileSize];
    const T* src = input.read(first, count, buffer);
    prepare(first, count,
            Prefetcher(input.get_prefetch_address(first, count), output.get_address(first)),
            [&](auto transform) {
      output.write(first, count, buffer, [=](T* dst) {
        for_each_vector<T, kUnroll>(count, [=](int64_t i, auto lanes) {
          store(dst + i, transform(load(src + i, lanes), i, lanes), lanes);
        });
      });
    });
  });
}

}  // namespace rk
