// Concrete dropout: one read and one write per element, and a second read in backward. The input is
// viewed as rows with the length of `logits`. Each thread processes whole chunks of rows, and
// accumulates the gradient of the logits for each chunk.
#include "cpu/math.h"
#include "cpu/random_values.h"
#include "cpu/tiles.h"
#include "cpu_kernels.h"

namespace rk {
namespace {

constexpr int kTileSize = 1024;

// Equals log_positive(a / b), with one division instead of two.
RK_INLINE VecF32 log_ratio(VecF32 a, VecF32 b) {
  const VecI32 exponent = (VecI32(a) - VecI32(b) + (1 << 22)) >> 23;
  const VecF32 scaled_b = VecF32(VecU32(b) + (VecU32(exponent) << 23));
  const VecF32 ratio = (a - scaled_b) / (a + scaled_b);
  return ratio * evaluate_polynomial(ratio * ratio, 2. / 9, 2. / 7, 2. / 5, 2. / 3, 2) +
         __builtin_convertvector(exponent, VecF32) * float(M_LN2);
}

// Writes log(u / (1 - u)) for the uniform value u of each position from `first`.
template <class C, class Prefetch>
void sample_logistic(C* noise, const RandomValues& random, int64_t first, int64_t count,
                     Prefetch prefetch) {
  uint32_t words[kTileSize];
  random.generate_uniform(words, first, round_up(count, kLanes<float>));
  for (int64_t i = 0; i < count; i += kLanes<float>) {
    prefetch(i);
    VecU32 values;
    std::memcpy(&values, words + i, sizeof values);
    const VecF32 uniform = __builtin_convertvector(VecI32(values >> 9), VecF32) + 0.5f;
    if constexpr (std::is_same_v<C, float>) {
      store(noise + i, log_ratio(uniform, 0x1p23f - uniform));
    } else {
      for (int lane = 0; lane < kLanes<float>; ++lane) {
        noise[i + lane] = std::log(uniform[lane] / (0x1p23 - uniform[lane]));
      }
    }
  }
}

template <class T>
void apply_relaxed_mask(Context context, const Operand<T>& out, const OptionalTensor& partials,
                        const Operand<T>& x, const Operand<T>& grad_output, int64_t numel,
                        const Tensor& logits, const RandomValues& random,
                        Compute<T> inverse_temperature) {
  using C = Compute<T>;
  using V = Vector<T>;
  const int64_t width = logits.sizes[0], row_count = ceil_div(numel, width);
  // For each column: the logit, p, and 1 / (1 - p).
  std::vector<C> logit(round_up(width, kLanes<C>)), rate(logit.size()), scale(logit.size());
  for (int64_t i = 0; i < width; ++i) logit[i] = logits.as<C>()[i * logits.strides[0]];
  for (int64_t i = 0; i < width; i += kLanes<C>) {
    const V value = load(&logit[i]), odds = exp_nonpositive(-abs_lanes(value));
    store(&rate[i], (value > 0 ? splat<V>(1) : odds) / (1 + odds));
    store(&scale[i], 1 + (value > 0 ? 1 / odds : odds));
  }
  const int64_t chunk_count = partials ? partials->sizes[0] : row_count;
  const int64_t chunk_rows = ceil_div(row_count, maximum<int64_t>(chunk_count, 1));
  parallel_for(context, chunk_count, 4 * chunk_rows * width, [&](int64_t begin, int64_t end) {
    T buffer[kTileSize], grad_buffer[kTileSize];
    C noise[kTileSize];
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      C* sums = partials ? partials->as<C>() + chunk * width : nullptr;
      if (sums) std::fill_n(sums, width, C(0));
      const int64_t chunk_end = minimum((chunk + 1) * chunk_rows * width, numel);
      for (int64_t first = chunk * chunk_rows * width, count; first < chunk_end; first += count) {
        const int64_t column = first % width;
        count = minimum<int64_t>(kTileSize, minimum(width - column, chunk_end - first));
        const T* next_x = x.get_prefetch_address(first, count);
        const T* next_grad = grad_output.get_prefetch_address(first, count);
        sample_logistic(noise, random, first, count, [&, dst = out.get_address(first)](int64_t i) {
          __builtin_prefetch(next_x + i), __builtin_prefetch(dst + i);
          if (next_grad) __builtin_prefetch(next_grad + i);
        });
        const T* src = x.read(first, count, buffer);
        const T* grad_values = grad_output.read(first, count, grad_buffer);
        const C *tile_logits = &logit[column], *rates = &rate[column], *scales = &scale[column];
        out.write(first, count, buffer, [&](T* dst) {
          for_each_vector<T>(count, [=, noise = +noise](int64_t i, auto lanes) {
            const V z = (load(noise + i) - load(tile_logits + i)) * inverse_temperature;
            const V odds = exp_nonpositive(-abs_lanes(z)), sigmoid_positive = 1 / (1 + odds);
            const V sigmoid_negative = odds * sigmoid_positive, values = load(src + i, lanes);
            const V factor = (z > 0 ? sigmoid_positive : sigmoid_negative) * load(scales + i);
            if (!grad_values) return store(dst + i, values * factor, lanes);
            const V grad_x = load(grad_values + i, lanes) * factor;
            const V logit_derivative =
                load(rates + i) -
                (z > 0 ? sigmoid_negative : sigmoid_positive) * inverse_temperature;
            C* sum = sums + column + i;
            store(sum, load(sum, lanes) + grad_x * values * logit_derivative, lanes);
            store(dst + i, grad_x, lanes);
          });
        });
      }
    }
  });
}

}  // namespace

void concrete_dropout(Context context, Tensor out, OptionalTensor partials, Tensor x,
                      OptionalTensor grad_output, Tensor logits, Key key, double temperature,
                      const IntArray& order, int64_t offset) {
  dispatch_float(x.dtype, [&](auto element) {
    apply_relaxed_mask<decltype(element)>(context, {out, order}, partials, {x, order},
                                          {grad_output, order}, x.numel(), logits,
                                          RandomValues(key, offset), 1 / temperature);
  });
}

}  // namespace rk
