// The integer micro-kernel: int4 or int8 weights times quantised activations (W4A8 and W8A16).
// Activations are quantised as they arrive, with a scale for each span of 32 inputs of one token.
// layouts/matrix.h defines span, level, panel, strip, tile and band.
#pragma once

#include "kernels/layouts/scaled.h"
#include "kernels/matmul/tile.h"
#include "simd/dot.h"

namespace STOKER_MODULE {

// One token's 32 quantised activations. A turn is one dot-product instruction for each output. A
// stored word of weights serves two turns: first with its even levels, then with its odd ones.
template <int Bits>
struct Span {
  static constexpr int kTurns = 2 * Bits;
  uint32_t words[kTurns];
  float scale;
  // -(the sum of the quantised activations) * scale * the middle level. Adding it to a product
  // accounts for the weights' zero point.
  float offset;

  uint32_t operand(int turn) const { return words[Bits == 4 ? turn : turn / 2 + turn % 2 * 8]; }
};

// Quantises `width` floats as one row of a tile's operands, which are laid out [span][height].
template <int Bits>
STOKER_INLINE void put_spans(Span<Bits>* tile, int height, int row, const float* from, int width) {
  constexpr int kVecs = kSpan / kLanes;
  constexpr float kLargest = middle_level(2 * Bits) - 1;
  for (int first = 0; first < width; first += kSpan, tile += height) {
    Vec values[kVecs];
    Vec largest = splat(1e-30f);
    Vec sums = {};
    UNROLLED_FOR (int vec = 0; vec < kVecs; ++vec) {
      values[vec] = load_first(from + first + vec * kLanes, width - first - vec * kLanes);
      largest = max(Vec(Words(values[vec]) & 0x7FFFFFFF), largest);
    }
    const float top = max_of(largest);
    const float inverse = kLargest / top;
    uint32_t levels[kSpan];
    UNROLLED_FOR (int vec = 0; vec < kVecs; ++vec) {
      Vec shifted = fma(values[vec], splat(inverse), splat(0x1.8p23f));  // rounds into the low bits
      sums += shifted - 0x1.8p23f;
      store(levels + vec * kLanes, Words(shifted) & ((1 << 2 * Bits) - 1));
    }
    using Eight = uint32_t __attribute__((vector_size(32)));
    Eight parts[4];
    std::memcpy(parts, levels, sizeof parts);
    parts[0] |= parts[2] << 16;
    parts[1] |= parts[3] << 16;
    if (Bits == 4) {
      parts[0] |= parts[1] << 8;
    }
    std::memcpy(tile[row].words, parts, sizeof tile->words);
    tile[row].scale = top * (1 / kLargest);
    tile[row].offset = sum_of(sums) * tile[row].scale * -middle_level(Bits);  // keeps any NaN
  }
}

// A cursor that reads a panel in its stored form, one span after another.
template <int Bits>
struct PackedLevels {
  ScaledPanel panel;
  int spans_per_group;
  int group = 0;
  int left = spans_per_group;

  STOKER_INLINE Words levels(int turn, int vec) const {
    Words both = load<Words>(panel.levels + turn / 2 * 64 + vec * sizeof(Words));
    return both >> turn % 2 * Bits & (Bits == 4 ? 0x0F0F0F0F : 0x00FF00FF);
  }
  STOKER_INLINE Vec scale(int vec) const { return panel.scale(group, vec); }
  bool has_zeros() const { return panel.zeros; }
  // Returns the factor of `Span::offset` that corrects for a zero point other than the middle
  // level.
  STOKER_INLINE Vec zero_correction(int vec) const {
    return (panel.zero(group, vec) * (1.f / middle_level(Bits)) - 1) * scale(vec);
  }
  STOKER_INLINE void next() {
    panel.levels += kSpan * kSide * Bits / 8;
    if (!--left) {
      ++group;
      left = spans_per_group;
    }
  }
};

// The same cursor over a panel that has been unpacked once for all the tiles of a band.
template <int Bits>
struct UnpackedLevels {
  struct Record {
    Words levels[Span<Bits>::kTurns][kSideVecs];
    Vec scales[kSideVecs], zero_corrections[kSideVecs];
  };
  const Record* record;
  bool zeros;

  static void unpack(Record* records, PackedLevels<Bits> from, int spans) {
    for (Record* to = records; to < records + spans; ++to, from.next()) {
      UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
        UNROLLED_FOR (int turn = 0; turn < Span<Bits>::kTurns; ++turn) {
          to->levels[turn][vec] = from.levels(turn, vec);
        }
        to->scales[vec] = from.scale(vec);
        if (from.has_zeros()) {
          to->zero_corrections[vec] = from.zero_correction(vec);
        }
      }
    }
  }

  STOKER_INLINE Words levels(int turn, int vec) const { return record->levels[turn][vec]; }
  STOKER_INLINE Vec scale(int vec) const { return record->scales[vec]; }
  bool has_zeros() const { return zeros; }
  STOKER_INLINE Vec zero_correction(int vec) const { return record->zero_corrections[vec]; }
  STOKER_INLINE void next() { ++record; }
};

