// Gathers the tokens that an indexer has selected from a KV cache, for indexed attention.
#pragma once

#include "kernels/mixers/kv_cache.h"

namespace STOKER_MODULE {

// Copies the keys and values of `Count` neighbouring tokens from one head's page to another's.
// `Count` divides both `token` and `to_token`.
template <class Format, int Count>
STOKER_INLINE void copy_tokens(typename Format::Stored* __restrict to, int to_token,
                               const typename Format::Stored* __restrict from, int token,
                               const KvCache& cache) {
  // A block keeps this many inputs of one output side by side. A key's tokens are outputs.
  constexpr int kRun = Format::index(0, 1);
  const size_t keys_size = cache.keys_size();
  const size_t head_size = cache.head_size();
  for (size_t line = 0; line < keys_size; line += kRun * kSide) {
    std::memcpy(to + line + to_token * kRun, from + line + token * kRun, Count * kRun * sizeof *to);
  }
  // A value's tokens are inputs.
  for (size_t block = keys_size; block < head_size; block += kBlockSize) {
    if constexpr (Count % kRun == 0) {
      std::memcpy(to + block + to_token * kSide, from + block + token * kSide,
                  Count * kSide * sizeof *to);
    } else {
      for (int dim = 0; dim < kSide; ++dim) {
        to[block + Format::index(to_token, dim)] = from[block + Format::index(token, dim)];
      }
    }
  }
}

// Returns one head's page of the first 16 of `count` ascending positions, padded with zeros.
// That is the cache's own page if all of its tokens are selected, and otherwise `spare`.
template <class Format>
const typename Format::Stored* gather_tokens(typename Format::Stored* spare, const KvCache& cache,
                                             const int32_t* table, int head,
                                             const int32_t* positions, int count) {
  constexpr int kPool = 4;  // tokens that are copied together, as indexers usually select them
  auto page_of = [&](int at) {
    return cache.keys<Format>(table[positions[at] / kPageTokens], head);
  };
  auto starts_run = [&](int at, int length) {
    return at % length == 0 && positions[at] % length == 0 && at + length <= count &&
           positions[at + length - 1] == positions[at] + length - 1;
  };
  if (starts_run(0, kPageTokens)) {
    return page_of(0);
  }
  if (count < kPageTokens) {
    std::fill_n(spare, cache.head_size(), 0);
  }
  for (int at = 0; at < std::min(count, kPageTokens);) {
    const int token = positions[at] % kPageTokens;
    if (starts_run(at, kPool)) {
      copy_tokens<Format, kPool>(spare, at, page_of(at), token, cache);
      at += kPool;
    } else {
      copy_tokens<Format, 1>(spare, at, page_of(at), token, cache);
      ++at;
    }
  }
  return spare;
}

}  // namespace STOKER_MODULE
