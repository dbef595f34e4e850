// The decoder of bfloat16, plain or squeezed, on AMX. decoders.h says what a decoder is.
//
// AMX sums a span's products before it adds them to an output, so its bits differ from those of the
// vector kernels. Hence it takes every tile, even one of a single row. That costs a decode nothing:
// a span of a panel takes 16 cycles to multiply, and over 200 to come from memory.
#pragma once

#include "kernels/matmul/tile.h"
#include "simd/amx.h"

namespace STOKER_MODULE {

// The sums of one tile, in AMX's four registers for sums. Up to 16 rows take four panels at once.
// Up to 32 take two panels, so that each register that is loaded feeds two products. Their second
// register has the last 16 rows, which may overlap the first, so both have the same shape.
class AmxSums {
 public:
  static constexpr int kMostRows = 2 * kAmxRows;
  static constexpr int panels_for(int height) { return height > kAmxRows ? 2 : 4; }

  AmxSums(int height, int panels) : height_(height), panels_(panels) {
    configure_amx(std::min(height, kAmxRows), kAmxRowBytes);
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }

  // Adds one span: operands[height][32] times two blocks of each panel, `stride` bytes apart.
  STOKER_INLINE void add(const uint16_t* operands, const uint8_t* blocks, size_t stride) const {
    amx_fence(blocks);
    _tile_loadd(6, blocks, kAmxRowBytes);
    if (height_ > kAmxRows) {
      // Other tiles will read the same weights, so the operands are kept out of the L1 cache.
      _tile_stream_loadd(4, operands, kAmxRowBytes);
      _tile_dpbf16ps(0, 4, 6);
      _tile_stream_loadd(5, operands + (height_ - kAmxRows) * kSpan, kAmxRowBytes);
      _tile_dpbf16ps(2, 5, 6);
      if (panels_ > 1) {
        _tile_loadd(7, blocks + stride, kAmxRowBytes);
        _tile_dpbf16ps(1, 4, 7);
        _tile_dpbf16ps(3, 5, 7);
      }
    } else {
      _tile_loadd(4, operands, kAmxRowBytes);
      _tile_dpbf16ps(0, 4, 6);
      if (panels_ > 1) {
        _tile_loadd(7, blocks + stride, kAmxRowBytes);
        _tile_dpbf16ps(1, 4, 7);
      }
      if (panels_ > 2) {
        _tile_loadd(6, blocks + 2 * stride, kAmxRowBytes);
        _tile_dpbf16ps(2, 4, 6);
      }
      if (panels_ > 3) {
        _tile_loadd(7, blocks + 3 * stride, kAmxRowBytes);
        _tile_dpbf16ps(3, 4, 7);
      }
    }
    amx_fence(blocks);
  }

  // Writes out[panel][height][16].
  void store_to(float* out) const {
    const int panel = height_ * kSide;
    const bool is_tall = height_ > kAmxRows;
    float* rest = out + (is_tall ? (height_ - kAmxRows) * kSide : 2 * panel);
    _tile_stored(0, out, kAmxRowBytes);
    if (panels_ > 1) {
      _tile_stored(1, out + panel, kAmxRowBytes);
    }
    if (is_tall || panels_ > 2) {
      _tile_stored(2, rest, kAmxRowBytes);
    }
    if (panels_ > (is_tall ? 1 : 3)) {
      _tile_stored(3, rest + panel, kAmxRowBytes);
    }
  }

 private:
  const int height_, panels_;
};

// Plain weights are read in place. Squeezed ones are restored to this thread's scratch memory by a
// strip's first tile, one span ahead of its products, so the vector units work beside AMX.
struct AmxDecoder {
  using Operand = uint16_t;
  static constexpr size_t kBandBytes = 1 << 20;  // half the L2 cache of any processor with AMX
  AmxDecoder(const Matrix& matrix, int rows) : matrix(matrix), tiling{rows, AmxSums::kMostRows} {}

  size_t row_size() const { return size_t(spans) * kSpan; }

  // A tile's operands are laid out [span][height][32].
  void put(Operand* tile, int height, int row, const float* from, int count) const {
    for (int at = 0; at < spans * kSpan; at += kLanes) {
      Bfloat16::store_operand(tile + (at / kSpan * height + row) * kSpan + at % kSpan,
                              load_first(from + at, count - at));
    }
  }

