// The layout of one layer's paged KV cache, and the kernel that writes to it.
#pragma once

#include "kernels/layouts/pack.h"
#include "kernels/mixers/batch.h"
#include "kernels/mixers/integer_cache.h"

namespace STOKER_MODULE {

// The layout is [page][head][keys, values][step][block], where a step is 16 of the head's
// dimensions and a block is as in simd/formats.h. Both parts of a page are ready to be multiplied:
// tokens are the outputs of a key block, and the inputs of a value block.
struct KvCache {
  void* data;
  Dtype dtype;
  int heads, head_dim;
  int value_dim = head_dim;
  bool is_integer = false;  // whether the integers of integer_cache.h stand in for bf16

  int key_steps() const { return ceil_div(head_dim, kSide); }
  int value_steps() const { return ceil_div(value_dim, kSide); }
  int steps() const { return key_steps() + value_steps(); }
  // These are the elements that a page holds of one head: of its keys, and with its values.
  size_t keys_size() const { return size_t(key_steps()) * kBlockSize; }
  size_t head_size() const { return size_t(steps()) * kBlockSize; }
  size_t page_bytes() const { return size_t(heads) * steps() * block_bytes(dtype); }

  template <class Format>
  typename Format::Stored* keys(int64_t page, int head) const {
    return static_cast<typename Format::Stored*>(data) + (page * heads + head) * head_size();
  }
};

// Converts up to 16 values. The usual full line has a loop of its own, which is vectorised.
template <class Format>
STOKER_INLINE void encode_line(typename Format::Stored (&line)[kSide], const float* from,
                               int count) {
  if (count == kSide) [[likely]] {
#pragma GCC unroll 1
    for (int dim = 0; dim < kSide; ++dim) {
      line[dim] = Format::encode(from[dim]);
    }
  } else {
#pragma GCC unroll 1
    for (int dim = 0; dim < kSide; ++dim) {
      line[dim] = dim < count ? Format::encode(from[dim]) : 0;
    }
  }
}

// A token's key has a word in every line of its page's keys, and in a decode none of those is in
// the processor's caches. Stores would wait for them almost one by one.
template <class Format>
STOKER_INLINE void prefetch_token(const KvCache& cache, int slot, int head) {
  const auto* keys = cache.keys<Format>(slot / kPageTokens, head);
  for (size_t at = 0; at < cache.keys_size(); at += 64 / sizeof *keys) {
    __builtin_prefetch(keys + at, 1);
  }
  for (size_t at = cache.keys_size(); at < cache.head_size(); at += kBlockSize) {
    __builtin_prefetch(keys + at + Format::index(slot % kPageTokens, 0), 1);
  }
}

template <class Format>
void write_token(const KvCache& cache, int slot, int head, const float* key, const float* value) {
  auto* keys = cache.keys<Format>(slot / kPageTokens, head);
  auto* values = keys + cache.keys_size();
  int token = slot % kPageTokens;
  // A recycled page may hold NaN, and a zero weight does not cancel one. Pages fill in order, so
  // the first token clears its page, which spares attention from masking every load.
  if (token == 0) {
    std::fill_n(keys, cache.head_size(), 0);
  }
  if constexpr (STOKER_INTEGER_CACHE && std::is_same_v<Format, Bfloat16>) {
    if (cache.is_integer) {
      return write_integer_token(keys, values, token, key, cache.head_dim, value, cache.value_dim);
    }
  }
  typename Format::Stored line[kSide];
  for (int at = 0; at < cache.head_dim; at += kSide, keys += kBlockSize) {
    const int count = std::min(kSide, cache.head_dim - at);
    encode_line<Format>(line, key + at, count);
    pack_line<Format, Format>(keys, token, line, count);
  }
  for (int at = 0; at < cache.value_dim; at += kSide, values += kBlockSize) {
    const int count = std::min(kSide, cache.value_dim - at);
    encode_line<Format>(line, value + at, count);
    auto* to = values + Format::index(token, 0);
    for (int dim = 0; dim < count; ++dim) {
      to[Format::index(0, dim)] = line[dim];
    }
  }
}

// Stores each row at its slot, which is its page times 16 plus its place in the page. A row with a
// negative slot is skipped.
inline void write_cache(Pool& pool, int rows, const KvCache& cache, Rows<const float> keys,
                        Rows<const float> values, const int32_t* slots) {
  // Tasks are cut where the page changes, so that no two threads write to one page.
  auto first_row_of = [&](int task) {
    int row = std::min(rows, task * kPageTokens / 2);
    auto page = [slots](int at) { return slots[at] & -kPageTokens; };
    while (row > 0 && row < rows && page(row) == page(row - 1)) {
      ++row;
    }
    return row;
  };
  with_cache_format(cache.dtype, [&]<class Format>(Format) {
    pool.for_ranges(ceil_div(rows, kPageTokens / 2), [&](int begin, int end) {
      for (int row = first_row_of(begin), last = first_row_of(end); row < last; ++row) {
        const bool is_new_page = row == 0 || slots[row] != slots[row - 1] + 1;
        for (int head = 0; head < cache.heads && slots[row] >= 0 && is_new_page; ++head) {
          prefetch_token<Format>(cache, slots[row], head);
        }
        for (int head = 0; head < cache.heads && slots[row] >= 0; ++head) {
          write_token<Format>(cache, slots[row], head, keys[row] + head * cache.head_dim,
                              values[row] + head * cache.value_dim);
        }
      }
    });
  });
}

}  // namespace STOKER_MODULE
