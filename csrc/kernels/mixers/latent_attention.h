// Multi-head latent attention (MLA), dense or sparse, in its absorbed form.
//
// Every head attends to the same cached latents, which are both keys and values. With RoPE, a key
// goes on with a rotary part, from a cache of its own. A "line" is one query: a pair of a row and a
// head.
//
// The context is cut into segments of 128 tokens at absolute positions, or at absolute places in a
// selection. A segment is gathered into the thread's scratch memory once for a whole block of
// lines, and both products then run on the micro-kernel in matmul/tile.h. Each segment gets a
// softmax of its own, and a line's partial results are merged in order. So every bit is the same
// however this file shares the lines and the segments among threads.
#pragma once

#include <span>
#include <utility>

#include "kernels/mixers/latent_task.h"
#include "kernels/mixers/room.h"

namespace STOKER_MODULE {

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
  if (range.end_segment == block.segments()) {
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
        blocks.push_back({sequence, line, lines, args.context(line + lines - 1)});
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

// Cuts the batch into blocks that have a segment for every thread, if that is possible.
//
// A block has all of a row's heads, so that a decode reads each latent once. Only a batch with too
// few segments is also divided by heads.
inline std::vector<LineBlock> blocks_for_threads(const LatentAttention& args, int rows,
                                                 int threads) {
  constexpr int kBlockLines = 128;  // enough to make gathering a segment cheap beside using it
  constexpr int kMinLines = 8;      // With fewer, a task is mostly that gathering.
  const int max_lines = std::max(kBlockLines, args.heads());
  std::vector<LineBlock> blocks = line_blocks(args, rows, max_lines);
  const int64_t thread_lines = total_cost(blocks) / (int64_t(threads) * kLatentTokens);
  if (threads == 1 || thread_lines >= max_lines) {
    return blocks;
  }
  const int lines = std::max(kMinLines, int(thread_lines));
  const int parts = ceil_div(args.heads(), lines);  // of a row, which are made even
  return line_blocks(args, rows, parts > 1 ? ceil_div(args.heads(), parts) : lines);
}

// Runs some tasks, and then merges those that are parts of split blocks, line by line.
inline void run_latent_wave(Pool& pool, const LatentAttention& args, std::span<LatentRange> tasks) {
  auto floats_of = [&](const LatentRange& task) -> size_t {
    const size_t segments = task.end_segment - task.first_segment;
    return task.block->totals ? segments * task.block->lines * args.partial_size() : 0;
  };
  size_t floats = 0;
  for (const LatentRange& task : tasks) {
    floats += floats_of(task);
  }
  thread_local Scratch scratch;
  float* partials = scratch.reserve<float>(with_room(floats));
  std::vector<LatentRange> merged;  // for each split block, all of its tasks in this wave
  for (LatentRange& task : tasks) {
    if (!task.block->totals) {
      continue;
    }
    task.partials = std::exchange(partials, partials + floats_of(task));
    if (merged.empty() || merged.back().block != task.block) {
      merged.push_back(task);
    }
    merged.back().end_segment = task.end_segment;
  }
  with_format(args.latents.dtype, [&]<class Format>(Format) {
    pool.for_each(int(tasks.size()), [&](int at) { LatentTask<Format>(args, tasks[at]).run(); });
  });

  std::vector<std::pair<const LatentRange*, int>> lines;
  for (const LatentRange& range : merged) {
    for (int line = 0; line < range.block->lines; ++line) {
      lines.emplace_back(&range, line);
    }
  }
  pool.for_ranges(int(lines.size()), [&](int begin, int end) {
    for (int at = begin; at < end; ++at) {
      merge_latent_range(args, *lines[at].first, lines[at].second);
    }
  });
}

inline void latent_attention(Pool& pool, int rows, const LatentAttention& args) {
  const int threads = pool.threads();
  std::vector<LineBlock> blocks = blocks_for_threads(args, rows, threads);
  const int count = int(blocks.size());
  const int64_t thread_cost = total_cost(blocks) / threads;

  // A block is split into its segments if it is too large for one task, as a long decode is, or if
  // it would leave most threads idle after a few rounds of whole blocks.
  std::vector<LatentRange> tasks;
  std::vector<LineBlock*> split_blocks;
  int split_lines = 0;
  int most_lines = 1;
  for (int at = 0; at < count; ++at) {
    LineBlock& block = blocks[at];
    const bool is_left_over = count < 8 * threads && at >= count - count % threads;
    if (threads > 1 && block.segments() > 1 && (block.cost() > thread_cost / 2 || is_left_over)) {
      split_blocks.push_back(&block);
      split_lines += block.lines;
      most_lines = std::max(most_lines, block.lines);
    } else {
      tasks.push_back({&block, 0, block.segments(), nullptr});
    }
  }
  const size_t whole_blocks = tasks.size();
  const size_t size = args.partial_size();
  thread_local Scratch scratch;
  float* totals = scratch.reserve<float>(split_lines * size);
  for (LineBlock* block : split_blocks) {
    block->totals = std::exchange(totals, totals + block->lines * size);
    // A last segment of a few tokens, such as a selection's incomplete pool, joins the one before.
    const int parts = ceil_div(block->tokens - kPageTokens, kLatentTokens);
    for (int part = 0; part < parts; ++part) {
      tasks.push_back({block, part, part + 1 < parts ? part + 1 : block->segments(), nullptr});
    }
  }

  // Segments are computed in groups ("waves"), so that the memory for partial results is bounded. A
  // wave has the same number of them for each thread.
  const size_t thread_floats = std::max((4 << 20) / threads, 256 << 10);
  const size_t wave_tasks = threads * std::max<size_t>(1, thread_floats / (most_lines * size));
  for (size_t first = 0, end = whole_blocks; first < tasks.size(); first = end) {
    end = std::min(tasks.size(), end + wave_tasks);
    run_latent_wave(pool, args, std::span(tasks).subspan(first, end - first));
  }
}

}  // namespace STOKER_MODULE
