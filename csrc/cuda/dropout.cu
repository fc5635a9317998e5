// Dropout: the kernels of masked_scale.cuh, with a mask that is generated in registers.
#include "cuda/masked_scale.cuh"
#include "cuda/random_mask.cuh"

namespace rk {

void dropout(Context context, Tensor out, Tensor x, Key key, Probability p, const IntArray& order,
             const IntArray& mask_strides, int64_t offset, bool rescale) {
  apply_mask(context, out, x, order, mask_strides, RandomMaskSource(key, p, offset, rescale));
}

}  // namespace rk
