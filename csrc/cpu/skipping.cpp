// Skipped samples, as specified in regkernels/reference/skipping.py. Each task is one tile of one
// sample, and each tensor is read or written once.
#include <cmath>

#include "cpu/random_values.h"
#include "cpu/tiles.h"
#include "cpu_kernels.h"

namespace rk {
namespace {

constexpr int kTileSize = 4096;
constexpr double kCountTolerance = 1e-9;

// Calls body(sample, first, count) for each tile of each sample of `batch`, in parallel.
template <class Body>
void for_each_sample_tile(Context context, const Tensor& batch, Body body) {
  const int64_t sample_numel = batch.numel() / batch.sizes[0];
  const int64_t tile_count = ceil_div(sample_numel, kTileSize);
  parallel_for(context, batch.sizes[0] * tile_count, minimum<int64_t>(sample_numel, kTileSize),
               [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task % tile_count * kTileSize;
      body(task / tile_count, first, minimum<int64_t>(kTileSize, sample_numel - first));
    }
  });
}

// dst = residual + src * scale * weight. `residual` and `scale` may be null.
template <class In, class Out>
RK_NO_INLINE void scale_and_add(Out* dst, const Out* residual, const In* src,
                                const Compute<In>* scale, Compute<In> weight, int64_t count) {
  for_each_vector<In>(count, [=](int64_t i, auto lanes) {
    auto values = load(src + i, lanes);
    if (scale) values *= load(scale + i, lanes);
    values *= weight;
    if (residual) values += load(residual + i, lanes);
    store(dst + i, values, lanes);
  });
}

template <class In, class Out>
void gather_batch(Context context, const Tensor& out, const Tensor& x, const int64_t* indices,
                  const Compute<In>* weights, const IntArray& order) {
  const BatchView<In> src(x, order);
  const BatchView<Out> dst(out, order);
  for_each_sample_tile(context, out, [&](int64_t row, int64_t first, int64_t count) {
    In buffer[kTileSize];
    scale_and_add<In, Out>(dst[row] + first, nullptr,
                           read_tile(src[indices[row]], src.offset_calc, first, count, buffer),
                           nullptr, weights ? weights[row] : 1, count);
  });
}

template <class In, class Out>
void add_batch(Context context, const Tensor& out, const OptionalTensor& residual,
               const Tensor& update, const OptionalTensor& scale, const int64_t* rows,
               const Compute<In>* weights, const IntArray& order) {
  const BatchView<In> updates(update, order);
  const BatchView<Out> outputs(out, order), residuals(residual ? *residual : out, order);
  const Compute<In>* scales = get_data_or_null<Compute<In>>(scale);
  const int64_t width = scale ? scale->numel() : out.numel();
  for_each_sample_tile(context, out, [&](int64_t sample, int64_t first, int64_t count) {
    Out* dst = outputs[sample] + first;
    const int64_t row = rows[sample];
    if (row < 0) {
      if (residual) return gather(dst, residuals[sample], residuals.offset_calc, first, count);
      return void(std::fill_n(dst, count, Out{}));
    }
    In buffer[kTileSize];
    const In* src = read_tile(updates[row], updates.offset_calc, first, count, buffer);
    const Out* addend =
        residual ? read_tile(residuals[sample], residuals.offset_calc, first, count, dst) : nullptr;
    for (int64_t i = 0, column = first % width; i < count; i += width - column, column = 0) {
      scale_and_add(dst + i, addend ? addend + i : nullptr, src + i,
                    scales ? scales + column : nullptr, weights ? weights[row] : 1,
                    minimum(count - i, width - column));
    }
  });
}

}  // namespace

