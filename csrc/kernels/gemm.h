// The GEMM skeleton. Rows are cut into bands that fit the L2 cache; a task is one band times two
// panels. A sum is never split, so sums stay in registers from the first input to the last.
#pragma once

#include "kernels/squeezed.h"

namespace STOKER_MODULE {

struct Band {
  int expert, first_row, rows;
};

// out = scale * (x @ matrix.T + bias), or silu(gate) * up of that for a gated matrix.
struct Gemm {
  Rows<float> out;
  Rows<const float> x;
  const Matrix& matrix;
  const float* bias = nullptr;  // in the order of the matrix's rows
  float scale = 1;
  bool accumulate = false;           // add to `out` instead of replacing it
  const int32_t* sources = nullptr;  // the row of `x` behind each row of `out`, if not the same
};

// Appends bands for one expert's rows.
inline void add_bands(std::vector<Band>& bands, const Matrix& matrix, int expert, int first_row,
                      int rows) {
  // Half of a small L2 cache. Under 48 rows, reading the weights again costs more than it saves.
  constexpr int kBandBytes = 256 << 10, kFewestRows = 48;
  int operand_bytes =
      with_format(matrix.dtype, []<class F>(F) { return sizeof(typename F::Operand); });
  int most = std::max(kFewestRows, kBandBytes / (matrix.inputs * operand_bytes));
  int size = rows ? ceil_div(ceil_div(rows, ceil_div(rows, most)), kTileRows) * kTileRows : 0;
  for (int row = 0; row < rows; row += size)
    bands.push_back({expert, first_row + row, std::min(size, rows - row)});
}

// Turns a tile's sums[panel][height][16] into outputs.
STOKER_INLINE void finish_tile(const Gemm& gemm, const float* sums, int first_row, int height,
                               int first_panel, int panels) {
  const Matrix& matrix = gemm.matrix;
  for (int panel = 0; panel < panels; panel += 1 + matrix.gated)
    for (int row = 0; row < height; ++row)
      UNROLLED_FOR (int lane = 0; lane < kSide; lane += kLanes) {
        int column = ((first_panel + panel) >> matrix.gated) * kSide + lane;
        int count = matrix.outputs - column;
        auto biased = [&](int half) STOKER_INLINE_LAMBDA {
          Vec sum = load(sums + ((panel + half) * height + row) * kSide + lane);
          return gemm.bias ? sum + load_first(gemm.bias + half * matrix.outputs + column, count)
                           : sum;
        };
        Vec value = (matrix.gated ? silu(biased(0)) * biased(1) : biased(0)) * gemm.scale;
        float* to = gemm.out[first_row + row] + column;
        store_first(to, gemm.accumulate ? value + load_first(to, count) : value, count);
      }
}

// The band's rows as operands, [tile][step][height][16], in this thread's own memory. They are
// kept between the tasks of one `job` on the same band.
template <class Format>
const typename Format::Operand* band_operands(const Gemm& gemm, const Band& band, uint64_t job) {
  thread_local Scratch scratch;
  thread_local std::pair<uint64_t, const Band*> held;
  size_t row_size = gemm.matrix.steps() * kSide;
  auto* operands = scratch.reserve<typename Format::Operand>(band.rows * row_size);
  if (held == std::pair{job, &band}) return operands;
  held = {job, &band};
  Tiling tiling{band.rows};
  for (int tile = 0; tile < tiling.tiles; ++tile) {
    int first = tiling.first(tile), height = tiling.height(tile);
    for (int row = 0; row < height; ++row) {
      int at = band.first_row + first + row;
      put_operands<Format>(operands + first * row_size, height, row,
                           gemm.x[gemm.sources ? gemm.sources[at] : at], gemm.matrix.inputs);
    }
  }
  return operands;
}

// A few neighbouring panels of one expert.
struct Strip {
  const Matrix& matrix;
  int expert, first_panel, panels;
  int index = expert * matrix.panels() + first_panel, steps = matrix.steps();
  size_t stored_block = matrix.squeeze ? kSqueezedBytes : block_bytes(matrix.dtype);  // bytes
  size_t stored_panel = steps * stored_block;
  const uint8_t* data = static_cast<const uint8_t*>(matrix.data) + index * stored_panel;
};

// The strip's plain blocks, [panel][step][block]. Squeezed ones are restored to this thread's
// memory.
inline const void* plain_blocks(const Strip& strip) {
  if (!strip.matrix.squeeze) return strip.data;
  thread_local Scratch scratch;
  uint16_t* blocks = scratch.reserve<uint16_t>(strip.panels * strip.matrix.panel_size());
  for (int panel = 0, block = 0; panel < strip.panels; ++panel) {
    Bytes table = high_bytes(strip.matrix.squeeze->windows[strip.index + panel].base);
    for (int end = block + strip.steps; block < end; ++block)
      restore_block(blocks + block * kBlockSize, strip.data + block * kSqueezedBytes, table);
  }
  return blocks;
}

// Multiplies one of a band's tiles by plain blocks, while fetching what is needed next.
template <class Format>
void multiply_plain(float* sums, const typename Format::Operand* operands, const Tiling& tiling,
                    int tile, const Strip& strip, const void* blocks) {
  // The tiles share the fetching of the next strip, so memory is busy for as long as they are.
  size_t lead = strip.panels * strip.stored_panel + tile * strip.stored_panel / tiling.tiles;
  // A lone tile that reads memory itself is faster than memory, and looks only a little way ahead.
  if (tiling.tiles == 1 && blocks == strip.data)
    lead = ceil_div(4, strip.panels) * strip.stored_block;
  multiply_tile<Format>(
      sums, operands, tiling.height(tile), strip.steps, strip.panels,
      [first = static_cast<const typename Format::Stored*>(blocks), steps = strip.steps,
       ahead = strip.data + lead, stride = strip.stored_panel,
       advance = strip.stored_block / tiling.tiles](size_t panel, size_t step) {
        return Stop<Format>{first + (panel * steps + step) * kBlockSize,
                            ahead + panel * stride + step * advance};
      });
}

// Runs panels [begin, end) of one band.
template <class Format>
void multiply_band(const Gemm& gemm, const Band& band, uint64_t job, int begin, int end) {
  const Matrix& matrix = gemm.matrix;
  const auto* operands = band_operands<Format>(gemm, band, job);
  const Tiling tiling{band.rows};
  const bool in_registers = matrix.squeeze && band.rows <= kSqueezedRows;
  const int width = std::max(panels_for(tiling.height(tiling.tiles - 1)), 1 + matrix.gated);
  alignas(64) float sums[kMostPanels * kTileRows * kSide];
  for (int first_panel = begin; first_panel < end; first_panel += width) {
    const Strip strip{matrix, band.expert, first_panel, std::min(width, end - first_panel)};
    if (matrix.squeeze) matrix.squeeze->prefetch(strip.index, strip.panels);
    const void* blocks = in_registers ? nullptr : plain_blocks(strip);
    for (int tile = 0; tile < tiling.tiles; ++tile) {
      const int first = tiling.first(tile), height = tiling.height(tile);
      const auto* own = operands + size_t(first) * strip.steps * kSide;
      if (blocks) multiply_plain<Format>(sums, own, tiling, tile, strip, blocks);
      if constexpr (std::is_same_v<Format, Bfloat16>) {
        if (in_registers)
          multiply_squeezed(sums, own, height, strip.steps, strip.panels, strip.data,
                            &matrix.squeeze->windows[strip.index]);
        for (int panel = 0; matrix.squeeze && panel < strip.panels; ++panel)
          add_outliers(sums + panel * height * kSide, own, height, *matrix.squeeze,
                       strip.index + panel);
      }
      finish_tile(gemm, sums, band.first_row + first, height, first_panel, strip.panels);
    }
  }
}

inline void multiply_bands(Pool& pool, const Gemm& gemm, const std::vector<Band>& bands) {
  static std::atomic<uint64_t> jobs = 0;
  uint64_t job = ++jobs;
  int panels = gemm.matrix.panels(), pairs = ceil_div(panels, 2);
  with_format(gemm.matrix.dtype, [&]<class Format>(Format) {
    pool.for_ranges(int(bands.size()) * pairs, [&](int begin, int end) {
      for (int band = begin / pairs; band * pairs < end; ++band)
        multiply_band<Format>(gemm, bands[band], job, 2 * std::max(0, begin - band * pairs),
                              std::min(panels, 2 * (end - band * pairs)));
    });
  });
}

inline void linear(Pool& pool, int rows, const Gemm& gemm) {
  std::vector<Band> bands;
  add_bands(bands, gemm.matrix, 0, 0, rows);
  multiply_bands(pool, gemm, bands);
}

}  // namespace STOKER_MODULE
