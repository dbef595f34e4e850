// The scores by which the indexer (see indexer.h) ranks pools. A pool's score is the sum over heads
// of weight * relu(query . key). It has the same bits whichever pools are scored beside it.
#pragma once

#include <utility>

#include "kernels/matmul/tile.h"
#include "kernels/mixers/index_in_place.h"

namespace STOKER_MODULE {

struct Selection {
  Rows<int32_t> selected;  // ascending positions: the best pools, then the incomplete one
  int32_t* lasts;          // per row, the index of its last entry in `selected`
  Rows<const float> queries, weights;  // [row, head * width], and [row, head] or null
  RowCache cache;
  Batch batch;
  Rows<float> candidates;  // the chosen pools' scores, and then their indices; may be null

  int heads() const { return queries.width / cache.width; }
  int pool_size() const { return kPageTokens / cache.page_rows; }
  int budget() const { return selected.width / pool_size(); }  // the most pools to select
  int pools(int row) const { return (batch.positions[row] + 1) / pool_size(); }
  // Returns the keys of a range of a sequence's pools.
  RowList keys(int sequence, int first, int end) const {
    return {&cache, batch.page_table[sequence], nullptr, first, end - first};
  }
};

// The queries of a few consecutive rows, as the operands of the micro-kernel.
template <class Format>
class IndexQueries {
 public:
  using Operand = typename Format::Operand;
  using Stored = typename Format::Stored;

  IndexQueries(const Selection& args, int first_row, int rows, Scratch& memory)
      : args_(args), first_row_(first_row), size_(args.cache.padded()), tiling_{args.heads()} {
    const size_t row_size = size_t(tiling_.rows) * size_;
    const size_t turned_size = round_up(int(row_size), kInPlaceInputs);
    Operand* start = memory.reserve<Operand>(turned_size + rows * row_size);
    turned_ = reinterpret_cast<Words*>(start);
    operands_ = start + turned_size;
    if (!args.weights.data) {
      ones_.assign(tiling_.rows, 1.f);
    }
    const int width = args.cache.width;
    for (int row = first_row; row < first_row + rows; ++row) {
      for (int tile = 0; tile < tiling_.tiles; ++tile) {
        const int first = tiling_.first(tile);
        for (int at = 0, height = tiling_.height(tile); at < height; ++at) {
          put_operands<Format>(operands(row, first), height, at,
                               args.queries[row] + (first + at) * width, width);
        }
      }
    }
  }

  std::span<const float> weights(int row) const {
    return {ones_.empty() ? args_.weights[row] : ones_.data(), size_t(tiling_.rows)};
  }

  // Writes a row's queries, [head][padded width], as they enter the products.
  void read(float* to, int row) const {
    for (int tile = 0; tile < tiling_.tiles; ++tile) {
      const int first = tiling_.first(tile);
      const Operand* from = operands(row, first);
      for (int input = 0, height = tiling_.height(tile); input < size_; input += kSide) {
        for (int head = first; head < first + height; ++head, from += kSide) {
          std::transform(from, from + kSide, to + head * size_ + input, Format::operand_value);
        }
      }
    }
  }

  // Writes a row's products with these keys, [head][keys.count], which is a multiple of 16.
  void multiply(float* products, int row, const RowList& keys) const {
    thread_local Scratch scratch;
    Stored* blocks = scratch.reserve<Stored>(kSide * size_);
    alignas(64) float sums[kTileRows * kSide];
    for (int at = 0; at < keys.count; at += kSide) {
      gather_page<Format>(blocks, keys.from(at));
      for (int tile = 0; tile < tiling_.tiles; ++tile) {
        const int first = tiling_.first(tile);
        const int height = tiling_.height(tile);
        multiply_heads(sums, row, first, height, blocks, 1);
        for (int head = 0; head < height; ++head) {
          std::copy_n(sums + head * kSide, kSide, products + (first + head) * keys.count + at);
        }
      }
    }
  }

