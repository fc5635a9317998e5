// The fused batch augmentation. Each thread processes bands of rows in the output's memory order.
// It crops, flips and rotates the bands of a sample and its partner in their input dtype, within
// the cache. One loop then normalizes and blends them into the output, and the rows of the erased
// boxes and the CutMix box are overwritten.
#include "core/boxes.h"
#include "cpu/pixels.h"
#include "cpu/random_values.h"
#include "cpu_kernels.h"

namespace rk {
namespace {

constexpr int64_t kBandElements = 1 << 14;

// Consecutive rows of a sample, stored densely in the output's memory format.
struct Band {
  int64_t channels, height, width;
  bool channels_last;
  int64_t top, rows;

  int64_t plane_count() const { return channels_last ? 1 : channels; }
  int64_t pixel_stride() const { return channels_last ? channels : 1; }
  int64_t pitch() const { return width * pixel_stride(); }
  int64_t plane_size() const { return rows * pitch(); }
  int64_t get_plane_offset(int64_t plane) const { return (plane * height + top) * pitch(); }

  // Calls visit(offset in a plane, length) for each row of a box.
  template <class Visit>
  RK_INLINE void for_each_run(Box box, Visit visit) const {
    const int64_t end = minimum(box.bottom, top + rows) - top, step = pitch();
    const int64_t start = box.left * pixel_stride();
    const int64_t length = (box.right - box.left) * pixel_stride();
    for (int64_t row = maximum(box.top, top) - top; row < end; ++row) {
      visit(row * step + start, length);
    }
  }

  bool intersects(Box box) const {
    return maximum(box.top, top) < minimum(box.bottom, top + rows) && box.left < box.right;
  }
};

// A value for each offset in a plane or, if `offset_mask` is 0, one vector for all offsets.
template <class C>
struct PlaneValues {
  const C* data;
  int64_t offset_mask;

  RK_INLINE Vector<C> operator()(int64_t offset) const {
    return load(data + (offset & offset_mask));
  }
};

// Per-channel values, repeated so that a vector can be loaded at any offset in a plane.
template <class C>
class ChannelPattern {
 public:
  RK_NO_INLINE ChannelPattern(const DoubleArray& values, const Band& band)
      : vectors_(band.channels_last ? band.plane_size() / kLanes<C> + 2 : 1),
        offset_mask_(band.channels_last ? -1 : 0),
        pattern_(vectors_ * band.plane_count()) {
    C* lanes = reinterpret_cast<C*>(pattern_.data());
    for (size_t i = 0, channel = 0; i < pattern_.size() * kLanes<C> && !values.empty(); ++i) {
      lanes[i] = values[band.channels_last ? channel : i / kLanes<C>];
      if (++channel == values.size()) channel = 0;
    }
  }

  PlaneValues<C> get_plane(int64_t plane) const {
    return {reinterpret_cast<const C*>(&pattern_[plane * vectors_]), offset_mask_};
  }

