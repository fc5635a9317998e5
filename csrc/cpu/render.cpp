// Applies transform parameters, as regkernels/reference/render.py specifies. Each thread processes
// entire frames: it reads the cropped region once, alternates between two buffers that stay in its
// cache, and writes the result once.
#include "cpu/colors.h"
#include "cpu/filters.h"
#include "cpu/frame_writer.h"
#include "cpu/placement.h"
#include "cpu/resample.h"
#include "cpu/warp.h"
#include "cpu_kernels.h"

namespace rk {
namespace {

// Interpolation works on tiles of this many rows, whose source points are closer than a row's.
constexpr int kTileRows = kFloatLanes == 16 ? 4 : 1;

// Unless `overshoot_limit` is 0, the interpolated values are clamped to [0, overshoot_limit].
template <Filter kFilter>
void apply_warps(ImageBuffer& out, const ImageBuffer& image, const SampleParams& params,
                 const PassParams& pass, float overshoot_limit) {
  constexpr bool kBilinear = kFilter == Filter::kLinear;
  using Tile =
      std::conditional_t<kFilter == Filter::kCubic, CubicInterpolator, Interpolator<kBilinear>>;
  out.resize(image.channels, pass.out_height, pass.out_width);
  const WarpChain warps(params, pass);
  const int channels = image.channels, height = image.height, width = image.width;
  const int64_t pitch = out.pitch;
  for (int top = 0; top < out.height; top += kTileRows) {
    for (int column = 0; column < out.width; column += kFloatLanes) {
      Points points[kTileRows];
      int64_t field_indices[kTileRows];
      VecF32 coverage[kTileRows], fill_sum[kFillCount][kTileRows], x[kTileRows], y[kTileRows];
      RK_UNROLL
      for (int i = 0; i < kTileRows; ++i) {
        const int row = minimum(top + i, out.height - 1);
        coverage[i] = splat<VecF32>(1);
        points[i] = Points::from_row(row, column);
        field_indices[i] = row * params.field_pitch + column;
      }
      bool is_fully_covered = true;
      warps.apply_inverse<kBilinear>(points, field_indices,
                                     [&](const Instruction& step, const auto& step_coverage) {
        for (int i = 0; i < kTileRows; ++i) {
          const VecF32 weight = coverage[i] * (1 - step_coverage[i]);
          for (int channel = 0; channel < minimum(channels, kFillCount); ++channel) {
            const VecF32 previous_sum = is_fully_covered ? VecF32{} : fill_sum[channel][i];
            // A fill may be NaN, so a weight of 0 is not multiplied.
            fill_sum[channel][i] =
                weight > 0 ? previous_sum + weight * step.fill[channel] : previous_sum;
          }
          coverage[i] *= step_coverage[i];
        }
        is_fully_covered = false;
      });
      // Only a bicubic tile takes long enough to repay this test.
      const bool is_fill_only = kFilter == Filter::kCubic && !is_fully_covered &&
                                std::all_of(coverage, coverage + kTileRows,
                                            [](VecF32 row) { return sum_lanes(row) == 0; });
      if (is_fill_only) {
        for (int channel = 0; channel < channels; ++channel) {
          for (int i = 0; i < kTileRows; ++i) {
            store(out.row(channel, top + i) + column,
                  fill_sum[minimum(channel, kFillCount - 1)][i]);
          }
        }
        continue;
      }
      RK_UNROLL
      for (int i = 0; i < kTileRows; ++i) x[i] = points[i].x, y[i] = points[i].y;
      transpose_block(x), transpose_block(y);
      Tile tiles[kTileRows];
      bool fits_windows = true;
      RK_UNROLL
      for (int i = 0; i < kTileRows; ++i) {
        new (&tiles[i]) Tile({x[i], y[i]}, height, width, image.pitch);
        fits_windows &= tiles[i].try_fit_window(height, width);
      }
      for (int channel = 0; channel < channels; ++channel) {
        const float* plane = image.row(channel, 0);
        VecF32 rows[kTileRows];
        if (fits_windows) {
          RK_UNROLL
          for (int i = 0; i < kTileRows; ++i) rows[i] = tiles[i].read_from_window(plane);
        } else {
          RK_UNROLL
          for (int i = 0; i < kTileRows; ++i) rows[i] = tiles[i](plane);
        }
        transpose_block(rows);
        float* target = out.row(channel, top) + column;
        RK_UNROLL
        for (int i = 0; i < kTileRows; ++i) {
          VecF32 values = overshoot_limit ? clamp_pixels(rows[i], overshoot_limit) : rows[i];
          if (!is_fully_covered) {
            const VecF32 fill = fill_sum[minimum(channel, kFillCount - 1)][i];
            values = coverage[i] > 0 ? values * coverage[i] + fill : fill;
          }
          __builtin_prefetch(target + (kTileRows + i) * pitch, 1);
          store(target + i * pitch, values);
        }
      }
    }
  }
}

template <class Body>
void dispatch_pixel(DType dtype, Body body) {
  dispatch_float_or_byte(dtype, [&](auto element) {
    if constexpr (!std::is_same_v<decltype(element), double>) body(element);
  });
}

bool is_identity_resampling(const PassParams& pass, const ImageBuffer& image) {
  const float identity[] = {1, 0, 0, 0, 1, 0};
  return std::equal(identity, identity + 6, pass.matrix) && pass.height == image.height &&
         pass.width == image.width;
}

// The buffers and resampler of one thread.
class Renderer {
 public:
  template <class T>
  void render_frame(const FrameWriter& out, Pixels<const T> source, int channels,
                    const SampleParams& params, int64_t frame, float max_pixel_value) {
    if (params.pass_count == 1 && try_place(out, source, params, max_pixel_value)) return;
    resampler_.resample(image_, source, channels, params.passes[0]);
    run_passes(out, params, frame, max_pixel_value);
  }

