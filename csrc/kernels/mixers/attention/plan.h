// Cuts one step's attention into tasks. No bit of the result depends on the plan (see tree.h).
#pragma once

#include <cstring>
#include <numeric>
#include <vector>

#include "kernels/mixers/attention/arguments.h"

namespace STOKER_MODULE {

constexpr int kBlockQueries = 96;  // enough to make reading a segment cheap beside using it

// Queries that read the same pages of one KV head together. A query is a pair of a row and a query
// head of that KV head's group. They are counted through `AttentionPlan::rows`.
struct QueryBlock {
  int sequence;  // one whose page table has the pages
  int head, first_query, queries;
  int first_page, end_page;
  int prefix = -1;         // the block that reads the pages before these, for more sequences
  bool is_prefix = false;  // whether other blocks read the pages after these
  bool is_reread = false;  // whether other blocks read these same pages
  int first_run = 0, end_run = 0;

  // Returns whether a single run yields the outputs. Otherwise its runs leave partials.
  bool is_whole() const { return prefix < 0 && !is_prefix && end_run == first_run + 1; }
};

// A subtree of a block's segments, which one thread computes in one go.
struct SegmentRun {
  int block, first_segment, end_segment;
  size_t first_partial = 0;  // unless the block is whole, it leaves one for each query
};

class AttentionPlan {
 public:
  int group = 1;          // query heads for each KV head
  std::vector<int> rows;  // the step's rows, with those that share a prefix side by side
  std::vector<QueryBlock> blocks;
  std::vector<SegmentRun> runs;
  std::vector<int> task_starts;  // each task's first run, and then the number of runs
  size_t num_partials = 0;
  // Whether the layer reads so much that, with the other layers, no L3 cache would keep it for the
  // next step.
  bool streams_cache = false;
  // The block and the query of every output that is merged from the partials of several runs.
  std::vector<std::pair<int, int>> split_queries;

  // Replaces the plan. Its memory is kept, so that a step allocates nothing.
  void make(const Attention& args, int num_rows, int threads) {
    args_ = &args;
    threads_ = threads;
    group = args.group();
    rows.clear();
    blocks.clear();
    runs.clear();
    task_starts.clear();
    split_queries.clear();
    block_queries_ = queries_per_block(num_rows);
    order_sequences(num_rows);
    add_blocks();
    int64_t pages = 0;
    for (const QueryBlock& block : blocks) {
      pages += block.end_page - block.first_page;
    }
    streams_cache = pages * args.cache.page_bytes() / args.cache.heads > kStreamedBytes;
    add_tasks();
    place_partials();
  }

 private:
  static constexpr size_t kStreamedBytes = 1 << 20;

  struct Sequence {
    int index, first_row, num_rows;
    int sharable;         // the leading segments that another sequence could read for it
    int shared = 0;       // those that it has in common with the sequence before it
    int first_place = 0;  // in `rows`
  };

  // Blocks are smaller if the step has too few segments to keep every thread busy.
  int queries_per_block(int num_rows) const {
    int64_t segments = 0;
    for (int row = 0; row < num_rows; ++row) {
      const int tokens = std::max(0, args_->lasts[row] - args_->first_token(row));
      segments += tokens / (args_->segment_pages() * kPageTokens) + 1;
    }
    const int64_t per_thread = segments * group * args_->cache.heads / threads_;
    // A small block reads more memory for each query, so only idle threads justify one.
    int queries = kBlockQueries;
    while (queries > 1 && queries * (queries > 24 ? 4 : 1) > per_thread) {
      queries = queries > 3 ? queries / 2 : queries - 1;
    }
    return queries;
  }

  // Compares the page tables of two sequences over `count` segments, as `memcmp` does.
  int compare_segments(const Sequence& a, const Sequence& b, int first, int count) const {
    const auto& table = args_->batch.page_table;
    const int page = first * kSegmentPages;
    return std::memcmp(table[a.index] + page, table[b.index] + page,
                       count * kSegmentPages * sizeof(int32_t));
  }

  // Lists the sequences so that those whose page tables begin alike are neighbours.
  void order_sequences(int num_rows) {
    const int32_t* starts = args_->batch.starts;
    sequences_.clear();
    for (int index = 0; starts[index] < num_rows; ++index) {
      const int row = starts[index];
      const int count = starts[index + 1] - row;
      if (count == 0) {
        continue;
      }
      const bool may_share = !args_->is_sparse() && count * group < block_queries_ &&
                             args_->first_token(row + count - 1) == 0;
      const int sharable = may_share ? std::max(0, args_->lasts[row]) / kSegmentTokens : 0;
      sequences_.push_back({index, row, count, sharable});
    }
    // This is serial work in every layer, so long common prefixes are compared in bulk.
    std::sort(sequences_.begin(), sequences_.end(), [&](const Sequence& a, const Sequence& b) {
      const int order = compare_segments(a, b, 0, std::min(a.sharable, b.sharable));
      return order ? order < 0 : a.sharable < b.sharable;
    });
    const Sequence* before = nullptr;
    for (Sequence& each : sequences_) {
      const int most = before ? std::min(each.sharable, before->sharable) : 0;
      while (each.shared < most && compare_segments(each, *before, each.shared, 1) == 0) {
        ++each.shared;
      }
      each.first_place = int(rows.size());
      for (int row = each.first_row; row < each.first_row + each.num_rows; ++row) {
        rows.push_back(row);
      }
      before = &each;
    }
  }

  int queries_of(const Sequence* begin, const Sequence* end) const {
    return (end[-1].first_place + end[-1].num_rows - begin->first_place) * group;
  }

