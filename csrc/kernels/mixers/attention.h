// Attention over the paged KV cache, for any ragged mix of prefill and decode.
//
// The context is cut into segments of 256 tokens at absolute positions. Each segment gets a softmax
// of its own, which gives a "partial" result, as in FlashDecoding, and a query's partials are
// merged in a fixed order. One thread may do all of that, or several may share the segments, and a
// segment may be read once for several sequences. The arithmetic, and so every bit, is the same
// either way.
//
// A sliding window leaves the segments where they are. It skips those before it, and the pages
// before it in its first one. A masked token adds exactly zero, so a query's bits do not depend on
// how many pages were skipped for the queries beside it.
//
// Indexed attention is the same computation. Its context is the row's selected tokens, and each
// segment of those is first gathered into a few pages of the thread's scratch memory.
//
// In attention/, plan.h cuts a step into tasks, floats.h and integers.h compute a segment, and
// tree.h and outputs.h merge the partials.
#pragma once

#include "kernels/mixers/attention/floats.h"
#include "kernels/mixers/attention/integers.h"
#include "kernels/mixers/attention/outputs.h"

namespace STOKER_MODULE {

// The first and the last token that each query of a block sees.
struct QueryBounds {
  int firsts[kBlockQueries], lasts[kBlockQueries];
};

// Writes the partial of each of a block's queries, for the `tokens` from `start` on. It calls
// before_tile(tile) as it goes.
template <class Segments, class BeforeTile>
void attend_to_segment(float* partials, int size, Segments& segments, const QueryBounds& bounds,
                       int queries, int start, int tokens, Prefetcher& prefetcher,
                       const BeforeTile& before_tile) {
  auto begin_of = [&](int query) { return std::max(0, bounds.firsts[query] - start); };
  auto end_of = [&](int query) { return std::min(tokens, bounds.lasts[query] + 1 - start); };
  auto end_page_of = [&](int query) {
    return begin_of(query) < end_of(query) ? ceil_div(end_of(query), kPageTokens) : 0;
  };
  for (int first = 0, end; first < queries; first = end) {
    const int end_page = end_page_of(first);
    end = first + 1;
    if (end_page == 0) {
      clear_partial(partials + first * size, size);
      continue;
    }
    while (end < queries && end_page_of(end) == end_page) {
      ++end;
    }
    // These queries end in the same page, and are cut into tiles of even height.
    for (int tiles = ceil_div(end - first, kTileQueries); tiles > 0; --tiles) {
      QueryTile tile;
      tile.first_query = first;
      tile.height = (end - first) / tiles;
      tile.first_page = begin_of(first) / kPageTokens;
      tile.pages = end_page - tile.first_page;
      tile.is_masked = false;
      for (int at = 0; at < tile.height; ++at) {
        tile.begins[at] = begin_of(first + at) - tile.first_page * kPageTokens;
        tile.ends[at] = end_of(first + at) - tile.first_page * kPageTokens;
        tile.is_masked |= tile.ends[at] - tile.begins[at] < tile.tokens();
      }
      before_tile(tile);
      segments.attend(partials + first * size, tile, prefetcher);
      first += tile.height;
    }
  }
}

// Calls work(query, row, head) for a block's queries from `first` to `end`.
template <class Work>
STOKER_INLINE void for_queries(const AttentionPlan& plan, const QueryBlock& block, int first,
                               int end, const Work& work) {
  int place = (block.first_query + first) / plan.group;
  int member = (block.first_query + first) % plan.group;
  for (int query = first; query < std::min(end, block.queries); ++query) {
    work(query, plan.rows[place], block.head * plan.group + member);
    if (++member == plan.group) {
      member = 0;
      ++place;
    }
  }
}

// Prefetches the outputs of a tile's queries, and as many queries of the `next` block. A prefill's
// rows are too many for the L2 cache, and too far apart for the processor to foresee.
STOKER_INLINE void prefetch_rows(const Attention& args, const AttentionPlan& plan,
                                 const QueryTile& tile, const QueryBlock& block,
                                 const QueryBlock* next) {
  auto prefetch_heads = [&](const QueryBlock& owner, Rows<const float> rows,
                            int width) STOKER_INLINE_LAMBDA {
    for_queries(plan, owner, tile.first_query, tile.first_query + tile.height,
                [&](int, int row, int head) STOKER_INLINE_LAMBDA {
                  for (int at = 0; at < width; at += kSide) {
                    __builtin_prefetch(rows[row] + head * width + at, 0, 2);
                  }
                });
  };
  if (block.is_whole()) {
    prefetch_heads(block, args.out, args.cache.value_dim);
  }
  if (next) {
    prefetch_heads(*next, args.queries, args.cache.head_dim);
  }
}

// Computes one run. While it reads a segment it prefetches the following one, which at the end is
// the first of the task's `next` run, if there is one.
template <class Segments>
void attend(const Attention& args, const AttentionPlan& plan, float* split_partials,
            const SegmentRun& run, const SegmentRun* next) {
  using Format = typename Segments::CacheFormat;
  const QueryBlock& block = plan.blocks[run.block];
  const int size = args.partial_size();
  const int tokens = args.segment_pages() * kPageTokens;
  Segments segments(args, block.queries);
  QueryBounds bounds;
  for_queries(plan, block, 0, block.queries, [&](int query, int row, int head) {
    segments.put_query(query, args.queries[row] + head * args.cache.head_dim);
    bounds.firsts[query] = args.first_token(row);
    bounds.lasts[query] = args.lasts[row];
  });

  thread_local Scratch scratch;
  const size_t level_size = size_t(block.queries) * size;
  float* levels =
      scratch.reserve<float>(subtree_levels(run.end_segment - run.first_segment) * level_size);
  float* totals = block.is_whole() ? levels : split_partials + run.first_partial * size;
  auto partials_at = [&](int level) { return level ? levels + level * level_size : totals; };
  SubtreeStack stack([&](int level) {
    float *left = partials_at(level), *right = partials_at(level + 1);
    for (size_t at = 0; at < level_size; at += size) {
      merge_subtree(left + at, right + at, size);
    }
  });

  const int row = plan.rows[block.first_query / plan.group];
  const int passes = ceil_div(block.queries, kTileQueries);
  const bool bypasses_l3 = plan.streams_cache && !block.is_reread && prefers_one_stream();
  for (int segment = run.first_segment; segment < run.end_segment; ++segment) {
    SegmentPages pages, ahead;
    find_pages<Format>(pages, args, block, row, segment);
    if (!args.is_sparse() && segment + 1 < run.end_segment) {
      find_pages<Format>(ahead, args, block, row, segment + 1);
    } else if (!args.is_sparse() && next) {
      find_pages<Format>(ahead, args, plan.blocks[next->block], row, next->first_segment);
    }
    Prefetcher prefetcher(args.cache, ahead, passes, bypasses_l3);
    segments.start_segment(pages);
    auto before_tile = [&](const QueryTile& tile) STOKER_INLINE_LAMBDA {
      if (segment == run.first_segment && passes > 2) {
        prefetch_rows(args, plan, tile, block, next ? &plan.blocks[next->block] : nullptr);
      }
    };
    attend_to_segment(partials_at(stack.push(segment)), size, segments, bounds, block.queries,
                      segment * tokens, tokens, prefetcher, before_tile);
    prefetcher.finish();
  }
  stack.finish();
  if (block.is_whole()) {
    for_queries(plan, block, 0, block.queries, [&](int query, int row, int head) {
      write_output(args, row, head, totals + query * size, 0, size - kSide);
    });
  }
}

inline void attention(Pool& pool, int rows, const Attention& args) {
  thread_local AttentionPlan callers_plan;
  thread_local Scratch scratch;
  AttentionPlan& plan = callers_plan;  // the name above is another object in each thread
  plan.make(args, rows, pool.threads());
  float* partials = scratch.reserve<float>(plan.num_partials * args.partial_size());

  auto* attend_to_run = with_cache_format(
      args.cache.dtype, []<class Format>(Format) { return &attend<FloatSegments<Format>>; });
#if STOKER_INTEGER_CACHE
  if (args.cache.is_integer) {
    attend_to_run = &attend<IntegerSegments>;
  }
#endif
  pool.for_each(int(plan.task_starts.size()) - 1, [&](int task) {
    [[maybe_unused]] const FlushToZero flush;
    const SegmentRun* begin = plan.runs.data() + plan.task_starts[task];
    const SegmentRun* end = plan.runs.data() + plan.task_starts[task + 1];
    for (const SegmentRun* run = begin; run < end; ++run) {
      attend_to_run(args, plan, partials, *run, run + 1 < end ? run + 1 : nullptr);
    }
  });
  merge_split_queries(pool, args, plan, partials);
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
