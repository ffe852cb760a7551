// The table of kernels. A kernel's own signature says how python.cpp must read the arguments of a call.
#pragma once

#include <functional>
#include <vector>

#include "parallel.h"
#include "tensor.h"

// Makes `void kernel(const Pool&, ...)` a function of the Python module. It may throw std::bad_alloc.
#define EXPORT(kernel) const Kernel exported_##kernel(#kernel, kernel)

namespace fastfusion {

enum class Kind { kTensor, kTensorOrNone, kIndex, kIndices, kReal };

// Only the member of the parameter's kind is set.
struct Argument {
  Tensor tensor;
  bool is_none;
  Index index;
  std::vector<Index> indices;
  double real;
};

class Kernel {
 public:
  const char* name;
  std::vector<Kind> kinds;
  std::function<void(const Pool&, const Argument*)> call;

  static std::vector<const Kernel*>& all() {
    static std::vector<const Kernel*> kernels;
    return kernels;
  }

  template <class... Parameter>
  Kernel(const char* name, void (*function)(const Pool&, Parameter...))
      : name(name), kinds{kind<Parameter>()...}, call(bind(function, std::index_sequence_for<Parameter...>{})) {
    all().push_back(this);
  }

 private:
  template <class Parameter>
  static constexpr Kind kind() {
    if (std::is_same_v<Parameter, const Tensor&>) return Kind::kTensor;
    if (std::is_same_v<Parameter, const Tensor*>) return Kind::kTensorOrNone;
    if (std::is_same_v<Parameter, const Index*>) return Kind::kIndices;
    return std::is_floating_point_v<Parameter> ? Kind::kReal : Kind::kIndex;
  }

  template <class Parameter>
  static Parameter as(const Argument& argument) {
    constexpr Kind kKind = kind<Parameter>();
    if constexpr (kKind == Kind::kTensor) return argument.tensor;
    else if constexpr (kKind == Kind::kTensorOrNone) return argument.is_none ? nullptr : &argument.tensor;
    else if constexpr (kKind == Kind::kIndices) return argument.indices.data();
    else if constexpr (kKind == Kind::kReal) return argument.real;
    else return Parameter(argument.index);
  }

  template <class... Parameter, size_t... kPosition>
  static auto bind(void (*function)(const Pool&, Parameter...), std::index_sequence<kPosition...>) {
    return [=](const Pool& pool, const Argument* arguments) { function(pool, as<Parameter>(arguments[kPosition])...); };
  }
};

}  // namespace fastfusion
