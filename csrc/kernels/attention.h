// Attention over the paged cache, for any ragged mix of prefill and decode.
//
// The context is cut into segments of 256 tokens at absolute positions. Each segment gets a
// softmax of its own, and a query's segments are folded together in order. One thread may do all
// of that, or several may share the segments; the arithmetic, and so every bit, is the same.
//
// Sparse attention is the same computation. Its context is the row's selection, and each segment of
// that is gathered into a few pages of the thread's own.
#pragma once

#include <utility>

#include "kernels/kv_cache.h"
#include "kernels/pointwise.h"
#include "kernels/row_cache.h"
#include "kernels/tile.h"

namespace STOKER_MODULE {

constexpr int kSegmentPages = 16, kSegmentTokens = kSegmentPages * kPageTokens;
constexpr int kGatheredPages = 4;  // 128 KiB of 512-wide latents, which stays in the L2 cache

struct Attention {
  Rows<float> out;
  Rows<const float> queries;
  KvCache cache;
  Batch batch;
  const int32_t* lasts;  // per row, the last token of the context that it sees, or -1; none falls
  float scale;
  Rows<float> log_sums;               // [rows, heads] log-sum-exp of the scores; may be null
  const RowCache* latents = nullptr;  // if sparse, and then `cache` gives only shapes
  Rows<const int32_t> selected = {};  // per row, the positions that make up its context

