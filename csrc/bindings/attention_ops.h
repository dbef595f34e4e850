// The ops of attention over the paged KV cache.
#pragma once

#include "bindings/caches.h"
#include "bindings/define.h"
#include "kernels/mixers/attention.h"
#include "kernels/mixers/visibility.h"

namespace STOKER_MODULE::ops {

Launch write_cache(PagedCache cache, In keys, In values, Ids slots) {
  require(width(keys) == cache.heads * cache.head_dim);
  require(width(values) == cache.heads * cache.value_dim);
  return {min_rows(keys, values, slots), [=](Pool& pool, int rows) {
            write_cache(pool, rows, cache, view(keys), view(values), slots.data());
          }};
}

Launch attention(Out out, In queries, PagedCache cache, BatchArrays batch, float scale,
                 std::optional<Out> log_sums, int window, std::optional<Ids> look_ahead,
                 std::optional<Floats> sinks, float soft_cap, int rank, int ranks) {
  const int heads = width(queries) / cache.head_dim;
  require(width(queries) % (cache.heads * cache.head_dim) == 0);
  require(width(out) == heads * cache.value_dim);
  require((!log_sums || width(*log_sums) == heads) && (!sinks || int(sinks->size()) == heads));
  require(window >= 0 && soft_cap >= 0 && rank >= 0 && rank < ranks, "an option is out of range");
  const Ids row_input = look_ahead.value_or(batch.positions_array);
  return {min_rows(out, queries, batch.positions_array, log_sums.value_or(out), row_input),
          [=](Pool& pool, int rows) {
            const int32_t* ahead = look_ahead ? look_ahead->data() : nullptr;
            const Visibility visibility{window, ahead, rank, ranks};
            std::optional<VisibleTokens> tokens;
            if (!visibility.is_causal()) {
              tokens.emplace(visibility, batch, rows);
            }
            attention(pool, rows,
                      {.out = view(out),
                       .queries = view(queries),
                       .cache = cache,
                       .batch = batch,
                       .lasts = tokens ? tokens->lasts.data() : batch.positions,
                       .scale = scale,
                       .log_sums = view(log_sums),
                       .firsts = tokens ? tokens->firsts.data() : nullptr,
                       .sinks = sinks ? sinks->data() : nullptr,
                       .soft_cap = soft_cap});
          }};
}

Launch merge_attention(Out out, In parts, In log_sums, int heads, int first) {
  require(heads > 0 && width(out) % heads == 0 && width(parts) % width(out) == 0);
  require(first >= 0 && (first + width(parts) / width(out)) * heads <= width(log_sums));
  return {min_rows(out, parts, log_sums), [=](Pool& pool, int rows) {
            merge_attention(pool, rows, view(out), view(parts), view(log_sums), heads, first);
          }};
}

Launch indexed_attention(Out out, In queries, PagedCache cache, Table<const int32_t> selected,
                         DenseTable<const int32_t> lasts, BatchArrays batch, float scale,
                         std::optional<Out> log_sums) {
  const int heads = width(queries) / cache.head_dim;
  require(width(queries) % (cache.heads * cache.head_dim) == 0 && width(lasts) == 1);
  require(width(out) == heads * cache.value_dim && (!log_sums || width(*log_sums) == heads));
  return {min_rows(out, queries, selected, lasts, log_sums.value_or(out)),
          [=](Pool& pool, int rows) {
            attention(pool, rows,
                      {.out = view(out),
                       .queries = view(queries),
                       .cache = cache,
                       .batch = batch,
                       .lasts = lasts.data(),
                       .scale = scale,
                       .log_sums = view(log_sums),
                       .selected = view(selected)});
          }};
}

void bind_attention_ops(nb::module_& module) {
  define(module, "write_cache", write_cache);
  define(module, "attention", attention);
  define(module, "merge_attention", merge_attention);
  define(module, "indexed_attention", indexed_attention);
}

}  // namespace STOKER_MODULE::ops
