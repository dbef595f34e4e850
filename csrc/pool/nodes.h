// Tells a kernel whether the pool's threads are in several NUMA nodes.
#pragma once

#include "pool.h"

namespace STOKER_MODULE {

// A pool whose threads are numbered node by node. Of a job that is claimed in ranges, each node
// therefore gets one run of the tasks. It also holds that fraction of each matrix's outputs in its
// memory (see stoker/ops/placement.py).
class NodePool : public Pool {
 public:
  int nodes() const { return nodes_; }

 protected:
  NodePool(int threads, int nodes) : Pool(threads), nodes_(nodes) {}

 private:
  const int nodes_;
};

inline int nodes_of(const Pool& pool) {
  const auto* placed = pool.threads() > 2 ? dynamic_cast<const NodePool*>(&pool) : nullptr;
  return placed ? placed->nodes() : 1;
}

}  // namespace STOKER_MODULE
