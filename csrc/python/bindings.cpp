#include "python/bindings.h"

#include "core/interruption.h"
#include "kernels.h"

namespace py = pybind11;

namespace rk {
namespace {

// Intentionally leaked, because static destructors may run after the interpreter is finalized.
py::handle get_num_threads, get_current_stream;

// Returns whether a handler raised an exception.
bool run_signal_handlers() {
  const py::gil_scoped_acquire with_gil;
  return PyErr_CheckSignals() != 0;
}

}  // namespace

void run_without_gil(const Tensor& out, FunctionRef<Context> kernel) {
  InterruptChecker interrupt_checker(run_signal_handlers);
  Context context = {1, &interrupt_checker, out.device, nullptr};
  if (out.device < 0) {
    context.thread_count = get_num_threads().cast<int>();
  } else {
    context.stream = reinterpret_cast<void*>(get_current_stream(out.device).cast<uintptr_t>());
  }
  try {
    const py::gil_scoped_release without_gil;
    kernel(context);
  } catch (const InterruptedError&) {
    throw py::error_already_set();
  }
}

void bind_shared_kernels(py::module_& module) {
  const auto torch = py::module_::import("torch");
  dlpack::initialize(torch);
  get_num_threads = py::getattr(torch, "get_num_threads").release();
  // A CPU-only build of torch lacks this function, and cannot create CUDA tensors.
  get_current_stream =
      py::getattr(torch.attr("_C"), "_cuda_getCurrentRawStream", py::none()).release();

#include "bind_kernels.inc"
}

}  // namespace rk
