// Scores one row's pools straight from the cache, with the bits of index_scores.h.
//
// With AVX-512's bf16 products, gathering a key into a block takes half as long as multiplying it
// by 32 heads, and a single row cannot share that cost. So here the heads are the outputs, one in
// each lane, and a key's inputs are broadcast from where they lie.
#pragma once

#include "kernels/mixers/gathered_rows.h"
#include "kernels/mixers/top_k.h"

namespace STOKER_MODULE {

template <class Format>
constexpr bool kScoresInPlace = kLanes == kSide && sizeof(typename Format::Operand) == 2;
constexpr int kInPlaceHeads = 2 * kLanes;  // in one tile
constexpr int kInPlaceKeys = kLanes / 2;
constexpr int kInPlaceInputs = 32;  // in a cache line

// Sets products[vec * kLanes + key] to those of a tile's keys and heads. Meanwhile it prefetches
// the keys at `ahead`.
template <class Format>
__attribute__((noinline)) void multiply_in_place(Words* products, const Words* queries,
                                                 const uint8_t* const* keys,
                                                 const uint8_t* const* ahead, int width) {
  Vec sums[kInPlaceKeys][2];
  UNROLLED_FOR (int key = 0; key < kInPlaceKeys; ++key) {
    sums[key][0] = sums[key][1] = Vec{};
  }
  size_t run = 0;
  do {
    __builtin_prefetch(ahead[run % kInPlaceKeys] + run / kInPlaceKeys * 64);
    UNROLLED_FOR (int turn = 0; turn < 2; ++turn, queries += 2) {
      UNROLLED_FOR (int key = 0; key < kInPlaceKeys; ++key) {
        const auto inputs =
            Format::operand(reinterpret_cast<const uint16_t*>(keys[key]) + 4 * run, turn);
        UNROLLED_FOR (int vec = 0; vec < 2; ++vec) {
#if defined(__AVX512BF16__) && defined(__AVX2__)  // which an emulated build lacks
          // Compilers copy the sums from register to register.
          asm volatile("vdpbf16ps %1, %2, %0"
                       : "+v"(sums[key][vec])
                       : "v"(inputs), "v"(queries[vec]));
#else
          sums[key][vec] = Format::madd(inputs, queries[vec], sums[key][vec]);
#endif
        }
      }
    }
  } while (++run < size_t(width) / 4);
  UNROLLED_FOR (int key = 0; key < kInPlaceKeys; ++key) {
    products[key] = Words(sums[key][0]);
    products[kLanes + key] = Words(sums[key][1]);
  }
}

// Writes the sort keys of the scores, and up to 15 more. `queries` is [tile][pair of inputs][head].
template <class Format>
void score_in_place(int32_t* scores, const Words* queries, std::span<const float> weights,
                    const RowList& list) {
  constexpr int kGroupsAhead = 3;  // the distance of prefetches, in groups of 16 keys
  constexpr int kRing = (kGroupsAhead + 1) * kLanes;
  const RowCache cache = *list.cache;
  const RowList keys{&cache, list.pages, list.indices, list.first, list.count};
  const int width = cache.padded();
  const uint8_t* ring[kRing];
  auto locate = [&](int first) {
    for (int at = first; at < first + kLanes; ++at) {
      ring[unsigned(at) % kRing] = keys[std::min(at, keys.count - 1)];
    }
  };
  RowPrefetcher{keys}.fetch(kGroupsAhead * kLanes);
  for (int group = 0; group < kGroupsAhead && keys.count > 0; ++group) {
    locate(group * kLanes);
  }
  for (int at = 0; at < keys.count; at += kLanes) {
    locate(at + kGroupsAhead * kLanes);
    Vec total = {};
    for (size_t head = 0; head < weights.size(); head += kInPlaceHeads) {
      Words products[2 * kLanes];
      for (int key = 0; key < kLanes; key += kInPlaceKeys) {
        multiply_in_place<Format>(products + key, queries + head / kInPlaceHeads * width,
                                  ring + at % kRing + key,
                                  ring + (at + kGroupsAhead * kLanes) % kRing + key, width);
      }
      for (int vec = 0; vec < 2; ++vec) {
        Words by_head[kLanes];
        UNROLLED_FOR (int key = 0; key < kLanes; ++key) {
          by_head[key] = products[vec * kLanes + key];
        }
        transpose(by_head);
        UNROLLED_FOR (int lane = 0; lane < kLanes; ++lane) {
          const Vec weight = splat(weights[head + vec * kLanes + lane]);
          total = fma(max(Vec{}, Vec(by_head[lane])), weight, total);
        }
      }
    }
    store(scores + at, sort_keys(total));
  }
}

}  // namespace STOKER_MODULE
