// Fractional max pooling and stochastic pooling. Each thread processes whole planes. For a row of
// outputs, it pools a window at every column using whole vectors, and then selects the columns
// where windows start. Backward accumulates within a plane in a fixed order, so it is
// deterministic.
#include "cpu/random_values.h"
#include "cpu/tiles.h"
#include "cpu_kernels.h"

namespace rk {
namespace {

constexpr int kAxes = 3;

// Views [N, C, H, W] as [N, C, 1, H, W]. Creating this view in Python would take longer than a
// small kernel.
struct Tensor5d : Tensor {
  explicit Tensor5d(const Tensor& tensor) : Tensor(tensor) {
    if (rank == 2 + kAxes) return;
    for (int dim = 0; dim < rank; ++dim) {
      padded_sizes[dim + (dim >= 2)] = sizes[dim];
      padded_strides[dim + (dim >= 2)] = strides[dim];
    }
    rank = 2 + kAxes, sizes = padded_sizes, strides = padded_strides;
  }
  Tensor5d(const Tensor5d&) = delete;

  int64_t padded_sizes[2 + kAxes] = {0, 0, 1}, padded_strides[2 + kAxes] = {};
};

// The planes of a tensor [N, C, D, H, W].
template <class T>
struct Planes {
  T* data;
  OffsetCalculator starts, offset_calc;
  int64_t size;

  explicit Planes(const Tensor& tensor)
      : data(tensor.as<T>()),
        starts(2, tensor.sizes, tensor.strides),
        offset_calc(kAxes, tensor.sizes + 2, tensor.strides + 2),
        size(tensor.sizes[2] * tensor.sizes[3] * tensor.sizes[4]) {}

  T* operator[](int64_t plane) const { return data + starts.locate(plane).offset; }
};

// The pooling windows of one plane, as offsets in the contiguous plane.
class Windows {
 public:
  Windows(const Tensor& input, const Tensor& output, const OptionalKey& key,
          const OptionalTensor& samples, const IntArray& window, const IntArray& strides,
          int64_t offset)
      : extents_(input.sizes + 2),
        key_(key),
        samples_(samples),
        window_(window),
        strides_(strides),
        offset_(offset) {
    for (int axis = 0; axis < kAxes; ++axis) starts_[axis].resize(output.sizes[2 + axis]);
    for (int64_t d = 0; d < window[0]; ++d) {
      for (int64_t h = 0; h < window[1]; ++h) {
        for (int64_t w = 0; w < window[2]; ++w) {
          taps.push_back((d * extents_[1] + h) * extents_[2] + w);
        }
      }
    }
  }

  IntArray taps;
  const std::vector<int32_t>& get_column_starts() const { return starts_[2]; }

  // Calls visit(index of the row's first output, offset of its windows' corner at column 0).
  template <class Visit>
  RK_INLINE void for_each_row(int64_t plane, Visit visit) {
    compute_starts(plane);
    int64_t index = 0;
    for (const int64_t d : starts_[0]) {
      for (const int64_t h : starts_[1]) {
        visit(index, (d * extents_[1] + h) * extents_[2]);
        index += get_column_starts().size();
      }
    }
  }

 private:
  RK_NO_INLINE void compute_starts(int64_t plane) {
    PhiloxWords<uint32_t> words{};
    if (strides_.empty() && !samples_) words = RandomStream(*key_, offset_).generate(plane);
    for (int axis = 0; axis < kAxes; ++axis) {
      int32_t* starts = starts_[axis].data();
      const int32_t count = starts_[axis].size(), last = extents_[axis] - window_[axis];
      if (!strides_.empty()) {
        for (int32_t i = 0; i < count; ++i) starts[i] = i * strides_[axis];
        continue;
      }
      const float u = samples_ ? samples_->as<float>()[plane * kAxes + axis]
                               : (words.word[axis] >> 8) * 0x1p-24f;
      const float step = float(last) / float(maximum(count - 1, 1));
      const int32_t origin = int32_t(u * step);
      for (int32_t i = 0; i < count; ++i) {
        starts[i] = minimum(int32_t((i + u) * step) - origin, last);
      }
      starts[count - 1] = last;
    }
  }

