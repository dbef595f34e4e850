// Finds each row's best pools in a long context, and scores only a few in a hundred of them.
//
// It bounds every score from above (index_bounds.h), and then scores the pools with the highest
// bounds, until no other bound reaches the best scores. So it selects exactly what a scan of all
// the scores does. The estimates in this file decide only how fast that is. Where the bounds rule
// out too little, as when keys are nearly equal, it leaves the row to a scan.
#pragma once

#include <array>
#include <atomic>
#include <numbers>
#include <numeric>

#include "kernels/mixers/index_bounds.h"

namespace STOKER_MODULE {

// Consecutive rows of one sequence.
struct RowRun {
  int sequence, first, count;

  int last() const { return first + count - 1; }
};

// Returns the fewest pools for which a row's search is faster than a scan.
inline int min_searched_pools(const Selection& args) {
  constexpr int kMinHeads = 8;  // With fewer, gathering a key costs more than scoring it.
  if (!kHasIntegerDot || args.heads() < kMinHeads || args.heads() > kMostBoundedHeads ||
      args.cache.width > kWidestBoundedKey) {
    return INT32_MAX;
  }
  // A search gathers a key for each score, which counts for more in FP8, or with few heads.
  const bool is_gathering_costly = args.cache.fp8 || args.heads() < 32;
  return std::max(2048, (is_gathering_costly ? 16 : 8) * args.budget());
}

constexpr int kSampledPools = 64;  // from which a row's heads are chosen

// Returns the heads that enter a row's bounds. Each head that is left out makes the bounds cheaper,
// but lets more pools through to be scored. This takes the fastest choice, on the guess that scores
// are normally distributed, with the moments that they have in a sample of the pools.
//
// `terms` holds the sample's products, [head][pool], and is overwritten. A head of a score takes
// `score_cost` times as long as one of a bound. One pool in `odds` is selected.
inline std::vector<int> choose_heads(float* terms, std::span<const float> weights, float score_cost,
                                     float odds) {
  constexpr float kMargin = 0.3f;  // a bound's, in standard deviations
  const int heads = int(weights.size());
  Vec totals[kSampledPools / kLanes] = {};
  std::vector<int> kept;
  std::vector<std::pair<int32_t, int>> negative;  // heads, after the sort keys of their terms' sums
  for (int head = 0; head < heads; ++head) {
    Vec sums = {};
    for (int at = 0; at < kSampledPools; at += kLanes) {
      float* place = terms + head * kSampledPools + at;
      const Vec term = max(Vec{}, load(place)) * weights[head];
      store(place, term);
      sums += term;
      totals[at / kLanes] += term;
    }
    if (weights[head] < 0) {
      negative.emplace_back(sort_key(sum_of(sums)), head);
    } else {
      kept.push_back(head);
    }
  }
  auto mean_and_deviation = [&] {
    const float mean =
        sum_of(std::accumulate(std::begin(totals), std::end(totals), Vec{})) / kSampledPools;
    Vec squares = {};
    for (const Vec& total : totals) {
      squares = fma(total - mean, total - mean, squares);
    }
    return std::array{mean, std::sqrt(sum_of(squares) / kSampledPools)};
  };
  // The cutoff is the normal distribution's quantile, from the first two terms of its expansion.
  const float rarity = 2 * std::log(odds);
  const float quantile = std::sqrt(rarity - std::log(2 * std::numbers::pi_v<float> * rarity));
  const auto [score_mean, score_deviation] = mean_and_deviation();
  const float cutoff = score_mean + (quantile - kMargin) * score_deviation;

  // The heads that lower scores the least are the first to be left out.
  std::ranges::sort(negative);
  int best_count = int(negative.size());
  float least_cost = kInfinity;
  for (int count = best_count; count >= 0; --count) {
    const auto [mean, deviation] = mean_and_deviation();
    const float passing = std::erfc((cutoff - mean) / (deviation * std::sqrt(2.f))) / 2;
    const float cost = count + passing * heads * score_cost;
    if (cost < least_cost) {
      least_cost = cost;
      best_count = count;
    }
    for (int at = 0; at < kSampledPools && count > 0; at += kLanes) {
      totals[at / kLanes] -= load(terms + negative[count - 1].second * kSampledPools + at);
    }
  }
  for (int at = 0; at < best_count; ++at) {
    kept.push_back(negative[at].second);
  }
  return kept;
}

// Samples a row's pools, and chooses its heads from them.
template <class Format>
std::vector<int> choose_heads(const Selection& args, const IndexQueries<Format>& queries,
                              int sequence, int row) {
  int32_t pools[kSampledPools];
  ROLLED_FOR (int at = 0; at < kSampledPools; ++at) {
    pools[at] = at * (args.pools(row) / kSampledPools);
  }
  thread_local Scratch scratch;
  float* products = scratch.reserve<float>(args.heads() * kSampledPools);
  queries.multiply(products, row,
                   {&args.cache, args.batch.page_table[sequence], pools, 0, kSampledPools});
  return choose_heads(products, queries.weights(row), 2.f * sizeof(typename Format::Operand),
                      float(args.pools(row)) / args.budget());
}

constexpr int kSampleStride = 64;  // One bound in so many is in a row's sample of them.

// Some of a row's pools, with the sort keys of their scores.
struct ScoredPools {
  std::vector<int32_t> pools, scores;

