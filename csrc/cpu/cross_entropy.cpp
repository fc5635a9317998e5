// Cross entropy on logits [N, C, d1...]. Forward reads them once, and backward reads and writes
// once.
//
// A position is an index into [N, d1...]. Its target is q[c] = weight[c] * (smoothing term + dense
// target) for every class, plus a weight on at most two labels. Each thread processes tiles of
// positions. The loops are vectorized over the classes of a position if there are many classes, and
// otherwise over the positions of the tile.
#include <atomic>
#include <string>

#include "cpu/math.h"
#include "cpu/strided_span.h"
#include "cpu/tiles.h"
#include "cpu_kernels.h"

namespace rk {
namespace {

constexpr int kTileSize = 256;      // positions
constexpr int kClassStep = 2048;    // classes per step when vectorized over classes
constexpr int kTileClassStep = 24;  // classes per step when vectorized over positions
constexpr int kBufferSize = kTileSize * kTileClassStep;

template <class C>
constexpr C kNegativeInfinity = -std::numeric_limits<C>::infinity();

// The offset and strides of a tile in one operand.
struct TileView {
  const Tensor* tensor;
  int64_t offset, position_stride, class_stride;

  StridedSpan get_class_span(int64_t position, int64_t first_class, int64_t count) const {
    return {offset + position * position_stride + first_class * class_stride, class_stride, count};
  }

  StridedSpan get_position_span(int64_t label, int64_t count) const {
    return {offset + label * class_stride, position_stride, count};
  }

  // Returns null unless the positions can be accessed directly as whole vectors.
  template <class C>
  C* get_direct_positions(int64_t label, int64_t count) const {
    return count % kLanes<C> ? nullptr
                             : get_direct_address<C>(*tensor, get_position_span(label, count));
  }

  template <class C>
  const C* read_positions(int64_t label, int64_t count, C* buffer) const {
    const C* direct = get_direct_positions<C>(label, count);
    return direct ? direct : copy_span(buffer, *tensor, get_position_span(label, count));
  }
};

struct TiledTensor {
  const Tensor* tensor;
  OffsetCalculator positions;

  explicit TiledTensor(const Tensor* tensor)
      : tensor(tensor), positions(tensor ? OffsetCalculator(*tensor, {}, 1) : OffsetCalculator()) {}

  // Reduces `count` to the number of positions from `first` that have a constant stride.
  TileView get_view(int64_t first, int64_t& count) const {
    if (!tensor) return {};
    const OffsetCalculator::Location location = positions.locate(first);
    count = minimum(count, location.row_remaining);
    return {tensor, location.offset, positions.row_stride(), tensor->strides[1]};
  }
};

template <class C>
struct Tile {
  int64_t first, count;
  TileView logits, dense, out;
  int64_t labels[2][kTileSize];
  // `label_weights` includes the class weight. `valid_fraction` is the mixing weight of the labels
  // that are not ignored. `normalizer` is the position's term in the denominator of the mean.
  C label_weights[2][kTileSize], valid_fraction[kTileSize], normalizer[kTileSize];
};

// Sums over a position's classes of exp(x - shift), q * (shift - x), and q.
template <class V>
struct SoftmaxSums {
  V shift, exp_sum, logit_loss, target_sum;

  RK_INLINE static V zero_if_infinite(V shift) {
    return shift == kNegativeInfinity<LaneOf<V>> ? V{} : shift;
  }

  // Rescales the sums to a new running maximum, and returns the value to subtract from the logits.
  // That is 0 while all logits have been -infinity.
  RK_INLINE V update_max(V max_values) {
    const V old_shift = shift;
    shift = max_values > shift ? max_values : shift;
    exp_sum *= exp_nonpositive(old_shift - zero_if_infinite(shift));
    logit_loss += target_sum != 0 ? target_sum * (zero_if_infinite(shift) - old_shift) : V{};
    return zero_if_infinite(shift);
  }

