// Finds the pages of a segment, and prefetches those of the next.
#pragma once

#include "kernels/layouts/matrix.h"
#include "kernels/mixers/attention/plan.h"
#include "kernels/mixers/selected_tokens.h"

namespace STOKER_MODULE {

// The pages that a block reads of one segment. They are counted from the segment's start.
struct SegmentPages {
  int first = 0, end = 0;
  const void* keys[kSegmentPages];  // one head's keys, which its values follow
};

// For sparse attention, this gathers the tokens that `row` has selected into the thread's scratch
// memory.
template <class Format>
void find_pages(SegmentPages& pages, const Attention& args, const QueryBlock& block, int row,
                int segment) {
  const int32_t* table = args.batch.page_table[block.sequence];
  const int start = segment * args.segment_pages();
  pages.first = std::max(0, block.first_page - start);
  pages.end = std::min(args.segment_pages(), block.end_page - start);
  if (!args.is_sparse()) {
    for (int page = pages.first; page < pages.end; ++page) {
      pages.keys[page] = args.cache.keys<Format>(table[start + page], block.head);
    }
    return;
  }
  thread_local Scratch scratch;
  const size_t size = args.cache.head_size();
  auto* spare = scratch.reserve<typename Format::Stored>(kGatheredPages * size);
  for (int page = pages.first; page < pages.end; ++page) {
    const int token = (start + page) * kPageTokens;
    pages.keys[page] =
        gather_tokens<Format>(spare + page * size, args.cache, table, block.head,
                              args.selected[row] + token, args.lasts[row] + 1 - token);
  }
}

// Prefetches one segment at an even pace while another is multiplied. It takes four lines at a
// time: one from each of four pages, which are as many streams, or four neighbours from one of the
// last pages.
class Prefetcher {
 public:
  Prefetcher() = default;

  // It will be done when the products have read as many bytes `passes` times.
  Prefetcher(const SegmentPages& pages, size_t head_bytes, int passes)
      : next_(pages.keys + pages.first),
        end_(pages.keys + pages.end),
        head_bytes_(head_bytes),
        offset_(head_bytes),
        price_(passes * kLines * kLineBytes) {}

  // Tells it that the products are about to read so many bytes.
  STOKER_INLINE void advance(int bytes) {
    for (credit_ += bytes; credit_ >= price_; credit_ -= price_) {
      if (offset_ == head_bytes_ && !turn_page()) {
        return;
      }
      UNROLLED_FOR (const char* stream : streams_) {
        __builtin_prefetch(stream + offset_, 0, 2);
      }
      offset_ += is_one_stream_ ? kLines * kLineBytes : kLineBytes;
    }
  }

  // Prefetches all that is left.
  void finish() {
    price_ = 0;
    advance(0);
  }

 private:
  static constexpr int kLines = kMemoryStreams;
  static constexpr int kLineBytes = 64;
  static constexpr int64_t kNever = INT64_MAX;

  STOKER_INLINE bool turn_page() {
    if (next_ >= end_) {
      price_ = kNever;
      return false;
    }
    is_one_stream_ = end_ - next_ < kLines;
    UNROLLED_FOR (int line = 0; line < kLines; ++line) {
      streams_[line] = is_one_stream_ ? static_cast<const char*>(*next_) + line * kLineBytes
                                      : static_cast<const char*>(next_[line]);
    }
    next_ += is_one_stream_ ? 1 : kLines;
    offset_ = 0;
    return true;
  }

  const void* const* next_ = nullptr;
  const void* const* end_ = nullptr;
  const char* streams_[kLines] = {};
  size_t head_bytes_ = 0, offset_ = 0;
  int64_t credit_ = 0, price_ = kNever;  // in bytes read; the price is that of four lines
  bool is_one_stream_ = false;
};

}  // namespace STOKER_MODULE
