// The arguments of attention over the paged KV cache.
#pragma once

#include "kernels/mixers/kv_cache.h"

namespace STOKER_MODULE {

constexpr int kSegmentPages = 16;
constexpr int kSegmentTokens = kSegmentPages * kPageTokens;
constexpr int kGatheredPages = 4;  // in a segment of selected tokens

struct Attention {
  Rows<float> out;
  Rows<const float> queries;
  KvCache cache;
  Batch batch;
  // For each row, the index of the last context token that it sees, or -1 if it sees none. Within a
  // sequence these never decrease.
  const int32_t* lasts;
  float scale;
  Rows<float> log_sums;               // [rows, heads] log-sum-exp of the scores; may be null
  Rows<const int32_t> selected = {};  // per row, the positions in its context; null if dense
  // For each row, the index of the first context token that it sees; null stands for zeros. These
  // never decrease either, and one that exceeds the row's last means that it sees none.
  const int32_t* firsts = nullptr;
  const float* sinks = nullptr;  // per head, one more logit in the softmax; may be null
  float soft_cap = 0;            // on the scaled scores; 0 is none

  bool is_sparse() const { return selected.data != nullptr; }
  int segment_pages() const { return is_sparse() ? kGatheredPages : kSegmentPages; }
  int first_token(int row) const { return firsts ? firsts[row] : 0; }
  // Returns the number of query heads that share a KV head.
  int group() const { return queries.width / cache.head_dim / cache.heads; }
  // Returns the floats in a partial result, which is laid out as in mixers/partials.h.
  int partial_size() const { return (cache.value_steps() + 1) * kSide; }
};

}  // namespace STOKER_MODULE
