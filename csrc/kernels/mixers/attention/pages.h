// Finds the pages of a segment.
#pragma once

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

}  // namespace STOKER_MODULE
