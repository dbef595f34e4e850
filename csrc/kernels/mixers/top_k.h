// Finds the largest of many scores. Scores are compared as "sort keys", which are integers.
#pragma once

#include <span>
#include <vector>

#include "kernels/mixers/room.h"
#include "pool.h"

namespace STOKER_MODULE {

constexpr int32_t kLowestKey = INT32_MIN;
constexpr int32_t kHighestKey = INT32_MAX;

// Returns integers that sort as the floats do. Every NaN gets the highest, as in torch.
STOKER_INLINE Ints sort_keys(Vec scores) {
  const Ints bits = Ints(scores);
  return scores == scores ? bits ^ (bits >> 31 & kHighestKey) : kHighestKey;
}
inline int32_t sort_key(float score) { return sort_keys(splat(score))[0]; }
inline float score_of(int32_t key) { return std::bit_cast<float>(key ^ (key >> 31 & kHighestKey)); }

// Returns a bit for each lane whose key is from `low` to `high`.
STOKER_INLINE uint64_t lanes_within(Ints keys, int32_t low, int32_t high) {
  const Words offsets = Words(keys) - uint32_t(low);
  const Words limit = Words{} + (uint32_t(high) - uint32_t(low));
#if defined(__AVX512F__) && defined(__AVX2__)  // which an emulated build lacks
  return _mm512_cmple_epu32_mask(__m512i(offsets), __m512i(limit));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(offsets <= limit));
#else
  const Ints within = offsets <= limit;
  uint64_t bits = 0;
  UNROLLED_FOR (int lane = 0; lane < kLanes; ++lane) {
    bits |= within[lane] & 1 << lane;
  }
  return bits;
#endif
}

// Writes the indices of the keys from `low` to `high` in ascending order, and returns their number.
// `indices` needs room for as many as there are keys.
template <class Key>
__attribute__((noinline)) int list_within(int32_t* indices, std::span<const Key> keys, int32_t low,
                                          int32_t high) {
  constexpr int kRun = 64;
  const int size = low <= high ? int(keys.size()) : 0;
  int count = 0;
  int at = 0;
  for (; at + kRun <= size; at += kRun) {
    uint64_t bits = 0;
    UNROLLED_FOR (int first = 0; first < kRun; first += kLanes) {
      const Key* from = &keys[at + first];
      const Ints lanes = sizeof(Key) == 2 ? widened<uint16_t>(from) : load<Ints>(from);
      bits |= lanes_within(lanes, low, high) << first;
    }
    // Four indices are written whether or not there are so many, which makes the branch
    // predictable.
    int32_t* next = indices + count;
    count += std::popcount(bits);
    do {
      UNROLLED_FOR (int turn = 0; turn < 4; ++turn) {
        *next++ = at + std::countr_zero(bits | 1ull << 63);
        bits &= bits - 1;
      }
    } while (bits);
  }
  for (; at < size; ++at) {
    indices[count] = at;
    count += low <= keys[at] && keys[at] <= high;
  }
  return count;
}

inline int count_above(std::span<const int32_t> keys, int32_t limit) {
  Ints counts = {};
  size_t at = 0;
  for (; at + kLanes <= keys.size(); at += kLanes) {
    counts -= load<Ints>(&keys[at]) > limit;
  }
  int count = 0;
  for (; at < keys.size(); ++at) {
    count += keys[at] > limit;
  }
  UNROLLED_FOR (int lane = 0; lane < kLanes; ++lane) {
    count += counts[lane];
  }
  return count;
}

// Returns a cutoff that at least `count` keys reach and at most `count` exceed, or the lowest key
// if there are too few. It bisects the range of values, which takes no branch for each key.
__attribute__((noinline)) inline int32_t find_cutoff(std::span<const int32_t> keys, int count) {
  if (int(keys.size()) < count) {
    return kLowestKey;
  }
  int32_t least = kHighestKey;
  int32_t most = kLowestKey;
  for (int32_t key : keys) {
    least = std::min(least, key);
    most = std::max(most, key);
  }
  while (least < most) {
    const int32_t middle = int32_t((int64_t(least) + most) >> 1);
    const int above = count_above(keys, middle);
    if (above == count) {
      return middle + 1;
    }
    if (above > count) {
      least = middle + 1;
    } else {
      most = middle;
    }
  }
  return least;
}

// Returns a key that at least `count` keys reach, and usually few more. It deals the keys out to
// groups, and looks only at the largest of each.
inline int32_t find_floor(std::span<const int32_t> keys, int count) {
  const size_t groups = round_up(4 * count, 256);
  if (keys.size() < 2 * groups) {
    return find_cutoff(keys, count);
  }
  thread_local std::vector<int32_t> memory;
  memory.assign(keys.begin(), keys.begin() + groups);
  int32_t* __restrict largest = memory.data();
  for (size_t first = groups; first < keys.size(); first += groups) {
    for (size_t at = 0, end = std::min(groups, keys.size() - first); at < end; ++at) {
      largest[at] = std::max(largest[at], keys[first + at]);
    }
  }
  return find_cutoff(memory, count);
}

// Returns the indices of the `count` largest keys, in ascending order. A tie goes to the lower
// index. The result is valid until the thread's next call.
inline std::span<const int32_t> find_largest(std::span<const int32_t> keys, int count) {
  thread_local Scratch index_scratch, key_scratch;
  int32_t* indices = index_scratch.reserve<int32_t>(with_room(keys.size()));
  const size_t size = list_within(indices, keys, find_floor(keys, count), kHighestKey);
  const std::span listed(key_scratch.reserve<int32_t>(with_room(size)), size);
  std::transform(indices, indices + size, listed.begin(), [keys](int at) { return keys[at]; });
  const int32_t cutoff = find_cutoff(listed, count);
  int ties = count - count_above(listed, cutoff);
  size_t kept = 0;
  for (size_t at = 0; at < size; ++at) {
    indices[kept] = indices[at];
    kept += listed[at] > cutoff;
    if (listed[at] == cutoff && ties > 0) {
      --ties;
      ++kept;
    }
  }
  return {indices, kept};
}

}  // namespace STOKER_MODULE
