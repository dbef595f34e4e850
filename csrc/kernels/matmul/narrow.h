// The product of a narrow matrix (see layouts/narrow.h), which threads share by inputs.
//
// Each output is the sum, in order, of chains over fixed runs of the inputs. So its bits are the
// same whether one thread computes all the chains or each has its own. Activations are converted a
// chain at a time, and stay in the L1 cache.
#pragma once

#include "kernels/layouts/narrow.h"
#include "kernels/matmul/epilogue.h"

namespace STOKER_MODULE {

template <class Format>
class NarrowProduct {
 public:
  explicit NarrowProduct(const Product& product) : product_(product) {}

  void run(Pool& pool) const {
    if (pool.threads() == 1 || tiles_ >= pool.threads()) {
      pool.for_ranges(tiles_, [&](int begin, int end) {
        for (int tile = begin; tile < end; ++tile) {
          alignas(64) float sums[kNarrowPanels * kHeight * kSide];
          finish(tile, [&](int chain) { return multiply(sums, tile, chain); });
        }
      });
      return;
    }
    thread_local Scratch scratch;
    float* const sums = scratch.reserve<float>(size_t(tiles_) * chains_ * tile_size_);
    auto sums_of = [&](int tile, int chain) {
      return sums + (tile * chains_ + chain) * tile_size_;
    };
    pool.for_ranges(chains_, [&](int begin, int end) {
      for (int chain = begin; chain < end; ++chain) {
        for (int tile = 0; tile < tiles_; ++tile) {
          multiply(sums_of(tile, chain), tile, chain);
        }
      }
    });
    pool.for_each(tiles_,
                  [&](int tile) { finish(tile, [&](int chain) { return sums_of(tile, chain); }); });
  }

 private:
  // fp32 weights have the chains that they have in any other matrix.
  static constexpr int kChainInputs = std::is_same_v<Format, Float32> ? 128 : 256;
  // A tile has one row or this many, with zeros for any that it lacks.
  static constexpr int kHeight = kTileRows * 2 / 3;

  int rows_of(int tile) const { return std::min(height_, product_.rows - tile * height_); }

  // Sets sums[panel][height_][16] to one chain's sums for a tile, and returns them.
  const float* multiply(float* sums, int tile, int chain) const {
    const int first = chain * kChainInputs;
    const int width = std::min(kChainInputs, matrix_.inputs - first);
    alignas(64) typename Format::Operand operands[kHeight * kChainInputs];
    if (rows_of(tile) < height_) {
      std::memset(operands, 0, sizeof operands);
    }
    for (int row = 0; row < rows_of(tile); ++row) {
      const int source = tile * height_ + row;
      const float* from = product_.x[product_.sources ? product_.sources[source] : source] + first;
      for (int at = 0; height_ > 1 && at < kChainInputs; at += kSide) {
        __builtin_prefetch(from + kChainInputs + at, 0, 2);
      }
      put_operands<Format>(operands, height_, row, from, width);
    }
    using Stored = typename Format::Stored;
    const Stored* const panels[kNarrowPanels] = {panels_[0] + first * kSide,
                                                 panels_[1] + first * kSide};
    auto locate = [&](int panel, int step) STOKER_INLINE_LAMBDA {
      const Stored* block = panels[panel] + step * kBlockSize;
      return BlockRef<Format>{block, block + 4 * kBlockSize};
    };
    auto multiply_rows = [&]<int Height>() {
      constexpr int kAtOnce = std::min(kNarrowPanels, panels_for(Height));
      for (int panel = 0; panel < kNarrowPanels; panel += kAtOnce) {
        multiply_panels<Format, Height, kAtOnce>(sums, operands, ceil_div(width, kSide), panel,
                                                 locate);
      }
    };
    if (height_ == 1) {
      multiply_rows.template operator()<1>();
    } else {
      multiply_rows.template operator()<kHeight>();
    }
    return sums;
  }

  // Adds a tile's chains, each of which is sums_of(chain), and runs the epilogue.
  template <class SumsOf>
  void finish(int tile, const SumsOf& sums_of) const {
    alignas(64) float totals[kNarrowPanels * kHeight * kSide];
    std::copy_n(sums_of(0), tile_size_, totals);
    for (int chain = 1; chain < chains_; ++chain) {
      const float* sums = sums_of(chain);
      for (int at = 0; at < tile_size_; at += kLanes) {
        store(totals + at, load(totals + at) + load(sums + at));
      }
    }
    for (int panel = 0; panel < matrix_.panels(); ++panel) {
      float* sums = totals + panel * height_ * kSide;
      const Strip strip = matrix_.strip(panel, 1);
      if (product_.lora) {
        adapt_tile(product_, sums, tile * height_, rows_of(tile), strip);
      }
      finish_tile(product_, sums, tile * height_, rows_of(tile), strip);
    }
  }

  const Product& product_;
  const Matrix& matrix_ = product_.part->matrix;
  // A panel that has no partner is taken twice.
  const typename Format::Stored* const panels_[kNarrowPanels] = {
      matrix_.panel<typename Format::Stored>(0),
      matrix_.panel<typename Format::Stored>(matrix_.panels() - 1)};
  const int height_ = product_.rows == 1 ? 1 : kHeight;
  const int tiles_ = ceil_div(product_.rows, height_);
  const int chains_ = ceil_div(matrix_.inputs, kChainInputs);
  const int tile_size_ = kNarrowPanels * height_ * kSide;
};

__attribute__((noinline)) inline void multiply_narrow(Pool& pool, const Product& product) {
  with_format(product.part->matrix.dtype,
              [&]<class Format>(Format) { NarrowProduct<Format>(product).run(pool); });
}

}  // namespace STOKER_MODULE
