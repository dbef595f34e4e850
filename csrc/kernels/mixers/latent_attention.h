// Multi-head latent attention (MLA) with RoPE, dense or sparse, in its absorbed form.
//
// Every head attends to the same cached latents, which are both keys and values. A key goes on with
// a rotary part, from a cache of its own. A "line" is one query: a pair of a row and a head.
//
// The context is cut into segments of 128 tokens at absolute positions, or at absolute places in a
// selection. A segment is gathered into the thread's scratch memory once for a whole block of
// lines, and both products then run on the micro-kernel in matmul/tile.h. As in attention.h, each
// segment gets a softmax of its own, and a line's partial results are merged in order. So every bit
// is the same however the lines and the segments are shared among threads.
#pragma once

#include <utility>

#include "kernels/matmul/tile.h"
#include "kernels/mixers/partials.h"
#include "kernels/mixers/row_cache.h"

namespace STOKER_MODULE {

constexpr int kLatentPages = 8;  // in a segment: 272 KiB at DeepSeek's widths, which L2 holds
constexpr int kLatentTokens = kLatentPages * kPageTokens;

struct LatentAttention {
  Rows<float> out;
  Rows<const float> queries, rotary_queries;
  RowCache latents, rotary_keys;
  Batch batch;
  // For each row, the index of the last context token that it sees, or -1 if it sees none.
  const int32_t* lasts;
  Rows<const int32_t> selected;  // per row, the positions that make up its context; null if dense
  float scale;
  Rows<float> log_sums;  // [rows, heads] log-sum-exp of the scores; may be null

  int heads() const { return queries.width / latents.width; }
  int value_steps() const { return latents.padded() / kSide; }
  int key_steps() const { return value_steps() + rotary_keys.padded() / kSide; }
  int context(int line) const { return lasts[line / heads()] + 1; }  // in tokens
  int segments(int line) const { return ceil_div(context(line), kLatentTokens); }
  // Returns the floats in a partial result, which is laid out as in attention.h.
  int partial_size() const { return (value_steps() + 1) * kSide; }
};

// Consecutive lines of one sequence. No line has a longer context than the last.
struct LineBlock {
  int sequence, first_line, lines, segments;
  float* totals = nullptr;  // [line][partial], if threads share the segments

