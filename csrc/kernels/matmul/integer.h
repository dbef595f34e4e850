// The integer micro-kernel: integer or table levels times quantised activations (W4A8, W8A16 and
// the like). Activations are quantised as they arrive, with a scale for each span of 32 inputs of
// one token. layouts/matrix.h defines span, level, panel, strip, tile and band.
//
// A run is the inputs whose products are summed as integers: a span, or half of one.
#pragma once

#include "kernels/layouts/scaled.h"
#include "kernels/matmul/tile.h"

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

// Quantises `width` floats as one row of a tile's operands, which are laid out [span][height].
template <int Bits>
STOKER_INLINE void put_spans(Span<Bits>* tile, int height, int row, const float* from, int width,
                             SpanTarget target) {
  using Integer = std::conditional_t<Bits == 8, int8_t, int16_t>;
  constexpr int kVecs = kSpan / kLanes;
  constexpr float kLargest = middle_level(Bits) - 1;
  for (int first = 0; first < width; first += kSpan, tile += height) {
    Span<Bits>& span = tile[row];
    Vec values[kVecs];
    Vec largest = splat(1e-30f);
    UNROLLED_FOR (int vec = 0; vec < kVecs; ++vec) {
      values[vec] = load_first(from + first + vec * kLanes, width - first - vec * kLanes);
      largest = max(Vec(Words(values[vec]) & 0x7FFFFFFF), largest);
    }
    const float top = max_of(largest);
    const float inverse = kLargest / top;
    Vec sums[2] = {};
    UNROLLED_FOR (int vec = 0; vec < kVecs; ++vec) {
      Vec shifted = fma(values[vec], splat(inverse), splat(0x1.8p23f));  // rounds into the low bits
      sums[2 * vec / kVecs] += shifted - 0x1.8p23f;
      store_narrowed<Integer>(span.words + vec * Bits / kVecs, Ints(shifted));
    }
    const float scale = top * (1 / kLargest) * target.gain;
    auto offset = [&](Vec sum) { return sum_of(sum) * scale * -target.middle_level; };  // keeps NaN
    span.scale = scale;
    if (target.is_halved) {
      span.offsets[0] = offset(sums[0]);
      span.offsets[1] = offset(sums[1]);
    } else {
      span.offsets[0] = offset(sums[0] + sums[1]);
    }
  }
}

// A tile multiplies this many registers of outputs at once, so that each broadcast of an operand
// feeds two dot products. On AVX-512 that is a pair of panels.
constexpr int kIntegerVecs = std::max(2, kSideVecs);
constexpr int kIntegerPanels = kIntegerVecs / kSideVecs;
constexpr int kIntegerTileRows = kSumRegisters / kIntegerVecs;

// The floats that turn a run's integer sums into products, for the outputs of one panel.
struct Factors {
  PerOutput scales;
  PerOutput corrections;  // These multiply the run's offset, for a zero point or a minimum.
};

// Reads the factors of `count` runs of `length` inputs from a panel's header, from input `first`
// on. This is apart from the kernels, so that they need not know the many forms of a header.
__attribute__((noinline)) inline void read_factors(Factors* __restrict out,
                                                   const HeaderReader& __restrict reader,
                                                   const uint8_t* panel, int first, int length,
                                                   int count) {
  const Scaling& scaling = reader.scaling;
  const float per_middle = 1.f / middle_level(reader.bits);
  GroupIndex at = reader.index_of(first);
  int group_end = (at.group + 1) * scaling.group;
  int super_group_end = (at.super_group + 1) * scaling.super_group;
  for (int end = first + length; count; --count, ++out, end += length) {
    const PerOutput scales = reader.scales(panel, at);
    out->scales = scales;
    if (scaling.has_minimums) {
      const PerOutput minimums = reader.minimums(panel, at);
      UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
        out->corrections.vecs[vec] = fma(minimums[vec], splat(-per_middle), -scales[vec]);
      }
    } else if (scaling.has_zeros) {
      UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
        out->corrections.vecs[vec] = (reader.zeros(panel, at, vec) * per_middle - 1) * scales[vec];
      }
    }
    if (end == group_end) {
      ++at.group;
      group_end += scaling.group;
    }
    if (end == super_group_end) {
      ++at.super_group;
      super_group_end += scaling.super_group;
    }
  }
}