  const int64_t* extents_;
  const OptionalKey& key_;
  const OptionalTensor& samples_;
  const IntArray &window_, &strides_;
  int64_t offset_;
  std::vector<int32_t> starts_[kAxes];
};

template <class V>
struct Selection {
  V value, tap;
};

// Selects the first maximum, or the last NaN, as PyTorch does.
template <class T, class Lanes>
RK_INLINE Selection<Vector<T>> select_max(const T* corner, const IntArray& taps, Lanes lanes) {
  Selection<Vector<T>> best = {load(corner, lanes), {}};
  Vector<T> tap{};
  for (size_t i = 1; i < taps.size(); ++i) {
    tap += 1;
    const auto values = load(corner + taps[i], lanes);
    best.tap = values > best.value ? tap : best.tap;
    best.tap = values != values ? tap : best.tap;
    best.value = values > best.value ? values : best.value;
    best.value = values != values ? values : best.value;
  }
  return best;
}

// Selects the first tap at which the running sum of positive values exceeds `uniform` times their
// total.
template <class T, class Lanes>
RK_INLINE Selection<Vector<T>> select_proportional(const T* corner, const IntArray& taps,
                                                   Vector<T> uniform, Lanes lanes) {
  using V = Vector<T>;
  const auto load_weight = [&](size_t i) {
    const V values = load(corner + taps[i], lanes);
    return values < 0 ? V{} : values;
  };
  V total{}, running_sum{}, tap{};
  for (size_t i = 0; i < taps.size(); ++i) total += load_weight(i);
  // If the total is zero or not finite, no tap is selected and the result is the total.
  Selection<V> selected = {total, splat<V>(taps.size())};
  V threshold = uniform * total;
  for (size_t i = 0; i < taps.size(); ++i, tap += 1) {
    const V values = load_weight(i);
    running_sum += values;
    selected.value = running_sum > threshold ? values : selected.value;
    selected.tap = running_sum > threshold ? tap : selected.tap;
    threshold = running_sum > threshold ? splat<V>(INFINITY) : threshold;
  }
  return selected;
}

template <class T, class Index>
void pool_planes(Context context, const Tensor& out, Index* indices, const Tensor& x,
                 const Windows& layout, const std::optional<RandomValues>& random,
                 int64_t last_start) {
  using C = Compute<T>;
  const Planes<T> input(x), output(out);
  const int64_t cost = input.size * maximum<int64_t>(layout.taps.size() / 2, 2);
  parallel_for(context, x.sizes[0] * x.sizes[1], cost, [&](int64_t begin, int64_t end) {
    Windows windows = layout;
    const int64_t count = windows.get_column_starts().size();
    const int64_t padded = round_up(last_start + 1, kLanes<T>);
    const auto in_buffer = allocate_scratch<T>(input.size);
    const auto out_buffer = allocate_scratch<T>(output.size);
    const auto values = allocate_scratch<T>(padded);
    const auto random_words = allocate_scratch<uint32_t>(random ? output.size : 0);
    std::vector<C> taps(padded), uniforms(padded);
    for (int64_t plane = begin; plane < end; ++plane) {
      const T* src = read_tile<T>(input[plane], input.offset_calc, 0, input.size, in_buffer.get());
      const T* next_input = input[minimum(plane + 1, end - 1)];
      const T* next_output = output[minimum(plane + 1, end - 1)];
      if (random) random->generate_uniform(random_words.get(), plane * output.size, output.size);
      write_tile(output[plane], output.offset_calc, 0, output.size, out_buffer.get(), [&](T* dst) {
        windows.for_each_row(plane, [&](int64_t index, int64_t corner) {
          if (cost > kInterruptCheckCost) throw_if_interrupted(context);
          const int32_t* columns = windows.get_column_starts().data();
          T* row_values = values.get();
          C *row_taps = taps.data(), *row_uniforms = uniforms.data();
          for (int64_t i = 0; random && i < count; ++i) {
            row_uniforms[columns[i]] = int32_t(random_words[index + i] >> 9) * C(0x1p-23);
          }
          for_each_vector<T>(last_start + 1, [&](int64_t i, auto lanes) {
            __builtin_prefetch(next_output + index + i);
            __builtin_prefetch(next_input + corner + i);
            __builtin_prefetch(next_input + corner + windows.taps.back() + i);
            const auto selected = random ? select_proportional(src + corner + i, windows.taps,
                                                               load(row_uniforms + i), lanes)
                                         : select_max(src + corner + i, windows.taps, lanes);
            store(row_values + i, selected.value);
            store(row_taps + i, selected.tap);
          });
          T* __restrict pooled = dst + index;
          Index* __restrict selected = indices + plane * output.size + index;
          for (int64_t i = 0; i < count; ++i) {
            pooled[i] = row_values[columns[i]];
            selected[i] = int32_t(row_taps[columns[i]]);
          }
        });
      });
    }
  });
}

template <class T, class Index>
void unpool_planes(Context context, const Tensor& out, const Tensor& grad_output,
                   const Index* indices, const Windows& layout) {
  using C = Compute<T>;
  const Planes<T> output(out), input(grad_output);
  parallel_for(context, out.sizes[0] * out.sizes[1], output.size, [&](int64_t begin, int64_t end) {
    Windows windows = layout;
    const int64_t count = windows.get_column_starts().size();
    const size_t window_size = windows.taps.size();
    const auto in_buffer = allocate_scratch<T>(input.size);
    const auto out_buffer = allocate_scratch<T>(output.size);
    const auto grad_values = allocate_scratch<C>(input.size);
    const auto sums = allocate_scratch<C>(output.size);
    for (int64_t plane = begin; plane < end; ++plane) {
      convert(grad_values.get(),
              read_tile<T>(input[plane], input.offset_calc, 0, input.size, in_buffer.get()),
              input.size);
      std::fill_n(sums.get(), output.size, 0);
      const T *destination = output[plane], *next_input = input[minimum(plane + 1, end - 1)];
      windows.for_each_row(plane, [&](int64_t index, int64_t corner) {
        const Index* selected = indices + plane * input.size + index;
        const int32_t* columns = windows.get_column_starts().data();
        const int64_t* taps = windows.taps.data();
        C* row = &sums[corner];
        for (int64_t i = 0; i < out.sizes[4]; i += 64 / sizeof(T)) {
          __builtin_prefetch(next_input + index + i);
          __builtin_prefetch(destination + corner + i);
          __builtin_prefetch(destination + corner + windows.taps.back() + i);
        }
        for (int64_t i = 0; i < count; ++i) {
          if (size_t(selected[i]) < window_size) {
            row[columns[i] + taps[selected[i]]] += grad_values[index + i];
          }
        }
      });
      write_tile(output[plane], output.offset_calc, 0, output.size, out_buffer.get(),
                 [&](T* dst) { convert(dst, sums.get(), output.size); });
    }
  });
}

// Indices are uint8, or int32 if the window is too large for uint8.
template <class Body>
void dispatch_pooling(const Tensor& values, const Tensor& indices, Body body) {
  dispatch_float(values.dtype, [&](auto element) {
    if (indices.dtype == DType::kUInt8) return body(element, indices.as<uint8_t>());
    body(element, indices.as<int32_t>());
  });
}

}  // namespace

void pool(Context context, Tensor out, Tensor indices, Tensor x, OptionalKey key,
          OptionalTensor samples, const IntArray& window, const IntArray& strides, int64_t offset) {
  const Tensor5d input(x), output(out);
  const Windows windows(input, output, key, samples, window, strides, offset);
  std::optional<RandomValues> random;
  if (!strides.empty()) random.emplace(*key, offset);
  dispatch_pooling(x, indices, [&](auto element, auto* selected) {
    pool_planes<decltype(element)>(context, output, selected, input, windows, random,
                                   input.sizes[4] - window[2]);
  });
}

void unpool(Context context, Tensor out, Tensor grad_output, Tensor indices, OptionalKey key,
            OptionalTensor samples, const IntArray& window, const IntArray& strides,
            int64_t offset) {
  const Tensor5d output(out), grad_values(grad_output);
  const Windows windows(output, grad_values, key, samples, window, strides, offset);
  dispatch_pooling(grad_output, indices, [&](auto element, auto* selected) {
    unpool_planes<decltype(element)>(context, output, grad_values, selected, windows);
  });
}

}  // namespace rk
