// Turns partial results into attention's outputs.
#pragma once

#include "kernels/mixers/attention/plan.h"
#include "kernels/mixers/attention/tree.h"

namespace STOKER_MODULE {

// Normalises a query's merged partial and stores it. That has `columns` of the head's, a multiple
// of 16, from `first_column` on.
inline void write_output(const Attention& args, int row, int head, const float* total,
                         int first_column, int columns) {
  float gain = with_cache_format(args.cache.dtype, []<class F>(F) { return F::kGain; });
  float top = total[columns], sum = total[columns + 1];
  if (args.sinks) {  // a token without a value
    const float sink = args.sinks[head] * kLog2E;
    const float largest = std::max(top, sink);
    const float kept = exp2(splat(top - largest))[0];
    gain *= kept;
    sum = sum * kept + exp2(splat(sink - largest))[0];
    top = largest;
  }
  const float scale = sum == 0 ? 0 : gain / sum;  // the row may see nothing
  const int width = std::min(columns, args.cache.value_dim - first_column);
  float* out = args.out[row] + head * args.cache.value_dim + first_column;
  for (int at = 0; at < width; at += kLanes) {
    // The sign of a zero may depend on how many empty partials were merged. Adding one clears it.
    store_first(out + at, fma(load(total + at), splat(scale), Vec{}), width - at);
  }
  if (args.log_sums.data && first_column == 0) {
    args.log_sums[row][head] = top * kLn2 + std::log(sum);
  }
}

// Calls work(block) for a block's prefixes from the first on, and then for the block.
template <class Work>
void for_lineage(const AttentionPlan& plan, const QueryBlock& block, const Work& work) {
  if (block.prefix >= 0) {
    for_lineage(plan, plan.blocks[block.prefix], work);
  }
  work(block);
}

// Merges the partials that several runs have left for each query. One decode has few queries, so
// threads share their columns too.
inline void merge_split_queries(Pool& pool, const Attention& args, const AttentionPlan& plan,
                                const float* partials) {
  constexpr int kColumns = 64;
  const int queries = int(plan.split_queries.size());
  if (queries == 0) {
    return;
  }
  const int size = args.partial_size();
  const int group = plan.group;
  const int parts = ceil_div(size - kSide, kColumns);
  // Partials come from other cores' caches, which costs several times what a row of one's own does.
  const int floats_per_part = int(plan.num_partials / queries) * 8 * (kColumns + kSide);
  for_rows(pool, queries * parts, floats_per_part, [&](int task) {
    [[maybe_unused]] const FlushToZero flush;
    const auto [index, query] = plan.split_queries[task / parts];
    const int first_column = task % parts * kColumns;
    const int columns = std::min(kColumns, size - kSide - first_column);
    alignas(64) float levels[kMaxSubtreeLevels][kColumns + kSide];
    SubtreeStack stack(
        [&](int level) { merge_subtree(levels[level], levels[level + 1], columns + kSide); });
    for_lineage(plan, plan.blocks[index], [&, query = query](const QueryBlock& block) {
      for (int at = block.first_run; at < block.end_run; ++at) {
        const SegmentRun& run = plan.runs[at];
        const float* from = partials + (run.first_partial + query - block.first_query) * size;
        float* to = levels[stack.push(run.first_segment)];
        for (int column = 0; column < columns; column += kLanes) {
          store(to + column, load(from + first_column + column));
        }
        std::copy_n(from + size - kSide, 2, to + columns);
      }
    });
    stack.finish();
    write_output(args, plan.rows[query / group], plan.blocks[index].head * group + query % group,
                 levels[0], first_column, columns);
  });
}

}  // namespace STOKER_MODULE
