// Parallel loops on the OpenMP runtime that PyTorch has already loaded.
#pragma once

#include <memory>

#include "core/arguments.h"
#include "core/function_ref.h"

#define RK_INLINE_LAMBDA __attribute__((always_inline))

namespace rk {

// The work between checks for signals, in elements of a memory-bound pass: a few milliseconds.
constexpr int64_t kInterruptCheckCost = 1 << 24;

// Splits [0, count) into one range per thread, and calls body(begin, end). `cost` is the work per
// item, in elements of a memory-bound pass. A long range is split into several calls, with a check
// for signals after each. An exception from `body` propagates to the caller.
void parallel_for(Context context, int64_t count, int64_t cost, FunctionRef<int64_t, int64_t> body);

// Call this inside a body whose individual items can take a long time.
void throw_if_interrupted(Context context);

// Allocates uninitialized memory.
template <class T>
std::unique_ptr<T[]> allocate_scratch(int64_t count) {
  return std::unique_ptr<T[]>(new T[count]);
}

}  // namespace rk