 private:
  int64_t vectors_, offset_mask_;
  std::vector<Vector<C>> pattern_;
};

// Writes a band of the sample after its crop, flip and quarter turns. Padding is zero.
template <class T>
void transform_band(T* transformed, const Band& band, const Tensor& x, int64_t sample,
                    const int64_t* spatial) {
  // For the source rows and columns: the source index of output (0, 0), and the step direction.
  int64_t origin[2] = {0, 0}, sign[2] = {1, 1};
  const int64_t extents[2] = {band.height, band.width};
  const auto flip_axis = [&](int axis) {
    origin[axis] = extents[axis] - 1 - origin[axis];
    sign[axis] = -sign[axis];
  };
  const int quarter_turns = spatial ? spatial[3] : 0;
  if (quarter_turns >= 2) flip_axis(0);
  if (quarter_turns == 1 || quarter_turns == 2) flip_axis(1);
  if (spatial && spatial[2]) flip_axis(1);

  int64_t begin[2] = {band.top, 0}, end[2] = {band.top + band.rows, band.width}, steps[2],
          offset = 0;
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t start = origin[axis] + (spatial ? spatial[axis] : 0);
    const int output_axis = axis ^ (quarter_turns & 1);
    begin[output_axis] =
        maximum(begin[output_axis], sign[axis] > 0 ? -start : start - extents[axis] + 1);
    end[output_axis] =
        minimum(end[output_axis], sign[axis] > 0 ? extents[axis] - start : start + 1);
    steps[output_axis] = sign[axis] * x.strides[2 + axis];
    offset += start * x.strides[2 + axis] + begin[output_axis] * steps[output_axis];
  }
  const int64_t rows = end[0] - begin[0], columns = end[1] - begin[1];
  if (rows < band.rows || columns < band.width) {
    std::fill_n(transformed, band.plane_count() * band.plane_size(), T{});
  }
  if (rows <= 0 || columns <= 0) return;
  copy_pixels<T>(
      {transformed + (begin[0] - band.top) * band.pitch() + begin[1] * band.pixel_stride(),
       band.channels_last ? 1 : band.plane_size(), band.pitch(), band.pixel_stride()},
      {x.as<T>() + sample * x.strides[0] + offset, x.strides[1], steps[0], steps[1]}, band.channels,
      rows, columns);
}

struct AugmentArgs {
  Tensor x, perm, weights, mix_boxes, holes, spatial_params;
  OptionalKey key;
  const DoubleArray &scales, &shifts, &fills;
  int64_t offset;

  // The frames of a video are consecutive images of x, and share one row of the parameters.
  int64_t frames = x.sizes[0] / perm.sizes[0];

  int64_t get_param_row(int64_t image) const { return frames == 1 ? image : image / frames; }
  int64_t get_partner(int64_t image) const {
    return image + (perm.as<int64_t>()[get_param_row(image)] - get_param_row(image)) * frames;
  }
};

// One sample's band before mixing: its transformed pixels and the noise for its erased boxes.
template <class T>
class BandSource {
  using C = Compute<T>;

 public:
  RK_NO_INLINE BandSource(const AugmentArgs& args, const Band& max_band)
      : args_(args),
        holes_(args.holes),
        transformed_(allocate_scratch<T>(max_band.plane_count() * max_band.plane_size())),
        noise_(args.key ? max_band.plane_count() * max_band.plane_size() + kLanes<C> : 0) {}

  RK_NO_INLINE void load_band(const Band& band, int64_t sample) {
    const Tensor &x = args_.x, &spatial_params = args_.spatial_params;
    row_ = args_.get_param_row(sample);
    if (spatial_params.numel() == 0 && x.strides[3] == band.pixel_stride() &&
        x.strides[2] == band.pitch() && (!band.channels_last || x.strides[1] == 1)) {
      pixels_ = x.as<T>() + sample * x.strides[0] + band.top * x.strides[2];
      plane_step_ = x.strides[1];
    } else {
      transform_band(transformed_.get(), band, x, sample,
                     spatial_params.numel() ? spatial_params.as<int64_t>() + 4 * row_ : nullptr);
      pixels_ = transformed_.get();
      plane_step_ = band.plane_size();
    }
    if (!args_.key) return;
    const RandomValues random(*args_.key, args_.offset);
    const int64_t first = sample * band.channels * band.height * band.width;
    for_each_hole(band, [&](Box hole) {
      for (int64_t plane = 0; plane < band.plane_count(); ++plane) {
        band.for_each_run(hole, [&](int64_t start, int64_t length) {
          store_normals(&noise_[plane * band.plane_size() + start], 1, random,
                        first + band.get_plane_offset(plane) + start, length);
        });
      }
    });
  }

  const T* get_plane(int64_t index) const { return pixels_ + index * plane_step_; }

