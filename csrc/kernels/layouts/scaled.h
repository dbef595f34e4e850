// Matrices of integer, table or FP8 levels with a scale for each group of inputs. matrix.h defines
// panel, span and level, and says what a panel's header holds. The levels follow the header: plain
// blocks for FP8, and otherwise the spans of levels.h.
#pragma once

#include "kernels/layouts/levels.h"

namespace STOKER_MODULE {

// One number for each output of a panel.
struct PerOutput {
  Vec vecs[kSideVecs];
  STOKER_INLINE Vec operator[](int vec) const { return vecs[vec]; }
};

// Reads the numbers of one group or super-group from a section of a header.
STOKER_INLINE PerOutput read_numbers(const uint8_t* section, ScaleDtype dtype, size_t group) {
  auto read = [&](int bytes, auto decode) STOKER_INLINE_LAMBDA {
    PerOutput numbers;
    UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
      numbers.vecs[vec] = decode(section + (group * kSide + vec * kLanes) * bytes);
    }
    return numbers;
  };
  using From = const uint8_t*;
  if (dtype == ScaleDtype::kInt8) {
    return read(1, [](From from) { return to_floats(widened<int8_t>(from)); });
  }
  if (dtype == ScaleDtype::kFloat16) {
    return read(2, [](From from) { return Float16::decode(load<Halves>(from)); });
  }
  if (dtype == ScaleDtype::kBfloat16) {
    return read(2, [](From from) { return Vec(widened<uint16_t>(from) << 16); });
  }
  if (dtype == ScaleDtype::kFloat32) {
    return read(4, [](From from) { return load(from); });
  }
  if (dtype == ScaleDtype::kE4m3) {
    return read(1, [](From from) { return Float8::read(from) * Float8::kGain; });
  }
  return read(1, [](From from) { return Vec(widened<uint8_t>(from) << 23); });
}

// Stores `value`, which must be exact in `dtype`, as the number of one output and group.
inline void write_number(uint8_t* section, ScaleDtype dtype, int group, int output, float value) {
  uint8_t* to = section + size_t(group * kSide + output) * scale_bytes(dtype);
  switch (dtype) {
    case ScaleDtype::kFloat32:
      return store(to, value);
    case ScaleDtype::kBfloat16:
      return store(to, Bfloat16::encode(value));
    case ScaleDtype::kFloat16:
      return store(to, Float16::encode(value));
    case ScaleDtype::kInt8:
      return store(to, int8_t(value));
    case ScaleDtype::kE4m3:
      return store(to, Float8::encode(value));
    case ScaleDtype::kE8m0:
      return store(to, uint8_t(std::bit_cast<uint32_t>(value) >> 23));
  }
}

// The place of a group among a row's groups and super-groups.
struct GroupIndex {
  int group = 0, super_group = 0;
};

// Reads a matrix's headers. Each method takes the address of a panel.
struct HeaderReader {
  Scaling scaling;
  Header header;
  int bits;

  explicit HeaderReader(const Matrix& matrix)
      : scaling(matrix.scaling), header(matrix.header()), bits(level_bits(matrix.dtype)) {}

  GroupIndex index_of(unsigned input) const {
    return {int(input / scaling.group), scaling.super_group ? int(input / scaling.super_group) : 0};
  }

  STOKER_INLINE PerOutput scales(const uint8_t* panel, GroupIndex at) const {
    return times_supers(panel, panel + header.super_scales, at);
  }
  STOKER_INLINE PerOutput minimums(const uint8_t* panel, GroupIndex at) const {
    return times_supers(panel + header.minimums, panel + header.super_minimums, at);
  }
  STOKER_INLINE Vec zeros(const uint8_t* panel, GroupIndex at, int vec) const {
    return to_floats(widened<uint8_t>(panel + header.zeros + at.group * kSide + vec * kLanes));
  }

 private:
  STOKER_INLINE PerOutput times_supers(const uint8_t* section, const uint8_t* super_section,
                                       GroupIndex at) const {
    PerOutput numbers = read_numbers(section, scaling.dtype, at.group);
    if (scaling.super_group) {
      const PerOutput supers = read_numbers(super_section, scaling.super_dtype, at.super_group);
      UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
        numbers.vecs[vec] *= supers[vec];
      }
    }
    return numbers;
  }
};

// A group may be as short as half a step.
constexpr int kHalfStep = kSide / 2;

// Dequantises the block at `step` of a panel of FP8 levels to floats.
STOKER_INLINE void expand_float8(float* block, const HeaderReader& reader, const uint8_t* panel,
                                 int step) {
  const uint8_t* levels = panel + reader.header.bytes + size_t(step) * kBlockSize;
  UNROLLED_FOR (int first = 0; first < kSide; first += kHalfStep) {
    const PerOutput scales = reader.scales(panel, reader.index_of(step * kSide + first));
    UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
      const Vec scale = scales[vec] * Float8::kGain;
      UNROLLED_FOR (int input = first; input < first + kHalfStep; ++input) {
        const int at = input * kSide + vec * kLanes;
        store(block + at, Float8::read(levels + at) * scale);
      }
    }
  }
}

// Writes the levels of the block at `step` as floats, less the middle level.
template <class Format>
void centre_levels(float* block, const uint8_t* levels, int step) {
  const uint8_t* span = levels + size_t(step / 2) * Format::kBytes;
  constexpr unsigned kTurns = Format::kTurns / 2;
  for (unsigned turn = 0; turn < kTurns; ++turn) {
    for (int vec = 0; vec < kSideVecs; ++vec) {
      const Words slots = Format::levels(span, step % 2 * kTurns + turn, vec);
      UNROLLED_FOR (int slot = 0; slot < Format::kSlots; ++slot) {
        const Words at_top = ((slots >> slot * Format::kSlotBits) - Format::kMiddle) << 24;
        store(block + (turn * Format::kSlots + slot) * kSide + vec * kLanes,
              to_floats(Ints(at_top) >> 24) * Format::kGain);
      }
    }
  }
}

// Does what `expand_float8` does, for integer or table levels.
inline void expand_levels(float* block, Dtype dtype, const HeaderReader& reader,
                          const uint8_t* panel, int step) {
  with_level_format(dtype, [&]<class Format>(Format) {
    centre_levels<Format>(block, panel + reader.header.bytes, step);
  });
  const Scaling& scaling = reader.scaling;
  const Vec middle = splat(scaling.has_corrections() ? middle_level(reader.bits) : 0);
  for (int first = 0; first < kSide; first += kHalfStep) {
    const GroupIndex at = reader.index_of(step * kSide + first);
    const PerOutput scales = reader.scales(panel, at);
    const PerOutput minimums = scaling.has_minimums ? reader.minimums(panel, at) : PerOutput{};
    for (int vec = 0; vec < kSideVecs; ++vec) {
      const Vec shift = scaling.has_zeros ? middle - reader.zeros(panel, at, vec) : middle;
      UNROLLED_FOR (int input = 0; input < kHalfStep; ++input) {
        float* weights = block + (first + input) * kSide + vec * kLanes;
        store(weights, (load(weights) + shift) * scales[vec] + minimums[vec]);
      }
    }
  }
}

}  // namespace STOKER_MODULE
