// A segment's arithmetic in 16-bit integers, for a bf16 cache on a processor that has no bf16 dot
// product. Products of such integers have twice the peak rate of fp32.
//
// Each query, key and value has a scale of its own, and so have a query's weights in a segment. The
// scales are as fine as they can be without a sum overflowing 32 bits, which leaves an error
// several times smaller than that of rounding the cache to bf16. No scale depends on a neighbouring
// token, and integer sums are exact, so the bits are the same in any batch.
#pragma once

#include "kernels/mixers/attention/scores.h"
#include "simd/dot.h"
#include "simd/transpose.h"

// AVX-512 without VNNI would need both of its ports for a multiply and an add, and gain nothing.
#if defined(__AVX512F__) ? defined(__AVX512VNNI__) && !defined(__AVX512BF16__) : defined(__AVX2__)
#define STOKER_INTEGER_ATTENTION

namespace STOKER_MODULE {

// Blocks of int16 in the layout of bf16. The micro-kernel's sums are then the bits of int32.
struct Int16Pairs {
  using Stored = uint16_t;
  using Operand = uint16_t;
  static constexpr int kTurns = kSide / 2;
  static STOKER_INLINE Words operand(const uint16_t* row, int turn) {
    return Words{} + load<uint32_t>(row + 2 * turn);
  }
  static STOKER_INLINE Words weights(const uint16_t* block, int turn, int vec) {
    return Bfloat16::pairs(block, turn, vec);
  }
  static STOKER_INLINE Vec madd(Words a, Words w, Vec sum) {
    return Vec(Dot<16>::add(Ints(sum), w, a));
  }
};

class IntegerSegments {
 public:
  using CacheFormat = Bfloat16;
  static constexpr int kOwnPasses = 1;  // over a segment's pages, beside those of the tiles

  IntegerSegments(const Attention& args, int num_queries) : args_(args) {
    thread_local Scratch scratch;
    const size_t pages_size = kSegmentPages * args.cache.head_size();
    rounded_ = scratch.reserve<uint16_t>(
        pages_size + OperandRows<uint16_t>::size(num_queries, args.cache.key_steps()));
    queries_ = {rounded_ + pages_size, num_queries};
  }

  void put_query(int query, const float* from) {
    const int width = args_.cache.head_dim;
    Vec squares = {};
    for (int at = 0; at < width; at += kLanes) {
      const Vec value = load_first(from + at, width - at);
      squares = fma(value, value, squares);
    }
    const float unit = unit_for(sum_of(squares));
    for (int at = 0; at < round_up(width, kSide); at += kLanes) {
      store_narrowed<uint16_t>(queries_.at(query, at),
                               Ints(nearest(load_first(from + at, width - at), splat(1 / unit))));
    }
    query_units_[query] = unit * args_.scale * kLog2E;
  }

