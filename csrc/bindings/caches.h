// The Python classes for caches and batches. Each extends a kernel's struct of raw pointers with
// the NumPy arrays that keep those pointers valid.
#pragma once

#include "bindings/arrays.h"
#include "kernels/mixers/kv_cache.h"
#include "kernels/mixers/row_cache.h"

namespace STOKER_MODULE {

struct PagedCache : KvCache {
  DenseTable<uint8_t> memory;
};

struct PagedRows : RowCache {
  DenseTable<uint8_t> memory;
};

struct BatchArrays : Batch {
  Ids positions_array, starts_array, slots_array;
  Table<const int32_t> table_array;
};

inline void bind_caches(nb::module_& module) {
  module.attr("has_integer_cache") = bool(STOKER_INTEGER_CACHE);
  nb::class_<PagedCache>(module, "KvCache")
      .def("__init__",
           [](PagedCache* self, DenseTable<uint8_t> pages, Dtype dtype, int heads, int head_dim,
              int value_dim, bool is_integer) {
             KvCache cache{pages.data(), dtype, heads, head_dim, value_dim, is_integer};
             require(!is_integer || (STOKER_INTEGER_CACHE && dtype == Dtype::kBfloat16));
             require(pages.shape(1) == cache.page_bytes(), "pages of the wrong size");
             new (self) PagedCache{cache, pages};
           })
      .def_prop_ro("heads", [](const PagedCache& cache) { return cache.heads; });
  nb::class_<PagedRows>(module, "RowCache")
      .def("__init__", [](PagedRows* self, DenseTable<uint8_t> pages, Dtype dtype, bool fp8,
                          int width, int tokens_per_row) {
        require(tokens_per_row > 0 && kPageTokens % tokens_per_row == 0, "rows must fill a page");
        RowCache cache{pages.data(), dtype, fp8, width, kPageTokens / tokens_per_row};
        require(pages.shape(1) == cache.page_rows * cache.row_bytes(), "pages of the wrong size");
        new (self) PagedRows{cache, pages};
      });
  nb::class_<BatchArrays>(module, "Batch")
      .def(
          "__init__",
          [](BatchArrays* self, Ids positions, Ids starts, Table<const int32_t> table, Ids slots) {
            Batch batch{positions.data(), starts.data(), view(table), slots.data()};
            new (self) BatchArrays{batch, positions, starts, slots, table};
          },
          nb::arg().noconvert(), nb::arg().noconvert(), nb::arg().noconvert(),
          nb::arg().noconvert());
}

}  // namespace STOKER_MODULE
