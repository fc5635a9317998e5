// linear(dropout(x)) for a small number of output features. A tile's mask is generated while its
// elements are prefetched. The tile is then masked one strip at a time into an L1 buffer, and one
// register-tiled matrix product computes the output and both gradients. Each pass reads x once, and
// backward generates the mask once for both gradients. No sum is split between threads, so results
// do not depend on the thread count.
#include "cpu/masks.h"
#include "cpu_kernels.h"

namespace rk {
namespace {

constexpr int kMaxOutFeatures = 64;
constexpr int kTileRows = 32;
constexpr int kTileColumns = 1024;
constexpr int kStripColumns = 128;
constexpr int kRegisterRows = kVectorBytes == 64 ? 8 : 4;  // times 2 vectors: half the registers

// A zero-initialized matrix whose rows are aligned to the vector size.
template <class C>
class Matrix {
 public:
  Matrix(int64_t rows, int64_t columns)
      : pitch_(round_up(columns, kLanes<C>)), vectors_(rows * pitch_ / kLanes<C>) {}

  int64_t pitch() const { return pitch_; }
  C* get_row(int64_t index) { return reinterpret_cast<C*>(vectors_.data()) + index * pitch_; }
  void clear() { std::fill(vectors_.begin(), vectors_.end(), Vector<C>{}); }

 private:
  int64_t pitch_;
  std::vector<Vector<C>> vectors_;
};

// The left operand of a matrix product, which is read one scalar at a time.
template <class C, int kRowStride, int kTermStride>
struct ScalarOperand {
  const C* data;
  RK_INLINE C at(int row, int term) const { return data[row * kRowStride + term * kTermStride]; }
};

template <int kVectors, bool kAccumulate, class C, class Left>
RK_INLINE void multiply_registers(C* out, Left left, int first_row, const C* right, int64_t pitch,
                                  int term_count) {
  Vector<C> sums[kRegisterRows][kVectors] = {};
  for (int64_t term = 0; term < term_count; ++term) {
    RK_UNROLL
    for (int row = 0; row < kRegisterRows; ++row) {
      RK_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        sums[row][i] += left.at(first_row + row, term) * load(right + term * pitch + i * kLanes<C>);
      }
    }
  }
  RK_UNROLL
  for (int row = 0; row < kRegisterRows; ++row) {
    RK_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      C* dst = out + (first_row + row) * pitch + i * kLanes<C>;
      store(dst, kAccumulate ? load(dst) + sums[row][i] : sums[row][i]);
    }
  }
}

// out (+)= left @ right, where `out` and `right` have the same pitch. Rows are rounded up to
// kRegisterRows and columns to whole vectors. The reduction dimension is not padded, so padding
// never affects a result.
template <bool kAccumulate, class C, class Left>
void multiply_matrices(C* out, Left left, const C* right, int64_t pitch, int rows, int columns,
                       int term_count) {
  for (int column = 0; column < columns; column += 2 * kLanes<C>) {
    for (int row = 0; row < rows; row += kRegisterRows) {
      if (columns - column > kLanes<C>) {
        multiply_registers<2, kAccumulate>(out + column, left, row, right + column, pitch,
                                           term_count);
      } else {
        multiply_registers<1, kAccumulate>(out + column, left, row, right + column, pitch,
                                           term_count);
      }
    }
  }
}

struct Region {
  int64_t first_row, first_column;
  int rows, columns;

  Region get_strip(int column) const {
    return {first_row, first_column + column, rows, minimum(kStripColumns, columns - column)};
  }
};

// The mask of one tile of a matrix with `width` columns.
class TileMask {
 public:
  TileMask(const RandomBits& random, int64_t width) : random_(random), width_(width) {}

  // Calls prefetch(row, column) before generating the kBatchBits positions that start there.
  template <class Prefetch>
  RK_INLINE void generate(const Region& tile, Prefetch prefetch) {
    // Whole rows are consecutive in the stream, so generating them together wastes no bits.
    const int rows_per_call = tile.columns == width_ ? tile.rows : 1;
    for (int row = 0; row < tile.rows; row += rows_per_call) {
      const int64_t first = (tile.first_row + row) * width_ + tile.first_column;
      const int skipped = first % kGroupSize;
      for (int i = 0; i < rows_per_call; ++i) {
        origins_[row + i] = row * kRowBits + skipped + i * width_ - tile.first_column;
      }
      int64_t next_row = tile.first_row + row, next_column = tile.first_column;
      random_.generate_with_callback(words_ + row * kRowBits / kWordBits, first - skipped,
                                     skipped + rows_per_call * tile.columns,
                                     [&](int64_t) RK_INLINE_LAMBDA {
        prefetch(next_row, next_column);
        for (next_column += kBatchBits; next_column >= width_; next_column -= width_) {
          ++next_row;
        }
      });
    }
  }

