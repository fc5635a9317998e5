// A stub libcuda for Triton's launcher, which counts launches and runs nothing.
// The signatures are those of cuda.h, reduced to the parameters that are used.
#include <stdint.h>

enum { kMaxThreadsPerBlock = 0, kMultiprocessors = 16 };

long launches;
void* last_function;
void (*on_launch)(const void* config, void** parameters);

int cuLaunchKernelEx(const void* config, void* function, void** parameters, void** extra) {
  ++launches;
  last_function = function;
  if (on_launch) on_launch(config, parameters);
  return 0;
}

// Returns an H100's multiprocessor count, or its shared memory size for any other attribute.
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == kMultiprocessors ? 132 : 232448;
  return 0;
}

int cuFuncGetAttribute(int* value, int attribute, void* function) {
  *value = attribute == kMaxThreadsPerBlock ? 1024 : 0;
  return 0;
}

int cuPointerGetAttribute(uint64_t* value, int attribute, uint64_t pointer) {
  *value = pointer;
  return 0;
}

int cuModuleGetFunction(uintptr_t* function) {
  static uintptr_t function_count;
  *function = ++function_count;
  return 0;
}

// Triton only requires handles to be non-null.
#define DEFINE_HANDLE_STUB(name) \
  int name(uintptr_t* handle) { return *handle = 1, 0; }
DEFINE_HANDLE_STUB(cuCtxGetCurrent)
DEFINE_HANDLE_STUB(cuDevicePrimaryCtxRetain)
DEFINE_HANDLE_STUB(cuModuleLoadData)

#define DEFINE_NOOP_STUB(name) \
  int name(void) { return 0; }
DEFINE_NOOP_STUB(cuCtxGetDevice)
DEFINE_NOOP_STUB(cuCtxGetLimit)
DEFINE_NOOP_STUB(cuCtxSetCurrent)
DEFINE_NOOP_STUB(cuCtxSetLimit)
DEFINE_NOOP_STUB(cuDeviceGet)
DEFINE_NOOP_STUB(cuDeviceGetCount)
DEFINE_NOOP_STUB(cuDriverGetVersion)
DEFINE_NOOP_STUB(cuFuncSetAttribute)
DEFINE_NOOP_STUB(cuFuncSetCacheConfig)
DEFINE_NOOP_STUB(cuGetErrorString)
DEFINE_NOOP_STUB(cuInit)
DEFINE_NOOP_STUB(cuModuleUnload)
DEFINE_NOOP_STUB(cuPointerGetAttributes)