// Adds one span's products to out[height][16]. The integer sums are exact, and each output adds its
// spans in order, so a token's bits do not depend on the tile's height.
template <int Height, int Bits, class Levels>
STOKER_INLINE void add_span_at_once(float* __restrict out, const Span<Bits>* operands,
                                    const Levels& panel) {
  using Products = Dot<Bits>;
  typename Products::Sums sums[Height][kSideVecs];
  UNROLLED_FOR (int turn = 0; turn < Span<Bits>::kTurns; ++turn) {
    if (Height > 3) {
      compiler_barrier();
    }
    Words levels[kSideVecs];
    UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
      levels[vec] = panel.levels(turn, vec);
    }
    UNROLLED_FOR (int row = 0; row < Height; ++row) {
      UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
        sums[row][vec] =
            turn ? Products::add(sums[row][vec], levels[vec], Words{} + operands[row].operand(turn))
                 : Products::first(levels[vec], Words{} + operands[row].operand(turn));
      }
    }
  }
  Vec scales[kSideVecs];
  UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
    scales[vec] = panel.scale(vec);
  }
  UNROLLED_FOR (int row = 0; row < Height; ++row) {
    UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
      float* to = out + row * kSide + vec * kLanes;
      Vec sum = fma(to_floats(Products::total(sums[row][vec])), splat(operands[row].scale),
                    splat(operands[row].offset));
      store(to, fma(sum, scales[vec], load(to)));
    }
    if (Height > 3) {
      compiler_barrier();
    }
  }
  if (panel.has_zeros()) {
    UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
      const Vec zero_correction = panel.zero_correction(vec);
      UNROLLED_FOR (int row = 0; row < Height; ++row) {
        float* to = out + row * kSide + vec * kLanes;
        store(to, fma(splat(operands[row].offset), zero_correction, load(to)));
      }
    }
  }
}

// Calls `add_span_at_once` on as many rows at a time as have room in the registers.
template <int Height, int Bits, class Levels>
STOKER_INLINE void add_span(float* out, const Span<Bits>* operands, const Levels& panel) {
  constexpr int kAtOnce = kTileRows * sizeof(Vec) / sizeof(typename Dot<Bits>::Sums);
  add_span_at_once<std::min(Height, kAtOnce)>(out, operands, panel);
  if constexpr (Height > kAtOnce) {
    add_span<Height - kAtOnce>(out + kAtOnce * kSide, operands + kAtOnce, panel);
  }
}

// Sets out[height][16] to operands[span][height] times one unpacked panel. Each span prefetches
// `Lines` cache lines from `ahead`, which then moves on by `advance` bytes.
template <int Lines, int Height = 1, int Bits>
void multiply_unpacked(float* __restrict out, const Span<Bits>* operands, int height, int spans,
                       UnpackedLevels<Bits> panel, const uint8_t* ahead, int advance) {
  if constexpr (Height < kTileRows) {
    if (height > Height) {
      return multiply_unpacked<Lines, Height + 1>(out, operands, height, spans, panel, ahead,
                                                  advance);
    }
  }
  std::fill_n(out, Height * kSide, 0.f);
  for (; spans; --spans, panel.next(), operands += Height, ahead += advance) {
    UNROLLED_FOR (int line = 0; line < Lines; ++line) {
      __builtin_prefetch(ahead + 64 * line, 0, 2);
    }
    add_span<Height>(out, operands, panel);
  }
}

// Sets out[panel][height][16] for a strip, whose panels are read in place and side by side.
template <int Height = 1, int Bits>
void multiply_packed(float* __restrict out, const Span<Bits>* operands, int height, int spans,
                     const PackedLevels<Bits>& first, const Strip& strip) {
  if constexpr (Height < kTileRows) {
    if (height > Height) {
      return multiply_packed<Height + 1>(out, operands, height, spans, first, strip);
    }
  }
  const size_t panels = strip.panels;
  const size_t stride = strip.stride;
  std::fill_n(out, panels * Height * kSide, 0.f);
  PackedLevels<Bits> cursor = first;  // a copy that can live in registers
  // Prefetches run down each stream, and so from a panel's end on into the next one's scales.
  const int advance = Bits * 64 + ceil_div(int(first.panel.levels - first.panel.scales), spans);
  const uint8_t* ahead = first.panel.levels + advance;
  for (; spans; --spans, cursor.next(), operands += Height, ahead += advance) {
    PackedLevels<Bits> levels = cursor;
    for (size_t at = 0; at < panels; ++at, levels.panel.advance(stride)) {
      // Prefetches alternate among the streams, line by line. That is a tenth faster than bursts.
      UNROLLED_FOR (int line = 0; line < Bits / kMemoryStreams; ++line) {
        UNROLLED_FOR (int stream = 0; stream < kMemoryStreams; ++stream) {
          __builtin_prefetch(ahead + stream * stride + 64 * (at * (Bits / kMemoryStreams) + line));
        }
      }
      __builtin_prefetch(ahead + at * stride + 64 * Bits);
      add_span<Height>(out + at * Height * kSide, operands, levels);
    }
  }
}

}  // namespace STOKER_MODULE