  // Calls body(column, lanes, factors) for each vector of a row of a strip.
  template <class C, class Body>
  RK_INLINE void for_each_row_vector(const Region& strip, int row, C scale, Body body) const {
    const uint64_t first = origins_[row] + strip.first_column;
    const char* bytes = reinterpret_cast<const char*>(words_) + first / 8;
    const auto scales = splat<Vector<C>>(scale);
    for_each_vector<C>(strip.columns, [=](uint64_t i, auto lanes) RK_INLINE_LAMBDA {
      uint32_t bits;
      std::memcpy(&bits, bytes + i / 8, sizeof bits);
      body(i, lanes, select_lanes(bits >> (first % 8 + i % 8), scales));
    });
  }

 private:
  static constexpr int kRowBits = kTileColumns + kBatchBits;

  RandomBits random_;
  int64_t width_;
  int64_t origins_[kTileRows];  // the bit index of column 0 of each row
  uint64_t words_[kTileRows * kRowBits / kWordBits + 1] = {};
};

// The functions that depend on the dtypes, so that the rest is compiled once for each compute type.
template <class C>
struct DTypeOps {
  void (*generate)(TileMask&, const Region& tile, const Tensor& x);
  // strip = dropout(x in the weight's dtype)
  void (*read_with_dropout)(C* strip, const Tensor& x, const Region&, const TileMask&, C scale);
  // grad_x = dropout(strip)
  void (*write_with_dropout)(const Tensor& grad_x, const C* strip, const Region&, const TileMask&,
                             C scale);
  // Access a contiguous tensor with the weight's dtype, starting at index `first`.
  void (*read)(C* dst, const Tensor&, int64_t first, int64_t count);
  void (*write)(const Tensor&, int64_t first, const C* src, int64_t count);
};

template <class X>
RK_INLINE X* get_address(const Tensor& matrix, int64_t row, int64_t column) {
  return matrix.as<X>() + row * matrix.strides[0] + column;
}

template <class X>
void generate_tile_mask(TileMask& mask, const Region& tile, const Tensor& x) {
  mask.generate(tile, [x](int64_t row, int64_t column) {
    Prefetcher::prefetch_batch_at(get_address<X>(x, row, column), sizeof(X));
  });
}

template <class X, class W>
void read_with_dropout(Compute<X>* strip, const Tensor& x, const Region& region,
                       const TileMask& mask, Compute<X> scale) {
  for (int row = 0; row < region.rows; ++row, strip += kStripColumns) {
    const X* src = get_address<X>(x, region.first_row + row, region.first_column);
    mask.for_each_row_vector(region, row, scale,
                             [=](int64_t i, auto lanes, auto factors) RK_INLINE_LAMBDA {
      auto values = load(src + i, lanes);
      if constexpr (sizeof(W) < sizeof(X)) values = round_to<W>(values);
      store(strip + i, values * factors);
    });
  }
}

template <class X>
void write_with_dropout(const Tensor& grad_x, const Compute<X>* strip, const Region& region,
                        const TileMask& mask, Compute<X> scale) {
  for (int row = 0; row < region.rows; ++row, strip += kStripColumns) {
    X* dst = get_address<X>(grad_x, region.first_row + row, region.first_column);
    mask.for_each_row_vector(region, row, scale,
                             [=](int64_t i, auto lanes, auto factors) RK_INLINE_LAMBDA {
      store(dst + i, load(strip + i) * factors, lanes);
    });
  }
}

template <class W>
void read_elements(Compute<W>* dst, const Tensor& src, int64_t first, int64_t count) {
  convert(dst, src.as<W>() + first, count);
}

template <class W>
void write_elements(const Tensor& dst, int64_t first, const Compute<W>* src, int64_t count) {
  convert(dst.as<W>() + first, src, count);
}

template <class C>
struct DropoutLinearArgs {
  Tensor x, weight;
  DTypeOps<C> dtype_ops;
  RandomBits random;
  C scale;
  int64_t rows = x.sizes[0], width = x.sizes[1];
  int out_features = weight.sizes[0];

  Region get_tile(int64_t row, int64_t column, int64_t end_row) const {
    return {row, column, int(minimum<int64_t>(kTileRows, end_row - row)),
            int(minimum<int64_t>(kTileColumns, width - column))};
  }
};

