// The indexer of sparse attention, which chooses the tokens that each query attends to.
//
// Every few consecutive tokens form a "pool" with one pooled key. A query scores all the complete
// pools before it, and selects the best of them and the incomplete last one. (`Pool&` arguments are
// the thread pool, which is unrelated.)
#pragma once

#include <numeric>

#include "kernels/matmul/tile.h"
#include "kernels/mixers/row_cache.h"

namespace STOKER_MODULE {

struct Pooling {
  RowCache cache;
  Rows<const float> keys, gates;
  Rows<const float> biases;  // [place in the pool, width]
  Rows<float> tails;         // per slot, [place in the pool][key, gate][width]
  Batch batch;
  const int32_t* slots;  // per row; negative where the pool is another rank's
};

// Caches the key of each pool that a row completes. The tokens of an incomplete pool wait in the
// sequence's `tails` state.
inline void pool_keys(Pool& pool, int rows, const Pooling& args) {
  const Batch& batch = args.batch;
  const int width = args.cache.width;
  const int size = kPageTokens / args.cache.page_rows;
  pool.for_each(batch.sequences(rows), [&](int sequence) {
    thread_local Scratch scratch;
    float* tail = args.tails[batch.state_slots[sequence]];
    float* pooled = scratch.reserve<float>(width);
    for (int row = batch.starts[sequence]; row < batch.starts[sequence + 1]; ++row) {
      if (args.slots[row] < 0) {
        continue;
      }
      const int position = batch.positions[row];
      const int place = position % size;
      float* held = tail + 2 * place * width;
      for (int at = 0; at < width; ++at) {
        held[at] = args.keys[row][at];
        held[width + at] = args.gates[row][at] + args.biases[place][at];
      }
      if (place + 1 < size) {
        continue;
      }
      for (int at = 0; at < width; at += kLanes) {
        auto part = [&](int index) { return load_first(tail + index * width + at, width - at); };
        Vec top = splat(-kInfinity);
        Vec sum = {};
        Vec total = {};
        for (int token = 0; token < size; ++token) {
          top = max(top, part(2 * token + 1));
        }
        for (int token = 0; token < size; ++token) {
          Vec weight = exp2((part(2 * token + 1) - top) * kLog2E);
          sum = fma(weight, part(2 * token), sum);
          total += weight;
        }
        store_first(pooled + at, sum / total, width - at);
      }
      args.cache.write(args.cache.row(batch.page_table[sequence], position / size), pooled);
    }
  });
}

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
};

// One task of scoring: a few rows of one sequence against a range of its pools, whose keys are
// gathered once for all those rows.
struct Scan {
  int sequence, first_row, rows, first_pool, end_pool;
  Rows<float> scores;  // [row, pool]
};

// Scores each pool as the sum over heads of weight * relu(query . key).
template <class Format>
void score_pools(const Selection& args, const Scan& scan) {
  using Operand = typename Format::Operand;
  thread_local Scratch query_scratch, key_scratch;
  const int size = args.cache.padded();
  const int steps = size / kSide;
  const int width = args.cache.width;
  const Tiling tiling{args.heads()};
  Operand* queries = query_scratch.reserve<Operand>(size_t(scan.rows) * tiling.rows * size);
  auto* keys = key_scratch.reserve<typename Format::Stored>(kMaxPanels * kSide * size);
  for (int row = 0; row < scan.rows; ++row) {
    for (int tile = 0; tile < tiling.tiles; ++tile) {
      for (int first = tiling.first(tile), at = 0; at < tiling.height(tile); ++at) {
        put_operands<Format>(queries + (row * tiling.rows + first) * size, tiling.height(tile), at,
                             args.queries[scan.first_row + row] + (first + at) * width, width);
      }
    }
  }

  alignas(64) float sums[kMaxPanels * kTileRows * kSide];
  for (int pool = scan.first_pool; pool < scan.end_pool; pool += kMaxPanels * kSide) {
    const int panels = std::min(kMaxPanels, ceil_div(scan.end_pool - pool, kSide));
    for (int panel = 0, first = pool; panel < panels; ++panel, first += kSide) {
      gather_page<Format>(keys + panel * kSide * size, nullptr, args.cache,
                          args.batch.page_table[scan.sequence], scan.end_pool - first,
                          [first](int at) { return first + at; });
    }
    for (int row = 0; row < scan.rows; ++row) {
      float* scores = scan.scores[row] + pool;
      std::fill_n(scores, panels * kSide, 0.f);
      for (int tile = 0; tile < tiling.tiles; ++tile) {
        const int first = tiling.first(tile);
        const int height = tiling.height(tile);
        const float* weights = args.weights.data ? args.weights[scan.first_row + row] : nullptr;
        multiply_tile<Format>(sums, queries + (row * tiling.rows + first) * size, height, steps,
                              panels, CachedBlocks<Format>{keys, steps, 1});
        for (int at = 0; at < panels * kSide; at += kLanes) {
          const float* from = sums + at / kSide * height * kSide + at % kSide;
          Vec score = load(scores + at);
          for (int head = 0; head < height; ++head) {
            const Vec weight = splat(weights ? weights[first + head] : 1.f);
            score = fma(max(Vec{}, load(from + head * kSide)), weight, score);
          }
          store(scores + at, score);
        }
      }
    }
  }
}

