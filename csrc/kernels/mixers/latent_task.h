// One thread's share of attention over latents (see latent_attention.h): a block of lines against a
// range of segments.
#pragma once

#include "kernels/matmul/tile.h"
#include "kernels/mixers/gathered_rows.h"
#include "kernels/mixers/partials.h"

namespace STOKER_MODULE {

constexpr int kLatentPages = 8;  // in a segment: 272 KiB at DeepSeek's widths, which L2 holds
constexpr int kLatentTokens = kLatentPages * kPageTokens;

struct LatentAttention {
  Rows<float> out;
  Rows<const float> queries, rotary_queries;
  RowCache latents, rotary_keys;  // The rotary keys have a width of 0 if there are none.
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
  // Returns the floats in a partial result, which is laid out as in partials.h.
  int partial_size() const { return (value_steps() + 1) * kSide; }
};

// Consecutive lines of one sequence. No line has a longer context than the last.
struct LineBlock {
  int sequence, first_line, lines;
  int tokens;               // in the last line's context
  float* totals = nullptr;  // [line][partial], if threads share the segments

  int segments() const { return std::max(1, ceil_div(tokens, kLatentTokens)); }
  int64_t cost() const { return int64_t(lines) * tokens; }
};

// A run of a block's segments.
struct LatentRange {
  const LineBlock* block;
  int first_segment, end_segment;
  float* partials;  // [segment][line][partial]; null if the range is the whole block
};

// Returns the rows of one cache that a block reads in a segment, which may be none.
inline RowList segment_rows(const LatentAttention& args, const RowCache& cache,
                            const LineBlock& block, int segment) {
  const int first = segment * kLatentTokens;
  return {&cache, args.batch.page_table[block.sequence],
          args.selected.data ? args.selected[block.first_line / args.heads()] : nullptr, first,
          std::min(kLatentTokens, block.tokens - first)};
}

// Prefetches a segment's latents and rotary keys.
struct SegmentPrefetcher {
  RowPrefetcher latents, rotary_keys;

  SegmentPrefetcher(const LatentAttention& args, const LineBlock& block, int segment)
      : latents{segment_rows(args, args.latents, block, segment)},
        rotary_keys{segment_rows(args, args.rotary_keys, block, segment)} {}

