// Attention over the paged KV cache, for any ragged mix of prefill and decode.
//
// The context is cut into segments of 256 tokens at absolute positions. Each segment gets a softmax
// of its own, which gives a "partial" result, and a query's partials are merged in order, as in
// FlashDecoding. One thread may do all of that, or several may share the segments. The arithmetic,
// and so every bit, is the same either way.
//
// A sliding window leaves the segments where they are. It skips those before it, and the pages
// before it in its first one. A masked token adds exactly zero, so a query's bits do not depend on
// how many pages were skipped for the queries beside it.
//
// Sparse attention is the same computation. Its context is the row's selected tokens, and each
// segment of those is first gathered into a few pages of the thread's scratch memory. They come
// from a cache of latents, or in indexed attention from the KV cache.
//
// Both products run on the micro-kernel in matmul/tile.h, with the queries as the tile's rows.
#pragma once

#include <utility>

#include "kernels/matmul/tile.h"
#include "kernels/mixers/kv_cache.h"
#include "kernels/mixers/partials.h"
#include "kernels/mixers/row_cache.h"
#include "kernels/mixers/selected_tokens.h"
#include "kernels/pointwise.h"

namespace STOKER_MODULE {

constexpr int kSegmentPages = 16;
constexpr int kSegmentTokens = kSegmentPages * kPageTokens;
constexpr int kGatheredPages = 4;  // 128 KiB of 512-wide latents, which stays in the L2 cache

struct Attention {
  Rows<float> out;
  Rows<const float> queries;
  KvCache cache;
  Batch batch;
  // For each row, the index of the last context token that it sees, or -1 if it sees none. Within a
  // sequence these never decrease.
  const int32_t* lasts;
  float scale;
  Rows<float> log_sums;               // [rows, heads] log-sum-exp of the scores; may be null
  const RowCache* latents = nullptr;  // if set, `cache` gives only the shapes
  Rows<const int32_t> selected = {};  // per row, the positions in its context; null if dense
  // For each row, the index of the first context token that it sees; null stands for zeros. These
  // never decrease either, and one that exceeds the row's last means that it sees none.
  const int32_t* firsts = nullptr;
  const float* sinks = nullptr;  // per head, one more logit in the softmax; may be null
  float soft_cap = 0;            // on the scaled scores; 0 is none

