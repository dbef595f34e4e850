// The order in which a query's partial results are merged.
//
// The segments of a context are the leaves of a binary tree, at their absolute positions: 0 merges
// with 1, 2 with 3, then those two results, and so on. A segment that a query does not see is left
// out. So a thread can reduce any subtree to one partial, and the bits are the same however the
// tree is cut. The memory for partials grows with the threads, and not with the context.
#pragma once

#include "kernels/mixers/partials.h"

namespace STOKER_MODULE {

// While it exists, this thread's subnormal results become zero. Weights far below the largest give
// such results, which take some x86 processors a hundred times as long. Whatever computes or
// merges partials holds one, so that the bits do not depend on where that happens.
#if defined(__AVX2__)
class FlushToZero {
 public:
  FlushToZero() { _mm_setcsr(before_ | _MM_FLUSH_ZERO_ON); }
  ~FlushToZero() { _mm_setcsr(before_); }

 private:
  const unsigned before_ = _mm_getcsr();
};
#else
struct FlushToZero {};
#endif

// Merges two partials, of which either may be that of no token. In place of the largest score they
// hold whatever was subtracted from the scores, which is usually zero (see `is_in_range`).
STOKER_INLINE void merge_subtree(float* left, const float* right, int size) {
  const int width = size - kSide;
  if (left[width] == right[width]) [[likely]] {
    for (int at = 0; at < width; at += kLanes) {
      store(left + at, load(left + at) + load(right + at));
    }
    left[width + 1] += right[width + 1];
  } else if (right[width + 1] != 0) {
    merge_partial(left, right, size);
  }
}

// Returns the most levels of a `SubtreeStack` that so many consecutive segments can take.
constexpr int subtree_levels(int segments) { return std::bit_width(unsigned(segments)) + 1; }
constexpr int kMaxSubtreeLevels = subtree_levels(INT32_MAX);

// Walks the tree from left to right, with a stack of the subtrees that still lack their sibling.
// The caller holds the partials, and merge(level) merges those at level + 1 into those at `level`.
template <class Merge>
class SubtreeStack {
 public:
  explicit SubtreeStack(Merge merge) : merge_(merge) {}

  // Returns the level for the partials of the next subtree, which begins at this segment.
  int push(int first_segment) {
    // The more zeros a boundary's index ends in, the nearer to the root its two sides meet.
    const int height = std::countr_zero(unsigned(first_segment));
    while (depth_ > 1 && heights_[depth_ - 1] < height) {
      merge_(--depth_ - 1);
    }
    heights_[depth_] = height;
    return depth_++;
  }

  // Leaves the result at level 0.
  void finish() {
    while (depth_ > 1) {
      merge_(--depth_ - 1);
    }
  }

 private:
  Merge merge_;
  int heights_[kMaxSubtreeLevels];
  int depth_ = 0;
};

}  // namespace STOKER_MODULE
