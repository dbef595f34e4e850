// Several decoding steps in a row, with no Python between them. A step streams its weights through
// the caches, so even a few lines of Python would run cold, while all other threads wait.
#pragma once

#include <poll.h>

#include "kernels/sampling.h"
#include "tape.h"

namespace STOKER_MODULE {

// The step that is repeated, in which each row is one sequence.
struct DecodeLoop {
  std::vector<const Tape*> tapes;  // from `tokens` to `logits`
  int rows;
  int32_t* tokens;
  std::vector<int32_t*> counters;  // such as positions, in which each row grows by 1 a step
  Rows<const float> logits;
};

inline bool is_readable(int descriptor) {
  pollfd request = {descriptor, POLLIN, 0};
  return poll(&request, 1, 0) > 0;
}

// Runs up to `most_steps` steps, and returns how many. `draws` and `sampled` are [step][row]. The
// loop ends after a stop token or a broken row, and before a step if `descriptor` is readable.
inline int repeat_decode(Pool& pool, const DecodeLoop& loop, int most_steps, const Draw* draws,
                         int32_t* sampled, std::span<const int32_t> stop_tokens, int descriptor) {
  auto ends_loop = [&](int32_t token) {
    return token < 0 ||
           std::find(stop_tokens.begin(), stop_tokens.end(), token) != stop_tokens.end();
  };
  const int rows = loop.rows;
  int steps = 0;
  while (steps < most_steps && !is_readable(descriptor)) {
    for (int32_t* counter : loop.counters) {
      std::for_each_n(counter, rows, [](int32_t& count) { ++count; });
    }
    for (const Tape* tape : loop.tapes) {
      tape->run(pool, rows);
    }
    sample(pool, rows, loop.tokens, loop.logits, draws + steps * rows);
    std::copy_n(loop.tokens, rows, sampled + steps * rows);
    ++steps;
    if (std::any_of(loop.tokens, loop.tokens + rows, ends_loop)) {
      break;
    }
  }
  return steps;
}

}  // namespace STOKER_MODULE
