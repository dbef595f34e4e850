// The entry point of the extension module, which is built once for each instruction set.
// stoker/ops/native.py is its only caller. The folders are:
//
//   bindings/   checks NumPy arguments, and wraps each kernel as a `Launch` (see tape.h)
//   kernels/    the ops; kernels/layouts/matrix.h defines the words that the GEMM uses
//   simd/       vector types, and the element formats of weights and of the KV cache
#include "bindings/encoder_ops.h"
#include "bindings/ops.h"

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace STOKER_MODULE {
namespace {

// Forbids the conversion of arrays. A conversion makes a copy, and a recorded launch would then run
// on the copy.
template <class Arg>
auto argument() {
  if constexpr (std::is_arithmetic_v<Arg>) {
    return nb::arg();
  } else {
    return nb::arg().noconvert();
  }
}

template <class... Args>
void define(nb::module_& module, const char* name, Launch (*op)(Args...)) {
  module.def(name, op, argument<Args>()...);
}

// Returns the names of the builds that this processor can run, fastest first.
nb::list instruction_sets() {
  nb::list names;
#if defined(__x86_64__)
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
              __builtin_cpu_supports("bmi2");
  bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                __builtin_cpu_supports("avx512dq");
  if (avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni")) {
    names.append("avx512_bf16");
  }
  if (avx512) {
    names.append("avx512");
  }
  if (avx2) {
    names.append("avx2");
  }
#elif defined(__aarch64__) && defined(__linux__)
  bool dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  constexpr unsigned long kHasBf16 = 1 << 14;  // HWCAP2_BF16, which older headers lack
  if (dot && getauxval(AT_HWCAP2) & kHasBf16) {
    names.append("neon_bf16");
  }
  if (dot) {
    names.append("neon_dot");
  }
#endif
  names.append("portable");
  return names;
}

void bind_runtime(nb::module_& module) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  module.def("instruction_sets", instruction_sets);
  module.def("prefers_one_stream", prefers_one_stream);
  nb::enum_<Activation>(module, "Activation")
      .value("sigmoid", Activation::kSigmoid)
      .value("silu", Activation::kSilu)
      .value("softplus", Activation::kSoftplus)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh);
  nb::class_<Pool>(module, "Pool").def(nb::init<int>());
  nb::enum_<GluActivation>(module, "GluActivation")
      .value("silu", GluActivation::kSilu)
      .value("gelu_tanh", GluActivation::kGeluTanh)
      .value("gelu", GluActivation::kGelu)
      .value("relu2", GluActivation::kRelu2)
      .value("plain_gelu", GluActivation::kPlainGelu)
      .value("plain_gelu_tanh", GluActivation::kPlainGeluTanh);
  nb::class_<Glu>(module, "Glu")
      .def("__init__", [](Glu* self, GluActivation kind, float limit, float slope, float offset) {
        new (self) Glu{kind, limit, slope, offset};
      });
  nb::class_<Mailboxes>(module, "Mailboxes")
      .def_static("bytes", Mailboxes::bytes)
      .def(
          "__init__",
          [](Mailboxes* self, List<uint8_t> memory, int rank, int size, List<uint8_t> asleep) {
            require(rank >= 0 && rank < size && memory.size() == Mailboxes::bytes(size));
            new (self) Mailboxes(memory.data(), rank, size, asleep.data());
          },
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 5>());
  nb::class_<Launch>(module, "Launch")
      .def(
          "run", [](const Launch& launch, Pool& pool) { launch.run(pool, launch.max_rows); },
          Unlocked());
  nb::class_<Tape>(module, "Tape")
      .def(nb::init<>())
      .def("append", [](Tape& tape, const Launch& launch) { tape.launches.push_back(launch); })
      .def("run", &Tape::run, Unlocked());
}

void bind_module(nb::module_& module) {
  bind_runtime(module);
  bind_matrices(module);
  bind_adapters(module);
  bind_caches(module);
  define(module, "embed", ops::embed);
  define(module, "adapt_embeddings", ops::adapt_embeddings);
  define(module, "linear", ops::linear);
  define(module, "route", ops::route);
  define(module, "moe", ops::moe);
  define(module, "rms_norm", ops::rms_norm);
  define(module, "layer_norm", ops::layer_norm);
  define(module, "activate", ops::activate);
  define(module, "soft_cap", ops::soft_cap);
  define(module, "scale_by_position", ops::scale_by_position);
  define(module, "add", ops::add);
  define(module, "rescale", ops::rescale);
  define(module, "clamp", ops::clamp);
  define(module, "multiply", ops::multiply);
  define(module, "clear", ops::clear);
  define(module, "gather", ops::gather);
  define(module, "rope_angles", ops::rope_angles);
  define(module, "rope", ops::rope);
  define(module, "write_cache", ops::write_cache);
  define(module, "attention", ops::attention);
  define(module, "encoder_attention", ops::encoder_attention);
  define(module, "mean_rows", ops::mean_rows);
  define(module, "write_rows", ops::write_rows);
  define(module, "pool_keys", ops::pool_keys);
  define(module, "average_keys", ops::average_keys);
  define(module, "select_tokens", ops::select_tokens);
  define(module, "indexed_attention", ops::indexed_attention);
  define(module, "sparse_attention", ops::sparse_attention);
  define(module, "latent_attention", ops::latent_attention);
  define(module, "narrow_selection", ops::narrow_selection);
  define(module, "merge_attention", ops::merge_attention);
  define(module, "exchange", ops::exchange);
  define(module, "convolve", ops::convolve);
  define(module, "delta_rule", ops::delta_rule);
  define(module, "selective_scan", ops::selective_scan);
  define(module, "gated_mean_square", ops::gated_mean_square);
  define(module, "gated_norm", ops::gated_norm);
  define(module, "weigh_streams", ops::weigh_streams);
  define(module, "read_streams", ops::read_streams);
  define(module, "write_streams", ops::write_streams);
  define(module, "norm_streams", ops::norm_streams);
  define(module, "gate_streams", ops::gate_streams);
  define(module, "add_to_streams", ops::add_to_streams);
  define(module, "match_streams", ops::match_streams);
  define(module, "sample", ops::sample);
  define(module, "score", ops::score);
}

}  // namespace
}  // namespace STOKER_MODULE

#define STOKER_EXPORT(name) NB_MODULE(name, module)
STOKER_EXPORT(STOKER_MODULE) { STOKER_MODULE::bind_module(module); }