  void add_blocks() {
    const Sequence* const last = sequences_.data() + sequences_.size();
    for (const Sequence *begin = sequences_.data(), *end; begin < last; begin = end) {
      end = begin + 1;
      while (end < last && end->shared && queries_of(begin, end + 1) <= block_queries_) {
        ++end;
      }
      for (int head = 0; head < args_->cache.heads; ++head) {
        add_family(begin, end, head, -1);
      }
    }
  }

  // Adds the blocks of sequences that have all shared the pages up to the end of block `prefix`.
  void add_family(const Sequence* begin, const Sequence* end, int head, int prefix) {
    const int first_page = prefix < 0 ? 0 : blocks[prefix].end_page;
    if (end == begin + 1) {
      return add_sequence(*begin, head, prefix, first_page);
    }
    int shared = begin[1].shared;
    for (const Sequence* each = begin + 2; each < end; ++each) {
      shared = std::min(shared, each->shared);
    }
    const int common = int(blocks.size());
    blocks.push_back({begin->index, head, begin->first_place * group, queries_of(begin, end),
                      first_page, shared * kSegmentPages, prefix, true});
    for (const Sequence* each = begin + 1; each <= end; ++each) {
      if (each == end || each->shared == shared) {
        add_family(begin, each, head, common);
        begin = each;
      }
    }
  }

  void add_sequence(const Sequence& sequence, int head, int prefix, int shared_pages) {
    const int first = sequence.first_place * group;
    const int end = first + sequence.num_rows * group;
    for (int query = first, count; query < end; query += count) {
      // Rows with selections of their own have nothing to read together.
      count = std::min(block_queries_, args_->is_sparse() ? group - query % group : end - query);
      const int first_page =
          std::max(shared_pages, args_->first_token(rows[query / group]) / kPageTokens);
      const int end_page =
          ceil_div(args_->lasts[rows[(query + count - 1) / group]] + 1, kPageTokens);
      blocks.push_back(
          {sequence.index, head, query, count, first_page, std::max(first_page, end_page), prefix});
      blocks.back().is_reread = args_->is_sparse() || count < end - first;
    }
  }

  // Reading a page from memory costs about as much as multiplying it by eight queries.
  static int64_t cost_of(const QueryBlock& block, int pages) {
    return int64_t(block.queries + 8) * std::max(1, pages);
  }
  static int64_t cost_of(const QueryBlock& block) {
    return cost_of(block, block.end_page - block.first_page);
  }

  // A task is a list of runs. The first tasks are long, so that memory is read without a pause, and
  // later ones shrink, so that the threads finish together. The costliest blocks come first.
  void add_tasks() {
    by_cost_.resize(blocks.size());
    std::iota(by_cost_.begin(), by_cost_.end(), 0);
    std::sort(by_cost_.begin(), by_cost_.end(), [&](int a, int b) {
      return std::pair(cost_of(blocks[b]), a) < std::pair(cost_of(blocks[a]), b);
    });
    remaining_cost_ = room_ = 0;
    for (const QueryBlock& block : blocks) {
      remaining_cost_ += cost_of(block);
    }
    min_task_cost_ = threads_ > 1 ? remaining_cost_ / (32 * threads_) : remaining_cost_;
    for (int index : by_cost_) {
      QueryBlock& block = blocks[index];
      block.first_run = int(runs.size());
      add_runs(index, 0, int(std::bit_ceil(unsigned(block.end_page / args_->segment_pages() + 1))));
      block.end_run = int(runs.size());
    }
    task_starts.push_back(int(runs.size()));
  }

  // Adds a block's part of the subtree of the segments from `left` to `right`.
  void add_runs(int index, int left, int right) {
    const QueryBlock& block = blocks[index];
    const int size = args_->segment_pages();
    // Even a block that sees nothing has a segment, so that its outputs are written.
    const int block_end = std::max(block.first_page / size + 1, ceil_div(block.end_page, size));
    const int first = std::max(left, block.first_page / size);
    const int end = std::min(right, block_end);
    if (first >= end) {
      return;
    }
    const int64_t cost = cost_of(
        block, std::min(block.end_page, end * size) - std::max(block.first_page, first * size));
    const int64_t task_cost = std::max(min_task_cost_, remaining_cost_ / (2 * threads_));
    const bool is_partly_others =
        (first > left && block.prefix >= 0) || (end < right && block.is_prefix);
    if (end - first > 1 && (cost > task_cost || is_partly_others)) {
      add_runs(index, left, (left + right) / 2);
      add_runs(index, (left + right) / 2, right);
      return;
    }
    if (cost > room_) {
      task_starts.push_back(int(runs.size()));
      room_ = task_cost;
    }
    runs.push_back({index, first, end});
    room_ -= cost;
    remaining_cost_ -= cost;
  }

  void place_partials() {
    num_partials = 0;
    for (int index = 0; index < int(blocks.size()); ++index) {
      const QueryBlock& block = blocks[index];
      if (block.is_whole()) {
        continue;
      }
      for (int run = block.first_run; run < block.end_run; ++run) {
        runs[run].first_partial = num_partials;
        num_partials += block.queries;
      }
      for (int at = 0; at < block.queries && !block.is_prefix; ++at) {
        split_queries.emplace_back(index, block.first_query + at);
      }
    }
  }

  const Attention* args_ = nullptr;
  int threads_ = 1, block_queries_ = kBlockQueries;
  std::vector<Sequence> sequences_;
  std::vector<int> by_cost_;
  int64_t remaining_cost_ = 0, min_task_cost_ = 0;
  int64_t room_ = 0;  // the cost that the last task can still take
};

}  // namespace STOKER_MODULE