// Adds one run's products to out[panel][height][16], for `Rows` rows of a tile and `Vecs` registers
// of outputs. levels_of(turn, vec) gives the weights, and factors[panel * factors_stride] the rest.
// The integer sums are exact, and each output adds its runs in order, so a token's bits do not
// depend on the tile's shape.
template <int Height, int Vecs, int Runs, int Rows = Height, int Bits, class LevelsOf>
STOKER_INLINE void add_run(float* __restrict out, const Span<Bits>* operands, int run,
                           const LevelsOf& levels_of, const Factors* factors, size_t factors_stride,
                           bool has_corrections) {
  using Products = Dot<Bits>;
  using Sums = typename Products::Sums;
  constexpr int kAtOnce = std::min<int>(Rows, kSumRegisters * sizeof(Vec) / sizeof(Sums[Vecs]));
  constexpr int kTurns = Span<Bits>::kTurns / Runs;
  Sums sums[kAtOnce][Vecs];
  UNROLLED_FOR (int turn = 0; turn < kTurns; ++turn) {
    if (kAtOnce > 3) {
      compiler_barrier();
    }
    Words levels[Vecs];
    UNROLLED_FOR (int vec = 0; vec < Vecs; ++vec) {
      levels[vec] = levels_of(run * kTurns + turn, vec);
    }
    UNROLLED_FOR (int row = 0; row < kAtOnce; ++row) {
      const Words operand = Words{} + operands[row].words[run * kTurns + turn];
      UNROLLED_FOR (int vec = 0; vec < Vecs; ++vec) {
        sums[row][vec] = turn ? Products::add(sums[row][vec], levels[vec], operand)
                              : Products::first(levels[vec], operand);
      }
    }
  }
  auto finish = [&](bool corrects) STOKER_INLINE_LAMBDA {
    Vec scales[Vecs], corrections[Vecs];
    UNROLLED_FOR (int vec = 0; vec < Vecs; ++vec) {
      const Factors& of_panel = factors[vec / kSideVecs * factors_stride];
      scales[vec] = of_panel.scales[vec % kSideVecs];
      corrections[vec] = corrects ? of_panel.corrections[vec % kSideVecs] : Vec{};
    }
    UNROLLED_FOR (int row = 0; row < kAtOnce; ++row) {
      const Vec scale = splat(operands[row].scale);
      const Vec offset = splat(operands[row].offsets[run]);
      UNROLLED_FOR (int vec = 0; vec < Vecs; ++vec) {
        float* to = out + (vec / kSideVecs * Height + row) * kSide + vec % kSideVecs * kLanes;
        const Vec centred = fma(to_floats(Products::total(sums[row][vec])), scale, offset);
        const Vec sum = fma(centred, scales[vec], load(to));
        store(to, corrects ? fma(offset, corrections[vec], sum) : sum);
      }
      if (kAtOnce > 3) {
        compiler_barrier();
      }
    }
  };
  has_corrections ? finish(true) : finish(false);
  if constexpr (Rows > kAtOnce) {  // The registers had no room for all the rows.
    add_run<Height, Vecs, Runs, Rows - kAtOnce>(out + kAtOnce * kSide, operands + kAtOnce, run,
                                                levels_of, factors, factors_stride,
                                                has_corrections);
  }
}

// One span's levels of `kIntegerPanels` panels, unpacked once for all the tiles of a band.
template <int Bits>
struct UnpackedSpan {
  Words levels[Span<Bits>::kTurns][kIntegerVecs];
};

// Unpacks a panel's levels into the registers from `first` on of each span.
template <class Format>
void unpack_levels(UnpackedSpan<Format::kSlotBits>* __restrict out, int first, int spans,
                   const uint8_t* levels) {
  for (; spans; --spans, ++out, levels += Format::kBytes) {
    UNROLLED_FOR (int turn = 0; turn < Format::kTurns; ++turn) {
      UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
        out->levels[turn][first + vec] = Format::levels(levels, turn, vec);
      }
    }
  }
}

// A share of the next strip, which a tile prefetches while it multiplies.
struct Ahead {
  const uint8_t* data;
  size_t stride;  // bytes from one panel to the next
  int advance;    // bytes for each span
};

// Sets out[panel][height][16] to operands[span][height] times unpacked panels. `factors` is
// [panel][run].
template <int Runs, int Height = 1, int Bits>
void multiply_unpacked(float* __restrict out, const Span<Bits>* operands, int height, int spans,
                       const UnpackedSpan<Bits>* weights, const Factors* factors,
                       bool has_corrections, Ahead ahead) {
  if constexpr (Height < kIntegerTileRows) {
    if (height > Height) {
      return multiply_unpacked<Runs, Height + 1>(out, operands, height, spans, weights, factors,
                                                 has_corrections, ahead);
    }
  }
  std::fill_n(out, kIntegerPanels * Height * kSide, 0.f);
  const size_t runs = spans * Runs;
  for (; spans; --spans, ++weights, operands += Height, ahead.data += ahead.advance) {
    for (int line = 0; line < ahead.advance; line += 64) {
      UNROLLED_FOR (int panel = 0; panel < kIntegerPanels; ++panel) {
        __builtin_prefetch(ahead.data + panel * ahead.stride + line, 0, 2);
      }
    }
    auto levels_of = [&](int turn, int vec)
                         STOKER_INLINE_LAMBDA { return weights->levels[turn][vec]; };
    UNROLLED_FOR (int run = 0; run < Runs; ++run) {
      add_run<Height, kIntegerVecs, Runs>(out, operands, run, levels_of, factors++, runs,
                                          has_corrections);
    }
  }
}

