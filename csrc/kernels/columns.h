// A parallel loop over rows that also cuts them into runs of columns, when the rows are few.
#pragma once

#include "kernels/rows.h"

namespace STOKER_MODULE {

constexpr int kLineFloats = 16;  // in a cache line

// Calls work(row, begin, end) until every column of every row is done. `begin` is a multiple of a
// cache line's floats. `floats_per_column` estimates a column's cost, as in `for_rows`.
template <class Work>
void for_columns(Pool& pool, int rows, int width, int floats_per_column, const Work& work) {
  constexpr int kFewestFloats = 8192;  // A smaller task is not worth handing to another core.
  const int parts_wanted = pool.threads() > 1 ? ceil_div(2 * pool.threads(), std::max(1, rows)) : 1;
  const int fewest = std::max(ceil_div(width, parts_wanted), kFewestFloats / floats_per_column);
  const int columns = round_up(std::max(1, std::min(width, fewest)), kLineFloats);
  const int parts = ceil_div(width, columns);
  const int64_t floats = std::min<int64_t>(kFewestFloats, int64_t(columns) * floats_per_column);
  for_rows(pool, rows * parts, int(floats), [&](int task) {
    const int begin = task % parts * columns;
    work(task / parts, begin, std::min(width, begin + columns));
  });
}

}  // namespace STOKER_MODULE
