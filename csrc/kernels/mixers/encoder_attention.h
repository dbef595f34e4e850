// An encoder's attention: bidirectional, over packed sequences, and with no cache.
//
// A chunk is up to 256 consecutive rows of one sequence. For each of its heads, a thread takes the
// keys and values that the chunk sees a segment at a time, lays them out as blocks in the thread's
// scratch memory, and adds them to each row's online softmax. Chunks and segments are counted from
// the sequence's own first row, so no bit depends on the other sequences or on the threads.
//
// Both products run on the micro-kernel in matmul/tile.h, with the queries as the tile's rows.
#pragma once

#include "kernels/matmul/tile.h"
#include "simd/transpose.h"

namespace STOKER_MODULE {

struct EncoderAttention {
  Rows<float> out;
  Rows<const float> queries, keys, values;
  const int32_t* starts;  // each sequence's first row, and then the number of rows
  int max_sequences;
  int head_dim;
  float scale;
  int window;  // a row sees the rows that are at most this far from it
};

// The rows of a sequence that are computed together. `first` counts from the sequence's `start`.
struct QueryChunk {
  int start, length;  // of the sequence
  int first, rows;
};

// Computes one head of one chunk. `Format` is Float32, or Bfloat16 if it has a dot product.
template <class Format>
class ChunkAttention {
  using Element = typename Format::Stored;
  static_assert(std::is_same_v<Element, typename Format::Operand>);

 public:
  static constexpr int kChunkRows = 256;
  static constexpr int kSegmentKeys = 256;

  ChunkAttention(const EncoderAttention& args, const QueryChunk& chunk, int head, bool has_next)
      : args_(args),
        chunk_(chunk),
        has_next_(has_next),
        column_(head * args.head_dim),
        key_column_(head / (args.queries.width / args.keys.width) * args.head_dim) {
    thread_local Scratch elements, floats;
    queries_ = elements.reserve<Element>((kChunkRows + 2 * kSegmentKeys + kSide) * width_);
    keys_ = queries_ + kChunkRows * width_;
    values_ = keys_ + kSegmentKeys * width_;
    lines_ = values_ + kSegmentKeys * width_;
    totals_ = floats.reserve<float>((kChunkRows + kTileRows) * width_);
    partial_ = totals_ + kChunkRows * width_;
  }

  void run() {
    const int begin = first_key(0);
    const int end = end_key(chunk_.rows - 1);
    put_queries();
    for (int segment = begin; segment < end; segment += kSegmentKeys) {
      const int count = std::min(kSegmentKeys, end - segment);
      for (int at = 0; at < count; at += kSide) {
        put_keys_and_values(at / kSide, chunk_.start + segment + at, std::min(kSide, count - at));
      }
      for (int tile = 0; tile < tiling_.tiles; ++tile) {
        add_segment(tiling_.first(tile), tiling_.height(tile), segment, count);
      }
    }
    write_outputs();
  }

 private:
  // These bound the keys that a row of the chunk sees, counted from the sequence's start.
  int first_key(int row) const { return std::max(0, chunk_.first + row - args_.window); }
  int end_key(int row) const {
    return std::min(chunk_.length, chunk_.first + row + args_.window + 1);
  }

  // Converts the queries, scaled so that scores are in base 2, and starts each row's softmax.
  void put_queries() {
    for (int tile = 0; tile < tiling_.tiles; ++tile) {
      const int first = tiling_.first(tile);
      const int height = tiling_.height(tile);
      for (int row = 0; row < height; ++row) {
        const float* query = args_.queries[chunk_.start + chunk_.first + first + row] + column_;
        put_operands<Format>(queries_ + first * width_, height, row, query, args_.head_dim,
                             args_.scale * kLog2E);
      }
    }
    std::fill_n(totals_, chunk_.rows * width_, 0.f);
    std::fill_n(weight_sums_, round_up(chunk_.rows, kLanes), Vec{});
    // With a finite start, a segment in which a row sees nothing yields no inf - inf.
    std::fill_n(tops_, chunk_.rows + kSide, std::numeric_limits<float>::lowest());
  }

  // Converts one head of `count` rows to the 16 `lines_`. The others are zero, since what follows a
  // sequence may be NaN, which a weight of zero does not cancel.
  STOKER_INLINE void put_lines(Rows<const float> rows, int count) {
    for (int line = 0; line < count; ++line) {
      put_operands<Format>(lines_ + line * width_, 1, 0, rows[line], args_.head_dim);
    }
    std::fill(lines_ + count * width_, lines_ + kSide * width_, Element{});
  }

