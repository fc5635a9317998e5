// Exposes kernels to Python. A binding gets the thread count or CUDA stream from PyTorch, and
// releases the GIL.
#pragma once

#include "core/function_ref.h"
#include "python/casters.h"

namespace rk {

// Propagates any exception that a Python signal handler raises while the kernel runs.
void run_without_gil(const Tensor& out, FunctionRef<Context> kernel);

// `names` are the kernel's parameter names. generate_bindings.py generates the calls.
template <class... Args, class... Names>
void bind_kernel(pybind11::module_& module, const char* name,
                 void (*kernel)(Context, Tensor, Args...), Names... names) {
  static_assert(sizeof...(Names) == 1 + sizeof...(Args), "name each argument after the context");
  module.def(name, [kernel](Tensor out, Args... args) {
    run_without_gil(out, [&](Context context) { kernel(context, out, args...); });
  }, pybind11::arg(names)...);
}

// Binds the kernels that both the CPU and the CUDA modules implement.
void bind_shared_kernels(pybind11::module_& module);

}  // namespace rk
