// The separable filter of a pass, which applies crops, resizes, flips and quarter turns at once.
//
// It processes kFloatLanes output rows at a time. The results of the vertical filter are transposed
// so that each lane is one output row, and the horizontal filter then needs no gather.
#pragma once

#include <cmath>

#include "cpu/image_buffer.h"
#include "cpu/transform_params.h"

namespace rk {

// The indices first + step * i for i < count. `step` is 1 or -1.
struct IndexRange {
  int first, step, count;
};

// The filter taps along one source axis. Every output has the same number of taps.
class FilterTaps {
 public:
  int begin, end;  // the range of source indices that is read

  // Output i is centered at origin + step * (i + 1/2). `stride` is the source's, along this axis.
  void compute(IndexRange outputs, float origin, float step, int low, int high, Filter filter,
               int64_t stride) {
    const int output_count = outputs.count;
    const float radius = filter >= Filter::kTent ? maximum(std::abs(step), 1.0f) : 1;
    const float support = filter == Filter::kCubic ? 2 * radius : radius;
    count_ = filter <= Filter::kNearest ? 1 : minimum<int>(std::ceil(2 * support), high - low);
    const int blocks = ceil_div(output_count, kFloatLanes);
    weights_.resize(blocks * count_), offsets_.resize(blocks * count_ * kFloatLanes);
    const auto get_first_taps = [&](VecF32 center) {
      const VecF32 start =
          filter <= Filter::kNearest ? center + kTieBreak : center - support + 0.5f;
      return truncate_to_int(clamp_nan_to_low(start, low, high - count_));
    };
    const auto get_centers = [&](VecF32 index) {
      const VecF32 offset = float(outputs.step) * clamp_nan_to_low(index, 0, output_count - 1);
      return origin + step * (offset + (outputs.first + 0.5f));
    };
    const VecI32 ends = get_first_taps(get_centers(VecF32{0, float(output_count)}));
    begin = minimum(ends[0], ends[1]), end = maximum(ends[0], ends[1]) + count_;
    for (int block = 0; block < blocks; ++block) {
      const VecF32 center = get_centers(get_lane_indices<VecF32>() + float(block * kFloatLanes));
      const VecI32 first = get_first_taps(center);
      VecF32 *weights = &weights_[block * count_], total = {};
      for (int tap = 0; tap < count_; ++tap) {
        const VecF32 distance = (convert_to_float(first + tap) + 0.5f - center) * (1 / radius);
        total += weights[tap] = evaluate_filter(lanewise_max(distance, -distance), filter);
        for (int lane = 0; lane < kFloatLanes; ++lane) {
          const int source_index = std::clamp(first[lane] + tap, begin, end - 1);
          offsets_[(block * count_ + tap) * kFloatLanes + lane] = (source_index - begin) * stride;
        }
      }
      for (int tap = 0; tap < count_; ++tap) weights[tap] /= total;
    }
  }

  // Returns the lowest and highest offset that `block` reads.
  std::pair<int64_t, int64_t> get_offset_range(int block) const {
    const int64_t *first = &offsets_[block * count_ * kFloatLanes],
                  *last = first + (count_ - 1) * kFloatLanes;
    return {minimum(first[0], first[kFloatLanes - 1]), maximum(last[0], last[kFloatLanes - 1])};
  }

  // Computes a block of outputs. read(offset) returns a vector of source values at that offset.
  template <class Read>
  RK_INLINE void sum(VecF32 (&sums)[kFloatLanes], int block, Read read) const {
    const float* weights = reinterpret_cast<const float*>(&weights_[block * count_]);
    const int64_t* offsets = &offsets_[block * count_ * kFloatLanes];
    RK_UNROLL
    for (int i = 0; i < kFloatLanes; ++i) sums[i] = weights[i] * read(offsets[i]);
    for (int tap = 1; tap < count_; ++tap) {
      weights += kFloatLanes, offsets += kFloatLanes;
      RK_UNROLL
      for (int i = 0; i < kFloatLanes; ++i) sums[i] += weights[i] * read(offsets[i]);
    }
  }

 private:
  static VecF32 evaluate_filter(VecF32 distance, Filter filter) {
    if (filter <= Filter::kNearest) return splat<VecF32>(1);
    if (filter != Filter::kCubic) return lanewise_max(1 - distance, VecF32{});
    const VecF32 inner_lobe = (1.5f * distance - 2.5f) * distance * distance + 1;
    const VecF32 outer_lobe = ((2.5f - 0.5f * distance) * distance - 4) * distance + 2;
    return distance < 1 ? inner_lobe : distance < 2 ? outer_lobe : VecF32{};
  }

  int count_;
  std::vector<VecF32> weights_;
  std::vector<int64_t> offsets_;
};

class Resampler {
 public:
  template <class T>
  void resample(ImageBuffer& image, Pixels<const T> source, int channels, const PassParams& pass) {
    image.resize(channels, pass.height, pass.width);
    const bool is_transposed = pass.matrix[0] == 0;
    const IndexRange rows{0, 1, is_transposed ? image.width : image.height};
    const IndexRange columns{0, 1, is_transposed ? image.height : image.width};
    filter_strips(source, channels, pass, rows, columns,
                  [&](int channel, int top, const VecF32* filtered) {
      float* target = is_transposed ? image.row(channel, 0) + top : image.row(channel, top);
      filter_horizontally(target, image.pitch, filtered, columns.count, is_transposed);
    });
  }

