// The view of a 2-D array that every kernel takes, and a parallel loop over its rows.
#pragma once

#include "pool.h"

namespace STOKER_MODULE {

// A view of a 2-D array whose rows may be further apart than they are wide. In activations, a row
// is one token of the batch.
template <class T>
struct Rows {
  T* data;
  int64_t stride;  // elements from one row to the next
  int width;
  T* operator[](int64_t row) const { return data + row * stride; }
  Rows from(int64_t row, int column = 0) const { return {(*this)[row] + column, stride, width}; }
  operator Rows<const T>() const { return {data, stride, width}; }
};

// Calls work(row) for every row, in tasks large enough to be worth handing to another core.
// `floats_per_row` estimates a row's cost, so callers scale it up for expensive arithmetic.
template <class Work>
void for_rows(Pool& pool, int rows, int floats_per_row, const Work& work) {
  int rows_per_task = ceil_div(8192, floats_per_row);
  pool.for_ranges(ceil_div(rows, rows_per_task), [&](int begin, int end) {
    for (int row = begin * rows_per_task; row < std::min(rows, end * rows_per_task); ++row) {
      work(row);
    }
  });
}

}  // namespace STOKER_MODULE
