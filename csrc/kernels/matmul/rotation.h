// The Hadamard transforms on either side of an EXL3 product. A run is the 128 inputs, or outputs,
// that one transform spans.
#pragma once

#include <utility>

#include "kernels/matmul/epilogue.h"

namespace STOKER_MODULE {

constexpr int kRunVecs = kHadamardSize / kLanes;
constexpr int kRunPanels = kHadamardSize / kSide;  // It is also the steps in a run of inputs.

constexpr Ints kLaneIndices = []<int... Lane>(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}(std::make_integer_sequence<int, kLanes>());

// Returns value[sources[lane]] in each lane.
STOKER_INLINE Vec permuted(Vec value, Ints sources) {
#if defined(__clang__)
  Vec result = {};
  UNROLLED_FOR (int lane = 0; lane < kLanes; ++lane) {
    result[lane] = value[sources[lane]];
  }
  return result;
#else
  return __builtin_shuffle(value, sources);
#endif
}

// Applies the orthonormal Hadamard transform to a run, in place.
STOKER_INLINE void hadamard(Vec (&run)[kRunVecs]) {
  UNROLLED_FOR (Vec& value : run) {
    value *= 0.0883883476f;
    UNROLLED_FOR (int apart = 1; apart < kLanes; apart *= 2) {
      value = fma(value, (kLaneIndices & apart) != 0 ? splat(-1) : splat(1),
                  permuted(value, kLaneIndices ^ apart));
    }
  }
  UNROLLED_FOR (int apart = 1; apart < kRunVecs; apart *= 2) {
    UNROLLED_FOR (int vec = 0; vec < kRunVecs; ++vec) {
      if (!(vec & apart)) {
        const Vec a = run[vec];
        const Vec b = run[vec + apart];
        run[vec] = a + b;
        run[vec + apart] = a - b;
      }
    }
  }
}

// Sets `run` to a row's inputs from `first` on, as the stored blocks expect them.
STOKER_INLINE void rotate_inputs(Vec (&run)[kRunVecs], const Matrix& matrix, const float* x,
                                 int first) {
  const float* scales = matrix.trellis.input_scales + first;
  const int count = matrix.inputs - first;
  alignas(64) float padded[2][kHadamardSize];
  x += first;
  if (count < kHadamardSize) [[unlikely]] {
    std::memset(padded, 0, sizeof padded);
    x = static_cast<float*>(std::memcpy(padded[0], x, count * sizeof(float)));
    scales = static_cast<float*>(std::memcpy(padded[1], scales, count * sizeof(float)));
  }
  UNROLLED_FOR (int vec = 0; vec < kRunVecs; ++vec) {
    run[vec] = load(x + vec * kLanes) * load(scales + vec * kLanes);
  }
  hadamard(run);
}

// Runs the epilogue on one row's sums for the run of stored outputs from `first` on.
__attribute__((noinline)) inline void finish_rotated(const Product& product, int row, int first,
                                                     float* sums) {
  const Matrix& matrix = product.part->matrix;
  Vec run[kRunVecs];
  std::memcpy(run, sums, sizeof run);
  hadamard(run);
  std::memcpy(sums, run, sizeof run);

  const int skipped = matrix.trellis.skipped;
  const int begin = std::max(first, skipped);
  const int end = std::min(first + kHadamardSize, skipped + matrix.outputs);
  for (int at = begin; at < end; at += kLanes) {
    Vec scales = load_first(matrix.trellis.output_scales + at, end - at);
    store_first(sums + at - first, load_first(sums + at - first, end - at) * scales, end - at);
  }
  for (int at = begin; product.lora && at < end; at += kSide) {
    const int output = product.adapted_output(at - skipped);
    product.lora.from(row).apply(sums + at - first, 1, output, std::min(kSide, end - at));
  }
  for (int at = begin; at < end; at += kLanes) {
    finish(product, row, at - skipped, end - at, load_first(sums + at - first, end - at), Vec{});
  }
}

// Computes the outputs of panels [begin, end), which are whole runs. `multiply(sums, panel)` must
// set sums[row][128] for the run that begins at that panel.
template <class Multiply>
void for_output_runs(const Product& product, int begin, int end, const Multiply& multiply) {
  thread_local Scratch scratch;
  float* sums = scratch.reserve<float>(product.rows * kHadamardSize);
  for (int panel = begin; panel < end; panel += kRunPanels) {
    multiply(sums, panel);
    for (int row = 0; row < product.rows; ++row) {
      finish_rotated(product, row, panel * kSide, sums + row * kHadamardSize);
    }
  }
}

}  // namespace STOKER_MODULE