  RK_INLINE void add_target(V shifted, V q) {
    logit_loss -= q != 0 ? q * shifted : V{}, target_sum += q;
  }
};

template <class C>
struct TileSums {
  C shift[kTileSize], exp_sum[kTileSize], logit_loss[kTileSize], target_sum[kTileSize];
};

template <class C>
RK_INLINE Vector<C> compute_log(Vector<C> exp_sum) {
  if constexpr (std::is_same_v<C, double>) {
    return map_lanes(exp_sum, [](double value) { return std::log(value); });
  } else {
    return exp_sum >= 1 ? log_positive(exp_sum) : splat<VecF32>(NAN);
  }
}

struct CrossEntropyArgs {
  const Tensor &logits, &target;
  const OptionalTensor &perm, &lams, &weight;
  double lam, smoothing;
  int64_t ignore_index;
};

template <class C>
class CrossEntropy {
 public:
  using V = Vector<C>;

  CrossEntropy(const CrossEntropyArgs& args, const Tensor* out)
      : args_(args),
        class_count_(args.logits.sizes[1]),
        position_count_(args.logits.numel() / class_count_),
        logits_(&args.logits),
        dense_(args.target.rank == args.logits.rank ? &args.target : nullptr),
        out_(out),
        weights_(to_compute_vector<C>(args.weight)),
        confidence_(1 - args.smoothing),
        uniform_(args.smoothing / class_count_),
        has_soft_target_(dense_.tensor || args.smoothing > 0),
        label_count_(dense_.tensor ? 0 : 1 + bool(args.perm)) {
    const OffsetCalculator& offset_calc = logits_.positions;
    vectorize_classes_ =
        class_count_ >= 16 && (offset_calc.row_stride() != 1 || offset_calc.row_length() < 8);
    tile_size_ = vectorize_classes_ ? std::clamp<int64_t>(16384 / class_count_, 1, kTileSize)
                                    : (position_count_ < 4 * kTileSize ? kTileSize / 4 : kTileSize);
  }

  void forward(Context context, const Tensor& losses, C* stats, bool mean) {
    check_mixing();
    // The chunks, and therefore the summation order, do not depend on the thread count.
    constexpr int64_t kMaxChunks = 4096;
    const int64_t length =
        maximum<int64_t>(round_up(ceil_div(position_count_, kMaxChunks), tile_size_), 1);
    const int64_t chunk_count = ceil_div(position_count_, length);
    const auto partials = allocate_scratch<double>(2 * chunk_count);
    double *sums = partials.get(), *counts = sums + chunk_count;
    parallel_for(context, chunk_count, length * (2 * class_count_ + 16),
                 [&](int64_t begin, int64_t end) {
      for (int64_t chunk = begin; chunk < end; ++chunk) {
        double sum = 0, count = 0;
        for_each_tile(chunk * length, (chunk + 1) * length, [&](const Tile<C>& tile) {
          C values[kTileSize];
          compute_losses(tile, values, stats);
          if (losses.rank) std::copy_n(values, tile.count, losses.as<C>() + tile.first);
          sum += reduce_sum(values, tile.count), count += reduce_sum(tile.normalizer, tile.count);
        });
        sums[chunk] = sum, counts[chunk] = count;
      }
    });
    if (const int64_t position = invalid_position_; position >= 0) {
      throw_invalid_argument("target must be at least 0 and below the number of classes",
                             std::to_string(args_.target.as<int64_t>()[position]));
    }
    double sum = 0, count = 0;
    for (int64_t chunk = 0; chunk < chunk_count; ++chunk) {
      sum += sums[chunk], count += counts[chunk];
    }
    stats[2 * position_count_] = count = mean ? count : 1;
    if (!losses.rank) *losses.as<C>() = sum / count;
  }

  void backward(Context context, const Tensor& grad_output, const C* stats) {
    const int64_t tiles = ceil_div(position_count_, tile_size_);
    parallel_for(context, tiles, tile_size_ * (2 * class_count_ + 16),
                 [&](int64_t begin, int64_t end) {
      for_each_tile(begin * tile_size_, end * tile_size_, [&](const Tile<C>& tile) {
        C grad_losses[kTileSize];
        if (grad_output.rank) {
          std::copy_n(grad_output.as<C>() + tile.first, tile.count, grad_losses);
        } else {
          std::fill_n(grad_losses, tile.count, *grad_output.as<C>() / stats[2 * position_count_]);
        }
        const C *shifts = stats + tile.first, *factors = shifts + position_count_;
        vectorize_classes_ ? backward_class_vectors(tile, grad_losses, shifts, factors)
                           : backward_position_vectors(tile, grad_losses, shifts, factors);
      });
    });
  }

