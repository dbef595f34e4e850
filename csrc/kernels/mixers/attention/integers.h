// A segment's arithmetic on a cache of 16-bit integers (see mixers/integer_cache.h).
//
// Each query is rounded to a unit of its own, and so are its weights in each segment. No unit
// depends on another query, and integer sums are exact, so the bits are the same in any batch.
#pragma once

#include "kernels/mixers/attention/scores.h"
#include "simd/dot.h"

#if STOKER_INTEGER_CACHE
namespace STOKER_MODULE {

// The format of such a cache's blocks, as far as the micro-kernel needs it (see simd/formats.h).
struct Int16Pairs {
  using Stored = uint16_t;
  using Operand = int16_t;
  static constexpr int kTurns = kSide / 2;
  static STOKER_INLINE Words operand(const int16_t* row, int turn) {
    return Words{} + load<uint32_t>(row + 2 * turn);
  }
  static STOKER_INLINE Words weights(const uint16_t* block, int turn, int vec) {
    return Bfloat16::pairs(block, turn, vec);
  }
  static STOKER_INLINE Ints madd(Words a, Words w, Ints sum) { return Dot<16>::add(sum, w, a); }
};

class IntegerSegments {
 public:
  using CacheFormat = Bfloat16;  // which has the same layout

  IntegerSegments(const Attention& args, int num_queries) : args_(args) {
    thread_local Scratch scratch;
    const size_t size = OperandRows<int16_t>::size(num_queries, args.cache.key_steps());
    queries_ = {scratch.reserve<int16_t>(size), num_queries};
  }

  // A query gets the length of the longest key, so their product is below 2^30.
  void put_query(int query, const float* from) {
    const int width = args_.cache.head_dim;
    const float unit = std::sqrt(sum_of_squares(from, width) + 1e-30f) * (1 / kIntegerLength);
    for (int at = 0; at < round_up(width, kSide); at += kLanes) {
      const Words rounded = nearest_int16(load_first(from + at, width - at), splat(1 / unit));
      store_narrowed<uint16_t>(queries_.at(query, at), Ints(rounded));
    }
    query_units_[query] = unit * args_.scale * kLog2E;
  }

  void start_segment(const SegmentPages& pages) {
    pages_ = pages.keys;
    for (int page = pages.first; page < pages.end; ++page) {
      read_units(key_units_ + page * kPageTokens, value_units_ + page * kPageTokens,
                 static_cast<const uint16_t*>(pages.keys[page]));
    }
  }

  // Writes the partial of each of the tile's queries.
  void attend(float* partials, const QueryTile& tile, Prefetcher& prefetcher) {
    const int key_steps = args_.cache.key_steps();
    const int size = args_.partial_size();
    const int tokens = tile.tokens();
    const void* const* pages = pages_ + tile.first_page;
    multiply({scores_.rows[0], kSegmentTokens, queries_.from(tile.first_query), pages, 0, key_steps,
              tile.pages},
             tile.height, prefetcher);
    const float* key_units = key_units_ + tile.first_page * kPageTokens;
    for (int at = 0; at < tile.height; ++at) {
      const float query_unit = query_units_[tile.first_query + at];
      for (int page = 0; page < tokens; page += kPageTokens) {
        UNROLLED_FOR (int lane = 0; lane < kPageTokens; lane += kLanes) {
          float* scores = scores_.rows[at] + page + lane;
          store(scores, to_floats(load<Ints>(scores)) * load(key_units + page + lane) * query_unit);
        }
      }
    }
    scores_.prepare(tile, args_.soft_cap);

    float weight_units[kTileQueries];
    for (int at = 0; at < tile.height; ++at) {
      float* stats = partials + (at + 1) * size - kSide;
      stats[0] = 0;
      stats[1] = weigh(at, tile, weight_units[at]);
      if (!is_in_range(stats[1])) [[unlikely]] {
        stats[0] = scores_.subtract_top(at, tile);
        stats[1] = weigh(at, tile, weight_units[at]);
      }
    }
    const OperandRows<int16_t> weights{weights_, kTileQueries};
    for (int at = 0; at < tile.height; ++at) {
      const Vec scale = splat(1 / weight_units[at]);
      for (int page = 0; page < tokens; page += kPageTokens) {
        UNROLLED_FOR (int lane = 0; lane < kPageTokens; lane += kLanes) {
          store_narrowed<uint16_t>(weights.at(at, page) + lane,
                                   Ints(nearest_int16(load(scaled_[at] + page + lane), scale)));
        }
      }
    }
    multiply({partials, size, weights, pages, key_steps, tile.pages, args_.cache.value_steps()},
             tile.height, prefetcher);
    for (int at = 0; at < tile.height; ++at) {
      for (float* sums = partials + at * size; sums < partials + (at + 1) * size - kSide;
           sums += kLanes) {
        store(sums, to_floats(load<Ints>(sums)) * weight_units[at]);
      }
    }
  }

 private:
  // Each weight must fit in 16 bits, and their sum times the largest value in 32.
  static constexpr float kLargestWeight = 32700;
  static constexpr float kLargestSum = kLargestWeight * (1 << (16 - kIntegerValueBits));

  static void multiply(const PagedProduct<Int16Pairs>& product, int height,
                       Prefetcher& prefetcher) {
    multiply_paged(product, height, prefetcher);
  }

  // Finds one query's softmax weights, times the values' units, and the `unit` to round those to.
  // Returns the sum of the weights.
  STOKER_INLINE float weigh(int at, const QueryTile& tile, float& unit) {
    const float* units = value_units_ + tile.first_page * kPageTokens;
    Vec sums = {}, scaled_sums = {}, largest = {};
    for (int token = 0, tokens = tile.tokens(); token < tokens; token += kLanes) {
      const Vec weights = rough_exp2(load(scores_.rows[at] + token));
      const Vec scaled = weights * load(units + token);
      store(scaled_[at] + token, scaled);
      sums += weights;
      scaled_sums += scaled;
      largest = max(largest, scaled);
    }
    unit =
        std::max(sum_of(scaled_sums) * (1 / kLargestSum), max_of(largest) * (1 / kLargestWeight));
    return sum_of(sums);
  }

  const Attention& args_;
  OperandRows<int16_t> queries_;
  const void* const* pages_ = nullptr;
  float query_units_[kBlockQueries];
  alignas(64) float key_units_[kSegmentTokens], value_units_[kSegmentTokens];
  TileScores scores_;
  alignas(64) float scaled_[kTileQueries][kSegmentTokens];
  alignas(64) int16_t weights_[kTileQueries * kSegmentTokens];
};

}  // namespace STOKER_MODULE
#endif
