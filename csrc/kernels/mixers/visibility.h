// Which cached tokens each row of a step attends to, under `AttentionOptions` in ops/interface.py.
#pragma once

#include <vector>

#include "kernels/mixers/batch.h"

namespace STOKER_MODULE {

struct Visibility {
  int window;                 // in tokens; 0 reaches back to the first
  const int32_t* look_ahead;  // per row, the last position that it sees; may be null
  int rank, ranks;            // the ranks' caches take the tokens in turns of a page

  // Returns whether each row sees exactly the cached tokens up to its own position.
  bool is_causal() const { return !window && !look_ahead && ranks == 1; }

  // Returns how many of the tokens before a position are in this rank's cache.
  int cached_before(int position) const {
    const int round = ranks * kPageTokens;
    return position / round * kPageTokens +
           std::clamp(position % round - rank * kPageTokens, 0, kPageTokens);
  }
};

// For each row, the indices in this rank's cache of the first and the last token that it sees. If
// it sees none, the first is one more than the last.
struct VisibleTokens {
  std::vector<int32_t> firsts, lasts;

  VisibleTokens(const Visibility& visibility, const Batch& batch, int rows)
      : firsts(rows), lasts(rows) {
    for (int sequence = 0; batch.starts[sequence] < rows; ++sequence) {
      const int end = batch.starts[sequence + 1];
      for (int row = batch.starts[sequence]; row < end; ++row) {
        const int position = batch.positions[row];
        const int first = visibility.window ? std::max(0, position + 1 - visibility.window) : 0;
        const int last = visibility.look_ahead ? std::clamp(visibility.look_ahead[row], position,
                                                            batch.positions[end - 1])
                                               : position;
        firsts[row] = visibility.cached_before(first);
        lasts[row] = visibility.cached_before(last + 1) - 1;
      }
    }
  }
};

}  // namespace STOKER_MODULE
