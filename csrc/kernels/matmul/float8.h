// Multiplies FP8 weights. layouts/scaled.h describes the matrix, and a line is 64 bytes of a panel,
// which is 4 inputs.
//
// For an fp32 product, a level is multiplied by its scale first. A bfloat16 holds a level exactly,
// but not a weight. So there each group has a chain of its own, and the chains are scaled and added
// in order.
#pragma once

#include "kernels/layouts/scaled.h"
#include "kernels/matmul/tile.h"

namespace STOKER_MODULE {

constexpr int kLineInputs = 64 / kSide;

// Whether a format has dot products of bfloat16, so that the scales apply to the sums.
template <class Format>
constexpr bool kScalesSums = Format::kTurns < kSide;

// What the kernels need to know of an FP8 matrix's panels. They have no super-groups.
struct Float8Panels {
  explicit Float8Panels(const Matrix& matrix)
      : inputs(matrix.padded_inputs()),
        group(matrix.scaling.group),
        header_bytes(matrix.header().bytes),
        scale_dtype(matrix.scaling.dtype) {}

  // Returns a group's scales, times the factor that `Float8::read` leaves out.
  STOKER_INLINE PerOutput scales(const uint8_t* panel, int index) const {
    PerOutput numbers = read_numbers(panel, scale_dtype, index);
    UNROLLED_FOR (Vec& number : numbers.vecs) {
      number *= Float8::kGain;
    }
    return numbers;
  }

  int inputs, group, header_bytes;
  ScaleDtype scale_dtype;
};

// Does what `Float8::read` does, for two registers at once.
STOKER_INLINE void read_float8s(Vec* to, const uint8_t* levels) {
#if defined(__AVX2__)
  using Wide = VectorOf<uint16_t, 2 * kLanes>::Type;
#if defined(__AVX512F__)
  const Wide wide = Wide(_mm512_cvtepi8_epi16(load<__m256i>(levels))) << 7 & 0xBF80;
  to[0] = Float16::decode(Halves(_mm512_maskz_extracti64x4_epi64(0xFF, __m512i(wide), 0)));
  to[1] = Float16::decode(Halves(_mm512_maskz_extracti64x4_epi64(0xFF, __m512i(wide), 1)));
#else
  const Wide wide = Wide(_mm256_cvtepi8_epi16(load<__m128i>(levels))) << 7 & 0xBF80;
  to[0] = Float16::decode(Halves(_mm256_castsi256_si128(__m256i(wide))));
  to[1] = Float16::decode(Halves(_mm256_extracti128_si256(__m256i(wide), 1)));
#endif
#else
  to[0] = Float8::read(levels);
  to[1] = Float8::read(levels + kLanes);
#endif
}

// Reads a line as pairs of bfloat16, [pair of inputs][vec], with the values of `Float8::read`.
STOKER_INLINE void read_float8_pairs(Words (&to)[2][kSideVecs], const uint8_t* line) {
#if defined(__AVX512BF16__) && defined(__AVX2__)  // which an emulated build lacks
  // A normal number needs only a shift and a new bias. Few lines have a zero or a subnormal.
  if (!_mm512_testn_epi8_mask(load<__m512i>(line), _mm512_set1_epi8(0x78))) [[likely]] {
    using Wide = VectorOf<uint16_t, 2 * kLanes>::Type;
    Wide sources = {};
    UNROLLED_FOR (int lane = 0; lane < 2 * kLanes; ++lane) {
      sources[lane] = lane / 2 + lane % 2 * kLanes;
    }
    UNROLLED_FOR (int pair = 0; pair < 2; ++pair) {
      const __m512i levels = _mm512_cvtepi8_epi16(load<__m256i>(line + 2 * kSide * pair));
      const auto joined = Wide(_mm512_permutexvar_epi16(__m512i(sources), levels));
      to[pair][0] = (Words(joined << 4) & 0x87F087F0) | 0x38003800;
    }
    return;
  }
#endif
  UNROLLED_FOR (int pair = 0; pair < 2; ++pair) {
    UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
      const uint8_t* first = line + 2 * kSide * pair + vec * kLanes;
      to[pair][vec] = Words(Float8::read(first)) >> 16 | Words(Float8::read(first + kSide));
    }
  }
}

// Calls take(turn, vec, weights) with each of a line's registers in `Format`.
template <class Format, class Take>
STOKER_INLINE void widen_line(const uint8_t* line, const PerOutput& scales, const Take& take) {
  if constexpr (kScalesSums<Format>) {
    Words pairs[2][kSideVecs];
    read_float8_pairs(pairs, line);
    UNROLLED_FOR (int at = 0; at < 2 * kSideVecs; ++at) {
      take(at / kSideVecs, at % kSideVecs, pairs[at / kSideVecs][at % kSideVecs]);
    }
  } else {
    UNROLLED_FOR (int first = 0; first < kLineInputs * kSideVecs; first += 2) {
      Vec levels[2];
      read_float8s(levels, line + first * kLanes);
      UNROLLED_FOR (int at = first; at < first + 2; ++at) {
        take(at / kSideVecs, at % kSideVecs, levels[at - first] * scales[at % kSideVecs]);
      }
      compiler_barrier();
    }
  }
}

