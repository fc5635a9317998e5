// The entry points of the CPU modules. This file is compiled once, and linked with the kernels of
// each instruction set.
#include "cpu_kernels.h"
#include "python/bindings.h"

namespace rk {
namespace {

void bind_all_kernels(pybind11::module_& module) {
  bind_shared_kernels(module);
#include "bind_cpu_kernels.inc"
}

}  // namespace
}  // namespace rk

PYBIND11_MODULE(_cpu_baseline, module) { rk::bind_all_kernels(module); }
PYBIND11_MODULE(_cpu_avx2, module) { rk::bind_all_kernels(module); }
PYBIND11_MODULE(_cpu_avx512, module) { rk::bind_all_kernels(module); }
