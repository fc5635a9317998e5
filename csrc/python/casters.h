// Converts Python arguments to kernel arguments. DLPack's C exchange API describes a tensor without
// a Python call and without linking libtorch.
#pragma once

#include <dlpack/dlpack.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/arguments.h"

namespace rk::dlpack {

inline const DLPackExchangeAPI* exchange_api;
inline PyTypeObject* tensor_type;

inline void initialize(const pybind11::module_& torch) {
  const pybind11::object type = torch.attr("Tensor");
  tensor_type = reinterpret_cast<PyTypeObject*>(type.ptr());
  exchange_api = type.attr("__dlpack_c_exchange_api__").cast<pybind11::capsule>();
  if (exchange_api->header.version.major != DLPACK_MAJOR_VERSION ||
      !exchange_api->dltensor_from_py_object_no_sync) {
    throw pybind11::import_error(
        "this version of torch does not provide the DLPack 1.x exchange API; upgrade regkernels");
  }
}

inline bool is_tensor(PyObject* object) { return PyObject_TypeCheck(object, tensor_type); }

// The sizes and strides of the result point into `tensor`.
inline DLTensor get_dltensor(PyObject* tensor) {
  DLTensor description;
  if (exchange_api->dltensor_from_py_object_no_sync(tensor, &description) != 0) {
    throw pybind11::error_already_set();
  }
  return description;
}

inline DType to_dtype(DLDataType type) {
  switch (type.code) {
    case kDLUInt:
    case kDLBool:
      return type.bits == 8 ? DType::kUInt8 : DType::kOther;
    case kDLBfloat:
      return DType::kBFloat16;
    case kDLFloat:
      return type.bits == 16 ? DType::kHalf : type.bits == 32 ? DType::kFloat : DType::kDouble;
    default:
      return DType::kOther;
  }
}

}  // namespace rk::dlpack

namespace pybind11::detail {

template <>
struct type_caster<rk::Tensor> {
  PYBIND11_TYPE_CASTER(rk::Tensor, const_name("torch.Tensor"));

  bool load(handle source, bool) {
    if (!rk::dlpack::is_tensor(source.ptr())) return false;
    const DLTensor tensor = rk::dlpack::get_dltensor(source.ptr());
    value = {static_cast<char*>(tensor.data) + tensor.byte_offset,
             rk::dlpack::to_dtype(tensor.dtype),
             tensor.ndim,
             tensor.shape,
             tensor.strides,
             tensor.device.device_type == kDLCPU ? -1 : tensor.device.device_id};
    return true;
  }
};

template <>
struct type_caster<rk::Probability> {
  PYBIND11_TYPE_CASTER(rk::Probability, const_name("float | torch.Tensor"));

  bool load(handle source, bool convert) {
    if (PyFloat_Check(source.ptr())) {
      value = {PyFloat_AS_DOUBLE(source.ptr()), nullptr};
      return true;
    }
    type_caster<rk::Tensor> caster;
    if (!caster.load(source, convert)) return false;
    const rk::Tensor& tensor = caster;
    value = {0, tensor.as<double>()};
    return tensor.dtype == rk::DType::kDouble;
  }
};

template <>
struct type_caster<rk::Key> {
  PYBIND11_TYPE_CASTER(rk::Key, const_name("torch.Tensor | KeyWords"));

  bool load(handle source, bool convert) {
    if (PyTuple_Check(source.ptr())) {
      if (PyTuple_GET_SIZE(source.ptr()) < 2) return false;
      const auto get_word = [&](int index) {
        return handle(PyTuple_GET_ITEM(source.ptr(), index));
      };
      type_caster<int64_t> seed, sequence;
      if (!seed.load(get_word(0), convert) || !sequence.load(get_word(1), convert)) return false;
      value = {seed, sequence, nullptr};
      return true;
    }
    type_caster<rk::Tensor> caster;
    if (!caster.load(source, convert)) return false;
    value = {0, 0, static_cast<rk::Tensor&>(caster).as<int64_t>()};
    return true;
  }
};

}  // namespace pybind11::detail
