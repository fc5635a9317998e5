// Cutout samples its boxes, and fills them with erase_boxes.
#include "core/boxes.h"
#include "cpu_kernels.h"
#include "kernels.h"

namespace rk {

void cutout(Context context, Tensor out, Tensor x, Key key, const IntArray& hole_size,
            int64_t hole_count, double prob, double fill, const IntArray& order, int64_t offset) {
  if (x.numel() == 0) return;
  const IntArray shape = {x.sizes[0], hole_count, 2, x.rank - 2};
  IntArray corners(compute_product(shape));
  CutoutSampler(key, hole_count, x.sizes + 2, hole_size, prob, offset)
      .write_boxes(corners.data(), shape[0]);
  const Tensor boxes = {corners.data(), DType::kOther, 4, shape.data(), nullptr, x.device};
  erase_boxes(context, out, x, boxes, {fill}, std::nullopt, order, 0);
}

}  // namespace rk
