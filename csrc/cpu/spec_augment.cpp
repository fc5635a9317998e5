// Samples SpecAugment's boxes, with one Philox call for each box.
#include "cpu_kernels.h"

namespace rk {

void sample_spec_augment_boxes(Context, Tensor boxes, Key key, OptionalTensor lengths, int64_t bins,
                               int64_t frames, int64_t time_masks, int64_t time_width,
                               int64_t time_billionths, int64_t freq_width, int64_t offset) {
  const RandomStream stream(key, offset);
  const int64_t mask_count = boxes.sizes[1];
  for (int64_t box = 0; box < boxes.sizes[0] * mask_count; ++box) {
    const int64_t length = lengths ? lengths->as<int64_t>()[box / mask_count] : frames;
    const int axis = box % mask_count < time_masks;
    const int64_t max_width = axis ? minimum(length * time_billionths / 1'000'000'000, time_width)
                                   : minimum(freq_width, bins);
    int64_t *low = boxes.as<int64_t>() + 4 * box, *high = low + 2;
    low[0] = low[1] = 0, high[0] = bins, high[1] = length;
    const auto words = stream.generate(box);
    const int64_t width = to_uniform_index(words.word[0] & ~3u, max_width + 1);
    low[axis] = to_uniform_index(words.word[1] & ~3u, high[axis] + 1 - width);
    high[axis] = low[axis] + width;
  }
}

}  // namespace rk
