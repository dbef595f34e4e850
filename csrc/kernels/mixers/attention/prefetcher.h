// Prefetches the KV cache at an even pace while a segment is multiplied.
#pragma once

#include "kernels/layouts/matrix.h"
#include "kernels/mixers/attention/pages.h"

namespace STOKER_MODULE {

// It usually fetches the next segment into the L2 cache, four pages side by side. If `bypasses_l3`,
// it fetches one stream with non-temporal prefetches (see `prefers_one_stream`).
class Prefetcher {
 public:
  // The products will read the `current` pages `passes` times.
  Prefetcher(const KvCache& cache, const SegmentPages& current, const SegmentPages& next,
             int passes, bool bypasses_l3)
      : price_(passes * kLines * kLineBytes), bypasses_l3_(bypasses_l3) {
    const int keys_bytes = int(cache.key_steps() * block_bytes(cache.dtype));
    const int head_bytes = int(cache.steps() * block_bytes(cache.dtype));
    auto add = [&](const SegmentPages& pages, int first, int end, int offset, int bytes) {
      for (int page = first; page < std::min(end, pages.end); ++page) {
        spans_[num_spans_++] = {static_cast<const char*>(pages.keys[page]) + offset, bytes};
      }
    };
    if (bypasses_l3 && passes == 1) {
      // A single pass is fastest just behind its prefetches. It reads the keys of four pages at
      // once.
      const int lead = kMemoryStreams + ceil_div(kLeadBytes, keys_bytes);
      add(current, current.first + lead, kSegmentPages, 0, keys_bytes);
      add(current, current.first, kSegmentPages, keys_bytes, head_bytes - keys_bytes);
      add(next, next.first, next.first + lead, 0, keys_bytes);
    } else {
      add(next, next.first, kSegmentPages, 0, head_bytes);
    }
  }

  // Tells it that the products are about to read so many bytes.
  STOKER_INLINE void advance(int bytes) {
    int64_t credit = credit_ + bytes;
    for (; credit >= price_; credit -= price_) {
      if (offset_ == end_offset_ && !start_spans()) {
        break;
      }
      if (bypasses_l3_) {
        UNROLLED_FOR (int line = 0; line < kLines; ++line) {
          __builtin_prefetch(streams_[0] + offset_ + line * kLineBytes, 0, 0);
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
  static constexpr int kLeadBytes = 4096;

  struct Span {
    const char* start;
    int bytes;
  };

  // Moves on to four spans, or to one whose lines are then taken four at a time.
  STOKER_INLINE bool start_spans() {
    if (next_span_ == num_spans_) {
      price_ = INT64_MAX;
      return false;
    }
    const Span* spans = spans_ + next_span_;
    const bool is_one = bypasses_l3_ || num_spans_ - next_span_ < kLines;
    UNROLLED_FOR (int line = 0; line < kLines; ++line) {
      streams_[line] = is_one ? spans->start + line * kLineBytes : spans[line].start;
    }
    next_span_ += is_one ? 1 : kLines;
    offset_ = 0;
    end_offset_ = spans->bytes;
    stride_ = is_one ? kLines * kLineBytes : kLineBytes;
    return true;
  }

  int64_t credit_ = 0, price_;  // in bytes read; the price is that of four lines
  size_t offset_ = 0, end_offset_ = 0, stride_ = 0;
  const char* streams_[kLines] = {};
  bool bypasses_l3_;
  int next_span_ = 0, num_spans_ = 0;
  Span spans_[3 * kSegmentPages];
};

}  // namespace STOKER_MODULE
