#pragma once

#include <string>

namespace rk {

// Returns why the CUDA kernels cannot run on `device`, or an empty string if they can.
std::string get_unavailable_reason(int device);

}  // namespace rk