 private:
  [[noreturn]] static void throw_invalid_argument(const std::string& message,
                                                  const std::string& value) {
    throw std::invalid_argument(message + ", got " + value);
  }

  static double reduce_sum(const C* values, int64_t count) {
    V sum{};
    for_each_vector<C>(count, [&](int64_t i, auto lanes) { sum += load(values + i, lanes); });
    return sum_lanes(sum);
  }

  C get_lam(int64_t sample) const {
    return args_.lams ? args_.lams->as<float>()[sample * args_.lams->strides[0]] : args_.lam;
  }

  void check_mixing() const {
    const int64_t sample_count = args_.perm ? args_.logits.sizes[0] : 0;
    std::vector<char> seen(sample_count);
    for (int64_t sample = 0; sample < sample_count; ++sample) {
      const int64_t partner = args_.perm->as<int64_t>()[sample];
      if (uint64_t(partner) >= uint64_t(sample_count) || seen[partner]++) {
        throw_invalid_argument("perm must contain each index of the batch exactly once",
                               std::to_string(partner));
      }
      if (const C lam = get_lam(sample); !(lam >= 0 && lam <= 1)) {
        throw_invalid_argument("lam must be between 0 and 1", std::to_string(lam));
      }
    }
  }

  C get_class_weight(int64_t label) const { return weights_.empty() ? 1 : weights_[label]; }

  template <class Visit>
  void for_each_tile(int64_t begin, int64_t end, Visit visit) {
    Tile<C> tile;
    for (end = minimum(end, position_count_); begin < end; begin += tile.count) {
      tile.first = begin, tile.count = minimum(tile_size_, end - begin);
      tile.logits = logits_.get_view(begin, tile.count);
      tile.dense = dense_.get_view(begin, tile.count);
      tile.out = out_.get_view(begin, tile.count);
      read_labels(tile);
      visit(tile);
    }
  }

  // Records an out-of-bounds label in invalid_position_, and does not use it as an index.
  RK_NO_INLINE void read_labels(Tile<C>& tile) {
    std::fill_n(tile.valid_fraction, tile.count, C(!label_count_));
    std::fill_n(tile.normalizer, tile.count, C(!label_count_));
    const int64_t *target = args_.target.as<int64_t>(), sample_count = args_.logits.sizes[0];
    const int64_t ignored = args_.ignore_index;
    const int64_t classes = class_count_;
    const int64_t area = position_count_ / sample_count;
    const auto add_label = [&](int label_index, int64_t i, int64_t position, C fraction)
                               RK_INLINE_LAMBDA {
      const int64_t label = target[position];
      const bool in_bounds = uint64_t(label) < uint64_t(classes);
      const bool is_valid = in_bounds && label != ignored;
      if (!in_bounds && label != ignored) invalid_position_ = position;
      fraction *= is_valid;
      const C weighted =
          fraction * get_class_weight(tile.labels[label_index][i] = is_valid ? label : 0);
      tile.label_weights[label_index][i] = weighted * confidence_;
      tile.valid_fraction[i] += fraction;
      tile.normalizer[i] += weighted;
    };
    for (int64_t i = 0; label_count_ == 1 && i < tile.count; ++i) {
      add_label(0, i, tile.first + i, 1);
    }
    int64_t sample = tile.first / area, spatial_index = tile.first % area;
    for (int64_t i = 0; label_count_ == 2 && i < tile.count; ++i) {
      const uint64_t partner = args_.perm->as<int64_t>()[sample];
      const C lam = get_lam(sample);
      add_label(0, i, tile.first + i, lam);
      add_label(1, i, minimum<uint64_t>(partner, sample_count - 1) * area + spatial_index, 1 - lam);
      if (++spatial_index == area) spatial_index = 0, ++sample;
    }
  }

  // Returns the part of q that does not come from the labels, for a valid_fraction of 1.
  template <class Lanes>
  RK_INLINE V get_soft_target(const C* dense, int64_t i, Lanes lanes, V weight) const {
    return weight * (dense ? load(dense + i, lanes) * confidence_ + uniform_ : splat<V>(uniform_));
  }

  RK_INLINE V load_class_weights(int64_t label) const {
    return weights_.empty() ? splat<V>(1) : load(&weights_[label]);
  }