  int64_t cost() const { return int64_t(lines) * segments; }
};

// A run of a block's segments.
struct LatentRange {
  const LineBlock* block;
  int first_segment, end_segment;
  float* partials;  // [segment][line][partial]; null if the range is the whole block
};

// Gathers a segment into `keys`, which is [page][key step][block], and `values`, which is
// [page][value step][block].
template <class Format>
void gather_segment(typename Format::Stored* keys, typename Format::Stored* values,
                    const LatentAttention& args, const LineBlock& block, int segment) {
  const int32_t* table = args.batch.page_table[block.sequence];
  const int row = block.first_line / args.heads();
  const int32_t* selected = args.selected.data ? args.selected[row] : nullptr;
  const int context = args.context(block.first_line + block.lines - 1);
  const int end = std::min(context, (segment + 1) * kLatentTokens);
  const int value_size = args.value_steps() * kBlockSize;
  for (int first = segment * kLatentTokens; first < end; first += kPageTokens) {
    auto index_of = [=](int at) { return selected ? selected[first + at] : first + at; };
    gather_page<Format>(keys, values, args.latents, table, context - first, index_of);
    if (args.rotary_keys.width > 0) {
      gather_page<Format>(keys + value_size, nullptr, args.rotary_keys, table, context - first,
                          index_of);
    }
    keys += args.key_steps() * kBlockSize;
    values += value_size;
  }
}

// Normalises one line's merged result, and stores it.
inline void write_line(const LatentAttention& args, int line, const float* total) {
  const int row = line / args.heads();
  const int head = line % args.heads();
  const int width = args.latents.width;
  const float* stats = total + args.partial_size() - kSide;
  const float sum = args.context(line) > 0 ? stats[1] : 1;
  for (int at = 0; at < width; at += kLanes) {
    store_first(args.out[row] + head * width + at, load(total + at) / sum, width - at);
  }
  if (args.log_sums.data) {
    args.log_sums[row][head] = stats[0] * kLn2 + std::log(stats[1]);
  }
}

// Writes one tile's queries as operands: each line's latent part, and then its rotary part.
template <class Format>
void put_lines(typename Format::Operand* tile, const LatentAttention& args, int first_line,
               int height) {
  const float scale = args.scale * kLog2E;
  const int width = args.latents.width;
  const int rotary_width = args.rotary_keys.width;
  for (int at = 0; at < height; ++at) {
    const int row = (first_line + at) / args.heads();
    const int head = (first_line + at) % args.heads();
    put_operands<Format>(tile, height, at, args.queries[row] + head * width, width, scale);
    put_operands<Format>(tile + args.value_steps() * height * kSide, height, at,
                         args.rotary_queries[row] + head * rotary_width, rotary_width, scale);
  }
}

// Computes one range of segments. It leaves their partial results, or else the block's output.
template <class Format>
void attend_to_latents(const LatentAttention& args, const LatentRange& range) {
  using Operand = typename Format::Operand;
  const LineBlock& block = *range.block;
  const int key_steps = args.key_steps();
  const int value_steps = args.value_steps();
  const int size = args.partial_size();
  const Tiling tiling{block.lines};

  thread_local Scratch operand_scratch, float_scratch, segment_scratch;
  Operand* queries = operand_scratch.reserve<Operand>(size_t(block.lines) * key_steps * kSide);
  float* totals = float_scratch.reserve<float>(size_t(block.lines + 2 * kTileRows) * size);
  float* own_partials = totals + block.lines * size;
  float* weighted_values = own_partials + kTileRows * size;
  auto* keys = segment_scratch.reserve<typename Format::Stored>(
      size_t(kLatentPages) * (key_steps + value_steps) * kBlockSize);
  auto* values = keys + kLatentPages * key_steps * kBlockSize;
  const CachedBlocks<Format> key_blocks{keys, key_steps, 1};
  const CachedBlocks<Format> value_blocks{values, 1, value_steps};
  alignas(64) float scores[kTileRows * kLatentTokens];
  alignas(64) Operand weights[kTileRows * kLatentTokens];

  for (int tile = 0; tile < tiling.tiles; ++tile) {
    const int first = tiling.first(tile);
    put_lines<Format>(queries + first * key_steps * kSide, args, block.first_line + first,
                      tiling.height(tile));
  }
  for (int line = 0; line < block.lines && !range.partials; ++line) {
    clear_partial(totals + line * size, size);
  }

  for (int segment = range.first_segment; segment < range.end_segment; ++segment) {
    gather_segment<Format>(keys, values, args, block, segment);
    for (int tile = 0; tile < tiling.tiles; ++tile) {
      const int first = tiling.first(tile);
      const int height = tiling.height(tile);
      auto visible = [&](int at) {
        return args.context(block.first_line + first + at) - segment * kLatentTokens;
      };
      auto pages_of = [&](int at) {
        return std::min(kLatentPages, ceil_div(visible(at), kPageTokens));
      };
      if (visible(height - 1) <= 0) {
        continue;
      }
      const int pages = pages_of(height - 1);
      const size_t place = size_t(segment - range.first_segment) * block.lines + first;
      float* partials = range.partials ? range.partials + place * size : own_partials;

      multiply_tile<Format>(scores, queries + first * key_steps * kSide, height, key_steps, pages,
                            key_blocks);
      for (int at = 0; at < height; ++at) {
        softmax_segment<Format>(weights + at * kSide, scores + at * kSide, height * kSide, pages,
                                visible(at), partials + (at + 1) * size - kSide);
      }
      // A line is multiplied only by the pages that it sees. Otherwise a NaN late in a prompt would
      // reach, through weights of zero, the tokens of an earlier page that requests may share.
      for (int at = 0, weighted_pages = 0; at < height; ++at) {
        if (visible(at) <= 0) {
          continue;
        }
        if (pages_of(at) != weighted_pages) {
          weighted_pages = pages_of(at);
          multiply_tile<Format>(weighted_values, weights, height, weighted_pages, value_steps,
                                value_blocks);
        }
        float* partial = partials + at * size;
        for (int step = 0; step < value_steps; ++step) {
          std::copy_n(weighted_values + (step * height + at) * kSide, kSide,
                      partial + step * kSide);
        }
        if (!range.partials) {
          merge_partial(totals + (first + at) * size, partial, size);
        }
      }
    }
  }
  for (int line = 0; line < block.lines && !range.partials; ++line) {
    write_line(args, block.first_line + line, totals + line * size);
  }
}

// Merges one line's partial results from a range of a split block into that block's totals. After
// the block's last range, it stores the output.
inline void merge_latent_range(const LatentAttention& args, const LatentRange& range, int line) {
  const LineBlock& block = *range.block;
  const int size = args.partial_size();
  float* total = block.totals + size_t(line) * size;
  if (range.first_segment == 0) {
    clear_partial(total, size);
  }
  const int end = std::min(range.end_segment, args.segments(block.first_line + line));
  for (int at = 0; at < end - range.first_segment; ++at) {
    merge_partial(total, range.partials + (size_t(at) * block.lines + line) * size, size);
  }
  if (range.end_segment == block.segments) {
    write_line(args, block.first_line + line, total);
  }
}

// Cuts the batch into blocks of at most `max_lines`. The costliest come first, so that the threads
// finish on small tasks.
inline std::vector<LineBlock> line_blocks(const LatentAttention& args, int rows, int max_lines) {
  const int heads = args.heads();
  // Rows with selections of their own have nothing to gather together.
  const int max_rows = args.selected.data ? 1 : std::max(1, max_lines / heads);
  std::vector<LineBlock> blocks;
  const int32_t* starts = args.batch.starts;
  for (int sequence = 0; starts[sequence] < rows; ++sequence) {
    for (int row = starts[sequence]; row < starts[sequence + 1]; row += max_rows) {
      const int end = std::min(row + max_rows, starts[sequence + 1]) * heads;
      for (int line = row * heads; line < end; line += max_lines) {
        const int lines = std::min(max_lines, end - line);
        blocks.push_back({sequence, line, lines, std::max(1, args.segments(line + lines - 1))});
      }
    }
  }
  std::stable_sort(blocks.begin(), blocks.end(),
                   [](const LineBlock& a, const LineBlock& b) { return a.cost() > b.cost(); });
  return blocks;
}

inline int64_t total_cost(const std::vector<LineBlock>& blocks) {
  int64_t cost = 0;
  for (const LineBlock& block : blocks) {
    cost += block.cost();
  }
  return cost;
}

inline void latent_attention(Pool& pool, int rows, const LatentAttention& args) {
  constexpr int kBlockLines = 128;  // enough to make gathering a segment cheap beside using it
  constexpr size_t kWaveFloats = 4 << 20;
  const size_t size = args.partial_size();

  // A block has all of a row's heads, so that a decode reads each latent once. Only a context with
  // too few segments to give every thread one is also divided by heads.
  const int max_lines = std::max(kBlockLines, args.heads());
  std::vector<LineBlock> blocks = line_blocks(args, rows, max_lines);
  const int64_t thread_cost = total_cost(blocks) / pool.threads();
  if (thread_cost < max_lines) {
    blocks = line_blocks(args, rows, round_up(int(thread_cost) + 1, kTileRows));
  }

  // A block that is too large for one task, as a decode with a long context is, is split into its
  // segments. Those are computed in groups ("waves"), so that the memory for partials is bounded.
  auto is_split = [&](const LineBlock& block) {
    return pool.threads() > 1 && block.segments > 1 && 2 * block.cost() > thread_cost;
  };
  size_t total_floats = 0;
  size_t partial_floats = 0;
  for (const LineBlock& block : blocks) {
    if (is_split(block)) {
      total_floats += block.lines * size;
      partial_floats += block.cost() * size;
    }
  }
  const size_t capacity = std::min(partial_floats, std::max(kWaveFloats, total_floats));
  thread_local Scratch scratch;
  float* const wave_memory = scratch.reserve<float>(capacity + total_floats);
  float* next_totals = wave_memory + capacity;

  std::vector<LatentRange> tasks, split_ranges;
  size_t used = 0;
  auto run_wave = [&] {
    with_format(args.latents.dtype, [&]<class Format>(Format) {
      pool.for_each(int(tasks.size()), [&](int at) { attend_to_latents<Format>(args, tasks[at]); });
    });
    std::vector<std::pair<const LatentRange*, int>> lines;
    for (const LatentRange& range : split_ranges) {
      for (int line = 0; line < range.block->lines; ++line) {
        lines.emplace_back(&range, line);
      }
    }
    pool.for_ranges(int(lines.size()), [&](int begin, int end) {
      for (int at = begin; at < end; ++at) {
        merge_latent_range(args, *lines[at].first, lines[at].second);
      }
    });
    tasks.clear();
    split_ranges.clear();
    used = 0;
  };
  for (const LineBlock& block : blocks) {
    if (!is_split(block)) {
      tasks.push_back({&block, 0, block.segments, nullptr});
    }
  }
  for (LineBlock& block : blocks) {
    if (!is_split(block)) {
      continue;
    }
    const size_t segment_floats = block.lines * size;
    block.totals = std::exchange(next_totals, next_totals + segment_floats);
    for (int segment = 0; segment < block.segments; ++segment) {
      if (used + segment_floats > capacity) {
        run_wave();
      }
      tasks.push_back({&block, segment, segment + 1, wave_memory + used});
      if (segment == 0 || used == 0) {
        split_ranges.push_back(tasks.back());
      }
      split_ranges.back().end_segment = segment + 1;
      used += segment_floats;
    }
  }
  run_wave();
}

}  // namespace STOKER_MODULE
