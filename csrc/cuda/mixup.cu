// Mixup. Out of place, each thread blends packs of a sample with those of its partner. The block
// order makes the second read hit in L2, so DRAM traffic is one read and one write per element. In
// place, the threads of the lowest sample index of each permutation cycle (its leader) each process
// one pack around the whole cycle.
#include "core/mixup.h"
#include "cuda/batch.cuh"

// These assertions validate user input, so they are enabled in every build.
#undef NDEBUG
#include <cassert>

namespace rk {
namespace {

constexpr int kThreads = 256;

struct SampleMixupArgs {
  int64_t* perm;
  float* lam;
  Key key;
  int64_t offset, sample_count;
  double alpha;
  bool per_sample, compute_ranks;
  FixedMixupParams fixed;
};

// Each thread ranks its sort key against all others, which the block generates one tile at a time.
// A fixed perm is used as the sort keys: it is a permutation if each value equals its rank.
__global__ void __launch_bounds__(kThreads) sample_mixup_kernel(const SampleMixupArgs args) {
  __shared__ int64_t sort_keys[kThreads];
  const RandomStream stream(args.key, args.offset);
  const FixedMixupParams& fixed = args.fixed;
  const auto get_key_of_sample = [&](int64_t sample) {
    return fixed.perm ? fixed.get_partner(minimum(sample, args.sample_count - 1))
                      : get_sort_key(stream.generate(sample));
  };
  const int64_t sample = get_global_thread_index(), sort_key = get_key_of_sample(sample);
  int64_t rank = 0;
  for (int64_t tile = 0; args.compute_ranks && tile < args.sample_count; tile += kThreads) {
    sort_keys[threadIdx.x] = get_key_of_sample(tile + threadIdx.x);
    __syncthreads();
    const int count = int(minimum<int64_t>(kThreads, args.sample_count - tile));
    for (int i = 0; i < count; ++i) {
      rank += tile + i < sample ? sort_keys[i] <= sort_key : sort_keys[i] < sort_key;
    }
    __syncthreads();
  }
  if (sample >= args.sample_count) return;
  assert((!fixed.perm || !args.compute_ranks || rank == sort_key) &&
         "perm must contain each index of the batch exactly once");
  assert((!fixed.has_lam || fixed.is_lam_valid(sample)) && "lam must be between 0 and 1");
  args.perm[sample] = args.compute_ranks ? rank : sort_key;
  args.lam[sample] = fixed.has_lam ? float(fixed.lam[sample])
                                   : sample_symmetric_beta(
                                         stream.generate(args.per_sample ? sample : 0), args.alpha);
}

template <class T, class Layout>
struct BlendArgs {
  BatchOperand<T, Layout> out, x;
  BatchGrid grid;
  const int64_t* partners;
  const float* lam;
  bool transposed;

  // sample_mixup asserts that `partners` is a permutation. This keeps invalid indices in bounds.
  RK_DEVICE int64_t get_partner(int64_t sample) const {
    const int64_t partner = partners[sample];
    return uint64_t(partner) < uint64_t(grid.sample_count) ? partner : sample;
  }

