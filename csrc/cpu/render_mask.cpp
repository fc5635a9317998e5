// Applies the geometry of transform parameters to masks, as regkernels/reference/render.py
// specifies. Each output pixel is traced back through all passes, and copies one input pixel.
#include "core/boxes.h"
#include "cpu/warp.h"
#include "cpu_kernels.h"

namespace rk {
namespace {

// The coordinates in the input mask of one vector of output pixels.
struct SourcePixels {
  VecI32 row, column, is_covered;
};

SourcePixels find_source_pixels(const SampleParams& params,
                                const std::vector<WarpChain>& warp_chains, int row, int column) {
  Points points[] = {Points::from_row(row, column)};
  const int64_t field_index = row * params.field_pitch + column;
  SourcePixels sources = {};
  VecF32 coverage = splat<VecF32>(1);
  const auto on_fill = [&](const Instruction&, const auto& step_coverage) {
    coverage *= step_coverage[0];
  };
  for (int pass_index = params.pass_count - 1; pass_index >= 0; --pass_index) {
    const PassParams& pass = params.passes[pass_index];
    const bool is_aligned_row = pass_index == params.pass_count - 1 && column % kFloatLanes == 0;
    warp_chains[pass_index].apply_inverse<false>(points, is_aligned_row ? &field_index : nullptr,
                                                 on_fill);
    const VecF32 x = convert_to_float(to_nearest_index(points[0].x, 0, pass.width)) + 0.5f;
    const VecF32 y = convert_to_float(to_nearest_index(points[0].y, 0, pass.height)) + 0.5f;
    const float* m = pass.matrix;
    sources.column = to_nearest_index(m[0] * x + m[1] * y + m[2], pass.left, pass.right);
    sources.row = to_nearest_index(m[3] * x + m[4] * y + m[5], pass.top, pass.bottom);
    points[0] = {convert_to_float(sources.column) + 0.5f, convert_to_float(sources.row) + 0.5f};
  }
  sources.is_covered = coverage > 0;
  return sources;
}

// Returns whether a pixel's source row depends only on its row, and likewise for its column.
bool is_separable(const SampleParams& params) {
  const auto is_diagonal = [](const float* m) { return m[1] == 0 && m[3] == 0; };
  for (const PassParams* pass = params.passes; pass < params.passes + params.pass_count; ++pass) {
    if (!is_diagonal(pass->matrix)) return false;
    for (int slot = pass->first_slot; slot < pass->end_slot; ++slot) {
      const Instruction& step = params.instructions[slot];
      if (is_geometric(step.op) && (step.op > Op::kAffine || !is_diagonal(step.values))) {
        return false;
      }
    }
  }
  return true;
}

// Maps the output columns [left, right) of one row at a time to offsets in a plane of the mask.
// With separable geometry, all rows that are not entirely fill share one table of offsets.
class RowTracer {
 public:
  static constexpr int64_t kFilled = INT64_MIN;

  RowTracer(const SampleParams& params, Box box, int64_t row_stride, int64_t column_stride)
      : params_(params),
        left_(box.left),
        row_stride_(row_stride),
        column_stride_(column_stride),
        is_separable_(is_separable(params)),
        offsets_(box.right - box.left) {
    for (int pass_index = 0; pass_index < params.pass_count; ++pass_index) {
      warp_chains_.emplace_back(params, params.passes[pass_index]);
    }
  }

  // Each entry is kFilled, or an offset relative to the last result of `trace_row`.
  const std::vector<int64_t>& get_offsets() const { return offsets_; }

  // Returns whether later calls of `trace_row` leave the offsets unchanged.
  bool has_shared_offsets() const { return covered_column_ >= 0; }

  // Returns the row's base offset, or kFilled if no pixel of the row has a source.
  int64_t trace_row(int row) {
    if (has_shared_offsets()) {
      const SourcePixels sources = find_source_pixels(params_, warp_chains_, row, covered_column_);
      return sources.is_covered[0] ? (sources.row[0] - first_source_row_) * row_stride_ : kFilled;
    }
    const int count = offsets_.size();
    for (int first = 0; first < count; first += kFloatLanes) {
      const SourcePixels sources = find_source_pixels(params_, warp_chains_, row, left_ + first);
      int32_t rows[kFloatLanes], columns[kFloatLanes], is_covered[kFloatLanes];
      std::memcpy(rows, &sources.row, sizeof rows);
      std::memcpy(columns, &sources.column, sizeof columns);
      std::memcpy(is_covered, &sources.is_covered, sizeof is_covered);
      for (int lane = 0; lane < minimum<int>(kFloatLanes, count - first); ++lane) {
        offsets_[first + lane] =
            is_covered[lane] ? rows[lane] * row_stride_ + columns[lane] * column_stride_ : kFilled;
        if (is_separable_ && is_covered[lane]) {
          covered_column_ = left_ + first + lane, first_source_row_ = rows[lane];
        }
      }
    }
    return 0;
  }

