// Replays a recorded call of an op in one native call. regkernels/_utils/call_plan.py describes
// the plans, and regkernels/_signature.pyi documents the functions.
//
// A plan is a list of steps over registers. The call's tensors, keys and rates are the first
// registers. Nothing here validates an op's arguments: a plan exists only for a signature that the
// op's Python code has accepted.
#pragma once

#include <alloca.h>

#include <array>
#include <cstring>
#include <memory>
#include <utility>
#include <variant>
#include <vector>

#include "python/driver.h"
#include "python/signature.h"

namespace rk::replay {

inline py::object steal_or_throw(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

template <class T>
py::capsule make_capsule(std::unique_ptr<T> value) {
  return py::capsule(value.release(), T::kName, [](void* data) { delete static_cast<T*>(data); });
}

template <class T>
const T& unwrap_capsule(py::handle capsule) {
  const void* data = PyCapsule_GetPointer(capsule.ptr(), T::kName);
  if (!data) throw py::error_already_set();
  return *static_cast<const T*>(data);
}

// Owns references in an array that the caller allocates on its stack.
class References {
 public:
  References(void* storage, size_t count)
      : items_(static_cast<PyObject**>(storage)), count_(count) {
    std::fill_n(items_, count, nullptr);
  }
  References(const References&) = delete;
  ~References() {
    for (size_t i = 0; i < count_; ++i) Py_XDECREF(items_[i]);
  }

  PyObject* const* data() const { return items_; }
  void set(size_t index, py::object value) { Py_XSETREF(items_[index], value.release().ptr()); }

  PyObject* get(size_t index) const {
    if (!items_[index]) throw std::logic_error("a plan reads a register that is not set");
    return items_[index];
  }

 private:
  PyObject** items_;
  size_t count_;
};

inline py::object borrow(py::handle value) { return py::reinterpret_borrow<py::object>(value); }

// Builds a value from constants and registers.
class Expression {
 public:
  explicit Expression(py::handle source) {
    const auto [kind, value, items] = source.cast<std::tuple<std::string, py::object, py::tuple>>();
    kind_ = kind == "constant"   ? Kind::kConstant
            : kind == "register" ? Kind::kRegister
            : kind == "tuple"    ? Kind::kTuple
                                 : Kind::kList;
    value_ = value;
    if (kind_ == Kind::kRegister) index_ = value.cast<size_t>();
    for (py::handle item : items) items_.emplace_back(item);
  }

  py::object evaluate(const References& registers) const {
    if (kind_ == Kind::kConstant) return value_;
    return kind_ == Kind::kRegister ? borrow(registers.get(index_)) : build_sequence(registers);
  }

 private:
  py::object build_sequence(const References& registers) const {
    const Py_ssize_t size = items_.size();
    auto* type = reinterpret_cast<PyTypeObject*>(value_.ptr());
    py::object result = steal_or_throw(kind_ == Kind::kList    ? PyList_New(size)
                                       : type == &PyTuple_Type ? PyTuple_New(size)
                                                               : type->tp_alloc(type, size));
    for (Py_ssize_t i = 0; i < size; ++i) {
      PySequence_Fast_ITEMS(result.ptr())[i] = items_[i].evaluate(registers).release().ptr();
    }
    return result;
  }

  enum class Kind { kConstant, kRegister, kTuple, kList } kind_;
  py::object value_;  // the constant, or the class of the tuple
  size_t index_ = 0;
  std::vector<Expression> items_;
};

// Calls a Python callable: an allocator, a kernel's binding, a PyTorch op or an autograd Function.
class CallStep {
 public:
  explicit CallStep(py::handle source) : function_(source.attr("function")) {
    for (py::handle argument : source.attr("arguments")) arguments_.emplace_back(argument);
    const py::tuple keywords = source.attr("keywords");
    keyword_count_ = keywords.size();
    if (keyword_count_) keywords_ = keywords;
    for (py::handle output : source.attr("outputs")) {
      outputs_.push_back(output.cast<std::pair<size_t, Py_ssize_t>>());
    }
  }

  void run(References& registers) const {
    const size_t count = arguments_.size();
    void* storage = alloca(count * sizeof(PyObject*));
    References arguments(storage, count);
    for (size_t i = 0; i < count; ++i) arguments.set(i, arguments_[i].evaluate(registers));
    const py::object result = steal_or_throw(PyObject_Vectorcall(
        function_.ptr(), arguments.data(), count - keyword_count_, keywords_.ptr()));
    for (const auto& [index, item] : outputs_) {
      registers.set(index,
                    item < 0 ? result : steal_or_throw(PySequence_GetItem(result.ptr(), item)));
    }
  }

 private:
  py::object function_, keywords_;
  std::vector<Expression> arguments_;
  size_t keyword_count_;
  std::vector<std::pair<size_t, Py_ssize_t>> outputs_;  // a register and an item of the result
};

// Launches a compiled Triton kernel. Each parameter occupies the low bytes of a 64-bit word.
class LaunchStep {
 public:
  explicit LaunchStep(py::handle source)
      : owner_(source.attr("kernel")),
        function_(PyLong_AsVoidPtr(source.attr("function").ptr())),
        context_(Driver::get_instance().get_current_context()),
        stream_register_(source.attr("stream").cast<Py_ssize_t>()) {
    const auto grid = source.attr("grid").cast<std::array<unsigned, 3>>();
    config_ = {{grid[0], grid[1], grid[2]},
               {source.attr("thread_count").cast<unsigned>(), 1, 1},
               source.attr("shared_bytes").cast<unsigned>(),
               nullptr,
               nullptr,
               0};
    for (py::handle parameter : source.attr("parameters")) {
      const auto [name, index, value] =
          parameter.cast<std::tuple<std::string, Py_ssize_t, uint64_t>>();
      const Kind kind = name == "pointer"    ? Kind::kPointer
                        : name == "key_word" ? Kind::kKeyWord
                        : name == "float64"  ? Kind::kFloat64
                        : name == "float32"  ? Kind::kFloat32
                                             : Kind::kConstant;
      parameters_.push_back({kind, index, value});
    }
  }

  void run(const References& registers) const {
    const size_t count = parameters_.size();
    auto* words = static_cast<uint64_t*>(alloca(count * sizeof(uint64_t)));
    auto* addresses = static_cast<void**>(alloca(count * sizeof(void*)));
    for (size_t i = 0; i < count; ++i) {
      words[i] = encode(parameters_[i], registers);
      addresses[i] = &words[i];
    }
    Driver::LaunchConfig config = config_;
    config.stream = PyLong_AsVoidPtr(registers.get(stream_register_));
    if (PyErr_Occurred()) throw py::error_already_set();
    const py::gil_scoped_release without_gil;  // A launch blocks while the GPU's queue is full.
    Driver::get_instance().launch(config, function_, addresses, context_);
  }

 private:
  enum class Kind { kConstant, kPointer, kKeyWord, kFloat64, kFloat32 };
  struct Parameter {
    Kind kind;
    Py_ssize_t index;
    uint64_t value;  // the constant, the pointer's offset in bytes, or the index of the key's word
  };

  template <class T>
  static uint64_t to_word(T value) {
    uint64_t word = 0;
    std::memcpy(&word, &value, sizeof(T));
    return word;
  }

  static uint64_t encode(const Parameter& parameter, const References& registers) {
    if (parameter.kind == Kind::kConstant) return parameter.value;
    PyObject* source = registers.get(parameter.index);
    switch (parameter.kind) {
      case Kind::kPointer: {
        const DLTensor tensor = dlpack::get_dltensor(source);
        return reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset + parameter.value;
      }
      case Kind::kKeyWord:
        return PyLong_AsUnsignedLongLongMask(PyTuple_GET_ITEM(source, parameter.value));
      case Kind::kFloat64:
        return to_word(PyFloat_AsDouble(source));
      default:
        return to_word(static_cast<float>(PyFloat_AsDouble(source)));
    }
  }

  py::object owner_;  // Triton unloads a kernel when its last reference is dropped.
  void *function_, *context_;
  Py_ssize_t stream_register_;
  Driver::LaunchConfig config_;
  std::vector<Parameter> parameters_;
};

struct Plan {
  static constexpr const char* kName = "regkernels.Plan";

  struct Step {
    std::variant<CallStep, LaunchStep> action;
    std::vector<Py_ssize_t> released;  // the registers that no later step reads
  };

  py::object run(References& registers) const {
    for (const Step& step : steps) {
      std::visit([&](const auto& action) { action.run(registers); }, step.action);
      for (Py_ssize_t index : step.released) registers.set(index, py::object());
    }
    return result.evaluate(registers);
  }

  Expression result;
  size_t register_count;
  size_t context_register;  // in the plan of an autograd Function's forward
  std::vector<Step> steps;
};

inline py::object compile_plan(py::handle steps, py::handle result, py::handle register_count,
                               py::handle context_register) {
  auto plan = std::make_unique<Plan>(
      Plan{Expression(result), register_count.cast<size_t>(), context_register.cast<size_t>(), {}});
  for (py::handle pair : steps) {
    auto [step, released] = pair.cast<std::pair<py::object, std::vector<Py_ssize_t>>>();
    if (py::hasattr(step, "grid")) {
      plan->steps.push_back({LaunchStep(step), released});
    } else {
      plan->steps.push_back({CallStep(step), released});
    }
  }
  return make_capsule(std::move(plan));
}

// The registers of the innermost plan that this thread is running.
inline thread_local References* current_registers;

// An autograd Function's forward. Its last argument is a plan that is nested in the current one.
inline PyObject* replay_forward(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return translate_exceptions([&] {
    References* registers = current_registers;
    if (count < 2 || !registers) throw py::type_error("only a plan may call replay_forward");
    const Plan& plan = unwrap_capsule<Plan>(arguments[count - 1]);
    registers->set(plan.context_register, borrow(arguments[0]));
    return plan.run(*registers);
  });
}

// Functions that are called in order until one returns False.
using StateReader = std::vector<py::object>;

struct Cache {
  static constexpr const char* kName = "regkernels.PlanCache";

  // Maps a signature to a plan, to None if the call cannot be replayed, or to a count of calls.
  py::dict plans;
  py::list blockers;
  std::vector<StateReader> cpu_state, cuda_state;
  py::tuple rate_keywords;
  uint64_t rate_mask;
  long calls_before_recording;
  Py_ssize_t max_plans;
};

// The cache key of a call, and the arguments that are not part of it.
class CallSignature {
 public:
  std::string bytes;
  std::vector<PyObject*> inputs;

  // Returns false if the call must run in Python.
  bool encode(const Cache& cache, py::handle args, py::handle kwargs) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(cache.blockers.ptr()); ++i) {
      if (is_true(call(PyList_GET_ITEM(cache.blockers.ptr(), i)))) return false;
    }
    if (!PyTuple_Check(args.ptr())) throw py::type_error("args must be a tuple");
    bytes.reserve(512);
    inputs.reserve(16);
    uint64_t rate_bits = cache.rate_mask;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(args.ptr()); ++i, rate_bits >>= 1) {
      if (!append_argument(PyTuple_GET_ITEM(args.ptr(), i), rate_bits & 1)) return false;
    }
    PyObject *name, *value;
    for (Py_ssize_t position = 0; kwargs && PyDict_Next(kwargs.ptr(), &position, &name, &value);) {
      bytes.push_back('=');
      const bool is_rate = PySequence_Contains(cache.rate_keywords.ptr(), name) == 1;
      if (!append_signature(bytes, name) || !append_argument(value, is_rate)) return false;
    }
    bytes.push_back(';');
    for (const StateReader& reader : has_cuda_tensor_ ? cache.cuda_state : cache.cpu_state) {
      for (const py::object& function : reader) {
        const py::object value = call(function);
        if (!append_signature(bytes, value.ptr())) append_value(bytes, 'o', value.ptr());
        if (value.ptr() == Py_False) break;
      }
    }
    return true;
  }

 private:
  static py::object call(py::handle function) {
    return steal_or_throw(PyObject_CallNoArgs(function.ptr()));
  }

  static bool is_true(py::handle value) {
    const int result = PyObject_IsTrue(value.ptr());
    if (result < 0) throw py::error_already_set();
    return result;
  }

  bool append_argument(PyObject* value, bool is_rate, int depth = 0) {
    if (is_tensor(value)) return append_tensor(value);
    if (is_key_words(value)) {
      inputs.push_back(value);
      return append_value(bytes, 'K', Py_TYPE(value));
    }
    if (is_rate && PyFloat_CheckExact(value) && PyFloat_AS_DOUBLE(value) > 0 &&
        PyFloat_AS_DOUBLE(value) < 1) {
      inputs.push_back(value);
      bytes.push_back('R');
      return true;
    }
    if (!PyTuple_Check(value) && !PyList_CheckExact(value)) return append_signature(bytes, value);
    append_value(bytes, '(', Py_TYPE(value));
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i) {
      if (depth >= 8 || !append_argument(PySequence_Fast_GET_ITEM(value, i), is_rate, depth + 1)) {
        return false;
      }
    }
    bytes.push_back(')');
    return true;
  }

  bool append_tensor(PyObject* value) {
    if (const auto found = std::find(inputs.begin(), inputs.end(), value); found != inputs.end()) {
      return append_value(bytes, '@', found - inputs.begin());
    }
    DLTensor tensor;
    if (!get_plain_dltensor(value, tensor)) return false;
    if (tensor.device.device_type == kDLCUDA) {
      has_cuda_tensor_ = true;
    } else if (tensor.device.device_type != kDLCPU) {
      return false;
    }
    inputs.push_back(value);
    const uintptr_t address = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
    const bool needs_grad = steal_bool(PyObject_GetAttr(value, requires_grad.ptr()));
    append_value(bytes, needs_grad ? 'G' : 'T', uint8_t(address % kAlignment));
    bytes.push_back(has_type(value, parameter_type));
    append_layout(bytes, tensor);
    return true;
  }

  bool has_cuda_tensor_ = false;
};

