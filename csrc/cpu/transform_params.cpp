// Samples the transform parameters, as regkernels/reference/transform_params.py specifies.
#include "cpu/transform_params.h"

#include <array>
#include <cmath>
#include <numeric>

#include "cpu/parallel.h"
#include "cpu/random_values.h"
#include "cpu/shuffles.h"
#include "cpu_kernels.h"

namespace rk {
namespace {

constexpr int kCropAttempts = 10, kValueGroups = 8;

using Matrix = std::array<double, 9>;
constexpr Matrix kIdentityMatrix = {1, 0, 0, 0, 1, 0, 0, 0, 1};

Matrix multiply(const Matrix& matrix, const Matrix& n) {
  Matrix result = {};
  for (int i = 0; i < 27; ++i)
    result[i / 3] += matrix[i / 9 * 3 + i % 3] * n[i % 3 * 3 + i / 3 % 3];
  return result;
}

// The random words of one sample and slot.
struct UniformSampler {
  PhiloxWords<uint32_t> placement;
  RandomStream values;
  int64_t sample;

  double sample_uniform(int index, double low, double high) const {
    const uint32_t word = values.generate(sample * kValueGroups + index / 4).word[index % 4];
    return low + (high - low) * to_unit_interval(word);
  }
};

Matrix sample_resized_crop(const Option& option, const UniformSampler& sampler) {
  double height = option.low[2], width = option.low[3];
  double top = std::floor((option.height - height) / 2);
  double left = std::floor((option.width - width) / 2);
  for (int attempt = 0; attempt < kCropAttempts; ++attempt) {
    const double area = sampler.sample_uniform(2 * attempt, option.low[0], option.high[0]);
    const double ratio =
        std::exp(sampler.sample_uniform(2 * attempt + 1, option.low[1], option.high[1]));
    const double rows = std::floor(std::sqrt(area / ratio) + 0.5);
    const double columns = std::floor(std::sqrt(area * ratio) + 0.5);
    if (rows < 1 || rows > option.height || columns < 1 || columns > option.width) continue;
    height = rows, width = columns;
    top = to_uniform_index(sampler.placement.word[0], option.height - height + 1);
    left = to_uniform_index(sampler.placement.word[1], option.width - width + 1);
    break;
  }
  return {width / option.out_width, 0, left, 0, height / option.out_height, top, 0, 0, 1};
}

Matrix make_affine_matrix(const Matrix& values) {
  const auto [angle, shift_x, shift_y, scale, shear_x, shear_y, center_x, center_y, unused] =
      values;
  const double a = std::cos(angle - shear_y) / std::cos(shear_y);
  const double c = std::sin(angle - shear_y) / std::cos(shear_y);
  const double b = a * std::tan(shear_x) + std::sin(angle);
  const double d = std::cos(angle) - c * std::tan(shear_x);
  const double x = center_x + std::floor(shift_x + 0.5), y = center_y + std::floor(shift_y + 0.5);
  return {d / scale,  b / scale, center_x - (d * x + b * y) / scale,
          -c / scale, a / scale, center_y - (a * y - c * x) / scale,
          0,          0,         1};
}

Matrix make_perspective_matrix(const Option& option, Matrix corners) {
  for (double& corner : corners) corner = std::floor(corner);
  const auto [x0, y0, x1, y1, x2, y2, x3, y3, unused] = corners;
  const double sum_x = x0 - x1 + x2 - x3, sum_y = y0 - y1 + y2 - y3;
  const double area = (x1 - x2) * (y3 - y2) - (x3 - x2) * (y1 - y2), divisor = area ? area : 1;
  const double g = (sum_x * (y3 - y2) - (x3 - x2) * sum_y) / divisor;
  const double h = ((x1 - x2) * sum_y - sum_x * (y1 - y2)) / divisor;
  const double a = x1 - x0 + g * x1, b = x3 - x0 + h * x3;
  const double d = y1 - y0 + g * y1, e = y3 - y0 + h * y3;
  const double extent_x = option.width - 1, extent_y = option.height - 1;
  return {extent_x * (e - y0 * h), extent_x * (x0 * h - b), extent_x * (b * y0 - x0 * e),
          extent_y * (y0 * g - d), extent_y * (a - x0 * g), extent_y * (x0 * d - a * y0),
          d * h - e * g,           b * g - a * h,           a * e - b * d};
}

Matrix sample_values(const Option& option, const UniformSampler& sampler) {
  const Op op = option.op;
  if (op == Op::kElastic) return kIdentityMatrix;
  if (op == Op::kResizedCrop) return sample_resized_crop(option, sampler);
  Matrix values = {};
  for (int i = 0; i < kValueCount; ++i) {
    const double low = option.low[i], high = option.high[i];
    values[i] = low == high ? low : sampler.sample_uniform(i, low, high);
  }
  if (op == Op::kAxisAligned) {
    values[5] += to_uniform_index(sampler.placement.word[0], values[6]);
    values[2] += to_uniform_index(sampler.placement.word[1], values[7]);
    values[6] = values[7] = 0, values[8] = 1;
  }
  return op == Op::kAffine        ? make_affine_matrix(values)
         : op == Op::kPerspective ? make_perspective_matrix(option, values)
                                  : values;
}

// The bounds of a rectangle after a transform that preserves or swaps the axes.
struct Bounds {
  int top, left, bottom, right;

