// The GEMM skeleton. Rows are cut into bands that fit the L2 cache; a task is one band times two
// panels. A sum is never split, so sums stay in registers from the first input to the last.
#pragma once

#include "kernels/matrix.h"
#include "kernels/tile.h"

namespace STOKER_MODULE {

struct Band {
  int expert, first_row, rows;
};

// out = scale * (x @ matrix.T + bias), or silu(gate) * up of that for a gated matrix.
struct Gemm {
  Rows<float> out;
  Rows<const float> x;
  Matrix matrix;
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
  int operand_bytes = with_format(matrix.dtype, []<class F>(F) { return sizeof(typename F::Operand); });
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
      STOKER_UNROLL for (int lane = 0; lane < kSide; lane += kLanes) {
        int column = ((first_panel + panel) >> matrix.gated) * kSide + lane;
        int count = matrix.outputs - column;
        auto biased = [&](int half) __attribute__((always_inline)) {
          Vec sum = load(sums + ((panel + half) * height + row) * kSide + lane);
          return gemm.bias ? sum + load_first(gemm.bias + half * matrix.outputs + column, count) : sum;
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

template <class Format>
void multiply_band(const Gemm& gemm, const Band& band, uint64_t job, int begin, int end) {
  const Matrix& matrix = gemm.matrix;
  const auto* operands = band_operands<Format>(gemm, band, job);
  const Tiling tiling{band.rows};
  const int steps = matrix.steps();
  const size_t panel_size = matrix.panel_size();
  const int strip = std::max(panels_for(tiling.height(tiling.tiles - 1)), 1 + matrix.gated);
  alignas(64) float sums[kMostPanels * kTileRows * kSide];
  for (int first_panel = begin; first_panel < end; first_panel += strip) {
    int panels = std::min(strip, end - first_panel);
    const auto* weights = matrix.panel<Format>(band.expert, first_panel);
    for (int tile = 0; tile < tiling.tiles; ++tile) {
      // The tiles share the fetching of the next strip, so memory is busy for as long as they
      // are. A lone tile is faster than memory, and only looks a little way down its own panels.
      const auto* ahead = tiling.tiles == 1
                              ? weights + 2 * kBlockSize
                              : weights + panels * panel_size + tile * panel_size / tiling.tiles;
      size_t advance = kBlockSize / tiling.tiles;
      int first = tiling.first(tile), height = tiling.height(tile);
      multiply_tile<Format>(sums, operands + size_t(first) * steps * kSide, height, steps, panels,
                            [=](int panel, int step) -> Stop<Format> {
                              return {weights + panel * panel_size + step * kBlockSize,
                                      ahead + panel * panel_size + step * advance};
                            });
      finish_tile(gemm, sums, band.first_row + first, height, first_panel, panels);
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
