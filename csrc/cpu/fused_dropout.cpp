// A mask fused with a bias, an activation and a residual. For each tile, the optional activation is
// computed into an L1 buffer, and one loop masks, adds and stores. Each tensor is read or written
// once.
#include "cpu/activations.h"
#include "cpu/masks.h"
#include "cpu_kernels.h"

namespace rk {
namespace {

template <class T>
using ActivationFunction = void (*)(Compute<T>* dst, const T* x, const Compute<T>* bias,
                                    int64_t count);

template <class T, class Activation, bool kDerivative>
void apply_activation(Compute<T>* dst, const T* x, const Compute<T>* bias, int64_t count) {
  for_each_vector<T>(count, [=](int64_t i, auto lanes) {
    auto values = load(x + i, lanes);
    if (bias) values += load(bias + i, lanes);
    store(dst + i, kDerivative ? Activation::derivative(values) : Activation::forward(values));
  });
}

template <class T>
ActivationFunction<T> get_activation_function(const std::string& activation, bool derivative) {
  if (activation == "none") return nullptr;
  return dispatch_activation(activation, [&](auto activation_type) -> ActivationFunction<T> {
    return derivative ? apply_activation<T, decltype(activation_type), true>
                      : apply_activation<T, decltype(activation_type), false>;
  });
}

template <class In, class Out>
RK_NO_INLINE void mask_and_add(Out* dst, const In* x, const Compute<In>* bias, const Out* factor,
                               const Out* residual, const uint64_t* keep_bits, Compute<In> scale,
                               int64_t count) {
  const auto scales = splat<Vector<In>>(scale);
  for_each_vector<In>(count, [=](int64_t i, auto lanes) {
    auto values = load(x + i, lanes);
    if (bias) values += load(bias + i, lanes);
    if (factor) values *= load(factor + i, lanes);
    values *= select_lanes(get_lane_bits<In>(keep_bits, i), scales);
    if (residual) values += load(residual + i, lanes);
    store(dst + i, values, lanes);
  });
}

struct FusedDropoutArgs {
  Tensor out, x;
  OptionalTensor bias, factor, residual;
  const std::string& activation;
  bool derivative;
  const IntArray& order;
};

template <class In, class Out>
void run_tiles(Context context, const FusedDropoutArgs& args, const Mask& mask) {
  using C = Compute<In>;
  const C scale = mask.get_scale<C>();
  const Operand<In> x(args.x, args.order);
  const Operand<Out> out(args.out, args.order);
  const Operand<Out> factor(args.factor, args.order);
  const Operand<Out> residual(args.residual, args.order);
  const std::vector<C> biases = to_compute_vector<C>(args.bias);
  IntArray bias_strides(args.x.rank);
  if (args.bias) bias_strides.back() = 1;
  const Operand<const C> bias(args.bias ? biases.data() : nullptr,
                              make_mask_offset_calc(args.x, bias_strides, args.order));
  const ActivationFunction<In> activation_function =
      get_activation_function<In>(args.activation, args.derivative);

  for_each_tile(context, args.x.numel(), kMaskTileSize, [&](int64_t first, int64_t count) {
    TileBits bits;
    In x_buffer[kMaskTileSize];
    Out out_buffer[kMaskTileSize], factor_buffer[kMaskTileSize];
    C bias_buffer[kMaskTileSize], activated[kMaskTileSize];
    const In* src = x.read(first, count, x_buffer);
    const C* bias_values = bias.read(first, count, bias_buffer);
    const Out* factors = factor.read(first, count, factor_buffer);
    const Out* residuals = residual.read(first, count, out_buffer);
    const Prefetcher prefetcher(x.get_prefetch_address(first, count), out.get_address(first),
                                factor.get_prefetch_address(first, count),
                                residual.get_prefetch_address(first, count));
    const uint64_t* keep_bits = mask.get_tile_bits(first, count, bits, prefetcher);
    out.write(first, count, out_buffer, [&](Out* dst) {
      if (!activation_function) {
        return mask_and_add(dst, src, bias_values, factors, residuals, keep_bits, scale, count);
      }
      activation_function(activated, src, bias_values, count);
      mask_and_add<C, Out>(dst, activated, nullptr, factors, residuals, keep_bits, scale, count);
    });
  });
}

void dispatch_tiles(Context context, const FusedDropoutArgs& args, const Mask& mask) {
  dispatch_dtype_pair<true>(args.x.dtype, args.out.dtype, [&](auto in_element, auto out_element) {
    run_tiles<decltype(in_element), decltype(out_element)>(context, args, mask);
  });
}

}  // namespace

void apply_fused_dropout(Context context, Tensor out, Tensor x, OptionalTensor bias,
                         OptionalTensor factor, OptionalTensor residual,
                         const std::string& activation, bool derivative, Key key, Probability p,
                         const IntArray& order, const IntArray& mask_strides, int64_t offset,
                         bool rescale) {
  dispatch_tiles(context, {out, x, bias, factor, residual, activation, derivative, order},
                 Mask(context, x, order, mask_strides, key, offset, p.get(), rescale));
}

void apply_fused_block_mask(Context context, Tensor out, Tensor x, OptionalTensor bias,
                            OptionalTensor factor, OptionalTensor residual,
                            const std::string& activation, bool derivative, Tensor keep_bits,
                            OptionalTensor drop_counts, int64_t count, const IntArray& order,
                            const IntArray& mask_strides) {
  dispatch_tiles(context, {out, x, bias, factor, residual, activation, derivative, order},
                 Mask(x, order, mask_strides, keep_bits, drop_counts, count));
}

}  // namespace rk
