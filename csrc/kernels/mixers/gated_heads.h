// The norm and the gate that follow the delta rule, in one pass.
#pragma once

#include "kernels/pointwise.h"

namespace STOKER_MODULE {

// Does what `rms_norm` and then `activate` do to `x`, with the same bits. Threads share the heads,
// each of which is `width` wide.
inline void norm_and_gate(Pool& pool, int rows, Rows<float> x, const float* weight, int width,
                          float eps, Activation kind, Rows<const float> gate) {
  const int heads = x.width / width;
  for_rows(pool, rows * heads, 8 * width, [&](int task) {
    float* head = x[task / heads] + task % heads * width;
    const float* gates = gate[task / heads] + task % heads * width;
    normalise_row(head, head, weight, width, eps);
    for (int at = 0; at < width; at += kLanes) {
      const int left = width - at;
      const Vec factor = activated(load_first(gates + at, left), kind);
      store_first(head + at, load_first(head + at, left) * factor, left);
    }
  });
}

}  // namespace STOKER_MODULE
