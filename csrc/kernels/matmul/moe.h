// Mixture of experts: the chosen experts' MLPs, as two grouped GEMMs.
#pragma once

#include "kernels/columns.h"
#include "kernels/matmul/gemm.h"

namespace STOKER_MODULE {

struct Moe {
  Rows<float> out;  // scale * the weighted sum of the chosen experts' outputs is added to this
  Rows<const float> x;
  Rows<const int32_t> experts;
  Rows<const float> weights;
  const Weights &gate_up, &down;
  float scale;
  float* workspace;  // rows * top_k * (gate_up.outputs + down.outputs) floats
  int first;         // the id of this rank's first expert
  Glu glu;
  const float *gate_up_bias, *down_bias;  // either may be null
  Adapters gate_up_adapters, down_adapters;
};

// Returns one expert's run of `biases`, which has an entry for each row of the matrix.
inline const float* bias_of(const float* biases, const Weights& matrix, int expert) {
  return biases ? biases + size_t(expert) * (matrix.outputs << matrix.gated) : nullptr;
}

// A step's (row, choice) pairs, grouped by expert with a counting sort. The experts are in the
// order of their first use, so that the work hardly grows with the number of idle ones.
struct ExpertGroups {
  static constexpr int kElsewhere = -1;  // the place of a pair whose expert another rank has

  struct Group {
    int expert, first_place, rows;
  };
  std::vector<Group> groups;
  std::vector<int32_t> places;   // of each pair
  std::vector<int32_t> sources;  // for each place, the row of `x`

  void sort(int rows, const Moe& args) {
    const int top_k = args.experts.width;
    const unsigned num_experts = unsigned(args.down.experts.size());
    groups.clear();
    places.assign(rows * top_k, kElsewhere);
    sources.resize(rows * top_k);
    counts_.assign(num_experts, 0);
    auto for_own_pairs = [&](auto work) {
      for (int row = 0; row < rows; ++row) {
        for (int choice = 0; choice < top_k; ++choice) {
          if (unsigned expert = args.experts[row][choice] - args.first; expert < num_experts) {
            work(row, choice, int(expert));
          }
        }
      }
    };
    for_own_pairs([&](int, int, int expert) {
      if (counts_[expert]++ == 0) {
        groups.push_back({expert, 0, 0});
      }
    });
    int place = 0;
    for (Group& group : groups) {  // Each count becomes the expert's next free place.
      group.first_place = place;
      group.rows = std::exchange(counts_[group.expert], place);
      place += group.rows;
    }
    for_own_pairs([&](int row, int choice, int expert) {
      places[row * top_k + choice] = counts_[expert];
      sources[counts_[expert]++] = row;
    });
  }

 private:
  std::vector<int32_t> counts_;
};

// Adds each row's weighted results to its output. Summing in top-k order, not in the order that
// experts finish, keeps the bits repeatable.
inline void sum_experts(Pool& pool, int rows, const Moe& args, Rows<const float> results,
                        const int32_t* places) {
  constexpr int kVecs = 4;  // Their sums are independent, which hides the multiply's latency.
  const int top_k = args.experts.width;
  // The results are in other cores' caches, so they count as slow to read.
  for_columns(pool, rows, results.width, 4 * top_k, [&](int row, int begin, int end) {
    for (int at = begin; at < end; at += kVecs * kLanes) {
      Vec sums[kVecs] = {};
      for (int choice = 0; choice < top_k; ++choice) {
        const int place = places[row * top_k + choice];
        if (place == ExpertGroups::kElsewhere) {
          continue;
        }
        const Vec weight = splat(args.weights[row][choice]);
        UNROLLED_FOR (int vec = 0; vec < kVecs; ++vec) {
          const int column = at + vec * kLanes;
          sums[vec] = fma(load_first(results[place] + column, end - column), weight, sums[vec]);
        }
      }
      UNROLLED_FOR (int vec = 0; vec < kVecs; ++vec) {
        const int left = end - at - vec * kLanes;
        float* to = args.out[row] + at + vec * kLanes;
        store_first(to, fma(sums[vec], splat(args.scale), load_first(to, left)), left);
      }
    }
  });
}

// Starts to fetch the descriptions of the experts' matrices. They are out of the caches, and the
// other threads would wait while this one met each miss in turn.
inline void prefetch_parts(const ExpertGroups& sorted, const Weights& weights) {
  for (const ExpertGroups::Group& group : sorted.groups) {
    const auto parts = std::as_bytes(std::span(weights.experts[group.expert]));
    for (size_t at = 0; at < parts.size(); at += 64) {
      __builtin_prefetch(&parts[at]);
    }
    __builtin_prefetch(&parts.back());
  }
  compiler_barrier();  // Otherwise GCC may drop a call that does nothing but prefetch.
}

inline void moe(Pool& pool, int rows, const Moe& args) {
  thread_local ExpertGroups kept_memory;
  ExpertGroups& sorted = kept_memory;
  sorted.sort(rows, args);
  prefetch_parts(sorted, args.gate_up);
  prefetch_parts(sorted, args.down);
  const int pairs = rows * args.experts.width;
  const int inner = args.gate_up.outputs;
  const int width = args.down.outputs;
  const Rows<float> hidden{args.workspace, inner, inner};
  const Rows<float> results{hidden[pairs], width, width};

  // Multiplies each group by its expert. Without `sources`, `x` has a row for each place.
  auto multiply = [&](Rows<float> out, Rows<const float> x, const int32_t* sources,
                      const Weights& weights, const float* biases, Glu glu,
                      const Adapters& adapters) {
    Shrink shrink(adapters, pairs);
    for (const auto [expert, first, count] : sorted.groups) {
      for (int place = first; adapters.weights && place < first + count; ++place) {
        shrink.add(place, sorted.sources[place], expert, x[sources ? sources[place] : place]);
      }
    }
    shrink.run(pool);
    Gemm gemm(pool);
    for (const auto [expert, first, count] : sorted.groups) {
      gemm.add(weights, expert,
               {.out = out.from(first),
                .x = sources ? x : x.from(first),
                .rows = count,
                .sources = sources ? sources + first : nullptr,
                .bias = bias_of(biases, weights, expert),
                .glu = glu,
                .lora = shrink.expansion().from(first)});
    }
    gemm.run();
  };
  multiply(hidden, args.x, sorted.sources.data(), args.gate_up, args.gate_up_bias, args.glu,
           args.gate_up_adapters);
  multiply(results, hidden, nullptr, args.down, args.down_bias, {}, args.down_adapters);
  sum_experts(pool, rows, args, results, sorted.places.data());
}

}  // namespace STOKER_MODULE
