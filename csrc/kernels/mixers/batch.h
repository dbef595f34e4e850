// The attention metadata of one step. It mirrors `Batch` in stoker/ops/interface.py.
#pragma once

#include "kernels/rows.h"
#include "simd/formats.h"

namespace STOKER_MODULE {

constexpr int kPageTokens = kSide;

struct Batch {
  const int32_t* positions;  // per row
  const int32_t* starts;     // each sequence's first row, and then the number of rows
  Rows<const int32_t> page_table;
  const int32_t* state_slots;  // per sequence, its row in every buffer of recurrent state

  // Returns the number of sequences in a step of so many rows.
  int sequences(int rows) const {
    int count = 0;
    while (starts[count] < rows) {
      ++count;
    }
    return count;
  }
};

}  // namespace STOKER_MODULE
