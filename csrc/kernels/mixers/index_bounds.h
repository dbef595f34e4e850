// Upper bounds on the indexer's scores (index_scores.h), at a fraction of their cost. A pool whose
// bound is below the score of enough other pools cannot be selected, and is never scored.
//
// Two things make a bound cheap. Keys and queries are rounded to 8 bits, and multiplied as
// integers. And a head with a negative weight can only lower a score, so it may be left out.
//
// Let k' and q' be the rounded key and query. Since q . k - q' . k' = q . (k - k') + (q - q') . k',
// and relu has a slope t between 0 and 1, rounding changes a score by
//
//   (sum of t * weight * q) . (k - k')  +  (sum of t * weight * (q - q')) . k'.
//
// The Cauchy-Schwarz inequality bounds each of these two products by a length that is found once
// for the row, times one that is found once for the key. A bound adds both, so it holds for any
// input.
#pragma once

#include "kernels/mixers/index_scores.h"
#include "kernels/mixers/rounded_keys.h"

namespace STOKER_MODULE {

constexpr int kWidestBoundedKey = 1024;
constexpr int kMostBoundedHeads = 256;

// Bounds are kept as "grades", which are the high halves of their sort keys, without a sign. A
// score whose grade is higher than a bound's is higher than that bound.
using Grade = uint16_t;
constexpr int kHighestGrade = UINT16_MAX;
template <class Keys>
STOKER_INLINE Keys grade_of(Keys keys) {
  return (keys >> 16) + 0x8000;
}

// Returns a bound on the length of any sum of `count` vectors, each times a factor from 0 to 1.
__attribute__((noinline)) inline float longest_sum(const float* vectors, int count, int width) {
  float square = 0;
  for (int one = 0; one < count; ++one) {
    for (int other = 0; other <= one; ++other) {
      Vec products = {};
      for (int at = 0; at < width; at += kLanes) {
        products =
            fma(load(vectors + one * width + at), load(vectors + other * width + at), products);
      }
      square += std::max(sum_of(products), 0.f) * (other < one ? 2 : 1);
    }
  }
  return std::sqrt(square) + kLeastLength;
}

// One row's queries in 8 bits, for those heads that enter its bounds.
class RoundedQueries {
 public:
  // `queries` is [head][width], with a width that is a multiple of 16. `kept` lists every head
  // whose weight is not negative, and any others.
  void assign(const float* queries, int width, std::span<const float> weights,
              std::vector<int> kept) {
    // `reach` bounds the sum of the magnitudes of a score's terms, for a key of length 1.
    float reach = kLeastLength;
    int32_t importance[kMostBoundedHeads];
    for (size_t head = 0; head < weights.size(); ++head) {
      const float length = std::fabs(weights[head]) * longest_sum(queries + head * width, 1, width);
      reach += length;
      importance[head] = sort_key(length);
    }
    std::ranges::sort(kept, {}, [&](int head) { return importance[head]; });

    heads_ = int(kept.size());
    words_ = width / 4;
    is_winograd_ = uses_winograd();
    const Tiling tiling{heads_, is_winograd_ ? kWinogradTileHeads : kTileHeads};
    heights_.clear();
    for (int tile = 0; tile < tiling.tiles; ++tile) {
      heights_.push_back(tiling.height(tile));
    }
    levels_.resize(size_t(heads_) * words_);
    starts_.resize(heads_);
    gains_.resize(heads_);
    thread_local Scratch scratch;
    float* weighted = scratch.reserve<float>(2 * heads_ * width);
    float* errors = weighted + heads_ * width;
    // Winograd's products have fewer levels, so they take the heads that matter least.
    for (int at = 0, tile = 0, least = 0, most = heads_ - 1; at < heads_; ++at) {
      tile += at == tiling.first(tile + 1);
      const int first = tiling.first(tile);
      const int height = heights_[tile];
      const bool is_winograd = is_winograd_ && at - first < winograd_heads(height);
      const int head = kept[is_winograd ? least++ : most--];
      alignas(64) uint32_t words[kWidestBoundedKey / 4];
      const float size =
          round_query(words, errors + at * width, queries + head * width, is_winograd);
      for (int input = 0; input < width; ++input) {
        weighted[at * width + input] = queries[head * width + input] * weights[head];
        errors[at * width + input] *= weights[head];
      }
      gains_[at] = weights[head] * size;
      starts_[at] = start_of_sum(words, is_winograd);
      for (int word = 0; word < words_; ++word) {
        // Adding q_a to a key's level also takes the offset off that level.
        const uint32_t offset = is_winograd && word % 2 == 0 ? 0x80808080 : 0;
        levels_[first * words_ + word * height + at - first] = words[word] ^ offset;
      }
    }

    // Scores and bounds are both computed in floating point, where each step of a sum errs by at
    // most 2^-23 of the reach.
    constexpr float kSlack = 1.01f;  // for the rounding of the lengths themselves
    const float steps = float(width + 2 * weights.size() + 16);
    per_error_ = kSlack * longest_sum(weighted, heads_, width);
    per_length_ = kSlack * (longest_sum(errors, heads_, width) + reach * steps * 0x1p-22f);
    if (!(reach < 0x1p60f)) {  // A score could overflow.
      per_length_ = kInfinity;
    }
  }