inline py::object make_plan_cache(py::handle plans, py::handle blockers, py::handle cpu_state,
                                  py::handle cuda_state, py::handle rate_mask,
                                  py::handle rate_keywords, py::handle calls_before_recording,
                                  py::handle max_plans) {
  return make_capsule(std::make_unique<Cache>(
      Cache{plans.cast<py::dict>(), blockers.cast<py::list>(),
            cpu_state.cast<std::vector<StateReader>>(), cuda_state.cast<std::vector<StateReader>>(),
            rate_keywords.cast<py::tuple>(), rate_mask.cast<uint64_t>(),
            calls_before_recording.cast<long>(), max_plans.cast<Py_ssize_t>()}));
}

inline py::object get_call_signature(py::handle cache, py::handle args, py::handle kwargs) {
  CallSignature signature;
  if (!signature.encode(unwrap_capsule<Cache>(cache), args, kwargs)) return py::none();
  py::list inputs;
  for (PyObject* input : signature.inputs) inputs.append(input);
  return py::make_tuple(py::bytes(signature.bytes), inputs);
}

// Counts a call that has no plan, and returns whether to record it.
inline bool count_call(const Cache& cache, py::handle key, PyObject* previous_count) {
  const long count = previous_count ? PyLong_AsLong(previous_count) : 0;
  if (count >= cache.calls_before_recording) return true;
  if (!previous_count && PyDict_Size(cache.plans.ptr()) >= cache.max_plans) {
    PyDict_Clear(cache.plans.ptr());
  }
  cache.plans[key] = count + 1;
  return false;
}

