#include "cuda/probe.h"
#include "cuda_kernels.h"
#include "python/bindings.h"

namespace rk {
namespace {

// Binds a kernel whose output is a list of tensors. The first tensor determines the device.
template <class... Args, class... Names>
void bind_kernel(pybind11::module_& module, const char* name,
                 void (*kernel)(Context, const std::vector<Tensor>&, Args...), Names... names) {
  module.def(name, [kernel](const std::vector<Tensor>& outputs, Args... args) {
    run_without_gil(outputs.at(0), [&](Context context) { kernel(context, outputs, args...); });
  }, pybind11::arg(names)...);
}

void bind_cuda_kernels(pybind11::module_& module) {
#include "bind_cuda_kernels.inc"
}

}  // namespace
}  // namespace rk

PYBIND11_MODULE(RK_MODULE, module) {
  rk::bind_shared_kernels(module);
  rk::bind_cuda_kernels(module);
  module.def("get_unavailable_reason", rk::get_unavailable_reason);
  module.attr("architectures") = RK_ARCHITECTURES;
}