  // Writes the sort keys of some rows' scores, [row][key]. The keys are gathered once for all the
  // rows. Each row of `scores` needs room for a multiple of 16.
  void score(Rows<int32_t> scores, int first_row, int rows, const RowList& keys) const {
    if constexpr (kScoresInPlace<Format>) {
      if (rows == 1 && !args_.cache.fp8 && tiling_.rows % kInPlaceHeads == 0 &&
          size_ % kInPlaceInputs == 0) {
        turn_queries(first_row);
        return score_in_place<Format>(scores[0], turned_, weights(first_row), keys);
      }
    }
    constexpr int kKeysAhead = kMaxPanels * kSide;  // the distance of prefetches
    thread_local Scratch scratch;
    Stored* blocks = scratch.reserve<Stored>(kMaxPanels * kSide * size_);
    const int keys_per_tile = ceil_div(kMaxPanels * kSide, rows * tiling_.tiles);
    RowPrefetcher prefetcher{keys};
    prefetcher.fetch(kKeysAhead);
    for (int at = 0; at < keys.count; at += kMaxPanels * kSide) {
      const int panels = std::min(kMaxPanels, ceil_div(keys.count - at, kSide));
      for (int panel = 0; panel < panels; ++panel) {
        gather_page<Format>(blocks + panel * kSide * size_, keys.from(at + panel * kSide));
      }
      const int prefetch_end = at + panels * kSide + kKeysAhead;
      for (int row = 0; row < rows; ++row) {
        Vec totals[kMaxPanels * kSideVecs] = {};
        for (int tile = 0; tile < tiling_.tiles; ++tile) {
          prefetcher.fetch(std::min(keys_per_tile, prefetch_end - prefetcher.done));
          add_heads(totals, first_row + row, tile, blocks, panels);
        }
        for (int vec = 0; vec < panels * kSideVecs; ++vec) {
          store(scores[row] + at + vec * kLanes, sort_keys(totals[vec]));
        }
      }
    }
  }

 private:
  Operand* operands(int row, int head) const {
    return operands_ + (size_t(row - first_row_) * tiling_.rows + head) * size_;
  }

  // Lays out a row's queries for `score_in_place`, unless that was the last row to be laid out.
  void turn_queries(int row) const {
    if (std::exchange(turned_row_, row) == row) {
      return;
    }
    uint32_t* words = reinterpret_cast<uint32_t*>(turned_);
    for (int tile = 0; tile < tiling_.tiles; ++tile) {
      const int first = tiling_.first(tile);
      const Operand* from = operands(row, first);
      for (int input = 0, height = tiling_.height(tile); input < size_; input += kSide) {
        for (int head = first; head < first + height; ++head) {
          const int lane = head % kInPlaceHeads;
          uint32_t* to = words + ((head - lane) * size_ + input * kInPlaceHeads) / 2 + lane;
          UNROLLED_FOR (int pair = 0; pair < kSide / 2; ++pair, from += 2) {
            store(to + pair * kInPlaceHeads, load<uint32_t>(from));
          }
        }
      }
    }
  }

  void multiply_heads(float* sums, int row, int first, int height, const Stored* blocks,
                      int panels) const {
    const int steps = size_ / kSide;
    multiply_tile<Format>(sums, operands(row, first), height, steps, panels,
                          CachedBlocks<Format>{blocks, steps, 1});
  }

  // Adds the terms of one tile of heads to the scores of a few panels of keys.
  __attribute__((noinline)) void add_heads(Vec* totals, int row, int tile, const Stored* blocks,
                                           int panels) const {
    alignas(64) float sums[kMaxPanels * kTileRows * kSide];
    const int first = tiling_.first(tile);
    const int height = tiling_.height(tile);
    multiply_heads(sums, row, first, height, blocks, panels);
    const float* gains = weights(row).data() + first;
    for (int vec = 0; vec < panels * kSideVecs; ++vec) {
      const float* from = sums + vec / kSideVecs * height * kSide + vec % kSideVecs * kLanes;
      Vec total = totals[vec];
      for (int head = 0; head < height; ++head) {
        total = fma(max(Vec{}, load(from + head * kSide)), splat(gains[head]), total);
      }
      totals[vec] = total;
    }
  }

  const Selection& args_;
  int first_row_, size_;
  Tiling tiling_;      // of a row's heads
  Operand* operands_;  // [row][tile][step][head in the tile][16]
  Words* turned_;
  mutable int turned_row_ = -1;
  std::vector<float> ones_;
};

}  // namespace STOKER_MODULE