inline py::object replay_call(py::handle capsule, py::handle args, py::handle kwargs) {
  const Cache& cache = unwrap_capsule<Cache>(capsule);
  const auto not_replayed = py::reinterpret_borrow<py::object>(Py_NotImplemented);
  CallSignature signature;
  if (!signature.encode(cache, args, kwargs)) return not_replayed;
  const py::bytes key(signature.bytes);
  // An owned reference, because another thread may clear the cache while the plan runs.
  const auto entry =
      py::reinterpret_borrow<py::object>(PyDict_GetItem(cache.plans.ptr(), key.ptr()));
  if (entry.ptr() == Py_None) return not_replayed;
  if (!entry || PyLong_Check(entry.ptr())) {
    return count_call(cache, key, entry.ptr()) ? py::ellipsis() : not_replayed;
  }
  const Plan& plan = unwrap_capsule<Plan>(entry);
  void* storage = alloca(plan.register_count * sizeof(PyObject*));
  References registers(storage, plan.register_count);
  for (size_t i = 0; i < signature.inputs.size(); ++i) {
    PyObject* input = signature.inputs[i];
    // A recording of backward identifies a rate by its address, so no constant may share it.
    registers.set(i,
                  PyFloat_CheckExact(input) ? py::float_(PyFloat_AS_DOUBLE(input)) : borrow(input));
  }
  struct Restorer {
    References* previous;
    ~Restorer() { current_registers = previous; }
  } restorer{std::exchange(current_registers, &registers)};
  return plan.run(registers);
}

