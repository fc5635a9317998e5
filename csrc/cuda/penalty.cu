// Adds the elastic net's gradient to a list of gradients: two reads and one write per element.
#include "cuda/multi_tensor.cuh"

namespace rk {
namespace {

template <class T>
struct AddPenalty {
  using Operand = const T*;  // the weight
  double l1, l2;
  ScalarArray scale;

  static RK_DEVICE bool is_aligned(Operand weight) { return is_pack_aligned(weight); }

  template <class Access>
  RK_DEVICE auto fetch(Operand weight, Access access, int index) const {
    return access.load(weight, index);
  }

  RK_DEVICE auto resolve() const {
    using C = Compute<T>;
    return [l1 = C(l1 * scale[0]), l2 = C(l2 * scale[0])](auto& grads, const auto& weights) {
      RK_UNROLL
      for (int i = 0; i < kListPackSize<T>; ++i) {
        const C weight = widen(weights.values[i]);
        grads.values[i] += l2 * weight + l1 * (C(weight > 0) - C(weight < 0));
      }
    };
  }
};

}  // namespace

void add_penalty_gradients(Context context, const std::vector<Tensor>& grads,
                           const std::vector<Tensor>& weights, double l1, double l2,
                           ScalarOrTensor scale) {
  for_each_float_dtype([&](auto element, DType dtype) {
    using T = decltype(element);
    update_tensors<T>(context, grads, dtype, AddPenalty<T>{l1, l2, ScalarArray(scale)},
                      [&](size_t index, int64_t first) { return weights[index].as<T>() + first; });
  });
}

}  // namespace rk