void sample_selection(Context, Tensor indices, Tensor rows, Tensor weights, Tensor permutation,
                      Key key, Probability p, bool rescale, int64_t offset) {
  const int64_t batch_size = rows.numel(), count = indices.numel();
  const double expected_count = (1 - p.get()) * batch_size;
  const int64_t last_position = maximum(std::ceil(expected_count - kCountTolerance), 1.0) - 1;
  const double excess = minimum(maximum(last_position + 1 - expected_count, 0.0), 1.0);
  uint64_t keep_bits[kBatchWords];
  RandomBits(key, offset, excess).generate(keep_bits, 0, 1);
  const int64_t kept_count = last_position + (keep_bits[0] & 1);

  int64_t* sample_rows = rows.as<int64_t>();
  for (int64_t i = 0; i < batch_size; ++i) sample_rows[permutation.as<int64_t>()[i]] = i;
  dispatch_float(weights.dtype, [&](auto element) {
    using C = Compute<decltype(element)>;
    const C scale = get_dropout_scale<C>(p.get(), rescale);
    for (int64_t sample = 0, row = 0; sample < batch_size; ++sample) {
      const int64_t position = sample_rows[sample];
      sample_rows[sample] = position < count ? row : -1;
      if (position >= count) continue;
      indices.as<int64_t>()[row] = sample;
      weights.as<C>()[row++] = position < kept_count ? scale : 0;
    }
  });
}

void gather_samples(Context context, Tensor out, Tensor x, Tensor indices, OptionalTensor weights,
                    const IntArray& order) {
  if (out.numel() == 0) return;
  dispatch_dtype_pair(out.dtype, x.dtype, [&](auto out_element, auto in_element) {
    using In = decltype(in_element);
    gather_batch<In, decltype(out_element)>(context, out, x, indices.as<int64_t>(),
                                            get_data_or_null<Compute<In>>(weights), order);
  });
}

void add_samples(Context context, Tensor out, OptionalTensor residual, Tensor update,
                 OptionalTensor scale, Tensor rows, OptionalTensor weights, const IntArray& order) {
  if (out.numel() == 0) return;
  dispatch_dtype_pair(update.dtype, out.dtype, [&](auto in_element, auto out_element) {
    using In = decltype(in_element);
    add_batch<In, decltype(out_element)>(context, out, residual, update, scale, rows.as<int64_t>(),
                                         get_data_or_null<Compute<In>>(weights), order);
  });
}

void add_samples_backward(Context context, Tensor grad_update, Tensor partials, Tensor grad_output,
                          Tensor update, Tensor scale, Tensor indices, Tensor weights) {
  const int64_t chunk_count = partials.sizes[0], width = scale.numel();
  const int64_t row_count = update.numel() / width, rows_per_sample = row_count / indices.numel();
  const int64_t chunk_rows = ceil_div(row_count, chunk_count);
  dispatch_dtype_pair(update.dtype, grad_output.dtype, [&](auto element, auto grad_element) {
    using T = decltype(element);
    using Grad = decltype(grad_element);
    using C = Compute<T>;
    parallel_for(context, chunk_count, chunk_rows * width, [&](int64_t begin, int64_t end) {
      std::fill_n(partials.as<C>() + begin * width, (end - begin) * width, 0);
      for (int64_t row = begin * chunk_rows; row < minimum(end * chunk_rows, row_count); ++row) {
        const int64_t sample = row / rows_per_sample;
        const int64_t grad_row = row + (indices.as<int64_t>()[sample] - sample) * rows_per_sample;
        const Grad* grad = grad_output.as<Grad>() + grad_row * width;
        const T* src = update.as<T>() + row * width;
        T* dst = grad_update.as<T>() + row * width;
        C* sums = partials.as<C>() + row / chunk_rows * width;
        const C *scales = scale.as<C>(), weight = weights.as<C>()[sample];
        for_each_vector<T>(width, [=](int64_t i, auto lanes) {
          const auto values = load(grad + i, lanes) * weight;
          store(sums + i, load(sums + i, lanes) + values * load(src + i, lanes), lanes);
          store(dst + i, values * load(scales + i, lanes), lanes);
        });
      }
    });
  });
}

}  // namespace rk
