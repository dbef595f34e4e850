// Where a step's rows belong.
#pragma once

#include "kernels/matrix.h"

namespace STOKER_MODULE {

constexpr int kPageTokens = kSide;

struct Batch {
  const int32_t* positions;  // per row
  const int32_t* starts;     // each sequence's first row, and then the number of rows
  Rows<const int32_t> page_table;
  const int32_t* state_slots;  // per sequence, its row in every buffer of recurrent state

  int sequences(int rows) const {
    int count = 0;
    while (starts[count] < rows) ++count;
    return count;
  }
};

}  // namespace STOKER_MODULE
