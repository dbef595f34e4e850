// The indexer of sparse attention, which chooses the tokens that each query attends to.
//
// Every few consecutive tokens form a "pool" with one pooled key. A query scores all the complete
// pools before it, and selects the best of them and the incomplete last one. (`Pool&` arguments are
// the thread pool, which is unrelated.)
#pragma once

#include <numeric>
#include <utility>

#include "kernels/mixers/index_search.h"

namespace STOKER_MODULE {

// Writes one row's selection, given the sort keys of the scores of some pools, among which are the
// best. `indices` lists those pools in ascending order, and is null if they are all of the row's.
inline void write_selection(const Selection& args, int row, std::span<const int32_t> scores,
                            const int32_t* indices) {
  const int size = args.pool_size();
  const int budget = args.budget();
  float* candidate = args.candidates.data ? args.candidates[row] : nullptr;
  if (candidate) {
    std::fill_n(candidate, 2 * budget, -1.f);
  }
  int32_t* next = args.selected[row];
  for (int at : find_largest(scores, std::min(int(scores.size()), budget))) {
    const int index = indices ? indices[at] : at;
    for (int token = 0; token < size; ++token) {
      *next++ = index * size + token;
    }
    if (candidate) {
      candidate[0] = score_of(scores[at]);
      candidate[budget] = float(index);
      ++candidate;
    }
  }
  for (int token = args.pools(row) * size; token <= args.batch.positions[row]; ++token) {
    *next++ = token;
  }
  args.lasts[row] = int(next - args.selected[row]) - 1;
}

// Selects every token that a row sees, which takes no scores.
inline void select_all(const Selection& args, int row) {
  args.lasts[row] = args.batch.positions[row];
  std::iota(args.selected[row], args.selected[row] + args.lasts[row] + 1, 0);
}

// A few rows whose pools are all scored. Each key is gathered once for all of them.
struct Scan {
  RowRun rows;
  int pools;             // of the last row
  Rows<int32_t> scores;  // [row, pool] sort keys

