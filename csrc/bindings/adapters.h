// The Python classes for LoRA's adapter slots, and the op that adapts embeddings.
#pragma once

#include "bindings/arrays.h"
#include "kernels/matmul/adapters.h"
#include "tape.h"

namespace STOKER_MODULE {

struct PackedAdapters : AdapterWeights {
  using Stack = nb::ndarray<const float, nb::ndim<3>, nb::c_contig, nb::device::cpu>;

  List<uint8_t> memory;

  // Each row of `table` is a run: its module, its first output and its number of outputs.
  PackedAdapters(List<uint8_t> bytes_to_use, DenseTable<const int32_t> table, Dtype type, int slots,
                 int num_experts, int rank, int num_inputs)
      : AdapterWeights{bytes_to_use.data(), type, slots, num_experts, rank, num_inputs},
        memory(bytes_to_use) {
    require(
        is_plain(type) && std::min({slots, num_experts, rank, num_inputs}) > 0 && width(table) == 3,
        "an unsupported shape of adapters");
    int end = 0;
    for (int row = 0; row < min_rows(table); ++row) {
      const int32_t* run = view(table)[row];
      require(run[0] >= 0 && run[1] == end && run[2] > 0, "the runs must follow one another");
      runs.push_back({run[0], run[1], run[2]});
      end += run[2];
    }
    lay_out();
    require(memory.size() >= bytes(), "too little memory for the adapters");
  }

  void clear(int slot) {
    require(slot >= 1 && slot <= num_slots, "no such adapter slot");
    std::ranges::fill(held_in(slot), Held{});
  }

  void write(Pool& pool, int slot, int module, Stack a, Stack b,
             std::optional<DenseTable<const float>> dora_gains) {
    require(slot >= 1 && slot <= num_slots, "no such adapter slot");
    const int count = modules.at(module).outputs;
    const int rank = width(a);
    require(rank <= max_rank, "a rank above the slots' largest");
    require(min_rows(a) == experts && int(a.shape(2)) == inputs);
    require(min_rows(b) == experts && width(b) == count && int(b.shape(2)) == rank);
    require(!dora_gains || (min_rows(*dora_gains) == experts && width(*dora_gains) == count));
    const float* gain = dora_gains ? dora_gains->data() : nullptr;
    pack_adapter(pool, *this, slot, module, a.data(), b.data(), gain, rank);
  }
};

// An op's `adapters` argument. It keeps the weights and the rows' slots alive.
struct BoundAdapters {
  std::shared_ptr<const PackedAdapters> weights;
  Ids slots;
};
using MaybeAdapters = std::optional<BoundAdapters>;

inline Adapters view(const MaybeAdapters& adapters) {
  return adapters ? Adapters{adapters->weights.get(), adapters->slots.data()} : Adapters{};
}

inline void check_adapters(const MaybeAdapters& adapters, const Weights& matrix, int rows) {
  if (adapters) {
    const AdapterWeights& weights = *adapters->weights;
    require(weights.inputs == matrix.inputs && weights.outputs == matrix.outputs << matrix.gated &&
                weights.experts == int(matrix.experts.size()),
            "the adapters are those of another matrix");
    require(min_rows(adapters->slots) >= rows, "each row needs an adapter slot");
  }
}

inline void bind_adapters(nb::module_& module) {
  nb::class_<PackedAdapters>(module, "AdapterWeights")
      .def(nb::init<List<uint8_t>, DenseTable<const int32_t>, Dtype, int, int, int, int>())
      .def("clear", &PackedAdapters::clear)
      .def("write", &PackedAdapters::write, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none());
  nb::class_<BoundAdapters>(module, "Adapters")
      .def(
          "__init__",
          [](BoundAdapters* self, std::shared_ptr<const PackedAdapters> weights, Ids slots) {
            new (self) BoundAdapters{weights, slots};
          },
          nb::arg(), nb::arg().noconvert());
}

namespace ops {

Launch adapt_embeddings(Out out, Ids tokens, MaybeAdapters adapters, float scale, int first) {
  require(adapters && adapters->weights->outputs == width(out));
  return {min_rows(out, tokens, adapters->slots), [=](Pool& pool, int rows) {
            adapt_embeddings(pool, rows, view(out), tokens.data(), view(adapters), scale, first);
          }};
}

}  // namespace ops
}  // namespace STOKER_MODULE
