// The integer micro-kernel: integer or table levels times quantised activations (W4A8, W8A16 and
// the like). layouts/matrix.h defines span, level, panel, strip, tile and band, and spans.h run.
#pragma once

#include "kernels/matmul/factors.h"
#include "kernels/matmul/spans.h"
#include "kernels/matmul/tile.h"

namespace STOKER_MODULE {

// AVX-512 VNNI's dot products broadcast an operand from memory themselves. A tile is then a single
// register wide, which leaves room for its float sums. Elsewhere it is at least two registers wide,
// so that each broadcast feeds two dot products. An emulated build lacks __AVX2__.
#if defined(__AVX512VNNI__) && defined(__AVX2__)
constexpr int kIntegerVecs = 1;

template <int Bits>
STOKER_INLINE Ints add_products(Ints sums, Words levels, const uint32_t& operand, bool is_first) {
  if (is_first) {
    asm volatile("vpxord %x0, %x0, %x0" : "=v"(sums));
  }
  if constexpr (Bits == 8) {
    asm volatile("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(levels), "m"(operand));
  } else {
    asm volatile("vpdpwssd %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(levels), "m"(operand));
  }
  return sums;
}

// Does what `fma` does, in the register of `sum`. The compiler would copy it to and fro.
STOKER_INLINE Vec add_product(Vec sum, Vec a, Vec b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#else
constexpr int kIntegerVecs = std::max(2, kSideVecs);

template <int Bits, class Sums>
STOKER_INLINE Sums add_products(const Sums& sums, Words levels, uint32_t operand, bool is_first) {
  return is_first ? Dot<Bits>::first(levels, Words{} + operand)
                  : Dot<Bits>::add(sums, levels, Words{} + operand);
}

STOKER_INLINE Vec add_product(Vec sum, Vec a, Vec b) { return fma(a, b, sum); }
#endif

constexpr int kIntegerPanels = kIntegerVecs / kSideVecs;
constexpr int kIntegerTileRows = kTileRows;

// Matrix instructions take the bands of more rows than that (see integer_amx.h and integer_i8mm.h).
#if defined(__AMX_INT8__) || defined(__ARM_FEATURE_MATMUL_INT8)
constexpr bool kHasIntegerMatrices = true;
#else
constexpr bool kHasIntegerMatrices = false;
#endif
constexpr int kUnpackedTileRows = kHasIntegerMatrices ? 16 : kIntegerTileRows;

// Adds one run's integer `total` to a float sum. Every integer kernel must do so in this one way.
STOKER_INLINE Vec add_scaled(Vec sum, Ints total, Vec scale, Vec offset, Vec scales,
                             Vec corrections, bool corrects) {
  sum = add_product(sum, fma(to_floats(total), scale, offset), scales);
  return corrects ? add_product(sum, offset, corrections) : sum;
}

// The float sums of a tile, [panel][Height][16], which begin as zeros and end in `out`. Meanwhile
// they are in registers, if those have room beside the integer sums of `Vecs` registers of outputs.
template <int Height, int Panels, int Vecs>
class TileSums {
 public:
  STOKER_INLINE explicit TileSums(float* out) : out_(out) {
    UNROLLED_FOR (int at = 0; at < kCount; ++at) {
      set(at, Vec{});
    }
  }
  STOKER_INLINE ~TileSums() {
    UNROLLED_FOR (int at = 0; at < kHeld * kCount; ++at) {
      store(out_ + at * kLanes, held_[at]);
    }
  }

  static constexpr int index(int vec, int row) {
    return (vec / kSideVecs * Height + row) * kSideVecs + vec % kSideVecs;
  }
  STOKER_INLINE Vec get(int at) const {
    if constexpr (kHeld) {
      return held_[at];
    } else {
      return load(out_ + at * kLanes);
    }
  }
  STOKER_INLINE void set(int at, Vec sum) {
    if constexpr (kHeld) {
      held_[at] = sum;
    } else {
      store(out_ + at * kLanes, sum);
    }
  }

 private:
  static constexpr int kCount = Height * Panels * kSideVecs;
  static constexpr bool kHeld = kCount + Height * Vecs <= kSumRegisters;
  float* out_;
  Vec held_[kHeld ? kCount : 1];
};

// Adds one run's products to `out`, for a tile's rows from `First` on, and for `Vecs` registers of
// outputs from `first_vec` on. levels_of(turn, vec) gives the weights, and factors[panel *
// factors_stride] the rest. The integer sums are exact, and each output adds its runs in order, so
// a token's bits do not depend on the tile's shape.
template <int Height, int Vecs, int Runs, int First = 0, int Bits, class LevelsOf>
STOKER_INLINE void add_run(auto& out, int first_vec, const Span<Bits>* operands, int run,
                           const LevelsOf& levels_of, const Factors* factors, size_t factors_stride,
                           bool has_corrections) {
  using Products = Dot<Bits>;
  using Sums = typename Products::Sums;
  constexpr int kAtOnce =
      std::min<int>(Height - First, kSumRegisters * sizeof(Vec) / sizeof(Sums[Vecs]));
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
      const uint32_t& operand = operands[row].words[run * kTurns + turn];
      UNROLLED_FOR (int vec = 0; vec < Vecs; ++vec) {
        sums[row][vec] = add_products<Bits>(sums[row][vec], levels[vec], operand, turn == 0);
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
        const int at = out.index(first_vec + vec, First + row);
        out.set(at, add_scaled(out.get(at), Products::total(sums[row][vec]), scale, offset,
                               scales[vec], corrections[vec], corrects));
      }
      if (kAtOnce > 3) {
        compiler_barrier();
      }
    }
  };
  has_corrections ? finish(true) : finish(false);
  if constexpr (First + kAtOnce < Height) {  // The registers had no room for all the rows.
    add_run<Height, Vecs, Runs, First + kAtOnce>(out, first_vec, operands + kAtOnce, run, levels_of,
                                                 factors, factors_stride, has_corrections);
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

  STOKER_INLINE void prefetch_span(int panels) {
    for (int line = 0; line < advance; line += 64) {
      UNROLLED_FOR (int panel = 0; panel < panels; ++panel) {
        __builtin_prefetch(data + panel * stride + line, 0, 2);
      }
    }
    data += advance;
  }
};

// Sets out[panel][height][16] to operands[span][height] times unpacked panels. `factors` is
// [panel][run]. Only a band of several tiles is unpacked, so none is under half the full height.
template <int Runs, int Height = kIntegerTileRows / 2, int Bits>
__attribute__((noinline)) void multiply_unpacked(float* __restrict out, const Span<Bits>* operands,
                                                 int height, int spans,
                                                 const UnpackedSpan<Bits>* weights,
                                                 const Factors* factors, bool has_corrections,
                                                 Ahead ahead) {
  if constexpr (Height < kIntegerTileRows) {
    if (height > Height) {
      return multiply_unpacked<Runs, Height + 1>(out, operands, height, spans, weights, factors,
                                                 has_corrections, ahead);
    }
  }
  TileSums<Height, kIntegerPanels, kIntegerVecs> sums(out);
  const size_t runs = spans * Runs;
  for (; spans; --spans, ++weights, operands += Height) {
    ahead.prefetch_span(kIntegerPanels);
    auto levels_of = [&](int turn, int vec)
                         STOKER_INLINE_LAMBDA { return weights->levels[turn][vec]; };
    UNROLLED_FOR (int run = 0; run < Runs; ++run) {
      add_run<Height, kIntegerVecs, Runs>(sums, 0, operands, run, levels_of, factors++, runs,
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
  // The factors of so many spans are read together. Meanwhile nothing is prefetched.
  constexpr int kSpansAtOnce = Panels == 1 ? 16 : 8;
  constexpr int kLines = Format::kBytes / 64 + 1;  // The last is a span's share of a header.
  const int bytes_ahead = bypasses_l3 ? 6144 : 4096 / Panels;
  const size_t stride = strip.stride;
  const bool has_corrections = !Format::kHasTable && reader.scaling.has_corrections();
  TileSums<Height, Panels, kSideVecs> sums(out);
  const uint8_t* span = strip.data + reader.header.bytes;
  const uint8_t* const end = span + size_t(spans) * Format::kBytes;
  // Prefetches run down each panel, and from its end on into the header of the one that follows.
  const int advance = Format::kBytes + ceil_div(reader.header.bytes, spans);
  const uint8_t* ahead = span + bytes_ahead;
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
          add_run<Height, kSideVecs, Runs>(sums, panel * kSideVecs, operands, run, levels_of,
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