  int segment_pages() const { return latents ? kGatheredPages : kSegmentPages; }
  int segments(int row) const { return ceil_div(lasts[row] + 1, segment_pages() * kPageTokens); }
  int group() const { return queries.width / cache.head_dim / cache.heads; }
  // Floats in a partial result: the unnormalised output, then the largest score (in base 2) and
  // the sum of weights in a cache line of their own.
  int partial_size() const { return (cache.steps() + 1) * kSide; }
};

// The queries that read one KV head together: some tokens of a sequence, times the head's group.
struct QueryBlock {
  int sequence, head, first_row, tokens, segments;
  float* partials = nullptr;  // [segment][query][partial], if threads share the segments
};

// Some of a block's segments.
struct Stretch {
  const QueryBlock* block;
  int first_segment, end_segment;
};

inline void clear_partial(float* partial, int size) {
  std::fill_n(partial, size, 0.f);
  partial[size - kSide] = -kInfinity;
}

STOKER_INLINE void fold_partial(float* total, const float* partial, int size) {
  int width = size - kSide;
  float top = std::max(total[width], partial[width]);
  Vec kept = exp2(splat(total[width] - top)), added = exp2(splat(partial[width] - top));
  for (int at = 0; at < width; at += kLanes)
    store(total + at, fma(load(partial + at), added, load(total + at) * kept));
  total[width] = top;
  total[width + 1] = partial[width + 1] * added[0] + total[width + 1] * kept[0];
}

inline void write_output(const Attention& args, const QueryBlock& block, int query,
                         const float* total) {
  float gain = with_cache_format(args.cache.dtype, []<class F>(F) { return F::kGain; });
  int row = block.first_row + query / args.group(), head_dim = args.cache.head_dim;
  int head = block.head * args.group() + query % args.group();
  const float* stats = total + args.partial_size() - kSide;
  const float sum = args.lasts[row] < 0 ? 1 : stats[1] / gain;
  for (int at = 0; at < head_dim; at += kLanes)
    store_first(args.out[row] + head * head_dim + at, load(total + at) / sum, head_dim - at);
  if (args.log_sums.data) args.log_sums[row][head] = stats[0] * kLn2 + std::log(stats[1]);
}

// Turns one query's scores, 16 per page and `stride` apart, into weights laid out the same way.
template <class Format>
STOKER_INLINE void soften(typename Format::Operand* weights, float* scores, int stride, int pages,
                          int visible, float* stats) {
  for (int token = std::max(visible, 0); token < pages * kPageTokens; ++token)
    scores[token / kPageTokens * stride + token % kPageTokens] = -kInfinity;
  Vec tops = splat(-kInfinity), sums = {};
  for (int at = 0; at < pages * stride; at += stride) {
    Vec top = load(scores + at);
    UNROLLED_FOR (int lane = kLanes; lane < kSide; lane += kLanes)
      top = max(top, load(scores + at + lane));
    tops = max(tops, top);
  }
  float top = max_of(tops);
  for (int at = 0; at < pages * stride; at += stride)
    UNROLLED_FOR (int lane = 0; lane < kSide; lane += kLanes) {
      Vec weight = exp2(load(scores + at + lane) - top);
      Format::store_operand(weights + at + lane, weight);
      sums += weight;
    }
  stats[0] = top;
  stats[1] = sum_of(sums);
}

// Fills `pages` with where the keys of a segment's pages are.
template <class Format>
void find_pages(const typename Format::Stored** pages, const Attention& args,
                const QueryBlock& block, int segment) {
  const int32_t* table = args.batch.page_table[block.sequence];
  const int last = args.lasts[block.first_row + block.tokens - 1];
  if (!args.latents) {
    for (int page = 0; page < kSegmentPages; ++page) {
      int index = std::min(segment * kSegmentPages + page, last / kPageTokens);
      pages[page] = args.cache.keys<Format>(table[index], block.head);
    }
  } else if constexpr (!std::is_same_v<Format, Float8>) {
    thread_local Scratch scratch;
    const size_t half = args.cache.half_size();
    auto* keys = scratch.reserve<typename Format::Stored>(kGatheredPages * 2 * half);
    const int32_t* selected = args.selected[block.first_row];
    for (int page = 0; page < kGatheredPages; ++page, keys += 2 * half) {
      int first = (segment * kGatheredPages + page) * kPageTokens;
      pages[page] = keys;
      if (first <= last)
        gather_page<Format>(keys, keys + half, *args.latents, table, last + 1 - first,
                            [&](int at) { return selected[first + at]; });
    }
  }
}

// Lists a segment's blocks in the order that memory delivers them fastest: whole pages, four at
// once.
template <class Format>
void list_blocks(const void** blocks, const Attention& args, const QueryBlock& block, int segment) {
  const typename Format::Stored* pages[kSegmentPages];
  find_pages<Format>(pages, args, block, segment);
  for (int first = 0; first < kSegmentPages; first += 4)
    for (size_t at = 0; at < 2 * args.cache.half_size(); at += kBlockSize)
      UNROLLED_FOR (int page = first; page < first + 4; ++page) *blocks++ = pages[page] + at;
}

// Reading a segment prefetches the next, which at the end is that of the thread's `next` stretch.
template <class Format>
void attend(const Attention& args, const Stretch& stretch, const Stretch& next) {
  using Operand = typename Format::Operand;
  const QueryBlock& block = *stretch.block;
  const KvCache& cache = args.cache;
  const int group = args.group(), steps = cache.steps(), size = args.partial_size();
  const int segment_pages = args.segment_pages();
  const Tiling tiling{block.tokens * group};
  const size_t half = cache.half_size();

  thread_local Scratch operand_scratch, float_scratch, list_scratch;
  auto* coming = list_scratch.reserve<const void*>(2 * kSegmentPages * steps);
  Operand* queries = operand_scratch.reserve<Operand>(size_t(tiling.rows) * steps * kSide);
  float* totals = float_scratch.reserve<float>(size_t(tiling.rows + 2 * kTileRows) * size);
  float *fresh = totals + tiling.rows * size, *mixed = fresh + kTileRows * size;
  alignas(64) float scores[kTileRows * kSegmentTokens];
  alignas(64) Operand weights[kTileRows * kSegmentTokens];

  for (int tile = 0; tile < tiling.tiles; ++tile)
    for (int first = tiling.first(tile), height = tiling.height(tile), at = 0; at < height; ++at) {
      int query = first + at, head = block.head * group + query % group;
      put_operands<Format>(queries + first * steps * kSide, height, at,
                           args.queries[block.first_row + query / group] + head * cache.head_dim,
                           cache.head_dim, args.scale * kLog2E * Format::kGain);
      clear_partial(totals + query * size, size);
    }

  for (int segment = stretch.first_segment; segment < stretch.end_segment; ++segment) {
    const typename Format::Stored* keys[kSegmentPages];
    find_pages<Format>(keys, args, block, segment);
    if (args.latents)
      std::fill_n(coming, 2 * segment_pages * steps, keys[0]);
    else if (segment + 1 < stretch.end_segment)
      list_blocks<Format>(coming, args, block, segment + 1);
    else
      list_blocks<Format>(coming, args, *next.block, next.first_segment);
    for (int tile = 0; tile < tiling.tiles; ++tile) {
      int first = tiling.first(tile), height = tiling.height(tile);
      auto visible = [&](int at) {
        int last = args.lasts[block.first_row + (first + at) / group];
        return last + 1 - segment * segment_pages * kPageTokens;
      };
      auto pages_of = [&](int at) {
        return std::min(segment_pages, ceil_div(visible(at), kPageTokens));
      };
      if (visible(height - 1) <= 0) continue;
      int pages = pages_of(height - 1);
      float* partials =
          block.partials ? block.partials + (size_t(segment) * tiling.rows + first) * size : fresh;

      const void** ahead = coming;
      multiply_tile<Format>(scores, queries + first * steps * kSide, height, steps, pages,
                            [&keys, &ahead](int page, int step) -> Stop<Format> {
                              return {keys[page] + step * kBlockSize, *ahead++};
                            });
      for (int at = 0; at < height; ++at)
        soften<Format>(weights + at * kSide, scores + at * kSide, height * kSide, pages,
                       visible(at), partials + (at + 1) * size - kSide);
      // A tile that spans two pages mixes values once for each. Otherwise a NaN late in a prompt
      // would reach, through weights of zero, an earlier page that other requests may share.
      for (int at = 0, mixed_pages = 0; at < height; ++at) {
        if (visible(at) <= 0) continue;
        ahead = coming + pages * steps;
        if (pages_of(at) != mixed_pages)
          multiply_tile<Format>(mixed, weights, height, mixed_pages = pages_of(at), steps,
                                [&keys, &ahead, half](int step, int page) -> Stop<Format> {
                                  return {keys[page] + half + step * kBlockSize, *ahead++};
                                });
        float* partial = partials + at * size;
        for (int step = 0; step < steps; ++step)
          std::copy_n(mixed + (step * height + at) * kSide, kSide, partial + step * kSide);
        if (!block.partials) fold_partial(totals + (first + at) * size, partial, size);
      }
    }
  }
  if (!block.partials)
    for (int query = 0; query < tiling.rows; ++query)
      write_output(args, block, query, totals + query * size);
}

inline void fold_shared_block(const Attention& args, const QueryBlock& block) {
  thread_local Scratch scratch;
  int size = args.partial_size(), queries = block.tokens * args.group();
  float* total = scratch.reserve<float>(size);
  for (int query = 0; query < queries; ++query) {
    clear_partial(total, size);
    int segments = args.segments(block.first_row + query / args.group());
    for (int segment = 0; segment < segments; ++segment)
      fold_partial(total, block.partials + (size_t(segment) * queries + query) * size, size);
    write_output(args, block, query, total);
  }
}

// Costliest first, so that the threads finish on small tasks.
inline std::vector<QueryBlock> query_blocks(const Attention& args, int rows) {
  constexpr int kBlockQueries = 96;  // enough to make reading a segment cheap beside using it
  int most = args.latents ? 1 : std::max(1, kBlockQueries / args.group());
  std::vector<QueryBlock> blocks;
  const int32_t* starts = args.batch.starts;
  for (int sequence = 0; starts[sequence] < rows; ++sequence)
    for (int head = 0; head < args.cache.heads; ++head)
      for (int row = starts[sequence], end = starts[sequence + 1]; row < end; row += most) {
        int tokens = std::min(most, end - row);
        int segments = std::max(1, args.segments(row + tokens - 1));
        blocks.push_back({sequence, head, row, tokens, segments});
      }
  std::stable_sort(blocks.begin(), blocks.end(), [](const QueryBlock& a, const QueryBlock& b) {
    return a.tokens * a.segments > b.tokens * b.segments;
  });
  return blocks;
}

inline void attention(Pool& pool, int rows, const Attention& args) {
  constexpr size_t kMostPartialFloats = 4 << 20;
  std::vector<QueryBlock> blocks = query_blocks(args, rows);
  int64_t left = 0;  // tokens times segments
  for (const QueryBlock& block : blocks) left += block.tokens * block.segments;
  const int64_t least = left / (32 * pool.threads());

  // A task is a run of stretches. Tasks start long, so that memory streams, and shrink, so that the
  // threads finish together. A block too large for one task, as a long decode is, is cut.
  std::vector<Stretch> stretches;
  std::vector<int> firsts;                             // each task's first stretch
  std::vector<std::pair<QueryBlock*, size_t>> shared;  // with its offset among the partials
  size_t floats = 0;
  int64_t room = 0;  // in the last task
  auto task_cost = [&] { return std::max(least, left / (2 * pool.threads())); };
  for (QueryBlock& block : blocks) {
    size_t needed = size_t(block.segments) * block.tokens * args.group() * args.partial_size();
    const bool cut = block.segments > 1 && block.tokens * block.segments > task_cost() &&
                     floats + needed <= kMostPartialFloats;
    if (cut) shared.emplace_back(&block, std::exchange(floats, floats + needed));
    for (int segment = 0, span = block.segments; segment < block.segments; segment += span) {
      if (room < block.tokens * (cut ? 1 : span))
        firsts.push_back(int(stretches.size())), room = task_cost();
      if (cut) span = int(std::clamp<int64_t>(room / block.tokens, 1, block.segments - segment));
      stretches.push_back({&block, segment, segment + span});
      room -= block.tokens * span, left -= block.tokens * span;
    }
  }
  firsts.push_back(int(stretches.size()));
  thread_local Scratch scratch;
  float* partials = scratch.reserve<float>(floats);
  for (auto [block, offset] : shared) block->partials = partials + offset;

  with_cache_format(args.cache.dtype, [&]<class Format>(Format) {
    pool.for_each(int(firsts.size()) - 1, [&](int task) {
      for (int at = firsts[task], last = firsts[task + 1] - 1; at <= last; ++at)
        attend<Format>(args, stretches[at], stretches[std::min(at + 1, last)]);
    });
  });
  pool.for_each(int(shared.size()), [&](int at) { fold_shared_block(args, *shared[at].first); });
}

// `parts` holds the results of one rank after another, from `first` on.
inline void merge_attention(Pool& pool, int rows, Rows<float> out, Rows<const float> parts,
                            Rows<const float> log_sums, int heads, int first) {
  const int dim = out.width / heads, ranks = log_sums.width / heads;
  for_rows(pool, rows, parts.width, [&](int row) {
    for (int head = 0; head < heads; ++head) {
      auto log_sum = [&](int rank) { return log_sums[row][rank * heads + head]; };
      float top = -kInfinity, total = 0, *to = out[row] + head * dim;
      for (int rank = 0; rank < ranks; ++rank) top = std::max(top, log_sum(rank));
      for (int rank = 0; rank < ranks; ++rank) total += std::exp(log_sum(rank) - top);
      for (int part = 0; part * out.width < parts.width; ++part) {
        const float share = std::exp(log_sum(first + part) - top) / total;
        const float* from = parts[row] + part * out.width + head * dim;
        for (int at = 0; at < dim; ++at) to[at] = from[at] * share + (part ? to[at] : 0.f);
      }
    }
  });
}

}  // namespace STOKER_MODULE
