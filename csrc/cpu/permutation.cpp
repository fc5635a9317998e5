#include "cpu/permutation.h"

#include <numeric>
#include <sstream>

#include "cpu/parallel.h"

namespace rk {
namespace {

// A stable partition into 2^bits buckets, by the bits below the top `skipped_bits`. `ends` receives
// the end index of each bucket.
template <class GetItem>
void partition_items(uint64_t* buckets, IntArray& ends, int64_t count, int skipped_bits, int bits,
                     GetItem get_item) {
  ends.assign((size_t{1} << bits) + 1, 0);
  const auto get_bucket = [=](uint64_t item) { return item << skipped_bits >> 1 >> (63 - bits); };
  int64_t* const next = ends.data();
  for (int64_t i = 0; i < count; ++i) ++next[get_bucket(get_item(i)) + 1];
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  for (int64_t i = 0; i < count; ++i) buckets[next[get_bucket(get_item(i))]++] = get_item(i);
  ends.pop_back();
}

}  // namespace

// A two-level radix sort followed by insertion sort. An item is the top bits of a key above the
// sample's index. The first level makes buckets that fit in cache, and the second makes buckets
// that rarely contain more than one item.
void replace_with_ranks(Context context, int64_t* sort_keys, int64_t count) {
  constexpr int kCachedBits = 10;
  int bits = 0;
  while ((int64_t{1} << bits) < count) ++bits;
  const int coarse_bits = maximum(bits - kCachedBits, 0);
  const int fine_bits = minimum(bits - coarse_bits + 1, maximum(64 - bits - coarse_bits, 0));
  const uint64_t index_mask = (uint64_t{1} << bits) - 1;
  const auto precedes = [=](uint64_t a, uint64_t b) {
    return (a ^ b) > index_mask ? a < b : sort_keys[a & index_mask] < sort_keys[b & index_mask];
  };
  const auto buckets = allocate_scratch<uint64_t>(count);
  IntArray ends;
  partition_items(buckets.get(), ends, count, 0, coarse_bits,
                  [=](int64_t i) { return (uint64_t(sort_keys[i]) << 1 & ~index_mask) | i; });
  parallel_for(context, ends.size(), 8 << fine_bits, [&](int64_t first_bucket, int64_t end_bucket) {
    std::vector<uint64_t> sorted;
    IntArray fine_ends;
    for (int64_t bucket = first_bucket; bucket < end_bucket; ++bucket) {
      const int64_t begin = bucket ? ends[bucket - 1] : 0, size = ends[bucket] - begin;
      sorted.resize(size);
      partition_items(sorted.data(), fine_ends, size, coarse_bits, fine_bits,
                      [items = buckets.get() + begin](int64_t i) { return items[i]; });
      for (int64_t position = 1; position < size; ++position) {
        for (int64_t i = position; i > 0 && precedes(sorted[i], sorted[i - 1]); --i) {
          std::swap(sorted[i], sorted[i - 1]);
        }
      }
      for (int64_t position = 0; position < size; ++position) {
        sort_keys[sorted[position] & index_mask] = begin + position;
      }
    }
  });
}

void check_fixed_params(const FixedMixupParams& fixed, int64_t sample_count) {
  const auto throw_invalid_argument = [](const char* requirement, auto value) {
    std::ostringstream message;
    message << requirement << ", got " << value;
    throw std::invalid_argument(message.str());
  };
  std::vector<bool> seen(fixed.perm ? sample_count : 0);
  for (int64_t sample = 0; fixed.perm && sample < sample_count; ++sample) {
    const int64_t partner = fixed.get_partner(sample);
    if (partner < 0 || partner >= sample_count || seen[partner]) {
      throw_invalid_argument("perm must contain each index of the batch exactly once", partner);
    }
    seen[partner] = true;
  }
  for (int64_t sample = 0; fixed.has_lam && sample < sample_count; ++sample) {
    if (!fixed.is_lam_valid(sample)) {
      throw_invalid_argument("lam must be between 0 and 1", fixed.lam[sample]);
    }
  }
}

void check_permutation(const int64_t* partner, int64_t count) {
  std::vector<bool> seen(count);
  for (int64_t sample = 0; sample < count; ++sample) {
    if (partner[sample] < 0 || partner[sample] >= count || seen[partner[sample]]) {
      throw std::invalid_argument("perm must be a permutation of the batch indices, got " +
                                  std::to_string(partner[sample]));
    }
    seen[partner[sample]] = true;
  }
}

IntArray get_cycle_order(const int64_t* partner, int64_t count) {
  check_permutation(partner, count);
  IntArray sample_order;
  sample_order.reserve(count);
  std::vector<bool> seen(count);
  for (int64_t start = 0; start < count; ++start) {
    if (seen[start]) continue;
    int64_t sample = start;
    do {
      seen[sample] = true;
      sample_order.push_back(sample);
      sample = partner[sample];
    } while (sample != start);
  }
  return sample_order;
}

}  // namespace rk
