// Emulates a CUDA grid on one host thread, and rejects the launches that a GPU rejects.
//
// Blocks run one at a time. Each thread runs until it exits or reaches a barrier, where its fiber
// is suspended. Without a barrier, a thread cannot see the writes of a thread that runs later, so a
// missing barrier gives a wrong result. Randomizing the thread order covers dependencies in both
// directions.
#include <cuda_runtime.h>
#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace {

constexpr size_t kMaxThreads = 1024, kMaxSharedBytes = 48 << 10, kMaxArgumentBytes = 4096;
constexpr size_t kStackBytes = 64 << 10;

struct Fiber {
  ucontext_t context;
  std::unique_ptr<char[]> stack;
  uint3 thread;
};

uint64_t shuffle_seed = 0;  // 0 runs everything in order
int64_t last_blocks = 0;    // 0 runs every block

Fiber fibers[kMaxThreads];
ucontext_t scheduler;
Fiber* current_fiber;
const std::function<void()>* body;
std::vector<uint32_t> thread_order;
size_t started_count, exited_count;
std::vector<Fiber*> at_barrier, at_shuffle;
size_t shuffle_counts[kMaxThreads];
int64_t launch_count;
const char* error_message;

// AddressSanitizer must be notified of each stack switch.
#ifdef __SANITIZE_ADDRESS__
const void* scheduler_stack;
size_t scheduler_stack_bytes;
void start_fiber_switch(const Fiber* fiber) {
  __sanitizer_start_switch_fiber(nullptr, fiber ? fiber->stack.get() : scheduler_stack,
                                 fiber ? kStackBytes : scheduler_stack_bytes);
}
void finish_fiber_switch(bool in_fiber) {
  __sanitizer_finish_switch_fiber(nullptr, in_fiber ? &scheduler_stack : nullptr,
                                  in_fiber ? &scheduler_stack_bytes : nullptr);
}
#else
void start_fiber_switch(const Fiber*) {}
void finish_fiber_switch(bool) {}
#endif

void resume(Fiber* fiber) {
  current_fiber = fiber;
  threadIdx = fiber->thread;
  start_fiber_switch(fiber);
  swapcontext(&scheduler, &fiber->context);
  finish_fiber_switch(false);
}

void suspend() {
  start_fiber_switch(nullptr);
  swapcontext(&current_fiber->context, &scheduler);
  finish_fiber_switch(true);
}

// A fiber runs successive threads until one of them is suspended.
void run_threads() {
  finish_fiber_switch(true);
  while (started_count < thread_order.size()) {
    const uint32_t thread = thread_order[started_count++];
    threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y,
                 thread / blockDim.x / blockDim.y};
    (*body)();
    ++exited_count;
  }
  suspend();
}

// Not inlined, because getcontext may clobber its caller's variables.
__attribute__((noinline)) void initialize_fiber(Fiber* fiber) {
  if (!fiber->stack) fiber->stack.reset(new char[kStackBytes]);
  getcontext(&fiber->context);
  fiber->context.uc_stack = {fiber->stack.get(), 0, kStackBytes};
  makecontext(&fiber->context, run_threads, 0);
}

void run_block() {
  started_count = exited_count = 0;
  at_barrier.clear();
  at_shuffle.clear();
  std::fill_n(shuffle_counts, thread_order.size(), 0);
  for (Fiber* fiber = fibers; started_count < thread_order.size() && !error_message; ++fiber) {
    initialize_fiber(fiber);
    resume(fiber);
  }
  while (!(at_barrier.empty() && at_shuffle.empty()) && !error_message) {
    if (at_shuffle.empty() && exited_count > 0) {
      error_message = "some threads exited while others waited at a barrier";
    }
    for (Fiber* fiber : std::exchange(at_shuffle.empty() ? at_barrier : at_shuffle, {})) {
      if (!error_message) resume(fiber);
    }
  }
}

const char* get_launch_error(const cudaLaunchConfig_t& config, size_t argument_bytes) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  const size_t threads = size_t(block.x) * block.y * block.z;
  if (threads == 0 || threads > kMaxThreads || block.z > 64) return "invalid block size";
  if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535) {
    return "invalid grid size";
  }
  if (config.dynamicSmemBytes > kMaxSharedBytes) return "too much shared memory";
  if (argument_bytes > kMaxArgumentBytes) return "kernel arguments are too large";
  return nullptr;
}

}  // namespace

void __syncthreads() {
  current_fiber->thread = threadIdx;
  at_barrier.push_back(current_fiber);
  suspend();
}

uint64_t exchange_in_warp(uint64_t bits, int distance) {
  // Successive shuffles alternate between two slots, so a thread cannot overwrite a value that has
  // not been read.
  static uint64_t exchanged[kMaxThreads][2];
  const uint32_t thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  const size_t shuffle_index = shuffle_counts[thread]++;
  exchanged[thread][shuffle_index % 2] = bits;
  current_fiber->thread = threadIdx;
  at_shuffle.push_back(current_fiber);
  suspend();
  if (shuffle_counts[thread ^ distance] <= shuffle_index) {
    error_message = "a lane of the warp missed a shuffle";
  }
  return exchanged[thread ^ distance][shuffle_index % 2];
}

cudaError_t run_grid(const cudaLaunchConfig_t& config, size_t argument_bytes,
                     const std::function<void()>& thread) {
  static std::mutex grid_mutex;
  const std::lock_guard lock(grid_mutex);
  error_message = get_launch_error(config, argument_bytes);
  if (error_message) return cudaErrorInvalidConfiguration;
  ++launch_count;
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  body = &thread;

  const int64_t total = int64_t(gridDim.x) * gridDim.y * gridDim.z;
  std::vector<int64_t> blocks(last_blocks ? std::min(last_blocks, total) : total);
  std::iota(blocks.begin(), blocks.end(), total - blocks.size());
  thread_order.resize(blockDim.x * blockDim.y * blockDim.z);
  std::iota(thread_order.begin(), thread_order.end(), 0);
  if (shuffle_seed) {
    std::mt19937_64 random(shuffle_seed++);
    std::shuffle(blocks.begin(), blocks.end(), random);
    std::shuffle(thread_order.begin(), thread_order.end(), random);
  }
  for (const int64_t block : blocks) {
    blockIdx = {uint32_t(block % gridDim.x), uint32_t(block / gridDim.x % gridDim.y),
                uint32_t(block / gridDim.x / gridDim.y)};
    run_block();
    if (error_message) break;
  }
  return error_message ? cudaErrorLaunchFailure : cudaSuccess;
}

extern "C" {

const char* cudaGetErrorString(cudaError_t error) { return error ? error_message : nullptr; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

__attribute__((visibility("default"))) void configure_grid(uint64_t seed, int64_t last) {
  shuffle_seed = seed;
  last_blocks = last;
}

__attribute__((visibility("default"))) int64_t grids_launched() { return launch_count; }

// The linker redirects the kernels' failed assertions here.
void __wrap___assert_fail(const char* assertion, const char*, unsigned, const char*) {
  error_message = assertion;
  suspend();
}

#ifndef __SANITIZE_ADDRESS__
// The kernels are compiled with -fsanitize=alignment, which calls this before a misaligned access.
void __ubsan_handle_type_mismatch_v1(void*, void*) {
  error_message = "misaligned address";
  suspend();
}
#endif
}