  // Calls write_row(channel, i, values) for row i of a region, while that row is in the cache. The
  // pass must not transpose.
  template <class T, class WriteRow>
  void resample_rows(Pixels<const T> source, int channels, const PassParams& pass, IndexRange rows,
                     IndexRange columns, const WriteRow& write_row) {
    strip_.resize(1, kFloatLanes, columns.count);
    filter_strips(source, channels, pass, rows, columns,
                  [&](int channel, int top, const VecF32* filtered) {
      filter_horizontally(strip_.row(0, 0), strip_.pitch, filtered, columns.count, false);
      for (int row = top; row < minimum(top + kFloatLanes, rows.count); ++row) {
        write_row(channel, row, strip_.row(0, row - top));
      }
    });
  }

 private:
  // Filters vertically, and calls finish_strip(channel, first row, one vector per source column).
  template <class T, class FinishStrip>
  void filter_strips(Pixels<const T> source, int channels, const PassParams& pass,
                     IndexRange output_rows, IndexRange output_columns, FinishStrip finish_strip) {
    const float* m = pass.matrix;
    const int row_count = output_rows.count;
    vertical_.compute(output_rows, m[5], m[3] + m[4], pass.top, pass.bottom, pass.filter,
                      source.row_stride);
    horizontal_.compute(output_columns, m[2], m[0] + m[1], pass.left, pass.right, pass.filter,
                        source.column_stride);
    // Interleaved channels share one vertical pass.
    const int group_channels =
        source.channel_stride == 1 && source.column_stride >= channels ? channels : 1;
    const int64_t run_length =
        (horizontal_.end - horizontal_.begin - 1) * source.column_stride + group_channels;
    if (int64_t(columns_.size()) < run_length + kFloatLanes)
      columns_.resize(run_length + kFloatLanes);
    const T* origin = source.data + vertical_.begin * source.row_stride +
                      horizontal_.begin * source.column_stride;
    for (int channel = 0; channel < channels; channel += group_channels) {
      for (int block = 0; block * kFloatLanes < row_count; ++block) {
        const bool is_last = (block + 1) * kFloatLanes >= row_count;
        const auto [low, high] = vertical_.get_offset_range(is_last ? 0 : block + 1);
        const T* plane = origin + channel * source.channel_stride;
        const T* next =
            is_last && channel + group_channels < channels ? plane + source.channel_stride : plane;
        const int64_t rows = (high - low) / maximum<int64_t>(source.row_stride, 1) + 1;
        filter_vertically(plane, run_length, block,
                          PrefetchRows<T>{next + low, source.row_stride,
                                          minimum<int64_t>(rows, 8 * kFloatLanes)});
        for (int group_index = 0; group_index < group_channels; ++group_index) {
          finish_strip(channel + group_index, block * kFloatLanes, &columns_[group_index]);
        }
      }
    }
  }

  // The rows that the next block reads, which are too many streams for the hardware prefetcher.
  template <class T>
  struct PrefetchRows {
    const T* first;
    int64_t stride, rows;
  };

  template <class T>
  void filter_vertically(const T* input, int64_t run_length, int block, PrefetchRows<T> prefetch) {
    constexpr int kElementsPerCacheLine = 64 / sizeof(T),
                  kVectorsPerCacheLine = kElementsPerCacheLine / kFloatLanes;
    for (int64_t chunk = 0; chunk < run_length; chunk += kFloatLanes) {
      for (int64_t row = chunk / kFloatLanes % kVectorsPerCacheLine; row < prefetch.rows;
           row += kVectorsPerCacheLine) {
        __builtin_prefetch(prefetch.first + row * prefetch.stride + chunk, 0, 2);
      }
      const int64_t start = maximum<int64_t>(minimum(chunk, run_length - kFloatLanes), 0);
      VecF32 sums[kFloatLanes];
      if (run_length >= kFloatLanes) {
        vertical_.sum(sums, block, [=](int64_t offset) { return load(input + start + offset); });
      } else {
        vertical_.sum(sums, block,
                      [=](int64_t offset) { return load_partial(input + offset, run_length); });
      }
      transpose_block(sums);
      VecF32* target = &columns_[start];
      RK_UNROLL
      for (int i = 0; i < kFloatLanes; ++i) target[i] = sums[i];
    }
  }

  template <class T>
  __attribute__((noinline)) static VecF32 load_partial(const T* input, int count) {
    return load(input, count);
  }

  void filter_horizontally(float* target, int64_t pitch, const VecF32* columns, int column_count,
                           bool is_transposed) const {
    for (int block = 0; block * kFloatLanes < column_count;
         ++block, target += is_transposed ? kFloatLanes * pitch : kFloatLanes) {
      VecF32 sums[kFloatLanes];
      horizontal_.sum(sums, block, [=](int64_t offset) { return columns[offset]; });
      if (!is_transposed) transpose_block(sums);
      RK_UNROLL
      for (int i = 0; i < kFloatLanes; ++i) store(target + i * pitch, sums[i]);
    }
  }

  FilterTaps vertical_, horizontal_;
  std::vector<VecF32> columns_;
  ImageBuffer strip_;
};

}  // namespace rk
