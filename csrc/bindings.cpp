// The entry point of the extension module, which is built once for each instruction set.
// stoker/ops/native.py is its only caller. The folders are:
//
//   bindings/   checks NumPy arguments, and wraps each kernel as a `Launch` (see tape.h)
//   kernels/    the ops; kernels/layouts/matrix.h defines the words that the GEMM uses
//   pool/       the threads that run the kernels' parallel loops (see pool.h)
//   simd/       vector types, and the element formats of weights and of the KV cache
#include <chrono>

#include "bindings/adapters.h"
#include "bindings/attention_ops.h"
#include "bindings/bandwidth.h"
#include "bindings/caches.h"
#include "bindings/encoder_ops.h"
#include "bindings/exchange_ops.h"
#include "bindings/indexer_ops.h"
#include "bindings/latent_ops.h"
#include "bindings/matmul_ops.h"
#include "bindings/matrices.h"
#include "bindings/placement.h"
#include "bindings/pointwise_ops.h"
#include "bindings/pools.h"
#include "bindings/recurrence_ops.h"
#include "bindings/sampling_ops.h"
#include "bindings/stream_ops.h"
#include "instruction_sets.h"

#if defined(__AMX_TILE__)
#include "simd/amx.h"
#endif

namespace STOKER_MODULE {
namespace {

// Runs a tape from its launch `first` on. After about `seconds` it stops, so that the worker can
// send a heartbeat, and returns the launch to go on from. It returns 0 once all have run.
size_t run_for(const Tape& tape, Pool& pool, int rows, size_t first, double seconds) {
  constexpr size_t kLaunchesPerCheck = 16;  // about a layer or two
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  for (size_t at = first; at < tape.launches.size(); ++at) {
    if (at > first && at % kLaunchesPerCheck == 0 && Clock::now() >= deadline) {
      return at;
    }
    tape.launches[at].run(pool, rows);
  }
  return 0;
}

void bind_runtime(nb::module_& module) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  module.def("instruction_sets", [] {
    nb::list names;
    for (const char* name : instruction_sets()) {
      names.append(name);
    }
    return names;
  });
#if defined(__AMX_TILE__)
  module.def("request_amx", request_amx);
#endif
  module.def("read_bandwidth", read_bandwidth);
  module.def("prefers_one_stream", prefers_one_stream);
  nb::class_<Launch>(module, "Launch")
      .def(
          "run", [](const Launch& launch, Pool& pool) { launch.run(pool, launch.max_rows); },
          Unlocked());
  nb::class_<Tape>(module, "Tape")
      .def(nb::init<>())
      .def("append", [](Tape& tape, const Launch& launch) { tape.launches.push_back(launch); })
      .def("run_for", run_for, Unlocked())
      .def("run", &Tape::run, Unlocked());
}

void bind_module(nb::module_& module) {
  bind_pools(module);
  bind_runtime(module);
  bind_matrices(module);
  bind_placement(module);
  bind_adapters(module);
  bind_caches(module);
  ops::bind_attention_ops(module);
  ops::bind_encoder_ops(module);
  ops::bind_exchange_ops(module);
  ops::bind_indexer_ops(module);
  ops::bind_latent_ops(module);
  ops::bind_matmul_ops(module);
  ops::bind_pointwise_ops(module);
  ops::bind_recurrence_ops(module);
  ops::bind_sampling_ops(module);
  ops::bind_stream_ops(module);
}

}  // namespace
}  // namespace STOKER_MODULE

#define STOKER_EXPORT(name) NB_MODULE(name, module)
STOKER_EXPORT(STOKER_MODULE) { STOKER_MODULE::bind_module(module); }