  const C* read_dense_classes(const Tile<C>& tile, int64_t position, int64_t first, int64_t count,
                              C* buffer) const {
    const TileView& view = tile.dense;
    return view.tensor
               ? read_span(*view.tensor, view.get_class_span(position, first, count), buffer)
               : nullptr;
  }

  const C* read_dense_positions(const Tile<C>& tile, int64_t label, C* buffer) const {
    return tile.dense.tensor ? tile.dense.read_positions(label, tile.count, buffer) : nullptr;
  }

  void sum_class_vectors(const Tile<C>& tile, TileSums<C>& out) const {
    alignas(V) C buffer[kClassStep], dense_buffer[kClassStep];
    const int64_t element_size = args_.logits.dtype == DType::kFloat ? 4 : sizeof(C) == 8 ? 8 : 2;
    for (int64_t position = 0; position < tile.count; ++position) {
      SoftmaxSums<V> sums{splat<V>(kNegativeInfinity<C>), {}, {}, {}};
      for (int64_t first = 0; first < class_count_ && tile.valid_fraction[position] > 0;
           first += kClassStep) {
        const int64_t count = minimum<int64_t>(kClassStep, class_count_ - first);
        const StridedSpan span = tile.logits.get_class_span(position, first, count);
        const C* values = read_span(args_.logits, span, buffer);
        const C* dense = read_dense_classes(tile, position, first, count, dense_buffer);
        const uintptr_t next = uintptr_t(args_.logits.data) + (span.offset + count) * element_size;
        const V max_values = splat<V>(reduce_max(values, count));
        SoftmaxSums<V> step{};  // summing each step separately reduces rounding error
        const V shift =
            first ? sums.update_max(max_values) : sums.zero_if_infinite(sums.shift = max_values);
        for_each_vector<C>(count, [&](int64_t i, auto lanes) {
          __builtin_prefetch(reinterpret_cast<void*>(next + i * element_size), 0, 2);
          const V shifted = load(values + i, lanes) - shift;
          step.exp_sum += fill_tail(exp_nonpositive(shifted), lanes, 0);
          if (!has_soft_target_) return;
          step.add_target(
              shifted,
              fill_tail(get_soft_target(dense, i, lanes, load_class_weights(first + i)), lanes, 0));
        });
        sums.exp_sum += step.exp_sum;
        sums.logit_loss += step.logit_loss;
        sums.target_sum += step.target_sum;
      }
      out.shift[position] = sums.shift[0], out.exp_sum[position] = sum_lanes(sums.exp_sum);
      out.logit_loss[position] = has_soft_target_ ? sum_lanes(sums.logit_loss) : 0;
      out.target_sum[position] = has_soft_target_ ? sum_lanes(sums.target_sum) : 0;
    }
  }

  void sum_position_vectors(const Tile<C>& tile, TileSums<C>& out) const {
    alignas(V) C buffer[kBufferSize], dense_buffer[kBufferSize];
    for (int64_t first = 0; first < class_count_; first += kTileClassStep) {
      const int count = minimum<int64_t>(kTileClassStep, class_count_ - first);
      const C *class_rows[kTileClassStep], *dense[kTileClassStep];
      for (int c = 0; c < count; ++c) {
        class_rows[c] = tile.logits.read_positions(first + c, tile.count, buffer + c * kTileSize);
        dense[c] = read_dense_positions(tile, first + c, dense_buffer + c * kTileSize);
      }
      for (int64_t i = 0; i < tile.count; i += kLanes<C>) {
        V values[kTileClassStep], max_values = splat<V>(kNegativeInfinity<C>);
        for (int c = 0; c < count; ++c) {
          values[c] = load(class_rows[c] + i);
          max_values = values[c] > max_values ? values[c] : max_values;
        }
        SoftmaxSums<V> sums{max_values, {}, {}, {}}, step{};
        if (first) {
          sums = {load(out.shift + i), load(out.exp_sum + i), load(out.logit_loss + i),
                  load(out.target_sum + i)};
        }
        const V shift = first ? sums.update_max(max_values) : sums.zero_if_infinite(max_values);
        for (int c = 0; c < count; ++c) {
          step.exp_sum += exp_nonpositive(values[c] - shift);
          if (!has_soft_target_) continue;
          const V weight = splat<V>(get_class_weight(first + c));
          step.add_target(values[c] - shift, get_soft_target(dense[c], i, FullVector{}, weight));
        }
        store(out.shift + i, sums.shift), store(out.exp_sum + i, sums.exp_sum + step.exp_sum);
        store(out.logit_loss + i, sums.logit_loss + step.logit_loss);
        store(out.target_sum + i, sums.target_sum + step.target_sum);
      }
    }
  }

