// Partial results of attention: the softmax of one segment of a context, and the merging of them.
//
// A partial is `size` floats. It holds the unnormalised output and then, in a cache line of their
// own, the largest score (in base 2) and the sum of the softmax's weights.
#pragma once

#include "kernels/mixers/batch.h"

namespace STOKER_MODULE {

inline void clear_partial(float* partial, int size) {
  std::fill_n(partial, size, 0.f);
  partial[size - kSide] = -kInfinity;
}

// Merges a partial result into `total`, as one step of the online softmax.
STOKER_INLINE void merge_partial(float* total, const float* partial, int size) {
  int width = size - kSide;
  float top = std::max(total[width], partial[width]);
  Vec kept = exp2(splat(total[width] - top));
  Vec added = exp2(splat(partial[width] - top));
  for (int at = 0; at < width; at += kLanes) {
    store(total + at, fma(load(partial + at), added, load(total + at) * kept));
  }
  total[width] = top;
  total[width + 1] = partial[width + 1] * added[0] + total[width + 1] * kept[0];
}

// Masks one query's scores of the tokens from `begin` to `end`. Each page's lie `stride` apart.
STOKER_INLINE void mask_scores(float* scores, int stride, int begin, int end) {
  for (int token = begin; token < end; ++token) {
    scores[token / kPageTokens * stride + token % kPageTokens] = -kInfinity;
  }
}

// Turns one query's scores for a segment into unnormalised softmax weights. Both have 16 values for
// each page, `stride` apart. Tokens from `visible` on are masked. `stats` receives the largest
// score and the sum of the weights.
template <class Format>
STOKER_INLINE void softmax_segment(typename Format::Operand* weights, float* scores, int stride,
                                   int pages, int visible, float* stats) {
  mask_scores(scores, stride, std::max(visible, 0), pages * kPageTokens);
  Vec tops = splat(-kInfinity);
  Vec sums = {};
  for (int at = 0; at < pages * stride; at += stride) {
    Vec top = load(scores + at);
    UNROLLED_FOR (int lane = kLanes; lane < kSide; lane += kLanes) {
      top = max(top, load(scores + at + lane));
    }
    tops = max(tops, top);
  }
  float top = max_of(tops);
  for (int at = 0; at < pages * stride; at += stride) {
    UNROLLED_FOR (int lane = 0; lane < kSide; lane += kLanes) {
      Vec weight = exp2(load(scores + at + lane) - top);
      Format::store_operand(weights + at + lane, weight);
      sums += weight;
    }
  }
  stats[0] = top;
  stats[1] = sum_of(sums);
}

}  // namespace STOKER_MODULE
