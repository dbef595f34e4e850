// A segment's arithmetic in floating point: fp32, or bf16 where the processor has its dot product.
#pragma once

#include "kernels/mixers/attention/scores.h"

namespace STOKER_MODULE {

template <class Format>
class FloatSegments {
 public:
  using CacheFormat = Format;

  FloatSegments(const Attention& args, int num_queries) : args_(args) {
    thread_local Scratch scratch;
    const size_t size = OperandRows<Operand>::size(num_queries, args.cache.key_steps());
    queries_ = {scratch.reserve<Operand>(size), num_queries};
  }

  void put_query(int query, const float* from) {
    const int width = args_.cache.head_dim;
    const float scale = args_.scale * kLog2E * Format::kGain;
    for (int at = 0; at < round_up(width, kSide); at += kLanes) {
      Format::store_operand(queries_.at(query, at), load_first(from + at, width - at) * scale);
    }
  }

  void start_segment(const SegmentPages& pages) { pages_ = pages.keys; }

  // Writes the partial of each of the tile's queries.
  void attend(float* partials, const QueryTile& tile, Prefetcher& prefetcher) {
    const int key_steps = args_.cache.key_steps();
    const int size = args_.partial_size();
    const void* const* pages = pages_ + tile.first_page;
    const PagedProduct<Format> keys{
        scores_.rows[0], kSegmentTokens, queries_.from(tile.first_query), pages, 0,
        key_steps,       tile.pages};
    Vec sums[kTileQueries];
    if (kFusedPages && tile.height == kTileQueries && tile.pages == kSegmentPages &&
        !tile.is_masked && !args_.soft_cap) {
      multiply_and_weigh(sums, keys, prefetcher);
    } else {
      multiply(keys, tile.height, prefetcher);
      scores_.prepare(tile, args_.soft_cap);
      for (int at = 0; at < tile.height; ++at) {
        sums[at] = weigh(at, tile);
      }
    }
    for (int at = 0; at < tile.height; ++at) {
      float* stats = partials + (at + 1) * size - kSide;
      stats[0] = 0;
      stats[1] = sum_of(sums[at]);
      if (!is_in_range(stats[1])) [[unlikely]] {
        stats[0] = scores_.subtract_top(at, tile);
        stats[1] = sum_of(weigh(at, tile));
      }
    }
    multiply({partials, size, weights(), pages, key_steps, tile.pages, args_.cache.value_steps()},
             tile.height, prefetcher);
  }

 private:
  using Operand = typename Format::Operand;
  static constexpr bool kRounds = !std::is_same_v<Operand, float>;
  static constexpr int kFusedPages = kRounds && kLanes == kSide ? panels_for(kTileQueries) : 0;

  OperandRows<Operand> weights() { return {weights_, kTileQueries}; }

  static void multiply(const PagedProduct<Format>& product, int height, Prefetcher& prefetcher) {
    multiply_paged(product, height, prefetcher);
  }

  // Turns one query's scores into unnormalised weights, and returns each lane's sum of those.
  STOKER_INLINE Vec weigh(int at, const QueryTile& tile) {
    Vec sums = {};
    Operand* to = weights().at(at, 0);
    const float* scores = scores_.rows[at];
    for (const float* end = scores + tile.padded_tokens(); scores < end; scores += kOperandRun) {
      Vec run[kOperandRun / kLanes];
      UNROLLED_FOR (int vec = 0; vec < kOperandRun / kLanes; ++vec) {
        run[vec] = load(scores + vec * kLanes);
      }
      put_weights(to, run, sums);
      to += kTileQueries * kOperandRun;
    }
    return sums;
  }

  // Does what `multiply` and then `weigh` do, for a whole tile that has no mask. The exponentials
  // are taken from the registers, and overlap with the next pages' products.
  __attribute__((noinline)) void multiply_and_weigh(Vec* sums, const PagedProduct<Format>& keys,
                                                    Prefetcher& prefetcher) {
    if constexpr (kFusedPages > 0) {
      std::fill_n(sums, kTileQueries, Vec{});
      Operand* to = weights_;
      for (int first = 0; first < kSegmentPages; first += kFusedPages) {
        Vec scores[kTileQueries][kFusedPages];
        sum_panels(scores, keys, false, first, prefetcher);
        store_rows(keys, first, scores);
        UNROLLED_FOR (int at = 0; at < kTileQueries; ++at) {
          Vec sum = sums[at];
          UNROLLED_FOR (int page = 0; page < kFusedPages; page += 2) {
            put_weights(to + (page / 2 * kTileQueries + at) * kOperandRun, scores[at] + page, sum);
          }
          sums[at] = sum;
        }
        to += kFusedPages * kTileQueries * kSide;
      }
    }
  }

  // Writes the weights of two pages, and adds them to `sums` as they are after rounding. A window
  // that skips one page more swaps the halves of `sums`, which `sum_of` adds first.
  static STOKER_INLINE void put_weights(Operand* to, const Vec* scores, Vec& sums) {
    if constexpr (kRounds) {
      Words ones = Words{} + 0x3F803F80;
#if defined(__aarch64__)
      asm("" : "+w"(ones));  // GCC 12 would load a constant of bfloat16 as if it were float16.
#endif
#if defined(__AVX512BF16__) && defined(__AVX2__)  // which an emulated build lacks
      const Words pairs = Words(_mm512_cvtne2ps_pbh(rough_exp2(scores[1]), rough_exp2(scores[0])));
      store(to, pairs);
      sums = Format::madd(ones, pairs, sums);
#else
      UNROLLED_FOR (int vec = 0; vec < kOperandRun / kLanes; ++vec) {
        Format::store_operand(to + vec * kLanes, rough_exp2(scores[vec]));
      }
      UNROLLED_FOR (int at = 0; at < kOperandRun; at += 2 * kLanes) {
        sums = Format::madd(ones, load<Words>(to + at), sums);
      }
#endif
    } else {
      UNROLLED_FOR (int vec = 0; vec < kOperandRun / kLanes; ++vec) {
        const Vec weights = exp2(min(splat(126), scores[vec]));
        store(to + vec * kLanes, weights);
        sums += weights;
      }
    }
  }

  const Attention& args_;
  OperandRows<Operand> queries_;
  const void* const* pages_ = nullptr;
  TileScores scores_;
  alignas(64) Operand weights_[kTileQueries * kSegmentTokens];
};

}  // namespace STOKER_MODULE
