// The ops with which sparse attention selects its tokens.
#pragma once

#include "bindings/caches.h"
#include "bindings/define.h"
#include "kernels/mixers/averaged_keys.h"
#include "kernels/mixers/indexer.h"
#include "kernels/mixers/pooled_keys.h"

namespace STOKER_MODULE::ops {

Launch pool_keys(PagedRows cache, In keys, In gates, In biases, Out tails, BatchArrays batch,
                 Ids slots) {
  const int size = kPageTokens / cache.page_rows;
  require(width(keys) == cache.width && width(gates) == cache.width);
  require(width(biases) == cache.width && min_rows(biases) == size);
  require(width(tails) == 2 * size * cache.width);
  return {min_rows(keys, gates, batch.positions_array, slots), [=](Pool& pool, int rows) {
            pool_keys(pool, rows,
                      {.cache = cache,
                       .keys = view(keys),
                       .gates = view(gates),
                       .biases = view(biases),
                       .tails = view(tails),
                       .batch = batch,
                       .slots = slots.data()});
          }};
}

Launch average_keys(PagedRows cache, In keys, In angles, Floats weight, float eps, Out tails,
                    BatchArrays batch, Ids slots) {
  require(width(keys) == cache.width && int(weight.size()) == cache.width);
  require(width(angles) <= cache.width && width(angles) % 2 == 0);
  require(width(tails) == cache.width + width(angles));
  return {min_rows(keys, angles, batch.positions_array, slots), [=](Pool& pool, int rows) {
            average_keys(pool, rows,
                         {.cache = cache,
                          .keys = view(keys),
                          .angles = view(angles),
                          .weight = weight.data(),
                          .eps = eps,
                          .tails = view(tails),
                          .batch = batch,
                          .slots = slots.data()});
          }};
}

Launch select_tokens(Table<int32_t> selected, DenseTable<int32_t> lasts, In queries,
                     std::optional<In> weights, PagedRows cache, BatchArrays batch,
                     std::optional<Out> candidates) {
  const int size = kPageTokens / cache.page_rows;
  require(width(queries) % cache.width == 0 && width(lasts) == 1);
  require(!weights || width(queries) == width(*weights) * cache.width);
  require(width(selected) >= size && width(selected) % size == size - 1);
  require(!candidates || (width(*candidates) == width(selected) / size * 2 &&
                          min_rows(*candidates) >= min_rows(selected)));
  return {min_rows(selected, lasts, queries, weights.value_or(queries), batch.positions_array),
          [=](Pool& pool, int rows) {
            select_tokens(pool, rows,
                          {.selected = view(selected),
                           .lasts = lasts.data(),
                           .queries = view(queries),
                           .weights = view(weights),
                           .cache = cache,
                           .batch = batch,
                           .candidates = view(candidates)});
          }};
}

Launch narrow_selection(Table<int32_t> selected, DenseTable<int32_t> lasts, In candidates, int size,
                        int rank) {
  require(size > 0 && kPageTokens % size == 0 && width(selected) >= size && width(lasts) == 1);
  const int columns_per_rank = width(selected) / size * 2;
  require(width(candidates) % columns_per_rank == 0 && rank >= 0 &&
          rank < width(candidates) / columns_per_rank);
  return {min_rows(selected, lasts, candidates), [=](Pool& pool, int rows) {
            narrow_selection(pool, rows, view(selected), lasts.data(), view(candidates), size,
                             rank);
          }};
}

void bind_indexer_ops(nb::module_& module) {
  define(module, "pool_keys", pool_keys);
  define(module, "average_keys", average_keys);
  define(module, "select_tokens", select_tokens);
  define(module, "narrow_selection", narrow_selection);
}

}  // namespace STOKER_MODULE::ops
