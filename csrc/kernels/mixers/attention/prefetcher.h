// Prefetches the KV cache at an even pace while a segment is multiplied.
#pragma once

#include "kernels/layouts/matrix.h"
#include "kernels/mixers/attention/pages.h"

namespace STOKER_MODULE {

// It fetches the next segment, four pages side by side. On Zen 5, one stream of pages, or a shorter
// distance, was slower: one head's part of a page is too short a run to count as a stream.
class Prefetcher {
 public:
  // It is done when the products have read as many bytes `passes` times. If `bypasses_l3`, the
  // prefetches are non-temporal (see `prefers_one_stream`).
  Prefetcher(const KvCache& cache, const SegmentPages& pages, int passes, bool bypasses_l3)
      : next_(pages.keys + pages.first),
        end_(pages.keys + pages.end),
        head_bytes_(cache.steps() * block_bytes(cache.dtype)),
        offset_(head_bytes_),
        price_(passes * kLines * kLineBytes),
        bypasses_l3_(bypasses_l3) {}

  // Tells it that the products are about to read so many bytes.
  STOKER_INLINE void advance(int bytes) {
    int64_t credit = credit_ + bytes;
    for (; credit >= price_; credit -= price_) {
      if (offset_ == head_bytes_ && !turn_pages()) {
        break;
      }
      if (bypasses_l3_) {
        UNROLLED_FOR (const char* stream : streams_) {
          __builtin_prefetch(stream + offset_, 0, 0);
        }
      } else {
        UNROLLED_FOR (const char* stream : streams_) {
          __builtin_prefetch(stream + offset_, 0, 2);
        }
      }
      offset_ += stride_;
    }
    credit_ = credit;
  }

  // Prefetches all that is left, which a short segment has not had the time for.
  void finish() {
    price_ = 0;
    advance(0);
  }

 private:
  static constexpr int kLines = kMemoryStreams;  // that are fetched together
  static constexpr int kLineBytes = 64;

  // Moves on to four pages, or to one of the last few, whose lines are then taken four at a time.
  STOKER_INLINE bool turn_pages() {
    if (next_ >= end_) {
      price_ = INT64_MAX;
      return false;
    }
    const bool is_one = end_ - next_ < kLines;
    UNROLLED_FOR (int line = 0; line < kLines; ++line) {
      streams_[line] = is_one ? static_cast<const char*>(*next_) + line * kLineBytes
                              : static_cast<const char*>(next_[line]);
    }
    next_ += is_one ? 1 : kLines;
    offset_ = 0;
    stride_ = is_one ? kLines * kLineBytes : kLineBytes;
    return true;
  }

  const void* const* next_;
  const void* const* end_;
  const char* streams_[kLines] = {};
  size_t head_bytes_, offset_, stride_ = 0;
  int64_t credit_ = 0, price_;  // in bytes read; the price is that of four lines
  bool bypasses_l3_;
};

}  // namespace STOKER_MODULE
