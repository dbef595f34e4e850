// How a packed weight matrix lies in memory. The GEMM computes x @ matrix.T, and its files use
// these words for the pieces.
//
// Of the weights, which are [outputs, inputs]:
//
//   block   16 inputs by 16 outputs, the unit of storage (see simd/formats.h)
//   step    16 consecutive inputs, so one block along K; it is unrelated to an engine step
//   span    32 consecutive inputs, the unit of the integer kernels
//   panel   16 consecutive outputs with all their inputs: a run of blocks, contiguous in memory
//   strip   up to four neighbouring panels, which are multiplied together
//   level   a quantised weight, before its zero point and scale are applied
//
// Of the activations, which are [rows, inputs] with a row for each token:
//
//   operand   an activation, converted to the type in which it is multiplied
//   tile      a few rows, whose sums for one strip fit in registers (see matmul/tile.h)
//   band      a run of tiles whose operands fit in the L2 cache (see matmul/job.h)
#pragma once

#include <memory>
#include <span>

#include "kernels/rows.h"
#include "simd/squeeze.h"

namespace STOKER_MODULE {

// A weight that a squeezed matrix cannot hold in 12 bits (see simd/squeeze.h).
struct Outlier {
  uint32_t input;
  uint16_t output;  // within its panel
  uint16_t value;   // as bfloat16
};

// One panel's window of exponents, and the range of its outliers in `Squeeze::outliers`.
struct Window {
  uint8_t base;
  uint32_t first, count;
};

// What a squeezed matrix keeps beside its blocks.
struct Squeeze {
  std::vector<Window> windows;
  std::vector<Outlier> outliers;
  bool is_one_stream = false;  // whether the panels lie in their own order; see `kMemoryStreams`

  std::span<const Outlier> outliers_of(int panel) const {
    return {outliers.data() + windows[panel].first, windows[panel].count};
  }

  // Prefetches a strip's outliers, and the windows of the strips after it.
  void prefetch(int panel, int panels) const {
    __builtin_prefetch(windows.data() + panel + 2 * panels);
    __builtin_prefetch(outliers.data() + windows[panel].first);
    __builtin_prefetch(outliers.data() + windows[panel].first + 64 / sizeof(Outlier));
  }
};

// The last three take one byte: a signed whole number, an FP8, and a power of two.
enum class ScaleDtype { kFloat32, kBfloat16, kFloat16, kInt8, kE4m3, kE8m0 };

constexpr int scale_bytes(ScaleDtype dtype) {
  return dtype == ScaleDtype::kFloat32 ? 4 : dtype < ScaleDtype::kInt8 ? 2 : 1;
}

// Returns the bits of one weight, for every type but EXL3's.
constexpr int level_bits(Dtype dtype) {
  switch (dtype) {
    case Dtype::kInt2:
      return 2;
    case Dtype::kInt3:
      return 3;
    case Dtype::kInt4:
    case Dtype::kFp4:
    case Dtype::kIq4:
      return 4;
    case Dtype::kInt5:
      return 5;
    case Dtype::kInt6:
      return 6;
    default:
      return 8 * element_bytes(dtype);
  }
}

// How a matrix's levels become weights: (level - zero) * scale, or level * scale + minimum. With
// super-groups, each scale and minimum is first multiplied by one that more inputs share.
struct Scaling {
  int group = 0;                            // inputs that share a scale; a multiple of 8
  ScaleDtype dtype = ScaleDtype::kFloat32;  // of the scales and minimums
  bool has_zeros = false;  // with neither these nor minimums, the zero point is the middle level
  bool has_minimums = false;
  int super_group = 0;  // inputs that share a super-scale; a multiple of `group`
  ScaleDtype super_dtype = ScaleDtype::kFloat32;
  bool integer = false;  // whether activations may be rounded: to integers, or to bf16 for FP8