  RK_NO_INLINE void compute_losses(const Tile<C>& tile, C* losses, C* stats) const {
    TileSums<C> sums;
    vectorize_classes_ ? sum_class_vectors(tile, sums) : sum_position_vectors(tile, sums);
    C label_logits[2][kTileSize];
    dispatch_for_compute_type<C>(args_.logits.dtype, [&](auto element) {
      using T = decltype(element);
      for (int label_index = 0; label_index < label_count_; ++label_index) {
        T raw[kTileSize];
        for (int64_t i = 0; i < tile.count; ++i) {
          raw[i] =
              args_.logits
                  .as<T>()[tile.logits.get_class_span(i, tile.labels[label_index][i], 1).offset];
        }
        convert(label_logits[label_index], raw, tile.count);
      }
    });
    C *shifts = stats + tile.first, *factors = shifts + position_count_;
    for_each_vector<C>(tile.count, [&](int64_t i, auto lanes) {
      const V valid_fraction = load(tile.valid_fraction + i, lanes);
      const V exp_sum = load(sums.exp_sum + i, lanes);
      const V shift = SoftmaxSums<V>::zero_if_infinite(load(sums.shift + i, lanes));
      SoftmaxSums<V> final_sums{{},
                                {},
                                valid_fraction * load(sums.logit_loss + i, lanes),
                                valid_fraction * load(sums.target_sum + i, lanes)};
      for (int label_index = 0; label_index < label_count_; ++label_index) {
        final_sums.add_target(load(label_logits[label_index] + i, lanes) - shift,
                              load(tile.label_weights[label_index] + i, lanes));
      }
      store(losses + i,
            valid_fraction > 0
                ? final_sums.logit_loss + final_sums.target_sum * compute_log<C>(exp_sum)
                : V{},
            lanes);
      store(shifts + i, valid_fraction > 0 ? shift : V{}, lanes);
      store(factors + i, valid_fraction > 0 ? final_sums.target_sum / exp_sum : V{}, lanes);
    });
  }

  void backward_class_vectors(const Tile<C>& tile, const C* grad_losses, const C* shifts,
                              const C* factors) const {
    alignas(V) C buffer[kClassStep], dense_buffer[kClassStep];
    for (int64_t position = 0; position < tile.count; ++position) {
      const C shift = shifts[position], factor = factors[position] * grad_losses[position];
      const C fraction = tile.valid_fraction[position] * grad_losses[position];
      for (int64_t first = 0; first < class_count_; first += kClassStep) {
        const int64_t count = minimum<int64_t>(kClassStep, class_count_ - first);
        const StridedSpan span = tile.out.get_class_span(position, first, count);
        C *direct = get_direct_address<C>(*tile.out.tensor, span), *dst = direct ? direct : buffer;
        if (tile.valid_fraction[position] > 0) {
          const C* values =
              read_span(args_.logits, tile.logits.get_class_span(position, first, count), buffer);
          const C* dense = read_dense_classes(tile, position, first, count, dense_buffer);
          for_each_vector<C>(count, [&](int64_t i, auto lanes) {
            V grad_logits = exp_nonpositive(load(values + i, lanes) - shift) * factor;
            if (has_soft_target_) {
              grad_logits -=
                  fraction * get_soft_target(dense, i, lanes, load_class_weights(first + i));
            }
            store(dst + i, grad_logits, lanes);
          });
          for (int label_index = 0; label_index < label_count_; ++label_index) {
            const uint64_t index = tile.labels[label_index][position] - first;
            if (index < uint64_t(count)) {
              dst[index] -= tile.label_weights[label_index][position] * grad_losses[position];
            }
          }
        } else {
          std::fill_n(dst, direct ? count : round_up(count, kLanes<C>), C(0));
        }
        if (!direct) write_span(*tile.out.tensor, span, buffer);
      }
    }
  }