  // Drops those whose scores are below `cutoff`, and puts the rest in ascending order.
  __attribute__((noinline)) void keep(int32_t cutoff) {
    std::vector<int64_t> pairs;
    for (size_t at = 0; at < pools.size(); ++at) {
      if (scores[at] >= cutoff) {
        pairs.push_back(int64_t(pools[at]) << 32 | uint32_t(scores[at]));
      }
    }
    std::ranges::sort(pairs);
    pools.clear();
    scores.clear();
    for (int64_t pair : pairs) {
      pools.push_back(int32_t(pair >> 32));
      scores.push_back(int32_t(pair));
    }
  }
};

// Finds a row's best pools, and any that tie with them. It scores the pools with the highest
// bounds, in rounds, until enough scores exceed every bound that is left. The sample of the bounds
// says where to end each round, so that the pools with scores double.
//
// It gives up, and returns false, if too many pools need scores. A scan's scores are cheaper, as it
// reads the keys in order and gathers each once for several rows.
template <class Format>
bool score_highest(ScoredPools& best, std::span<const Grade> bounds,
                   std::span<const int32_t> sample, const Selection& args,
                   const IndexQueries<Format>& queries, int sequence, int row) {
  constexpr int kListedAhead = 8;  // One pass over all the bounds lists the pools of a few rounds.
  const int max_scored = args.pools(row) / 4 + 2 * args.budget();
  thread_local Scratch scratch;
  int32_t* listed = scratch.reserve<int32_t>(with_room(2 * bounds.size()));
  int32_t* places = listed + bounds.size();
  thread_local std::vector<Grade> listed_bounds;
  int lowest_listed = kHighestGrade + 1;
  best.pools.clear();
  int32_t cutoff = kLowestKey;  // Enough scores are known to reach this.
  int high = kHighestGrade;     // No pool without a score has a higher bound.
  for (int rank = std::max(4, 3 * args.budget() / (2 * kSampleStride)); high >= grade_of(cutoff);
       rank *= 2) {
    auto lowest_of = [&](int count) {
      return std::max(grade_of(cutoff), find_cutoff(sample, count));
    };
    const int low = lowest_of(rank);
    if (low < lowest_listed) {
      lowest_listed = lowest_of(kListedAhead * rank);
      listed_bounds.resize(list_within(listed, bounds, lowest_listed, high));
      std::transform(listed, listed + listed_bounds.size(), listed_bounds.begin(),
                     [bounds](int pool) { return bounds[pool]; });
    }
    const int first = int(best.pools.size());
    const int count = list_within<Grade>(places, listed_bounds, low, high);
    if (first + count > max_scored) {
      return false;
    }
    best.pools.resize(first + count);
    std::transform(places, places + count, best.pools.begin() + first,
                   [listed](int place) { return listed[place]; });
    best.scores.resize(first + count + kSide);
    queries.score({&best.scores[first], 0, count}, row, 1,
                  {&args.cache, args.batch.page_table[sequence], best.pools.data(), first, count});
    cutoff =
        std::max(cutoff, find_cutoff(std::span(best.scores).first(first + count), args.budget()));
    high = std::min(high, low - 1);
  }
  best.keep(cutoff);
  return true;
}

// Writes a few rows' bounds, [row][pool], and their samples. The rows read each strip together.
template <class Dots = Dot<8>>
__attribute__((noinline)) void bound_rows(Rows<Grade> bounds, Rows<int32_t> samples,
                                          std::span<const RoundedQueries> rows,
                                          const RoundedKeys& keys) {
  for (int strip = 0; strip * kStripKeys < bounds.width; ++strip) {
    const Words* ahead = keys.strip(strip + 1);
    const Words* end = keys.strip(strip + 2);
    for (int row = 0; row < int(rows.size()); ++row) {
      Grade* strip_bounds = bounds[row] + strip * kStripKeys;
      rows[row].bound_strip<Dots>(strip_bounds, keys.strip(strip), ahead, end);
      samples[row][strip * kStripKeys / kSampleStride] = strip_bounds[0];
    }
  }
}

// Searches for a few rows, and returns how many of them it finished.
template <class Format, class Finish>
int search_rows(const Selection& args, const RoundedKeys& keys, const RowRun& rows,
                const Finish& finish) {
  thread_local Scratch operand_scratch, value_scratch, bound_scratch, sample_scratch;
  const IndexQueries<Format> queries(args, rows.first, rows.count, operand_scratch);
  const int heads = args.heads();
  const int width = args.cache.padded();
  float* values = value_scratch.reserve<float>(heads * width);
  std::vector<RoundedQueries> rounded(rows.count);
  for (int row = rows.first; row <= rows.last(); ++row) {
    queries.read(values, row);
    rounded[row - rows.first].assign(values, width, queries.weights(row),
                                     choose_heads(args, queries, rows.sequence, row));
  }

  const int pools = round_up(args.pools(rows.last()), kStripKeys);
  const int sample_size = ceil_div(pools, kSampleStride);
  const Rows<Grade> bounds{bound_scratch.reserve<Grade>(with_room(size_t(rows.count) * pools)),
                           pools, pools};
  const Rows<int32_t> samples{sample_scratch.reserve<int32_t>(with_room(rows.count * sample_size)),
                              sample_size, sample_size};
  bound_rows(bounds, samples, rounded, keys);
  int finished = 0;
  for (int at = 0, row = rows.first; at < rows.count; ++at, ++row) {
    thread_local ScoredPools best;
    if (score_highest(best, {bounds[at], size_t(args.pools(row))},
                      {samples[at], size_t(sample_size)}, args, queries, rows.sequence, row)) {
      finish(row, best);
      ++finished;
    }
  }
  return finished;
}

// Calls finish(row, best) with a row's best pools and any that tie with them, for each row that it
// does not leave to a scan.
template <class Format, class Finish>
void search_pools(Pool& pool, const Selection& args, const RowRun& rows, const Finish& finish) {
  constexpr int kMaxTaskRows = 8;
  constexpr int kMaxTaskBounds = 1 << 20;
  const int pools = args.pools(rows.last());
  const int strips = ceil_div(pools, kStripKeys);
  thread_local Scratch scratch;
  RoundedKeys keys{nullptr, args.cache.padded() / 4};
  // The spare strips are only prefetched.
  keys.data = scratch.reserve<Words>(with_room(size_t(strips + 2) * keys.strip_size()));
  pool.for_ranges(strips, [&](int begin, int end) {
    for (int strip = begin; strip < end; ++strip) {
      keys.put_strip<Format>(strip, args.keys(rows.sequence, strip * kStripKeys, pools));
    }
  });

  // Rows differ in cost, so the tasks shrink to single rows, and the threads finish together.
  const int max_rows = std::clamp(kMaxTaskBounds / pools, 1, kMaxTaskRows);
  std::vector<RowRun> tasks;
  for (int left = rows.count; left > 0; left -= tasks.back().count) {
    const int count = std::clamp(left / (2 * pool.threads()), 1, max_rows);
    tasks.push_back({rows.sequence, rows.first + left - count, count});
  }
  // Once most searches have been given up, no more are begun.
  constexpr int kMaxLosses = 8;
  std::atomic<int> losses = 0;  // the rows given up, less those finished
  pool.for_each(int(tasks.size()), [&](int task) {
    if (losses < kMaxLosses) {
      losses += tasks[task].count - 2 * search_rows<Format>(args, keys, tasks[task], finish);
    }
  });
}

}  // namespace STOKER_MODULE
