// Which matrices matmul/narrow.h multiplies.
#pragma once

#include "kernels/layouts/matrix.h"

namespace STOKER_MODULE {

constexpr int kNarrowPanels = 2;

// Returns whether a matrix of plain floats has a great many inputs, and too few outputs to share
// among threads. mHC's projection is 24 by 16,384. Such a matrix is never squeezed.
inline bool is_narrow(const Matrix& matrix) {
  return matrix.outputs <= kNarrowPanels * kSide && matrix.inputs >= 8192 && !matrix.gated &&
         is_plain(matrix.dtype) && !matrix.squeeze && !matrix.order;
}

}  // namespace STOKER_MODULE