  void backward_position_vectors(const Tile<C>& tile, const C* grad_losses, const C* shifts,
                                 const C* factors) const {
    constexpr int kVectors = kTileSize / kLanes<C>;
    // Labels are compared as floating-point values, relative to a multiple of 2^20, so that the
    // comparison is exact for any number of classes.
    constexpr int kLowBits = 20, kLow = (1 << kLowBits) - 1;
    V shift[kVectors], factor[kVectors], fraction[kVectors], valid_fraction[kVectors],
        label_weights[2][kVectors];
    alignas(V) C buffer[kTileSize], dense_buffer[kTileSize], labels[2][kTileSize] = {};
    for_each_vector<C>(tile.count, [&](int64_t i, auto lanes) {
      const int v = i / kLanes<C>;
      const V scale = load(grad_losses + i, lanes);
      shift[v] = load(shifts + i, lanes), factor[v] = load(factors + i, lanes) * scale;
      valid_fraction[v] = load(tile.valid_fraction + i, lanes);
      fraction[v] = valid_fraction[v] * scale;
      for (int label_index = 0; label_index < label_count_; ++label_index) {
        label_weights[label_index][v] = load(tile.label_weights[label_index] + i, lanes) * scale;
      }
    });
    for (int64_t label = 0; label < class_count_; ++label) {
      for (int label_index = 0; (label & kLow) == 0 && label_index < label_count_; ++label_index) {
        for (int64_t i = 0; i < tile.count; ++i) {
          labels[label_index][i] = tile.labels[label_index][i] - label;
        }
      }
      const C* values = tile.logits.read_positions(label, tile.count, buffer);
      const C* dense = read_dense_positions(tile, label, dense_buffer);
      C* direct = tile.out.template get_direct_positions<C>(label, tile.count);
      C* dst = direct ? direct : buffer;
      const V weight = splat<V>(get_class_weight(label)), current_class = splat<V>(label & kLow);
      for (int64_t i = 0, v = 0; i < tile.count; i += kLanes<C>, ++v) {
        V grad_logits = exp_nonpositive(load(values + i) - shift[v]) * factor[v];
        if (has_soft_target_)
          grad_logits -= fraction[v] * get_soft_target(dense, i, FullVector{}, weight);
        if (label_count_ > 0)
          grad_logits -= load(labels[0] + i) == current_class ? label_weights[0][v] : V{};
        if (label_count_ > 1)
          grad_logits -= load(labels[1] + i) == current_class ? label_weights[1][v] : V{};
        store(dst + i, valid_fraction[v] > 0 ? grad_logits : V{});
      }
      if (!direct) {
        write_span(*tile.out.tensor, tile.out.get_position_span(label, tile.count), buffer);
      }
    }
  }

  const CrossEntropyArgs args_;
  const int64_t class_count_, position_count_;
  const TiledTensor logits_, dense_, out_;
  const std::vector<C> weights_;
  const C confidence_, uniform_;
  const bool has_soft_target_;
  const int label_count_;  // labels per position
  bool vectorize_classes_;
  int64_t tile_size_;
  std::atomic<int64_t> invalid_position_{-1};
};

}  // namespace

void cross_entropy(Context context, Tensor losses, Tensor stats, Tensor /* partials */,
                   Tensor logits, Tensor target, OptionalTensor perm, Probability lam,
                   OptionalTensor lams, OptionalTensor weight, double smoothing,
                   int64_t ignore_index, bool mean) {
  const CrossEntropyArgs args{logits, target,    perm,      lams,
                              weight, lam.get(), smoothing, ignore_index};
  if (logits.dtype == DType::kDouble) {
    return CrossEntropy<double>(args, nullptr).forward(context, losses, stats.as<double>(), mean);
  }
  CrossEntropy<float>(args, nullptr).forward(context, losses, stats.as<float>(), mean);
}

void cross_entropy_backward(Context context, Tensor out, Tensor grad_output, Tensor stats,
                            Tensor logits, Tensor target, OptionalTensor perm, Probability lam,
                            OptionalTensor lams, OptionalTensor weight, double smoothing,
                            int64_t ignore_index) {
  const CrossEntropyArgs args{logits, target,    perm,      lams,
                              weight, lam.get(), smoothing, ignore_index};
  if (logits.dtype == DType::kDouble) {
    return CrossEntropy<double>(args, &out).backward(context, grad_output, stats.as<double>());
  }
  CrossEntropy<float>(args, &out).backward(context, grad_output, stats.as<float>());
}

}  // namespace rk
