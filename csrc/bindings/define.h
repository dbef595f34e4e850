// How an op is offered to Python. Each op is one function, which checks the shapes and returns a
// `Launch` whose closure keeps the arrays alive. stoker/ops/interface.py says what the ops compute.
#pragma once

#include "bindings/arrays.h"
#include "tape.h"

namespace STOKER_MODULE {

// Forbids the conversion of arrays. A conversion makes a copy, and a recorded launch would then run
// on the copy.
template <class Arg>
auto argument() {
  if constexpr (std::is_arithmetic_v<Arg>) {
    return nb::arg();
  } else {
    return nb::arg().noconvert();
  }
}

template <class... Args>
void define(nb::module_& module, const char* name, Launch (*op)(Args...)) {
  module.def(name, op, argument<Args>()...);
}

}  // namespace STOKER_MODULE
