// The ops of attention over a cache of latents.
#pragma once

#include "bindings/caches.h"
#include "bindings/define.h"
#include "kernels/mixers/latent_attention.h"
#include "kernels/mixers/visibility.h"

namespace STOKER_MODULE::ops {

Launch write_rows(PagedRows cache, In x, Ids slots) {
  require(width(x) == cache.width && cache.page_rows == kPageTokens);
  return {min_rows(x, slots),
          [=](Pool& pool, int rows) { write_rows(pool, rows, cache, view(x), slots.data()); }};
}

Launch latent_attention(Out out, In queries, PagedRows cache, In rotary_queries,
                        PagedRows rotary_cache, BatchArrays batch, float scale,
                        std::optional<Table<const int32_t>> selected,
                        std::optional<DenseTable<const int32_t>> lasts,
                        std::optional<Out> log_sums) {
  const int heads = width(queries) / cache.width;
  require(width(queries) == heads * cache.width && width(out) == width(queries));
  require(width(rotary_queries) == heads * rotary_cache.width);
  require(cache.page_rows == kPageTokens && rotary_cache.page_rows == kPageTokens);
  require(rotary_cache.dtype == cache.dtype && !rotary_cache.fp8, "rotary keys of the wrong type");
  require(bool(selected) == bool(lasts) && (!lasts || width(*lasts) == 1));
  require(!log_sums || width(*log_sums) == heads);
  const int max_rows =
      min_rows(out, queries, rotary_queries, batch.positions_array, log_sums.value_or(out));
  return {selected ? std::min(max_rows, min_rows(*selected, *lasts)) : max_rows,
          [=](Pool& pool, int rows) {
            latent_attention(pool, rows,
                             {.out = view(out),
                              .queries = view(queries),
                              .rotary_queries = view(rotary_queries),
                              .latents = cache,
                              .rotary_keys = rotary_cache,
                              .batch = batch,
                              .lasts = lasts ? lasts->data() : batch.positions,
                              .selected = view(selected),
                              .scale = scale,
                              .log_sums = view(log_sums)});
          }};
}

Launch sparse_attention(Out out, In queries, PagedRows cache, Table<const int32_t> selected,
                        DenseTable<const int32_t> lasts, BatchArrays batch, float scale,
                        std::optional<Out> log_sums) {
  require(width(out) == width(queries) && width(out) % cache.width == 0 && width(lasts) == 1);
  require(!log_sums || width(*log_sums) * cache.width == width(out));
  return {min_rows(out, queries, selected, lasts, log_sums.value_or(out)),
          [=](Pool& pool, int rows) {
            latent_attention(pool, rows,
                             {.out = view(out),
                              .queries = view(queries),
                              .rotary_queries = {},
                              .latents = cache,
                              .rotary_keys = {},
                              .batch = batch,
                              .lasts = lasts.data(),
                              .selected = view(selected),
                              .scale = scale,
                              .log_sums = view(log_sums)});
          }};
}

void bind_latent_ops(nb::module_& module) {
  define(module, "write_rows", write_rows);
  define(module, "latent_attention", latent_attention);
  define(module, "sparse_attention", sparse_attention);
}

}  // namespace STOKER_MODULE::ops
