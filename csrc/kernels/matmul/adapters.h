// LoRA, in two halves. One parallel loop "shrinks" the rows of all adapters to x @ A.T. The base
// product then "expands" those by B.T into each tile of its sums, so no delta is written to memory.
// layouts/adapters.h says how A and B are stored.
//
// A line is one row of the product, or one pair of a row and an expert. Its bits do not depend on
// the other lines: each stream of A is one chain, and the four sums are added in order.
#pragma once

#include "kernels/layouts/adapters.h"
#include "kernels/matmul/tile.h"

namespace STOKER_MODULE {

// A matrix's adapters, and each row's slot. `weights` is null if the matrix has none.
struct Adapters {
  const AdapterWeights* weights = nullptr;
  const int32_t* slots = nullptr;
};

// One line's adapter.
struct AdaptedLine {
  const uint8_t* entry = nullptr;              // null if it has none
  const AdapterWeights::Held* held = nullptr;  // for each module
  const float* x = nullptr;                    // its input, or null if that is one-hot at `token`
  int token = 0;
  void* shrunk = nullptr;  // x @ A.T as operands, [module][the slots' largest rank]
};

// The adapters of a product's lines. It is false if no line has one.
class Expansion {
 public:
  Expansion() = default;
  Expansion(const AdapterWeights* weights, const AdaptedLine* lines)
      : weights_(weights), lines_(lines) {}

  explicit operator bool() const { return lines_; }
  Expansion from(int line) const { return {weights_, lines_ ? lines_ + line : nullptr}; }

  // Starts to fetch the panel of B that holds `output`, for each of the first `height` lines.
  void prefetch(int height, int output) const {
    const AdapterWeights::Run& run = weights_->run_of(output);
    const uint8_t* last_entry = nullptr;
    for (const AdaptedLine& line : std::span(lines_, height)) {
      if (line.entry && line.entry != last_entry) {
        last_entry = line.entry;
        const size_t size = line.held[run.module].rank_steps * block_bytes(weights_->dtype);
        const uint8_t* panel = line.entry + weights_->modules[run.module].b_offset +
                               (run.first_panel + (output - run.first) / kSide) * size;
        for (size_t byte = 0; byte < size; byte += 64) {
          __builtin_prefetch(panel + byte, 0, 2);
        }
      }
    }
  }

  // Adapts `sums`, which is [height][16] and begins with `count` outputs from `output` on.
  void apply(float* sums, int height, int output, int count) const {
    with_format(weights_->dtype, [&]<class Format>(Format) {
      for (int done = 0; done < count;) {
        done += apply_panel<Format>(sums, height, output + done, done, count - done);
      }
    });
  }

 private:
  // Adapts the sums from `place` on, as far as one panel of B reaches. Returns how many those are.
  // It is all 16 unless a module, or a part of the matrix, begins at an odd place.
  template <class Format>
  int apply_panel(float* sums, int height, int output, int place, int left) const {
    const AdapterWeights::Run run = weights_->run_of(output);
    const size_t panel = run.first_panel + (output - run.first) / kSide;
    const int skipped = (output - run.first) % kSide;
    const int count = std::min({left, kSide - skipped, run.first + run.count - output});
    const size_t b_offset = weights_->modules[run.module].b_offset;
    const size_t gains_offset = weights_->gains_offset + output * sizeof(float);
    const int shrunk_offset = run.module * weights_->max_rank_steps() * kSide;
    for (const AdaptedLine& line : std::span(lines_, height)) {
      float* to = sums + (&line - lines_) * kSide + place;
      const auto [steps, has_gains] = line.entry ? line.held[run.module] : AdapterWeights::Held{};
      if (!steps) {
        continue;
      }
      const auto* shrunk =
          static_cast<const typename Format::Operand*>(line.shrunk) + shrunk_offset;
      const auto* block = reinterpret_cast<const typename Format::Stored*>(line.entry + b_offset) +
                          panel * steps * kBlockSize;
      Vec deltas[kSideVecs] = {};
      for (int step = 0; step < steps; ++step, shrunk += kSide, block += kBlockSize) {
        UNROLLED_FOR (int turn = 0; turn < Format::kTurns; ++turn) {
          UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
            deltas[vec] = Format::madd(Format::operand(shrunk, turn),
                                       Format::weights(block, turn, vec), deltas[vec]);
          }
        }
      }
      const float* gains = reinterpret_cast<const float*>(line.entry + gains_offset);
      if (count == kSide) [[likely]] {
        UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
          const Vec base = load(to + vec * kLanes);
          store(to + vec * kLanes,
                (has_gains ? base * load(gains + vec * kLanes) : base) + deltas[vec]);
        }
        continue;
      }
      float lanes[kSide];
      UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
        store(lanes + vec * kLanes, deltas[vec]);
      }
      for (int at = 0; at < count; ++at) {
        to[at] = (has_gains ? to[at] * gains[at] : to[at]) + lanes[skipped + at];
      }
    }
    return count;
  }

  const AdapterWeights* weights_ = nullptr;
  const AdaptedLine* lines_ = nullptr;
};

