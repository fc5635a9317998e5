// Adds Gaussian noise to a list of gradients: one read and one write per element. The normals are
// those of regkernels/reference/stream.py, with the polynomials of triton_kernels/normals.py.
#include "cuda/multi_tensor.cuh"
#include "cuda/random_mask.cuh"

namespace rk {
namespace {

constexpr int kNormalsPerGroup = 4;

// sqrtf branches to a subroutine for the inputs that need it to round correctly.
RK_DEVICE float approximate_sqrt(float value) {
#ifdef __CUDA_ARCH__
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return sqrtf(value);
#endif
}

// Returns sqrt(-2 log(u)) for u = (word + 1/2) / 2^32.
RK_DEVICE float compute_radius(uint32_t word) {
  const int32_t bits = __float_as_int(float(word) + 0.5f) - (32 << 23);
  // u = 2^exponent * (1 + t), with t within 1/3 of 0.
  const int32_t exponent = (bits - 0x3F2AAAAB) & -0x800000;
  const float t = __uint_as_float(bits - exponent) - 1;
  float series = ((0.140263424f * t - 0.153885293f) * t + 0.139958104f) * t - 0.164159629f;
  series = (((series * t + 0.200111685f) * t - 0.250078188f) * t + 0.333331981f) * t - 0.499999361f;
  return approximate_sqrt(-2 *
                          (exponent * float(0.6931471805599453 / 8388608) + (series * t * t + t)));
}

// Returns cos(2 pi angle / 2^32). Read as an int32, the angle is in [-pi, pi), where its cosine is
// an odd function of `folded`.
RK_DEVICE float compute_cosine(uint32_t angle) {
  const float folded = 1 - fabsf(float(int32_t(angle))) * 0x1p-30f, square = folded * folded;
  const float series = (0.000151485129f * square - 0.00467376661f) * square + 0.0796896789f;
  return folded * ((series * square - 0.645963711f) * square + 1.57079632f);
}

template <class T>
struct AddNoise {
  using Operand = uint64_t;  // the Philox group of the segment's first element
  Key key;
  Probability std;

  static RK_DEVICE bool is_aligned(Operand) { return true; }

  template <class Access>
  RK_DEVICE uint64_t fetch(Operand first_group, Access, uint32_t index) const {
    return first_group + index / kNormalsPerGroup;
  }

  RK_DEVICE auto resolve() const {
    using C = Compute<T>;
    return
        [stream = RandomStream(key, 0), std = C(std.get_unclamped())](auto& grads, uint64_t group) {
      RK_UNROLL
      for (int first = 0; first < kListPackSize<T>; first += kNormalsPerGroup) {
        const auto words = generate_group(stream, group++);
        RK_UNROLL
        for (int i = 0; i < kNormalsPerGroup; i += 2) {
          const float radius = compute_radius(words.word[i]);
          const uint32_t angle = words.word[i + 1] & ~0xFFu;
          grads.values[first + i] += radius * compute_cosine(angle) * std;
          grads.values[first + i + 1] += radius * compute_cosine(angle - (1u << 30)) * std;
        }
      }
    };
  }
};

}  // namespace

void add_gradient_noise(Context context, const std::vector<Tensor>& grads, Key key, Probability std,
                        const IntArray& offsets) {
  for_each_float_dtype([&](auto element, DType dtype) {
    using T = decltype(element);
    update_tensors<T>(context, grads, dtype, AddNoise<T>{key, std},
                      [&](size_t index, int64_t first) {
      return uint64_t(offsets[index]) / kGroupSize + first / kNormalsPerGroup;
    });
  });
}

}  // namespace rk
