// The argument types of the kernels.
#pragma once

#include <string>

#include "core/rate.h"
#include "core/scalar_array.h"
#include "core/tensor.h"

namespace rk {

class InterruptChecker;

struct Context {
  int thread_count;                     // CPU
  InterruptChecker* interrupt_checker;  // CPU
  int device;                           // CUDA
  void* stream;                         // CUDA
};

using DoubleArray = std::vector<double>;
using OptionalKey = std::optional<Key>;

}  // namespace rk