 private:
  const SampleParams& params_;
  const int left_;
  const int64_t row_stride_, column_stride_;
  const bool is_separable_;
  std::vector<WarpChain> warp_chains_;
  std::vector<int64_t> offsets_;
  int covered_column_ = -1, first_source_row_ = 0;
};

// Writes the region `box` of `out`, which is C, H, W, from the mask and holes of `sample`.
template <class T>
void write_mask(T* out, const int64_t* sizes, Box box, Pixels<const T> mask,
                const SampleParams& params, const Boxes& holes, int64_t sample, T fill) {
  if (box.right <= box.left) return;
  const auto get_target = [=](int64_t channel, int64_t row, int64_t column) {
    return out + (channel * sizes[1] + row) * sizes[2] + column;
  };
  RowTracer tracer(params, box, mask.row_stride, mask.column_stride);
  const int64_t *offsets = tracer.get_offsets().data(), count = box.right - box.left;
  for (int64_t row = box.top, previous_base = 0; row < box.bottom; ++row) {
    const bool has_same_offsets = tracer.has_shared_offsets();
    const int64_t base = tracer.trace_row(row);
    for (int64_t channel = 0; channel < sizes[0]; ++channel) {
      T* target = get_target(channel, row, box.left);
      if (base == RowTracer::kFilled) {
        std::fill_n(target, count, fill);
      } else if (has_same_offsets && base == previous_base) {
        std::copy_n(target - sizes[2], count, target);
      } else {
        const T* source = mask.data + channel * mask.channel_stride + base;
        for (int64_t i = 0; i < count; ++i) {
          target[i] = offsets[i] == RowTracer::kFilled ? fill : source[offsets[i]];
        }
      }
    }
    previous_base = base;
  }
  for (int64_t index = 0; index < holes.boxes_per_sample; ++index) {
    const Box hole = Box::at(holes.get_corners(sample, index)) & box;
    for (int64_t channel = 0; channel < sizes[0] && hole.left < hole.right; ++channel) {
      for (int64_t row = hole.top; row < hole.bottom; ++row) {
        std::fill_n(get_target(channel, row, hole.left), hole.right - hole.left, fill);
      }
    }
  }
}

}  // namespace

void render_mask(Context context, Tensor out, Tensor mask, OptionalTensor layout_table,
                 Tensor instructions, Tensor passes, Tensor fields, Tensor perm, Tensor mix_boxes,
                 Tensor holes, int64_t fill, int64_t element_bytes) {
  const int64_t* sizes = out.sizes + 1;
  const int64_t size = sizes[0] * sizes[1] * sizes[2];
  const auto write = [&](auto element, int64_t sample, int64_t source, Box box) {
    using T = decltype(element);
    write_mask(out.as<T>() + sample * size, sizes, box, get_frame<T>(mask, layout_table, source, 0),
               SampleParams(instructions, passes, fields, source), Boxes(holes), source, T(fill));
  };
  const auto dispatch_write = [&](auto... arguments) {
    if (element_bytes == 1) write(int8_t{}, arguments...);
    if (element_bytes == 2) write(int16_t{}, arguments...);
    if (element_bytes == 4) write(int32_t{}, arguments...);
    if (element_bytes == 8) write(int64_t{}, arguments...);
  };
  parallel_for(context, out.sizes[0], 4 * size, [&](int64_t begin, int64_t end) {
    for (int64_t sample = begin; sample < end; ++sample) {
      dispatch_write(sample, sample, Box{0, 0, sizes[1], sizes[2]});
      if (mix_boxes.numel() == 0) continue;
      dispatch_write(sample, perm.as<int64_t>()[sample],
                     Box::at(Boxes(mix_boxes).get_corners(sample, 0)));
    }
  });
}

}  // namespace rk
