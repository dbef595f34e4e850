// Finds each row's best pools in a long context, and scores only a few in a hundred of them.
//
// It bounds every score from above (index_bounds.h), and then scores the pools with the highest
// bounds, until no other bound reaches the best scores. So it selects exactly what a scan of all
// the scores does. The estimates in this file decide only how fast that is.
#pragma once

#include <array>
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
  return std::max(2048, 8 * args.budget());
}

// Returns the heads that enter a row's bounds. Each head that is left out makes the bounds cheaper,
// but lets more pools through to be scored. This takes the fastest choice, on the guess that scores
// are normally distributed, with the moments that they have in a sample of the pools.
template <class Format>
std::vector<int> choose_heads(const Selection& args, const IndexQueries<Format>& queries,
                              int sequence, int row) {
  constexpr int kSamples = 64;
  // A head of a score takes this many times as long as one of a bound.
  constexpr float kScoreCost = 2.f * sizeof(typename Format::Operand);
  constexpr float kMargin = 0.3f;  // a bound's, in standard deviations
  const int heads = args.heads();
  int32_t pools[kSamples];
  for (int at = 0; at < kSamples; ++at) {
    pools[at] = at * (args.pools(row) / kSamples);
  }
  thread_local Scratch scratch;
  float* terms = scratch.reserve<float>(heads * kSamples);
  queries.multiply(terms, row, {&args.cache, args.batch.page_table[sequence], pools, 0, kSamples});

  Vec totals[kSamples / kLanes] = {};
  std::vector<int> kept;
  std::vector<std::pair<int32_t, int>> negative;  // heads, after the sort keys of their terms' sums
  for (int head = 0; head < heads; ++head) {
    Vec sums = {};
    for (int at = 0; at < kSamples; at += kLanes) {
      float* place = terms + head * kSamples + at;
      const Vec term = max(Vec{}, load(place)) * queries.weights(row)[head];
      store(place, term);
      sums += term;
      totals[at / kLanes] += term;
    }
    if (queries.weights(row)[head] < 0) {
      negative.emplace_back(sort_key(sum_of(sums)), head);
    } else {
      kept.push_back(head);
    }
  }
  auto mean_and_deviation = [&] {
    const float mean =
        sum_of(std::accumulate(std::begin(totals), std::end(totals), Vec{})) / kSamples;
    Vec squares = {};
    for (const Vec& total : totals) {
      squares = fma(total - mean, total - mean, squares);
    }
    return std::array{mean, std::sqrt(sum_of(squares) / kSamples)};
  };
  // The cutoff is the normal distribution's quantile, from the first two terms of its expansion.
  const float rarity = 2 * std::log(float(args.pools(row)) / args.budget());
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
    const float cost = count + passing * heads * kScoreCost;
    if (cost < least_cost) {
      least_cost = cost;
      best_count = count;
    }
    for (int at = 0; at < kSamples && count > 0; at += kLanes) {
      totals[at / kLanes] -= load(terms + negative[count - 1].second * kSamples + at);
    }
  }
  for (int at = 0; at < best_count; ++at) {
    kept.push_back(negative[at].second);
  }
  return kept;
}

constexpr int kSampleStride = 64;  // One bound in so many is in a row's sample of them.

// Some of a row's pools, with the sort keys of their scores.
struct ScoredPools {
  std::vector<int32_t> pools, scores;

  // Drops those whose scores are below `cutoff`, and puts the rest in ascending order.
  void keep(int32_t cutoff) {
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
template <class Format>
void score_highest(ScoredPools& best, std::span<const Grade> bounds,
                   std::span<const int32_t> sample, const Selection& args,
                   const IndexQueries<Format>& queries, int sequence, int row) {
  constexpr int kListedAhead = 8;  // One pass over all the bounds lists the pools of a few rounds.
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
}

// Searches for a few rows, which read the rounded keys together.
template <class Format, class Finish>
void search_rows(const Selection& args, const RoundedKeys& keys, const RowRun& rows,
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

  const int strips = ceil_div(args.pools(rows.last()), kStripKeys);
  const size_t stride = size_t(strips) * kStripKeys;
  const size_t sample_size = ceil_div(strips * kStripKeys, kSampleStride);
  Grade* bounds = bound_scratch.reserve<Grade>(with_room(rows.count * stride));
  int32_t* samples = sample_scratch.reserve<int32_t>(with_room(rows.count * sample_size));
  for (int strip = 0; strip < strips; ++strip) {
    const Words* ahead = keys.strip(strip + 1);
    const Words* end = keys.strip(strip + 2);
    for (int at = 0; at < rows.count; ++at) {
      Grade* strip_bounds = bounds + at * stride + strip * kStripKeys;
      rounded[at].bound_strip(strip_bounds, keys.strip(strip), ahead, end);
      samples[at * sample_size + strip * kStripKeys / kSampleStride] = strip_bounds[0];
    }
  }
  for (int row = rows.first; row <= rows.last(); ++row, bounds += stride, samples += sample_size) {
    thread_local ScoredPools best;
    score_highest(best, {bounds, size_t(args.pools(row))}, {samples, sample_size}, args, queries,
                  rows.sequence, row);
    finish(row, best);
  }
}

// Calls finish(row, best) for each row, with its best pools and any that tie with them.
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
  pool.for_each(int(tasks.size()),
                [&](int task) { search_rows<Format>(args, keys, tasks[task], finish); });
}

}  // namespace STOKER_MODULE
