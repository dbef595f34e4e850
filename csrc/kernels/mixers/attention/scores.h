// The steps of a tile's softmax that do not depend on how it multiplies. Scores are in base 2.
#pragma once

#include "kernels/mixers/attention/product.h"
#include "kernels/pointwise.h"

namespace STOKER_MODULE {

// A few neighbouring queries of a block, whose last tokens in a segment lie in the same page. So no
// query is multiplied by a later page. Otherwise a NaN late in a prompt would reach, through
// weights of zero, the tokens of an earlier page that other requests may share.
struct QueryTile {
  int first_query, height;  // within the block
  int first_page, pages;    // within the segment
  // Each query sees the tokens from its `begins` to its `ends`, counted from `first_page`.
  int begins[kTileQueries], ends[kTileQueries];
  bool is_masked;  // whether any of them does not see all of the tile's tokens

  int tokens() const { return pages * kPageTokens; }
  // Weights are written two pages at a time.
  int padded_tokens() const { return round_up(pages, 2) * kPageTokens; }
};

// A softmax subtracts the largest score only to keep its weights within the range of floats. Usual
// scores are so small that it need not, which saves a pass over them, and makes merging an
// addition. Returns whether a query's weights in a segment, with this sum, may stay as they are.
constexpr bool is_in_range(float sum) { return sum > 0x1p-50f && sum < 0x1p60f; }

struct alignas(64) TileScores {
  float rows[kTileQueries][kSegmentTokens];

  // Caps and masks the scores.
  STOKER_INLINE void prepare(const QueryTile& tile, float soft_cap) {
    const int tokens = tile.padded_tokens();
    for (int at = 0; at < tile.height; ++at) {
      if (soft_cap) {
        soft_cap_row(rows[at], tile.tokens(), soft_cap * kLog2E);
      }
      if (tile.begins[at] > 0 || tile.ends[at] < tokens) {
        mask(rows[at], 0, tile.begins[at]);
        mask(rows[at], tile.ends[at], tokens);
      }
    }
  }

  // Subtracts one query's largest score from them all, and returns it.
  float subtract_top(int at, const QueryTile& tile) {
    Vec tops = splat(-kInfinity);
    for (int token = 0; token < tile.tokens(); token += kLanes) {
      tops = max(tops, load(rows[at] + token));
    }
    const float top = max_of(tops);
    for (int token = 0; token < tile.tokens(); token += kLanes) {
      store(rows[at] + token, load(rows[at] + token) - top);
    }
    return top;
  }

 private:
  // It stores whole vectors, which the loads that follow need not wait for.
  static STOKER_INLINE void mask(float* row, int begin, int end) {
    Ints lanes;
    UNROLLED_FOR (int lane = 0; lane < kLanes; ++lane) {
      lanes[lane] = lane;
    }
    for (int token = begin & -kLanes; token < end; token += kLanes) {
      const Ints is_masked = (lanes >= begin - token) & (lanes < end - token);
      store(row + token, is_masked ? splat(-kInfinity) : load(row + token));
    }
  }
};

// Returns 2^x to one part in 10,000, which is enough for a weight that is then rounded to
// 16 bits. It is exact at 0 and at minus infinity, NaN stays NaN, and any x over 126 gives at least
// 2^126.
STOKER_INLINE Vec rough_exp2(Vec x) {
  auto cubic = [](Vec fraction, float c1, float c2, float c3) STOKER_INLINE_LAMBDA {
    return fma(fma(fma(splat(c3), fraction, splat(c2)), fraction, splat(c1)), fraction, splat(1));
  };
#if defined(__AVX512BF16__) && defined(__AVX2__)  // which an emulated build lacks
  const Vec fraction = _mm512_maskz_reduce_ps(0xFFFF, x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_maskz_scalef_ps(0xFFFF, cubic(fraction, 0.6951168f, 0.2276450f, 0.0770670f), x);
#else
  constexpr float kRounder = 0x1.8p23f + 127;  // as in `exp2`
  x = min(splat(126), max(splat(-127), x));
  const Vec shifted = x + kRounder;
  return cubic(x - (shifted - kRounder), 0.6932829f, 0.2422110f, 0.0550089f) *
         Vec(Words(shifted) << 23);
#endif
}

}  // namespace STOKER_MODULE