  // Goes on until `end` of the segment's tokens are on their way.
  void fetch_until(int end) {
    latents.fetch(end - latents.done);
    if (rotary_keys.rows.cache->width > 0) {
      rotary_keys.fetch(end - rotary_keys.done);
    }
  }
};

// Normalises one line's merged result, and stores it.
__attribute__((noinline)) inline void write_line(const LatentAttention& args, int line,
                                                 const float* total) {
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
class LatentTask {
 public:
  LatentTask(const LatentAttention& args, const LatentRange& range)
      : args_(args),
        range_(range),
        block_(*range.block),
        tiling_{block_.lines},
        key_steps_(args.key_steps()),
        value_steps_(args.value_steps()),
        size_(args.partial_size()),
        ahead_(args, block_, range.first_segment) {
    thread_local Scratch operand_scratch, float_scratch, segment_scratch;
    const size_t lines = block_.lines;
    queries_ = operand_scratch.reserve<Operand>(lines * (key_steps_ + kLatentPages) * kSide);
    weights_ = queries_ + lines * key_steps_ * kSide;
    totals_ = float_scratch.reserve<float>(lines * (size_ + 2));
    factors_ = totals_ + lines * size_;
    keys_ = segment_scratch.reserve<Stored>(size_t(kLatentPages) * (key_steps_ + value_steps_) *
                                            kBlockSize);
    values_ = keys_ + kLatentPages * key_steps_ * kBlockSize;
  }

  void run() {
    for (int tile = 0; tile < tiling_.tiles; ++tile) {
      ahead_.fetch_until((tile + 1) * kLatentTokens / std::max(8, tiling_.tiles));
      const int first = tiling_.first(tile);
      put_lines<Format>(queries_ + first * key_steps_ * kSide, args_, block_.first_line + first,
                        tiling_.height(tile));
    }
    for (int line = 0; line < block_.lines && !range_.partials; ++line) {
      clear_partial(totals_ + line * size_, size_);
    }
    for (segment_ = range_.first_segment; segment_ < range_.end_segment; ++segment_) {
      gather();
      // The next segment arrives during the products, a few tokens for each call of the
      // micro-kernel.
      ahead_ = {args_, block_,
                segment_ + 1 < range_.end_segment ? segment_ + 1 : block_.segments()};
      multiplied_blocks_ = 0;
      for (int tile = 0; tile < tiling_.tiles; ++tile) {
        weigh_tokens(tiling_.first(tile), tiling_.height(tile));
      }
      // A few panels of values stay in the L1 cache while every tile is multiplied by them.
      for (int step = 0; step < value_steps_; step += kMaxPanels) {
        for (int tile = 0; tile < tiling_.tiles; ++tile) {
          add_values(tiling_.first(tile), tiling_.height(tile), step);
        }
      }
    }
    for (int line = 0; line < block_.lines && !range_.partials; ++line) {
      write_line(args_, block_.first_line + line, totals_ + line * size_);
    }
  }

 private:
  using Operand = typename Format::Operand;
  using Stored = typename Format::Stored;

  // These return how many of the segment's tokens, and of its pages, a line of the block sees.
  int visible(int line) const {
    return args_.context(block_.first_line + line) - segment_ * kLatentTokens;
  }
  int pages_of(int line) const {
    return ceil_div(std::clamp(visible(line), 0, kLatentTokens), kPageTokens);
  }
  float* partial(int line) const {
    return range_.partials +
           (size_t(segment_ - range_.first_segment) * block_.lines + line) * size_;
  }

  void gather() {
    const RowList latents = segment_rows(args_, args_.latents, block_, segment_);
    const RowList rotary_keys = segment_rows(args_, args_.rotary_keys, block_, segment_);
    for (int page = 0, first = 0; first < latents.count; ++page, first += kPageTokens) {
      ahead_.fetch_until(first + 2 * kPageTokens);
      Stored* keys = keys_ + page * key_steps_ * kBlockSize;
      gather_page<Format>(keys, latents.from(first), values_ + page * kBlockSize,
                          kLatentPages * kBlockSize);
      if (key_steps_ > value_steps_) {
        gather_page<Format>(keys + value_steps_ * kBlockSize, rotary_keys.from(first));
      }
    }
  }

  // Prefetches the next segment's share of a product of so many blocks.
  void prefetch(int blocks) {
    multiplied_blocks_ += blocks;
    ahead_.fetch_until(multiplied_blocks_ * kPageTokens /
                       (tiling_.tiles * (key_steps_ + value_steps_)));
  }

  // Computes one tile's softmax weights, and merges or stores their largest scores and their sums.
  void weigh_tokens(int first, int height) {
    const int pages = pages_of(first + height - 1);
    alignas(64) float scores[kTileRows * kLatentTokens];
    for (int page = 0, run = panels_for(height); page < pages; page += run) {
      prefetch(run * key_steps_);
      multiply_tile<Format>(
          scores + page * height * kSide, queries_ + first * key_steps_ * kSide, height, key_steps_,
          std::min(run, pages - page),
          CachedBlocks<Format>{keys_ + page * key_steps_ * kBlockSize, key_steps_, 1});
    }
    for (int at = 0, line = first; at < height; ++at, ++line) {
      if (visible(line) <= 0) {
        continue;
      }
      float own[2];
      float* stats = range_.partials ? partial(line) + size_ - kSide : own;
      softmax_segment<Format>(weights_ + first * kLatentTokens + at * kSide, scores + at * kSide,
                              height * kSide, pages, visible(line), stats);
      if (!range_.partials) {
        // This and `add_values` together do exactly what `merge_partial` does.
        float* total = totals_ + (line + 1) * size_ - kSide;
        const float top = std::max(total[0], stats[0]);
        const float kept = factors_[2 * line] = exp2(splat(total[0] - top))[0];
        const float added = factors_[2 * line + 1] = exp2(splat(stats[0] - top))[0];
        total[0] = top;
        total[1] = stats[1] * added + total[1] * kept;
      }
    }
  }

  // Multiplies one tile's weights by a few steps of the values, and merges or stores the result.
  //
  // A line is multiplied only by the pages that it sees. Otherwise a NaN late in a prompt would
  // reach, through weights of zero, the tokens of an earlier page that requests may share.
  void add_values(int first, int height, int first_step) {
    const int steps = std::min(kMaxPanels, value_steps_ - first_step);
    const CachedBlocks<Format> blocks{values_ + first_step * kLatentPages * kBlockSize,
                                      kLatentPages, 1};
    alignas(64) float sums[kMaxPanels * kTileRows * kSide];
    prefetch(steps * kLatentPages);
    const int last_pages = pages_of(first + height - 1);
    for (int at = 0, multiplied_pages = 0; at < height; ++at) {
      const int line = first + at;
      const int pages = multiplied_pages == last_pages ? last_pages : pages_of(line);
      if (pages == 0) {
        continue;
      }
      if (pages != multiplied_pages) {
        multiplied_pages = pages;
        multiply_tile<Format>(sums, weights_ + first * kLatentTokens, height, pages, steps, blocks);
      }
      float* to = (range_.partials ? partial(line) : totals_ + line * size_) + first_step * kSide;
      const Vec kept = splat(factors_[2 * line]);
      const Vec added = splat(factors_[2 * line + 1]);
      const bool merges = !range_.partials;
      for (int step = 0; step < steps; ++step) {
        UNROLLED_FOR (int lane = 0; lane < kSide; lane += kLanes) {
          const Vec sum = load(sums + (step * height + at) * kSide + lane);
          float* place = to + step * kSide + lane;
          store(place, merges ? fma(sum, added, load(place) * kept) : sum);
        }
      }
    }
  }

  const LatentAttention& args_;
  const LatentRange& range_;
  const LineBlock& block_;
  const Tiling tiling_;
  const int key_steps_, value_steps_, size_;
  SegmentPrefetcher ahead_;
  int segment_ = 0;
  int multiplied_blocks_ = 0;  // the blocks that tiles have been multiplied by, in this segment
  Operand* queries_;           // [tile][key step][line][16]
  Operand* weights_;           // [tile][page][line][16]
  float* totals_;              // [line][partial]
  float* factors_;             // [line][2], by which the total and the segment's result are merged
  Stored* keys_;               // [page][key step][block]
  Stored* values_;             // [value step][page][block]
};

}  // namespace STOKER_MODULE