// Writes a line's part of a plain block.
template <class Format>
STOKER_INLINE void store_line(typename Format::Stored* to, const uint8_t* line,
                              const PerOutput& scales) {
  widen_line<Format>(line, scales, [&](int turn, int vec, auto weights) STOKER_INLINE_LAMBDA {
    store(to + Format::index(turn * kSide / Format::kTurns, vec * kLanes), weights);
  });
}

// Widens a panel to plain blocks.
template <class Format>
void widen_panel(typename Format::Stored* blocks, Float8Panels layout, const uint8_t* panel) {
  const uint8_t* levels = panel + layout.header_bytes;
  for (int input = 0, group = 0; input < layout.inputs; ++group) {
    const PerOutput scales = layout.scales(panel, group);
    const int end = std::min(layout.inputs, input + layout.group);
    for (; input < end; input += kLineInputs) {
      store_line<Format>(blocks + input * kSide, levels + input * kSide, scales);
    }
  }
}

// Adds a group's chains to a strip's sums. Both are [panel][height][16].
STOKER_INLINE void add_group(float* sums, const float* chains, int height,
                             const Float8Panels& layout, const Strip& strip, int group) {
  for (int panel = 0; panel < strip.panels; ++panel) {
    const PerOutput scales = layout.scales(strip.data + panel * strip.stride, group);
    for (int row = 0; row < height; ++row) {
      UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec, sums += kLanes, chains += kLanes) {
        store(sums, fma(load(chains), scales[vec], group ? load(sums) : Vec{}));
      }
    }
  }
}

// Computes the sums of `Height` rows and `Panels` panels with the same multiply-adds as for the
// blocks of `widen_panel`, in the same order. The weights never leave the registers.
template <class Format, int Height, int Panels>
STOKER_INLINE void multiply_float8_panels(float* out, const typename Format::Operand* operands,
                                          const Float8Panels layout, const uint8_t* panels,
                                          size_t stride) {
  constexpr int kPrefetchBytes = 2048;
  const uint8_t* lines = panels + layout.header_bytes;
  Vec sums[Height][Panels * kSideVecs] = {};
  for (int input = 0, group = 0; input < layout.inputs; ++group) {
    PerOutput scales[Panels];
    UNROLLED_FOR (int panel = 0; panel < Panels; ++panel) {
      scales[panel] = layout.scales(panels + panel * stride, group);
    }
    Vec chains[Height][Panels * kSideVecs] = {};
    auto& running = kScalesSums<Format> ? chains : sums;
    const int end = std::min(layout.inputs, input + layout.group);
    for (; input < end; input += kLineInputs, lines += 64) {
      const auto* inputs = operands + (input & -kSide) * (Height - 1) + input;
      UNROLLED_FOR (int panel = 0; panel < Panels; ++panel) {
        __builtin_prefetch(lines + panel * stride + kPrefetchBytes);
        auto multiply = [&](int turn, int vec, auto weights) STOKER_INLINE_LAMBDA {
          UNROLLED_FOR (int row = 0; row < Height; ++row) {
            Vec& sum = running[row][panel * kSideVecs + vec];
            sum = Format::madd(Format::operand(inputs + row * kSide, turn), weights, sum);
          }
        };
        widen_line<Format>(lines + panel * stride, scales[panel], multiply);
      }
    }
    UNROLLED_FOR (int vec = 0; vec < kScalesSums<Format> * Panels * kSideVecs; ++vec) {
      UNROLLED_FOR (int row = 0; row < Height; ++row) {
        const Vec scale = scales[vec / kSideVecs][vec % kSideVecs];
        sums[row][vec] = fma(chains[row][vec], scale, sums[row][vec]);
      }
    }
  }
  store_sums(out, sums);
}

// Tiles up to this height leave enough registers to widen levels without storing them.
constexpr int kFloat8Panels = 2;
constexpr int kFloat8Rows = std::min(8, kRegisters / 2 / kSideVecs);

// Sets out[panel][height][16] for a strip: as many panels at a time as fit, and the remainder by
// halves. The recursion turns `height` into a template argument.
template <class Format, int Height = 1, int Panels = kFloat8Panels>
void multiply_float8(float* out, const typename Format::Operand* operands, int height,
                     const Float8Panels& layout, Strip strip) {
  if constexpr (Height < kFloat8Rows && Panels == kFloat8Panels) {
    if (height > Height) {
      return multiply_float8<Format, Height + 1>(out, operands, height, layout, strip);
    }
  }
  // Each panel also needs registers for its scales.
  if constexpr (Panels == 1 || (Height + 1) * Panels * kSideVecs <= kSumRegisters) {
    for (; strip.panels >= Panels; strip.panels -= Panels) {
      multiply_float8_panels<Format, Height, Panels>(out, operands, layout, strip.data,
                                                     strip.stride);
      out += Panels * Height * kSide;
      strip.data += Panels * strip.stride;
    }
  }
  if constexpr (Panels > 1) {
    if (strip.panels) {
      multiply_float8<Format, Height, Panels / 2>(out, operands, height, layout, strip);
    }
  }
}

}  // namespace STOKER_MODULE