  PlaneValues<C> get_fill(const ChannelPattern<C>& constants, const Band& band,
                          int64_t plane) const {
    return noise_.empty() ? constants.get_plane(plane)
                          : PlaneValues<C>{&noise_[plane * band.plane_size()], -1};
  }

  template <class Visit>
  RK_INLINE void for_each_hole(const Band& band, Visit visit) const {
    for (int64_t index = 0; index < holes_.boxes_per_sample; ++index) {
      const Box hole = Box::at(holes_.get_corners(row_, index));
      if (band.intersects(hole)) visit(hole);
    }
  }

 private:
  const AugmentArgs& args_;
  Boxes holes_;
  std::unique_ptr<T[]> transformed_;
  std::vector<C> noise_;
  int64_t row_ = 0, plane_step_ = 0;
  const T* pixels_ = nullptr;
};

// The buffers and state of one thread.
template <class In, class Out>
class Augmenter {
  using C = Compute<Out>;

 public:
  Augmenter(const AugmentArgs& args, const Band& max_band)
      : args_(args),
        self_(args, max_band),
        partner_(args, max_band),
        scales_(args.scales, max_band),
        shifts_(args.shifts, max_band),
        fills_(args.fills, max_band) {}

  // `out` points to the first element of the sample.
  void write(Out* out, const Band band, int64_t sample) {
    const bool is_mixed = args_.weights.numel() > 0;
    const int64_t row = args_.get_param_row(sample);
    const C weight = is_mixed ? args_.weights.as<float>()[row] : 1;
    const Box box = is_mixed ? Box::at(Boxes(args_.mix_boxes).get_corners(row, 0)) : Box{};
    self_.load_band(band, sample);
    if (weight != 1 || band.intersects(box)) partner_.load_band(band, args_.get_partner(sample));

    write_blended(out, band, weight, sample);
    self_.for_each_hole(band,
                        [&](Box hole) { write_box<true, false>(out, band, hole, weight, self_); });
    if (weight != 1) {
      partner_.for_each_hole(
          band, [&](Box hole) { write_box<false, true>(out, band, hole, weight, self_); });
      partner_.for_each_hole(band, [&](Box partner_hole) {
        self_.for_each_hole(band, [&](Box hole) {
          write_box<true, true>(out, band, hole & partner_hole, weight, self_);
        });
      });
    }
    if (band.intersects(box)) {
      write_box<false, false>(out, band, box, 1, partner_);
      partner_.for_each_hole(
          band, [&](Box hole) { write_box<true, false>(out, band, hole & box, 1, partner_); });
    }
  }

 private:
  void write_blended(Out* out, const Band& band, C weight, int64_t sample) const {
    const Tensor& x = args_.x;
    // Prefetch the next band of this sample, or the first band of the next sample.
    const bool is_last_band = band.top + band.rows == band.height;
    const int64_t next = minimum(sample + is_last_band, x.sizes[0] - 1);
    const int64_t top = is_last_band ? 0 : band.top + band.rows;
    for (int64_t plane = 0; plane < band.plane_count(); ++plane) {
      Out* dst = out + band.get_plane_offset(plane);
      const In *self_pixels = self_.get_plane(plane), *partner_pixels = partner_.get_plane(plane);
      const int64_t next_offset =
          top * x.strides[2] + plane * (x.strides[1] == 1 ? band.plane_size() : x.strides[1]);
      const In* next_self = x.as<In>() + next * x.strides[0] + next_offset;
      const In* next_partner = x.as<In>() + args_.get_partner(next) * x.strides[0] + next_offset;
      const auto scale = scales_.get_plane(plane), shift = shifts_.get_plane(plane);
      for_each_vector<Out>(band.plane_size(), [=](int64_t i, auto lanes) {
        __builtin_prefetch(next_self + i, 0, 2);
        auto values = load(self_pixels + i, lanes);
        if (weight != 1) {
          __builtin_prefetch(next_partner + i, 0, 2);
          values = values * weight + load(partner_pixels + i, lanes) * (1 - weight);
        }
        store(dst + i, values * scale(i) + shift(i), lanes);
      });
    }
  }