  void open(const Strip& strip) {
    thread_local Scratch scratch;
    staging = scratch.reserve<uint8_t>(size_t(staged_spans) * width * kAmxBytes);
    is_staged = false;
    if (!matrix.squeeze) {
      return;
    }
    matrix.squeeze->prefetch(strip.first_panel, strip.panels);
    for (int panel = 0; panel < strip.panels; ++panel) {
      tables[panel] = high_bytes(matrix.squeeze->windows[strip.first_panel + panel].base);
      outliers[panel] = matrix.squeeze->outliers_of(strip.first_panel + panel);
    }
  }

  void multiply(float* out, const Operand* operands, int tile, const Strip& strip) {
    const int height = tiling.height(tile);
    const AmxSums sums(height, strip.panels);
    if (!is_staged && first_staged == 0) {
      stage(strip, 0);
    }
    for (int span = 0; span < spans; ++span, operands += height * kSpan) {
      prefetch(strip, tile, span);
      if (!is_staged && span + 1 >= first_staged && span + 1 < spans) {
        stage(strip, span + 1);
      }
      if (span < first_staged) {
        sums.add(operands, strip.data + span * span_bytes, strip.stride);
      } else {
        sums.add(operands, staged(span), kAmxBytes);
      }
    }
    is_staged = true;
    sums.store_to(out);
  }

  // Returns where a span's blocks are staged, as [panel][2 blocks]. A single tile needs each only
  // once, so it alternates between two places in the L1 cache.
  uint8_t* staged(int span) const {
    const int place = span - first_staged;
    return staging + size_t(tiling.tiles == 1 ? place % 2 : place) * width * kAmxBytes;
  }

  // Writes one span of the strip as plain blocks. A block past the panel's end is zeros.
  STOKER_INLINE void stage(const Strip& strip, int span) {
    const bool is_whole = 2 * span + 1 < steps;
    for (int panel = 0; panel < strip.panels; ++panel) {
      auto* to = reinterpret_cast<uint16_t*>(staged(span) + panel * kAmxBytes);
      const uint8_t* from = strip.data + panel * strip.stride + span * span_bytes;
      if (!is_whole) {
        std::fill_n(to + kBlockSize, kBlockSize, 0);
      }
      if (!matrix.squeeze) {
        std::memcpy(to, from, kBlockSize * sizeof *to);
        continue;
      }
      for (int block = 0; block <= is_whole; ++block) {
        restore_block(to + block * kBlockSize, from + block * kSqueezedBytes, tables[panel]);
      }
      // Outliers are listed in input order. Putting them in place serves all the rows at once.
      auto& rest = outliers[panel];
      for (; !rest.empty() && int(rest[0].input) / kSpan == span; rest = rest.subspan(1)) {
        to[Bfloat16::index(rest[0].input % kSpan, rest[0].output)] = rest[0].value;
      }
    }
  }

  // A single tile is bound by memory, and prefetches a little way down each panel and on into the
  // next strip. Of several tiles, each prefetches a part of the next strip.
  STOKER_INLINE void prefetch(const Strip& strip, int tile, int span) const {
    constexpr int kSpansAhead = 3;
    const size_t at = tiling.tiles == 1 ? (span + kSpansAhead) * span_bytes
                                        : panel_bytes + (tile * spans + span) * prefetch_bytes;
    const uint8_t* ahead = at < panel_bytes ? strip.data + at : strip.next + (at - panel_bytes);
    for (size_t line = 0; line < prefetch_bytes; line += 64) {
      for (int panel = 0; panel < strip.panels; ++panel) {
        __builtin_prefetch(ahead + panel * strip.stride + line, 0, 2);
      }
    }
  }

  const Matrix& matrix;
  const Tiling tiling;
  const int width = AmxSums::panels_for(tiling.height(tiling.tiles - 1));
  const int steps = matrix.steps();
  const int spans = ceil_div(steps, 2);
  const size_t span_bytes = 2 * matrix.step_bytes();
  const size_t panel_bytes = matrix.panel_bytes();
  const size_t prefetch_bytes = ceil_div(int(span_bytes), tiling.tiles);  // for a span of a panel
  // Of plain weights, only a last span that has a single block is staged.
  const int first_staged = matrix.squeeze || matrix.dtype == Dtype::kFloat8 ? 0 : steps / 2;
  const int staged_spans = tiling.tiles == 1 ? 2 : spans - first_staged;

  // These belong to the open strip.
  uint8_t* staging = nullptr;
  bool is_staged = false;
  Bytes tables[kMaxPanels];
  std::span<const Outlier> outliers[kMaxPanels];  // those that have not been staged yet
};

}  // namespace STOKER_MODULE
