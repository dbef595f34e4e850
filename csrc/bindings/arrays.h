// The types of NumPy arguments, and their conversion to the `Rows` that kernels take.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>

#include "kernels/layouts/matrix.h"

namespace nb = nanobind;

namespace STOKER_MODULE {

template <class T>
using List = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
template <class T>
using Table = nb::ndarray<T, nb::ndim<2>, nb::device::cpu>;
template <class T>
using DenseTable = nb::ndarray<T, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using In = Table<const float>;
using Out = Table<float>;
using Ids = List<const int32_t>;
using Floats = List<const float>;

// Raises ValueError in Python unless the condition holds.
inline void require(bool holds, const char* what = "the arrays' widths do not match") {
  if (!holds) {
    throw std::invalid_argument(what);
  }
}

int width(const auto& array) { return int(array.shape(1)); }
int min_rows(const auto&... arrays) { return int(std::min({arrays.shape(0)...})); }

auto view(const auto& array) {
  require(width(array) == 1 || array.stride(1) == 1, "a row's elements must be adjacent");
  return Rows<std::remove_pointer_t<decltype(array.data())>>{array.data(), array.stride(0),
                                                             width(array)};
}

// Returns a view with null `data` for an absent array.
template <class Array>
auto view(const std::optional<Array>& array) {
  return array ? view(*array) : decltype(view(*array)){};
}

}  // namespace STOKER_MODULE
