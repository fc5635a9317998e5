// Copies a rectangle of pixels between memory layouts, optionally flipped or rotated.
#pragma once

#include <cstring>
#include <utility>

#include "cpu/tiles.h"

namespace rk {

struct Box {
  int64_t top, left, bottom, right;

  static Box at(const int64_t* low) { return {low[0], low[1], low[2], low[3]}; }

  Box operator&(Box other) const {
    return {maximum(top, other.top), maximum(left, other.left), minimum(bottom, other.bottom),
            minimum(right, other.right)};
  }
};

// A pointer and its channel, row and column strides in elements, which may be negative.
template <class T>
struct Pixels {
  T* data;
  int64_t channel_stride, row_stride, column_stride;
};

using Bytes = uint8_t __attribute__((vector_size(16)));
constexpr int kRgbChunk = 16;  // pixels per three vectors, interleaved or planar

// Returns the index, among a source chunk's 48 bytes, of the destination's byte `byte`.
template <bool kFromInterleaved, bool kToInterleaved, bool kFlipped>
constexpr int get_rgb_source_byte(int byte) {
  const int channel = kToInterleaved ? byte % 3 : byte / kRgbChunk;
  const int column = kToInterleaved ? byte / 3 : byte % kRgbChunk;
  const int from = kFlipped ? kRgbChunk - 1 - column : column;
  return kFromInterleaved ? from * 3 + channel : channel * kRgbChunk + from;
}

// Returns the bytes that source vector kFrom contributes to destination vector kTo.
template <int (*kSource)(int), int kTo, int kFrom, int... kByte>
RK_INLINE Bytes shuffle_rgb_bytes(Bytes from, std::integer_sequence<int, kByte...>) {
  constexpr Bytes kSelectMask = {uint8_t(kSource(kTo * 16 + kByte) / 16 == kFrom ? 0xFF : 0)...};
  return Bytes{from[std::integral_constant<int, kSource(kTo * 16 + kByte) % 16>::value]...} &
         kSelectMask;
}

template <int (*kSource)(int), int kTo>
RK_INLINE void store_rgb_vector(uint8_t* to, const Bytes (&from)[3]) {
  constexpr auto kBytes = std::make_integer_sequence<int, 16>();
  const Bytes bytes = shuffle_rgb_bytes<kSource, kTo, 0>(from[0], kBytes) |
                      shuffle_rgb_bytes<kSource, kTo, 1>(from[1], kBytes) |
                      shuffle_rgb_bytes<kSource, kTo, 2>(from[2], kBytes);
  std::memcpy(to, &bytes, sizeof bytes);
}

// Requires at least kRgbChunk columns, because a row's last chunk overlaps the previous one.
template <bool kFromInterleaved, bool kToInterleaved, bool kFlipped>
void copy_rgb(Pixels<uint8_t> to, Pixels<const uint8_t> from, int64_t rows, int64_t columns) {
  constexpr auto kSource = get_rgb_source_byte<kFromInterleaved, kToInterleaved, kFlipped>;
  const int64_t from_stride = kFromInterleaved ? 16 : from.channel_stride,
                to_stride = kToInterleaved ? 16 : to.channel_stride;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t chunk = 0; chunk < columns; chunk += kRgbChunk) {
      const int64_t column = minimum(chunk, columns - kRgbChunk);
      const int64_t first_column = kFlipped ? -(column + kRgbChunk - 1) : column;
      const uint8_t* source =
          from.data + row * from.row_stride + first_column * (kFromInterleaved ? 3 : 1);
      Bytes vectors[3];
      RK_UNROLL
      for (int i = 0; i < 3; ++i) std::memcpy(&vectors[i], source + i * from_stride, 16);
      uint8_t* target = to.data + row * to.row_stride + column * (kToInterleaved ? 3 : 1);
      store_rgb_vector<kSource, 0>(target, vectors);
      store_rgb_vector<kSource, 1>(target + to_stride, vectors);
      store_rgb_vector<kSource, 2>(target + 2 * to_stride, vectors);
    }
  }
}

template <class T>
void copy_pixels(Pixels<T> to, Pixels<const T> from, int64_t channels, int64_t rows,
                 int64_t columns) {
  const int64_t column_stride = std::abs(from.column_stride);
  const bool from_interleaved = from.channel_stride == 1 && column_stride == channels,
             to_interleaved = to.column_stride > 1;
  if constexpr (std::is_same_v<T, uint8_t>) {
    if (channels == 3 && columns >= kRgbChunk && (from_interleaved || column_stride == 1)) {
      constexpr decltype(&copy_rgb<0, 0, 0>) kCopies[] = {
          copy_rgb<0, 0, 0>, copy_rgb<0, 0, 1>, copy_rgb<0, 1, 0>, copy_rgb<0, 1, 1>,
          copy_rgb<1, 0, 0>, copy_rgb<1, 0, 1>, copy_rgb<1, 1, 0>, copy_rgb<1, 1, 1>};
      return kCopies[4 * from_interleaved + 2 * to_interleaved + (from.column_stride < 0)](
          to, from, rows, columns);
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    T* target = to.data + row * to.row_stride;
    const T* source = from.data + row * from.row_stride;
    if (from_interleaved && to_interleaved && from.column_stride > 0) {
      std::copy_n(source, columns * channels, target);
      continue;
    }
    for (int64_t channel = 0; channel < channels; ++channel) {
      copy_run(target + channel * to.channel_stride, to.column_stride,
               source + channel * from.channel_stride, from.column_stride, columns);
    }
  }
}

}  // namespace rk