  Bounds(const Matrix& matrix, double height, double width) {
    const double extent_x = matrix[0] * width + matrix[1] * height,
                 extent_y = matrix[3] * width + matrix[4] * height;
    top = std::lround(matrix[5] + minimum(extent_y, 0.0)),
    bottom = std::lround(matrix[5] + maximum(extent_y, 0.0));
    left = std::lround(matrix[2] + minimum(extent_x, 0.0));
    right = std::lround(matrix[2] + maximum(extent_x, 0.0));
  }
};

// Accumulates the geometry of one pass.
struct PassBuilder {
  double height, width, shrink[2] = {1, 1};  // along x and y
  Matrix matrix = kIdentityMatrix, warp_matrix = kIdentityMatrix;
  Bounds window;
  Filter filter = Filter::kNone, warp_filter = Filter::kNone;

  explicit PassBuilder(const Option& first)
      : height(first.height), width(first.width), window(kIdentityMatrix, height, width) {}

  // Returns whether the step with matrix `n` was folded into the resampling, or is a warp.
  bool try_fold(const Option& option, const Matrix& n) {
    const Filter step_filter = option.filter;
    if (warp_filter == Filter::kNone && Op(option.op) <= Op::kResizedCrop) {
      const Bounds source(n, option.out_height, option.out_width);
      if (source.top >= 0 && source.left >= 0 && source.bottom <= height && source.right <= width) {
        matrix = multiply(matrix, n), height = option.out_height, width = option.out_width;
        if (filter == Filter::kNone) window = Bounds(matrix, height, width), filter = step_filter;
        return true;
      }
    }
    warp_filter =
        maximum(warp_filter, step_filter == Filter::kTent ? Filter::kLinear
                                                          : maximum(step_filter, Filter::kNearest));
    for (int axis = 0; axis < 2 && step_filter == Filter::kTent; ++axis) {
      const double x = warp_matrix[3 * axis], y = warp_matrix[3 * axis + 1];
      shrink[axis] = maximum(1.0, std::hypot(x * n[0], y * n[4]) / std::hypot(x, y) / M_SQRT2);
    }
    warp_matrix = multiply(warp_matrix, {n[0], n[1], 0, n[3], n[4], 0, 0, 0, 1});
    return false;
  }