template <class Body>
void dispatch_args(const Tensor& x, const Tensor& weight, const Key& key, double p, int64_t offset,
                   Body body) {
  if (weight.sizes[0] > kMaxOutFeatures) {
    throw std::invalid_argument("weight has too many rows: at most 64 are supported, got " +
                                std::to_string(weight.sizes[0]));
  }
  dispatch_dtype_pair<true>(x.dtype, weight.dtype, [&](auto input, auto parameter) {
    using X = decltype(input);
    using W = decltype(parameter);
    const DTypeOps<Compute<X>> dtype_ops{generate_tile_mask<X>, read_with_dropout<X, W>,
                                         write_with_dropout<X>, read_elements<W>,
                                         write_elements<W>};
    body(DropoutLinearArgs<Compute<X>>{x, weight, dtype_ops, RandomBits(key, offset, p),
                                       get_dropout_scale<Compute<X>>(p)});
  });
}

template <class C>
Matrix<C> transpose_weight(Context context, const DropoutLinearArgs<C>& args) {
  Matrix<C> transposed(args.width, args.out_features);
  for_each_tile(context, args.width, kStripColumns, [&](int64_t first, int64_t count) {
    C values[kStripColumns];
    for (int output = 0; output < args.out_features; ++output) {
      args.dtype_ops.read(values, args.weight, output * args.width + first, count);
      for (int i = 0; i < count; ++i) transposed.get_row(first + i)[output] = values[i];
    }
  });
  return transposed;
}

template <class C>
void forward(Context context, const DropoutLinearArgs<C>& args, const Tensor& out,
             const OptionalTensor& bias) {
  Matrix<C> weights = transpose_weight(context, args);
  C biases[kMaxOutFeatures] = {};
  if (bias) args.dtype_ops.read(biases, *bias, 0, args.out_features);
  const int64_t row_tiles = ceil_div(args.rows, kTileRows);
  parallel_for(context, row_tiles, kTileRows * args.width, [&](int64_t begin, int64_t end) {
    TileMask mask(args.random, args.width);
    Matrix<C> dropped(kTileRows, kStripColumns), sums(kTileRows, args.out_features);
    for (int64_t first = begin * kTileRows; first < end * kTileRows; first += kTileRows) {
      const int rows = args.get_tile(first, 0, args.rows).rows;
      for (int row = 0; row < rows; ++row) convert(sums.get_row(row), biases, sums.pitch());
      for (int64_t column = 0; column < args.width; column += kTileColumns) {
        const Region tile = args.get_tile(first, column, args.rows);
        args.dtype_ops.generate(mask, tile, args.x);
        for (int processed = 0; processed < tile.columns; processed += kStripColumns) {
          const Region strip = tile.get_strip(processed);
          args.dtype_ops.read_with_dropout(dropped.get_row(0), args.x, strip, mask, args.scale);
          multiply_matrices<true>(sums.get_row(0),
                                  ScalarOperand<C, kStripColumns, 1>{dropped.get_row(0)},
                                  weights.get_row(strip.first_column), sums.pitch(), rows,
                                  args.out_features, strip.columns);
        }
      }
      for (int row = 0; row < rows; ++row) {
        args.dtype_ops.write(out, (first + row) * args.out_features, sums.get_row(row),
                             args.out_features);
      }
    }
  });
}

// One thread's state in backward. A panel is a chunk of rows by the columns of one tile. The
// panel's weights and their gradient are stored strip by strip, so that the rows of a strip are
// contiguous.
template <class C>
class BackwardWorker {
 public:
  BackwardWorker(const DropoutLinearArgs<C>& args, const Tensor& grad_output, const Tensor& grad_x,
                 const Tensor& partials)
      : args_(args), grad_output_(grad_output), grad_x_(grad_x), partials_(partials) {}

  void run_panel(int64_t chunk, int64_t begin_row, int64_t end_row, int64_t column) {
    const Region panel = args_.get_tile(0, column, 0);
    if (grad_x_.numel() && column != cached_column_) {
      cached_column_ = column;
      for_each_strip_row(panel, [&](int row, int64_t index, int count) {
        args_.dtype_ops.read(weights_.get_row(row), args_.weight, index, count);
      });
    }
    sums_.clear();
    for (int64_t row = begin_row; row < end_row; row += kTileRows) {
      run_tile(args_.get_tile(row, column, end_row));
    }
    if (!partials_.numel()) return;
    C* partial = get_address<C>(partials_, chunk, 0);
    for_each_strip_row(panel, [&](int row, int64_t index, int count) {
      convert(partial + index, sums_.get_row(row), count);
    });
  }

