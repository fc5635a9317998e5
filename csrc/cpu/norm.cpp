// Dropout, a residual add, and layer or RMS normalization. Each thread processes whole rows and
// keeps a row in L1 between passes, so each tensor is read or written once. Backward sums the
// weight gradient over fixed chunks of rows, so it does not depend on the thread count.
#include "cpu/masks.h"
#include "cpu/math.h"
#include "cpu/row_bits.h"
#include "cpu_kernels.h"

namespace rk {
namespace {

// Returns a row in the compute type, padded so that its tail can be accessed as a whole vector.
template <class C>
std::vector<C> make_padded_row(int64_t width) {
  return std::vector<C>(round_up(width, kLanes<C>));
}

// Each pass over a row, including mask generation, prefetches one or two of the tensors, so that
// memory accesses overlap all of the computation.
template <class... T>
RK_INLINE void prefetch_ahead(const T*... addresses) {
  (__builtin_prefetch(reinterpret_cast<const char*>(addresses) + 4096), ...);
}

// T, R and N are the element types of x, of the residual and the sum, and of the norm.
template <class T, class R, class N>
void forward(Context context, const Operand<N>& normed, const Operand<R>& summed,
             const Tensor& stats, const Operand<T>& x, const Operand<R>& residual,
             const Tensor& weight, const OptionalTensor& bias, const OptionalKey& key, double p,
             double eps, bool centered, int64_t offset) {
  using C = Compute<T>;
  const int64_t width = weight.numel();
  const std::vector<C> weights = to_compute_vector<C>(weight);
  const std::vector<C> biases = bias ? to_compute_vector<C>(bias) : make_padded_row<C>(width);
  const auto scales = splat<Vector<T>>(key ? get_dropout_scale<C>(p) : 1);
  const Prefetcher prefetcher(summed.offset_calc.is_flat() ? summed.data : nullptr);
  parallel_for(context, stats.sizes[0], 2 * width, [&](int64_t begin, int64_t end) {
    RowMask mask(key, offset, p, width);
    const auto x_buffer = allocate_scratch<T>(width);
    const auto residual_buffer = allocate_scratch<R>(width);
    std::vector<C> row_buffer = make_padded_row<C>(width);
    for (int64_t row = begin; row < end; ++row) {
      const void* keep_bits = mask.get_row_bits(row, width, prefetcher);
      const T* src = x.read(row * width, width, x_buffer.get());
      const R* residual_row = residual.read(row * width, width, residual_buffer.get());
      R* sums = summed.get_address(row * width);
      C* values = row_buffer.data();

      Vector<T> total{}, squares{};
      for_each_vector<T>(width, [=, &total](int64_t i, auto lanes) {
        prefetch_ahead(src + i, residual_row + i);
        const auto masked =
            load(src + i, lanes) * select_lanes(get_lane_bits<T>(keep_bits, i), scales);
        const auto sum = masked + load(residual_row + i, lanes);
        store(sums + i, sum, lanes);
        // Normalize the rounded sum, because backward only has access to that.
        const auto rounded = round_to<R>(sum);
        store(values + i, rounded);
        total += rounded;
      });
      const C mean_estimate = centered ? sum_lanes(total) / width : 0;
      Vector<T> deviation_sums{};
      for_each_vector<T>(width, [=, &squares, &deviation_sums](int64_t i, auto lanes) {
        const auto deviation = fill_tail(load(values + i) - mean_estimate, lanes, 0);
        deviation_sums += deviation;
        squares += deviation * deviation;
      });
      // The sum of the deviations corrects the rounding error of a large mean.
      const C correction = centered ? sum_lanes(deviation_sums) / width : 0;
      const C mean = mean_estimate + correction;
      const C variance = maximum<C>(sum_lanes(squares) / width - correction * correction, 0);
      const C rstd = 1 / std::sqrt(variance + C(eps));
      stats.as<C>()[2 * row] = mean;
      stats.as<C>()[2 * row + 1] = rstd;
      N* dst = normed.get_address(row * width);
      for_each_vector<T>(width, [=, weight_data = weights.data(), bias_data = biases.data()](
                                    int64_t i, auto lanes) {
        prefetch_ahead(dst + i);
        store(dst + i,
              (load(values + i) - mean) * rstd * load(weight_data + i) + load(bias_data + i),
              lanes);
      });
    }
  });
}

template <class T, class R, class N>
void backward(Context context, const Tensor& grad_x, const Tensor& grad_residual,
              const Tensor& partials, const Operand<N>& grad_normed, const Operand<R>& grad_summed,
              const Operand<R>& summed, const Tensor& stats, const Tensor& weight,
              const OptionalKey& key, double p, bool centered, int64_t offset) {
  using C = Compute<T>;
  const int64_t width = weight.numel(), row_count = stats.sizes[0], chunk_count = partials.sizes[0];
  const int64_t chunk_rows = ceil_div(row_count, chunk_count);
  const std::vector<C> weights = to_compute_vector<C>(weight);
  const auto scales = splat<Vector<T>>(key ? get_dropout_scale<C>(p) : 1);
  const Prefetcher prefetcher(grad_summed.offset_calc.is_flat() ? grad_summed.data : nullptr,
                              grad_residual.as<R>());
  parallel_for(context, chunk_count, 2 * chunk_rows * width, [&](int64_t begin, int64_t end) {
    RowMask mask(key, offset, p, width);
    const auto normed_buffer = allocate_scratch<N>(width);
    const auto summed_buffers = allocate_scratch<R>(2 * width);
    std::vector<C> weight_sums = make_padded_row<C>(width), bias_sums = weight_sums;
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      for (int64_t row = chunk * chunk_rows; row < minimum((chunk + 1) * chunk_rows, row_count);
           ++row) {
        const void* keep_bits = mask.get_row_bits(row, width, prefetcher);
        const N* grad_normed_row = grad_normed.read(row * width, width, normed_buffer.get());
        const R* sums = summed.read(row * width, width, &summed_buffers[0]);
        const R* grad_summed_row = grad_summed.read(row * width, width, &summed_buffers[width]);
        const C mean = stats.as<C>()[2 * row], rstd = stats.as<C>()[2 * row + 1];
        const C* weight_data = weights.data();

        Vector<T> grad_sums{}, grad_x_hat_sums{};
        for_each_vector<T>(width, [&, grad_normed_row, sums, grad_weight = weight_sums.data(),
                                   grad_bias = bias_sums.data()](int64_t i, auto lanes) {
          prefetch_ahead(grad_normed_row + i, sums + i);
          const auto grad = load(grad_normed_row + i, lanes);
          const auto x_hat = (load(sums + i, lanes) - mean) * rstd;
          store(grad_weight + i, load(grad_weight + i) + grad * x_hat);
          store(grad_bias + i, load(grad_bias + i) + grad);
          grad_sums += grad * load(weight_data + i);
          grad_x_hat_sums += grad * load(weight_data + i) * x_hat;
        });
        const C grad_mean = centered ? sum_lanes(grad_sums) / width : 0;
        const C grad_x_hat_mean = sum_lanes(grad_x_hat_sums) / width;
        T* grad_x_row = grad_x.as<T>() + row * width;
        R* grad_residual_row = grad_residual.as<R>() + row * width;
        for_each_vector<T>(width, [=](int64_t i, auto lanes) {
          prefetch_ahead(grad_x_row + i);
          const auto x_hat = (load(sums + i, lanes) - mean) * rstd;
          auto grad = (load(grad_normed_row + i, lanes) * load(weight_data + i) - grad_mean -
                       x_hat * grad_x_hat_mean) *
                      rstd;
          if (grad_summed_row) grad += load(grad_summed_row + i, lanes);
          store(grad_residual_row + i, grad, lanes);
          store(grad_x_row + i, grad * select_lanes(get_lane_bits<T>(keep_bits, i), scales), lanes);
        });
      }
      C* partial = partials.as<C>() + 2 * chunk * width;
      for (std::vector<C>* sums : {&weight_sums, &bias_sums}) {
        partial = std::copy_n(sums->begin(), width, partial);
        std::fill(sums->begin(), sums->end(), 0);
      }
    }
  });
}

// Calls `body` with an element of each dtype. `normed` must equal `x` or `summed`.
template <class Body>
void dispatch_norm_dtypes(DType x, DType summed, DType normed, Body body) {
  dispatch_dtype_pair(x, summed, [&](auto x_element, auto summed_element) {
    if (normed == x) return body(x_element, summed_element, x_element);
    if (normed == summed) return body(x_element, summed_element, summed_element);
    throw std::invalid_argument("the dtype of normed must be that of x or that of summed");
  });
}

}  // namespace

