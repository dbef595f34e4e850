// LoRA. One parallel loop computes the deltas (x @ A.T) @ B.T of all of a product's adapters, and
// the base product's epilogue then adds them to its sums. layouts/adapters.h defines the streams.
//
// A line is one row of the product, or one pair of a row and an expert. Its delta is the same bits
// whatever other lines there are: each stream's sum is one chain, and the four are added in order.
#pragma once

#include "kernels/layouts/adapters.h"
#include "kernels/matmul/tile.h"

namespace STOKER_MODULE {

// What an adapter does to one line's sums. Both arrays have a value for each output.
struct Adapted {
  const float* delta = nullptr;  // null if the line has no adapter
  const float* gains = nullptr;  // null without DoRA

  STOKER_INLINE Vec operator()(Vec sum, int column, int count) const {
    const Vec added = load_first(delta + column, count);
    return gains ? fma(sum, load_first(gains + column, count), added) : sum + added;
  }
};

// A matrix's adapters, and each row's slot. `weights` is null if the matrix has none.
struct Adapters {
  const AdapterWeights* weights = nullptr;
  const int32_t* slots = nullptr;
};

constexpr int kStreamsAtOnce = kMemoryStreams / kSideVecs;  // They fill four registers for a line.
constexpr int kAdapterTileRows = std::min(4, kSumRegisters / kMemoryStreams);
constexpr int kAdapterPrefetchBytes = 1024;  // how far ahead each stream is fetched

// Multiplies `Height` lines by `steps` blocks of each stream, and calls emit(stream, line, vec, sum)
// in the order of the streams. With `Shared`, all streams take the same operands. Otherwise each
// stream's follow the last one's.
template <class Format, int Height, bool Shared, class Emit>
STOKER_INLINE void multiply_streams(const typename Format::Operand* all_operands,
                                    const typename Format::Stored* blocks, size_t stream_size,
                                    int steps, const Emit& emit) {
  constexpr int kTurnsPerLine =
      Format::kTurns * 64 / (kBlockSize * sizeof(typename Format::Stored));
  const size_t operand_stride = Shared ? 0 : size_t(steps) * Height * kSide;
  for (int first = 0; first < kMemoryStreams; first += kStreamsAtOnce) {
    Vec sums[kStreamsAtOnce][Height][kSideVecs] = {};
    for (int step = 0; step < steps; ++step) {
      UNROLLED_FOR (int turn = 0; turn < Format::kTurns; ++turn) {
        UNROLLED_FOR (int stream = 0; stream < kStreamsAtOnce; ++stream) {
          const auto* block = blocks + (first + stream) * stream_size + step * kBlockSize;
          const auto* operands =
              all_operands + (first + stream) * operand_stride + step * Height * kSide;
          if (turn % kTurnsPerLine == 0) {
            const char* ahead = reinterpret_cast<const char*>(block) + kAdapterPrefetchBytes;
            __builtin_prefetch(ahead + turn / kTurnsPerLine * 64, 0, 2);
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
          emit(first + stream, line, vec, sums[stream][line][vec]);
        }
      }
    }
  }
}

// Collects the lines of one product, and computes the deltas of those that have an adapter.
class Deltas {
 public:
  Deltas(const Adapters& adapters, int num_lines) : adapters_(adapters), num_lines_(num_lines) {}

  // `row` has the line's slot. `x` is its input, or null if that is one-hot at `token`.
  void add(int line, int row, int expert, const float* x, int token = 0) {
    if (!adapters_.weights) {
      return;
    }
    const AdapterWeights& weights = *adapters_.weights;
    const int slot = adapters_.slots[row];
    if (slot < 1 || slot > weights.num_slots ||
        std::ranges::none_of(weights.held_in(slot), &AdapterWeights::Held::rank_steps)) {
      return;
    }
    adapted_.resize(num_lines_);
    if (std::ranges::any_of(weights.held_in(slot), &AdapterWeights::Held::has_gains)) {
      adapted_[line].gains = weights.gains(slot, expert);
    }
    lines_.push_back({slot, expert, line, token, x});
  }

  // Returns what an epilogue needs for the lines from this one on, or null if none has an adapter.
  // It is valid after `compute`, and until this thread computes other deltas.
  const Adapted* from(int line) const { return adapted_.empty() ? nullptr : &adapted_[line]; }

  void compute(Pool& pool) {
    if (lines_.empty()) {
      return;
    }
    const AdapterWeights& weights = *adapters_.weights;
    thread_local Scratch scratch;
    const size_t stride = round_up(weights.outputs, kSide);
    float* deltas = scratch.reserve<float>(lines_.size() * stride);
    std::ranges::sort(lines_, {}, [](const Line& each) {
      return std::tuple(each.slot, each.expert, each.index);
    });
    for (Line& line : lines_) {
      adapted_[line.index].delta = line.delta = deltas;
      deltas += stride;
    }
    const std::vector<Task> tasks = divide(pool.threads());
    pool.for_each(int(tasks.size()), [&](int task) {
      with_format(weights.dtype, [&]<class Format>(Format) { run<Format>(tasks[task]); });
    });
  }

 private:
  struct Line {
    int slot, expert, index, token;
    const float* x;
    float* delta = nullptr;
  };

  // One module, for some lines that have the same slot and expert.
  struct Task {
    const Line* lines;
    int count, module;
    int part = 0, parts = 1;  // its share of the module's outputs
  };

  std::vector<Task> divide(int threads) const {
    constexpr int kTaskLines = 8 * kAdapterTileRows;
    std::vector<Task> tasks;
    for (size_t first = 0, end = 0; first < lines_.size(); first = end) {
      const Line& leader = lines_[first];
      while (end < std::min(lines_.size(), first + kTaskLines) && lines_[end].slot == leader.slot &&
             lines_[end].expert == leader.expert) {
        ++end;
      }
      for (int module = 0; module < int(adapters_.weights->modules.size()); ++module) {
        tasks.push_back({&leader, int(end - first), module});
      }
    }
    // Threads that would be idle share a wide module's outputs. Each then repeats x @ A.T.
    const int count = int(tasks.size());
    for (int index = 0; index < count; ++index) {
      const int outputs = adapters_.weights->modules[tasks[index].module].outputs;
      tasks[index].parts = std::max(1, std::min(threads / count, outputs / 1024));
      for (Task task = tasks[index]; ++task.part < task.parts;) {
        tasks.push_back(task);
      }
    }
    return tasks;
  }

  template <class Format>
  void run(const Task& task) const {
    const AdapterWeights& weights = *adapters_.weights;
    if (!weights.held_in(task.lines->slot)[task.module].rank_steps) {
      for (int line = 0; task.part == 0 && line < task.count; ++line) {
        for (const AdapterWeights::Run& run : weights.modules[task.module].runs) {
          std::fill_n(task.lines[line].delta + run.first, run.count, 0.f);
        }
      }
      return;
    }
    for (int first = 0; first < task.count; first += kAdapterTileRows) {
      run_tile<Format>(task, task.lines + first, task.count - first);
    }
  }

  // The recursion turns the number of lines into a template argument.
  template <class Format, int Height = kAdapterTileRows>
  void run_tile(const Task& task, const Line* lines, int count) const {
    if constexpr (Height > 1) {
      if (count < Height) {
        return run_tile<Format, Height - 1>(task, lines, count);
      }
    }
    const AdapterWeights& weights = *adapters_.weights;
    const AdapterWeights::Module& module = weights.modules[task.module];
    const int rank_steps = weights.held_in(lines->slot)[task.module].rank_steps;
    const auto* blocks = reinterpret_cast<const typename Format::Stored*>(
        weights.entry(lines->slot, lines->expert) + module.offset);
    const size_t stream_size = size_t(module.blocks) * rank_steps * kBlockSize;

    thread_local Scratch scratch;
    auto* low = scratch.reserve<typename Format::Operand>(rank_steps * Height * kSide);
    if (lines->x) {
      shrink<Format, Height>(low, lines, blocks, stream_size, rank_steps);
    } else {
      look_up<Format, Height>(low, lines, blocks, stream_size, rank_steps);
    }
    blocks += size_t(per_stream(weights.inputs)) * rank_steps * kBlockSize;
    for (const AdapterWeights::Run& run : module.runs) {
      const int panels = per_stream(run.count);
      float* to[Height];
      UNROLLED_FOR (int line = 0; line < Height; ++line) {
        to[line] = lines[line].delta + run.first;
      }
      const int outputs = run.count;
      const int end = panels * (task.part + 1) / task.parts;
      for (int panel = panels * task.part / task.parts; panel < end; ++panel) {
        multiply_streams<Format, Height, true>(
            low, blocks + size_t(panel) * rank_steps * kBlockSize, stream_size, rank_steps,
            [&](int stream, int line, int vec, Vec sum) STOKER_INLINE_LAMBDA {
              const int column = (stream * panels + panel) * kSide + vec * kLanes;
              store_first(to[line] + column, sum, outputs - column);
            });
      }
      blocks += size_t(panels) * rank_steps * kBlockSize;
    }
  }

  // Sets `low` to the lines' x @ A.T, as operands.
  template <class Format, int Height>
  void shrink(typename Format::Operand* low, const Line* lines,
              const typename Format::Stored* blocks, size_t stream_size, int rank_steps) const {
    for (int stream = 0; stream < kMemoryStreams; ++stream) {
      const char* start = reinterpret_cast<const char*>(blocks + stream * stream_size);
      for (int byte = 0; byte < kAdapterPrefetchBytes; byte += 64) {
        __builtin_prefetch(start + byte, 0, 2);
      }
    }
    const int inputs = adapters_.weights->inputs;
    const int steps = per_stream(inputs);
    const size_t size = size_t(kMemoryStreams) * steps * Height * kSide;
    thread_local Scratch scratch;
    auto* operands = scratch.reserve<typename Format::Operand>(size);
    std::fill(operands + ceil_div(inputs, kSide) * Height * kSide, operands + size, 0);
    for (int line = 0; line < Height; ++line) {
      put_operands<Format>(operands, Height, line, lines[line].x, inputs);
    }
    for (int panel = 0; panel < rank_steps; ++panel, low += Height * kSide) {
      Vec totals[Height][kSideVecs] = {};
      multiply_streams<Format, Height, false>(
          operands, blocks + size_t(panel) * steps * kBlockSize, stream_size, steps,
          [&](int, int line, int vec, Vec sum) STOKER_INLINE_LAMBDA { totals[line][vec] += sum; });
      UNROLLED_FOR (int line = 0; line < Height; ++line) {
        UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
          Format::store_operand(low + line * kSide + vec * kLanes, totals[line][vec]);
        }
      }
    }
  }

  // Sets `low` to each line's column of A, as operands.
  template <class Format, int Height>
  void look_up(typename Format::Operand* low, const Line* lines,
               const typename Format::Stored* blocks, size_t stream_size, int rank_steps) const {
    const int steps = per_stream(adapters_.weights->inputs);
    for (int line = 0; line < Height; ++line) {
      const int token = lines[line].token;
      const int step = token / kSide;
      const auto* block = blocks + step / steps * stream_size + size_t(step % steps) * kBlockSize;
      for (int panel = 0; panel < rank_steps; ++panel, block += size_t(steps) * kBlockSize) {
        float column[kSide];
        for (int at = 0; at < kSide; ++at) {
          column[at] = Format::decode(block[Format::index(token % kSide, at)]);
        }
        put_operands<Format>(low + panel * Height * kSide, Height, line, column, kSide);
      }
    }
  }

  Adapters adapters_;
  int num_lines_;
  std::vector<Line> lines_;       // those that have an adapter
  std::vector<Adapted> adapted_;  // for all lines, or empty
};

// Adapts embeddings that `embed` has written to `out`, and has already multiplied by `scale`.
inline void adapt_embeddings(Pool& pool, int rows, Rows<float> out, const int32_t* tokens,
                             const Adapters& adapters, float scale, int first) {
  Deltas deltas(adapters, rows);
  for (int row = 0; row < rows; ++row) {
    if (int token = tokens[row] - first; token >= 0 && token < adapters.weights->inputs) {
      deltas.add(row, row, 0, nullptr, token);
    }
  }
  if (!deltas.from(0)) {
    return;
  }
  deltas.compute(pool);
  for_rows(pool, rows, out.width, [&](int row) {
    const auto [delta, gains] = *deltas.from(row);
    for (int at = 0; delta && at < out.width; ++at) {
      out[row][at] = out[row][at] * (gains ? gains[at] : 1) + delta[at] * scale;
    }
  });
}

}  // namespace STOKER_MODULE
