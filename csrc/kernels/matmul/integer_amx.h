// The integer product of many rows on AMX. spans.h defines run.
//
// AMX takes the exact sums of one run, for 16 rows and a panel, and the vector units scale them as
// integer.h does. So a row has the same bits here as among the few rows that VNNI multiplies.
#pragma once

#include "kernels/matmul/integer.h"
#include "simd/amx.h"

namespace STOKER_MODULE {

// The products of one tile and one panel, as they pass through AMX's four registers for sums.
//
// A piece is one instruction's product. A run of 8-bit operands is one piece. A run of 16-bit
// operands is two, of their low and of their high bytes. A level's slot has a high byte of zero, so
// operands that are read in place give the first, and operands read one byte later the second.
template <int Runs, int Bits>
struct AmxPieces {
  static constexpr int kPerRun = Bits / 8;
  static constexpr int kTurns = Span<Bits>::kTurns / Runs;
  static constexpr int kInFlight = 4;

  const Span<Bits>* operands;
  int height;
  const UnpackedSpan<Bits>* weights;
  int panel;

  // Starts a piece. It always reads 16 rows, and any past the tile's height are ignored later.
  STOKER_INLINE void multiply(unsigned piece) const {
    const unsigned run = piece / kPerRun, span = run / Runs, turn = run % Runs * kTurns;
    const auto* rows = reinterpret_cast<const char*>(operands[span * height].words + turn);
    const Words* levels = &weights[span].levels[turn][panel];
    // Neighbouring pieces use different registers, because the processor does not rename them.
#define STOKER_PIECE(sums, left, right)                       \
  _tile_zero(sums);                                           \
  _tile_loadd(left, rows + sums % kPerRun, sizeof *operands); \
  if (sums % kPerRun == 0) {                                  \
    _tile_loadd(right, levels, sizeof weights->levels[0]);    \
  }                                                           \
  if (Bits == 16 && sums % 2 == 0) {                          \
    _tile_dpbuud(sums, left, right);                          \
  } else {                                                    \
    _tile_dpbsud(sums, left, right);                          \
  }
    const unsigned place = piece % kInFlight;
    if (place == 0) {
      STOKER_PIECE(0, 4, 6)
    } else if (place == 1 && Bits == 8) {
      STOKER_PIECE(1, 5, 7)
    } else if (place == 1) {
      STOKER_PIECE(1, 5, 6)
    } else if (place == 2 && Bits == 8) {
      STOKER_PIECE(2, 4, 6)
    } else if (place == 2) {
      STOKER_PIECE(2, 4, 7)
    } else {
      STOKER_PIECE(3, 5, 7)
    }
#undef STOKER_PIECE
  }

  static STOKER_INLINE void store_to(Ints (&sums)[kAmxRows], unsigned piece) {
    const unsigned place = piece % kInFlight;
    if (place == 0) {
      _tile_stored(0, sums, kAmxRowBytes);
    } else if (place == 1) {
      _tile_stored(1, sums, kAmxRowBytes);
    } else if (place == 2) {
      _tile_stored(2, sums, kAmxRowBytes);
    } else {
      _tile_stored(3, sums, kAmxRowBytes);
    }
  }
};

// Sets out[height][16] for one panel. A product takes 52 cycles, and a stored tile cannot be read
// until it has reached the cache. So a piece is stored two pieces after it begins, and its run is
// scaled two or three pieces after that.
template <bool Corrects, int Runs, int Bits>
void multiply_panel_on_amx(float* __restrict out, const AmxPieces<Runs, Bits> pieces, int runs,
                           const Factors* factors, Ahead ahead) {
  using Pieces = AmxPieces<Runs, Bits>;
  constexpr unsigned kStoreLag = 2, kScaleLag = 4, kStored = 8;
  const unsigned count = runs * Pieces::kPerRun;
  Ints stored[kStored][kAmxRows];
  Vec sums[kAmxRows] = {};
  for (unsigned piece = 0; piece < count + kScaleLag; ++piece) {
    if (piece < count) {
      pieces.multiply(piece);
    }
    if (piece - kStoreLag < count) {  // Before the first piece, the difference wraps round.
      Pieces::store_to(stored[(piece - kStoreLag) % kStored], piece - kStoreLag);
    }
    if (piece < kScaleLag || (piece + 1) % Pieces::kPerRun) {
      continue;
    }
    const unsigned run = (piece - kScaleLag) / Pieces::kPerRun;
    if (run % Runs == 0) {
      ahead.prefetch_span(1);
    }
    const auto* totals = stored + run * Pieces::kPerRun % kStored;
    const Span<Bits>* operands = pieces.operands + run / Runs * pieces.height;
    const Vec scales = factors[run].scales[0];
    const Vec corrections = Corrects ? factors[run].corrections[0] : Vec{};
    UNROLLED_FOR (int row = 0; row < kAmxRows; ++row) {
      if (row < kUnpackedTileRows / 2 || row < pieces.height) {
        const Ints total = Bits == 8 ? totals[0][row] : totals[0][row] + (totals[1][row] << 8);
        sums[row] =
            add_scaled(sums[row], total, splat(operands[row].scale),
                       splat(operands[row].offsets[run % Runs]), scales, corrections, Corrects);
      }
    }
  }
  UNROLLED_FOR (int row = 0; row < kAmxRows; ++row) {
    if (row < pieces.height) {
      store(out + row * kSide, sums[row]);
    }
  }
}

// AMX reads unpacked levels as they are.
template <int Bits>
void arrange_levels(UnpackedSpan<Bits>*, int) {}

// Does what `multiply_unpacked` does, for a tile of 8 to 16 rows.
template <int Runs, int Bits>
void multiply_arranged(float* out, const Span<Bits>* operands, int height, int spans,
                       const UnpackedSpan<Bits>* weights, const Factors* factors,
                       bool has_corrections, Ahead ahead) {
  const int runs = spans * Runs;
  const auto multiply_panel = has_corrections ? multiply_panel_on_amx<true, Runs, Bits>
                                              : multiply_panel_on_amx<false, Runs, Bits>;
  configure_amx(kAmxRows, 4 * AmxPieces<Runs, Bits>::kTurns);
  for (int panel = 0; panel < kIntegerPanels; ++panel, ahead.data += ahead.stride) {
    multiply_panel(out + panel * height * kSide, {operands, height, weights, panel}, runs,
                   factors + panel * runs, ahead);
  }
  amx_fence(weights);
}

}  // namespace STOKER_MODULE
