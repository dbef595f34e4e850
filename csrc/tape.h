// A tape is the CPU's counterpart of a CUDA graph: the kernel launches of a forward pass, recorded
// once and replayed at every step without Python.
#pragma once

#include <functional>
#include <stdexcept>

#include "pool.h"

namespace STOKER_MODULE {

// A kernel bound to its buffers. It takes the number of rows (tokens) when it runs, so one
// recording serves every batch size without padding.
struct Launch {
  int max_rows;
  std::function<void(Pool&, int)> kernel;

  void run(Pool& pool, int rows) const {
    if (rows < 0 || rows > max_rows) {
      throw std::invalid_argument("more rows than the buffers hold");
    }
    pool.begin_launch();
    kernel(pool, rows);
    pool.end_launch();
  }
};

struct Tape {
  std::vector<Launch> launches;

  void run(Pool& pool, int rows) const {
    for (const Launch& launch : launches) {
      launch.run(pool, rows);
    }
  }
};

}  // namespace STOKER_MODULE