constexpr int kStreamsAtOnce = kMemoryStreams / kSideVecs;  // They fill four registers for a line.
constexpr int kShrinkRows = std::min(4, kSumRegisters / kMemoryStreams);
constexpr int kShrinkPrefetchBytes = 2048;  // how far ahead each stream of A is fetched

// Sets `totals` to `Height` lines' operands, which are [step][line][16], times one panel of A.
template <class Format, int Height>
STOKER_INLINE void shrink_panel(Vec (&totals)[Height][kSideVecs],
                                const typename Format::Operand* all_operands,
                                const typename Format::Stored* blocks, size_t stream_size,
                                int steps) {
  constexpr int kTurnsPerLine =
      Format::kTurns * 64 / (kBlockSize * sizeof(typename Format::Stored));
  for (int first = 0; first < kMemoryStreams; first += kStreamsAtOnce) {
    Vec sums[kStreamsAtOnce][Height][kSideVecs] = {};
    for (int step = 0; step < steps; ++step) {
      UNROLLED_FOR (int turn = 0; turn < Format::kTurns; ++turn) {
        UNROLLED_FOR (int stream = 0; stream < kStreamsAtOnce; ++stream) {
          const auto* block = blocks + (first + stream) * stream_size + step * kBlockSize;
          const auto* operands = all_operands + ((first + stream) * steps + step) * Height * kSide;
          if (turn % kTurnsPerLine == 0) {
            const char* ahead = reinterpret_cast<const char*>(block) + kShrinkPrefetchBytes;
            __builtin_prefetch(ahead + turn / kTurnsPerLine * 64);
          }
          UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
            const auto weights = Format::weights(block, turn, vec);
            UNROLLED_FOR (int line = 0; line < Height; ++line) {
              Vec& sum = sums[stream][line][vec];
              sum = Format::madd(Format::operand(operands + line * kSide, turn), weights, sum);
            }
          }
        }
        compiler_barrier();
      }
    }
    UNROLLED_FOR (int stream = 0; stream < kStreamsAtOnce; ++stream) {
      UNROLLED_FOR (int line = 0; line < Height; ++line) {
        UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
          totals[line][vec] += sums[stream][line][vec];
        }
      }
    }
  }
}

// Collects the lines of one product, and shrinks those that have an adapter.
class Shrink {
 public:
  Shrink(const Adapters& adapters, int num_lines)
      : weights_(adapters.weights), slots_(adapters.slots), num_lines_(num_lines) {}

  // `row` has the line's slot. `x` is its input, or null if that is one-hot at `token`.
  void add(int line, int row, int expert, const float* x, int token = 0) {
    const int slot = weights_ ? slots_[row] : 0;
    if (slot < 1 || slot > weights_->num_slots ||
        std::ranges::none_of(weights_->held_in(slot), &AdapterWeights::Held::rank_steps)) {
      return;
    }
    lines_.resize(num_lines_);
    lines_[line] = {weights_->entry(slot, expert), weights_->held_in(slot).data(), x, token};
    adapted_.push_back(&lines_[line]);
  }

  // The result can be applied after `run`, and until this thread runs another `Shrink`.
  Expansion expansion() const { return {weights_, lines_.empty() ? nullptr : lines_.data()}; }

  // `one_hot` is the value of a one-hot input.
  void run(Pool& pool, float one_hot = 1) {
    if (adapted_.empty()) {
      return;
    }
    std::ranges::stable_sort(adapted_, {}, &AdaptedLine::entry);
    const int modules = int(weights_->modules.size());
    const size_t size = modules * weights_->max_rank_steps() * kSide;
    thread_local Scratch scratch;
    float* memory = scratch.reserve<float>(adapted_.size() * size);  // No operand is wider.
    // A tile is a few lines of one entry, and a task is one module of a tile.
    std::vector<std::span<AdaptedLine* const>> tiles;
    for (size_t first = 0, end = 0; first < adapted_.size(); first = end) {
      const size_t last = std::min(adapted_.size(), first + kShrinkRows);
      for (; end < last && adapted_[end]->entry == adapted_[first]->entry; ++end) {
        adapted_[end]->shrunk = memory + end * size;
      }
      tiles.emplace_back(&adapted_[first], end - first);
    }
    pool.for_ranges(int(tiles.size()) * modules, [&](int begin, int end) {
      with_format(weights_->dtype, [&]<class Format>(Format) {
        for (int task = begin; task < end; ++task) {
          const auto tile = tiles[task / modules];
          const int module = task % modules;
          if (!tile[0]->held[module].rank_steps) {
            continue;
          }
          if (tile[0]->x) {
            multiply<Format>(tile, module);
          } else {
            look_up<Format>(tile, module, one_hot);
          }
        }
      });
    });
  }