  bool has_corrections() const { return has_zeros || has_minimums; }
};

// A quantised panel begins with a header, whose sections are each [group][16 outputs]. The scales
// come first. These are the offsets of the others, which may be empty, and the size of it all.
struct Header {
  int minimums, zeros, super_scales, super_minimums, bytes;
};

enum class Codebook { k3inst, kMcg, kMul1 };

// The parameters of an EXL3 matrix. Its weights are diag(output_scales) H Q H diag(input_scales),
// where H is a Hadamard transform of each run of 128 values, and the blocks hold Q.
struct Trellis {
  int bits = 0;
  Codebook codebook = Codebook::k3inst;
  const float* input_scales = nullptr;
  const float* output_scales = nullptr;
  int skipped = 0;  // leading outputs that are stored only to complete their run
};

constexpr int kHadamardSize = 128;  // values in one Hadamard transform
constexpr int kSpan = 32;           // inputs in a span, which share one activation scale

// A core gets far more bandwidth from several long sequential reads than from one, or from short
// ones. So a matrix's panels go round-robin to this many regions of memory ("streams"), which a
// kernel reads side by side. A round is one panel in each stream.
constexpr int kMemoryStreams = 4;

// Returns whether this processor reads weights fastest in a single stream. Zen 5 does so if the
// prefetches are non-temporal, which spares it from moving each line on to the L3 cache. One
// panel's chain of sums keeps up with memory only if it uses BF16 or integer dot products.
inline bool prefers_one_stream() {
#if defined(__AVX512BF16__)
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512vp2intersect");
#else
  return false;
#endif
}

// How the integer kernels read a matrix. No bit depends on it.
struct Reading {
  bool is_one_stream = false;  // whether the panels lie in their own order
  bool bypasses_l3 = false;    // whether prefetches are non-temporal
};

// A few neighbouring panels, each in a different stream.
struct Strip {
  int first_panel, panels;
  const uint8_t* data;
  size_t stride;        // bytes from one panel to the next
  const uint8_t* next;  // where the following strip begins
};

// A matrix of [outputs, inputs], stored as panels. A plain panel is [step][block]. Both dimensions
// are padded with zeros. A gated matrix is a fused gate_up projection with twice the rows. Its gate
// panels and up panels alternate, so one tile yields both inputs of the activation.
struct Matrix {
  uint8_t* data;
  Dtype dtype;
  int outputs, inputs;
  bool gated;
  Scaling scaling = {};
  Reading reading = {};
  Trellis trellis = {};
  const int32_t* order = nullptr;  // if reordered (GPTQ's act-order), each column's input
  std::shared_ptr<const Squeeze> squeeze = nullptr;  // set if the blocks are squeezed

  int padded_inputs() const {
    return round_up(inputs, is_plain(dtype)            ? kSide
                            : dtype == Dtype::kTrellis ? kHadamardSize
                                                       : kSpan);
  }
  int steps() const { return padded_inputs() / kSide; }
  int panels() const {
    if (dtype == Dtype::kTrellis) {
      return round_up(trellis.skipped + outputs, kHadamardSize) / kSide;
    }
    return ceil_div(outputs, kSide) << gated;
  }

  int groups() const { return scaling.group ? ceil_div(padded_inputs(), scaling.group) : 0; }
  Header header() const {
    const int supers = scaling.super_group ? ceil_div(padded_inputs(), scaling.super_group) : 0;
    const int scales_size = groups() * kSide * scale_bytes(scaling.dtype);
    const int supers_size = supers * kSide * scale_bytes(scaling.super_dtype);
    Header header;
    header.minimums = scales_size;
    header.zeros = header.minimums + scaling.has_minimums * scales_size;
    header.super_scales = header.zeros + scaling.has_zeros * groups() * kSide;
    header.super_minimums = header.super_scales + supers_size;
    header.bytes = round_up(header.super_minimums + scaling.has_minimums * supers_size, 64);
    return header;
  }
  int step_bytes() const {
    if (squeeze) {
      return kSqueezedBytes;
    }
    return kBlockSize / 8 * (dtype == Dtype::kTrellis ? trellis.bits : level_bits(dtype));
  }
  size_t panel_bytes() const { return header().bytes + size_t(steps()) * step_bytes(); }
  size_t bytes() const { return panels() * panel_bytes(); }

  // Returns a panel's position in memory. The last few panels, which do not make a whole round,
  // stay in their own order.
  int place_of(int index) const {
    const bool is_one_stream = squeeze ? squeeze->is_one_stream : reading.is_one_stream;
    const int rounds = is_one_stream ? 0 : panels() / kMemoryStreams;
    return index < rounds * kMemoryStreams
               ? index % kMemoryStreams * rounds + index / kMemoryStreams
               : index;
  }
  template <class T = uint8_t>
  T* panel(int index) const {
    return reinterpret_cast<T*>(data + place_of(index) * panel_bytes());
  }

  // Returns `count` panels from `first` on. They must belong to one round.
  Strip strip(int first, int count) const {
    const size_t size = panel_bytes();
    const size_t place = place_of(first);
    return {first, count, data + place * size, (place_of(first + 1) - place) * size,
            data + place_of(first + count) * size};
  }
};

// Which half of a gated pair a matrix holds. The gate and up projections are separate matrices only
// when their layouts differ, since then they cannot be fused.
enum class Role { kWhole, kGate, kUp };

// What Python calls a matrix. Each expert has one or more parts, and each part is a packed matrix
// that computes the outputs from `column` on. A dense layer has one expert.
struct Weights {
  struct Part {
    Matrix matrix;
    int column;
    Role role;
  };
  int outputs, inputs;
  bool gated;
  std::vector<std::vector<Part>> experts;
};

}  // namespace STOKER_MODULE
