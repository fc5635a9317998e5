// DropConnect with a mask for each sample, generated inside the matrix product. The kernels are
// bound by Philox, so each step generates one batch of bits (4 outputs by 64 inputs), and backward
// uses it for both gradients. No sum is split between threads, so results do not depend on the
// thread count.
#include <algorithm>

#include "cpu/parallel.h"
#include "cpu/random_bits.h"
#include "kernels.h"

namespace rk {
namespace {

constexpr int kRows = kBatchWords;
constexpr int kColumns = kWordBits;
constexpr int kSampleBlockSize = 32;  // samples that stay in cache during a pass over the weight

template <class T>
struct DropConnectArgs {
  const T *x, *weight;
  int64_t batch_size, out_features, in_features;
  int64_t row_groups;
  RandomBits random;
  Compute<T> scale;

  DropConnectArgs(const Tensor& x, const Tensor& weight, const Key& key, double p, int64_t offset)
      : x(x.as<T>()),
        weight(weight.as<T>()),
        batch_size(x.sizes[0]),
        out_features(weight.sizes[0]),
        in_features(weight.sizes[1]),
        row_groups(ceil_div(in_features, kGroupSize)),
        random(key, offset, p),
        scale(get_dropout_scale<Compute<T>>(p)) {}

  RK_INLINE void generate(uint64_t* keep_bits, int64_t sample, int64_t output,
                          int64_t column) const {
    random.generate_batch(
        keep_bits, (sample * out_features + output) * row_groups + column / kGroupSize, row_groups);
  }
};

// Returns `count` weights in the compute type. A 16-bit type is converted into `buffer`, once for a
// block of samples instead of once for each.
template <class T>
const Compute<T>* read_weights(const T* weights, int64_t count, std::vector<Compute<T>>& buffer) {
  if constexpr (std::is_same_v<T, Compute<T>>) {
    return weights;
  } else {
    buffer.resize(count);
    convert(buffer.data(), weights, count);
    return buffer.data();
  }
}

// Computes the masked dot products of one sample with the kRows rows of `weights`, of which the
// first is row `output` of the weight.
template <class T>
RK_INLINE void compute_masked_dots(const DropConnectArgs<T>& args, const Compute<T>* weights,
                                   int64_t sample, int64_t output, Compute<T>* dots) {
  const T* x = args.x + sample * args.in_features;
  const Compute<T>* rows[kRows];
  for (int row = 0; row < kRows; ++row) {
    rows[row] = weights + minimum<int64_t>(row, args.out_features - 1 - output) * args.in_features;
  }
  const auto ones = splat<Vector<T>>(1);
  Vector<T> sums[kRows] = {};
  for (int64_t column = 0; column < args.in_features; column += kColumns) {
    uint64_t keep_bits[kRows];
    args.generate(keep_bits, sample, output, column);
    const auto accumulate = [&](int64_t i, auto lanes) RK_INLINE_LAMBDA {
      const auto x_values = load(x + column + i, lanes);
      RK_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const auto products = load(rows[row] + column + i, lanes) * x_values;
        sums[row] += products * select_lanes(get_lane_bits<T>(keep_bits + row, i), ones);
      }
    };
    if (column + kColumns <= args.in_features) {
      for_each_vector<T>(kColumns, accumulate);
    } else {
      for_each_vector<T>(args.in_features - column, accumulate);
    }
  }
  for (int row = 0; row < kRows; ++row) dots[row] = sum_lanes(sums[row]);
}

template <class T>
void forward(Context context, const DropConnectArgs<T>& args, T* out, const T* bias,
             const RandomBits& bias_random) {
  const int64_t bias_count = bias ? args.batch_size * args.out_features : 0;
  const auto bias_keep_bits =
      allocate_scratch<uint64_t>(round_up(bias_count, kBatchBits) / kWordBits);
  bias_random.generate(bias_keep_bits.get(), 0, bias_count);

  const int64_t row_blocks = ceil_div(args.out_features, kRows);
  const int64_t task_count = ceil_div(args.batch_size, kSampleBlockSize) * row_blocks;
  const int64_t cost =
      minimum<int64_t>(args.batch_size, kSampleBlockSize) * kRows * args.in_features;
  parallel_for(context, task_count, cost, [&](int64_t begin, int64_t end) {
    std::vector<Compute<T>> buffer;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task / row_blocks * kSampleBlockSize;
      const int64_t output = task % row_blocks * kRows;
      const int rows = minimum<int64_t>(kRows, args.out_features - output);
      const auto weights =
          read_weights(args.weight + output * args.in_features, rows * args.in_features, buffer);
      Compute<T> biases[kRows] = {};
      for (int row = 0; bias && row < rows; ++row) biases[row] = to_compute(bias[output + row]);
      for (int64_t sample = first; sample < minimum(first + kSampleBlockSize, args.batch_size);
           ++sample) {
        Compute<T> dots[kRows];
        compute_masked_dots(args, weights, sample, output, dots);
        for (int row = 0; row < rows; ++row) {
          const uint64_t index = sample * args.out_features + output + row;
          if (bias) {
            dots[row] +=
                biases[row] * int(bias_keep_bits[index / kWordBits] >> index % kWordBits & 1);
          }
          out[index] = from_compute<T>(dots[row] * args.scale);
        }
      }
    }
  });
}

