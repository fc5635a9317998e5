// Validates a user's indices. With PyTorch ops, this would take longer than a small loss kernel.
#include "cpu_kernels.h"

namespace rk {

void copy_valid_indices(Context, Tensor out, Tensor indices, int64_t bound,
                        std::optional<int64_t> ignore_index, bool distinct,
                        const std::string& message) {
  std::vector<bool> seen(distinct ? bound : 0);
  for (int64_t i = 0; i < indices.sizes[0]; ++i) {
    const int64_t index = out.as<int64_t>()[i] = indices.as<int64_t>()[i * indices.strides[0]];
    if (index == ignore_index) continue;
    if (index < 0 || index >= bound || (distinct && seen[index])) {
      throw std::invalid_argument(message + ", got " + std::to_string(index));
    }
    if (distinct) seen[index] = true;
  }
}

}  // namespace rk
