// The operands of the integer kernels. Activations are quantised as they arrive, with a scale for
// each span of 32 inputs of one token. layouts/matrix.h defines span, level and tile.
//
// A run is the inputs whose products are summed as integers: a span, or half of one.
#pragma once

#include "kernels/layouts/levels.h"
#include "simd/transpose.h"

namespace STOKER_MODULE {

// One token's 32 activations, as integers of so many bits.
template <int Bits>
struct Span {
  static constexpr int kTurns = Bits;  // see layouts/levels.h
  uint32_t words[kTurns];
  float scale;
  // For each run, -(the sum of its integers) * scale * the middle level. Adding it to a product
  // accounts for the weights' zero point.
  float offsets[2];
};

// What activations have to know of the weights that they will meet.
struct SpanTarget {
  bool is_halved;
  float middle_level, gain;

  explicit SpanTarget(const Matrix& matrix) {
    with_level_format(matrix.dtype, [&]<class Format>(Format) {
      is_halved = Format::kAlwaysHalved || matrix.scaling.group % kSpan;
      middle_level = Format::kMiddle;
      gain = Format::kGain;
    });
  }
};

// Quantises `count` whole spans, at most one for each lane, to spans that lie `stride` apart.
template <int Bits>
__attribute__((noinline)) void quantise_spans(Span<Bits>* __restrict spans, int stride,
                                              const float* __restrict from, int count,
                                              SpanTarget target) {
  using Integer = std::conditional_t<Bits == 8, int8_t, int16_t>;
  constexpr int kVecs = kSpan / kLanes;
  constexpr float kLargest = middle_level(Bits) - 1;
  Vec largest[kLanes], halves[2][kLanes];
  ROLLED_FOR (int span = count; span < kLanes; ++span) {
    largest[span] = splat(1);
    halves[0][span] = halves[1][span] = Vec{};
  }
  ROLLED_FOR (int span = 0; span < count; ++span) {
    // Another core may have written the rows, so those that follow are fetched early.
    __builtin_prefetch(from + (span + 2 * kLanes) * kSpan);
    __builtin_prefetch(from + (span + 2 * kLanes) * kSpan + kSpan / 2);
    Vec top = splat(1e-30f);
    UNROLLED_FOR (int vec = 0; vec < kVecs; ++vec) {
      top = max(Vec(load<Words>(from + span * kSpan + vec * kLanes) & 0x7FFFFFFF), top);
    }
    largest[span] = top;
  }
  const Vec tops = reduce_each(largest, [](Vec a, Vec b) { return max(a, b); });
  float inverses[kLanes];
  store(inverses, kLargest / tops);
  ROLLED_FOR (int span = 0; span < count; ++span) {
    Vec sums[2] = {-Vec{}, -Vec{}};
    UNROLLED_FOR (int vec = 0; vec < kVecs; ++vec) {
      const Vec values = load(from + span * kSpan + vec * kLanes);
      const Vec shifted = fma(values, splat(inverses[span]), splat(0x1.8p23f));  // rounds
      sums[2 * vec / kVecs] += shifted - 0x1.8p23f;
      store_narrowed<Integer>(spans[span * stride].words + vec * Bits / kVecs, Ints(shifted));
    }
    halves[0][span] = target.is_halved ? sums[0] : sums[0] + sums[1];
    halves[1][span] = sums[1];
  }
  const Vec scales = tops * (1 / kLargest) * target.gain;
  auto offsets_of = [&](const Vec* sums) STOKER_INLINE_LAMBDA {  // These keep a NaN.
    return reduce_each(sums, [](Vec a, Vec b) { return a + b; }) * scales * -target.middle_level;
  };
  const Vec offsets[2] = {offsets_of(halves[0]), target.is_halved ? offsets_of(halves[1]) : Vec{}};
  ROLLED_FOR (int span = 0; span < count; ++span, spans += stride) {
    spans->scale = scales[span];
    spans->offsets[0] = offsets[0][span];
    spans->offsets[1] = offsets[1][span];
  }
}

// Quantises `width` floats as one row of a tile's operands, which are laid out [span][height].
template <int Bits>
void put_spans(Span<Bits>* tile, int height, int row, const float* from, int width,
               SpanTarget target) {
  const int whole = width / kSpan;
  for (int first = 0; first < whole; first += kLanes) {
    quantise_spans(tile + first * height + row, height, from + first * kSpan,
                   std::min(kLanes, whole - first), target);
  }
  if (width % kSpan) {
    float padded[kSpan] = {};
    std::copy(from + whole * kSpan, from + width, padded);
    quantise_spans(tile + whole * height + row, height, padded, 1, target);
  }
}

}  // namespace STOKER_MODULE