  void write(PassParams& pass) const {
    const double rows = maximum(std::floor(height / shrink[1] + 0.5), 1.0);
    const double columns = maximum(std::floor(width / shrink[0] + 0.5), 1.0);
    const double stretch[] = {width / columns, height / rows, 1};
    for (int i = 0; i < 6; ++i) pass.matrix[i] = matrix[i] * stretch[i % 3];
    pass.top = window.top, pass.left = window.left;
    pass.bottom = window.bottom, pass.right = window.right;
    pass.height = int(rows), pass.width = int(columns);
    pass.filter = rows < height || columns < width ? Filter::kTent : filter,
    pass.warp_filter = warp_filter;
    pass.scale_y = rows / height, pass.scale_x = columns / width;
  }
};

void sample_instructions(Instruction* instructions, PassParams* passes, const Option* options,
                         const Slot* slots, int count, const Key& key, int64_t sample) {
  PassParams* pass = passes;
  PassBuilder builder(options[slots->first_option]);
  pass->first_slot = 0;
  for (int index = 0, next_active_slot = 0; index < count; ++index) {
    const Slot& slot = slots[index];
    const uint32_t choice = RandomStream(key, slot.choice_offset).generate(sample).word[3];
    const Option& option = options[slot.first_option + to_uniform_index(choice, slot.option_count)];
    const UniformSampler sampler = {RandomStream(key, slot.placement_offset).generate(sample),
                                    RandomStream(key, slot.values_offset), sample};
    if (slot.starts_pass) builder = PassBuilder(option), (++pass)->first_slot = index;
    if (index >= next_active_slot &&
        KeepThreshold(option.probability).is_kept(sampler.placement.word[2])) {
      next_active_slot = index + 1 + option.skip_count;
    }
    Instruction& instruction = instructions[index] = {};
    if (index >= next_active_slot && option.op != Op::kIdentity) {
      const Matrix values = sample_values(option, sampler);
      if (!is_geometric(option.op) || !builder.try_fold(option, values)) {
        instruction.op = option.op, instruction.filter = option.filter;
        instruction.height = option.height, instruction.width = option.width;
        instruction.border = option.border;
        std::copy_n(option.fill, kFillCount, instruction.fill);
        std::copy(values.begin(), values.end(), instruction.values);
      }
    }
    if (index + 1 < count && !slots[index + 1].starts_pass) continue;
    builder.write(*pass);
    pass->out_height = int(option.out_height), pass->out_width = int(option.out_width);
    pass->end_slot = index + 1;
  }
}

int reflect_index(int index, int size) {
  const int period = maximum(2 * size - 2, 1), folded = std::abs(index) % period;
  return minimum(folded, period - folded);
}

// A vertical Gaussian blur with reflect padding.
class GaussianBlur {
 public:
  GaussianBlur(int size, double sigma, int radius)
      : size_(size),
        weights_(2 * radius + kRows),
        source_rows_(round_up(size, kRows) + 2 * radius) {
    std::vector<double> taps;
    for (int i = -radius; i <= radius; ++i) {
      taps.push_back(i ? std::exp(-0.5 * i * i / (sigma * sigma)) : 1);
    }
    const double total = std::accumulate(taps.begin(), taps.end(), 0.0);
    for (size_t tap = 0; tap < taps.size(); ++tap) {
      for (int row = 0; row < kRows; ++row) weights_[row + tap][row] = taps[tap] / total;
    }
    for (size_t i = 0; i < source_rows_.size(); ++i)
      source_rows_[i] = reflect_index(int(i) - radius, size);
  }

  // Blurs a strip that is one vector wide. Calls callback(first row, sums) for each block of kRows
  // rows, so that one load contributes to kRows outputs.
  template <class Callback>
  RK_INLINE void run(const VecF32* strip, Callback callback) const {
    const int count = weights_.size();
    for (int row = 0; row < size_; row += kRows) {
      VecF32 sums[kRows] = {};
      for (int source_row = 0; source_row < count; ++source_row) {
        const VecF32 values = strip[source_rows_[row + source_row]];
        RK_UNROLL
        for (int i = 0; i < kRows; ++i) sums[i] += weights_[source_row][i] * values;
      }
      callback(row, sums);
    }
  }

 private:
  static constexpr int kRows = kFloatLanes;

