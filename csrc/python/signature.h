// Encodes Python arguments as bytes, for use as cache keys.
#pragma once

#include <algorithm>
#include <string>

#include "python/casters.h"

namespace rk {

namespace py = pybind11;
using dlpack::is_tensor;

constexpr uintptr_t kAlignment = 16;  // Triton specializes kernels on this pointer alignment

// Intentionally leaked, because static destructors may run after the interpreter is finalized.
inline py::handle parameter_type, device_type, dtype_type, is_neg, requires_grad;

inline bool has_type(PyObject* value, py::handle type) {
  return Py_TYPE(value) == reinterpret_cast<PyTypeObject*>(type.ptr());
}

inline bool steal_bool(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result).ptr() == Py_True;
}

// Returns false for a tensor subclass, and for a tensor whose memory does not contain its values.
inline bool get_plain_dltensor(PyObject* tensor, DLTensor& out) {
  if (Py_TYPE(tensor) != rk::dlpack::tensor_type && !has_type(tensor, parameter_type)) return false;
  if (rk::dlpack::exchange_api->dltensor_from_py_object_no_sync(tensor, &out) != 0) {
    PyErr_Clear();  // sparse, nested, quantized, meta, or with no storage
    return false;
  }
  const bool empty = std::count(out.shape, out.shape + out.ndim, 0) > 0;
  return (out.data || empty) && !steal_bool(PyObject_CallMethodNoArgs(tensor, is_neg.ptr()));
}

template <class T>
void append(std::string& bytes, const T* values, size_t count = 1) {
  bytes.append(reinterpret_cast<const char*>(values), count * sizeof(T));
}

template <class T>
bool append_value(std::string& bytes, char tag, T value) {
  bytes.push_back(tag);
  append(bytes, &value);
  return true;
}

inline void append_layout(std::string& bytes, const DLTensor& tensor) {
  append(bytes, &tensor.ndim);
  append(bytes, &tensor.device);
  append(bytes, &tensor.dtype);
  append(bytes, tensor.shape, tensor.ndim);
  append(bytes, tensor.strides, tensor.ndim);
}

inline bool append_signature(std::string& bytes, PyObject* value, int depth = 0) {
  if (value == Py_None || PyBool_Check(value) || has_type(value, dtype_type)) {
    return append_value(bytes, 'c', value);  // singletons, identified by address
  }
  if (PyLong_CheckExact(value)) {
    int overflow;
    return append_value(bytes, 'i', PyLong_AsLongLongAndOverflow(value, &overflow)) && !overflow;
  }
  if (PyFloat_CheckExact(value)) return append_value(bytes, 'f', PyFloat_AS_DOUBLE(value));
  if (PyUnicode_CheckExact(value) || has_type(value, device_type)) {
    const py::str name{py::handle(value)};
    const auto text = name.cast<std::string_view>();
    append_value(bytes, PyUnicode_CheckExact(value) ? 's' : 'd', text.size());
    bytes += text;
    return true;
  }
  if ((PyTuple_Check(value) || PyList_CheckExact(value)) && depth < 8) {
    append_value(bytes, '(', PySequence_Fast_GET_SIZE(value));
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i) {
      if (!append_signature(bytes, PySequence_Fast_GET_ITEM(value, i), depth + 1)) return false;
    }
    return true;
  }
  DLTensor tensor;
  if (!get_plain_dltensor(value, tensor)) return false;
  bytes.push_back(steal_bool(PyObject_GetAttr(value, requires_grad.ptr())) ? 'G' : 'T');
  append_layout(bytes, tensor);
  return true;
}

inline bool is_key_words(PyObject* value) {
  return PyTuple_Check(value) && PyTuple_GET_SIZE(value) == 3 &&
         has_type(PyTuple_GET_ITEM(value, 2), device_type);
}

template <class Function>
PyObject* translate_exceptions(Function function) {
  try {
    return function().release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// A METH_FASTCALL entry point. pybind11's dispatch would double the time of these functions.
template <auto kFunction, size_t... kIndices>
PyObject* call_fast(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return translate_exceptions([&] {
    if (count != sizeof...(kIndices)) {
      throw py::type_error("expected " + std::to_string(sizeof...(kIndices)) + " arguments, got " +
                           std::to_string(count));
    }
    return kFunction(arguments[kIndices]...);
  });
}

inline PyMethodDef make_method_def(const char* name,
                                   PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
  const auto erased = reinterpret_cast<void (*)()>(function);
  return {name, reinterpret_cast<PyCFunction>(erased), METH_FASTCALL, nullptr};
}

template <auto kFunction, size_t... kIndices>
PyMethodDef make_method_def(const char* name) {
  return make_method_def(name, call_fast<kFunction, kIndices...>);
}

}  // namespace rk
