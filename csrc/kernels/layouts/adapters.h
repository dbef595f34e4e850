// How the LoRA adapters of one matrix lie in memory. matrix.h defines block, step and panel.
//
// There is an entry for each slot and expert. It holds an A and a B for each module that is fused
// into the matrix, and then DoRA's gain for each output. Their lengths follow from the adapter's
// own rank, and not from the largest that a slot takes, since a decode is bound by what it reads.
//
// A is [stream][panel of the rank][step], where each stream has a quarter of the inputs. B is
// [panel][step of the rank], and each run of its outputs starts a new panel.
#pragma once

#include "kernels/layouts/matrix.h"

namespace STOKER_MODULE {

struct AdapterWeights {
  // Consecutive outputs of one module. A gated matrix's count through the gate and then the up.
  struct Run {
    int module, first, count;
    int first_panel = 0;  // in the module's B
  };
  struct Module {
    int outputs = 0, panels = 0;
    size_t a_offset = 0, b_offset = 0;  // in bytes, within an entry
  };
  // What one slot holds of one module.
  struct Held {
    int rank_steps = 0;  // the rank, in whole steps; 0 if the module is not adapted
    bool has_gains = false;
  };

  uint8_t* data = nullptr;
  Dtype dtype;
  int num_slots, experts, max_rank, inputs;
  std::vector<Run> runs = {};  // in the order of their outputs

  // Set by `lay_out`.
  int outputs = 0;
  std::vector<Module> modules = {};
  std::vector<Held> held = {};  // [slot][module]
  size_t gains_offset = 0, entry_bytes = 0;

  void lay_out() {
    for (Run& run : runs) {
      modules.resize(std::max<size_t>(modules.size(), run.module + 1));
      Module& module = modules[run.module];
      run.first_panel = module.panels;
      module.panels += ceil_div(run.count, kSide);
      module.outputs += run.count;
      outputs += run.count;
    }
    const size_t whole_rank_bytes = max_rank_steps() * block_bytes(dtype);
    for (Module& module : modules) {
      module.a_offset = gains_offset;
      module.b_offset = module.a_offset + kMemoryStreams * stream_steps() * whole_rank_bytes;
      gains_offset = module.b_offset + module.panels * whole_rank_bytes;
    }
    entry_bytes = gains_offset + round_up(outputs, kSide) * sizeof(float);
    held.resize(num_slots * modules.size());
  }

  size_t bytes() const { return size_t(num_slots) * experts * entry_bytes; }
  int max_rank_steps() const { return ceil_div(max_rank, kSide); }
  int stream_steps() const { return ceil_div(inputs, kSide * kMemoryStreams); }

  const Run& run_of(int output) const {
    return *std::ranges::partition_point(
        runs, [&](const Run& run) { return run.first + run.count <= output; });
  }

  // Slots count from 1.
  std::span<Held> held_in(int slot) { return {&held[(slot - 1) * modules.size()], modules.size()}; }
  std::span<const Held> held_in(int slot) const {
    return {&held[(slot - 1) * modules.size()], modules.size()};
  }
  uint8_t* entry(int slot, int expert) const {
    return data + (size_t(slot - 1) * experts + expert) * entry_bytes;
  }
};

// Writes the block at (`output`, `input`) of [outputs, inputs] values, with zeros past their edges.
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

// Writes a module's A, which is [rank, inputs].
template <class Format>
void pack_a(const AdapterWeights& weights, uint8_t* entry, int module, const float* a, int rank) {
  const size_t offset = weights.modules[module].a_offset;
  auto* block = reinterpret_cast<typename Format::Stored*>(entry + offset);
  const int steps = weights.stream_steps();
  for (int stream = 0; stream < kMemoryStreams; ++stream) {
    for (int first = 0; first < rank; first += kSide) {
      for (int step = 0; step < steps; ++step, block += kBlockSize) {
        pack_block<Format>(block, a, rank, weights.inputs, first, (stream * steps + step) * kSide);
      }
    }
  }
}

// Writes a module's B, which is [its outputs, rank], and its gains unless those are null.
template <class Format>
void pack_b(const AdapterWeights& weights, uint8_t* entry, int module, const float* b,
            const float* gains, int rank) {
  const size_t offset = weights.modules[module].b_offset;
  auto* block = reinterpret_cast<typename Format::Stored*>(entry + offset);
  size_t done = 0;
  for (const AdapterWeights::Run& run : weights.runs) {
    if (run.module != module) {
      continue;
    }
    for (int output = 0; output < run.count; output += kSide) {
      for (int first = 0; first < rank; first += kSide, block += kBlockSize) {
        pack_block<Format>(block, b + done * rank, run.count, rank, output, first);
      }
    }
    if (gains) {
      float* to = reinterpret_cast<float*>(entry + weights.gains_offset) + run.first;
      std::copy_n(gains + done, run.count, to);
    }
    done += run.count;
  }
}

// Writes one module of a slot. Each array has a part for each expert, and `gains` may be null.
inline void pack_adapter(Pool& pool, AdapterWeights& weights, int slot, int module, const float* a,
                         const float* b, const float* gains, int rank) {
  const size_t outputs = weights.modules[module].outputs;
  pool.for_each(2 * weights.experts, [&](int task) {
    const size_t expert = task / 2;
    uint8_t* entry = weights.entry(slot, int(expert));
    with_format(weights.dtype, [&]<class Format>(Format) {
      if (task % 2) {
        pack_a<Format>(weights, entry, module, a + expert * rank * weights.inputs, rank);
      } else {
        pack_b<Format>(weights, entry, module, b + expert * outputs * rank,
                       gains ? gains + expert * outputs : nullptr, rank);
      }
    });
  });
  weights.held_in(slot)[module] = {ceil_div(rank, kSide), gains != nullptr};
}

}  // namespace STOKER_MODULE