  // Rounds the segment's pages, once for all the tiles.
  void start_segment(const SegmentPages& pages, Prefetcher& prefetcher) {
    const KvCache& cache = args_.cache;
    for (int page = pages.first; page < pages.end; ++page) {
      const auto* from = static_cast<const uint16_t*>(pages.keys[page]);
      uint16_t* to = rounded_ + page * cache.head_size();
      pages_[page] = to;
      round_keys(to, key_units_ + page * kPageTokens, from, prefetcher);
      round_values(to + cache.keys_size(), value_units_ + page * kPageTokens,
                   from + cache.keys_size(), prefetcher);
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
      for (int token = 0; token < tokens; token += kLanes) {
        float* scores = scores_.rows[at] + token;
        store(scores, to_floats(load<Ints>(scores)) * load(key_units + token) * query_unit);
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
    const OperandRows<uint16_t> weights{weights_, kTileQueries};
    for (int at = 0; at < tile.height; ++at) {
      const Vec scale = splat(1 / weight_units[at]);
      for (int page = 0; page < tokens; page += kPageTokens) {
        UNROLLED_FOR (int lane = 0; lane < kPageTokens; lane += kLanes) {
          store_narrowed<uint16_t>(weights.at(at, page) + lane,
                                   Ints(nearest(load(scaled_[at] + page + lane), scale)));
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
  using Shorts = VectorOf<uint16_t, 2 * kLanes>::Type;
  static constexpr int kPairs = kSide / 2;  // lines of a block
  static constexpr int kBlockBytes = kBlockSize * sizeof(uint16_t);
  // This is the length of a rounded query or key, so their product is below 2^30. It also bounds
  // each weight, and an eighth of their sum.
  static constexpr float kLargest = 32700;
  static constexpr int kValueBits = 13;  // beside the sign; with the weights' 18 they make 31

  static void multiply(const PagedProduct<Int16Pairs>& product, int height,
                       Prefetcher& prefetcher) {
    multiply_paged(product, height, prefetcher);
  }

  // Returns what an integer 1 stands for, in a vector with this sum of squares. NaN stays NaN.
  static STOKER_INLINE float unit_for(float squares) {
    return std::sqrt(squares + 1e-30f) * (1 / kLargest);
  }

  // Returns words whose low halves are the integers nearest to the products.
  static STOKER_INLINE Words nearest(Vec values, Vec scales) {
    return Words(fma(values, scales, splat(0x1.8p23f)));
  }

  static STOKER_INLINE Words nearest_pairs(Words pairs, Vec low_scales, Vec high_scales) {
    const Words low = nearest(Bfloat16::widen(pairs, 0), low_scales);
    const Words high = nearest(Bfloat16::widen(pairs, 1), high_scales) << 16;
#if defined(__AVX512F__)
    return (low & 0xFFFF) | high;
#else
    return Words(_mm256_blend_epi16(__m256i(low), __m256i(high), 0xAA));
#endif
  }

  // In a page's keys, each lane is a token.
  void round_keys(uint16_t* to, float* units, const uint16_t* from, Prefetcher& prefetcher) const {
    const size_t size = args_.cache.keys_size();
    Vec squares[kSideVecs][4] = {};
    for (size_t block = 0; block < size; block += kBlockSize) {
      prefetcher.advance(kOwnPasses * kBlockBytes / 2);
      UNROLLED_FOR (int pair = 0; pair < kPairs; ++pair) {
        UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
          // Left in place, the low half only makes the high one a little larger, which is safe.
          const Words pairs = Bfloat16::pairs(from + block, pair, vec);
          const Vec low = Bfloat16::widen(pairs, 0), high = Vec(pairs);
          Vec* sums = squares[vec] + pair % 2 * 2;
          sums[0] = fma(low, low, sums[0]);
          sums[1] = fma(high, high, sums[1]);
        }
      }
    }
    Vec scales[kSideVecs];
    UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
      const Vec* sums = squares[vec];
      store(units + vec * kLanes, (sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
#pragma GCC unroll 1  // so that it is vectorised
    for (int token = 0; token < kPageTokens; ++token) {
      units[token] = unit_for(units[token]);
    }
    UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
      scales[vec] = 1 / load(units + vec * kLanes);
    }
    for (size_t block = 0; block < size; block += kBlockSize) {
      prefetcher.advance(kOwnPasses * kBlockBytes / 2);
      UNROLLED_FOR (int at = 0; at < kPairs * kSideVecs; ++at) {
        const size_t place = block + at * 2 * kLanes;
        const Vec scale = scales[at % kSideVecs];
        store(to + place, nearest_pairs(load<Words>(from + place), scale, scale));
      }
    }
  }

  // In a page's values, each half of a line's words is a token. Its unit is a power of two, so all
  // but its smallest elements stay exact.
  void round_values(uint16_t* to, float* units, const uint16_t* from,
                    Prefetcher& prefetcher) const {
    const size_t size = size_t(args_.cache.value_steps()) * kBlockSize;
    auto larger = [](Vec a, Vec b) STOKER_INLINE_LAMBDA {
      const Shorts left = Shorts(a), right = Shorts(b);
      return Vec(left > right ? left : right);
    };
    Vec sizes[kLanes] = {};
    for (size_t block = 0; block < size; block += kBlockSize) {
      prefetcher.advance(kOwnPasses * kBlockBytes / 2);
      UNROLLED_FOR (int pair = 0; pair < kPairs; ++pair) {
        UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
          const Words exponents = Bfloat16::pairs(from + block, pair, vec) & 0x7F807F80;
          sizes[pair] = larger(sizes[pair], Vec(exponents));
        }
      }
    }
    uint16_t largest[2 * kLanes];
    store(largest, reduce_each(sizes, larger));
    float scales[kPageTokens];
    UNROLLED_FOR (int token = 0; token < kPageTokens; token += kLanes) {
      const Vec power = Vec(widened<uint16_t>(largest + token) << 16);
      // An infinite power, from a NaN too, makes every weight NaN.
      const Vec unit = max(splat(0x1p-30f), power) * (2.f / (1 << kValueBits));
      store(units + token, unit);
      store(scales + token, Words(splat(1)) * 2 - Words(unit));  // the reciprocal
    }
    for (size_t block = 0; block < size; block += kBlockSize) {
      prefetcher.advance(kOwnPasses * kBlockBytes / 2);
      UNROLLED_FOR (int at = 0; at < kPairs * kSideVecs; ++at) {
        const size_t place = block + at * 2 * kLanes;
        const float* pair = scales + at / kSideVecs * 2;
        store(to + place, nearest_pairs(load<Words>(from + place), splat(pair[0]), splat(pair[1])));
      }
    }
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
    unit = std::max(sum_of(scaled_sums) / 8, max_of(largest)) * (1 / kLargest);
    return sum_of(sums);
  }

  const Attention& args_;
  uint16_t* rounded_;  // the segment's pages
  OperandRows<uint16_t> queries_;
  const void* pages_[kSegmentPages];
  float query_units_[kBlockQueries];
  alignas(64) float key_units_[kSegmentTokens], value_units_[kSegmentTokens];
  TileScores scores_;
  alignas(64) float scaled_[kTileQueries][kSegmentTokens];
  alignas(64) uint16_t weights_[kTileQueries * kSegmentTokens];
};

}  // namespace STOKER_MODULE
#endif