// kColumns contiguous values of one row, in the compute type.
template <class T>
struct Strip {
  static constexpr int kVectors = kColumns / kLanes<T>;
  Vector<T> vectors[kVectors] = {};

  void read(const T* src, int64_t count) {
    for_each_vector<T>(
        count, [&](int64_t i, auto lanes) { vectors[i / kLanes<T>] = load(src + i, lanes); });
  }

  void write(T* dst, int64_t count, Compute<T> scale) const {
    for_each_vector<T>(count, [&](int64_t i, auto lanes) {
      store(dst + i, vectors[i / kLanes<T>] * scale, lanes);
    });
  }
};

// Computes both gradients for kColumns input features. `grad_output` is in the compute type, and
// its rows are padded with zeros to a multiple of kRows.
template <class T>
void backward_strip(Context context, const DropConnectArgs<T>& args, const Compute<T>* grad_output,
                    int64_t column, T* grad_x, T* grad_weight) {
  const int64_t columns = minimum<int64_t>(kColumns, args.in_features - column);
  const int64_t padded_outputs = round_up(args.out_features, kRows);
  std::vector<Strip<T>> weights(padded_outputs), grad_weight_sums(padded_outputs);
  for (int64_t output = 0; output < args.out_features; ++output) {
    weights[output].read(args.weight + output * args.in_features + column, columns);
  }
  for (int64_t sample = 0; sample < args.batch_size; ++sample) {
    if (sample % kSampleBlockSize == 0) throw_if_interrupted(context);
    Strip<T> x_values, grad_x_sums;
    x_values.read(args.x + sample * args.in_features + column, columns);
    for (int64_t output = 0; output < padded_outputs; output += kRows) {
      uint64_t keep_bits[kRows];
      args.generate(keep_bits, sample, output, column);
      RK_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const auto grad_value =
            splat<Vector<T>>(grad_output[sample * padded_outputs + output + row]);
        const auto zero_or_nan = grad_value * 0;  // NaN if the gradient is not finite
        RK_UNROLL
        for (int i = 0; i < Strip<T>::kVectors; ++i) {
          const auto masked =
              select_lanes(get_lane_bits<T>(keep_bits + row, i * kLanes<T>), grad_value) +
              zero_or_nan;
          grad_x_sums.vectors[i] += masked * weights[output + row].vectors[i];
          grad_weight_sums[output + row].vectors[i] += masked * x_values.vectors[i];
        }
      }
    }
    if (grad_x) grad_x_sums.write(grad_x + sample * args.in_features + column, columns, args.scale);
  }
  for (int64_t output = 0; grad_weight && output < args.out_features; ++output) {
    grad_weight_sums[output].write(grad_weight + output * args.in_features + column, columns,
                                   args.scale);
  }
}

template <class T>
void backward(Context context, const DropConnectArgs<T>& args, const T* grad_output, T* grad_x,
              T* grad_weight) {
  const int64_t padded_outputs = round_up(args.out_features, kRows);
  std::vector<Compute<T>> padded_grad(args.batch_size * padded_outputs);
  for (int64_t sample = 0; sample < args.batch_size; ++sample) {
    for_each_vector<T>(args.out_features, [&](int64_t i, auto lanes) {
      store(&padded_grad[sample * padded_outputs + i],
            load(grad_output + sample * args.out_features + i, lanes), lanes);
    });
  }
  parallel_for(context, ceil_div(args.in_features, kColumns),
               args.batch_size * args.out_features * kColumns, [&](int64_t begin, int64_t end) {
    for (int64_t strip = begin; strip < end; ++strip) {
      backward_strip(context, args, padded_grad.data(), strip * kColumns, grad_x, grad_weight);
    }
  });
}

}  // namespace

void dropconnect(Context context, Tensor out, Tensor x, Tensor weight, OptionalTensor bias, Key key,
                 Probability p, int64_t offset, int64_t bias_offset) {
  dispatch_float(x.dtype, [&](auto element) {
    using T = decltype(element);
    forward(context, DropConnectArgs<T>(x, weight, key, p.get(), offset), out.as<T>(),
            get_data_or_null<T>(bias), RandomBits(key, bias_offset, p.get()));
  });
}

void dropconnect_backward(Context context, Tensor grad_x, Tensor grad_weight, Tensor grad_output,
                          Tensor x, Tensor weight, Key key, Probability p, int64_t offset) {
  dispatch_float(x.dtype, [&](auto element) {
    using T = decltype(element);
    backward(context, DropConnectArgs<T>(x, weight, key, p.get(), offset), grad_output.as<T>(),
             grad_x.numel() ? grad_x.as<T>() : nullptr,
             grad_weight.numel() ? grad_weight.as<T>() : nullptr);
  });
}

}  // namespace rk