// An autograd node's `apply(ctx, *grads)`.
inline PyObject* replay_backward(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return translate_exceptions([&] {
    static PyObject* const names[] = {PyUnicode_InternFromString("replay_state"),
                                      PyUnicode_InternFromString("has_tensors"),
                                      PyUnicode_InternFromString("saved_tensors"),
                                      PyUnicode_InternFromString("needs_input_grad")};
    const auto [replay_state, has_tensors, saved_tensors, needs_input_grad] = names;
    if (count < 1) throw py::type_error("the first argument must be an autograd context");
    const auto get_attribute = [&](PyObject* name) {
      return steal_or_throw(PyObject_GetAttr(arguments[0], name));
    };
    const py::tuple state = get_attribute(replay_state);
    const py::object cache = state[0], fallback = state[1], variables = state[2];
    const py::tuple grads(count - 1);
    for (Py_ssize_t i = 1; i < count; ++i) {
      PyTuple_SET_ITEM(grads.ptr(), i - 1, Py_NewRef(arguments[i]));
    }
    const py::object tensors =
        get_attribute(has_tensors).ptr() == Py_True ? get_attribute(saved_tensors) : py::tuple();
    const py::object args = steal_or_throw(PyTuple_Pack(
        4, variables.ptr(), tensors.ptr(), grads.ptr(), get_attribute(needs_input_grad).ptr()));
    py::object result = replay_call(cache, args, py::handle());
    const bool should_record = result.ptr() == Py_Ellipsis;
    if (!should_record && result.ptr() != Py_NotImplemented) return result;
    return fallback(py::handle(arguments[0]), args, should_record);
  });
}