  // Writes the grades of one strip's bounds. An input that is not finite gives the highest grade.
  // Meanwhile it prefetches from `ahead`, which it advances as far as `end`.
  template <class Dots>
  void bound_strip(Grade* bounds, const Words* strip, const Words*& ahead, const Words* end) const {
    Vec totals[kStripVecs] = {};
    for (int head = 0; int height : heights_) {
      if (kMayUseWinograd && is_winograd_) {
        add_tile<Dots, kWinogradTileHeads, kMayUseWinograd>(totals, strip, head, height, ahead);
      } else {
        add_tile<Dots, kTileHeads, false>(totals, strip, head, height, ahead);
      }
      head += height;
      ahead = std::min(end, ahead + words_ * 64 / sizeof(Words));
    }
    UNROLLED_FOR (int vec = 0; vec < kStripVecs; ++vec) {
      auto field = [&](int index) { return Vec(strip[(words_ + index) * kStripVecs + vec]); };
      const Vec margin = fma(field(RoundedKeys::kError), splat(per_error_),
                             field(RoundedKeys::kLength) * per_length_);
      const Vec bound = fma(totals[vec], field(RoundedKeys::kLevelSize), margin);
      const Ints keys = sort_keys(fma(bound, Vec{}, bound));  // Infinities become NaN.
      store_narrowed<Grade>(bounds + vec * kLanes, grade_of(keys));
    }
  }

 private:
  // A tile's sums fill three quarters of the registers, or fewer if it holds two words of each key.
  static constexpr int kTileHeads = 6;
  static constexpr int kWinogradTileHeads = 5;
  // Returns how many of a tile's heads, which are its first, take Winograd's products.
  static constexpr int winograd_heads(int height) { return (3 * height + 2) / 5; }

  // Writes a query's levels and q - q', and returns the size of a level.
  float round_query(uint32_t* words, float* errors, const float* query, bool is_winograd) const {
    const int width = 4 * words_;
    Vec largest = {};
    Vec squares = {};
    for (int at = 0; at < width; at += kLanes) {
      largest = max(largest, magnitude(load(query + at)));
      squares = fma(load(query + at), load(query + at), squares);
    }
    float halves[2] = {};
    for (int lane = 0; lane < kLanes && kHasShortSums; ++lane) {
      halves[lane / 2 % 2] += squares[lane];
    }
    // With short sums, a pair of products must not saturate.
    const float largest_level = is_winograd ? 127 - largest_key_level() : kHasShortSums ? 64 : 127;
    const Vec size = level_size(splat(max_of(largest)), splat(std::max(halves[0], halves[1])),
                                largest_level, width);
    constexpr float kRounder = 0x1.8p23f;
    const Vec inverse = 1 / size;
    for (int at = 0; at < width; at += kLanes) {
      const Vec shifted = fma(load(query + at), inverse, splat(kRounder));
      store_narrowed<uint8_t>(words + at / 4, Ints(shifted));
      store(errors + at, fma(kRounder - shifted, size, load(query + at)));
    }
    return size[0];
  }