  int64_t cost() const { return int64_t(rows.count) * pools; }
};

// Runs some scans, and writes their rows' selections.
template <class Format>
void run_scans(Pool& pool, const Selection& args, std::span<const Scan> scans) {
  constexpr int kMinTaskPools = 256;  // enough to make preparing the queries cheap
  constexpr int kMaxTaskPools = 4096;
  struct Task {
    const Scan* scan;
    int first_pool, end_pool;
  };
  int64_t total_cost = 0;
  int64_t total_pools = 0;
  for (const Scan& scan : scans) {
    total_cost += scan.cost();
    total_pools += scan.pools;
  }
  // Tasks are of equal cost, and each thread gets the same whole number of them.
  const int64_t thread_pools = total_pools / pool.threads();
  const int64_t rounds = std::max(std::clamp<int64_t>(thread_pools / kMinTaskPools, 1, 8),
                                  thread_pools / kMaxTaskPools);
  std::vector<Task> tasks;
  std::vector<std::pair<int, const int32_t*>> scored_rows;
  for (const Scan& scan : scans) {
    const int panels = ceil_div(scan.pools, kSide);
    const int64_t share = rounds * pool.threads() * scan.cost() / std::max<int64_t>(1, total_cost);
    const int parts =
        int(std::min<int64_t>(std::max<int64_t>(share, 1), ceil_div(panels, kMaxPanels)));
    auto edge = [&](int64_t part) {
      return std::min(scan.pools, int(part * panels / parts) * kSide);
    };
    for (int part = 0; part < parts; ++part) {
      tasks.push_back({&scan, edge(part), edge(part + 1)});
    }
    for (int at = 0; at < scan.rows.count; ++at) {
      scored_rows.emplace_back(scan.rows.first + at, scan.scores[at]);
    }
  }
  pool.for_each(int(tasks.size()), [&](int at) {
    const auto& [scan, first_pool, end_pool] = tasks[at];
    const RowRun& rows = scan->rows;
    thread_local Scratch scratch;
    IndexQueries<Format>(args, rows.first, rows.count, scratch)
        .score(scan->scores.from(0, first_pool), rows.first, rows.count,
               args.keys(rows.sequence, first_pool, end_pool));
  });
  pool.for_each(int(scored_rows.size()), [&](int at) {
    const auto [row, scores] = scored_rows[at];
    write_selection(args, row, {scores, size_t(args.pools(row))}, nullptr);
  });
}

// Runs scans in groups ("waves"), so that the memory for scores is bounded however many there are.
template <class Format>
void scan_in_waves(Pool& pool, const Selection& args, std::vector<Scan>& scans) {
  // With many threads a wave is larger, so that each of them has rows to select for.
  const size_t wave_scores = std::max(2 << 20, pool.threads() * (128 << 10));
  auto size_of = [](const Scan& scan) { return size_t(scan.rows.count * scan.scores.stride); };
  thread_local Scratch scratch;
  for (size_t first = 0, end = 0; first < scans.size(); first = end) {
    size_t size = size_of(scans[end++]);
    while (end < scans.size() && size + size_of(scans[end]) <= wave_scores) {
      size += size_of(scans[end++]);
    }
    const std::span wave(scans.data() + first, end - first);
    int32_t* memory = scratch.reserve<int32_t>(with_room(size));
    for (Scan& scan : wave) {
      scan.scores.data = std::exchange(memory, memory + size_of(scan));
    }
    run_scans<Format>(pool, args, wave);
  }
}

// Selects the tokens of every row. Where a sequence has many rows with long contexts, as in a
// prefill, they search for their pools. Other rows, and those whose search is given up, scan them
// all, which gives the same selection.
template <class Format>
void select_tokens(Pool& pool, int rows, const Selection& args) {
  constexpr int kScanRows = 8;
  // A search first rounds the sequence's keys, and it does not share a row among threads.
  const int min_searching_rows = std::max(4, pool.threads());
  // A row with no more pools than this selects them all, unless its candidates need their scores.
  const int max_unscored_pools = args.candidates.data ? -1 : args.budget();
  std::vector<int> unscored_rows;
  std::vector<uint8_t> is_found(rows);  // by a search
  std::vector<Scan> scans;
  for (int sequence = 0; args.batch.starts[sequence] < rows; ++sequence) {
    int row = args.batch.starts[sequence];
    const int end = args.batch.starts[sequence + 1];
    for (; row < end && args.pools(row) <= max_unscored_pools; ++row) {
      unscored_rows.push_back(row);
    }
    if constexpr (kHasIntegerDot) {
      RowRun searching{sequence, end, 0};
      while (searching.first > row && args.pools(searching.first - 1) >= min_searched_pools(args)) {
        --searching.first;
        ++searching.count;
      }
      if (searching.count >= min_searching_rows) {
        search_pools<Format>(pool, args, searching, [&](int at, const ScoredPools& best) {
          write_selection(args, at, best.scores, best.pools.data());
          is_found[at] = true;
        });
      }
    }
    for (; row < end; ++row) {
      if (is_found[row]) {
        continue;
      }
      RowRun run{sequence, row, 1};
      for (; run.count < kScanRows && row + 1 < end && !is_found[row + 1]; ++row) {
        ++run.count;
      }
      const int pools = args.pools(run.last());
      scans.push_back({run, pools, {nullptr, round_up(pools, kSide), pools}});
    }
  }
  for_rows(pool, int(unscored_rows.size()), args.selected.width,
           [&](int at) { select_all(args, unscored_rows[at]); });
  scan_in_waves<Format>(pool, args, scans);
}

inline void select_tokens(Pool& pool, int rows, const Selection& args) {
  with_format(args.cache.dtype,
              [&]<class Format>(Format) { select_tokens<Format>(pool, rows, args); });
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
      return int64_t(sort_key(candidates[row][2 * rank * budget + at])) << 32 | ~place;
    };
    thread_local std::vector<int64_t> rank_keys;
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
