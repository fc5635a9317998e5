// Mixup. Each thread follows the permutation's cycles through one tile of every sample, so a tile
// that was read as a partner is still in cache when it is blended: one read and one write per
// element. In place, only the first tile of each cycle (its leader) must be saved.
#include "core/mixup.h"

#include <memory>

#include "cpu/permutation.h"
#include "cpu/random_values.h"
#include "cpu/tiles.h"
#include "kernels.h"

namespace rk {
namespace {

constexpr int64_t kBlendTileSize = 1 << 14;

// Not inlined, so that all callers use the same fused multiply-add and round identically.
template <class T>
RK_NO_INLINE void blend_run(T* mixed, const T* self_data, const T* partner_data,
                            BlendWeights<Compute<T>> weights, int64_t count) {
  for_each_vector<T>(count, [=](int64_t i, auto lanes) {
    __builtin_prefetch(reinterpret_cast<const char*>(partner_data + i) + 2048);
    __builtin_prefetch(reinterpret_cast<const char*>(mixed + i) + 2048);
    store(mixed + i,
          load(self_data + i, lanes) * weights.self_weight +
              load(partner_data + i, lanes) * weights.partner_weight,
          lanes);
  });
}

// Samples up to this size span only a few cache lines, so following the cycles would stall on each
// one.
constexpr int64_t kMaxSequentialWidth = 256;

// Blends samples in index order. Consecutive samples with equal weights are blended as one run.
template <class T>
void blend_sequentially(Context context, const BatchView<T>& dst, const BatchView<T>& src,
                        int64_t sample_count, int64_t width, const int64_t* partners,
                        const float* lam, bool transposed) {
  constexpr int64_t kPrefetchDistance = 16, kMaxRunLength = 4 * kMaxSequentialWidth;
  check_permutation(partners, sample_count);
  const int64_t max_run_samples =
      dst.stride == width && src.stride == width ? kMaxRunLength / width : 1;
  parallel_for(context, sample_count, width + 8, [=](int64_t begin, int64_t end) {
    const T zeros[kMaxRunLength] = {};
    T partner_rows[kMaxRunLength];
    for (int64_t first = begin, sample = begin; first < end; first = sample) {
      const BlendWeights<Compute<T>> weights(lam, first, partners[first], transposed);
      T* partner_data = partner_rows;
      for (const int64_t last = minimum(first + max_run_samples, end); sample < last;
           ++sample, partner_data += width) {
        const BlendWeights<Compute<T>> next(lam, sample, partners[sample], transposed);
        if (sample > first && (next.self_weight != weights.self_weight ||
                               next.partner_weight != weights.partner_weight))
          break;
        __builtin_prefetch(src[partners[minimum(sample + kPrefetchDistance, end - 1)]]);
        copy_run(partner_data, 1, src[partners[sample]], 1, width);
      }
      blend_run(dst[first], weights.self_weight == 0 ? zeros : src[first],
                weights.partner_weight == 0 ? zeros : partner_rows, weights,
                partner_data - partner_rows);
    }
  });
}

template <class T>
void blend_batch(Context context, const Tensor& out, const Tensor& x, const int64_t* partners,
                 const float* lam, bool transposed, const IntArray& order) {
  const BatchView<T> src(x, order), dst(out, order);
  const int64_t sample_count = x.sizes[0], width = x.numel() / sample_count;
  const bool in_place = out.data == x.data;
  if (!in_place && width <= kMaxSequentialWidth && src.offset_calc.is_flat() &&
      dst.offset_calc.is_flat()) {
    return blend_sequentially(context, dst, src, sample_count, width, partners, lam, transposed);
  }
  const IntArray sample_order = get_cycle_order(partners, sample_count);

  // In place, threads cannot share a cycle, so each thread needs at least one tile.
  const int64_t min_tile_count =
      round_up(ceil_div(width, kBlendTileSize), in_place ? context.thread_count : 1);
  const int64_t tile_size = round_up(ceil_div(width, min_tile_count), 64);
  const int64_t tile_count = ceil_div(width, tile_size);
  const int64_t steps_per_task = in_place ? sample_count : 1;

  const auto blend_steps = [&](int64_t begin, int64_t end) {
    const auto buffers = allocate_scratch<T>(3 * tile_size);
    T* self_buffer = &buffers[0];
    T* partner_buffer = &buffers[tile_size];
    T* saved_leader = &buffers[2 * tile_size];
    std::unique_ptr<T[]> zeros;
    int64_t cycle_start = -1;
    for (int64_t step = begin * steps_per_task; step < end * steps_per_task; ++step) {
      const int64_t first = step / sample_count * tile_size;
      const int64_t count = minimum(tile_size, width - first);
      const int64_t sample = sample_order[step % sample_count], partner = partners[sample];
      if (in_place && cycle_start < 0) {
        cycle_start = sample;
        gather(saved_leader, src[sample], src.offset_calc, first, count);
      }
      const T* self_data = read_tile(src[sample], src.offset_calc, first, count, self_buffer);
      const T* partner_data = saved_leader;
      if (partner == cycle_start) {
        cycle_start = -1;
      } else {
        partner_data = read_tile(src[partner], src.offset_calc, first, count, partner_buffer);
      }
      const BlendWeights<Compute<T>> weights(lam, sample, partner, transposed);
      if (weights.self_weight == 0 || weights.partner_weight == 0) {
        if (!zeros) zeros = std::make_unique<T[]>(tile_size);
        if (weights.self_weight == 0) self_data = zeros.get();
        if (weights.partner_weight == 0) partner_data = zeros.get();
      }
      write_tile(dst[sample], dst.offset_calc, first, count, self_buffer,
                 [=](T* mixed) { blend_run(mixed, self_data, partner_data, weights, count); });
    }
  };
  parallel_for(context, tile_count * sample_count / steps_per_task, steps_per_task * tile_size,
               blend_steps);
}

}  // namespace

void sample_mixup(Context context, Tensor perm, Tensor lam, Key key, OptionalTensor fixed_perm,
                  std::optional<ScalarOrTensor> fixed_lam, double alpha, bool per_sample,
                  bool compute_ranks, int64_t offset) {
  constexpr int kTileSize = 256;
  const FixedMixupParams fixed(fixed_perm, fixed_lam);
  const int64_t count = perm.numel();
  check_fixed_params(fixed, count);
  const float batch_lam = sample_symmetric_beta(RandomStream(key, offset).generate(0), alpha);
  parallel_for(context, ceil_div(count, kTileSize), kTileSize * (per_sample ? 64 : 4),
               [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kTileSize; first < end * kTileSize; first += kTileSize) {
      const int size = minimum<int64_t>(kTileSize, count - first);
      PhiloxWords<uint32_t> words[kTileSize];
      RandomValues(key, offset).generate_groups(words, first, size);
      for (int i = 0; i < size; ++i) {
        lam.as<float>()[first + i] = fixed.has_lam ? fixed.lam[first + i]
                                     : per_sample  ? sample_symmetric_beta(words[i], alpha)
                                                   : batch_lam;
        perm.as<int64_t>()[first + i] =
            fixed.perm ? fixed.get_partner(first + i) : get_sort_key(words[i]);
      }
    }
  });
  if (compute_ranks && !fixed.perm) replace_with_ranks(context, perm.as<int64_t>(), count);
}

void blend(Context context, Tensor out, Tensor x, Tensor partner, Tensor lam, bool transposed,
           const IntArray& order) {
  if (x.numel() == 0) return;
  dispatch_float_or_byte(x.dtype, [&](auto element) {
    blend_batch<decltype(element)>(context, out, x, partner.as<int64_t>(), lam.as<float>(),
                                   transposed, order);
  });
}

}  // namespace rk