  // Returns the value at which a head's sums start. It cancels what the query and the keys' offset
  // add to them.
  uint32_t start_of_sum(const uint32_t* words, bool is_winograd) const {
    const auto* levels = reinterpret_cast<const int8_t*>(words);
    int32_t sums[4] = {};
    for (int at = 0; at < 4 * words_; at += 8) {
      UNROLLED_FOR (int byte = 0; byte < 4; ++byte) {
        const int a = levels[at + byte];
        const int b = levels[at + 4 + byte];
        sums[byte] -= is_winograd ? (kKeyOffset + b) * a : kKeyOffset * (a + b);
      }
    }
    const uint32_t first = sums[0] + sums[1];
    const uint32_t second = sums[2] + sums[3];
    return kHasShortSums ? (first & 0xFFFF) | second << 16 : first + second;
  }

  // Adds the terms of the tile that begins at `head`. The recursion turns `height` into a template
  // argument.
  template <class Dots, int Height, bool IsWinograd>
  STOKER_INLINE void add_tile(Vec* totals, const Words* strip, int head, int height,
                              const Words* ahead) const {
    if constexpr (Height > 1) {
      if (height < Height) {
        return add_tile<Dots, Height - 1, IsWinograd>(totals, strip, head, height, ahead);
      }
    }
    multiply<Dots, Height, IsWinograd ? winograd_heads(Height) : 0>(
        totals, strip, head, reinterpret_cast<const char*>(ahead));
  }

  template <class Dots, int Height, int WinogradHeads>
  __attribute__((noinline)) void multiply(Vec* totals, const Words* keys, int head,
                                          const char* ahead) const {
    constexpr int kWords = WinogradHeads > 0 ? 2 : 1;  // in one turn of the loop
    const Words* key_terms = keys + (words_ + RoundedKeys::kWinograd) * kStripVecs;
    Ints sums[Height][kStripVecs];
    UNROLLED_FOR (int row = 0; row < Height; ++row) {
      UNROLLED_FOR (int vec = 0; vec < kStripVecs; ++vec) {
        sums[row][vec] =
            Ints(starts_[head + row] - (row < WinogradHeads ? key_terms[vec] : Words{}));
      }
    }
    const uint32_t* levels = &levels_[head * words_];
    const uint32_t* const end = levels + Height * words_;
    do {
      UNROLLED_FOR (int word = 0; word < kWords; ++word) {
        __builtin_prefetch(ahead + 64 * word);
      }
      UNROLLED_FOR (int row = 0; row < WinogradHeads; ++row) {
        const Bytes a = Bytes(Words{} + levels[row]);
        const Bytes b = Bytes(Words{} + levels[Height + row]);
        UNROLLED_FOR (int vec = 0; vec < kStripVecs; ++vec) {
          sums[row][vec] = Dots::add(sums[row][vec], Words(Bytes(keys[vec]) + b),
                                     Words(Bytes(keys[kStripVecs + vec]) + a));
        }
      }
      UNROLLED_FOR (int word = 0; word < kWords; ++word) {
        UNROLLED_FOR (int row = WinogradHeads; row < Height; ++row) {
          const Words query = Words{} + levels[word * Height + row];
          UNROLLED_FOR (int vec = 0; vec < kStripVecs; ++vec) {
            sums[row][vec] = Dots::add(sums[row][vec], keys[word * kStripVecs + vec], query);
          }
        }
      }
      ahead += 64 * kWords;
      keys += kStripVecs * kWords;
      levels += Height * kWords;
    } while (levels != end);
    UNROLLED_FOR (int vec = 0; vec < kStripVecs; ++vec) {
      Vec total = totals[vec];
      UNROLLED_FOR (int row = 0; row < Height; ++row) {
        const Vec product = to_floats(Dots::total(sums[row][vec]));
        total = fma(max(product, Vec{}), splat(gains_[head + row]), total);
      }
      totals[vec] = total;
    }
  }

  int heads_, words_;
  bool is_winograd_;
  std::vector<int> heights_;      // of the tiles
  std::vector<uint32_t> levels_;  // [tile][word][head in the tile]
  std::vector<uint32_t> starts_;  // per head
  std::vector<float> gains_;      // per head, its weight times the size of a level
  float per_error_, per_length_;  // the margin for a key whose error, or length, is 1
};

}  // namespace STOKER_MODULE
