// The launch tape: a forward pass recorded once and replayed without Python.
#pragma once

#include <functional>
#include <stdexcept>

#include "pool.h"

namespace STOKER_MODULE {

// A kernel bound to its buffers. The number of rows is given when it runs, so nothing is padded.
struct Launch {
  int most_rows;
  std::function<void(Pool&, int)> kernel;

  void run(Pool& pool, int rows) const {
    if (rows < 0 || rows > most_rows)
      throw std::invalid_argument("more rows than the buffers hold");
    kernel(pool, rows);
  }
};

struct Tape {
  std::vector<Launch> launches;

  void run(Pool& pool, int rows) const {
    for (const Launch& launch : launches) launch.run(pool, rows);
  }
};

}  // namespace STOKER_MODULE
