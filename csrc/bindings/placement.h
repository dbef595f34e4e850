// Puts memory in the NUMA nodes whose threads will read it. stoker/ops/placement.py says how.
#pragma once

#include <linux/mempolicy.h>
#include <nanobind/stl/vector.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "bindings/matrices.h"
#include "pool/recording.h"

namespace STOKER_MODULE {

// Copies a matrix to memory that has not been touched yet. Each thread copies the panels that are
// its share of a product. The matrix is the part from output `column` on, of `outputs` in all.
inline void copy_by_shares(RecordingPool& pool, List<uint8_t> to, const PackedMatrix& from,
                           int column, int outputs) {
  require(from.data && to.size() >= from.bytes(), "too little memory for the matrix");
  require(column >= 0 && column + from.outputs <= outputs, "the part is outside the matrix");
  auto first_panel = [&](int thread) {
    const int64_t output = std::clamp(pool.shares().cut(thread, outputs) - column, 0, from.outputs);
    return int(output * from.panels() / from.outputs);
  };
  const size_t size = from.panel_bytes();
  pool.on_every_thread([&](int thread) {
    for (int panel = first_panel(thread), end = first_panel(thread + 1); panel < end; ++panel) {
      std::memcpy(to.data() + from.place_of(panel) * size, from.panel(panel), size);
    }
  });
}

// Has a mapping's pages go to these nodes in turn as they are touched. Returns false if the system
// refuses.
inline bool interleave(List<uint8_t> mapping, const std::vector<unsigned>& nodes) {
  constexpr int kMaxNodes = 1024;  // the most that Linux can be built for
  constexpr int kWordBits = 8 * sizeof(unsigned long);
  unsigned long mask[kMaxNodes / kWordBits] = {};
  for (unsigned node : nodes) {
    require(node < kMaxNodes, "no such NUMA node");
    mask[node / kWordBits] |= 1ul << node % kWordBits;
  }
  // The kernel reads one bit fewer than it is told to.
  return !syscall(SYS_mbind, mapping.data(), mapping.size(), long(MPOL_INTERLEAVE), mask,
                  long(kMaxNodes + 1), 0l);
}

inline void bind_placement(nb::module_& module) {
  module.def("copy_by_shares", copy_by_shares, nb::arg(), nb::arg().noconvert(), nb::arg(),
             nb::arg(), nb::arg());
  module.def("interleave", interleave, nb::arg().noconvert(), nb::arg());
}

}  // namespace STOKER_MODULE