// Returns an integer that sorts as the float does.
inline uint32_t sort_key(float score) {
  uint32_t bits = std::bit_cast<uint32_t>(score);
  return bits ^ (uint32_t(int32_t(bits) >> 31) | 0x80000000);
}

// Calls take(index), in ascending order, for the `count` largest scores. A tie goes to the lower
// index.
template <class Take>
void take_largest(const float* scores, int size, int count, const Take& take) {
  auto key = [scores](int at) { return sort_key(scores[at]); };
  // A histogram of the leading bits finds the bin that holds the cutoff, and only that bin is
  // sorted.
  constexpr int kShift = 20;
  int counts[1 << (32 - kShift)] = {};
  for (int at = 0; at < size; ++at) {
    ++counts[key(at) >> kShift];
  }
  uint32_t bin = std::size(counts) - 1;
  for (; counts[bin] < count; --bin) {
    count -= counts[bin];
  }

  thread_local std::vector<uint32_t> candidates, keys_in_bin;
  candidates.clear();
  keys_in_bin.clear();
  for (int at = 0; at < size; ++at) {
    if (key(at) >> kShift >= bin) {
      candidates.push_back(at);
      if (key(at) >> kShift == bin) {
        keys_in_bin.push_back(key(at));
      }
    }
  }
  std::nth_element(keys_in_bin.begin(), keys_in_bin.begin() + count - 1, keys_in_bin.end(),
                   std::greater());
  const uint32_t cutoff = keys_in_bin[count - 1];
  auto ties = std::count(keys_in_bin.begin(), keys_in_bin.begin() + count, cutoff);
  for (int at : candidates) {
    if (key(at) > cutoff || (key(at) == cutoff && ties-- > 0)) {
      take(at);
    }
  }
}

// Writes one row's selection. `scores` is null if every pool is selected and the caller has not
// asked for the scores.
inline void write_selection(const Selection& args, int row, const float* scores) {
  const int size = args.pool_size();
  const int pools = args.pools(row);
  int32_t* next = args.selected[row];
  auto take = [&](int first, int end) {
    std::iota(next, next + end - first, first), next += end - first;
  };
  const int budget = args.budget();
  float* candidate = args.candidates.data ? args.candidates[row] : nullptr;
  if (candidate) {
    std::fill_n(candidate, 2 * budget, -1.f);
  }
  if (scores) {
    take_largest(scores, pools, std::min(pools, budget), [&](int at) {
      take(at * size, (at + 1) * size);
      if (candidate) {
        candidate[0] = scores[at];
        candidate[budget] = float(at);
        ++candidate;
      }
    });
  }
  take(scores ? pools * size : 0, args.batch.positions[row] + 1);
  args.lasts[row] = int(next - args.selected[row]) - 1;
}

