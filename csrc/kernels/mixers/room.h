// Sizes scratch memory that grows with a context.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>

namespace STOKER_MODULE {

// Rounds a size up by at most a quarter, so that the memory is seldom renewed.
inline size_t with_room(size_t size) {
  const size_t step = std::max<size_t>(1, std::bit_floor(size) / 4);
  return (size + step - 1) / step * step;
}

}  // namespace STOKER_MODULE
