// Launches compiled kernels through the CUDA driver, which is found at run time. The declarations
// are those of cuda.h, so that this module builds without the CUDA toolkit.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace rk {

class Driver {
 public:
  struct LaunchConfig {  // CUlaunchConfig
    unsigned grid[3], block[3], shared_bytes;
    void* stream;
    void* attributes;
    unsigned attribute_count;
  };

  // Triton must have loaded the driver.
  static const Driver& get_instance() {
    static const Driver driver;
    return driver;
  }

  void* get_current_context() const {
    void* context = nullptr;
    check(get_context_(&context));
    return context;
  }

  // A thread has no context until it calls the CUDA runtime. Such a thread adopts `context`.
  void launch(const LaunchConfig& config, void* function, void** parameters, void* context) const {
    if (!get_current_context()) check(set_context_(context));
    check(launch_(&config, function, parameters, nullptr));
  }

 private:
  Driver() {
    void* library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    const auto load = [library](auto& function, const char* name) {
      void* symbol = library ? dlsym(library, name) : nullptr;
      if (!symbol) throw std::runtime_error(std::string("libcuda.so.1 does not provide ") + name);
      function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(symbol);
    };
    load(launch_, "cuLaunchKernelEx");
    load(get_context_, "cuCtxGetCurrent");
    load(set_context_, "cuCtxSetCurrent");
    load(get_error_string_, "cuGetErrorString");
  }

  void check(int status) const {
    if (status == 0) return;
    const char* message = nullptr;
    get_error_string_(status, &message);
    throw std::runtime_error("CUDA error " + std::to_string(status) +
                             " in a kernel launch: " + (message ? message : "unknown error"));
  }

  int (*launch_)(const LaunchConfig*, void*, void**, void**);
  int (*get_context_)(void**);
  int (*set_context_)(void*);
  int (*get_error_string_)(int, const char**);
};

}  // namespace rk
