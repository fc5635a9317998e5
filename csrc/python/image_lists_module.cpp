// The host's loops over the images of a list, which in Python would take longer than the GPU's
// kernels do. regkernels/_image_lists.pyi documents the functions.
#include <algorithm>
#include <cmath>
#include <tuple>
#include <vector>

#include "core/philox.h"
#include "python/casters.h"

namespace py = pybind11;

namespace {

using rk::Tensor;

DLTensor get_image(py::handle value) {
  if (!rk::dlpack::is_tensor(value.ptr())) throw py::type_error("images must be tensors");
  return rk::dlpack::get_dltensor(value.ptr());
}

bool differ_only_in_size(const DLTensor& a, const DLTensor& b) {
  return a.ndim == b.ndim && a.dtype.code == b.dtype.code && a.dtype.bits == b.dtype.bits &&
         a.device.device_type == b.device.device_type && a.device.device_id == b.device.device_id &&
         std::equal(a.shape, a.shape + std::max(a.ndim - 2, 0), b.shape);
}

auto describe_images(const py::list& images) {
  std::vector<std::pair<int64_t, int64_t>> sizes;
  std::vector<size_t> distinct_indices;
  std::vector<DLTensor> distinct;
  int64_t max_column_stride = 0;
  for (py::handle item : images) {
    const DLTensor image = get_image(item);
    const auto is_similar = [&](const DLTensor& other) {
      return differ_only_in_size(image, other);
    };
    if (std::none_of(distinct.begin(), distinct.end(), is_similar)) {
      distinct_indices.push_back(sizes.size());
      distinct.push_back(image);
    }
    const int last = image.ndim - 1;
    sizes.emplace_back(last > 0 ? image.shape[last - 1] : 0, last > 0 ? image.shape[last] : 0);
    if (last > 0) max_column_stride = std::max(max_column_stride, image.strides[last]);
  }
  return std::tuple(sizes, distinct_indices, max_column_stride);
}

void write_layout_table(Tensor out, const py::list& images) {
  constexpr int kRank = 4, kChannelDim = 1;
  int64_t* row = out.as<int64_t>();
  uintptr_t base_address = 0;
  for (size_t index = 0; index < images.size(); ++index, row += 1 + kRank) {
    const DLTensor image = get_image(images[index]);
    const uintptr_t address = uintptr_t(image.data) + image.byte_offset;
    if (index == 0) base_address = address;
    row[0] = int64_t(address - base_address);
    for (int dim = 0, source = image.ndim - kRank; dim < kRank; ++dim, ++source) {
      const bool is_broadcast = source < 0 || (dim == kChannelDim && image.shape[source] == 1);
      row[1 + dim] = is_broadcast ? 0 : image.strides[source];
    }
  }
}

void generate_uniforms(Tensor out, rk::Key key, int64_t offset, int64_t groups_per_sample) {
  const rk::RandomStream stream(key, offset);
  double* target = out.as<double>();
  for (int64_t sample = 0; sample < out.sizes[0]; ++sample) {
    const auto words = stream.generate(sample * groups_per_sample);
    for (uint32_t word : words.word) *target++ = (word + 0.5) * 0x1p-32;
  }
}

// Matches `Opcode` in regkernels/augment/symbolic.py.
enum class Opcode {
  kInput,
  kConstant,
  kGuard,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kLess,
  kLessEqual,
  kEqual,
  kFloor,
  kTrunc,
  kRound,
  kAbs,
};

// Instruction i writes registers[i]. Returns false at the first guard that fails.
template <class GetInput>
bool run_instructions(const Tensor& instructions, GetInput get_input, double* registers) {
  const double* row = instructions.as<double>();
  for (int64_t index = 0; index < instructions.sizes[0]; ++index, row += 3) {
    const auto a = [&] { return registers[int(row[1])]; };
    const auto b = [&] { return registers[int(row[2])]; };
    double& result = registers[index];
    // clang-format off
    switch (Opcode(int(row[0]))) {
      case Opcode::kInput: result = get_input(int(row[1])); break;
      case Opcode::kConstant: result = row[1]; break;
      case Opcode::kGuard: if (a() != row[2]) return false; break;
      case Opcode::kAdd: result = a() + b(); break;
      case Opcode::kSubtract: result = a() - b(); break;
      case Opcode::kMultiply: result = a() * b(); break;
      case Opcode::kDivide: result = a() / b(); break;
      case Opcode::kLess: result = a() < b(); break;
      case Opcode::kLessEqual: result = a() <= b(); break;
      case Opcode::kEqual: result = a() == b(); break;
      case Opcode::kFloor: result = std::floor(a()); break;
      case Opcode::kTrunc: result = std::trunc(a()); break;
      case Opcode::kRound: result = std::nearbyint(a()); break;
      case Opcode::kAbs: result = std::abs(a()); break;
    }
    // clang-format on
  }
  return true;
}

struct Selection {
  int64_t first_option, option_count, choice_offset;
};

std::vector<int64_t> evaluate_options(Tensor out, const std::vector<int64_t>& samples,
                                      Tensor inputs, Tensor selections, rk::Key key,
                                      Tensor instructions, Tensor constants, Tensor sources) {
  const int64_t step_count = out.sizes[1], field_count = out.sizes[2];
  std::vector<double> registers(instructions.sizes[0]);
  std::vector<int64_t> remaining;
  for (int64_t sample : samples) {
    const auto get_input = [&](int index) {
      return inputs.as<double>()[sample * inputs.strides[0] + index * inputs.strides[1]];
    };
    if (!run_instructions(instructions, get_input, registers.data())) {
      remaining.push_back(sample);
      continue;
    }
    double* target = out.as<double>() + sample * step_count * field_count;
    for (int64_t step = 0; step < step_count; ++step) {
      auto [option, count, offset] = selections.as<Selection>()[step];
      if (count > 1) option += rk::RandomStream(key, offset).generate(sample).word[3] * count >> 32;
      for (int64_t i = option * field_count; i < (option + 1) * field_count; ++i) {
        const int32_t source = sources.as<int32_t>()[i];
        *target++ = source < 0 ? constants.as<double>()[i] : registers[source];
      }
    }
  }
  return remaining;
}

}  // namespace

PYBIND11_MODULE(_image_lists, module) {
  rk::dlpack::initialize(py::module_::import("torch"));
  module.def("describe_images", describe_images);
  module.def("write_layout_table", write_layout_table);
  module.def("generate_uniforms", generate_uniforms);
  module.def("evaluate_options", evaluate_options);
}
