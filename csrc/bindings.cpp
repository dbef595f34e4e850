// Python bindings. Each op checks its shapes and returns a Launch, which keeps its arrays alive.
// stoker/ops/interface.py says what the ops compute.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

#include "kernels/attention.h"
#include "kernels/moe.h"
#include "kernels/sampling.h"
#include "tape.h"

namespace nb = nanobind;

namespace STOKER_MODULE {
namespace {

template <class T>
using List = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
template <class T>
using Table = nb::ndarray<T, nb::ndim<2>, nb::device::cpu>;
template <class T>
using DenseTable = nb::ndarray<T, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using In = Table<const float>;
using Out = Table<float>;
using Ids = List<const int32_t>;
using Floats = List<const float>;

void require(bool holds, const char* what = "the arrays' widths do not match") {
  if (!holds) throw std::invalid_argument(what);
}

int width(const auto& array) { return int(array.shape(1)); }
int fewest_rows(const auto&... arrays) { return int(std::min({arrays.shape(0)...})); }

auto view(const auto& array) {
  require(width(array) == 1 || array.stride(1) == 1, "a row's elements must be adjacent");
  return Rows<std::remove_pointer_t<decltype(array.data())>>{array.data(), array.stride(0),
                                                             width(array)};
}

}  // namespace

struct PackedMatrix : Matrix {
  List<uint8_t> memory;
};

struct PagedCache : KvCache {
  DenseTable<uint8_t> memory;
};

namespace ops {

Launch embed(Out out, Ids tokens, PackedMatrix table, float scale) {
  require(width(out) == table.inputs);
  return {fewest_rows(out, tokens),
          [=](Pool& pool, int rows) { embed(pool, rows, view(out), tokens.data(), table, scale); }};
}

Launch linear(Out out, In x, PackedMatrix matrix, std::optional<Floats> bias, float scale,
              bool accumulate) {
  require(width(out) == matrix.outputs && width(x) == matrix.inputs);
  require(!bias || int(bias->size()) == matrix.outputs << matrix.gated);
  return {fewest_rows(out, x), [=](Pool& pool, int rows) {
            linear(pool, rows,
                   {view(out), view(x), matrix, bias ? bias->data() : nullptr, scale, accumulate});
          }};
}

Launch route(Table<int32_t> experts, Out weights, In logits, bool renormalise) {
  require(width(experts) == width(weights) && width(experts) <= width(logits));
  return {fewest_rows(experts, weights, logits), [=](Pool& pool, int rows) {
            route(pool, rows, view(experts), view(weights), view(logits), renormalise);
          }};
}

Launch moe(Out out, In x, Table<const int32_t> experts, In weights, PackedMatrix gate_up,
           PackedMatrix down, DenseTable<float> workspace, float scale) {
  require(width(x) == gate_up.inputs && gate_up.outputs == down.inputs &&
          down.outputs == width(out));
  require(gate_up.experts == down.experts && width(weights) == width(experts));
  require(width(workspace) >= width(experts) * (down.inputs + down.outputs));
  return {fewest_rows(out, x, experts, weights, workspace), [=](Pool& pool, int rows) {
            moe(pool, rows,
                {view(out), view(x), view(experts), view(weights), gate_up, down, scale,
                 workspace.data()});
          }};
}

Launch rms_norm(Out out, In x, Floats weight, float eps) {
  require(width(out) == width(x) && weight.size() && width(x) % weight.size() == 0);
  return {fewest_rows(out, x), [=](Pool& pool, int rows) {
            rms_norm(pool, rows, view(out), view(x), weight.data(), int(weight.size()), eps);
          }};
}

Launch gather(Out out, In x, Ids sources) {
  require(width(out) == width(x));
  return {fewest_rows(out, sources),
          [=](Pool& pool, int rows) { gather(pool, rows, view(out), view(x), sources.data()); }};
}

Launch rope_angles(Out out, Ids positions, Floats frequencies, float scale) {
  require(width(out) == 2 * int(frequencies.size()));
  return {fewest_rows(out, positions), [=](Pool& pool, int rows) {
            rope_angles(pool, rows, view(out), positions.data(), frequencies.data(), scale);
          }};
}

Launch rope(Out x, In angles, int head_dim) {
  require(head_dim > 0 && width(angles) <= head_dim && width(x) % head_dim == 0);
  return {fewest_rows(x, angles),
          [=](Pool& pool, int rows) { rope(pool, rows, view(x), view(angles), head_dim); }};
}

Launch write_cache(PagedCache cache, In keys, In values, Ids slots) {
  require(width(keys) == cache.heads * cache.head_dim && width(values) == width(keys));
  return {fewest_rows(keys, values, slots), [=](Pool& pool, int rows) {
            write_cache(pool, rows, cache, view(keys), view(values), slots.data());
          }};
}

Launch attention(Out out, In queries, PagedCache cache, Ids starts, Ids positions,
                 Table<const int32_t> page_table, float scale, std::optional<Out> log_sums) {
  require(width(out) == width(queries) && width(out) % (cache.heads * cache.head_dim) == 0);
  require(!log_sums || width(*log_sums) * cache.head_dim == width(out));
  return {fewest_rows(out, queries, positions, log_sums.value_or(out)), [=](Pool& pool, int rows) {
            attention(pool, rows,
                      {view(out), view(queries), cache, starts.data(), positions.data(),
                       view(page_table), scale, log_sums ? view(*log_sums) : Rows<float>{}});
          }};
}

Launch sample(List<int32_t> tokens, In logits, DenseTable<const double> draws) {
  require(width(draws) * sizeof(double) == sizeof(Draw));
  return {fewest_rows(tokens, logits, draws), [=](Pool& pool, int rows) {
            sample(pool, rows, tokens.data(), view(logits),
                   reinterpret_cast<const Draw*>(draws.data()));
          }};
}

Launch score(Table<int32_t> tokens, Out logprobs, List<int32_t> ranks, In logits) {
  require(width(tokens) == width(logprobs) && width(tokens) - 1 <= width(logits));
  return {fewest_rows(tokens, logprobs, ranks, logits), [=](Pool& pool, int rows) {
            score(pool, rows, view(tokens), view(logprobs), ranks.data(), view(logits));
          }};
}

}  // namespace ops

namespace {

// Forbids converting arrays: that copies them, and a tape would then replay on the copy.
template <class Arg>
auto argument() {
  if constexpr (std::is_arithmetic_v<Arg>)
    return nb::arg();
  else
    return nb::arg().noconvert();
}

template <class... Args>
void define(nb::module_& module, const char* name, Launch (*op)(Args...)) {
  module.def(name, op, argument<Args>()...);
}

nb::list instruction_sets() {  // best first
  nb::list names;
#if defined(__x86_64__)
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
              __builtin_cpu_supports("bmi2");
  bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                __builtin_cpu_supports("avx512dq");
  if (avx512 && __builtin_cpu_supports("avx512bf16")) names.append("avx512_bf16");
  if (avx512) names.append("avx512");
  if (avx2) names.append("avx2");
#endif
  names.append("portable");
  return names;
}

void bind_runtime(nb::module_& module) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  module.def("instruction_sets", instruction_sets);
  nb::class_<Pool>(module, "Pool").def(nb::init<int>());
  nb::class_<Launch>(module, "Launch")
      .def(
          "run", [](const Launch& launch, Pool& pool) { launch.run(pool, launch.most_rows); },
          Unlocked());
  nb::class_<Tape>(module, "Tape")
      .def(nb::init<>())
      .def("append", [](Tape& tape, const Launch& launch) { tape.launches.push_back(launch); })
      .def("run", &Tape::run, Unlocked());
}

void bind_storage(nb::module_& module) {
  nb::enum_<Dtype>(module, "Dtype")
      .value("float32", Dtype::kFloat32)
      .value("bfloat16", Dtype::kBfloat16)
      .value("float16", Dtype::kFloat16);
  nb::class_<PackedMatrix>(module, "Matrix")
      .def("__init__",
           [](PackedMatrix* self, List<uint8_t> zeros, Dtype dtype, int outputs, int inputs,
              int experts, bool gated) {
             Matrix matrix{zeros.data(), dtype, experts, outputs, inputs, gated};
             require(zeros.size() >= matrix.bytes(), "too little memory for the matrix");
             new (self) PackedMatrix{matrix, zeros};
           })
      .def("fill",
           [](const PackedMatrix& matrix, Pool& pool, int expert, int first_row,
              DenseTable<const uint8_t> source, Dtype dtype) {
             int rows = fewest_rows(source);
             require(!matrix.squeeze, "a squeezed matrix cannot change");
             require(source.shape(1) == matrix.inputs * block_bytes(dtype) / kBlockSize);
             require(expert >= 0 && expert < matrix.experts && first_row >= 0 &&
                         first_row < matrix.outputs << matrix.gated &&
                         first_row % matrix.outputs + rows <= matrix.outputs,
                     "rows outside the matrix");
             nb::gil_scoped_release unlocked;
             pack(pool, matrix, expert, first_row, source.data(), dtype, rows);
           })
      .def(
          "squeezed",
          [](PackedMatrix matrix, Pool& pool, List<uint8_t> memory) -> std::optional<PackedMatrix> {
            require(matrix.dtype == Dtype::kBfloat16 && !matrix.squeeze,
                    "only plain bfloat16 squeezes");
            require(memory.size() >= matrix.bytes() / 4 * 3, "too little memory for the matrix");
            matrix.squeeze = squeeze(pool, memory.data(), matrix);
            if (!matrix.squeeze) return std::nullopt;
            matrix.memory = memory;
            matrix.data = memory.data();
            return matrix;
          });
  nb::class_<PagedCache>(module, "KvCache")
      .def("__init__",
           [](PagedCache* self, DenseTable<uint8_t> pages, Dtype dtype, int heads, int head_dim) {
             KvCache cache{pages.data(), dtype, heads, head_dim};
             require(pages.shape(1) == cache.page_bytes(), "pages of the wrong size");
             new (self) PagedCache{cache, pages};
           });
}

void bind_module(nb::module_& module) {
  bind_runtime(module);
  bind_storage(module);
  define(module, "embed", ops::embed);
  define(module, "linear", ops::linear);
  define(module, "route", ops::route);
  define(module, "moe", ops::moe);
  define(module, "rms_norm", ops::rms_norm);
  define(module, "gather", ops::gather);
  define(module, "rope_angles", ops::rope_angles);
  define(module, "rope", ops::rope);
  define(module, "write_cache", ops::write_cache);
  define(module, "attention", ops::attention);
  define(module, "sample", ops::sample);
  define(module, "score", ops::score);
}

}  // namespace
}  // namespace STOKER_MODULE

#define STOKER_EXPORT(name) NB_MODULE(name, module)
STOKER_EXPORT(STOKER_MODULE) { STOKER_MODULE::bind_module(module); }