// Sets out[panel][Height][16] for the first `Panels` of a strip, read in place and side by side.
// Each has its own load instructions. A loop over them would show the hardware's prefetcher a
// stride, and it would waste a third of the bandwidth on the panels that seem to come next.
template <class Format, int Runs, int Height, int Panels>
void multiply_packed_panels(float* __restrict out, const Span<Format::kSlotBits>* operands,
                            int spans, const HeaderReader& reader, const Strip& strip,
                            bool bypasses_l3) {
  constexpr int kSpansAtOnce = 4;  // Their factors are read together, and stay in the L1 cache.
  constexpr int kLines = Format::kBytes / 64 + 1;  // The last is a span's share of a header.
  constexpr int kBytesAhead = 4096 / Panels;
  const size_t stride = strip.stride;
  const bool has_corrections = !Format::kHasTable && reader.scaling.has_corrections();
  std::fill_n(out, Panels * Height * kSide, 0.f);
  const uint8_t* span = strip.data + reader.header.bytes;
  const uint8_t* const end = span + size_t(spans) * Format::kBytes;
  // Prefetches run down each panel, and from its end on into the header of the one that follows.
  const int advance = Format::kBytes + ceil_div(reader.header.bytes, spans);
  const uint8_t* ahead = std::min(span + kBytesAhead, end);
  for (int first = 0; first < spans; first += kSpansAtOnce) {
    const int count = std::min(kSpansAtOnce, spans - first);
    Factors factors[Panels][kSpansAtOnce * Runs];
    for (int panel = 0; panel < Panels; ++panel) {
      read_factors(factors[panel], reader, strip.data + panel * stride, first * kSpan, kSpan / Runs,
                   count * Runs);
    }
    for (int at = 0; at < count; ++at, span += Format::kBytes, operands += Height) {
      const uint8_t* lines = ahead < end ? ahead : strip.next + (ahead - end);
      ahead += advance;
      UNROLLED_FOR (int panel = 0; panel < Panels; ++panel) {
        // Prefetches alternate among the streams, which is a tenth faster than bursts.
        UNROLLED_FOR (int line = panel * kLines; line < (panel + 1) * kLines; ++line) {
          const uint8_t* address = lines + line % Panels * stride + line / Panels * 64;
          if (Panels == 1 && bypasses_l3) {
            __builtin_prefetch(address, 0, 0);
          } else {
            __builtin_prefetch(address);
          }
        }
        auto levels_of = [&](int turn, int vec) STOKER_INLINE_LAMBDA {
          return Format::levels(span + panel * stride, turn, vec);
        };
        UNROLLED_FOR (int run = 0; run < Runs; ++run) {
          add_run<Height, kSideVecs, Runs>(out + panel * Height * kSide, operands, run, levels_of,
                                           &factors[panel][at * Runs + run], 0, has_corrections);
        }
      }
    }
  }
}

// Sets out[panel][height][16] for a strip that is read in place. Only one or two rows are so bound
// by memory that they gain from several streams.
template <class Format, int Runs, int Height = 1>
void multiply_packed(float* out, const Span<Format::kSlotBits>* operands, int height, int spans,
                     const HeaderReader& reader, Strip strip, Reading reading) {
  if constexpr (Height < kIntegerTileRows) {
    if (height > Height) {
      return multiply_packed<Format, Runs, Height + 1>(out, operands, height, spans, reader, strip,
                                                       reading);
    }
  }
  if constexpr (Height <= 2) {
    if (!reading.is_one_stream && strip.panels == kMaxPanels) {
      return multiply_packed_panels<Format, Runs, Height, kMaxPanels>(out, operands, spans, reader,
                                                                      strip, false);
    }
  }
  for (int panel = 0; panel < strip.panels; ++panel, out += Height * kSide) {
    const uint8_t* data = strip.data + panel * strip.stride;
    const Strip one{strip.first_panel + panel, 1, data, 0,
                    panel + 1 < strip.panels ? data + strip.stride : strip.next};
    multiply_packed_panels<Format, Runs, Height, 1>(out, operands, spans, reader, one,
                                                    reading.bypasses_l3);
  }
}

}  // namespace STOKER_MODULE