  // Blends `first` with the partner inside `box`. An erased operand contributes its fill values.
  template <bool kFirstErased, bool kPartnerErased>
  void write_box(Out* out, const Band band, Box box, C weight, const BandSource<In>& first) const {
    for (int64_t plane = 0; plane < band.plane_count() && band.intersects(box); ++plane) {
      Out* dst = out + band.get_plane_offset(plane);
      const In *self_pixels = first.get_plane(plane), *partner_pixels = partner_.get_plane(plane);
      const PlaneValues<C> scale = scales_.get_plane(plane), shift = shifts_.get_plane(plane);
      const PlaneValues<C> self_fill = first.get_fill(fills_, band, plane);
      const PlaneValues<C> partner_fill = partner_.get_fill(fills_, band, plane);
      band.for_each_run(box, [=](int64_t start, int64_t length) {
        for_each_vector<Out>(length, [=](int64_t i, auto lanes) {
          const int64_t offset = start + i;
          auto values = kFirstErased
                            ? self_fill(offset)
                            : load(self_pixels + offset, lanes) * scale(offset) + shift(offset);
          if (weight != 1) {
            const auto partner_values =
                kPartnerErased
                    ? partner_fill(offset)
                    : load(partner_pixels + offset, lanes) * scale(offset) + shift(offset);
            values = values * weight + partner_values * (1 - weight);
          }
          store(dst + offset, values, lanes);
        });
      });
    }
  }

  const AugmentArgs& args_;
  BandSource<In> self_, partner_;
  ChannelPattern<C> scales_, shifts_, fills_;
};

template <class In, class Out>
void augment_bands(Context context, Out* out, const AugmentArgs& args, bool channels_last) {
  const int64_t* sizes = args.x.sizes;
  const int64_t row_elements = sizes[1] * sizes[3];
  const int64_t rows = std::clamp<int64_t>(kBandElements / row_elements, 1, sizes[2]);
  const int64_t band_count = ceil_div(sizes[2], rows);
  parallel_for(context, sizes[0] * band_count, rows * row_elements,
               [&](int64_t begin, int64_t end) {
    Band band = {sizes[1], sizes[2], sizes[3], channels_last, 0, rows};
    Augmenter<In, Out> augmenter(args, band);
    for (int64_t task = begin; task < end; ++task) {
      band.top = task % band_count * rows, band.rows = minimum(rows, band.height - band.top);
      augmenter.write(out + task / band_count * row_elements * band.height, band,
                      task / band_count);
    }
  });
}

}  // namespace

void augment(Context context, Tensor out, Tensor x, Tensor perm, Tensor weights, Tensor mix_boxes,
             Tensor holes, Tensor spatial_params, OptionalKey key, const DoubleArray& scales,
             const DoubleArray& shifts, const DoubleArray& fills, bool channels_last,
             int64_t offset) {
  if (x.numel() == 0) return;
  const AugmentArgs args = {x,   perm,   weights, mix_boxes, holes, spatial_params,
                            key, scales, shifts,  fills,     offset};
  dispatch_float_or_byte(x.dtype, [&](auto in_element) {
    dispatch_float_or_byte(out.dtype, [&](auto out_element) {
      using In = decltype(in_element);
      using Out = decltype(out_element);
      if constexpr (std::is_same_v<Compute<In>, Compute<Out>> &&
                    (sizeof out_element > 1 || sizeof in_element == 1)) {
        augment_bands<In>(context, out.as<Out>(), args, channels_last && x.sizes[1] > 1);
      } else {
        throw std::invalid_argument(
            "x and out must have the same compute dtype, and a uint8 out requires a uint8 x");
      }
    });
  });
}

}  // namespace rk