 private:
  static float get_overshoot_limit(const PassParams& pass, float max_pixel_value) {
    const bool is_cubic = pass.filter == Filter::kCubic || pass.warp_filter == Filter::kCubic;
    return is_cubic && max_pixel_value > 1 ? max_pixel_value : 0;
  }

  // Runs the last pass from `source` directly to `out`, if that pass is a Placement.
  template <class T>
  bool try_place(const FrameWriter& out, Pixels<const T> source, const SampleParams& params,
                 float max_pixel_value) {
    const PassParams& pass = params.passes[params.pass_count - 1];
    const std::optional<Placement> placement = find_placement(params, pass);
    if (!placement) return false;
    const Box box = placement->box;
    const float limit = get_overshoot_limit(pass, max_pixel_value);
    resampler_.resample_rows(source, out.channels, pass, placement->rows, placement->columns,
                             [&](int channel, int row, const float* values) {
      out.write_row(channel, box.top + row, box.left, box.right - box.left, values, limit);
    });
    for (int channel = 0; channel < out.channels && placement->fill; ++channel) {
      out.fill_outside(channel, box, placement->fill[minimum(channel, kFillCount - 1)]);
    }
    return true;
  }

  void run_passes(const FrameWriter& out, const SampleParams& params, int64_t frame,
                  float max_pixel_value) {
    for (int pass_index = 0; pass_index < params.pass_count; ++pass_index) {
      const PassParams& pass = params.passes[pass_index];
      const bool resamples = pass_index > 0 && !is_identity_resampling(pass, image_);
      const bool has_warps = pass.warp_filter != Filter::kNone;
      if (pass_index > 0 && pass_index == params.pass_count - 1 && (resamples || has_warps) &&
          try_place(out, image_.pixels(), params, max_pixel_value)) {
        return;
      }
      if (resamples) {
        resampler_.resample(temporary_, image_.pixels(), image_.channels, pass);
        std::swap(image_, temporary_);
      }
      const float overshoot_limit = get_overshoot_limit(pass, max_pixel_value);
      if (has_warps) {
        const auto run = pass.warp_filter == Filter::kCubic    ? apply_warps<Filter::kCubic>
                         : pass.warp_filter == Filter::kLinear ? apply_warps<Filter::kLinear>
                                                               : apply_warps<Filter::kNearest>;
        run(temporary_, image_, params, pass, overshoot_limit);
        std::swap(image_, temporary_);
      } else if (overshoot_limit) {
        rescale(image_, 1, 0, max_pixel_value);
      }
      for (int slot = pass.first_slot; slot < pass.end_slot; ++slot) {
        apply_instruction(params.instructions[slot], frame, max_pixel_value);
      }
    }
    for (int channel = 0; channel < out.channels; ++channel) {
      for (int row = 0; row < image_.height; ++row) {
        out.write_row(channel, row, 0, image_.width, image_.row(channel, row));
      }
    }
  }

  void apply_instruction(const Instruction& instruction, int64_t frame, float max_pixel_value) {
    switch (Op(instruction.op)) {
      case Op::kBlur:
        blur(temporary_, image_, &instruction);
        return std::swap(image_, temporary_);
      case Op::kNoise:
        return add_noise(image_, instruction.values, frame, max_pixel_value);
      case Op::kSaveImage:
        return mixer_.save(image_);
      case Op::kEndChain:
        return mixer_.end_chain(image_, instruction.values[0]);
      case Op::kBlendChains:
        return mixer_.blend_chains(image_, instruction.values[0]);
      default:
        return apply_color_op(image_, temporary_, instruction, max_pixel_value);
    }
  }

  Resampler resampler_;
  ChainMixer mixer_;
  ImageBuffer image_, temporary_;
};

}  // namespace

void render(Context context, Tensor out, Tensor x, OptionalTensor layout_table, int64_t channels,
            Tensor instructions, Tensor passes, Tensor fields, Tensor, Tensor, bool rounds_to_uint8,
            const DoubleArray& scales, const DoubleArray& shifts) {
  if (x.dtype == DType::kDouble || out.dtype == DType::kDouble) {
    throw std::invalid_argument("render does not support float64");
  }
  const bool is_uint16 = x.dtype == DType::kOther;  // the only input dtype that DType lacks
  const float max_pixel_value = is_uint16 ? 65535 : x.dtype == DType::kUInt8 ? 255 : 1;
  const int64_t frames = out.sizes[1], size = out.sizes[2] * out.sizes[3] * out.sizes[4];
  parallel_for(context, out.sizes[0] * frames, 4 * size, [&](int64_t begin, int64_t end) {
    Renderer renderer;
    for (int64_t task = begin; task < end; ++task) {
      const SampleParams params(instructions, passes, fields, task / frames);
      std::optional<FrameWriter> writer;
      dispatch_pixel(out.dtype, [&](auto element) {
        writer.emplace(out.as<decltype(element)>() + task * size, out.sizes + 2, rounds_to_uint8,
                       scales, shifts);
      });
      const auto render_frame = [&](auto element) {
        const int64_t frame = task % frames;
        const auto source = get_frame<decltype(element)>(x, layout_table, task / frames, frame);
        renderer.render_frame(*writer, source, channels, params, frame, max_pixel_value);
      };
      is_uint16 ? render_frame(UInt16{}) : dispatch_pixel(x.dtype, render_frame);
    }
  });
}

}  // namespace rk