  bool is_sparse() const { return selected.data != nullptr; }
  int segment_pages() const { return is_sparse() ? kGatheredPages : kSegmentPages; }
  int first_token(int row) const { return firsts ? firsts[row] : 0; }
  bool sees_nothing(int row) const { return lasts[row] < first_token(row); }
  // These bound the segments in which a row sees tokens.
  int first_segment(int row) const { return first_token(row) / (segment_pages() * kPageTokens); }
  int end_segment(int row) const { return ceil_div(lasts[row] + 1, segment_pages() * kPageTokens); }
  // Returns the number of query heads that share a KV head.
  int group() const { return queries.width / cache.head_dim / cache.heads; }
  // Returns the floats in a partial result. It holds the unnormalised output and then, in a cache
  // line of their own, the largest score (in base 2) and the sum of the softmax's weights.
  int partial_size() const { return (cache.value_steps() + 1) * kSide; }
};

// The queries that read one KV head together: some tokens of a sequence, in every query head of
// that KV head's group.
struct QueryBlock {
  int sequence, head, first_row, tokens;
  int first_segment, segments;
  float* partials = nullptr;  // [segment][query][partial], if threads share the segments
};

// The segments of a query block that one thread computes in one go.
struct SegmentRange {
  const QueryBlock* block;
  int first_segment, end_segment;
};

// Starts one query's merged result. A sink is a token without a value, which comes first.
inline void start_total(const Attention& args, const QueryBlock& block, int query, float* total) {
  clear_partial(total, args.partial_size());
  if (args.sinks) {
    float* stats = total + args.partial_size() - kSide;
    stats[0] = args.sinks[block.head * args.group() + query % args.group()] * kLog2E;
    stats[1] = 1;
  }
}

// Normalises one query's merged result, and stores it.
inline void write_output(const Attention& args, const QueryBlock& block, int query,
                         const float* total) {
  float gain = with_cache_format(args.cache.dtype, []<class F>(F) { return F::kGain; });
  int row = block.first_row + query / args.group();
  int width = args.cache.value_dim;
  int head = block.head * args.group() + query % args.group();
  const float* stats = total + args.partial_size() - kSide;
  const float sum = args.sees_nothing(row) ? 1 : stats[1] / gain;
  for (int at = 0; at < width; at += kLanes) {
    store_first(args.out[row] + head * width + at, load(total + at) / sum, width - at);
  }
  if (args.log_sums.data) {
    args.log_sums[row][head] = stats[0] * kLn2 + std::log(stats[1]);
  }
}

// Returns the first page that a block reads of a segment, counted from the start of the context.
inline int first_page(const Attention& args, const QueryBlock& block, int segment) {
  return std::max(segment * args.segment_pages(), args.first_token(block.first_row) / kPageTokens);
}

// Fills `pages` with the addresses of the keys of a segment's pages, from `first_page` on. For
// sparse attention, it gathers those pages first.
template <class Format>
void find_pages(const typename Format::Stored** pages, const Attention& args,
                const QueryBlock& block, int segment) {
  const int32_t* table = args.batch.page_table[block.sequence];
  const int last = args.lasts[block.first_row + block.tokens - 1];
  if (!args.is_sparse()) {
    for (int page = 0, first = first_page(args, block, segment); page < kSegmentPages; ++page) {
      int index = std::min(first + page, last / kPageTokens);
      pages[page] = args.cache.keys<Format>(table[index], block.head);
    }
  } else if (!args.latents) {
    thread_local Scratch scratch;
    const size_t size = args.cache.head_size();
    auto* spare = scratch.reserve<typename Format::Stored>(kGatheredPages * size);
    for (int page = 0; page < kGatheredPages; ++page, spare += size) {
      const int first = (segment * kGatheredPages + page) * kPageTokens;
      pages[page] = spare;
      if (first <= last) {
        const int32_t* positions = args.selected[block.first_row] + first;
        pages[page] = gather_tokens<Format>(spare, args.cache, table, block.head, positions,
                                            last + 1 - first);
      }
    }
  } else if constexpr (!std::is_same_v<Format, Float8>) {
    thread_local Scratch scratch;
    const size_t half = args.cache.keys_size();
    auto* keys = scratch.reserve<typename Format::Stored>(kGatheredPages * 2 * half);
    const int32_t* selected = args.selected[block.first_row];
    for (int page = 0; page < kGatheredPages; ++page, keys += 2 * half) {
      int first = (segment * kGatheredPages + page) * kPageTokens;
      pages[page] = keys;
      if (first <= last) {
        gather_page<Format>(keys, keys + half, *args.latents, table, last + 1 - first,
                            [&](int at) { return selected[first + at]; });
      }
    }
  }
}

// Lists a segment's blocks in the order in which memory delivers them fastest: four whole pages at
// a time, interleaved.
template <class Format>
void list_prefetches(const void** blocks, const Attention& args, const QueryBlock& block,
                     int segment) {
  const typename Format::Stored* pages[kSegmentPages];
  find_pages<Format>(pages, args, block, segment);
  for (int first = 0; first < kSegmentPages; first += 4) {
    for (size_t at = 0; at < args.cache.head_size(); at += kBlockSize) {
      UNROLLED_FOR (int page = first; page < first + 4; ++page) {
        *blocks++ = pages[page] + at;
      }
    }
  }
}

// Computes one range of segments. While it reads a segment it prefetches the following one, which
// at the end is the first of the thread's `next` range.
template <class Format>
void attend(const Attention& args, const SegmentRange& range, const SegmentRange& next) {
  using Operand = typename Format::Operand;
  const QueryBlock& block = *range.block;
  const KvCache& cache = args.cache;
  const int group = args.group();
  const int steps = cache.key_steps();
  const int value_steps = cache.value_steps();
  const int size = args.partial_size();
  const int segment_pages = args.segment_pages();
  const Tiling tiling{block.tokens * group};
  const size_t values_offset = cache.keys_size();

  thread_local Scratch operand_scratch, float_scratch, list_scratch;
  auto* prefetch_list = list_scratch.reserve<const void*>(kSegmentPages * cache.steps());
  Operand* queries = operand_scratch.reserve<Operand>(size_t(tiling.rows) * steps * kSide);
  float* totals = float_scratch.reserve<float>(size_t(tiling.rows + 2 * kTileRows) * size);
  float* own_partials = totals + tiling.rows * size;
  float* weighted_values = own_partials + kTileRows * size;
  alignas(64) float scores[kTileRows * kSegmentTokens];
  alignas(64) Operand weights[kTileRows * kSegmentTokens];

  for (int tile = 0; tile < tiling.tiles; ++tile) {
    for (int first = tiling.first(tile), height = tiling.height(tile), at = 0; at < height; ++at) {
      int query = first + at;
      int head = block.head * group + query % group;
      put_operands<Format>(queries + first * steps * kSide, height, at,
                           args.queries[block.first_row + query / group] + head * cache.head_dim,
                           cache.head_dim, args.scale * kLog2E * Format::kGain);
      start_total(args, block, query, totals + query * size);
    }
  }

  for (int segment = range.first_segment; segment < range.end_segment; ++segment) {
    const typename Format::Stored* block_keys[kSegmentPages];
    find_pages<Format>(block_keys, args, block, segment);
    if (args.is_sparse()) {
      std::fill_n(prefetch_list, segment_pages * cache.steps(), block_keys[0]);
    } else if (segment + 1 < range.end_segment) {
      list_prefetches<Format>(prefetch_list, args, block, segment + 1);
    } else {
      list_prefetches<Format>(prefetch_list, args, *next.block, next.first_segment);
    }
    for (int tile = 0; tile < tiling.tiles; ++tile) {
      int first = tiling.first(tile);
      int height = tiling.height(tile);
      auto row_of = [&](int at) { return block.first_row + (first + at) / group; };
      // The tile's pages begin with the first that its first query sees. Tokens count from there.
      const int tile_page =
          std::max(segment * segment_pages, args.first_token(row_of(0)) / kPageTokens);
      const int max_pages = (segment + 1) * segment_pages - tile_page;
      auto hidden = [&](int at) { return args.first_token(row_of(at)) - tile_page * kPageTokens; };
      auto visible = [&](int at) { return args.lasts[row_of(at)] + 1 - tile_page * kPageTokens; };
      auto pages_of = [&](int at) {
        return std::min(max_pages, ceil_div(visible(at), kPageTokens));
      };
      if (max_pages <= 0 || visible(height - 1) <= std::max(0, hidden(0))) {
        continue;
      }
      const int pages = pages_of(height - 1);
      const auto* keys = block_keys + (tile_page - first_page(args, block, segment));
      const size_t place = size_t(segment - block.first_segment) * tiling.rows + first;
      float* partials = block.partials ? block.partials + place * size : own_partials;

      const void** ahead = prefetch_list;
      multiply_tile<Format>(scores, queries + first * steps * kSide, height, steps, pages,
                            [keys, &ahead](int page, int step) -> BlockRef<Format> {
                              return {keys[page] + step * kBlockSize, *ahead++};
                            });
      if (args.soft_cap) {
        soft_cap_row(scores, pages * height * kSide, args.soft_cap * kLog2E);
      }
      for (int at = 0; at < height; ++at) {
        const int num_hidden = std::min(hidden(at), pages * kPageTokens);
        mask_scores(scores + at * kSide, height * kSide, 0, num_hidden);
        softmax_segment<Format>(weights + at * kSide, scores + at * kSide, height * kSide, pages,
                                visible(at), partials + (at + 1) * size - kSide);
      }
      // If the tile's queries end in different pages, the product with the values runs once for
      // each of those pages. Otherwise a NaN late in a prompt would reach, through weights of zero,
      // the tokens of an earlier page that other requests may share.
      for (int at = 0, weighted_pages = 0; at < height; ++at) {
        if (std::min(visible(at), max_pages * kPageTokens) <= std::max(0, hidden(at))) {
          continue;
        }
        ahead = prefetch_list + pages * steps;
        if (pages_of(at) != weighted_pages) {
          weighted_pages = pages_of(at);
          multiply_tile<Format>(
              weighted_values, weights, height, weighted_pages, value_steps,
              [keys, &ahead, values_offset](int step, int page) -> BlockRef<Format> {
                return {keys[page] + values_offset + step * kBlockSize, *ahead++};
              });
        }
        float* partial = partials + at * size;
        for (int step = 0; step < value_steps; ++step) {
          std::copy_n(weighted_values + (step * height + at) * kSide, kSide,
                      partial + step * kSide);
        }
        if (!block.partials) {
          merge_partial(totals + (first + at) * size, partial, size);
        }
      }
    }
  }
  if (!block.partials) {
    for (int query = 0; query < tiling.rows; ++query) {
      write_output(args, block, query, totals + query * size);
    }
  }
}

// Merges the partials of a block whose segments were split among threads.
inline void merge_split_block(const Attention& args, const QueryBlock& block) {
  thread_local Scratch scratch;
  int size = args.partial_size();
  int queries = block.tokens * args.group();
  float* total = scratch.reserve<float>(size);
  for (int query = 0; query < queries; ++query) {
    start_total(args, block, query, total);
    const int row = block.first_row + query / args.group();
    const int end = args.sees_nothing(row) ? 0 : args.end_segment(row);
    for (int segment = args.first_segment(row); segment < end; ++segment) {
      const size_t place = size_t(segment - block.first_segment) * queries + query;
      merge_partial(total, block.partials + place * size, size);
    }
    write_output(args, block, query, total);
  }
}

// Cuts the batch into query blocks. The costliest come first, so that the threads finish on small
// tasks.
inline std::vector<QueryBlock> query_blocks(const Attention& args, int rows) {
  constexpr int kBlockQueries = 96;  // enough to make reading a segment cheap beside using it
  int max_tokens = args.is_sparse() ? 1 : std::max(1, kBlockQueries / args.group());
  std::vector<QueryBlock> blocks;
  const int32_t* starts = args.batch.starts;
  for (int sequence = 0; starts[sequence] < rows; ++sequence) {
    for (int head = 0; head < args.cache.heads; ++head) {
      for (int row = starts[sequence], end = starts[sequence + 1]; row < end; row += max_tokens) {
        int tokens = std::min(max_tokens, end - row);
        int first_segment = args.first_segment(row);
        int segments = std::max(1, args.end_segment(row + tokens - 1) - first_segment);
        blocks.push_back({sequence, head, row, tokens, first_segment, segments});
      }
    }
  }
  std::stable_sort(blocks.begin(), blocks.end(), [](const QueryBlock& a, const QueryBlock& b) {
    return a.tokens * a.segments > b.tokens * b.segments;
  });
  return blocks;
}

inline void attention(Pool& pool, int rows, const Attention& args) {
  constexpr size_t kMaxPartialFloats = 4 << 20;
  std::vector<QueryBlock> blocks = query_blocks(args, rows);
  int64_t remaining_cost = 0;  // in tokens times segments
  for (const QueryBlock& block : blocks) {
    remaining_cost += block.tokens * block.segments;
  }
  const int64_t min_task_cost = remaining_cost / (32 * pool.threads());

  // A task is a run of ranges. The first tasks are long, so that memory is read sequentially, and
  // later ones shrink, so that the threads finish together. A block that is too large for one task,
  // as a decode with a long context is, is split.
  std::vector<SegmentRange> ranges;
  std::vector<int> task_starts;  // each task's first range
  std::vector<std::pair<QueryBlock*, size_t>>
      split_blocks;  // each with its offset among the partials
  size_t partial_floats = 0;
  int64_t room = 0;  // the cost that the last task can still take
  auto task_cost = [&] { return std::max(min_task_cost, remaining_cost / (2 * pool.threads())); };
  for (QueryBlock& block : blocks) {
    size_t needed = size_t(block.segments) * block.tokens * args.group() * args.partial_size();
    const bool is_split = block.segments > 1 && block.tokens * block.segments > task_cost() &&
                          partial_floats + needed <= kMaxPartialFloats;
    if (is_split) {
      split_blocks.emplace_back(&block, partial_floats);
      partial_floats += needed;
    }
    for (int segment = 0, num_segments = block.segments; segment < block.segments;
         segment += num_segments) {
      if (room < block.tokens * (is_split ? 1 : num_segments)) {
        task_starts.push_back(int(ranges.size()));
        room = task_cost();
      }
      if (is_split) {
        num_segments = int(std::clamp<int64_t>(room / block.tokens, 1, block.segments - segment));
      }
      const int first = block.first_segment + segment;
      ranges.push_back({&block, first, first + num_segments});
      room -= block.tokens * num_segments;
      remaining_cost -= block.tokens * num_segments;
    }
  }
  task_starts.push_back(int(ranges.size()));
  thread_local Scratch scratch;
  float* partials = scratch.reserve<float>(partial_floats);
  for (auto [block, offset] : split_blocks) {
    block->partials = partials + offset;
  }

  with_cache_format(args.cache.dtype, [&]<class Format>(Format) {
    pool.for_each(int(task_starts.size()) - 1, [&](int task) {
      for (int at = task_starts[task], last = task_starts[task + 1] - 1; at <= last; ++at) {
        attend<Format>(args, ranges[at], ranges[std::min(at + 1, last)]);
      }
    });
  });
  pool.for_each(int(split_blocks.size()),
                [&](int at) { merge_split_block(args, *split_blocks[at].first); });
}

// Merges the ranks' attention results by their log-sum-exp, for context parallelism. `log_sums`
// covers every rank, and `parts` holds the results of the ranks from `first` on.
inline void merge_attention(Pool& pool, int rows, Rows<float> out, Rows<const float> parts,
                            Rows<const float> log_sums, int heads, int first) {
  const int dim = out.width / heads;
  const int ranks = log_sums.width / heads;
  for_rows(pool, rows, parts.width, [&](int row) {
    for (int head = 0; head < heads; ++head) {
      auto log_sum = [&](int rank) { return log_sums[row][rank * heads + head]; };
      float top = -kInfinity;
      float total = 0;
      float* to = out[row] + head * dim;
      for (int rank = 0; rank < ranks; ++rank) {
        top = std::max(top, log_sum(rank));
      }
      for (int rank = 0; rank < ranks; ++rank) {
        total += std::exp(log_sum(rank) - top);
      }
      for (int part = 0; part * out.width < parts.width; ++part) {
        const float share = std::exp(log_sum(first + part) - top) / total;
        const float* from = parts[row] + part * out.width + head * dim;
        for (int at = 0; at < dim; ++at) {
          to[at] = from[at] * share + (part ? to[at] : 0.f);
        }
      }
    }
  });
}

}  // namespace STOKER_MODULE
