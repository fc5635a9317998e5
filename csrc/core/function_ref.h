// A non-owning, type-erased reference to a callable, so that its caller is compiled only once.
#pragma once

namespace rk {

template <class... Args>
class FunctionRef {
 public:
  template <class Function>
  FunctionRef(const Function& function)
      : function_(&function), call_([](const void* erased, Args... args) {
          (*static_cast<const Function*>(erased))(args...);
        }) {}

  void operator()(Args... args) const { call_(function_, args...); }

 private:
  const void* function_;
  void (*call_)(const void*, Args...);
};

}  // namespace rk