 private:
  template <class Format>
  const auto* a_of(const AdaptedLine* line, int module) const {
    const uint8_t* start = line->entry + weights_->modules[module].a_offset;
    return reinterpret_cast<const typename Format::Stored*>(start);
  }

  template <class Format>
  auto* result_of(const AdaptedLine* line, int module, int panel) const {
    const int offset = (module * weights_->max_rank_steps() + panel) * kSide;
    return static_cast<typename Format::Operand*>(line->shrunk) + offset;
  }

  // The recursion turns the number of lines into a template argument.
  template <class Format, int Height = kShrinkRows>
  void multiply(std::span<AdaptedLine* const> tile, int module) const {
    if constexpr (Height > 1) {
      if (tile.size() < Height) {
        return multiply<Format, Height - 1>(tile, module);
      }
    }
    const int inputs = weights_->inputs;
    const int steps = weights_->stream_steps();
    const int panels = tile[0]->held[module].rank_steps;
    const size_t stream_size = size_t(panels) * steps * kBlockSize;
    const auto* blocks = a_of<Format>(tile[0], module);
    for (int stream = 0; stream < kMemoryStreams; ++stream) {
      const char* start = reinterpret_cast<const char*>(blocks + stream * stream_size);
      for (int byte = 0; byte < kShrinkPrefetchBytes; byte += 64) {
        __builtin_prefetch(start + byte);
      }
    }
    const size_t size = size_t(kMemoryStreams) * steps * Height * kSide;
    thread_local Scratch scratch;
    auto* operands = scratch.reserve<typename Format::Operand>(size);
    std::fill(operands + ceil_div(inputs, kSide) * Height * kSide, operands + size, 0);
    for (int line = 0; line < Height; ++line) {
      put_operands<Format>(operands, Height, line, tile[line]->x, inputs);
    }
    for (int panel = 0; panel < panels; ++panel, blocks += size_t(steps) * kBlockSize) {
      Vec totals[Height][kSideVecs] = {};
      shrink_panel<Format, Height>(totals, operands, blocks, stream_size, steps);
      UNROLLED_FOR (int line = 0; line < Height; ++line) {
        UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
          auto* to = result_of<Format>(tile[line], module, panel) + vec * kLanes;
          Format::store_operand(to, totals[line][vec]);
        }
      }
    }
  }

  // A one-hot input picks a column of A.
  template <class Format>
  void look_up(std::span<AdaptedLine* const> tile, int module, float one_hot) const {
    const size_t steps = weights_->stream_steps();
    const int panels = tile[0]->held[module].rank_steps;
    for (const AdaptedLine* line : tile) {
      const int step = line->token / kSide;
      for (int panel = 0; panel < panels; ++panel) {
        const size_t place = (step / steps * panels + panel) * steps + step % steps;
        const auto* block = a_of<Format>(line, module) + place * kBlockSize;
        float column[kSide];
        for (int at = 0; at < kSide; ++at) {
          column[at] = Format::decode(block[Format::index(line->token % kSide, at)]);
        }
        put_operands<Format>(result_of<Format>(line, module, panel), 1, 0, column, kSide, one_hot);
      }
    }
  }

  const AdapterWeights* weights_;
  const int32_t* slots_;
  int num_lines_;
  std::vector<AdaptedLine> lines_;     // all of them, or none if none has an adapter
  std::vector<AdaptedLine*> adapted_;  // those that have one
};

// Adapts embeddings that `embed` has written to `out`, and has already multiplied by `scale`.
inline void adapt_embeddings(Pool& pool, int rows, Rows<float> out, const int32_t* tokens,
                             const Adapters& adapters, float scale, int first) {
  Shrink shrink(adapters, rows);
  for (int row = 0; row < rows; ++row) {
    if (int token = tokens[row] - first; token >= 0 && token < adapters.weights->inputs) {
      shrink.add(row, row, 0, nullptr, token);
    }
  }
  shrink.run(pool, scale);
  if (const Expansion expansion = shrink.expansion()) {
    for_rows(pool, rows, 8 * out.width, [&](int row) {
      for (int at = 0; at < out.width; at += kSide) {
        expansion.from(row).apply(out[row] + at, 1, at, std::min(kSide, out.width - at));
      }
    });
  }
}

}  // namespace STOKER_MODULE
