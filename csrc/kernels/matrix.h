// Packed matrices, and where their parts lie in memory.
#pragma once

#include <memory>
#include <span>

#include "pool.h"
#include "simd/squeeze.h"

namespace STOKER_MODULE {

// A view of a 2-D array whose rows may be further apart than they are wide.
template <class T>
struct Rows {
  T* data;
  int64_t stride;  // elements
  int width;
  T* operator[](int64_t row) const { return data + row * stride; }
  Rows from(int64_t row, int column = 0) const { return {(*this)[row] + column, stride, width}; }
  operator Rows<const T>() const { return {data, stride, width}; }
};

struct Outlier {
  uint32_t input;
  uint16_t output, value;  // the output within its panel
};

// One panel's exponent window, and its run of outliers.
struct Window {
  uint8_t base;
  uint32_t first, count;
};

// What a squeezed matrix keeps beside its blocks.
struct Squeeze {
  std::vector<Window> windows;
  std::vector<Outlier> outliers;

  std::span<const Outlier> outliers_of(int panel) const {
    return {outliers.data() + windows[panel].first, windows[panel].count};
  }

  // Fetches a strip's outliers, and the windows of the strips after it.
  void prefetch(int panel, int panels) const {
    __builtin_prefetch(windows.data() + panel + 2 * panels);
    __builtin_prefetch(outliers.data() + windows[panel].first);
    __builtin_prefetch(outliers.data() + windows[panel].first + 64 / sizeof(Outlier));
  }
};

// How the integer or FP8 levels of a matrix become weights: (level - zero) * scale.
struct Scaling {
  int group = 0;  // inputs that share a scale and a zero; a multiple of 8
  Dtype dtype = Dtype::kFloat32;
  bool has_zeros = false;  // otherwise the zero is the middle level
  bool integer = false;    // whether activations may be rounded to int8
};

enum class Codebook { k3inst, kMcg, kMul1 };

// EXL3's weights are diag(output_scales) H Q H diag(input_scales), where H is a Hadamard transform
// of each run of 128, and the blocks hold Q.
struct Trellis {
  int bits = 0;
  Codebook codebook = Codebook::k3inst;
  const float *input_scales = nullptr, *output_scales = nullptr;
  int skipped = 0;  // leading outputs that are stored only to complete their run
};

constexpr int kRun = 128;  // the side of a Hadamard transform
constexpr int kSpan = 32;  // inputs in a block of integer levels, and under one activation scale

// A core draws far more bandwidth from several long streams than from one, or from short ones. So
// a matrix's panels are dealt out to this many runs of memory, which a kernel reads side by side.
constexpr int kStreams = 4;

// A few neighbouring panels, each in another stream.
struct Strip {
  int first_panel, panels;
  const uint8_t* data;
  size_t stride;        // bytes from one panel to the next
  const uint8_t* next;  // where the following strip begins
};

// [outputs, inputs], stored as panels of 16 outputs. A plain panel is [step][block], where a step
// is 16 inputs; both sides are padded with zeros. A gated matrix has twice the rows: the gate's and
// the up projection's panels alternate, so one tile yields both halves of a SwiGLU.
struct Matrix {
  uint8_t* data;
  Dtype dtype;
  int outputs, inputs;
  bool gated;
  Scaling scaling = {};
  Trellis trellis = {};
  const int32_t* order = nullptr;  // the input behind each stored one, if they are reordered
  std::shared_ptr<const Squeeze> squeeze = nullptr;  // set if the blocks are squeezed

  int padded_inputs() const {
    return round_up(inputs, is_plain(dtype) ? kSide : dtype == Dtype::kTrellis ? kRun : kSpan);
  }
  int steps() const { return padded_inputs() / kSide; }
  int panels() const {
    if (dtype == Dtype::kTrellis) return round_up(trellis.skipped + outputs, kRun) / kSide;
    return ceil_div(outputs, kSide) << gated;
  }

  // A scaled panel begins with its scales, [group][16], and then its zeros, a byte for each.
  int groups() const { return scaling.group ? ceil_div(padded_inputs(), scaling.group) : 0; }
  int header_bytes() const {
    return round_up(groups() * kSide * (element_bytes(scaling.dtype) + scaling.has_zeros), 64);
  }
  int step_bytes() const {
    if (squeeze) return kSqueezedBytes;
    int bits = dtype == Dtype::kInt4 ? 4 : 8 * element_bytes(dtype);
    return kBlockSize / 8 * (dtype == Dtype::kTrellis ? trellis.bits : bits);
  }
  size_t panel_bytes() const { return header_bytes() + size_t(steps()) * step_bytes(); }
  size_t bytes() const { return panels() * panel_bytes(); }

  // A panel's place in memory. The last few, which do not make a whole round, are not dealt out.
  int place_of(int index) const {
    const int rounds = panels() / kStreams;
    return index < rounds * kStreams ? index % kStreams * rounds + index / kStreams : index;
  }
  template <class T = uint8_t>
  T* panel(int index) const {
    return reinterpret_cast<T*>(data + place_of(index) * panel_bytes());
  }

  // The panels must belong to one round.
  Strip strip(int first, int count) const {
    const size_t size = panel_bytes(), place = place_of(first);
    return {first, count, data + place * size, (place_of(first + 1) - place) * size,
            data + place_of(first + count) * size};
  }
};

// Which of a gated pair's halves a matrix holds. Halves in different layouts cannot be fused.
enum class Role { kWhole, kGate, kUp };

// What a model calls a matrix: for each expert, packed matrices that make runs of its outputs.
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
