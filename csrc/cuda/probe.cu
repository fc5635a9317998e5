#include "cuda/launch.cuh"
#include "cuda/probe.h"

namespace rk {
namespace {

__global__ void empty_kernel() {}

}  // namespace

std::string get_unavailable_reason(int device) {
  try {
    select_device(device);
    cudaFuncAttributes attributes;
    check_status(cudaFuncGetAttributes(&attributes, empty_kernel));
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

}  // namespace rk
