// Inspects the arguments of a call, which in Python would take longer than the kernel does on a
// small tensor. regkernels/_signature.pyi documents the functions.
#include "python/replay.h"
#include "python/signature.h"

using namespace rk;

namespace {

py::object get_signature(py::handle arguments) {
  thread_local std::string bytes;
  bytes.clear();
  return append_signature(bytes, arguments.ptr()) ? py::object(py::bytes(bytes)) : py::none();
}

py::object get_launch_signature(py::handle arguments, py::handle runtime_mask) {
  if (!PyTuple_Check(arguments.ptr())) throw py::type_error("arguments must be a tuple");
  PyObject** const first = PySequence_Fast_ITEMS(arguments.ptr());
  PyObject** const last = first + PyTuple_GET_SIZE(arguments.ptr());
  thread_local std::string bytes;
  bytes.clear();
  uint64_t runtime_bits = PyLong_AsUnsignedLongLongMask(runtime_mask.ptr());
  for (PyObject** argument = first; argument != last; ++argument, runtime_bits >>= 1) {
    if (is_tensor(*argument)) {
      const DLTensor tensor = rk::dlpack::get_dltensor(*argument);
      const uintptr_t address = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
      append_value(bytes, address % kAlignment ? 'U' : 'A',
                   int(std::find(first, last, *argument) - first));
      append_layout(bytes, tensor);
    } else if (is_key_words(*argument)) {
      bytes.push_back('K');
    } else if ((runtime_bits & 1) && *argument != Py_None) {
      bytes.push_back('N');
    } else if (!append_signature(bytes, *argument)) {
      return py::none();
    }
  }
  return py::bytes(bytes);
}

bool check_plain_tensors(PyObject* value, bool& any_requires_grad) {
  if (PyTuple_Check(value)) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(value); ++i) {
      if (!check_plain_tensors(PyTuple_GET_ITEM(value, i), any_requires_grad)) return false;
    }
  } else if (is_tensor(value)) {
    DLTensor tensor;
    if (!get_plain_dltensor(value, tensor)) return false;
    any_requires_grad =
        any_requires_grad || steal_bool(PyObject_GetAttr(value, requires_grad.ptr()));
  }
  return true;
}

py::object get_requires_grad_if_plain(py::handle args) {
  bool any = false;
  return check_plain_tensors(args.ptr(), any) ? py::object(py::bool_(any)) : py::none();
}

py::object extract_tensors(py::handle value, py::handle tensors) {
  if (is_tensor(value.ptr())) {
    if (PyList_Append(tensors.ptr(), value.ptr()) != 0) throw py::error_already_set();
    return py::ellipsis();
  }
  py::object result = py::reinterpret_borrow<py::object>(value);
  if (!PyTuple_Check(value.ptr())) return result;
  const Py_ssize_t size = PyTuple_GET_SIZE(value.ptr());
  for (Py_ssize_t i = 0; i < size; ++i) {
    py::object item = extract_tensors(PyTuple_GET_ITEM(value.ptr(), i), tensors);
    if (item.ptr() == PyTuple_GET_ITEM(value.ptr(), i)) continue;
    if (result.is(value)) {
      const py::tuple items = py::make_tuple(value);
      result = py::reinterpret_steal<py::object>(
          PyTuple_Type.tp_new(Py_TYPE(value.ptr()), items.ptr(), nullptr));
      if (!result) throw py::error_already_set();
      if (result.is(value)) {
        throw py::type_error("a tuple that contains a tensor must be a NamedTuple");
      }
    }
    Py_DECREF(PyTuple_GET_ITEM(result.ptr(), i));
    PyTuple_SET_ITEM(result.ptr(), i, item.release().ptr());
  }
  return result;
}

}  // namespace

PYBIND11_MODULE(_signature, module) {
  const auto torch = py::module_::import("torch");
  rk::dlpack::initialize(torch);
  parameter_type = py::getattr(torch.attr("nn"), "Parameter").release();
  device_type = py::getattr(torch, "device").release();
  dtype_type = py::getattr(torch, "dtype").release();
  is_neg = PyUnicode_InternFromString("is_neg");
  requires_grad = PyUnicode_InternFromString("requires_grad");
  static PyMethodDef methods[] = {
      make_method_def<get_signature, 0>("signature"),
      make_method_def<get_launch_signature, 0, 1>("get_launch_signature"),
      make_method_def<get_requires_grad_if_plain, 0>("get_requires_grad_if_plain"),
      make_method_def<extract_tensors, 0, 1>("extract_tensors"),
      {}};
  if (PyModule_AddFunctions(module.ptr(), methods) != 0) throw py::error_already_set();
  replay::bind_functions(module);
}
