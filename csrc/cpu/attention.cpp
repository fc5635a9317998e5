// Softmax and dropout on a tile of attention scores that the preceding matrix product left in
// cache. The tile contains whole rows, so backward needs only the key from the forward pass.
#include "cpu/math.h"
#include "cpu/parallel.h"
#include "cpu/row_bits.h"
#include "cpu_kernels.h"

namespace rk {
namespace {

template <class C>
RK_INLINE void softmax_dropout_row(C* scores, C* grad_output, const void* keep_bits, C scale,
                                   int64_t count) {
  const C shift = get_softmax_shift(scores, count);
  Vector<C> total{};
  for_each_vector<C>(count, [=, &total](int64_t i, auto lanes) {
    const auto weights = fill_tail(exp_nonpositive(load(scores + i, lanes) - shift), lanes, 0);
    store(scores + i, weights, lanes);
    total += weights;
  });
  const C sum = sum_lanes(total), inverse_sum = sum == 0 ? 0 : 1 / sum;
  const auto scales = splat<Vector<C>>(scale * inverse_sum);
  const auto apply_dropout = [=](int64_t i, Vector<C> weights) {
    return weights * select_lanes(get_lane_bits<C>(keep_bits, i), scales);
  };
  if (!grad_output) {
    return for_each_vector<C>(count, [=](int64_t i, auto lanes) {
      store(scores + i, apply_dropout(i, load(scores + i, lanes)), lanes);
    });
  }
  Vector<C> dot_products{};
  for_each_vector<C>(count, [=, &dot_products](int64_t i, auto lanes) {
    dot_products += apply_dropout(i, load(scores + i, lanes)) * load(grad_output + i, lanes);
  });
  const C mean = sum_lanes(dot_products) * inverse_sum;
  for_each_vector<C>(count, [=](int64_t i, auto lanes) {
    const auto weights = load(scores + i, lanes), masked = apply_dropout(i, weights);
    store(grad_output + i, masked * load(grad_output + i, lanes) - weights * mean, lanes);
    store(scores + i, masked, lanes);
  });
}

}  // namespace

void softmax_dropout(Context context, Tensor scores, OptionalTensor grad_output, Key key,
                     Probability p, int64_t first_head, int64_t first_query, int64_t query_length,
                     int64_t key_length, bool causal, int64_t offset) {
  const int64_t tile_queries = scores.sizes[1], tile_keys = scores.sizes[2];
  const auto run_rows = [&](auto element) {
    using C = decltype(element);
    const C scale = get_dropout_scale<C>(p.get());
    parallel_for(context, scores.sizes[0] * tile_queries, 4 * tile_keys,
                 [&](int64_t begin, int64_t end) {
      RowMask mask(key, offset, p.get(), key_length);
      for (int64_t row = begin; row < end; ++row) {
        const int64_t head = first_head + row / tile_queries;
        const int64_t query = first_query + row % tile_queries;
        const int64_t visible_keys = causal ? minimum(query + 1, tile_keys) : tile_keys;
        C* weights = scores.as<C>() + row * tile_keys;
        C* grad_row = grad_output ? grad_output->as<C>() + row * tile_keys : nullptr;
        const void* keep_bits =
            mask.get_row_bits(head * query_length + query, visible_keys, Prefetcher());
        softmax_dropout_row(weights, grad_row, keep_bits, scale, visible_keys);
        std::fill(weights + visible_keys, weights + tile_keys, 0);
        if (grad_row) std::fill(grad_row + visible_keys, grad_row + tile_keys, 0);
      }
    });
  };
  scores.dtype == DType::kDouble ? run_rows(double{}) : run_rows(float{});
}

}  // namespace rk