  RK_DEVICE Pack<T> blend_packs(int64_t sample, int64_t partner, const Pack<T>& self_pack,
                                const Pack<T>& partner_pack) const {
    const BlendWeights<Compute<T>> weights(lam, sample, partner, transposed);
    ComputePack<T> mixed = widen(weights.self_weight == 0 ? Pack<T>{} : self_pack);
    const ComputePack<T> partner_values =
        widen(weights.partner_weight == 0 ? Pack<T>{} : partner_pack);
    RK_UNROLL
    for (int i = 0; i < kPackSize; ++i) {
      // An explicit fma makes the in-place and out-of-place kernels round identically.
      mixed.values[i] = fma(mixed.values[i], weights.self_weight,
                            partner_values.values[i] * weights.partner_weight);
    }
    return narrow(mixed);
  }
};

template <class T, class Layout>
__global__ void __launch_bounds__(kBatchThreads)
    blend_kernel(const __grid_constant__ BlendArgs<T, Layout> args) {
  constexpr int kPacks = kBatchPacks<T, Layout>;
  const int64_t sample = args.grid.get_sample_index(), width = args.grid.width;
  if (sample >= args.grid.sample_count) return;
  const int64_t partner = args.get_partner(sample);
  Pack<T> self_pack[kPacks] = {}, partner_pack[kPacks] = {};
  RK_UNROLL
  for (int i = 0; i < kPacks; ++i) {
    const int64_t first = args.grid.get_first_element(i);
    if (first >= width) break;
    self_pack[i] = args.x.read(sample, first, get_pack_length(first, width));
    partner_pack[i] = args.x.read(partner, first, get_pack_length(first, width));
  }
  RK_UNROLL
  for (int i = 0; i < kPacks; ++i) {
    const int64_t first = args.grid.get_first_element(i);
    if (first >= width) break;
    args.out.write(sample, first, get_pack_length(first, width),
                   args.blend_packs(sample, partner, self_pack[i], partner_pack[i]));
  }
}

template <class T, class Layout>
__global__ void __launch_bounds__(kBatchThreads)
    blend_cycles_kernel(const __grid_constant__ BlendArgs<T, Layout> args) {
  // A long cycle leaves few threads active, so each thread keeps several loads in flight.
  constexpr int kLoadsInFlight =
      std::is_same_v<Layout, Dense> ? minimum<int>(8, 16 / sizeof(T)) : 1;
  const int64_t leader = args.grid.get_sample_index(), first = args.grid.get_first_element();
  if (leader >= args.grid.sample_count || first >= args.grid.width) return;
  const int count = get_pack_length(first, args.grid.width);

  int64_t length = 1;
  for (int64_t sample = args.get_partner(leader); sample != leader;
       sample = args.get_partner(sample)) {
    if (sample < leader || ++length > args.grid.sample_count) return;
  }

  const Pack<T> saved_leader = args.x.read(leader, first, count);
  Pack<T> self_pack = saved_leader;
  int64_t sample = leader;
  for (int64_t remaining = length - 1; remaining > 0; remaining -= kLoadsInFlight) {
    int64_t partners[kLoadsInFlight];
    Pack<T> partner_values[kLoadsInFlight] = {};
    RK_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      partners[i] = args.get_partner(i == 0 ? sample : partners[i - 1]);
      if (i < remaining) partner_values[i] = args.x.read(partners[i], first, count);
    }
    RK_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (i >= remaining) break;
      args.out.write(sample, first, count,
                     args.blend_packs(sample, partners[i], self_pack, partner_values[i]));
      sample = partners[i];
      self_pack = partner_values[i];
    }
  }
  args.out.write(sample, first, count, args.blend_packs(sample, leader, self_pack, saved_leader));
}

template <class T, class Layout>
void launch_blend(Context context, const BatchOperand<T, Layout>& out,
                  const BatchOperand<T, Layout>& x, const Tensor& batch, const Tensor& partner,
                  const Tensor& lam, bool transposed) {
  const bool in_place = out.data == x.data;
  const BatchGrid grid(batch, in_place ? 1 : kBatchPacks<T, Layout>);
  launch_kernel(context, in_place ? blend_cycles_kernel<T, Layout> : blend_kernel<T, Layout>,
                grid.get_block_count(), grid.get_block_dim(),
                {out, x, grid, partner.as<int64_t>(), lam.as<float>(), transposed});
}

}  // namespace

void sample_mixup(Context context, Tensor perm, Tensor lam, Key key, OptionalTensor fixed_perm,
                  std::optional<ScalarOrTensor> fixed_lam, double alpha, bool per_sample,
                  bool compute_ranks, int64_t offset) {
  launch_kernel(context, sample_mixup_kernel, ceil_div(perm.numel(), kThreads), kThreads,
                {perm.as<int64_t>(), lam.as<float>(), key, offset, perm.numel(), alpha, per_sample,
                 compute_ranks, FixedMixupParams(fixed_perm, fixed_lam)});
}

void blend(Context context, Tensor out, Tensor x, Tensor partner, Tensor lam, bool transposed,
           const IntArray& order) {
  dispatch_batch(out, x, order, [&](const auto& dst, const auto& src) {
    launch_blend(context, dst, src, x, partner, lam, transposed);
  });
}

}  // namespace rk
