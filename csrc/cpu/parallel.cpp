#include "cpu/parallel.h"

#include <exception>

#include "core/interruption.h"

namespace rk {
namespace {

// The minimum work per thread, in elements of a memory-bound pass.
constexpr int64_t kGrainSize = 1 << 15;

}  // namespace

void throw_if_interrupted(Context context) { context.interrupt_checker->throw_if_pending(); }

void parallel_for(Context context, int64_t count, int64_t cost,
                  FunctionRef<int64_t, int64_t> body) {
  cost = maximum<int64_t>(cost, 1);
  const auto run_range = [&, items_per_call = ceil_div(kInterruptCheckCost, cost)](int64_t begin,
                                                                                   int64_t end) {
    for (; begin < end; begin += items_per_call) {
      body(begin, minimum(begin + items_per_call, end));
      throw_if_interrupted(context);
    }
  };
  const int64_t range_count =
      minimum<int64_t>(context.thread_count, count / ceil_div(kGrainSize, cost));
  if (range_count <= 1) return run_range(0, count);
  const int64_t length = ceil_div(count, range_count);
  std::exception_ptr exception;
  // Always request all threads, because libgomp destroys and recreates threads when the count
  // changes.
#pragma omp parallel for num_threads(context.thread_count) schedule(static, 1)
  for (int64_t begin = 0; begin < count; begin += length) {
    try {
      run_range(begin, minimum(begin + length, count));
    } catch (...) {
#pragma omp critical(regkernels)
      exception = std::current_exception();
    }
  }
  if (exception) std::rethrow_exception(exception);
}

}  // namespace rk