 private:
  // visit(row of weights_ and sums_, index in the weight, columns)
  template <class Visit>
  void for_each_strip_row(const Region& panel, Visit visit) const {
    for (int processed = 0; processed < panel.columns; processed += kStripColumns) {
      const Region strip = panel.get_strip(processed);
      for (int output = 0; output < args_.out_features; ++output) {
        visit(get_strip_first_row(processed) + output, output * args_.width + strip.first_column,
              strip.columns);
      }
    }
  }

  int get_strip_first_row(int column) const {
    return ceil_div(column, kStripColumns) * round_up(args_.out_features, kRegisterRows);
  }

  void run_tile(const Region& tile) {
    const int out_features = args_.out_features;
    args_.dtype_ops.generate(mask_, tile, partials_.numel() ? args_.x : grad_x_);
    for (int row = 0; row < tile.rows; ++row) {
      args_.dtype_ops.read(grad_tile_.get_row(row), grad_output_,
                           (tile.first_row + row) * out_features, out_features);
    }
    C* const buffer = strip_.get_row(0);
    for (int processed = 0; processed < tile.columns; processed += kStripColumns) {
      const Region strip = tile.get_strip(processed);
      if (partials_.numel()) {
        args_.dtype_ops.read_with_dropout(buffer, args_.x, strip, mask_, args_.scale);
        multiply_matrices<true>(sums_.get_row(get_strip_first_row(processed)),
                                ScalarOperand<C, 1, kMaxOutFeatures>{grad_tile_.get_row(0)}, buffer,
                                kStripColumns, out_features, strip.columns, strip.rows);
      }
      if (grad_x_.numel()) {
        multiply_matrices<false>(buffer,
                                 ScalarOperand<C, kMaxOutFeatures, 1>{grad_tile_.get_row(0)},
                                 weights_.get_row(get_strip_first_row(processed)), kStripColumns,
                                 strip.rows, strip.columns, out_features);
        args_.dtype_ops.write_with_dropout(grad_x_, buffer, strip, mask_, args_.scale);
      }
    }
  }

  const DropoutLinearArgs<C>& args_;
  const Tensor &grad_output_, &grad_x_, &partials_;
  TileMask mask_{args_.random, args_.width};
  int64_t cached_column_ = -1;
  int panel_rows_ = get_strip_first_row(minimum<int64_t>(args_.width, kTileColumns));
  Matrix<C> weights_{panel_rows_, kStripColumns}, sums_{panel_rows_, kStripColumns};
  Matrix<C> grad_tile_{kTileRows, kMaxOutFeatures}, strip_{kTileRows, kStripColumns};
};

template <class C>
void reduce_partials(Context context, const DropoutLinearArgs<C>& args, const Tensor& out,
                     const Tensor& partials) {
  for_each_tile(context, out.numel(), kTileColumns, [&](int64_t first, int64_t count) {
    C sums[kTileColumns] = {};
    for (int64_t chunk = 0; chunk < partials.sizes[0]; ++chunk) {
      const C* partial = get_address<C>(partials, chunk, first);
      for_each_vector<C>(count, [&](int64_t i, auto lanes) {
        store(sums + i, load(sums + i) + load(partial + i, lanes));
      });
    }
    args.dtype_ops.write(out, first, sums, count);
  });
}

template <class C>
void backward(Context context, const DropoutLinearArgs<C>& args, const Tensor& grad_output,
              const Tensor& grad_x, const Tensor& partials) {
  const int64_t chunk_count = partials.sizes[0], column_tiles = ceil_div(args.width, kTileColumns);
  const int64_t cost = args.rows * args.width / (chunk_count * column_tiles);
  parallel_for(context, chunk_count * column_tiles, cost, [&](int64_t begin, int64_t end) {
    BackwardWorker<C> worker(args, grad_output, grad_x, partials);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t chunk = task / column_tiles;
      worker.run_panel(chunk, chunk * args.rows / chunk_count,
                       (chunk + 1) * args.rows / chunk_count, task % column_tiles * kTileColumns);
    }
  });
}

}  // namespace

void dropout_linear(Context context, Tensor out, Tensor /* partials */, Tensor x, Tensor weight,
                    OptionalTensor bias, Key key, Probability p, int64_t offset) {
  dispatch_args(x, weight, key, p.get(), offset,
                [&](const auto& args) { forward(context, args, out, bias); });
}

void dropout_linear_backward(Context context, Tensor grad_x, Tensor grad_weight, Tensor partials,
                             Tensor grad_output, Tensor x, Tensor weight, Key key, Probability p,
                             int64_t offset) {
  dispatch_args(x, weight, key, p.get(), offset, [&](const auto& args) {
    backward(context, args, grad_output, grad_x, partials);
    reduce_partials(context, args, grad_weight, partials);
  });
}

}  // namespace rk
