// How the LoRA adapters of one matrix lie in memory. matrix.h defines block, step and panel.
//
// There is an entry for each slot and expert. It holds an A and a B for each module that is fused
// into the matrix, and then DoRA's gain for each output. A decode reads each adapter for only a row
// or two, so it is bound by memory. A module therefore lies in four streams, in the order in which
// it is read. A stream has a quarter of A's inputs, and then a quarter of each run of B's outputs.
// Its length follows from the adapter's own rank, and not from the largest that a slot takes.
#pragma once

#include "kernels/layouts/matrix.h"

namespace STOKER_MODULE {

// Returns the steps of so many inputs, or the panels of so many outputs, that one stream holds.
constexpr int per_stream(int count) { return ceil_div(count, kSide * kMemoryStreams); }

struct AdapterWeights {
  // Consecutive outputs of the matrix. A gated matrix's count through the gate and then the up.
  struct Run {
    int first, count;
  };
  struct Module {
    std::vector<Run> runs;
    int outputs = 0;
    int blocks = 0;     // of one stream, for each 16 of the rank
    size_t offset = 0;  // in bytes, within an entry
  };
  // What one slot holds of one module.
  struct Held {
    int rank_steps = 0;  // the rank, in whole steps; 0 if the module is not adapted
    bool has_gains = false;
  };

  uint8_t* data = nullptr;
  Dtype dtype;
  int num_slots, experts, max_rank, inputs;
  int outputs = 0;
  std::vector<Module> modules = {};
  std::vector<Held> held = {};  // [slot][module]
  size_t gains_offset = 0, entry_bytes = 0;

  // Works out the sizes, once each module has its runs.
  void lay_out() {
    for (Module& module : modules) {
      module.offset = gains_offset;
      module.blocks = per_stream(inputs);
      for (const Run& run : module.runs) {
        module.outputs += run.count;
        module.blocks += per_stream(run.count);
      }
      outputs += module.outputs;
      gains_offset += kMemoryStreams * stream_bytes(module, ceil_div(max_rank, kSide));
    }
    entry_bytes = gains_offset + round_up(outputs, kSide) * sizeof(float);
    held.resize(num_slots * modules.size());
  }

  size_t bytes() const { return size_t(num_slots) * experts * entry_bytes; }
  size_t stream_bytes(const Module& module, int rank_steps) const {
    return size_t(module.blocks) * rank_steps * block_bytes(dtype);
  }

  // Slots count from 1.
  std::span<Held> held_in(int slot) { return {&held[(slot - 1) * modules.size()], modules.size()}; }
  std::span<const Held> held_in(int slot) const {
    return {&held[(slot - 1) * modules.size()], modules.size()};
  }
  uint8_t* entry(int slot, int expert) const {
    return data + (size_t(slot - 1) * experts + expert) * entry_bytes;
  }
  float* gains(int slot, int expert) const {
    return reinterpret_cast<float*>(entry(slot, expert) + gains_offset);
  }
};

// Writes the block at (`output`, `input`) of a [outputs, inputs] array, with zeros beyond its edges.
template <class Format>
void pack_block(typename Format::Stored* block, const float* values, int outputs, int inputs,
                int output, int input) {
  std::fill_n(block, kBlockSize, 0);
  for (int row = 0; row < std::min(kSide, outputs - output); ++row) {
    const float* from = values + size_t(output + row) * inputs;
    for (int column = 0; column < std::min(kSide, inputs - input); ++column) {
      block[Format::index(column, row)] = Format::encode(from[input + column]);
    }
  }
}

// Writes one stream of a module. `a` is [rank, inputs], and `b` is [the module's outputs, rank].
template <class Format>
void pack_stream(typename Format::Stored* block, int stream, const AdapterWeights::Module& module,
                 const float* a, const float* b, int rank, int inputs) {
  const int steps = per_stream(inputs);
  for (int first = 0; first < rank; first += kSide) {
    for (int step = 0; step < steps; ++step, block += kBlockSize) {
      pack_block<Format>(block, a, rank, inputs, first, (stream * steps + step) * kSide);
    }
  }
  for (const AdapterWeights::Run& run : module.runs) {
    const int panels = per_stream(run.count);
    for (int panel = 0; panel < panels; ++panel) {
      for (int first = 0; first < rank; first += kSide, block += kBlockSize) {
        pack_block<Format>(block, b, run.count, rank, (stream * panels + panel) * kSide, first);
      }
    }
    b += size_t(run.count) * rank;
  }
}

// Writes one module of a slot. Each array has a part for each expert, and `gains` may be null.
inline void pack_adapter(Pool& pool, AdapterWeights& weights, int slot, int index, const float* a,
                         const float* b, const float* gains, int rank) {
  const AdapterWeights::Module& module = weights.modules[index];
  const int rank_steps = ceil_div(rank, kSide);
  pool.for_each(weights.experts * kMemoryStreams, [&](int task) {
    const int expert = task / kMemoryStreams;
    const int stream = task % kMemoryStreams;
    uint8_t* to = weights.entry(slot, expert) + module.offset;
    to += stream * weights.stream_bytes(module, rank_steps);
    with_format(weights.dtype, [&]<class Format>(Format) {
      pack_stream<Format>(reinterpret_cast<typename Format::Stored*>(to), stream, module,
                          a + size_t(expert) * rank * weights.inputs,
                          b + size_t(expert) * module.outputs * rank, rank, weights.inputs);
    });
  });
  std::span<AdapterWeights::Held> held = weights.held_in(slot);
  const bool had_gains = std::ranges::any_of(held, &AdapterWeights::Held::has_gains);
  for (int expert = 0; gains && expert < weights.experts; ++expert) {
    if (!had_gains) {  // An epilogue applies gains to all of a row's outputs, or to none.
      std::fill_n(weights.gains(slot, expert), weights.outputs, 1.f);
    }
    for (const AdapterWeights::Run& run : module.runs) {
      std::copy_n(gains, run.count, weights.gains(slot, expert) + run.first);
      gains += run.count;
    }
  }
  held[index] = {rank_steps, gains != nullptr};
}

}  // namespace STOKER_MODULE