  // Stores `count` tokens from `row` on as one group of 16. Keys and values are both [group][step].
  // The inputs of a key's block are dimensions, and those of a value's block are tokens.
  void put_keys_and_values(int group, int row, int count) {
    const Element* lines[kSide];
    for (int line = 0; line < kSide; ++line) {
      lines[line] = lines_ + line * width_;
    }
    put_lines(args_.keys.from(row, key_column_), count);
    transpose_lines<Format>(keys_ + group * steps_ * kBlockSize, lines, steps_);

    put_lines(args_.values.from(row, key_column_), count);
    for (int step = 0; step < steps_; ++step) {
      Element* block = values_ + (group * steps_ + step) * kBlockSize;
      UNROLLED_FOR (int turn = 0; turn < Format::kTurns; ++turn) {
        UNROLLED_FOR (int lane = 0; lane < kSide; lane += kLanes) {
          const int at = step * kSide + lane;
          if constexpr (sizeof(Element) == sizeof(float)) {
            store(block + Format::index(turn, lane), load(lines[turn] + at));
          } else {
            Words even = __builtin_convertvector(load<Halves>(lines[2 * turn] + at), Words);
            Words odd = __builtin_convertvector(load<Halves>(lines[2 * turn + 1] + at), Words);
            store(block + Format::index(2 * turn, lane), even | odd << 16);
          }
        }
      }
    }
  }

  // Adds the `count` keys from `segment` on to the softmax of a tile's rows.
  void add_segment(int first, int height, int segment, int count) {
    const int first_group = std::max(0, first_key(first) - segment) / kSide;
    const int end = std::min(count, end_key(first + height - 1) - segment);
    const int groups = ceil_div(end, kSide) - first_group;
    if (groups <= 0) {
      return;
    }
    const int stride = height * kSide;  // from one group's scores to the next
    const int size = steps_ * kBlockSize;
    multiply_tile<Format>(scores_, queries_ + first * width_, height, steps_, groups,
                          CachedBlocks<Format>{keys_ + first_group * size, steps_, 1});

    const int origin = segment + first_group * kSide;
    Vec largest[kSide];
    for (int row = 0; row < height; ++row) {
      float* own = scores_ + row * kSide;
      mask_outside(own, stride, groups, first_key(first + row) - origin,
                   end_key(first + row) - origin);
      Vec top = splat(-kInfinity);
      for (int at = 0; at < groups * stride; at += stride) {
        UNROLLED_FOR (int lane = 0; lane < kSide; lane += kLanes) {
          top = max(top, load(own + at + lane));
        }
      }
      largest[row] = top;
    }
    // The rows after the tile's keep their tops.
    std::fill(largest + height, largest + kSide, splat(-kInfinity));
    alignas(64) float kept[kSide];  // the factor on what each row has summed so far
    auto larger = [](Vec a, Vec b) STOKER_INLINE_LAMBDA { return max(a, b); };
    UNROLLED_FOR (int row = 0; row < kTileRows; row += kLanes) {
      const Vec previous = load(tops_ + first + row);
      const Vec tops = max(previous, reduce_each(largest + row, larger));
      store(tops_ + first + row, tops);
      store(kept + row, exp2(previous - tops));
    }
    for (int row = 0; row < height; ++row) {
      if (has_next_) {
        prefetch_next_head(first + row);
      }
      const Vec top = splat(tops_[first + row]);
      Vec sums = weight_sums_[first + row] * kept[row];
      for (int at = row * kSide; at < groups * stride; at += stride) {
        UNROLLED_FOR (int lane = 0; lane < kSide; lane += kLanes) {
          const Vec weight = exp2(load(scores_ + at + lane) - top);
          Format::store_operand(weights_ + at + lane, weight);
          sums += weight;
        }
      }
      weight_sums_[first + row] = sums;
    }

    multiply_tile<Format>(partial_, weights_, height, groups, steps_,
                          CachedBlocks<Format>{values_ + first_group * size, 1, steps_});
    for (int row = 0; row < height; ++row) {
      for (int step = 0; step < steps_; ++step) {
        UNROLLED_FOR (int lane = 0; lane < kSide; lane += kLanes) {
          float* total = totals_ + (first + row) * width_ + step * kSide + lane;
          const Vec added = load(partial_ + step * stride + row * kSide + lane);
          store(total, fma(load(total), splat(kept[row]), added));
        }
      }
    }
  }

  void write_outputs() {
    auto add = [](Vec a, Vec b) STOKER_INLINE_LAMBDA { return a + b; };
    for (int first = 0; first < chunk_.rows; first += kLanes) {
      alignas(64) float inverses[kLanes];
      store(inverses, 1 / reduce_each(weight_sums_ + first, add));
      for (int row = first; row < std::min(chunk_.rows, first + kLanes); ++row) {
        float* to = args_.out[chunk_.start + chunk_.first + row] + column_;
        for (int at = 0; at < args_.head_dim; at += kLanes) {
          const Vec total = load(totals_ + row * width_ + at);
          store_first(to + at, total * inverses[row - first], args_.head_dim - at);
        }
      }
    }
  }