void add_norm(Context context, Tensor normed, Tensor summed, Tensor stats, Tensor x,
              Tensor residual, Tensor weight, OptionalTensor bias, OptionalKey key, Probability p,
              double eps, bool centered, const IntArray& order, int64_t offset) {
  dispatch_norm_dtypes(x.dtype, residual.dtype, normed.dtype, [&](auto t, auto r, auto n) {
    forward<decltype(t), decltype(r), decltype(n)>(context, {normed, order}, {summed, order}, stats,
                                                   {x, order}, {residual, order}, weight, bias, key,
                                                   p.get(), eps, centered, offset);
  });
}

void add_norm_backward(Context context, Tensor grad_x, Tensor grad_residual, Tensor partials,
                       Tensor grad_normed, OptionalTensor grad_summed, Tensor summed, Tensor stats,
                       Tensor weight, OptionalKey key, Probability p, bool centered,
                       const IntArray& order, int64_t offset) {
  dispatch_norm_dtypes(grad_x.dtype, summed.dtype, grad_normed.dtype, [&](auto t, auto r, auto n) {
    backward<decltype(t), decltype(r), decltype(n)>(
        context, grad_x, grad_residual, partials, {grad_normed, order}, {grad_summed, order},
        {summed, order}, stats, weight, key, p.get(), centered, offset);
  });
}

}  // namespace rk