// Selects the tokens of every row. Rows are scored in groups ("waves"), so that the memory for
// scores is bounded however many rows there are.
inline void select_tokens(Pool& pool, int rows, const Selection& args) {
  constexpr int kWaveFloats = 2 << 20;
  constexpr int kScanRows = 8;
  constexpr int kScanPools = 1024;
  const Batch& batch = args.batch;
  const int longest = *std::max_element(batch.positions, batch.positions + rows) + 1;
  const size_t capacity =
      std::max(kWaveFloats, kScanRows * round_up(longest / args.pool_size(), kSide));
  thread_local Scratch scratch;
  float* const memory = scratch.reserve<float>(capacity);

  std::vector<Scan> scans;
  std::vector<std::pair<int, const float*>> scored_rows;  // rows, with their scores
  size_t used = 0;
  // A row with no more pools than this selects them all, and needs no scores.
  const int max_unscored_pools = args.candidates.data ? 0 : args.budget();
  auto run_wave = [&] {
    with_format(args.cache.dtype, [&]<class Format>(Format) {
      pool.for_each(int(scans.size()), [&](int at) { score_pools<Format>(args, scans[at]); });
    });
    pool.for_each(int(scored_rows.size()), [&](int at) {
      write_selection(args, scored_rows[at].first, scored_rows[at].second);
    });
    scans.clear();
    scored_rows.clear();
    used = 0;
  };
  for (int sequence = 0; batch.starts[sequence] < rows; ++sequence) {
    int row = batch.starts[sequence];
    int end = batch.starts[sequence + 1];
    for (; row < end && args.pools(row) <= max_unscored_pools; ++row) {
      scored_rows.emplace_back(row, nullptr);
    }
    for (; row < end; row += kScanRows) {
      const int count = std::min(kScanRows, end - row);
      const int pools = args.pools(row + count - 1);
      const int stride = round_up(pools, kSide);
      if (used + size_t(count) * stride > capacity) {
        run_wave();
      }
      const Rows<float> scores{memory + used, stride, pools};
      used += size_t(count) * stride;
      for (int first = 0; first < pools; first += kScanPools) {
        scans.push_back({sequence, row, count, first, std::min(pools, first + kScanPools), scores});
      }
      for (int at = 0; at < count; ++at) {
        scored_rows.emplace_back(row + at, scores[at]);
      }
    }
  }
  run_wave();
}

// Under context parallelism, drops those of a row's pools that are not among the best of all ranks'
// candidates. `size` is the tokens in a pool.
inline void narrow_selection(Pool& pool, int rows, Rows<int32_t> selected, int32_t* lasts,
                             Rows<const float> candidates, int size, int own_rank) {
  const int budget = selected.width / size;
  const int ranks = candidates.width / (2 * budget);
  const int page_rows = kPageTokens / size;
  for_rows(pool, rows, 16 * candidates.width, [&](int row) {
    auto index = [&](int rank, int at) {
      return at < budget ? int(candidates[row][(2 * rank + 1) * budget + at]) : -1;
    };
    // Pools rank by score, and a tie goes to the earlier one in the whole sequence.
    auto rank_key = [&](int rank, int at) {
      const int local = index(rank, at);
      const uint32_t place = (local / page_rows * ranks + rank) * page_rows + local % page_rows;
      return uint64_t(sort_key(candidates[row][2 * rank * budget + at])) << 32 | ~place;
    };
    thread_local std::vector<uint64_t> rank_keys;
    rank_keys.clear();
    for (int rank = 0; rank < ranks; ++rank) {
      for (int at = 0; index(rank, at) >= 0; ++at) {
        rank_keys.push_back(rank_key(rank, at));
      }
    }
    if (int(rank_keys.size()) <= budget) {
      return;
    }
    std::nth_element(rank_keys.begin(), rank_keys.begin() + budget - 1, rank_keys.end(),
                     std::greater());
    int32_t* tokens = selected[row];
    int kept = 0;
    for (int token = 0; token <= lasts[row]; ++token) {
      if (index(own_rank, token / size) < 0 ||
          rank_key(own_rank, token / size) >= rank_keys[budget - 1]) {
        tokens[kept++] = tokens[token];
      }
    }
    lasts[row] = kept - 1;
  });
}

}  // namespace STOKER_MODULE