  // Prefetches what the next head reads and writes of one row. A head is only a few cache lines of
  // each row, which is a pattern that the processor does not prefetch itself.
  STOKER_INLINE void prefetch_next_head(int row) const {
    const int at = chunk_.start + chunk_.first + row;
    for (int next = args_.head_dim; next < 2 * args_.head_dim; next += 64 / sizeof(float)) {
      __builtin_prefetch(args_.queries[at] + column_ + next, 0, 2);
      __builtin_prefetch(args_.keys[at] + key_column_ + next, 0, 2);
      __builtin_prefetch(args_.values[at] + key_column_ + next, 0, 2);
      __builtin_prefetch(args_.out[at] + column_ + next, 0, 2);
    }
  }

  // Sets one row's scores to -inf, except for the keys from `begin` to `end`.
  static STOKER_INLINE void mask_outside(float* scores, int stride, int groups, int begin,
                                         int end) {
    auto mask_group = [&](int group) STOKER_INLINE_LAMBDA {
      static constexpr int32_t kPlaces[kSide] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                 8, 9, 10, 11, 12, 13, 14, 15};
      UNROLLED_FOR (int lane = 0; lane < kSide; lane += kLanes) {
        const Ints keys = load<Ints>(kPlaces + lane) + group * kSide;
        float* at = scores + group * stride + lane;
        Vec value = keys < begin ? splat(-kInfinity) : load(at);
        store(at, keys < end ? value : splat(-kInfinity));
      }
    };
    for (int group = 0; group < groups && group * kSide < begin; ++group) {
      mask_group(group);
    }
    for (int group = std::max(0, end) / kSide; group < groups; ++group) {
      mask_group(group);
    }
  }

  const EncoderAttention args_;
  const QueryChunk chunk_;
  const bool has_next_;  // whether this thread goes on to the next head
  const int column_, key_column_;
  const int steps_ = ceil_div(args_.head_dim, kSide);
  const int width_ = steps_ * kSide;
  const Tiling tiling_{chunk_.rows};
  Element *queries_, *keys_, *values_, *lines_;
  float* totals_;   // [row][width]: the values, summed by their unnormalised weights
  float* partial_;  // [step][height][16]: one segment's part of a tile's totals
  // Each row's largest score so far, and its sum of weights, which stays spread over the lanes.
  float tops_[kChunkRows + kSide];
  Vec weight_sums_[kChunkRows];
  // One tile's scores for a segment, and their softmax weights. Both are [group][height][16].
  alignas(64) float scores_[kSegmentKeys * kTileRows];
  alignas(64) Element weights_[kSegmentKeys * kTileRows];
};

template <class Format>
void attend_in_chunks(Pool& pool, int rows, const EncoderAttention& args) {
  constexpr int kRows = ChunkAttention<Format>::kChunkRows;
  std::vector<QueryChunk> chunks;
  for (int sequence = 0; sequence < args.max_sequences && args.starts[sequence] < rows;
       ++sequence) {
    const int start = args.starts[sequence];
    const int length = std::min(rows, args.starts[sequence + 1]) - start;
    for (int first = 0; first < length; first += kRows) {
      chunks.push_back({start, length, first, std::min(kRows, length - first)});
    }
  }
  // The dearest chunks go first, so that the threads finish together. A task is a run of heads,
  // which lie side by side in memory. Runs are short only if the threads would lack tasks.
  std::ranges::sort(chunks, std::greater{}, [&](const QueryChunk& chunk) {
    return int64_t(chunk.rows) * std::min(chunk.length, 2 * args.window + 1);
  });
  constexpr int kTasksPerThread = 8;
  const int heads = args.queries.width / args.head_dim;
  const int tasks_wanted = kTasksPerThread * pool.threads();
  const int run = std::clamp(int(chunks.size()) * heads / tasks_wanted, 1, heads);
  const int runs = ceil_div(heads, run);
  pool.for_each(int(chunks.size()) * runs, [&](int task) {
    const int end = (task % runs + 1) * heads / runs;
    for (int head = task % runs * heads / runs; head < end; ++head) {
      ChunkAttention<Format>(args, chunks[task / runs], head, head + 1 < end).run();
    }
  });
}

// With `may_round`, a processor that has bfloat16 dot products multiplies in bfloat16.
inline void encoder_attention(Pool& pool, int rows, const EncoderAttention& args, bool may_round) {
  using Rounded = std::conditional_t<std::is_same_v<Bfloat16::Operand, float>, Float32, Bfloat16>;
  if (may_round) {
    attend_in_chunks<Rounded>(pool, rows, args);
  } else {
    attend_in_chunks<Float32>(pool, rows, args);
  }
}

}  // namespace STOKER_MODULE