  int size_;
  std::vector<std::array<float, kRows>> weights_;  // for each source row that a block reads
  std::vector<int> source_rows_;
};

void sample_elastic_field(const SampleParams& params, const Option& option,
                          const RandomValues& random, int64_t sample) {
  const int height = option.height, width = option.width, pitch = round_up(width, kFloatLanes);
  const GaussianBlur blur_x(width, option.low[2], option.low[4]);
  const GaussianBlur blur_y(height, option.low[3], option.low[5]);
  const int rows = round_up(height, kFloatLanes);
  const auto strips = allocate_scratch<VecF32>(int64_t(rows) * pitch / kFloatLanes),
             transposed = allocate_scratch<VecF32>(pitch);
  std::vector<uint32_t> words(kFloatLanes * pitch);
  for (int axis = 0; axis < 2; ++axis) {
    const float amplitude = option.low[axis] * 0x1p-15;
    for (int top = 0; top < height; top += kFloatLanes) {
      for (int i = 0; i < minimum(kFloatLanes, height - top); ++i) {
        const int64_t source_row = ((2 * sample + axis) << kSideBits) + top + i;
        random.generate_uniform(&words[i * pitch], source_row << kSideBits, width);
      }
      for (int left = 0; left < width; left += kFloatLanes) {
        VecF32 noise[kFloatLanes];
        RK_UNROLL
        for (int i = 0; i < kFloatLanes; ++i) {
          VecU32 values;
          std::memcpy(&values, &words[i * pitch + left], sizeof values);
          noise[i] = (__builtin_convertvector(VecI32(values >> 16), VecF32) - 32767.5f) * amplitude;
        }
        transpose_block(noise);
        std::copy_n(noise, kFloatLanes, &transposed[left]);
      }
      blur_x.run(transposed.get(), [&](int left, VecF32(&sums)[kFloatLanes]) RK_INLINE_LAMBDA {
        transpose_block(sums);
        RK_UNROLL
        for (int i = 0; i < kFloatLanes; ++i)
          strips[int64_t(left / kFloatLanes) * rows + top + i] = sums[i];
      });
    }
    for (int left = 0; left < width; left += kFloatLanes) {
      float* target = params.field + axis * params.field_plane + left;
      blur_y.run(&strips[int64_t(left / kFloatLanes) * rows],
                 [&](int top, VecF32(&sums)[kFloatLanes]) RK_INLINE_LAMBDA {
        RK_UNROLL
        for (int i = 0; i < kFloatLanes; ++i) {
          if (top + i < height) store(target + (top + i) * params.field_pitch, sums[i]);
        }
      });
    }
  }
}

}  // namespace

void sample_pipeline_params(Context context, Tensor instructions, Tensor passes, Tensor fields,
                            Tensor, Tensor options, Tensor slots, Key key, int64_t elastic_slot,
                            int64_t offset, Tensor perm, Tensor lam, Tensor weights,
                            Tensor mix_boxes, Tensor holes, Tensor moves, const IntArray& extents,
                            const DoubleArray& mixing, bool per_sample, const DoubleArray& erasing,
                            const IntArray& sides, const IntArray& offsets) {
  if (perm.numel()) {
    sample_batch(context, perm, lam, weights, mix_boxes, holes, moves, key, {}, {}, extents, mixing,
                 per_sample, erasing, sides, {}, true, offsets);
  }
  const int64_t count = instructions.sizes[1], cost = 1024 * count + 16 * fields.strides[0];
  parallel_for(context, instructions.sizes[0], cost, [&](int64_t begin, int64_t end) {
    for (int64_t sample = begin; sample < end; ++sample) {
      const Slot* sample_slots = slots.as<Slot>() + sample % slots.sizes[0] * count;
      sample_instructions(instructions.as<Instruction>() + sample * count,
                          passes.as<PassParams>() + sample * passes.sizes[1], options.as<Option>(),
                          sample_slots, count, key, sample);
      const SampleParams params(instructions, passes, fields, sample);
      if (params.field && params.instructions[elastic_slot].op == Op::kElastic) {
        sample_elastic_field(params, options.as<Option>()[sample_slots[elastic_slot].first_option],
                             RandomValues(key, offset), sample);
      }
    }
  });
}

}  // namespace rk