inline py::object read_key_words(py::handle tensor, py::handle type, py::handle device) {
  const DLTensor words = dlpack::get_dltensor(tensor.ptr());
  const auto* data =
      reinterpret_cast<const int64_t*>(static_cast<char*>(words.data) + words.byte_offset);
  auto* tuple_type = reinterpret_cast<PyTypeObject*>(type.ptr());
  py::object key = steal_or_throw(tuple_type->tp_alloc(tuple_type, 3));
  for (int i = 0; i < 2; ++i) PyTuple_SET_ITEM(key.ptr(), i, py::int_(data[i]).release().ptr());
  PyTuple_SET_ITEM(key.ptr(), 2, device.inc_ref().ptr());
  return key;
}

// No bytecode runs between the read and the write, so no Python thread can interleave with them.
inline py::object reserve_offset(py::handle generator, py::handle count) {
  static const py::handle get_offset = PyUnicode_InternFromString("get_offset");
  static const py::handle set_offset = PyUnicode_InternFromString("set_offset");
  py::object offset = steal_or_throw(PyObject_CallMethodNoArgs(generator.ptr(), get_offset.ptr()));
  steal_or_throw(
      PyObject_CallMethodOneArg(generator.ptr(), set_offset.ptr(), (offset + count).ptr()));
  return offset;
}

inline void bind_functions(py::module_& module) {
  static PyMethodDef methods[] = {
      make_method_def<compile_plan, 0, 1, 2, 3>("compile_plan"),
      make_method_def<make_plan_cache, 0, 1, 2, 3, 4, 5, 6, 7>("make_plan_cache"),
      make_method_def<get_call_signature, 0, 1, 2>("get_call_signature"),
      make_method_def<replay_call, 0, 1, 2>("replay_call"),
      make_method_def<read_key_words, 0, 1, 2>("read_key_words"),
      make_method_def<reserve_offset, 0, 1>("reserve_offset"),
      make_method_def("replay_forward", replay_forward),
      make_method_def("replay_backward", replay_backward),
      {}};
  if (PyModule_AddFunctions(module.ptr(), methods) != 0) throw py::error_already_set();
  // Unlike a builtin function, this binds to an instance.
  module.attr("replay_backward") =
      steal_or_throw(PyInstanceMethod_New(module.attr("replay_backward").ptr()));
}

}  // namespace rk::replay
